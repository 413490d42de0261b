"""`brood run`, on clusters that do not have the plugin, and outside any job."""

import json
import re

import pytest

from harness import FAILURE, mpis

pytestmark = pytest.mark.cluster(plugin=False)

WHERE = "sh -c 'echo $PMI_RANK $(hostname)'"


def hosts(done):
    return [host for _, host in sorted((int(line.split()[0]), line.split()[1]) for line in done.lines)]


@mpis("mpich5", "mpich4", "intel", "ompi4", "ompi5")
def test_any_mpi_starts_and_spawns_in_one_step(sh):
    done = sh("job sh -c 'brood run -n 2 --ppn 1 $BIN/spawn 2 3 && srun -N1 -n1 printenv SLURM_STEP_ID'")
    assert (done.lines, done.err) == (["ok", "1"], "")


@mpis("mpich5", "ompi4", "ompi5")
def test_outside_a_job_it_runs_here_and_needs_none_of_slurm_s_commands(sh):
    done = sh("PATH=/nowhere $PREFIX/bin/brood run -n 2 $BIN/spawn 2 2")
    assert (done.lines, done.err) == (["ok"], "")


@mpis("mpich5", "ompi5")
@pytest.mark.cluster(separate_hosts=True)
def test_it_spawns_across_hosts_from_a_login_host_and_is_controlled_from_another(sh):
    sh.env["SLURM_JOB_ID"] = sh.allocate()
    sh("brood run -n 2 --ppn 1 $BIN/spawn 2 9", host="login").printed("ok")
    running = sh.start("brood run -n 1 $BIN/heartbeat .", host="login")
    sh("soon all_alive; brood suspend $JOB.1; none_beats; brood resume $JOB.1; all_beat; brood terminate $JOB.1")
    assert running.wait(137).complaints == []


@pytest.mark.parametrize(
    "allocation, options, expected",
    [
        ("-N2 -n3", "", "n1 n1 n2"),
        ("-N2 -n16", "--ppn 2", "n1 n1 n2 n2"),
        ("-N2 -n16", "-n 3 --ppn 1", "n1 n2 n1"),
        ("-N2 -n16", "--hosts n2:2,n1:1", "n2 n2 n1"),
        ("-N2 -n16", "-n 2 --hostfile hosts", "n2 n1"),
        ("-N2 -n16", "-c 4", "n1 n1 n2 n2"),
        ("-N2 --ntasks-per-node=1", "-n 4", "n1 n1 n2 n2"),
        ("-N2 -n16", f"--ppn 1 -n 1 {WHERE} : -n 2", "n1 n2 n1"),
        ("-N2 -n16", f"-H n2 {WHERE} : {WHERE} : -H n1", "n2 n2 n1"),
    ],
)
def test_ranks_are_placed_as_asked(sh, allocation, options, expected):
    (sh.dir / "hosts").write_bytes(b"\xef\xbb\xbf# mine\r\nn2 slots=1\r\nn1:3")
    assert hosts(sh(f"salloc -Q {allocation} brood run {options} {WHERE}")) == expected.split()


def test_each_program_has_its_own_arguments_directory_and_variables(sh):
    sh.write("show", '#!/bin/sh\necho $PMI_RANK $(pwd -P) "$A" "$B" "$C" "$@"')
    done = sh("C='c c' job brood run -x A=1 --wdir /usr ./show -n '' '%t $x' : -x A=2 -x B=b --wdir / $PWD/show -l")
    assert sorted(done.lines) == ["0 /usr 1  c c -n  %t $x", "1 / 2 b c c -l"]


def test_slurm_s_variables_describe_the_world(sh):
    names = ["PROCID", "LOCALID", "NODEID", "NTASKS", "STEP_NODELIST", "STEP_TASKS_PER_NODE", "JOB_NAME"]
    show = " ".join(f"$SLURM_{name}" for name in names)
    done = sh(f"job -J mine brood run -n 3 --ppn 2 sh -c 'echo {show} $MPI_LOCALRANKID'")
    assert sorted(done.lines) == [f"{own} 3 n[1-2] 2,1 mine {own[2]}" for own in ("0 0 0", "1 1 0", "2 0 1")]


def test_limits_umask_and_signals_are_the_users(sh):
    show = "sh -c 'ulimit -Sn; umask; grep -E \"^Sig(Blk|Ign)\" /proc/self/status; ls /proc/self/fd | wc -l'"
    done = sh(f"ulimit -Sn 777; umask 027; brood run {show}; job brood run -n 1 {show}")
    # slurmd leaves signal 32 ignored, which is the C library's own.
    assert re.fullmatch(r"(777\n0027\nSigBlk:\t0+\nSigIgn:\t0{8}[08]0{7}\n5\n){2}", done.out)


@pytest.mark.parametrize(
    "options, status, cause",
    [
        ("-n 4 --ppn 2 ./absent", 127, "cannot start absent: no such program"),
        ("--wdir /absent true", 127, "/absent"),
        ("-H n7 true", 1, "n7 is not in the job's allocation"),
        ("--hostfile absent true", 1, "cannot read hostfile absent"),
        ("-n 100000 true", 1, "impossible size"),
        ("--gpus-per-task 1 true", 1, "needs a job that has GPUs"),
    ],
)
def test_what_cannot_be_started_is_named(sh, options, status, cause):
    sh(f"job brood run {options}", status).complained(cause)


def test_a_job_that_is_gone_is_named(sh):
    sh("SLURM_JOB_ID=99999 brood run true", 1).complained("cannot start the keepers", "99999")


def test_a_slurm_without_overlapping_steps_is_refused_by_name(sh):
    sh.write("srun", """#!/bin/sh\necho "srun: unrecognized option '--overlap'" >&2; exit 255\n""")
    sh("job env PATH=$PWD:$PATH brood run true", 1).complained("needs Slurm 20.11 or later")


@pytest.mark.cluster(separate_hosts=True)
def test_an_executable_that_one_node_lacks_is_named_at_once(sh):
    done = sh(
        """
        cp $PREFIX/bin/brood /tmp/brood; on n1 cp $PREFIX/bin/brood /tmp/brood
        exits failure job /tmp/brood run true; rm /tmp/brood; on n1 rm /tmp/brood
        """,
        timeout=30,
    )
    done.complained("cannot start the keepers", "/tmp/brood")


def test_standard_input_reaches_rank_0_alone_and_whole(sh):
    done = sh("head -c 30M /dev/urandom >data; job brood run -n 3 -H n2,n1 -l cksum <data; cksum <data")
    *ranks, whole = done.lines
    assert sorted(ranks) == [f"0: {whole}", "1: 4294967295 0", "2: 4294967295 0"]


def test_output_comes_in_whole_lines_however_they_are_written(sh):
    sh.client("""
        line = str(RANK).encode() * 300_000 + b"\\n"
        for _ in range(10):
            for start in range(0, len(line), 7001):
                os.write(1 + RANK % 2, line[start : start + 7001])
    """)
    sh("job brood run -n 6 --ppn 3 ./client 2>&1 | cat >out")
    assert sorted(sh.read("out").splitlines()) == [str(rank) * 300_000 for rank in range(6) for _ in range(10)]


def test_output_is_exact_without_labels_and_waits_for_a_slow_reader_in_little_memory(sh):
    done = sh("""
        head -c 64M /dev/zero | cksum
        brood run sh -c 'touch up; exec head -c 64M /dev/zero' | {
            soon test -e up; sleep 1
            for pid in $(pgrep -x brood); do awk '/RssAnon/ { print $2 }' /proc/$pid/status >>sizes; done
            cksum
        }
    """)
    assert done.lines[0] == done.lines[1]
    assert max(map(int, sh.read("sizes").split())) < 16 << 10


def test_a_reader_that_has_seen_enough_ends_the_ranks(sh):
    assert sh("job brood run -n 2 yes | head -1", 141).lines == ["y"]


def test_a_prompt_shows_at_a_terminal(sh):
    sh.write("ask", '#!/bin/sh\nprintf "name? "; read -r name; echo "hello $name"')
    sh("(soon grep -qs name. screen; echo you) | script -qfc 'brood run ./ask' screen")
    assert "hello you" in sh.read("screen")


@pytest.mark.parametrize("ending", ["exit $((SLURM_PROCID * 3))", "[ $SLURM_PROCID != 1 ] || kill -SEGV $$"])
def test_the_exit_status_is_srun_s(sh, ending):
    sh.write("task", f"#!/bin/sh\nulimit -c 0; {ending}\nsleep 0.3; echo done")
    ours, theirs = (sh(f"job {start} -n 3 ./task", FAILURE) for start in ("brood run", "srun"))
    assert (ours.status, ours.out) == (theirs.status, theirs.out)
    assert re.search(r"step \d+\.0: rank \d (exited with status 6|was killed by signal 11)", ours.err)


@pytest.mark.parametrize("signal", ["INT", "QUIT", "USR1"])
def test_a_signal_does_what_it_does_to_srun(sh, signal):
    sh.client("""
        import signal
        for number in (signal.SIGINT, signal.SIGUSR1):
            signal.signal(number, lambda number, _: (say(RANK, number), sys.exit(5)))
        touch(f"up{RANK}")
        time.sleep(300)
    """)
    sh.env["SLURM_JOB_ID"] = sh.allocate()
    ours, theirs = (
        sh(f"rm -f up*; set -m; {start} ./client & soon test -e up0 -a -e up1; kill -{signal} $!; wait $!", FAILURE)
        for start in ("brood run --ppn 1", "srun -X -N2 -n2 --mpi=pmi2")
    )
    assert (ours.status, sorted(ours.lines)) == (theirs.status, sorted(theirs.lines))


def test_a_hangup_is_left_alone_under_nohup(sh):
    sh.client("""
        import signal
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(5))
        touch("up")
        time.sleep(300)
    """)
    sh("job bash -c 'nohup brood run -n 1 ./client & soon test -e up; kill -HUP $!; kill -USR1 $!; wait $!'", 5)


def test_a_second_ctrl_c_kills_and_a_timeout_does(sh):
    deaf = "sh -c 'trap \"\" INT; touch up; sleep 300'"
    sh(f"brood run {deaf} & soon test -e up; while kill -INT $! 2>/dev/null; do sleep 0.1; done; wait $!", 137)
    sh(f"brood run --timeout 1 {deaf}", 137).complained("--timeout")


@mpis("mpich5", "ompi5")
def test_a_child_s_abort_ends_the_family_with_its_code(sh):
    sh("job brood run -n 1 $BIN/abort_child abort", 42).complained(r"rank 0 of step \d+\.0\.1 .*aborted")


VICTIMS = {
    "launcher": "kill -KILL $run",
    "keeper": "pkill -KILL -f 'brood [k]eeper$'",
    "servers": "pkill -KILL -f 'brood [n]ode'",
    "srun": "pkill -KILL -xP $(pgrep -f 'brood [p]ool$') srun",
    "step": "scancel $JOB.0",
}


@mpis("ompi5")
@pytest.mark.parametrize(
    "victim, in_job", [(victim, True) for victim in VICTIMS] + [(victim, False) for victim in list(VICTIMS)[:3]]
)
def test_nothing_is_left_after_sigkill_of_any_part(sh, victim, in_job):
    """Open MPI has files to leave, and each rank has a subprocess. The harness makes the check."""
    if in_job:
        sh.env["SLURM_JOB_ID"] = sh.allocate()
    start = "brood run -n 1 sh -c 'sleep 300 & exec $BIN/heartbeat .'"
    done = sh(f"{start} & run=$!; soon all_alive; {VICTIMS[victim]}; wait $run", FAILURE)
    assert len(done.complaints) == (victim != "launcher")


def test_a_daemon_neither_holds_up_nor_outlasts_the_family(sh):
    done = sh("brood run sh -c 'setsid -f sleep 300 >/dev/null 2>&1; echo done'; exits 1 pgrep -x sleep")
    assert (done.lines, done.err) == (["done"], "")


def test_a_cancelled_job_is_named(sh):
    sh.client("connect().fence(); touch('up'); time.sleep(300)")
    sh.env["SLURM_JOB_ID"] = sh.allocate()
    done = sh("brood run --ppn 1 ./client & soon test -e up; scancel $JOB; wait $!", FAILURE)
    done.complained(r"job \d+ (was cancelled|is ending)")


def test_a_family_outside_slurm_is_job_0(sh):
    sh.client("pmi = connect(); assert pmi.spawn(shell('touch ready; sleep 300')); pmi.finalize(); time.sleep(300)")
    running = sh.start("brood run ./client")
    parent, child = json.loads(sh("soon test -e ready; brood ps --json 0").out)["steps"]
    assert (parent["program"], child["step"], child["parent"]) == ("client", parent["step"] + ".1", parent["step"])
    sh(f"brood suspend {child['step']}; ps -o state= -C sleep").printed("T")
    sh(f"exits 1 brood wait --timeout 0.2 0; brood terminate {parent['step']}; brood wait 0")
    running.wait(137)


@mpis("mpich5")
def test_two_runs_in_one_job_connect_and_accept(sh):
    sh.env["SLURM_JOB_ID"] = sh.allocate()
    done = sh("brood run -n 1 $BIN/connect server sea & brood run -n 1 -H n2 $BIN/connect client sea; wait $!")
    assert done.lines == ["ok", "ok"]


def test_a_heterogeneous_job_starts_in_its_first_component_and_spawns_into_any(sh):
    sh.client("""
        pmi = connect()
        say(HOST)
        assert pmi.spawn(shell("hostname", host="n2"))
        pmi.finalize()
    """)
    assert sh("salloc -Q -n1 -w n1 : -n1 -w n2 brood run ./client").lines == ["n1", "n2"]


@pytest.mark.cluster(gpus=4)
@pytest.mark.parametrize(
    "allocation, options, expected",
    [
        ("--gpus-per-task=2", "", ["0,1", "2,3"]),
        ("--gres=gpu:4", "--gpus-per-task 1", ["0", "1"]),
        ("--gpus=3", "", ["0,1,2", "0,1,2"]),
    ],
)
def test_ranks_get_the_job_s_gpus(sh, allocation, options, expected):
    done = sh(f"salloc -Q -N1 -n2 {allocation} brood run {options} printenv CUDA_VISIBLE_DEVICES")
    assert (sorted(done.lines), done.err) == (expected, "")


def test_ranks_are_bound_only_on_request_and_children_like_them(sh):
    sh.client("""
        say(*os.sched_getaffinity(0))
        pmi = connect()
        assert CHILD or pmi.spawn(Command(SELF))
        CHILD and touch("seen")
        await_file("seen")
        pmi.finalize()
    """)
    whole, same = sh("brood run ./client; rm seen").lines
    parent, child = sh("brood run --bind-to hwthread ./client").lines
    assert whole == same and parent != child and {parent, child} <= set(whole.split())


SUBPROCESS = "/usr/bin/python3 -c 'import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))'"


@mpis("mpich5", "mpich4", "intel", "ompi5")
def test_a_program_behind_python_s_subprocess_initialises_and_spawns(sh):
    sh(f"job brood run -n 2 --ppn 1 {SUBPROCESS} $BIN/spawn 2 2").printed("ok")


def test_slurm_s_pmi2_client_takes_the_port_too(sh):
    sh(f"job brood run -n 1 {SUBPROCESS} $PLAIN/pmi2_spawn").printed("ok")


def test_a_command_that_names_only_the_descriptor_gets_that(sh):
    sh("brood run sh -c 'test -S /proc/self/fd/$PMI_FD'; brood run env >plain; BROOD_PMI=fd brood run env >fd")
    assert [re.findall(r"^PMI_(FD|PORT)=", sh.read(name), re.M) for name in ("plain", "fd")] == [["PORT"], ["FD"]]


@pytest.mark.cluster(conf=["SrunPortRange=61000-61040"], files={"brood.conf": "UniverseSize=77\n"})
@pytest.mark.parametrize("conf", ["$CONF/slurm.conf", "$PWD/including.conf"])
def test_the_site_s_ports_and_settings_hold_whether_or_not_its_file_is_plain(sh, conf):
    sh.client("say(connect().universe()); touch('up'); await_file('seen'); os._exit(0)")
    done = sh(f"""
        echo "Include $CONF/slurm.conf" >including.conf; cp $CONF/brood.conf .
        SLURM_CONF={conf} salloc -Q -n1 brood run ./client & soon test -e up
        ss -Hltnp | grep "pid=$(pgrep -f '^brood run')," | awk '!/salloc/ {{ print $4 }}' >ports
        touch seen; wait $!
    """)
    ports = [int(address.rpartition(":")[2]) for address in sh.read("ports").split()]
    assert done.lines == ["77"] and [port in range(61000, 61041) for port in ports] == [True, True]

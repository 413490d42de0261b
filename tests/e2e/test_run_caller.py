"""In any state of its caller, `brood run` works or says why in one line. Status 0 means that all output arrived."""

import pytest

from harness import FAILURE, launchers
from release import RELEASE

LINES = "200000"


@pytest.mark.parametrize(
    "rank, count",
    [
        (f"exec > >(sort -n); seq {LINES}", "wc -l <out"),
        (f"exec > >(sleep 1; cat); seq {LINES}", "wc -l <out"),
        (f"seq {LINES} > >(sleep 1; gzip >out.gz)", "zcat out.gz | wc -l"),
        (f"exec 2>/dev/null >/dev/null; seq 9 > >(sleep 1; {{ cat; seq 10 {LINES}; }} >late)", "wc -l <late"),
    ],
)
def test_output_behind_a_filter_is_waited_for(sh, rank, count):
    done = sh(f"job brood run -n 1 bash -c '{rank}' >out; {count}")
    assert (done.lines, done.err) == ([LINES], "")


def test_a_filter_is_waited_for_though_it_has_hardly_started_when_the_rank_ends(sh):
    sh.write(
        "rank",
        """
        #!/usr/bin/python3 -IS
        import os, time
        reader, writer = os.pipe()
        os.write(writer, b"result")
        os.closerange(1, 3)
        if os.fork() == 0:
            while time.process_time() < 0.02:
                pass
            os.dup2(reader, 0)
            os.close(writer)
            os.execvp("sh", ["sh", "-c", "cat >late"])
        os._exit(0)
        """,
    )
    assert sh("brood run ./rank; cat late").out == "result"


def test_a_daemon_that_holds_the_output_is_killed_in_the_end_and_named(sh):
    done = sh("brood run sh -c 'sleep 300 & echo done'; exits 1 pgrep -x sleep")
    assert done.lines == ["done"]
    done.complained("held its output for 10 s")


def test_output_that_cannot_be_written_fails_the_run_and_lets_the_ranks_finish(sh):
    done = sh("job sh -c \"brood run -n 4 --ppn 2 sh -c 'seq 99999; touch done.\\$PMI_RANK' >/dev/full\"", 1)
    done.complained("cannot write the output: No space left")
    assert len(list(sh.dir.glob("done.*"))) == 4


def test_a_reader_that_has_gone_is_no_success(sh):
    sh("mkfifo pipe; true <pipe & exec 3>pipe; wait $!; brood run echo result >&3", 141)


@pytest.mark.parametrize("name", ["/dev/full", "full.%t"])
def test_a_forked_child_s_file_that_is_full_fails_srun(sh, name):
    sh.client("pmi = connect(); assert pmi.spawn(shell('echo result')); pmi.finalize()")
    done = sh(f"ln -s /dev/full full.0; BROOD_LAUNCHER=fork srun -n1 -l -o {name} -e all ./client", 1)
    done.complained("cannot write to .*full.*No space left")


def test_closed_streams_count_as_dev_null(sh):
    sh("brood run -n 2 sh -c 'cat; echo out; echo err >&2' <&- >&- 2>&-")


# The srun of Slurm 26.05 hangs without its streams, with no plugin too.
if RELEASE < (26, 5):

    @launchers
    @pytest.mark.parametrize(
        "plugstack", [pytest.param(on, marks=pytest.mark.cluster(plugstack=on)) for on in (True, False)]
    )
    def test_they_do_for_srun_s_children_too(sh, plugstack):
        sh.client("pmi = connect(); assert pmi.spawn(shell('echo out && echo err >&2 && touch done')); pmi.finalize()")
        sh("job bash -c 'srun -N1 -n1 ./client <&- >&- 2>&-'; test -e done")


def test_a_timeout_holds_with_a_stalled_reader_and_before_anything_has_started(sh):
    sh("mkfifo pipe; exec 5<>pipe; brood run --timeout 1 yes >pipe 2>&1", 137, timeout=20)
    sh("brood run --timeout 1 --hostfile <(exec sleep 9) true; kill $!", 137).complained("--timeout")


@pytest.mark.root
def test_a_timeout_leaves_no_srun_waiting_for_its_step(sh):
    job = sh.env["SLURM_JOB_ID"] = sh.allocate()
    sh(f"scontrol suspend {job}", user="root")
    sh("exits 137 brood run --timeout 1 true; soon exits 1 pgrep -x srun >/dev/null").complained("--timeout")
    sh(f"scontrol resume {job}", user="root")


def test_ignored_and_blocked_signals_change_nothing(sh):
    deaf = "env --ignore-signal=CHLD,PIPE,ALRM,TERM --block-signal=ALRM,CHLD,USR1"
    sh(f"job {deaf} brood run -n 2 --ppn 1 sh -c 'exit 5'", 5)
    sh(f"{deaf} brood run --timeout 1 sleep 300", 137).complained("--timeout")


def test_a_host_file_may_be_a_pipe(sh):
    assert sh("job bash -c 'brood run --hostfile <(sleep 0.2; echo n2) hostname : hostname'").lines == ["n2", "n2"]


def test_a_directory_that_a_node_lacks_is_named_once(sh):
    done = sh("mkdir /tmp/here; cd /tmp/here; job brood run -n 4 --ppn 2 pwd; rmdir /tmp/here")
    assert done.lines == ["/tmp"] * 4
    done.complained("cannot enter /tmp/here on n.*run in /tmp")


@pytest.mark.parametrize(
    "limit, values", [("-n", range(4, 40, 3)), ("-u", range(1, 14)), ("-v", [40000, 80000, 200000])]
)
def test_at_any_low_limit_it_works_or_says_why(sh, limit, values):
    outcomes = set()
    for value in values:
        # A user namespace counts its processes apart from the user's others.
        done = sh(f"echo in | unshare -Uc bash -c 'ulimit {limit} {value}; exec brood run -n 2 cat'", None, timeout=30)
        outcomes.add(done.status == 0)
        if done.status == 0:
            assert (done.lines, done.err) == (["in"], ""), value
        else:
            assert len(done.err.splitlines()) == 1 and "ulimit" in done.err, value
    assert True in outcomes and (False in outcomes or limit == "-v")


@pytest.mark.root
@pytest.mark.cluster(fresh=True)
def test_a_node_that_goes_down_under_continue_is_no_success(sh):
    sh.client("touch(f'up{RANK}'); await_file('go')")
    sh("""
        BROOD_ON_FAILURE=continue sbatch -Q -N2 -n2 --no-kill -o log --wrap 'brood run ./client; echo $? >status'
        soon test -e up0 -a -e up1
    """)
    sh("scontrol update nodename=n2 state=down reason=test; soon grep -q ^brood: log; touch go", user="root")
    sh("soon test -s status; cat log >&2; exit $(<status)", FAILURE).complained(r"\bn2\b")

"""What is particular to `Launcher=fork` under srun. Tests that are marked `launchers` show the rest."""

import json
from pathlib import Path

import pytest

from harness import FAILURE, launchers, mpis


@pytest.fixture
def launcher():
    return "fork"


def test_a_family_is_two_steps_however_often_it_spawns_and_one_if_it_never_does(sh):
    count = "srun --mpi=none -N1 -n1 printenv SLURM_STEP_ID"
    done = sh(f"job sh -c 'srun -n1 true; {count}; srun -N1 -n1 $PLAIN/pmi2_spawn_loop 20 >/dev/null; {count}'")
    assert done.lines == ["1", "4"]


@mpis("mpich5", "ompi5")
@pytest.mark.cluster(separate_hosts=True)
def test_children_on_other_hosts_talk_to_their_parents_and_fail_with_them(sh):
    sh("job srun -N2 -n2 $BIN/spawn 2 9", host="login").printed("ok")
    sh("job srun -N1 -n1 $BIN/abort_child abort", 42, host="login").complained("aborted with code 42")


def test_children_s_output_follows_srun_s_options(sh):
    sh.client("""
        pmi = connect()
        assert pmi.spawn(shell("printf out; echo err >&2", n=2, host="n1:1,n2:1"))
        pmi.finalize()
    """)
    job = sh.allocate()
    start = "srun --jobid=$JOB -N1 -n1"
    done = sh(f"{start} -l ./client")
    assert sorted(done.lines) == [f"[{job}.0.1] {rank}: out" for rank in (0, 1)]
    assert sorted(done.err.splitlines()) == [f"[{job}.0.1] {rank}: err" for rank in (0, 1)]
    assert sh(f"{start} -o all.txt -e none ./client; cat all.txt").out == "outout"
    assert sh(f"{start} -J name -l -o %x-%N-%2t -e %J.err ./client; cat name-n2-01").out == f"[{job}.4.1] 1: out\n"
    assert sh.read(f"{job}.4.1.err").count("err") == 2


def test_a_node_that_has_lost_its_keeper_gets_another(sh):
    sh.client("""
        pmi = connect()
        assert pmi.spawn(shell("ln -s $PPID keeper", host="n2"))
        until(lambda: os.path.islink("keeper") and " sh " not in os.popen("brood ps").read())
        os.kill(int(os.readlink("keeper")), 9)
        until(lambda: not os.path.exists(f"/proc/{os.readlink('keeper')}"))
        assert pmi.spawn(shell("hostname", n=2, host="n1:1,n2:1"))
        pmi.finalize()
    """)
    done = sh("job srun -N1 -n1 ./client")
    assert (sorted(done.lines), done.err) == (["n1", "n2"], "")


def test_a_stopped_keeper_is_named_and_does_not_keep_a_family_from_being_terminated(sh):
    sh.client("""
        pmi = connect()
        assert pmi.spawn(shell("kill -STOP $PPID; touch ready; sleep 300", host="n2"))
        time.sleep(300)
    """)
    sh.env["SLURM_JOB_ID"] = sh.allocate()
    running = sh.start("srun -N1 -n1 ./client")
    _, child = json.loads(sh("soon test -e ready; brood ps --json").out)["steps"]
    assert child["problems"] == ["the keeper on n2 is stopped"]
    sh("brood terminate $JOB.0")
    running.wait(137)


def test_a_child_can_wait_for_its_siblings(sh):
    sh.client("""
        pmi = connect()
        assert pmi.spawn(shell("sleep 0.5; echo first")) and pmi.spawn(shell("brood wait; echo second"))
        pmi.finalize()
    """)
    assert sh("job srun -N1 -n1 ./client").lines == ["first", "second"]


def test_the_site_s_policy_sees_a_forked_spawn(sh):
    sh.write_conf("brood.lua", (Path(__file__).parents[2] / "examples/hooks/spawn_policy.lua").read_text())
    sh.client("""
        pmi = connect()
        assert not pmi.spawn(Command("true", n=257)) and pmi.spawn(shell("echo $(hostname) $SITE_SPAWNED_BY"))
        pmi.finalize()
    """)
    job = sh.allocate()
    done = sh("SITE_SPAWN_HOSTS=n2 srun --jobid=$JOB -N1 -n1 -w n1 ./client")
    assert done.lines == [f"n2 {job}.0:0"]
    done.complained("this site allows 256")


def test_hundreds_of_worlds_fit_in_1024_descriptors_with_small_keepers_and_more_are_refused_by_name(sh):
    sh.client("""
        pmi = connect()
        started = 0
        while pmi.spawn(Command("flock", "-s", "gate", "true")):
            started += 1
        say(started)
        touch("full")
        await_file("seen")
        until(lambda: pmi.spawn(Command("true")))
        pmi.finalize()
    """)
    done = sh("""
        exec 7>gate; flock 7; ulimit -n 1024
        job srun -N1 -n1 ./client 7>&- &
        until test -e full; do sleep 0.1; done
        for pid in $(pgrep -f '^[^ ]*brood keeper$'); do awk '/RssAnon/ { print $2 }' /proc/$pid/status; done >sizes
        flock -u 7; touch seen; wait $!
    """)
    assert int(done.out) >= 500
    assert done.complaints and all("limit of 1024 open files" in line for line in done.complaints)
    assert [int(size) < 3 << 10 for size in sh.read("sizes").split()] == [True, True]


SUBPROCESS = "/usr/bin/python3 -c 'import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))'"


@launchers
@mpis("mpich5")
def test_brood_pmi_port_serves_a_program_behind_python_s_subprocess(sh):
    sh(f"BROOD_PMI=port job srun -N2 -n2 {SUBPROCESS} $BIN/spawn 2 2").printed("ok")


def test_at_the_port_a_subprocess_is_the_parent_of_its_children_and_a_second_program_may_follow(sh):
    sh.client("pmi = connect(); assert pmi.spawn(shell('echo $MARK $(pwd)')); time.sleep(0.7); pmi.finalize()")
    done = sh("BROOD_PMI=port srun -n1 sh -c 'for mark in a b c; do MARK=$mark env -C / $PWD/client; done'")
    assert (done.lines, done.err) == (["a /", "b /", "c /"], "")


@pytest.mark.root
def test_a_stranger_is_turned_away_at_the_pmi_port_and_a_helper_does_not_take_the_rank_s_place(sh):
    sh.client("""
        if sys.argv[1:]:
            sys.exit(connect().job)
        with open("env", "w") as file:
            print(*(f"{name}={os.environ[name]}" for name in ("PMI_PORT", "PMI_RANK", "PMI_SIZE")), file=file)
        touch("up")
        await_file("visited")
        pmi = connect()
        touch("connected")
        await_file("go")
        pmi.finalize()
    """)
    running = sh.start("BROOD_PMI=port srun -n1 ./client")
    visit = "env $(cat env) ./client visit"
    for ready, user, then in (("up", "stranger", "visited"), ("connected", "user", "go")):
        refused = sh(f"soon test -e {ready}; {visit}", FAILURE, user=user).err
        assert "EOFError" in refused or "ConnectionResetError" in refused
        sh(f"touch {then}")
    assert running.wait().err == ""


def test_the_job_may_lose_a_node_that_has_a_keeper_and_no_rank(sh):
    sh.client("""
        pmi = connect()
        assert pmi.spawn(shell("touch up; until [ -e done ]; do sleep 0.05; done", host="n1"))
        await_file("go")
        assert pmi.spawn(shell("hostname", n=3))
        touch("done")
        pmi.finalize()
    """)
    done = sh("""
        salloc -Q -N2 --ntasks-per-node=2 sh -c 'echo $SLURM_JOB_ID >job; srun -N1 -n1 -w n1 ./client' &
        keepers() { [ "$(pgrep -cf '^[^ ]*brood keeper$')" = $1 ]; }
        soon test -e up; soon keepers 2
        scontrol update jobid=$(cat job) NodeList=n1 >/dev/null
        soon keepers 1; touch go; wait $!
    """)
    assert (done.lines, done.complaints) == (["n1"] * 3, [])


def test_a_first_spawn_that_a_suspension_has_overtaken_goes_on_at_the_resume(sh):
    sh.client("pmi = connect(); touch('up'); await_file('go'); say(pmi.spawn(Command('true'))); pmi.finalize()")
    sh.env["SLURM_JOB_ID"] = sh.allocate()
    running = sh.start("srun -N1 -n1 ./client")
    sh("soon test -e up; touch go; scontrol suspend $JOB; sleep 3; scontrol resume $JOB", user="root")
    assert running.wait(timeout=30).lines == ["True"]

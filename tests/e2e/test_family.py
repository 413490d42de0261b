"""brood ps, signal, suspend, resume and terminate."""

import json
import re

import pytest

from harness import FAILURE, launchers, mpis

STALL = "srun -N2 -n4 -m block --ntasks-per-node=2 $PLAIN/pmix_upcalls"


@pytest.fixture
def job(sh):
    """An allocation that outlasts its steps. The test's snippets run as if inside it."""
    number = sh.allocate()
    sh.env |= {"SLURM_JOB_ID": number, "STEP": f"{number}.0", "CHILD": f"{number}.{sh.first_child}"}
    return number


def refused(sh, command, reason, **how):
    sh(f"brood {command}", 1, **how).complained(reason)


@mpis("mpich5", "ompi5")
@launchers
def test_a_family_goes_through_every_transition_as_one(sh, job):
    running = sh.start("srun -N1 -n1 $BIN/heartbeat .")
    sh("soon all_alive")
    refused(sh, "resume $STEP", "is not suspended")
    sh("brood signal USR1 $STEP; soon test -e parent.usr1 -a -e child0.usr1 -a -e child1.usr1")
    sh("brood suspend $STEP; none_beats")
    assert [step["state"] for step in json.loads(sh("brood ps --json").out)["steps"]] == ["suspended"] * 2
    refused(sh, "suspend $STEP", "is already suspended")
    refused(sh, "signal TERM $STEP", "takes only KILL")
    sh("brood resume $STEP; all_beat; brood terminate $STEP; none_beats")
    assert running.wait(137).complaints == []
    for verb in ("signal USR1", "suspend", "resume", "terminate"):
        refused(sh, f"{verb} $STEP", rf"step {job}\.0 is not running")


@pytest.mark.parametrize("verb", ["terminate", "signal KILL"])
@launchers
def test_a_suspended_family_can_be_killed(sh, job, verb):
    sh.client("pmi = connect(); assert pmi.spawn(shell('touch ready; sleep 300')); time.sleep(300)")
    running = sh.start("srun -N1 -n1 ./client")
    sh(f"soon test -e ready; brood suspend $STEP; brood {verb} $STEP; exits 1 pgrep -x 'sleep|client'")
    assert running.wait(137).complaints == []


@launchers
def test_a_family_that_slurm_has_suspended_can_be_terminated(sh, job):
    sh.client("pmi = connect(); assert pmi.spawn(shell('touch ready; sleep 300')); time.sleep(300)")
    running = sh.start("srun -N1 -n1 ./client")
    frozen = "frozen() { [ $(brood ps | grep -c suspended-by-slurm) = 2 ]; }"
    sh(f"{frozen}; soon test -e ready; scontrol suspend $JOB; soon frozen", user="root")
    sh("brood terminate $STEP; exits 1 pgrep -x 'sleep|client'", timeout=30)
    assert running.wait(137).complaints == []


@mpis("mpich5")
@launchers
def test_terminating_a_child_ends_the_parent_that_is_connected_to_it(sh, job):
    running = sh.start("srun -N1 -n1 $BIN/heartbeat .")
    sh(f"soon all_alive; brood terminate $JOB.{sh.first_child}")
    running.wait(137).complained(rf"step {job}\.{sh.first_child} was terminated on request")


@launchers
def test_a_signal_reaches_each_rank_once_and_a_child_or_an_ended_parent_can_be_addressed(sh, job):
    sh.client("""
        import signal
        name = f"{'child' if CHILD else 'parent'}{RANK}"
        def note(number, _):
            say(name, number)
            touch(f"{name}.{number}")
        for number in (40, 41, 42):  # Real-time signals are queued, so a repeat would show.
            signal.signal(number, note)
        pmi = connect()
        assert CHILD or pmi.spawn(Command(SELF, n=2))
        pmi.finalize()
        touch(name)
        await_file("never" if CHILD else "leave")
    """)
    running = sh.start("srun -N1 -n1 ./client")
    sh("""
        soon test -e parent0 -a -e child0 -a -e child1
        brood signal 40 $STEP
        brood signal 41 $CHILD
        soon test -e parent0.40 -a -e child0.41 -a -e child1.41
        touch leave
        ended() { brood ps | grep "^$STEP .* ended" >/dev/null; }
        soon ended
        brood signal 42 $STEP
        soon test -e child0.42 -a -e child1.42
        brood terminate $STEP
    """)
    done = running.wait(FAILURE)
    children = [f"child{rank} {number}" for rank in (0, 1) for number in (40, 41, 42)]
    assert (sorted(done.lines), done.complaints) == ([*children, "parent0 40"], [])


def test_suspend_gives_a_handler_its_grace_period_and_stops_subprocesses(sh, job):
    sh.client("""
        import signal, subprocess
        signal.signal(signal.SIGTSTP, lambda *_: (time.sleep(0.2), touch("saved")))
        subprocess.Popen(["sleep", "300"], start_new_session=True)
        touch("ready")
        time.sleep(300)
    """)
    running = sh.start("BROOD_SUSPEND_GRACE=1.5 srun -N1 -n1 ./client")
    states = "ps -o state= -C client,sleep"
    assert sh(f"soon test -e ready; brood suspend $STEP; test -e saved; {states}").lines == ["T", "T"]
    assert "T" not in sh(f"brood resume $STEP; {states}").lines
    sh("brood terminate $STEP")
    running.wait(137)


@launchers
def test_spawns_in_flight_escape_neither_suspend_nor_terminate(sh, job):
    sh.client("""
        pmi = connect()
        while pmi.spawn(Command("sleep", "300")):
            touch("spawned")
    """)
    running = sh.start("srun -N2 -n2 ./client")
    states = sh("soon test -e spawned; brood suspend $STEP; sleep 0.5; ps -o state= -C client,sleep").lines
    assert set(states) == {"T"}
    sh("rm spawned; brood resume $STEP; soon test -e spawned; brood terminate $STEP; exits 1 pgrep -x sleep")
    assert running.wait(137).complaints == []


def test_a_step_of_another_plugin_is_listed_but_left_to_scancel(sh, job):
    running = sh.start("srun --mpi=none -N1 -n1 sh -c 'touch ready; until [ -e go ]; do sleep 0.05; done'")
    assert re.search(rf"{job}\.0 +sh +1 +n\d +- +unmanaged", sh("soon test -e ready; brood ps").out)
    refused(sh, "suspend $STEP", "use scancel")
    sh("touch go")
    running.wait()


@launchers
def test_ps_shows_the_tree_names_slots_and_who_is_missing_from_a_fence(sh, job):
    sh.client("""
        pmi = connect()
        if not CHILD and RANK == 0:
            assert pmi.publish("ocean", "port") and pmi.spawn(Command(SELF, host="n2"))
        if CHILD or RANK in (1, 2):
            await_file("go")
        pmi.fence()
        pmi.finalize()
    """)
    running = sh.start("srun -N2 -n4 ./client")
    stuck = "brood ps >table; grep -q 'fence for ranks 1-2,' table && grep -q 'n2 .* running' <(tail -n+3 table)"
    table = sh(f"stuck() {{ {stuck}; }}; soon stuck; cat table").out
    child = rf"  {job}\.{sh.first_child} +client +1 +n2 "
    assert re.search(rf"\n{job}\.0 +client +4 +n1,n2 +PMI-2 +running +0:\d\d\n{child}", table)
    assert f"{job}.0 has published ocean\nfree slots: 11 of 16\n" in table
    listing = json.loads(sh("brood ps --json $JOB").out)
    parent, child = listing["steps"]
    assert (parent["parent"], child["parent"]) == (None, f"{job}.0")
    assert [(wait["in"], wait["missing"]) for wait in parent["waits"]] == [
        ("fence", [{"step": f"{job}.0", "ranks": [1, 2]}])
    ]
    assert (listing["names"], listing["slots"]) == ([{"name": "ocean", "step": f"{job}.0"}], {"free": 11, "total": 16})
    sh("touch go")
    running.wait()


def test_ps_narrows_a_stuck_pmix_fence_to_the_ranks_of_a_node(sh, job):
    running = sh.start(f"{STALL} straggle")
    sh("stuck() { brood ps | grep 'waits in fence for ranks 2-3,'; }; soon test -e started; soon stuck; touch go")
    running.wait()


SUSPENSIONS = {
    "brood": ("brood suspend $STEP", "brood resume $STEP"),
    "scontrol": ("scontrol suspend $JOB", "scontrol resume $JOB"),
}


@pytest.mark.parametrize("way", SUSPENSIONS)
def test_time_spent_suspended_counts_against_no_fence_or_modex_deadline(sh, job, way):
    suspend, resume = SUSPENSIONS[way]
    running = sh.start(f"BROOD_MODEX_TIMEOUT=3 {STALL} stall")
    sh(f"soon test -e asking; {suspend}; sleep 3.5", user="root")
    if way == "scontrol":
        refused(sh, "signal USR1 $STEP", "suspended by Slurm")
    sh(f"touch go; {resume}", user="root")
    assert running.wait().err == ""


def test_a_spawn_during_the_grace_period_waits_for_resume_however_long_that_takes(sh, job):
    sh.client("""
        import signal
        pmi = connect()
        signal.signal(signal.SIGTSTP, lambda *_: (touch("asking"), say(pmi.spawn(shell("touch child")))))
        touch("ready")
        await_file("child")
        pmi.finalize()
    """)
    running = sh.start("BROOD_SPAWN_TIMEOUT=3 BROOD_SUSPEND_GRACE=1 srun -N1 -n1 ./client")
    sh("soon test -e ready; brood suspend $STEP; sleep 3; test -e asking -a ! -e child")
    assert f"{job}.0 is spawning 1 of /bin/sh" in sh("brood ps; brood resume $STEP").out
    assert running.wait().lines == ["True"]


def test_time_suspended_by_slurm_counts_against_no_spawn_deadline(sh, job):
    sh.client("pmi = connect(); say(pmi.spawn(Command('true'))); pmi.finalize()")
    sh.write("prolog", "#!/bin/sh\n[ $SLURM_STEP_ID = 0 ] || until [ -e go ]; do touch held; sleep 0.05; done\n")
    running = sh.start("BROOD_SPAWN_TIMEOUT=3 srun -N1 -n1 --task-prolog=$PWD/prolog ./client")
    sh("soon test -e held; scontrol suspend $JOB; sleep 3.5; touch go; scontrol resume $JOB", user="root")
    assert running.wait().lines == ["True"]


@pytest.mark.root
def test_a_stranger_may_not_act_on_a_family_but_root_may(sh, job):
    running = sh.start("srun -N1 -n1 sh -c 'touch ready; sleep 300'")
    sh("soon test -e ready")
    for verb in ("ps", "signal TERM", "suspend", "resume", "terminate"):
        refused(sh, f"{verb} $STEP", "permission denied", user="stranger")
    sh("brood wait $JOB", 2, user="stranger").complained("permission denied")
    sh("brood ps | grep running; brood suspend $STEP; brood terminate $STEP", user="root")
    running.wait(137)


# As at most sites, the controller runs under an account of its own. Here that is the stranger's.
OWN_ACCOUNT = [
    "SlurmUser=bin",
    "StateSaveLocation=/tmp/state",
    "SlurmctldPidFile=/tmp/pid",
    "SlurmctldLogFile=/tmp/log",
]


@pytest.mark.cluster(conf=OWN_ACCOUNT, separate_hosts=True)
def test_slurm_user_may_act_on_a_family_from_any_host(sh, job):
    sh.client("pmi = connect(); assert pmi.spawn(shell('touch ready; sleep 300')); time.sleep(300)")
    running = sh.start("srun -N1 -n1 ./client")
    assert sh("soon test -e ready; ps -o user= -C slurmctld").lines == ["bin"]
    sh("brood suspend $STEP", user="stranger")
    sh("brood terminate $STEP", user="stranger", host="login")
    running.wait(137)


@pytest.mark.cluster(separate_hosts=True)
@launchers
def test_a_hub_outside_the_allocation_is_controlled_from_other_hosts(sh, job):
    sh.client("pmi = connect(); assert pmi.spawn(shell('touch ready; sleep 300')); time.sleep(300)")
    running = sh.start("srun -N1 -n1 ./client", host="login")
    assert f"  {job}.{sh.first_child} " in sh("soon test -e ready; brood ps").out
    assert sh("brood suspend $STEP; ps -o state= -C client,sleep", host="n2").lines == ["T", "T"]
    refused(sh, "terminate $STEP", "permission denied", user="stranger")
    sh("brood resume $STEP; exits 1 brood wait --timeout 0.2", user="root")
    waiting = sh.start("brood wait", host="n1")
    sh("brood terminate $STEP")
    waiting.wait()
    running.wait(137)

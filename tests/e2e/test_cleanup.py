"""However srun is stopped, no descendant, step or file is left.

Each family runs inside an allocation that outlasts it, so that Slurm's own clean-up at the end of a
job hides nothing. The harness makes the check.
"""

import pytest

from harness import launchers, mpis

# With job control srun has a process group of its own, as at a terminal, where Ctrl-C goes to all of it.
ENDINGS = {
    "ctrl-c": "while kill -INT -- -$srun 2>/dev/null; do sleep 0.2; done",
    "sigterm": "kill -TERM $srun",
    "sigkill": "kill -KILL $srun",
    "scancel": "scancel $JOB.0",
}


def stop(sh, ending, program, ready):
    sh.allocate()
    sh(f"""
        set -m
        srun --jobid=$JOB -N1 -n1 {program} &
        srun=$!
        soon {ready}
        {ENDINGS[ending]}
        exits failure wait $srun
    """)


@mpis("mpich5", "ompi5")
@pytest.mark.parametrize("ending", ["ctrl-c", "sigkill", "scancel"])
@launchers
def test_a_connected_mpi_family_leaves_nothing(sh, ending):
    stop(sh, ending, "$BIN/heartbeat .", "all_alive")


@pytest.mark.parametrize("ending", ENDINGS)
@launchers
def test_three_generations_that_are_not_connected_leave_nothing(sh, ending):
    sh.client("""
        pmi = connect()
        assert pmi.spawn(shell("touch ready; sleep 300", host="n2") if CHILD else Command(SELF))
        time.sleep(300)
    """)
    stop(sh, ending, "./client", "test -e ready")


@pytest.mark.parametrize("ending", ["ctrl-c", "sigterm", "sigkill"])
@launchers
def test_children_that_have_outlived_their_parent_leave_nothing(sh, ending):
    sh.client("""
        pmi = connect()
        wait_for_parent = "while squeue -hs -o %j | grep -qx client; do sleep 0.05; done"
        assert pmi.spawn(shell(wait_for_parent + "; touch ready; sleep 300", n=2))
        pmi.finalize()
    """)
    stop(sh, ending, "./client", "test -e ready")


@pytest.mark.parametrize("ending", ["ctrl-c", "sigkill", "scancel"])
@launchers
def test_spawns_in_flight_leave_nothing(sh, ending):
    sh.client("""
        pmi = connect()
        for turn in range(200):
            pmi.spawn(Command("sleep", "300"))
            touch(f"spawned{turn}")
        time.sleep(300)
    """)
    stop(sh, ending, "-n3 ./client", "test -e spawned1")

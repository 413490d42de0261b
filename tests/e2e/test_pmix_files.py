"""Open MPI's files in /tmp and /dev/shm. After each test the harness checks that none is left."""

import pytest

from harness import FAILURE, mpis

pytestmark = mpis("ompi4", "ompi5")


@pytest.fixture(autouse=True)
def shared_memory(sh):
    sh.env["OMPI_MCA_btl"] = "self,tcp," + ("vader" if sh.mpi == "ompi4" else "sm")


def test_nothing_is_left_after_success_or_abort(sh):
    sh("srun -N2 -n4 $BIN/hello 4; exits 7 srun -N2 -n4 $BIN/leave abort 7").printed("ok")


def test_nothing_is_left_after_a_cancel(sh):
    running = sh.start("srun -N1 -w n1 -n2 $BIN/idle")
    sh("soon test -e started")
    assert any("segment" in path.name for path in sh.cluster.path("/dev/shm", "n1").iterdir())
    sh("scancel --me")
    running.wait(FAILURE)


def test_a_sweep_that_is_killed_is_done_again(sh):
    running = sh.start("srun -N1 -w n1 -n1 $BIN/idle")
    sh(
        """
        soon test -e started
        # So much to remove that the sweep can be caught at it.
        cd /tmp/brood-*
        mkdir padding
        seq -f padding/%g 200000 | xargs mkdir
        pkill -KILL -f 'brood [n]ode'
        until pkill -STOP -f 'brood [s]weep'; do :; done
        # The next sweep has a deadline, so it gets only the step's own files.
        mv padding /tmp/padding
        # Slurm may have killed it already, as it ends the step.
        pkill -KILL -f 'brood [s]weep' || true
        rm -r /tmp/padding
        """,
        host="n1",
    )
    running.wait(FAILURE)


@pytest.mark.root
def test_ranks_with_a_private_tmp_and_dev_shm_start(sh):
    contain = "mount -t tmpfs none /tmp; mount -t tmpfs none /dev/shm; exec $BIN/hello 2"
    sh(f"srun -N2 -n2 unshare --mount sh -ec '{contain}'", user="root").printed("ok")

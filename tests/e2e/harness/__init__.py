"""Runs bash snippets on real Slurm clusters, made by `brood cluster`. docs/testing.md is the manual.

    from harness import mpis

    @mpis("mpich5", "ompi5")                        # once for each; $BIN holds that MPI's programs
    @pytest.mark.cluster(nodes=3)                   # any fields of Config; two nodes without it
    def test_a_missing_program_is_named(sh):
        done = sh("job srun -n1 $BIN/spawn_missing")     # fails the test unless the status is 0
        done.printed("ok")
        done.complained("/nonexistent/program")          # exactly one brood: line, which matches

`sh` is a Shell. Its snippets run as an ordinary user in a new directory, after prelude.sh. A program
that a snippet names as $BIN/NAME or $PLAIN/NAME is compiled from programs/NAME.c first.

Tests with the same Config share a cluster, so job ids differ from run to run. After each test no
rank, server, srun or step may be left; other jobs are then cancelled, and no process at all, nor any
file in a host's /tmp or /dev/shm, may be left. The cluster of a test that fails is not used again.
"""

from .cluster import CONF, Cluster, Config
from .mpi import CACHE, mpis
from .shell import FAILURE, Result, Running, Shell, launchers

__all__ = ["CACHE", "CONF", "FAILURE", "Cluster", "Config", "Result", "Running", "Shell", "launchers", "mpis"]

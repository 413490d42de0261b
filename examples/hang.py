"""This hangs: rank 2 waits for a file that nobody writes, and the others wait for rank 2."""

import os
import time

from mpi4py import MPI


def wait_for_input() -> None:
    while not os.path.exists("input.dat"):
        time.sleep(1)


if MPI.COMM_WORLD.rank == 2:
    wait_for_input()
MPI.COMM_WORLD.Barrier()

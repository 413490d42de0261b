"""futures.py WORKERS [auto]: MPIPoolExecutor spawns WORKERS processes and gets right answers.

With "auto" max_workers is left out, so the pool sizes itself from MPI_UNIVERSE_SIZE - 1.
"""

import sys

from mpi4py import MPI
from mpi4py.futures import MPIPoolExecutor


def square(x: int) -> tuple[int, int, bool]:
    return x * x, MPI.COMM_WORLD.Get_size(), MPI.Comm.Get_parent() != MPI.COMM_NULL


if __name__ == "__main__":
    workers = int(sys.argv[1])
    with MPIPoolExecutor(None if sys.argv[2:] == ["auto"] else workers) as pool:
        got = list(pool.map(square, range(20)))
    if got != [(x * x, workers, True) for x in range(20)]:
        sys.exit(f"FAIL: wanted {workers} spawned workers, got (square, workers, spawned) = {got[-1]}")
    print("ok")

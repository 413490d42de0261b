"""hangs.py NAME: as hangs.c."""

import queue
import sys

from mpi4py import MPI

world = MPI.COMM_WORLD


def next_task() -> None:
    queue.SimpleQueue[int]().get()  # @queue


def exchange() -> None:
    world.Ssend(bytearray(1), 1 - world.rank)  # @send


world.Barrier()
if sys.argv[1] == "queue" and world.rank == 2:
    next_task()  # @task
if sys.argv[1] == "sends" and world.rank < 2:
    exchange()  # @exchange
world.Barrier()  # @barrier

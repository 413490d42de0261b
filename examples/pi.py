"""pi.py INTERVALS: the ranks integrate 4 / (1 + x^2) from 0 to 1 together."""

import sys

from mpi4py import MPI

world = MPI.COMM_WORLD
intervals = int(sys.argv[1])
middles = ((i + 0.5) / intervals for i in range(world.rank, intervals, world.size))
pi = world.reduce(sum(4 / (1 + x * x) for x in middles) / intervals)
if world.rank == 0:
    print(f"{world.size} ranks, {intervals} intervals: pi is about {pi:.8f}")

"""One rank spawns a worker for each free slot, and the workers count primes."""

import math

from mpi4py.futures import MPIPoolExecutor


def is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))


if __name__ == "__main__":
    with MPIPoolExecutor() as pool:
        count = sum(pool.map(is_prime, range(2, 100_000), chunksize=5000))
        print(f"{count} primes below 100000; workers: {pool.num_workers}")

"""Times many small runs in one job, beside the other launchers.

ensemble.py PROGRAMS REPEATS RUNS: in each of REPEATS rounds, each launcher makes RUNS runs of one rank.
"""

import contextlib
import functools
import os
import sys

from paired import OUTSIDE, PREFIX, Job, Rounds, add_round, jobs, median, ratio, show

BROOD = "brood run -n 1"


def rates(title: str, both: tuple[Job, Job | None], program: str, peers: dict[str, str], size: tuple[int, int]) -> bool:
    """Prints the runs a second of brood and of each peer. False if a run of brood's has failed."""
    (own, older), (repeats, runs) = both, size
    places = {"brood": (own, BROOD)} | {who: (own, launcher) for who, launcher in peers.items()}
    places |= {"older": (older, BROOD)} if older else {}
    loop = f"seq {runs} | xargs -P4 -I@ %s {program} >/dev/null"
    each = {who: functools.partial(job.measure, loop % words, 30 + runs) for who, (job, words) in places.items()}
    rounds: Rounds = {}
    for _ in range(repeats):
        add_round(rounds, each)
    print(title)
    for who in places:
        ms = median(rounds[who], "wall")
        compared = "" if who == "brood" else show(ratio(rounds[who], rounds["brood"], "wall"))
        print(f"  {who:14}{runs * 1000 / ms if ms else 0:8.1f}  {compared}".rstrip())
    return all(rounds["brood"])


def sizes(program: str, repeats: int, runs: int) -> bool:
    """Prints the time of a run in a large job over that in a small one."""
    script = f"""
        now() {{ echo ${{EPOCHREALTIME/[.,]/}}; }}
        run() {{ {BROOD} {program} >/dev/null; }}
        start=$(now); run; echo first $(($(now) - start)); run
        start=$(now); for _ in $(seq {runs}); do run; done; echo later $((($(now) - start) / {runs}))
    """
    rounds: Rounds = {}
    with contextlib.closing(Job(PREFIX, 2)) as small, contextlib.closing(Job(PREFIX, 16)) as large:
        for _ in range(repeats):
            add_round(rounds, {"2": lambda: small.measure(script, 600), "16": lambda: large.measure(script, 600)})
    print("\nOne run after another: ms in a job of 2 nodes, in one of 16, and the second over the first")
    for figure, name in (("first", "after a pause"), ("later", "later ones")):
        times = "".join(f"{(median(rounds[nodes], figure) or 0) / 1000:8.1f}" for nodes in ("2", "16"))
        print(f"  {name:14}{times}  {show(ratio(rounds['16'], rounds['2'], figure))}")
    return all(rounds["2"] + rounds["16"])


def main(programs: str, repeats: int, runs: int) -> int:
    size, tools = (repeats, runs), f"{os.environ['OMPI5']}/bin"
    print("\nRuns of one rank a second, four at a time, and brood's rate over each peer's with its quartiles")
    with jobs(4) as both:
        peers = {"srun": "srun --exact --mpi=pmi2 -N1 -n1", "hydra": "env SLURM_MPI_TYPE=none mpiexec.mpich -n 1"}
        good = rates("PMI-1, in 4 nodes", both, f"{programs}/pmi1_init", peers, size)
        peers = {"srun": "srun --exact --mpi=pmix -N1 -n1"}
        good &= rates("PMIx, in 4 nodes", both, f"{programs}/pmix_init", peers, size)
    with jobs(1) as both:
        # Open MPI 5's standing launcher, which is started before the clock is.
        start = f"{tools}/prte --allow-run-as-root --host localhost:8 --report-uri {programs}/prte.uri --daemonize"
        ready = f"until test -s {programs}/prte.uri; do sleep 0.1; done"
        both[0].measure(f"{OUTSIDE}rm -f {programs}/prte.uri; {start} &>/dev/null; {ready}")
        at = f"--dvm-uri file:{programs}/prte.uri"
        peers = {"prun": f"{tools}/prun --allow-run-as-root {at} --bind-to none -n 1"}
        good &= rates("PMIx with libpmix 5, in 1 node", both, f"{programs}/pmix5/pmix_init", peers, size)
        both[0].measure(f"{tools}/pterm {at} >/dev/null")
    good &= sizes(f"{programs}/pmi1_init", repeats, max(runs // 4, 1))
    return int(not good)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))

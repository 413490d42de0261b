"""Measures the pool under load, inside an allocation.

pool.py PROGRAMS slots RUNS: how many slots are in use while runs of 1, 2, 4 and 8 ranks and of 1 s wait their turn.
pool.py PROGRAMS endurance RUNS: the time of a run, and the pool's and the keepers' size, over that many runs.
"""

import itertools
import os
import random
import subprocess
import sys
import time
from pathlib import Path

from footprint import anonymous_mib, usage

BATCHES = 10


def slots(programs: str, runs: int) -> None:
    total, env = int(os.environ["SLURM_NTASKS"]), os.environ | {"BROOD_OVERSUBSCRIBE": "wait"}
    sizes = random.Random(1).choices((1, 2, 4, 8), k=runs)
    argvs = [["brood", "run", "-n", str(size), f"{programs}/nap"] for size in sizes]
    log = Path(programs, "naps")
    log.write_text("")
    with log.open("a") as output:
        begun = time.monotonic()
        callers = [subprocess.Popen(argv, env=env, stdout=output, stderr=subprocess.DEVNULL) for argv in argvs]
        failed = sum(caller.wait() != 0 for caller in callers)
        seconds = time.monotonic() - begun
    naps = [(int(start) / 1e6, int(end) / 1e6) for start, end in map(str.split, log.read_text().splitlines())]
    if failed or len(naps) != sum(sizes):
        sys.exit(f"{failed} of {runs} runs failed, and {len(naps)} of {sum(sizes)} ranks ran")

    first, last = min(start for start, _ in naps), max(start for start, _ in naps)
    while_waiting = sum(min(end, last) - start for start, end in naps) / (last - first) / total
    overall = sum(end - start for start, end in naps) / seconds / total
    changes = sorted(change for start, end in naps for change in ((start, 1), (end, -1)))
    most = max(itertools.accumulate(step for _, step in changes))
    print(f"\n{runs} runs of 1 s with {len(naps)} ranks wait for {total} slots, and take {seconds:.1f} s")
    print(f"Slots in use: {while_waiting:.1%} until the last run starts, {overall:.1%} in all, and at most {most}")
    if most > total:
        sys.exit("more ranks have run at once than there are slots")


def largest(command: str) -> str:
    """The pid shows whether it has stayed the same process."""
    found = subprocess.run(["pgrep", "-f", f"^[^ ]*brood {command}( |$)"], capture_output=True, text=True, check=False)
    try:
        process = max((Path("/proc", pid) for pid in found.stdout.split()), key=anonymous_mib, default=None)
        return f"{usage(process)} (pid {process.name})" if process else "none"
    except OSError:  # That of a run has just ended.
        return largest(command)


def endurance(programs: str, runs: int) -> None:
    each = max(runs // BATCHES, 1)
    print("\nRuns of one rank, four at a time, and the pool and the largest keeper after them")
    for batch in range(1, BATCHES + 1):
        start = time.monotonic()
        loop = f"seq {each} | xargs -P4 -I@ brood run -n 1 {programs}/pmi1_init >/dev/null"
        subprocess.run(loop, shell=True, check=True)
        ms = (time.monotonic() - start) * 1000 / each
        print(f"after {batch * each}: {ms:.2f} ms each; pool {largest('pool')}; keeper {largest('keeper')}")


if __name__ == "__main__":
    {"slots": slots, "endurance": endurance}[sys.argv[2]](sys.argv[1], int(sys.argv[3]))

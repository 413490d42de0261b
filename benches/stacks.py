"""Measures `brood stacks` on all tasks of an allocation, and how long it holds a rank.

stacks.py PROGRAMS
"""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

RUNS = 5
READS = 50


def stacks(*options: str) -> tuple[float, list[dict[str, Any]]]:
    """The seconds that it took, and the groups, all of which must have been read."""
    start = time.perf_counter()
    text = subprocess.check_output(["brood", "stacks", "--json", *options], text=True)
    seconds, groups = time.perf_counter() - start, json.loads(text)["groups"]
    for group in groups:
        if not any(frame["function"] == "main" for frame in group["threads"][0]["frames"]):
            sys.exit(f"these ranks were not read: {group}")
    return seconds, groups


def main(programs: str) -> None:
    print("\nRank 0 waits for its input, and all others for it in a fence")
    srun = ["srun", "--mpi=brood", "--input=0"]
    with subprocess.Popen([*srun, f"{programs}/pmi2_hold"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as step:
        assert step.stdout
        step.stdout.readline()
        for options in ([], ["--all"]):
            runs = [stacks(*options) for _ in range(RUNS)]
            times, sizes = [seconds for seconds, _ in runs], [len(group["ranks"]) for group in runs[-1][1]]
            command = " ".join(["brood stacks", *options])
            print(f"{command}: {statistics.median(times):.2f} s, at most {max(times):.2f} s; groups of {sizes}")
        step.communicate(b"\n")

    enough = Path("enough")
    enough.unlink(missing_ok=True)
    with subprocess.Popen([*srun, "-N1", "-n1", f"{programs}/pmi2_held"], stdout=subprocess.PIPE, text=True) as rank:
        assert rank.stdout
        rank.stdout.readline()
        try:
            for _ in range(READS):
                stacks()
        finally:
            enough.touch()
        print(f"In {READS} reads, a rank that spins was held for at most {rank.stdout.readline().strip()} ms")
    enough.unlink()
    if step.returncode or rank.returncode:
        sys.exit("a step failed")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Paired runs on throw-away clusters: the launchers of a row run one after another, and are compared round by round.

Run as a program inside an allocation, this times each script that it reads, for `Job`.
"""

import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping

Figures = dict[str, float]
# A launcher's figures in each round. Those of a run that has failed are empty.
Rounds = dict[str, list[Figures]]

# The prefixes of the build to measure, and of an older one to compare it with.
PREFIX, OLDER = os.environ.get("BROOD_PREFIX", ""), os.environ.get("OLDER", "")

# Begins a script that is to run as if there were no job.
OUTSIDE = "unset ${!SLURM@}; "


class Job:
    """An allocation of 8 tasks a node, on a cluster of its own that has the brood of `prefix`."""

    def __init__(self, prefix: str, nodes: int) -> None:
        # With a tree wider than the job, the data-less fence of Slurm's pmix plugin never leaves a node.
        cluster = [f"{prefix}/bin/brood", "cluster", f"-N{nodes}", "-c8", f"-xTreeWidth={max(nodes, 2)}", "-t7200"]
        argv = [*cluster, "--", "salloc", "-Q", f"-N{nodes}", f"-n{nodes * 8}", sys.executable, "-Bu", __file__]
        self.process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
        self.measure("true")

    def measure(self, script: str, seconds: int = 60) -> Figures:
        """What a script of bash's has printed, and its `wall` time in ms. Nothing if it has failed."""
        assert self.process.stdin and self.process.stdout
        print(json.dumps([script, seconds]), file=self.process.stdin)
        figures: Figures = json.loads(self.process.stdout.readline() or sys.exit("the cluster has ended"))
        return figures

    def close(self) -> None:
        self.process.communicate()


@contextlib.contextmanager
def jobs(nodes: int) -> Iterator[tuple[Job, Job | None]]:
    """One of this build's, and one of the older build's if that is named."""
    with contextlib.ExitStack() as stack:
        own = stack.enter_context(contextlib.closing(Job(PREFIX, nodes)))
        yield own, stack.enter_context(contextlib.closing(Job(OLDER, nodes))) if OLDER else None


def add_round(rounds: Rounds, runs: Mapping[str, Callable[[], Figures]]) -> None:
    for who in random.sample(sorted(runs), len(runs)):
        rounds.setdefault(who, []).append(runs[who]())


def median(rounds: list[Figures], figure: str) -> float | None:
    values = [figures[figure] for figures in rounds if figure in figures]
    return statistics.median(values) if values else None


def ratio(over: list[Figures], under: list[Figures], figure: str) -> tuple[float, float, float] | None:
    """The quartiles of one launcher's figure over another's in the same round."""
    ratios = [a[figure] / b[figure] for a, b in zip(over, under, strict=True) if figure in a and b.get(figure)]
    if not ratios:
        return None
    low, middle, high = statistics.quantiles(ratios, method="inclusive") if ratios[1:] else ratios * 3
    return low, middle, high


def show(quartiles: tuple[float, float, float] | None) -> str:
    return "{1:.2f}x, {0:.2f} to {2:.2f}".format(*quartiles) if quartiles else "failed"


def time_script(script: str, seconds: int) -> Figures:
    # What the last run has left of its steps would take a share of the processors.
    while subprocess.check_output(["squeue", "-hs"]):
        time.sleep(0.05)
    argv = ["timeout", "--foreground", "-k3", str(seconds), "bash", "-o", "pipefail", "-ec", script]
    start = time.monotonic()
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    wall = (time.monotonic() - start) * 1000
    if done.returncode:
        print(f"{script} failed: {done.stderr[:200]!r}", file=sys.stderr)
        return {}
    lines = map(str.split, done.stdout.splitlines())
    return {"wall": wall} | {words[0]: float(words[1]) for words in lines if len(words) == 2}


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(time_script(*json.loads(line))))

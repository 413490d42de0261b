"""Measures how brood's costs grow, inside an allocation.

growth.py PROGRAMS fence: the peak memory of the node servers in a large fence, with one rank on each node.
growth.py PROGRAMS growth: the time of ten times the keys, names, ranks on a node and live worlds.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

from footprint import field, servers

Figures = dict[str, float]
PROTOCOLS = ("pmi2", "pmix")


def run(*argv: str, at_pause: Callable[[], Figures] = dict, may_fail: bool = False) -> Figures:
    """What a step has printed, what `at_pause` has measured, and its wall time, in ms."""
    figures: Figures = {}
    start = time.monotonic()
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as step:
        assert step.stdin and step.stdout
        for words in map(str.split, step.stdout):
            if words == ["paused"]:
                figures |= at_pause()
                step.stdin.close()
            elif words[0] != "ranks":
                figures[words[0]] = float(words[1])
    if step.returncode and not may_fail:
        sys.exit(f"{argv} failed")
    return figures or {"launch": (time.monotonic() - start) * 1000}


def peak_memory() -> Figures:
    return {"peak": max(field(server / "status", "VmHWM") for server in servers()) * 1024 / 1e6}


def fences(programs: str) -> None:
    nodes = int(os.environ["SLURM_JOB_NUM_NODES"])
    print(f"\nA fence on {nodes} nodes: the largest peak of any node server, above that in a fence of next to nothing")
    libpmix5 = f"BROOD_PMIX_LIBRARY={os.environ['LIBPMIX5']}"
    for label, protocol, variables in (
        ("PMI-2", "pmi2", []),
        ("libpmix 4", "pmix", []),
        ("libpmix 5", "pmix", [libpmix5]),
    ):
        for fanout in (4, 16):
            srun = [
                "env",
                *variables,
                f"BROOD_FANOUT={fanout}",
                "srun",
                "--mpi=brood",
                "--input=0",
                f"{programs}/{protocol}_grow",
            ]
            base = run(*srun, "fence", "1", at_pause=peak_memory)["peak"]
            for megabytes in (10, 100):
                figures = run(*srun, "fence", str(megabytes * 1000 // nodes), at_pause=peak_memory)
                peak = figures["peak"] - base
                print(f"{label}, fan-out {fanout}, {megabytes} MB: {peak:.0f} MB, {peak / megabytes:.1f}x")


def control_family() -> Figures:
    """Times the commands on the job's first step that runs."""
    step = subprocess.check_output(["squeue", "-hs", "-o%i"], text=True).split()[0]
    figures = {}
    for command in ("suspend", "resume", "terminate"):
        start = time.monotonic()
        subprocess.run(["brood", command, step], check=True)
        figures[command] = (time.monotonic() - start) * 1000
    return figures


def compare(label: str, counts: Sequence[int], measure: Callable[[str], Figures]) -> None:
    while subprocess.check_output(["squeue", "-hs"]):
        time.sleep(0.05)
    few, many = (measure(str(count)) for count in counts)
    cells = (f"{phase} {few[phase]:.0f} to {many[phase]:.0f} ({many[phase] / few[phase]:.1f}x)" for phase in few)
    print(f"{label}, {counts[0]} to {counts[1]}:", "; ".join(cells))


def grow(programs: str, protocol: str) -> None:
    program, srun = f"{programs}/{protocol}_grow", ["srun", "--quiet", "--mpi=brood"]
    pair, alone = ["-N2", "-n2", program, "keys"], [*srun, "-N1", "-n1", program]
    compare(f"{protocol} keys", (1000, 10000), lambda count: run(*srun, *pair, count))
    compare(
        f"{protocol} keys, Slurm's plugin", (1000, 10000), lambda count: run("srun", f"--mpi={protocol}", *pair, count)
    )
    compare(f"{protocol} names", (2000, 20000), lambda count: run(*alone, "names", count))
    crowded = [*srun, "-N1", "--overcommit", "-n"]
    compare(f"{protocol} ranks on a node", (25, 250), lambda count: run(*crowded, count, f"{programs}/{protocol}_init"))

    def worlds(count: str) -> Figures:
        return run(*alone, "worlds", count, at_pause=control_family, may_fail=True)

    for launcher in ("step", "fork"):
        os.environ["BROOD_LAUNCHER"] = launcher
        compare(f"{protocol} live worlds, {launcher}", (25, 250), worlds)
    del os.environ["BROOD_LAUNCHER"]


def main(programs: str, part: str) -> None:
    if part == "fence":
        return fences(programs)
    print("\nTen times as many, in ms")
    for protocol in PROTOCOLS:
        grow(programs, protocol)


if __name__ == "__main__":
    main(*sys.argv[1:])

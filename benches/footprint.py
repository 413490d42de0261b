"""Measures brood's memory, threads, descriptors and wake-ups, inside an allocation of 8 tasks a node.

footprint.py PROGRAMS
"""

import subprocess
import sys
import time
from collections.abc import Container, Iterator
from pathlib import Path


def field(path: Path, *names: str) -> int:
    """The sum of some `Name: number` lines of a file in /proc."""
    pairs = (line.split(":", 1) for line in path.read_text().splitlines())
    return sum(int(value.split()[0]) for name, value in pairs if name in names)


def anonymous_mib(process: Path) -> float:
    """Not private pages: those include the executable's whenever no other process has it mapped."""
    return field(process / "smaps_rollup", "Anonymous") / 1024


def wakeups(threads: list[Path]) -> int:
    return sum(field(thread / "status", "voluntary_ctxt_switches") for thread in threads)


def servers() -> list[Path]:
    found = subprocess.run(["pgrep", "-f", "/brood node$"], capture_output=True, text=True, check=True)
    return [Path("/proc", pid) for pid in found.stdout.split()]


def keepers() -> list[Path]:
    found = subprocess.run(["pgrep", "-f", "^[^ ]*/brood keeper$"], capture_output=True, text=True, check=True)
    return [Path("/proc", pid) for pid in found.stdout.split()]


def pauses(*argv: str, launcher: str = "step", seen: Container[int] = (1,)) -> Iterator[tuple[Path, str]]:
    """Runs a step. At each of its pauses that is to be `seen`, gives its srun and what it said."""
    srun = ["env", f"BROOD_LAUNCHER={launcher}", "srun", "--mpi=brood", "--input=0", *argv]
    with subprocess.Popen(srun, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as step:
        assert step.stdin and step.stdout
        for number, line in enumerate(step.stdout, 1):
            if number in seen:
                time.sleep(1)
                yield Path("/proc", str(step.pid)), line.strip()
            step.stdin.write("\n")
    if step.returncode:
        sys.exit(f"{argv} failed")


def usage(process: Path) -> str:
    threads, descriptors = (len(list((process / folder).iterdir())) for folder in ("task", "fd"))
    return f"{anonymous_mib(process):.2f} MiB, {threads} threads, {descriptors} descriptors"


def main(programs: str) -> None:
    print("\nA job that has exchanged its keys and holds still")
    for protocol in ("pmi2", "pmix"):
        for srun, _ in pauses(f"{programs}/{protocol}_hold"):
            threads = [thread for server in servers() for thread in (server / "task").iterdir()]
            threads += [thread for thread in (srun / "task").iterdir() if "brood" in (thread / "comm").read_text()]
            before = wakeups(threads)
            time.sleep(5)
            most = max(map(anonymous_mib, servers()))
            print(f"{protocol}: largest node server {most:.2f} MiB; {wakeups(threads) - before} wake-ups in 5 s")

    print("\nSpawns in a row")
    many = pauses("-N1", "-n1", f"{programs}/pmi2_spawn_many", "10", seen=(1, 5, 10))
    for batch, (srun, ms) in zip((1, 5, 10), many, strict=True):
        print(f"after {batch}00: {ms} ms each; srun {usage(srun)}; node server {usage(servers()[0])}")

    print("\nForked spawns in a row")
    many = pauses("-N1", "-n1", f"{programs}/pmi2_spawn_many", "100", launcher="fork", seen=(1, 50, 100))
    for batch, (srun, ms) in zip((1, 50, 100), many, strict=True):
        print(f"after {batch}00: {ms} ms each; srun {usage(srun)}; keeper {usage(max(keepers(), key=anonymous_mib))}")

    print("\nPut, fence and get, in ms")
    for keys, size in ((10, 100), (100, 100), (1000, 100), (100, 1000)):
        argv = ["srun", "--mpi=brood", f"{programs}/pmi2_volume", str(keys), str(size)]
        print(f"{keys} keys a rank of {size} bytes: {subprocess.check_output(argv, text=True).split()[1]}")


if __name__ == "__main__":
    main(*sys.argv[1:])

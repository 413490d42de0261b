"""Times brood beside the other launchers, shuffled in one run, inside an allocation of 8 tasks a node.

wireup.py PROGRAMS REPEATS OUTPUT.json [LAUNCHER...]: prints each figure's medians, and saves them.
"""

import collections
import json
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

PMI2, PMI1, PMIX = ("brood", "pmi2"), ("brood", "pmi2", "mpiexec"), ("brood", "pmix", "mpirun")

# What a row is called, its program, the figure that the program prints, and the launchers: brood's first.
FIGURES = [
    ("PMI-2 fence", "pmi2_wireup 6 ring", "fence", PMI2),
    ("PMI-2 fences back to back", "pmi2_wireup 6 ring", "barrier_loop", PMI2),
    ("PMI-2 get of all keys", "pmi2_wireup 6 ring", "get_all", PMI2),
    ("Ring", "pmi2_wireup 6 ring", "ring", PMI2),
    ("PMI-1 fence", "pmi1_wireup 6", "fence", PMI1),
    ("Launch of a PMI-2 init and finalize", "pmi2_init", "wall", PMI2),
    ("Spawn until it returns", "pmi2_spawn_time 5", "spawn_return", PMI2),
    ("PMIx collecting fence", "pmix_wireup 4", "fence", PMIX),
    ("PMIx get of all keys after it", "pmix_wireup 4", "get_all", PMIX),
    ("Direct modex, first get from a node", "pmix_dmdx single", "dmdx_cold", PMIX),
    ("Direct modex, later gets", "pmix_dmdx single", "dmdx_warm", PMIX),
    ("Direct modex, burst", "pmix_dmdx burst", "dmdx_burst", PMIX),
    ("Launch of a PMIx init and finalize", "pmix_init", "wall", PMIX),
    ("Forked PMI-1 spawn until ready", "pmi1_spawn_ready 15", "spawn_ready", ("brood-fork", "mpiexec")),
    ("Forked PMIx spawn until ready", "pmix_spawn_ready 15", "spawn_ready", ("brood-fork", "mpirun")),
    ("brood run of a PMI-1 program", "pmi1_init", "wall", ("brood-run", "mpiexec")),
    ("brood run of a PMIx program", "pmix_init", "wall", ("brood-run", "mpirun")),
]
# With real MPI libraries, on 4 nodes only. Those spin while they wait, so they get two ranks on each node.
MPI_FIGURES = [
    (f"{name}, {library}", f"{build}/{program}", figure, (ours, peer))
    for library, build, peer in (("MPICH", "mpich", "mpiexec"), ("Open MPI", "ompi", "mpirun"))
    for name, program, figure, ours in (
        ("MPI_Init to exit", "mpi_init", "wall", "brood"),
        ("MPI_Init to exit, brood run", "mpi_init", "wall", "brood-run"),
        ("Spawn round", "mpi_spawn_round", "round", "brood"),
        ("Forked spawn round", "mpi_spawn_round", "round", "brood-fork"),
    )
]
# Every rank gets every rank's key in each round, so at 64 nodes two rounds must do.
FEWER_ROUNDS = {
    "pmi2_wireup 6 ring": "pmi2_wireup 2 ring",
    "pmi1_wireup 6": "pmi1_wireup 2",
    "pmix_wireup 4": "pmix_wireup 2",
}


def command(launcher: str, program: str, ranks: int) -> list[str]:
    mpiexec = f"{os.environ['MPICH']}/bin/mpiexec" if "/mpich/" in program else "mpiexec.mpich"
    if "spawn_ready" in program or "spawn_round" in program:  # One rank, under each launcher's fastest way to spawn.
        return {
            "brood": ["srun", "--mpi=brood", "-N1", "-n1"],
            "brood-fork": ["env", "BROOD_LAUNCHER=fork", "srun", "--mpi=brood", "-N1", "-n1"],
            "mpiexec": [mpiexec, "-launcher", "fork", "-n", "1"],
            "mpirun": ["mpirun.openmpi", "--bind-to", "none", "-n", "1"],
        }[launcher]
    nodes = int(os.environ["SLURM_JOB_NUM_NODES"])
    each = 2 if program.endswith("mpi_init") else ranks // nodes
    size = ["-n", str(nodes * each)]
    if launcher == "brood-run":
        return ["brood", "run", *size, "--ppn", str(each)]
    if launcher == "mpiexec":
        return [mpiexec, *size, "-ppn", str(each)]
    if launcher == "mpirun":
        return ["mpirun.openmpi", *size, "--map-by", f"ppr:{each}:node", "--bind-to", "none"]
    return ["srun", f"--mpi={launcher}", "-m", "block", *size, f"--ntasks-per-node={each}"]


def measure(launcher: str, program: str, ranks: int) -> dict[str, float]:
    """What the program printed, and its wall time; nothing if it failed."""
    while subprocess.check_output(["squeue", "-hs"]):
        time.sleep(0.05)
    # Without this, a spawn under Slurm's pmi2 plugin waits for ever.
    env = os.environ | ({"SLURM_OVERLAP": "1"} if launcher == "pmi2" and "spawn" in program else {})
    argv = [
        "timeout",
        "--foreground",
        "-k",
        "3",
        "30" if ranks <= 128 else "120",
        *command(launcher, program, ranks),
        *program.split(),
    ]
    start = time.monotonic()
    done = subprocess.run(argv, env=env, capture_output=True, text=True, check=False)
    wall = (time.monotonic() - start) * 1000
    values = {words[0]: float(words[1]) for words in map(str.split, done.stdout.splitlines()) if len(words) == 2}
    if done.returncode or values.get("ranks", ranks) != ranks:
        print(f"{launcher} failed on {program}: {done.stderr[:200]!r}", file=sys.stderr)
        return {}
    return values | {"wall": wall}


def main(programs: str, repeats: str, output: str, *only: str) -> int:
    ranks, nodes = int(os.environ["SLURM_NTASKS"]), int(os.environ["SLURM_JOB_NUM_NODES"])
    shorter = FEWER_ROUNDS if nodes >= 64 else {}
    rows = [
        (name, shorter.get(program, program), figure, [who for who in launchers if who in only or not only])
        for name, program, figure, launchers in FIGURES + MPI_FIGURES * (nodes == 4)
        if launchers[0] in only or not only
    ]
    runs = sorted({(who, program) for _, program, _, launchers in rows for who in launchers})
    samples = collections.defaultdict(list)
    for _ in range(int(repeats)):
        for who, program in random.sample(runs, len(runs)):
            for figure, value in measure(who, f"{programs}/{program}", ranks).items():
                samples[who, program, figure].append(value)

    print(f"\n{nodes} x {ranks // nodes} ranks, medians of {repeats} runs in ms, and each peer's time over brood's")
    table = {}
    for name, program, figure, launchers in rows:
        medians = {who: statistics.median(values) for who in launchers if (values := samples[who, program, figure])}
        times = {"brood" if who == launchers[0] else who: ms for who, ms in medians.items()}
        if len(samples[launchers[0], program, figure]) < int(repeats):
            print(f"{name:40}a run of brood failed")
            continue
        table[name] = times
        peers = (f"{who} {ms:.2f} ({ms / times['brood']:.2f}x)" for who, ms in times.items() if who != "brood")
        print(f"{name:40}brood {times['brood']:<9.2f}", "".join(f"{peer:28}" for peer in peers).rstrip())
    Path(output).write_text(json.dumps(table, indent=1))
    return int(len(table) < len(rows))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

"""Times brood beside the other launchers, in pairs, on nodes of 8 tasks.

wireup.py PROGRAMS NODES REPEATS OUTPUT.json [LAUNCHER...]: prints medians and ratios, and saves the ratios.
The variable ROWS may pick rows by a regular expression.
"""

import functools
import json
import os
import random
import re
import sys
from pathlib import Path

from paired import OUTSIDE, Figures, Job, Rounds, add_round, jobs, median, ratio, show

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
# These do not depend on the number of nodes, and are run on 4.
ONE_HOST = [
    ("One rank outside a job", "pmi1_init", "wall", ("brood-alone", "mpiexec-alone")),
    ("256 MiB of a rank's output", "spew 256", "wall", ("brood-run", "mpiexec")),
    ("PMIx 5 collecting fence", "pmix5/pmix_wireup 4", "fence", ("brood-alone", "mpirun-alone")),
    ("PMIx 5 get of all keys after it", "pmix5/pmix_wireup 4", "get_all", ("brood-alone", "mpirun-alone")),
    ("PMIx 5 fence and get of all keys", "pmix5/pmix_wireup 4", "cycle", ("brood-alone", "mpirun-alone")),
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


def command(launcher: str, program: str, nodes: int) -> tuple[str, int]:
    """The words before the program, and how many ranks they start."""
    mpiexec = f"{os.environ['MPICH']}/bin/mpiexec" if program.startswith("mpich/") else "mpiexec.mpich"
    if launcher.endswith("-alone"):
        ranks = 8 if "wireup" in program else 1
        mpirun = f"{os.environ['OMPI5']}/bin/mpirun --oversubscribe --bind-to none"
        words = {"brood-alone": "brood run", "mpiexec-alone": mpiexec, "mpirun-alone": mpirun}[launcher]
        return f"{OUTSIDE}{words} -n {ranks}", ranks
    if "spawn_ready" in program or "spawn_round" in program:  # One rank, under each launcher's fastest way to spawn.
        return {
            "brood": "srun --mpi=brood -N1 -n1",
            "brood-fork": "BROOD_LAUNCHER=fork srun --mpi=brood -N1 -n1",
            "mpiexec": f"{mpiexec} -launcher fork -n 1",
            "mpirun": "mpirun.openmpi --bind-to none -n 1",
        }[launcher], 1
    nodes, each = (1, 1) if program.startswith("spew") else (nodes, 2 if program.endswith("mpi_init") else 8)
    # Without this, a spawn under Slurm's pmi2 plugin waits for ever.
    overlap = "SLURM_OVERLAP=1 " if launcher == "pmi2" and "spawn" in program else ""
    words = {
        "brood-run": f"brood run --ppn {each}",
        # Its srun would otherwise start brood's node servers, as brood is the cluster's default.
        "mpiexec": f"SLURM_MPI_TYPE=none {mpiexec} -ppn {each}",
        "mpirun": f"mpirun.openmpi --map-by ppr:{each}:node --bind-to none",
    }.get(launcher, f"{overlap}srun --mpi={launcher} -m block --ntasks-per-node={each}")
    return f"{words} -n {nodes * each}", nodes * each


def measure(job: Job, launcher: str, programs: str, program: str, nodes: int) -> Figures:
    words, ranks = command(launcher, program, nodes)
    reader = " | cat >/dev/null" if program.startswith("spew") else ""
    figures = job.measure(f"{words} {programs}/{program}{reader}", 30 if nodes <= 16 else 120)
    if figures.get("ranks", ranks) != ranks:
        print(f"{launcher} started {figures['ranks']:.0f} ranks of {program}, and not {ranks}", file=sys.stderr)
        return {}
    return figures


def main(programs: str, nodes: int, repeats: int, output: str, only: list[str]) -> int:
    shorter = FEWER_ROUNDS if nodes >= 64 else {}
    rows = [
        (name, shorter.get(program, program), figure, [who for who in launchers if who in only or not only])
        for name, program, figure, launchers in FIGURES + (ONE_HOST + MPI_FIGURES) * (nodes == 4)
        if (launchers[0] in only or not only) and re.search(os.environ.get("ROWS", ""), name)
    ]
    # Rows with the same program and launchers share their runs.
    groups: dict[tuple[str, ...], Rounds] = {(program, *launchers): {} for _, program, _, launchers in rows}
    with jobs(nodes) as (own, older):
        for _ in range(repeats):
            for (program, ours, *peers), rounds in random.sample(list(groups.items()), len(groups)):
                places = {"brood": (own, ours)} | {peer.removesuffix("-alone"): (own, peer) for peer in peers}
                places |= {"older": (older, ours)} if older else {}
                run = functools.partial(measure, programs=programs, program=program, nodes=nodes)
                add_round(rounds, {who: functools.partial(run, *place) for who, place in places.items()})

    print(
        f"\n{nodes} x 8 ranks, medians of {repeats} rounds in ms, and each peer's time over brood's with its quartiles"
    )
    table = {}
    for name, program, figure, launchers in rows:
        rounds = groups[(program, *launchers)]
        if not all(figure in figures for figures in rounds["brood"]):
            print(f"{name:40}a run of brood failed")
            continue
        ratios = {who: ratio(rounds[who], rounds["brood"], figure) for who in sorted(rounds) if who != "brood"}
        table[name] = {who: quartiles for who, quartiles in ratios.items() if quartiles}
        cells = (f"{who} {median(rounds[who], figure) or 0:.2f} ({show(ratios[who])})" for who in ratios)
        print(f"{name:40}brood {median(rounds['brood'], figure):<9.2f}", "".join(f"{c:40}" for c in cells).rstrip())
    Path(output).write_text(json.dumps(table, indent=1))
    return int(len(table) < len(rows))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4], sys.argv[5:]))

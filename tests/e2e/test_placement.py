"""Where ranks really run. test_placement_peers.py has larger hosts, and the judges."""

import os
import re

import pytest

from harness import launchers, mpis

CPUS = sorted(os.sched_getaffinity(0))
pytestmark = pytest.mark.cluster(cpus=len(CPUS), conf=["TaskPlugin=task/affinity"])

WHERE = """
    pmi = connect()
    if CHILD or len(sys.argv) == 1:
        say(RANK, HOST, *sorted(os.sched_getaffinity(0)))
    else:
        assert pmi.spawn(Command(SELF, n=int(sys.argv[1]), **dict(word.split("=", 1) for word in sys.argv[2:])))
    pmi.finalize()
"""


def seen(done):
    """Each rank's host and CPUs, as ./client says them."""
    ranks = {int(rank): (host, [*map(int, cpus)]) for rank, host, *cpus in map(str.split, done.lines)}
    return [ranks[rank] for rank in range(len(ranks))]


def reported(text):
    """The same, as brood says them."""
    ranks = {}
    for rank, host, cpus in re.findall(r"rank (\d+) on (\S+) is (?:not bound|bound to CPUs? (\S+))", text):
        spans = [span.partition("-") for span in cpus.split(",") if span]
        own = [cpu for first, _, last in spans for cpu in range(int(first), int(last or first) + 1)]
        ranks[int(rank)] = (host, own or CPUS)
    return [ranks[rank] for rank in range(len(ranks))]


def test_ranks_run_where_the_dry_run_and_the_report_say(sh):
    first, second = CPUS[:2]
    sh.client(WHERE)
    sh.write("ranks", "\ufeffrank 1=n1 slot=*\r\n# A comment\r\nrank 0=+n1 slot=*")
    for options, expected in {
        "-n 2": [("n1", CPUS)] * 2,
        "-n 2 --bind-to hwthread --map-by node --cpu-list {0}": [("n1", [first]), ("n2", [first])],
        "--map-by ppr:1:node:PE=2:HWTCPUS --cpu-list {0},{1}": [("n1", CPUS[:2]), ("n2", CPUS[:2])],
        "-n 4 --map-by node --rank-by slot --bind-to rr": [(n, [cpu]) for n in ("n1", "n2") for cpu in CPUS[:2]],
        "-n 2 --bind-to user:{1},{0}": [("n1", [second]), ("n1", [first])],
        "--rankfile ranks": [("n2", CPUS), ("n1", CPUS)],
    }.items():
        run = f"brood run {options.format(first, second)}"
        done = sh(f"salloc -Q -N2 --exclusive sh -ec '{run} --dry-run ./client >dry; {run} --report-bindings ./client'")
        assert seen(done) == reported(done.err) == reported(sh.read("dry")) == expected, options


def test_the_parts_of_this_host_are_those_that_hwloc_finds(sh):
    sh.client(WHERE)
    for part, kind in {"hwthread": "pu", "core": "core", "numa": "numa", "package": "package"}.items():
        calc = f"hwloc-calc --restrict {sum(1 << cpu for cpu in CPUS):#x}"
        each = f"for at in $(seq 0 $(($({calc} -N {kind} all) - 1))); do {calc} --po -I pu {kind}:$at; done"
        parts = [sorted(map(int, line.split(","))) for line in sh(each).lines]
        assert [cpus for _, cpus in seen(sh(f"brood run --map-by ppr:1:{part} ./client"))] == parts, part


@pytest.mark.parametrize(
    "options, status, complaint",
    [
        ("--bind-to cores", 2, "cannot bind to `cores`: give none, hwthread, core"),
        ("--map-by ppr:2", 2, "as in ppr:2:package"),
        ("--map-by core:PE=0", 2, "`0` is not a number of 1 or more"),
        ("--rankfile gap", 2, "it has no line for rank 0"),
        ("--bind-to user:999", 127, "CPU 999 is not among the job's"),
        ("--bind-to core:999", 127, "each needs 999 cores"),
    ],
)
def test_a_placement_that_cannot_be_had_starts_nothing(sh, options, status, complaint):
    sh.write("gap", "rank 1=n1 slot=0\n")
    done = sh(f"salloc -Q -N1 --exclusive brood run -n 1 {options} echo started", status=status)
    assert done.lines == [] and complaint in done.err


@launchers
def test_a_spawns_keys_mean_what_the_options_of_brood_run_do(sh):
    sh.client(WHERE)
    job = "salloc -Q -N2 --exclusive"
    for keys in [
        "map_by=node bind_to=core",
        "map_by=ppr:2:node bind_to=hwthread rank_by=node",
        "map_by=ppr:1:package:PE=2:HWTCPUS",
        f"map_by=node bind_to=user:{CPUS[1]},{CPUS[0]}",
    ]:
        count = 2 if "PE" in keys else 4
        options = " ".join("--" + key.replace("_", "-") for key in keys.split())
        expected = reported(sh(f"{job} brood run --dry-run -n {count} {options} true").out)
        children = seen(sh(f"{job} srun -N1 -n1 --cpu-bind=none ./client {count} hosts=n1:2,n2:2 {keys}"))
        assert children == expected and len(expected) == count, keys


NEAR = """
    pmi = connect()
    say("child" if CHILD else "first", os.environ["CUDA_VISIBLE_DEVICES"], *os.sched_getaffinity(0))
    assert CHILD or len(sys.argv) == 1 or pmi.spawn(Command(SELF, bind_to="hwthread"))
    pmi.finalize()
"""


@pytest.mark.root
@pytest.mark.cluster(gpus=2, fresh=True)
def test_a_ranks_cores_are_near_its_gpu(sh):
    """On a node whose kernel seems to say that GPU 0 is near the second CPU, and GPU 1 near the first."""
    sh.client(NEAR)
    for address, cpu in {"0000:17:00.0": CPUS[1], "0000:b3:00.0": CPUS[0]}.items():
        (sh.dir / "drivers/nvidia" / address).mkdir(parents=True)
        sh.write(f"drivers/nvidia/{address}/local_cpulist", f"{cpu}\n")
    sh("srun -w n1 mount --bind drivers /sys/bus/pci/drivers", user="root")
    for launch, ranks in {
        "brood run -n 2 --gpus-per-task 1 --bind-to hwthread ./client": [("first", 0), ("first", 1)],
        "brood run -n 2 --gpus-per-task 1 --bind-to gpu ./client": [("first", 0), ("first", 1)],
        "brood run -n 1 --gpus-per-task 1 --bind-to hwthread ./client spawn": [("child", 1), ("first", 0)],
        f"srun -n1 --gpus-per-task=1 --cpu-bind=map_cpu:{CPUS[1]} ./client spawn": [("child", 1), ("first", 0)],
    }.items():
        done = sh(f"salloc -Q -w n1 --exclusive --gres=gpu:2 {launch}")
        assert sorted(done.lines) == [f"{who} {gpu} {CPUS[1 - gpu]}" for who, gpu in ranks], launch


HETEROGENEOUS = "salloc -Q -w n1 -n1 -c2 : -w n2 -n3 --gpus-per-task=1"
large = pytest.mark.cluster(cpus=8, gpus=4, conf=[])


@large
def test_one_world_spans_a_heterogeneous_job_with_what_each_component_has_asked_for(sh):
    sh.client("""
        pmi = connect()
        pmi.put(f"host{RANK}", HOST)
        pmi.fence()
        own = [os.environ.get(name, "none") for name in ("SLURM_CPUS_PER_TASK", "CUDA_VISIBLE_DEVICES")]
        say(RANK, pmi.get(f"host{(RANK + 1) % SIZE}"), HOST, *own)
        pmi.finalize()
    """)
    whole = ["0 n2 n1 2 none", "1 n2 n2 none 0", "2 n2 n2 none 1", "3 n1 n2 none 2"]
    pair = ["0 n2 n1 2 none", "1 n1 n2 none 0"]
    launches = {
        "brood run ./client": ["0 n1 n1 2 none"],
        "brood run -n 1 ./client : -n 3 ./client": whole,
        "brood run --ppn 1 -n 2 ./client": pair,
        "srun --mpi=none -n1 brood run -n 4 ./client": whole,
        "brood run -H n2:1,n1:1 ./client": ["0 n1 n2 none 0", "1 n2 n1 2 none"],
        "brood run -n 1 --gpus-per-task 2 ./client": ["0 n2 n2 none 0,1"],
        "BROOD_MPIEXEC=hydra brood mpiexec -n 4 ./client": whole,
        "BROOD_MPIEXEC=openmpi5 brood mpiexec -n 4 ./client": whole,
    }
    sh.write("script", "".join(f"{launch} | sort\n" for launch in launches))
    done = sh(f"{HETEROGENEOUS} bash -e script")
    assert done.lines == [line for lines in launches.values() for line in lines] and done.err == ""


@large
@mpis("mpich5", "ompi5")
def test_mpi_runs_across_a_heterogeneous_job(sh):
    sh("salloc -Q -w n1 -n1 : -w n2 -n3 brood run -n 4 $BIN/hello 4").printed("ok")


@large
def test_a_rank_that_dies_in_one_component_ends_those_in_another(sh):
    done = sh(f"{HETEROGENEOUS} brood run -n 1 sleep 300 : -n 1 sh -c 'kill -9 $$'", status=137)
    done.complained("rank 1", "n2")

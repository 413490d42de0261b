"""Placement on hosts that no test machine has, as hwloc and the MPIs' own launchers judge it.

Each of them is shown a made-up host through hwloc, and brood the same one as `lscpu --parse` would print it.
"""

import os
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import pytest

from harness import CACHE
from harness.cluster import write_script_or_text
from harness.mpi import SOURCES, environment

TOPOLOGIES = {
    # Two packages of two NUMA nodes of four cores. Linux numbers the first thread of every core, then the second.
    "epyc": "pack:2 l3:2 [numa] l2:4 l1d:1 core:1 pu:2(indexes=2*16:1*2)",
    # One package without threads, and with two L3 caches.
    "desktop": "pack:1 [numa] l3:2 l2:6 l1d:1 core:1 pu:1",
    # Four packages of three cores, whose threads are numbered in a row.
    "quad": "pack:4 [numa] l3:1 l2:3 l1d:1 core:1 pu:2",
    # Cores that share an L2 cache in pairs, and have four threads each. Intel MPI runs on nothing like it.
    "power": "pack:2 [numa] l3:1 l2:3 l1d:2 core:1 pu:4",
}
PEERS = {"hydra": "mpich5", "intel": "intel", "openmpi4": "ompi41", "openmpi5": "ompi5"}

HYDRA = """
    -n 5 -bind-to core
    -n 20 -bind-to core
    -n 5 -bind-to hwthread
    -n 5 -bind-to socket
    -n 5 -bind-to numa
    -n 5 -bind-to l3cache
    -n 5 -bind-to l2cache
    -n 3 -bind-to machine
    -n 5 -bind-to core:2
    -n 7 -bind-to core:3
    -n 4 -bind-to hwthread:2
    -n 9 -bind-to core -map-by socket
    -n 9 -bind-to core -map-by numa
    -n 9 -bind-to core -map-by l3cache
    -n 5 -bind-to hwthread -map-by core
    -n 7 -bind-to hwthread -map-by socket
    -n 3 -bind-to core:2 -map-by socket
    -n 5 -bind-to core -map-by core:2
    -n 3 -bind-to core:2 -map-by core:4
    -n 9 -bind-to socket -map-by core
    -n 5 -bind-to socket -map-by numa
    -n 5 -bind-to rr
    -n 4 -bind-to user:3,0+2,4-6
    -n 3 -map-by socket
"""
INTEL = """
    -n 2 DOMAIN=auto
    -n 3 DOMAIN=auto
    -n 4 DOMAIN=auto
    -n 5 DOMAIN=auto
    -n 12 DOMAIN=auto
    -n 4 DOMAIN=auto:scatter
    -n 5 DOMAIN=core
    -n 12 DOMAIN=core
    -n 5 DOMAIN=socket
    -n 2 DOMAIN=numa
    -n 4 DOMAIN=numa
    -n 2 DOMAIN=cache3
    -n 4 DOMAIN=cache2
    -n 2 DOMAIN=node
    -n 2 DOMAIN=4
    -n 4 DOMAIN=2
    -n 6 DOMAIN=2
    -n 2 DOMAIN=omp OMP_NUM_THREADS=4
    -n 4 DOMAIN=omp:compact OMP_NUM_THREADS=2
    -n 2 DOMAIN=[0x3,0xc0]
    -n 5 DOMAIN=core ORDER=compact
    -n 6 DOMAIN=core ORDER=scatter
    -n 6 DOMAIN=core ORDER=spread
    -n 6 DOMAIN=core ORDER=bunch
    -n 4 PROCESSOR_LIST=0,3,5
    -n 4 PROCESSOR_LIST=4-7
    -n 4 PROCESSOR_LIST=allcores
    -n 2 CELL=core
    -n 2 PROCESSOR_EXCLUDE_LIST=0-3
"""
# On two hosts, with a slot for each core.
OPEN_MPI = """
    -n 2 --bind-to core
    -n 5 --bind-to core
    -n 20 --bind-to core
    -n 5 --bind-to socket
    -n 5 --bind-to numa
    -n 5 --map-by core
    -n 20 --map-by socket
    -n 7 --map-by numa
    -n 7 --map-by l3cache --bind-to core
    -n 7 --map-by l2cache --bind-to core
    -n 20 --map-by socket --bind-to core
    -n 9 --map-by numa --bind-to core
    -n 5 --map-by core --bind-to hwthread --use-hwthread-cpus
    -n 5 --map-by hwthread --bind-to hwthread --use-hwthread-cpus
    -n 5 --map-by slot --bind-to core
    -n 7 --map-by node --bind-to core
    -n 7 --map-by node --bind-to core --rank-by slot
    -n 20 --map-by core --rank-by node
    -n 7 --map-by socket --bind-to core --rank-by slot
    -n 8 --map-by socket:span --bind-to core
    -n 4 --map-by slot:PE=2
    -n 5 --map-by node:PE=3
    -n 4 --map-by socket:PE=2
    -n 3 --map-by slot:PE=3 --use-hwthread-cpus
    --map-by ppr:1:socket
    --map-by ppr:2:socket --bind-to core
    -n 2 --map-by ppr:1:numa:PE=2
    -n 4 --map-by ppr:1:l3cache:PE=3
    --map-by ppr:3:node:PE=2
    -n 4 --map-by ppr:2:numa --bind-to core
    --map-by ppr:2:socket --bind-to core --rank-by node
    -n 4 --rankfile ranks
"""
OPEN_MPI_4 = """
    -n 7 --map-by socket --bind-to core --rank-by core
    -n 11 --map-by core --rank-by socket
    -n 9 --map-by core --bind-to socket
    --map-by ppr:2:socket --bind-to core --rank-by socket:span
    -n 3 --cpu-set 1,4-6 --bind-to core
    -n 3 --cpu-list 1,4-6 --bind-to cpu-list:ordered
"""
OPEN_MPI_5 = """
    --map-by ppr:1:numa:PE=2
    -n 7 --map-by package --bind-to core --rank-by fill
    --map-by ppr:2:package --bind-to core --rank-by span
    -n 5 --map-by core:HWTCPUS --bind-to hwthread
    -n 3 --map-by pe-list=1,4-6
    -n 3 --map-by pe-list=1,4-6:ordered
"""
RANKS = "rank 0=b slot=0:1-2\nrank 1=a slot=4\nrank 2=a slot=0:0-1\nrank 3=b slot=0,5\n"
# In place of ssh: it runs Open MPI's daemon here.
AGENT = '#!/bin/sh\nexport HOST=$1 TMPDIR=$(mktemp -d); shift; exec sh -c "$*"\n'
LINES = {"hydra": HYDRA, "intel": INTEL, "openmpi4": OPEN_MPI + OPEN_MPI_4, "openmpi5": OPEN_MPI + OPEN_MPI_5}

# docs/placement.md lists these. Each must still differ, on some topology.
DIFFERENT = {
    "intel": [
        "-n 3 DOMAIN=auto",
        "-n 2 PROCESSOR_EXCLUDE_LIST=0-3",
        "-n 6 DOMAIN=core ORDER=scatter",
        "-n 6 DOMAIN=core ORDER=spread",
        "-n 4 PROCESSOR_LIST=allcores",
    ],
    "openmpi4": ["--map-by ppr:1:socket", "-n 3 --cpu-list 1,4-6 --bind-to cpu-list:ordered"],
    "openmpi5": ["-n 3 --map-by pe-list=1,4-6", "-n 3 --map-by pe-list=1,4-6:ordered"],
}


def output(*command, cwd=None, **env):
    env = {"PATH": "/usr/bin:/bin", "HOME": str(cwd)} | env
    # Input never ends: hydra dies of SIGPIPE if it passes that on after its ranks have gone.
    reader, writer = os.pipe()
    with open(reader) as stdin, open(writer, "w"):
        done = subprocess.run(command, cwd=cwd, env=env, stdin=stdin, capture_output=True, text=True, timeout=60)
    return done.stdout + done.stderr + (f"status {done.returncode}" if done.returncode else "")


def numbers(text):
    spans = [span.partition("-") for span in text.split(",")]
    return [number for first, _, last in spans for number in range(int(first), int(last or first) + 1)]


class Host:
    def __init__(self, name, directory, prefix):
        self.dir, self.prefix, self.xml = directory, prefix, str(directory / f"{name}.xml")
        self.lscpu = directory / f"{name}.lscpu"
        subprocess.run(["lstopo-no-graphics", "-i", TOPOLOGIES[name], self.xml], check=True)
        self.threads, self.cores = [cpu for (cpu,) in self.parts("PU")], self.parts("Core")
        self.hosts = directory / f"{name}.hosts"
        self.hosts.write_text("".join(f"{host} slots={len(self.cores)}\n" for host in "ab"))
        columns = [self.parts(kind) for kind in ("Core", "Package", "NUMANode", "L1Cache", "L2Cache", "L3Cache")]
        rows = [[cpu] + [[cpu in part for part in parts].index(True) for parts in columns] for cpu in self.threads]
        lines = ["# CPU,Core,Socket,Node,L1d,L2,L3"] + [",".join(map(str, row)) for row in sorted(rows)]
        self.lscpu.write_text("\n".join(lines))

    def parts(self, kind):
        """The CPUs of each, in hwloc's order."""
        found = ElementTree.parse(self.xml).iterfind(f".//object[@type='{kind}']")
        masks = [sum(int(word or "0", 16) << 32 * at for at, word in enumerate(reversed(words))) for words in
                 (part.get("cpuset").split(",") for part in found)]  # fmt: skip
        return [[cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1] for mask in masks]

    def by_brood(self, *words, **env):
        """Each rank's host and CPUs."""
        text = output(f"{self.prefix}/bin/brood", *words, "true", cwd=self.dir, BROOD_TOPOLOGY=str(self.lscpu), **env)
        found = re.findall(r"^rank \d+ on (\S+) is (?:not bound|bound to CPUs? (\S+))", text, re.MULTILINE)
        return [(host, numbers(cpus) if cpus else sorted(self.threads)) for host, cpus in found] or text

    def by_both(self, dialect, line):
        """What the launcher makes of a line, and what brood does in its place."""
        home, words, env = CACHE / PEERS[dialect], line.split(), {}
        if dialect == "intel":
            pairs = [word.split("=") for word in words[2:]]
            words, env = words[:2], {("" if "OMP" in name else "I_MPI_PIN_") + name: value for name, value in pairs}
        elif dialect != "hydra":
            words += ["--hostfile", self.hosts]
        own = self.by_brood("mpiexec", "--do-not-launch", *words, BROOD_MPIEXEC=dialect, **env)
        env |= {"HWLOC_XMLFILE": self.xml, "PATH": f"{home}/bin:/usr/bin:/bin"}
        if dialect in ("hydra", "intel"):
            theirs = getattr(self, f"by_{dialect}")(words, env)
            return theirs, [cpus for _, cpus in own] if isinstance(own, list) else own
        return self.by_open_mpi(words, env), own

    def by_hydra(self, words, env):
        text = output("mpiexec", *words, "echo", "ran", cwd=self.dir, HYDRA_TOPO_DEBUG="1", **env)
        masks = dict(re.findall(r"process (\d+) binding: ([01]+)", text))
        of_ranks = [masks.get(str(rank), "1" * len(self.threads)) for rank in range(int(words[1]))]
        return [[cpu for cpu, bit in enumerate(mask) if bit == "1"] for mask in of_ranks] if "ran" in text else text

    def by_intel(self, words, env):
        tell = "echo $PMI_RANK:$I_MPI_PIN_INFO"
        text = output("mpiexec", *words, "sh", "-c", tell, cwd=self.dir, **environment("intel"), **env)
        found = sorted((int(rank), numbers(cpus)) for rank, cpus in re.findall(r"^(\d+):(\S+)", text, re.MULTILINE))
        return text if "Error" in text else [cpus for _, cpus in found]

    def by_open_mpi(self, words, env):
        """Its own dry runs crash or misreport on many of the lines. So it launches, and its bindings are recorded."""
        with tempfile.TemporaryDirectory(dir=self.dir) as directory:
            env |= {"LD_PRELOAD": f"{self.dir}/affinity.so", "CPUS": str(len(self.threads)), "AFFINITIES": directory}
            env |= {"HWLOC_THISSYSTEM": "1", "PRTE_MCA_hwloc_use_topo_file": self.xml, "TMPDIR": directory}
            env |= dict.fromkeys(["OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent"], f"{self.dir}/agent")
            env |= dict.fromkeys(["OMPI_MCA_if_base_do_not_resolve", "PRTE_MCA_prte_do_not_resolve"], "1")
            # Now and then Open MPI 5 loses output, or hangs at its end. So the ranks write past it and stay, and all
            # is killed with its PID namespace.
            tell = "echo told $OMPI_COMM_WORLD_SIZE $OMPI_COMM_WORLD_RANK $HOST $(cat $AFFINITIES/$$) >/proc/1/fd/1"
            command = ["unshare", "--map-root-user", "--pid", "--mount-proc", "--kill-child", "timeout", "-sKILL", "60"]
            command += ["mpirun", "--allow-run-as-root", *words, "sh", "-c", f"{tell}; exec sleep 60"]
            streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            ranks, text = {}, ""
            with subprocess.Popen(command, cwd=self.dir, env=env | {"HOME": directory}, text=True, **streams) as run:
                for line in run.stdout:
                    text += line
                    if "told " in line:
                        size, rank, host, *cpus = line.partition("told ")[2].split()
                        ranks[int(rank)] = (host, sorted(map(int, cpus or self.threads)))
                        if len(ranks) == int(size):
                            run.kill()
        return [ranks[rank] for rank in sorted(ranks)] or text


@pytest.fixture
def hosts(scratch, prefix):
    (scratch / "ranks").write_text(RANKS)
    write_script_or_text(scratch / "agent", AGENT)
    source = SOURCES / "pretend_affinity.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", scratch / "affinity.so", source], check=True)
    return {name: Host(name, scratch, prefix) for name in TOPOLOGIES}


@pytest.mark.parametrize("dialect", PEERS)
def test_ranks_get_the_hosts_and_cpus_that_the_launcher_would_give_them(hosts, dialect):
    cases = [(line.strip(), name) for line in LINES[dialect].splitlines() if line.strip() for name in hosts]
    cases = [(line, name) for line, name in cases if (dialect, name) != ("intel", "power")]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda case: hosts[case[1]].by_both(dialect, case[0]), cases)
    different = set()
    for (line, name), (theirs, own) in zip(cases, results, strict=True):
        if theirs != own:
            different.add(line)
            print(f"{line} on {name}\n  {dialect}: {theirs!r}\n  brood: {own}")
    assert different == set(DIFFERENT.get(dialect, ()))


@pytest.mark.parametrize("part", ["hwthread", "core", "l1cache", "l2cache", "l3cache", "numa", "package"])
def test_the_parts_of_a_host_are_hwloc_s_and_in_its_order(hosts, part):
    kind = {"hwthread": "pu", "l1cache": "l1d"}.get(part, part)
    for host in hosts.values():
        calc = ["hwloc-calc", "-i", host.xml]
        count = int(output(*calc, "--number-of", kind, "all"))
        lists = subprocess.check_output(
            [*calc, "-q", "--physical-output", "--intersect", "pu"],
            input="".join(f"{kind}:{at}\n" for at in range(count)),
            text=True,
        )
        seen = host.by_brood("run", "--dry-run", "--map-by", f"ppr:1:{part}")
        assert [cpus for _, cpus in seen] == [sorted(numbers(line)) for line in lists.splitlines() if line[0].isdigit()]

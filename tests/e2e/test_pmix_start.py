"""What spares a PMIx rank time as it starts: the node's topology, and a libpmix that is ready."""

import pytest

from harness import mpis

# Says whether the rank has mapped the server's snapshot, and how many ranks share each part of its node.
SPLIT = """
from mpi4py import MPI
import os

def sharers(part):
    return MPI.COMM_WORLD.Split_type(part).size
# After MPI_COMM_TYPE_SHARED come Open MPI's own, from a hardware thread up to a NUMA node.
sizes = [sharers(part) for part in range(8)]
os.write(1, f"{'/hwloc.sm' in open('/proc/self/maps').read()} {sizes}\\n".encode())
"""


def snapshots(done):
    return [line.split()[0] for line in done.lines]


@mpis("ompi4", "ompi5")
@pytest.mark.parametrize("launch", ["srun", "brood run"])
def test_ranks_map_the_topology_that_they_would_have_found(sh, launch):
    sh.write("split.py", SPLIT)
    bound = "sh -c 'exec taskset -c $((PMIX_RANK / 2)) $PY split.py'"
    given, found = (sh(f"{setting} job {launch} -w n1 -n 4 {bound}") for setting in ("", "HWLOC_HIDE_ERRORS=1"))
    assert (snapshots(given), snapshots(found)) == (["True"] * 4, ["False"] * 4)
    assert sorted(line.removeprefix("True") for line in given.lines) == sorted(
        line.removeprefix("False") for line in found.lines
    )


@mpis("ompi4")
@pytest.mark.parametrize(
    "words",
    [
        "-n 1 $PY split.py",
        "-n 2 env CUDA_VISIBLE_DEVICES=0 $PY split.py",
        "-n 1 $PY split.py : -n 1 $PY split.py",
        "-n 2 ./hidden $PY split.py",
    ],
    ids=["one rank", "GPUs", "two programs", "another tmp"],
)
def test_ranks_that_may_see_other_hardware_or_files_look_for_themselves(sh, words):
    sh.write("split.py", SPLIT)
    sh.write(
        "hidden",
        """
        #!/usr/bin/env -S unshare --user --map-current-user --keep-caps --mount bash -e
        mount -t tmpfs none /tmp
        exec setpriv --ambient-caps=-all "$@"
        """,
    )
    done = sh(f"job brood run -w n1 {words}")
    assert (set(snapshots(done)), done.err) == ({"False"}, "")


# Spawns a child for each argument, each once the last has gone and the keeper's spare server has libpmix.
FAMILY = """
import os, subprocess, sys
from mpi4py import MPI

def ask(script):
    return subprocess.check_output(["bash", "-c", script], text=True).strip()

if (parent := MPI.Comm.Get_parent()) != MPI.COMM_NULL:
    parent.send((ask(f"server_of {os.getpid()}"), "/hwloc.sm" in open("/proc/self/maps").read()), 0)
    parent.Disconnect()
    sys.exit()
spare = None
for turn, argument in enumerate(sys.argv[1:]):
    if turn:
        spare = ask(f"soon ./spare {server}")
    child = MPI.COMM_SELF.Spawn(sys.executable, [__file__, argument], 1)
    server, has_snapshot = child.recv()
    child.Disconnect()
    print(server == spare, has_snapshot)
"""


@mpis("ompi4", "ompi5")
def test_a_command_that_is_forked_again_finds_libpmix_started_and_no_other_does(sh):
    sh.write("family.py", FAMILY)
    sh.write(
        "spare",
        """
        #!/bin/bash
        spare=$(pgrep -P "$(pgrep -f '^[^ ]*/brood keeper$')" -f 'brood node$')
        ! test -e /proc/$1 && grep -qs libpmix "/proc/$spare/maps" && echo $spare
        """,
    )
    done = sh("BROOD_LAUNCHER=fork salloc -Q -N1 -n4 srun -n1 $PY family.py a a a b")
    assert done.lines == ["False False", "True True", "True True", "False False"]

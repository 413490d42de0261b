"""What brood does about the faults of libpmix, and the libraries that it refuses for them."""

import re
import subprocess
from pathlib import Path

import pytest

from harness import CACHE, FAILURE, mpis

SYMBOLIC = CACHE / "pmix-symbolic/lib/libpmix.so.2"


def test_the_symbolic_libpmix_binds_its_own_functions():
    def looks_up_its_packer(library):
        return b"pmix_bfrops_base_pack_status" in subprocess.check_output(["readelf", "-rW", library])

    assert looks_up_its_packer(CACHE / "pmix5/lib/libpmix.so.2") and not looks_up_its_packer(SYMBOLIC)


# With the late rank on another node it is brood that gives up, and on the same node libpmix.
@pytest.mark.parametrize("layout", ["-N2 -m plane=3", "-N1"], ids=["two-nodes", "one-node"])
@pytest.mark.parametrize(
    ("mpi", "library"),
    [("plain", ""), ("pmix5", ""), ("pmix6", ""), ("plain", SYMBOLIC)],
    ids=["pmix4", "pmix5", "pmix6", "symbolic"],
)
def test_a_failed_fence_fails_for_every_rank(sh, layout, library):
    env = {"BROOD_PMIX_LIBRARY": str(library)} if library else {}
    assert sh(f"job srun {layout} -n4 $BIN/pmix_faults late", env=env).lines == ["timeout"] * 4


@mpis("plain", "pmix5", "pmix6")
def test_a_rank_that_dies_before_its_greeting_is_answered_is_not_waited_for(sh):
    # Rank 1 is killed while the server, which has taken its greeting, is loading libpmix.
    sh.write(
        "rank",
        """#!/bin/bash
        if [ $PMIX_RANK = 0 ]; then soon test -e gone; else
            server=$(server_of $$)
            (
                until [[ $(</proc/$server/maps) == *libpmix* ]]; do :; done
                kill -STOP $server; kill -KILL $$
                soon eval "! grep -qs . /proc/$$/task/*/maps"
                kill -CONT $server; touch gone
            ) &
        fi
        exec $1 fence""",
    )
    done = sh("BROOD_ON_FAILURE=continue brood run -n 2 ./rank $BIN/pmix_faults", None, timeout=30)
    assert len(done.lines) == 1


@mpis("plain", "pmix6")
def test_a_spawn_that_is_too_large_is_refused_as_that(sh):
    done = sh("srun -n1 $BIN/pmix_faults huge")
    done.printed("failure")
    done.complained("over the limit of 8 MiB")


def altered(sh, original, old, new):
    """A copy of a program or a library, with another text of the same length."""
    text, count = re.subn(old, new, Path(original).read_bytes())
    assert count > 0
    copy = sh.dir / Path(original).name
    copy.write_bytes(text)
    copy.chmod(0o755)
    return copy


@pytest.mark.parametrize(
    ("function", "reason"),
    [("accept", "let other users in"), ("send", "dies while it connects"), ("qsort", "names a rank twice")],
)
def test_a_libpmix_that_bypasses_a_function_of_the_executable_is_refused(sh, prefix, function, reason):
    brood = altered(sh, prefix / "bin/brood", f"\0{function}\0".encode(), f"\0{function.upper()}\0".encode())
    sh(f"{brood} run $BIN/pmix_hello 1", FAILURE).complained("cannot use .*libpmix", reason, "PmixLibrary")


def test_a_libpmix_newer_than_any_known_is_used_only_if_it_passes_the_proofs(sh):
    def run(original, status):
        library = altered(sh, original, rb"OpenPMIx \d\.", b"OpenPMIx 9.")
        return sh(f"BROOD_PMIX_LIBRARY={library} brood run -n 2 $BIN/pmix_hello 2", status)

    run(SYMBOLIC, FAILURE).complained(r"OpenPMIx 9\.0", "a failed fence has succeeded")
    libdir = subprocess.check_output(["pkg-config", "--variable=libdir", "pmix"], text=True).strip()
    run(f"{libdir}/libpmix.so.2", 0).printed("ok")

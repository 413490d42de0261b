"""mpi4py's own tests of spawn, connect and futures, from its source package. `make test-mpi4py` runs this file."""

import re

import pytest

from harness import CACHE, launchers, mpis

SOURCE = CACHE / "mpi4py-source"
# Each with its number of ranks.
SUITES = {
    "spawn": (2, "test/main.py -q test_spawn"),
    "dynproc": (3, "test/main.py -q test_dynproc"),
    "futures": (1, "demo/futures/test_futures.py -q"),
}


@mpis("ompi41", "ompi5")
@launchers
@pytest.mark.parametrize("suite", SUITES)
def test_mpi4pys_own_suite_passes(sh, suite):
    ranks, command = SUITES[suite]
    # It spawns scripts from its temporary directory, so all nodes must see that.
    done = sh(f"TMPDIR=$PWD job srun -n{ranks} $PY {SOURCE}/{command}", timeout=900)
    ran = [int(count) for count in re.findall(r"Ran (\d+) test", done.err)]
    skipped = [int(count) for count in re.findall(r"skipped=(\d+)", done.err)]
    assert len(ran) == ranks and sum(skipped) < sum(ran) / 4 and not done.complaints

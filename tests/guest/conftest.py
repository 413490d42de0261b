"""The fixtures of the tests that run in the guest."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest
from machine import Guest

from harness import CACHE
from harness.mpi import Programs


@pytest.fixture(scope="session", params=["v2", "v1"])
def machine(request: pytest.FixtureRequest) -> Iterator[Guest]:
    os.umask(0o022)
    with tempfile.TemporaryDirectory(prefix="run-", dir=CACHE) as directory:
        home = Path(directory)
        home.chmod(0o755)
        env = {"PLAIN": str(Programs(home / "bin").build("pmix_hello", "plain").parent)}
        guest = Guest(home, Path(os.environ["BROOD_TEST_PREFIX"]).resolve(), request.param, env)
        yield guest
        guest.stop()


@pytest.fixture
def sh(machine: Guest) -> Iterator[Guest]:
    """Afterwards no job, process or cgroup of a job may be left, and no node may be drained.

    Only an empty one in v1's freezer may: Slurm now and then fails to remove it, with no plugin loaded too.
    """
    yield machine
    machine("""
        left() {
            squeue -h
            pgrep -ax 'brood|srun|rank' || true
            find /sys/fs/cgroup '(' -name 'step_*' -o -name 'job_*' ! -path '*/freezer/*' ')' -prune 2>/dev/null || true
            sinfo -hR
        }
        is_clear() { [ -z "$(left)" ]; }
        soon is_clear || { left; scancel --me; false; }
    """)

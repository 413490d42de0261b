"""Which tests are worth running again on another release of Slurm."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import pytest

from .cluster import Config

# What these files test happens between brood and the ranks, or in a build. Slurm only starts it, as it does for
# the other files. Any of their tests that changes Slurm's settings is run all the same.
INDEPENDENT = {
    "test_ensembles.py",
    "test_first_steps.py",
    "test_harness.py",
    "test_install.py",
    "test_launchers.py",
    "test_limits.py",
    "test_mpiexec.py",
    "test_open_mpi.py",
    "test_placement_peers.py",
    "test_pmix.py",
    "test_pmix_faults.py",
    "test_pmix_ranks.py",
    "test_pmix_start.py",
    "test_recipes.py",
    "test_run_streams.py",
    "test_stacks.py",
    "test_trace.py",
    "test_wire.py",
}
# A forked world meets Slurm only in its keepers' step, which test_fork.py and others try in full.
STEPS_SUFFICE = {"test_family.py", "test_spawn.py", "test_survival.py"}
# Each MPI library reads some of Slurm's variables as it starts.
FOR_EVERY_MPI = {"test_start.py"}


def dependent_on_slurm(items: Sequence[pytest.Item], config_of: Callable[[pytest.Item], Config]) -> list[pytest.Item]:
    """Of tests that differ only in their MPI library one is kept, and the libraries take turns."""
    alike = defaultdict(list)
    for item in items:
        config = config_of(item)
        if item.path.name in INDEPENDENT and not (config.conf or config.gpus):
            continue
        parameters = dict(item.callspec.params) if hasattr(item, "callspec") else {}
        if item.path.name in STEPS_SUFFICE and parameters.get("launcher") == "fork":
            continue
        if item.path.name not in FOR_EVERY_MPI:
            parameters.pop("mpi", None)
        alike[item.nodeid.partition("[")[0], repr(parameters)].append(item)
    return [tests[turn % len(tests)] for turn, tests in enumerate(alike.values())]

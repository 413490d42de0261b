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
    "test_footprint.py",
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
    "test_shared_memory.py",
    "test_stacks.py",
    "test_trace.py",
    "test_wire.py",
}
# So it is with these tests of other files, which take long for brood's own limits and deadlines.
INDEPENDENT_TESTS = {
    "test_a_client_says_that_it_waits_for_a_stopped_server_and_then_connects",
    "test_a_daemon_that_holds_the_output_is_killed_in_the_end_and_named",
    "test_a_silent_cut_between_two_nodes_is_shown_and_ends_the_job",
    "test_a_slow_rank_is_waited_for",
    "test_a_stopped_keeper_is_named_and_does_not_keep_a_family_from_being_terminated",
    "test_hundreds_of_worlds_fit_in_1024_descriptors_with_small_keepers_and_more_are_refused_by_name",
    "test_the_wheel_s_libpmix_serves_open_mpi_4_1_on_a_host_that_has_no_other",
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
        if item.name.partition("[")[0] in INDEPENDENT_TESTS:
            continue
        parameters = dict(item.callspec.params) if hasattr(item, "callspec") else {}
        if item.path.name in STEPS_SUFFICE and parameters.get("launcher") == "fork":
            continue
        if item.path.name not in FOR_EVERY_MPI:
            parameters.pop("mpi", None)
        alike[item.nodeid.partition("[")[0], repr(parameters)].append(item)
    return [tests[turn % len(tests)] for turn, tests in enumerate(alike.values())]

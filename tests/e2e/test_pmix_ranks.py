"""What a PMIx rank can learn of itself and of its node, and who counts as the rank."""

import os

import pytest

from harness import launchers, mpis

CPUS = sorted(os.sched_getaffinity(0))
every_libpmix = mpis("plain", "pmix5", "pmix6")


def ranks(done):
    """What each line of pmix_self says."""
    return [dict(field.split("=", 1) for field in line.split("\t")) for line in done.lines]


@every_libpmix
@launchers
def test_a_rank_learns_its_command_and_directory_and_has_a_node_rank_of_its_own(sh):
    seen = ranks(sh("salloc -Q -N1 -n4 srun -n1 $BIN/pmix_self spawn 'a b'"))
    program = sh.program("pmix_self")
    assert sorted(rank["argv"] for rank in seen) == [f"{program} child"] * 2 + [f"{program} spawn a b"]
    assert {rank["directory"] for rank in seen} == {str(sh.dir)}
    assert sorted(rank["node_rank"] for rank in seen) == ["0", "1", "2"]
    assert all(rank["global_rank"] == rank["app_rank"] == rank["rank"] for rank in seen)
    assert not any("oversubscribed" in rank for rank in seen)


@every_libpmix
def test_ranks_are_counted_within_their_program_too(sh):
    seen = ranks(sh("job brood run -n 1 $BIN/pmix_self a : -n 2 $BIN/pmix_self b"))
    numbers = sorted((rank["global_rank"], rank["app"], rank["app_rank"]) for rank in seen)
    assert numbers == [("0", "0", "0"), ("1", "1", "0"), ("2", "1", "1")]


@pytest.mark.cluster(cpus=len(CPUS), conf=["TaskPlugin=task/affinity"])
@launchers
def test_locality_follows_the_real_binding_and_a_full_node_says_so(sh):
    seen = ranks(sh("salloc -Q -N1 -n1 srun --cpu-bind=none $BIN/pmix_self"))
    assert len(seen) == 1 and "oversubscribed" not in seen[0]
    launch = f"salloc -Q -N1 --exclusive srun -n{len(CPUS)} --cpu-bind=threads $BIN/pmix_self spawn"
    seen = ranks(sh(launch))
    first = [rank for rank in seen if rank["argv"].endswith("spawn")]
    assert sorted(rank["cpuset"] for rank in first) == sorted(f"hwloc:{cpu}" for cpu in CPUS)
    assert len({rank["locality"] for rank in first}) == len(CPUS)
    assert all("package_rank" in rank for rank in seen)
    assert all(rank["oversubscribed"] == "1" for rank in seen if rank not in first)


@every_libpmix
def test_a_required_directive_that_is_not_served_is_refused(sh):
    assert len(sh("job srun -N2 -n2 $BIN/pmix_self required").lines) == 2


@every_libpmix
@pytest.mark.parametrize("end", ["finalizes", "dies"])
def test_a_helper_that_connects_is_not_taken_for_its_rank(sh, end):
    assert sh(f"srun -N1 -n2 $BIN/pmix_helper {end}", timeout=20).err == ""


def test_a_helpers_finalize_does_not_excuse_its_rank(sh):
    sh("srun -N2 -n2 $BIN/pmix_helper finalizes crash", 3, timeout=20).complained("rank 0 ", "status 3")


@mpis("pmix5", "pmix6")
def test_the_address_of_an_outer_launchers_server_is_not_passed_on(sh):
    outer = "outer.0;tcp4://127.0.0.1:1"
    env = {"PMIX_SERVER_URI51": outer, "PMIX_SERVER_URI61": outer}
    sh("srun -n2 $BIN/pmix_hello 2", env=env, timeout=20).printed("ok")


@every_libpmix
def test_a_fence_of_several_megabytes_gives_every_rank_every_value(sh):
    assert sh("srun -N2 -n4 $BIN/pmix_bulk").lines == ["ok"] * 4

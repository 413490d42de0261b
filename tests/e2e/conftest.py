"""The fixtures of the end-to-end tests. The package `harness` explains them."""

import dataclasses
import os
import shutil
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path

import pytest

from harness import CACHE, Cluster, Config, Shell
from harness.cluster import ROOT
from harness.mpi import Programs
from harness.selection import dependent_on_slurm

# Idle clusters that a worker keeps for later tests.
KEPT_CLUSTERS = 3
# These run only when they are named.
collect_ignore = ["test_mpi4py.py", "test_tools.py"]
FAILED = pytest.StashKey[bool]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--stock", action="store_true", help="use Slurm's own pmi2 and pmix plugins, to compare")
    parser.addoption("--slurm-dependent", action="store_true", help="leave out what Slurm's release cannot change")
    parser.addoption("--older-slurm", metavar="PREFIX", help="use a Slurm that the plugin does not support, without it")
    parser.addoption("--all-lines", action="store_true", help="have the real launchers judge every command line")
    parser.addoption("--kills", type=int, default=10, help="how many workers of examples/survivor.c are killed")


def pytest_configure() -> None:
    os.umask(0o022)  # Jobs run as other users.
    if "BROOD_TEST_PREFIX" not in os.environ:
        raise pytest.UsageError("run `make e2e`, or set BROOD_TEST_PREFIX to where `make install` put brood")


def config_of(item: pytest.Item) -> Config:
    """Marks nearer to the test override those of its module."""
    marks = reversed(list(item.iter_markers("cluster")))
    return Config(**{key: value for mark in marks for key, value in mark.kwargs.items()})


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Puts the tests that can share a cluster next to each other."""
    if config.getoption("--slurm-dependent"):
        kept = dependent_on_slurm(items, config_of)
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = kept
    settings = [repr(config_of(item)) for item in items]
    order = {item: settings.index(own) for item, own in zip(items, settings, strict=True)}
    items.sort(key=lambda item: (not item.get_closest_marker("first"), order[item]))


def pytest_runtest_setup(item: pytest.Item) -> None:
    if not ROOT and (item.get_closest_marker("root") or config_of(item).separate_hosts):
        if os.environ.get("CI"):
            pytest.fail("this test needs root, and CI leaves nothing out", False)
        pytest.skip(f"{item.name} needs root")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.when == "call":
        item.stash[FAILED] = not report.passed
        shell = getattr(item, "funcargs", {}).get("sh")
        if report.failed and shell:
            report.sections.append(("The daemons' last lines", shell.cluster.log_tails()))
    return report


@pytest.fixture(scope="session")
def prefix() -> Path:
    """Where the brood under test is installed."""
    return Path(os.environ["BROOD_TEST_PREFIX"]).resolve()


@pytest.fixture(scope="session")
def workspace() -> Iterator[Path]:
    """This worker's directory. pytest's own is under /tmp, which each host has to itself."""
    with tempfile.TemporaryDirectory(prefix="run-", dir=CACHE) as directory:
        os.chmod(directory, 0o755)
        yield Path(directory)


@pytest.fixture
def scratch(workspace: Path) -> Iterator[Path]:
    """The test's directory, which every host sees and every user may write."""
    directory = Path(tempfile.mkdtemp(prefix="test-", dir=workspace))
    directory.chmod(0o777)
    yield directory
    shutil.rmtree(directory, ignore_errors=True)


@pytest.fixture(scope="session")
def programs(workspace: Path) -> Programs:
    return Programs(workspace / "bin")


@pytest.fixture(scope="session")
def idle_clusters(workspace: Path) -> Iterator[list[Cluster]]:
    clusters: list[Cluster] = []
    yield clusters
    for cluster in clusters:
        cluster.stop()


@pytest.fixture
def mpi() -> str:
    """The build behind $BIN, unless `mpis` names others."""
    return "plain"


@pytest.fixture
def launcher() -> str:
    """What makes spawned worlds, unless `launchers` names others."""
    return "step"


@pytest.fixture
def cluster(
    request: pytest.FixtureRequest, prefix: Path, workspace: Path, scratch: Path, idle_clusters: list[Cluster]
) -> Iterator[Cluster]:
    config = config_of(request.node)
    if request.config.getoption("--stock"):
        config = dataclasses.replace(config, plugin=False, stock=True)
    if slurm := request.config.getoption("--older-slurm"):
        config = dataclasses.replace(config, plugin=False, slurm=slurm)
    cluster = next((each for each in idle_clusters if each.config == config), None)
    if cluster:
        idle_clusters.remove(cluster)
    else:
        cluster = Cluster(config, prefix, workspace)
    yield cluster

    reusable = False
    try:
        if not request.node.stash.get(FAILED, True):
            left = cluster.leftovers()
            if left and not config.stock:  # Slurm's plugins do not promise to leave nothing.
                pytest.fail("\n".join(["the test left:", *left, cluster.log_tails()]), False)
            reusable = not (config.fresh or left)
    finally:
        if not reusable:
            cluster.stop()
    if reusable:
        idle_clusters.append(cluster)
    if len(idle_clusters) > KEPT_CLUSTERS:
        idle_clusters.pop(0).stop()


@pytest.fixture
def sh(
    request: pytest.FixtureRequest, cluster: Cluster, programs: Programs, mpi: str, launcher: str, scratch: Path
) -> Iterator[Shell]:
    env = {"BROOD_LAUNCHER": launcher} if launcher != "step" else {}
    if request.config.getoption("--stock"):
        speaks_pmix = mpi.startswith(("ompi", "pmix")) or request.path.name.startswith("test_pmix")
        env = {"SLURM_MPI_TYPE": "pmix" if speaks_pmix else "pmi2", "SLURM_OVERLAP": "1"}
    shell = Shell(cluster, programs, mpi, scratch, env)
    yield shell
    shell.restore_conf()


@pytest.fixture(params=[1, 2], ids=["pmi1", "pmi2"])
def both_pmis(request: pytest.FixtureRequest, sh: Shell) -> None:
    """Runs the test twice, with the raw client's `connect()` speaking PMI-1 and then PMI-2."""
    sh.env["VERSION"] = str(request.param)

"""A user's two ways to get `brood run`, which need neither an admin nor Slurm's headers."""

import fcntl
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import CACHE, FAILURE, mpis

pytestmark = pytest.mark.cluster(plugin=False)

SOURCE = Path(__file__).resolve().parents[2]
TARGET = Path(os.environ.get("BROOD_TEST_TARGET_DIR", SOURCE / "target"))
# What is built here is kept for the runs on other Slurm releases, which so use the very same files.
KEPT = CACHE / "portable"
DATE = "2000-01-01T00:00:00Z"


def run(*command, **env):
    env = os.environ | {"MAKEFLAGS": "", "SLURM_PREFIX": "/nonexistent", "CARGO_INCREMENTAL": "0"} | env
    return subprocess.check_output(command, env=env, text=True, timeout=1500).strip()


def build(home):
    """Puts a wheel and what `cargo install` gives into `home`, from a repository that is then removed."""
    origin, checkout = home / "brood-origin", home / "checkout"
    run("git", "clone", "-q", origin, checkout)
    run("make", "-sC", checkout, "wheel", "PROFILE=dev", f"TARGET_DIR={TARGET}", f"PACKAGE_DIR={home}")
    options = ["--quiet", "--debug", "--locked", "--no-default-features", f"--target-dir={TARGET}/installed"]
    run("cargo", "install", *options, f"--root={home}/cargo", f"--git=file://{origin}", "slurm-brood")
    cargo_s = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo")).glob("git/*/brood-origin-*")
    # Cargo keeps this package's files apart for each URL, so they would pile up.
    run("rm", "-rf", origin, checkout, *cargo_s, *TARGET.glob("installed/debug/*/*brood*"))


@pytest.fixture(scope="module")
def built():
    KEPT.mkdir(exist_ok=True)
    with open(KEPT / "lock", "w") as lock, tempfile.TemporaryDirectory(dir=KEPT) as new:
        fcntl.flock(lock, fcntl.LOCK_EX)
        git = ["git", f"--git-dir={new}/brood-origin", f"--work-tree={SOURCE}"]
        run("git", "init", "-q", "--bare", f"{new}/brood-origin")
        run(*git, "add", "--all")
        author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        run(*git, *author, "commit", "-qm", "All", GIT_AUTHOR_DATE=DATE, GIT_COMMITTER_DATE=DATE)
        home = KEPT / f"of-{run(*git, 'rev-parse', 'HEAD')}"
        if not home.exists():
            for older in KEPT.glob("of-*"):
                shutil.rmtree(older)
            build(Path(new))
            shutil.copytree(new, home)
            home.chmod(0o755)
    return home


def check(sh, brood):
    sh.env["SLURM_JOB_ID"] = sh.allocate()
    sh(f"{brood} run -n 2 --ppn 1 $BIN/spawn 2 9").printed("ok")
    running = sh.start(f"{brood} run -n 1 $BIN/heartbeat .")
    steps = json.loads(sh(f"soon all_alive; {brood} ps --json").out)["steps"]
    assert [(step["program"], step["state"]) for step in steps] == [("heartbeat", "running")] * 2
    sh(f"exits 1 {brood} wait -Q --timeout 0.2; {brood} suspend $JOB.1; none_beats; {brood} terminate $JOB.1.1")
    running.wait(137)
    sh(f"{brood} wait; {brood} ps 99999", 1).complained("unknown job")


def pip_install(sh, built):
    (wheel,) = built.glob("*-py3-none-manylinux_2_28_*.whl")
    run("/usr/bin/python3", "-m", "venv", "--without-pip", sh.dir / "venv")
    pip = [CACHE / "python/bin/pip", "--python", sh.dir / "venv"]
    run(*pip, "install", "-q", "--no-index", wheel, PATH="/nonexistent")


@mpis("mpich5", "ompi5")
def test_pip_installs_the_wheel_without_a_compiler(sh, built):
    pip_install(sh, built)
    check(sh, "venv/bin/brood")
    sh("PATH=$PWD/venv/libexec/brood:$PATH; mpirun -np 1 $BIN/spawn 1 2").printed("ok")


@mpis("ompi41")
def test_the_wheel_s_libpmix_serves_open_mpi_4_1_on_a_host_that_has_no_other(sh, built):
    pip_install(sh, built)
    sh.write(
        "bare",
        f"""
        #!/usr/bin/env -S unshare --user --map-current-user --keep-caps --mount bash -e
        for library in $(find /usr/lib -name 'libpmix.so*' -type f); do mount --bind /dev/null $library; done
        mount -t tmpfs none {CACHE}/wheel-pmix
        exec setpriv --ambient-caps=-all "$@"
        """,
    )
    done = sh("PMIX_PREFIX=/usr ./bare venv/bin/brood run -n 2 $BIN/spawn 2 9")
    assert (done.lines, done.err) == (["ok"], "")
    sh("./bare brood run $BIN/hello", FAILURE).complained("no libpmix")

    home = sh.dir / "venv/lib/brood/pmix"
    assert sh("./bare env PATH=/nonexistent venv/bin/brood doctor").lines[-1].endswith(f"{home}/lib/libpmix.so.2")
    packages = {line.split()[0] for line in (home / "licenses/README").read_text().splitlines()[2:]}
    assert {"libpmix", "libhwloc", "libevent"} <= packages and all(any(home.glob(f"licenses/{p}/*")) for p in packages)
    assert not any(bytes(CACHE) in path.read_bytes() for path in home.glob("lib/**/*.so*"))


@pytest.mark.parametrize("launch", ["", "job"], ids=["outside", "in a job"])
def test_the_doctor_makes_the_checks_that_apply(sh, built, launch):
    done = sh(f"{launch} {built}/cargo/bin/brood doctor")
    checks = ["release", "settings", "ports", "nodes", "kernel", "spawn", "libpmix"]
    assert [line.split()[:2] for line in done.lines] == [["ok", check] for check in checks]
    assert "the same on n1,n2" in done.out
    assert "FAIL settings" in sh(f"BROOD_FANOUT=1 {launch} {built}/cargo/bin/brood doctor", 1).out


@mpis("ompi5")
def test_cargo_installs_it_without_slurm(sh, built):
    check(sh, built / "cargo/bin/brood")


def test_it_controls_a_task_of_an_array(sh, built):
    brood = built / "cargo/bin/brood"
    script = f"{brood} run -n 1 sh -c 'touch up$SLURM_ARRAY_TASK_ID; sleep 300'"
    sh.write("script", f"#!/bin/sh\n{script}\necho $? >status$SLURM_ARRAY_TASK_ID\nsleep 300")
    job = sh("sbatch --parsable --array=1-2 -n1 -o log script; soon test -e up1 -a -e up2").out.strip()
    sh(f"{brood} ps {job}", 1).complained("is an array")
    for task in (2, 1):
        assert len(json.loads(sh(f"{brood} ps --json {job}_{task}").out)["steps"]) == 1
        sh(f"{brood} terminate {job}_{task}.0; soon grep -qsx 137 status{task}")

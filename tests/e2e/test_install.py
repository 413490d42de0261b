"""brood works as a site would install it: from a package, or from a checkout that is then removed."""

import fcntl
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import mpis
from release import RELEASE

SOURCE = Path(__file__).resolve().parents[2]
TARGET = Path(os.environ.get("BROOD_TEST_TARGET_DIR", SOURCE / "target"))
PROFILE = os.environ.get("BROOD_TEST_PROFILE", "dev")
# The versions of Slurm that a package accepts: from the first, and below the second.
FIRST, NEXT = (f"{RELEASE[0]}.{month:02}" for month in (RELEASE[1], RELEASE[1] + 1))
EXTRAS = ["man/man1/brood-doctor.1", "bash-completion/completions/brood", "doc/brood/examples/hooks/spawn_policy.lua"]


def run(*command, cwd=SOURCE):
    return subprocess.check_output(command, cwd=cwd, text=True, timeout=900)


def make(*arguments, cwd=SOURCE):
    """One at a time, as they share the target directory."""
    with open(TARGET / "install-tests.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return run("env", "MAKEFLAGS=", "make", f"TARGET_DIR={TARGET}", f"PROFILE={PROFILE}", *arguments, cwd=cwd)


def files(root):
    return [path for path in root.rglob("*") if path.is_symlink() or path.is_file()]


def check_installation(sh, prefix):
    sh("job srun -N2 -n2 $BIN/spawn 2 2").printed("ok")
    assert str(prefix) in sh("brood doctor").out
    for name in EXTRAS:
        assert list(prefix.glob(f"share/{name}*")), name


def test_an_unknown_release_of_slurm_fails_the_build_and_is_named(scratch):
    header = scratch / "include/slurm/slurm_version.h"
    header.parent.mkdir(parents=True)
    header.write_text("#define SLURM_VERSION_NUMBER 0x630500\n")
    # The build script alone: through cargo, its failure would have the package compiled again.
    scripts = TARGET.glob(f"{'debug' if PROFILE == 'dev' else PROFILE}/build/slurm-brood-*/build-script-build")
    script = max(scripts, key=lambda path: path.stat().st_mtime)
    env = {"SLURM_PREFIX": str(scratch), "OUT_DIR": str(scratch)}
    done = subprocess.run([script], env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert done.stderr.startswith("brood: Slurm 99.05") and "supports 22.05" in done.stderr


# The packages depend on the system's own Slurm.
if not os.environ.get("SLURM_PREFIX"):

    @pytest.mark.cluster(fresh=True)
    class TestFromThePackage:
        @pytest.fixture
        def prefix(self, scratch):
            make("deb", f"PACKAGE_DIR={scratch}")
            (package,) = scratch.glob("*.deb")
            run("apt-get", "--simulate", "install", package)  # The dependencies can be met here.
            (scratch / "root/var/lib/dpkg/updates").mkdir(parents=True)
            self.dpkg(scratch, "--install", package)
            return scratch / "root/usr"

        def dpkg(self, scratch, *arguments):
            """In a root of its own, which knows of no other package."""
            place = [f"--root={scratch}/root", f"--log={scratch}/dpkg.log"]
            return run("dpkg", *place, "--force-depends,not-root,bad-path,script-chrootless", *arguments)

        @mpis("mpich5")
        def test_a_job_spawns_and_removal_leaves_no_file_and_a_working_slurm(self, sh, prefix):
            check_installation(sh, prefix)
            status = self.dpkg(sh.dir, "--status", "slurm-brood")
            assert f"(>= {FIRST})" in status and f"(<< {NEXT})" in status
            self.dpkg(sh.dir, "--purge", "slurm-brood")
            sh("srun --mpi=none echo ok").printed("ok")
            assert files(prefix) == []

    @pytest.mark.cluster(fresh=True)
    class TestFromTheRpm:
        @pytest.fixture
        def prefix(self, scratch):
            make("rpm", f"PACKAGE_DIR={scratch}")
            (package,) = scratch.glob("*.rpm")
            self.rpm(scratch, "--install", "--nodeps", "--badreloc", f"--relocate=/usr={scratch}/usr", package)
            return scratch / "usr"

        def rpm(self, scratch, *arguments):
            """With a database of its own, which knows of no other package."""
            return run("rpm", f"--dbpath={scratch}/db", *arguments)

        @mpis("mpich5")
        def test_a_job_spawns_and_removal_leaves_no_file_and_a_working_slurm(self, sh, prefix):
            check_installation(sh, prefix)
            required = self.rpm(sh.dir, "--query", "--requires", "slurm-brood").splitlines()
            assert {line for line in required if line.startswith("slurm ")} == {f"slurm >= {FIRST}", f"slurm < {NEXT}"}
            self.rpm(sh.dir, "--erase", "slurm-brood")
            sh("srun --mpi=none echo ok").printed("ok")
            assert files(prefix) == []

    @pytest.mark.cluster(fresh=True)
    class TestFromAClone:
        @pytest.fixture
        def prefix(self, scratch):
            # The files as they are now, so that no older code is built into the shared target directory.
            git = ["git", f"--git-dir={scratch}/origin.git", f"--work-tree={SOURCE}"]
            run("git", "init", "-q", "--bare", scratch / "origin.git")
            run(*git, "add", "--all")
            run(*git, "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qm", "All")
            run("git", "clone", "-q", f"file://{scratch}/origin.git", scratch / "checkout")
            # With the same times, cargo compiles the package again only if the clone lacks one of its files.
            for name in run("git", "ls-files", "-z", cwd=scratch / "checkout").split("\0")[:-1]:
                times = (SOURCE / name).lstat()
                os.utime(scratch / "checkout" / name, ns=(times.st_atime_ns, times.st_mtime_ns), follow_symlinks=False)
            make("install", f"PREFIX={scratch}/prefix", cwd=scratch / "checkout")
            shutil.rmtree(scratch / "checkout")
            return scratch / "prefix"

        @mpis("ompi5")
        def test_a_job_spawns_without_the_checkout_and_uninstall_leaves_no_file(self, sh, prefix):
            check_installation(sh, prefix)
            make("uninstall", f"PREFIX={prefix}")
            assert files(prefix) == []

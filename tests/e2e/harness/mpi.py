"""The MPI libraries that scripts/setup installs: how to compile for each, and what it needs to run."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

CACHE = Path(os.environ.get("BROOD_TEST_CACHE", f"/var/tmp/brood-cache-{os.geteuid()}"))
SOURCES = Path(__file__).resolve().parent.parent / "programs"
EXAMPLES = SOURCES.parents[2] / "examples"
PYTHON = "/usr/bin/python3"

MPIS = ("mpich5", "mpich4", "mpich40", "ompi4", "ompi41", "ompi5", "intel", "mvapich")
# For programs without MPI. "plain" links Debian's libpmi2 and libpmix, the others a newer libpmix.
CLIENTS = ("plain", "pmix5", "pmix6")


def mpis(*names: str) -> pytest.MarkDecorator:
    """Runs a test once for each of these builds."""
    assert set(names) <= {*MPIS, *CLIENTS}, f"the builds are {MPIS + CLIENTS}"
    return pytest.mark.parametrize("mpi", names)


def environment(mpi: str) -> dict[str, str]:
    """Paths and network settings only: whatever concerns the launcher is the plugin's to set."""
    home = CACHE / mpi
    env = {f"LIBPMIX{version}": f"{CACHE}/pmix{version}/lib/libpmix.so.2" for version in (5, 6)}
    env["PY"] = f"{home}/bin/python" if mpi in ("mpich5", "mpich4", "ompi41", "ompi5", "intel") else PYTHON
    # No test uses UCX, whose hooks take most of the processor time that a rank needs to start.
    env["UCX_MEM_MMAP_HOOK_MODE"] = "none"
    if mpi in ("mpich5", "mpich4", "mvapich"):
        env |= {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp"}
    elif mpi == "intel":
        env |= {"LD_LIBRARY_PATH": f"{home}/lib", "I_MPI_ROOT": str(home), "I_MPI_SPAWN": "on"}
        env |= {"FI_PROVIDER": "tcp", "FI_PROVIDER_PATH": f"{home}/lib"}
    return env


def _pmix(which: str) -> list[str]:
    return subprocess.check_output(["pkg-config", which, "pmix"], text=True).split()


def compiler_for(mpi: str) -> list[str]:
    """The compiler, then the flags that follow the source file."""
    home = CACHE / mpi
    installed = [f"-I{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-Wl,--allow-shlib-undefined"]
    match mpi:
        case "plain":
            return ["cc", "-D_GNU_SOURCE", "-Wl,--as-needed", *_pmix("--cflags"), *_pmix("--libs"), "-lpmi2"]
        case "pmix5" | "pmix6":  # These come without headers, and keep the ABI of libpmix 4.
            return ["cc", "-D_GNU_SOURCE", *_pmix("--cflags"), *installed, f"{home}/lib/libpmix.so.2"]
        case "ompi4":
            return ["mpicc.openmpi"]
        case "mpich40":
            return ["mpicc.mpich"]
        case _:
            return ["cc", *installed, "-lmpi"]


class Programs:
    """The test programs, in a directory that every user can read."""

    def __init__(self, home: Path) -> None:
        self.home = home
        (home / "plain").mkdir(parents=True)
        for script in SOURCES.glob("*.py"):
            shutil.copyfile(script, home / "plain" / script.name)

    def build(self, name: str, mpi: str) -> Path:
        """Compiles programs/NAME.c, or else the example of that name, unless that is done."""
        program = self.home / mpi / name
        if not program.exists():
            program.parent.mkdir(exist_ok=True)
            source = SOURCES / f"{name}.c"
            shutil.copy(_compiled(source if source.exists() else EXAMPLES / source.name, mpi), program)
        return program


def _compiled(source: Path, mpi: str) -> Path:
    """The program in the cache, which all workers and runs share. It is named for all that goes into it."""
    compiler, *flags = compiler_for(mpi)
    command = [compiler, "-O1", "-Wall", "-Werror", "-pthread", str(source), *flags]
    installations = (Path("/var/lib/dpkg/status"), CACHE / mpi / ".recipe")
    inputs = [
        [word for word in command if word != str(source)],
        [path.read_bytes() for path in (source, *sorted(SOURCES.glob("*.h")))],
        [path.stat().st_mtime_ns for path in installations if path.exists()],
    ]
    program = CACHE / "programs" / f"{source.stem}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}"
    if not program.exists():
        program.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=program.parent) as place:
            done = subprocess.run([*command, "-o", f"{place}/new"], capture_output=True, text=True, check=False)
            if done.returncode:
                pytest.fail(f"{source.name} does not compile for {mpi} (run `make setup-test`?):\n{done.stderr}", False)
            os.replace(f"{place}/new", program)
    return program

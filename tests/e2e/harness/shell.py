"""Runs one test's snippets on its cluster."""

import pwd
import re
import subprocess
import tempfile
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Final, Literal

import pytest

from . import mpi as builds
from .cluster import CONF, ROOT, Cluster, write_script_or_text

PRELUDE = (Path(__file__).parent / "prelude.sh").read_text()
# Two ordinary accounts that every Linux has.
ACCOUNTS = {"user": "daemon", "stranger": "bin"}
# What `brood cluster --on` needs.
HOST_CHANGING = "+sys_admin,+sys_chroot,+sys_ptrace"
# What Slurm says of a job that is submitted while the one before it is still completing.
QUEUED = re.compile(
    r"^s(run|alloc): (Pending job allocation \d+|job \d+ (queued and waiting for|has been allocated) resources)\n",
    re.MULTILINE,
)

FAILURE: Final = "failure"
Status = int | Literal["failure"] | None
User = Literal["user", "stranger", "root"]
# Runs a test once with each launcher.
launchers = pytest.mark.parametrize("launcher", ["step", "fork"])


@dataclass(frozen=True)
class Result:
    status: int
    out: str
    err: str
    stock: bool = False  # Slurm's own plugins ran it, so brood had nothing to say.

    @property
    def lines(self) -> list[str]:
        return self.out.splitlines()

    @property
    def complaints(self) -> list[str]:
        """The lines of stderr that start `brood:`."""
        return [line for line in self.err.splitlines() if line.startswith("brood:")]

    def printed(self, *lines: str) -> None:
        """Stdout holds each of these as a whole line."""
        __tracebackhide__ = True
        for line in lines:
            assert line in self.lines, f"stdout lacks the line {line!r}"

    def complained(self, *patterns: str) -> None:
        """Exactly one line of stderr starts `brood:`, and each regular expression is found in it."""
        __tracebackhide__ = True
        if self.stock:
            return
        assert len(self.complaints) == 1, f"wanted one brood: line, got {self.complaints}"
        for pattern in patterns:
            assert re.search(pattern, self.complaints[0]), f"{pattern!r} is not in {self.complaints[0]!r}"

    def complained_in_turn(self, *patterns: str) -> None:
        """There is one `brood:` line for each regular expression, in their order."""
        __tracebackhide__ = True
        assert len(self.complaints) == len(patterns), f"wanted {len(patterns)} brood: lines, got {self.complaints}"
        for pattern, line in zip(patterns, self.complaints, strict=True):
            assert re.search(pattern, line), f"{pattern!r} is not in {line!r}"


class Running:
    """A snippet that has been started. Its output goes to files, so a stray child cannot hold up `wait`."""

    def __init__(self, cluster: Cluster, script: str, command: list[str], env: Mapping[str, str]) -> None:
        self._cluster, self._script = cluster, script
        self._files = [tempfile.TemporaryFile("a+", errors="replace") for _ in range(2)]  # noqa: SIM115
        out, err = self._files
        self._process = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=err, start_new_session=True
        )

    def wait(self, status: Status = 0, timeout: float = 90) -> Result:
        """Fails the test on a hang, or unless the status is `status`: a number, FAILURE, or None for any."""
        __tracebackhide__ = True
        try:
            got = self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            got = None
        for file in self._files:
            file.seek(0)
        out, err = (file.read() for file in self._files)
        print(f"$ {self._script}\n--- stdout\n{out[-4000:]}--- stderr\n{err[-4000:]}--- status {got}")
        if got is None:
            pytest.fail("\n".join([f"hung for {timeout} s with", *map(str, self._cluster.processes())]), False)
        if status is not None:
            assert got != 0 if status == FAILURE else got == status, f"exit status {got}, wanted {status}"
        return Result(got, QUEUED.sub("", out), QUEUED.sub("", err), self._cluster.config.stock)


class Shell:
    """The `sh` fixture. `dir` is the snippets' working directory, which all hosts and users share."""

    def __init__(
        self, cluster: Cluster, programs: builds.Programs, mpi: str, directory: Path, env: Mapping[str, str]
    ) -> None:
        self.cluster, self.mpi, self.dir = cluster, mpi, directory
        self._programs = programs
        self._conf_files: dict[Path, str | None] = {}
        self.env = cluster.env | builds.environment(mpi) | dict(env)
        self.env |= {"BIN": f"{programs.home}/{mpi}", "PLAIN": f"{programs.home}/plain"}
        self.env |= {"HOME": str(directory), "PREFIX": str(cluster.prefix), "CONF": CONF}

    def __call__(
        self,
        script: str,
        status: Status = 0,
        *,
        timeout: float = 90,
        user: User = "user",
        host: str = "head",
        env: Mapping[str, str] | None = None,
    ) -> Result:
        """Runs a snippet to its end: see `start` and `Running.wait`."""
        __tracebackhide__ = True
        return self.start(script, user=user, host=host, env=env).wait(status, timeout)

    def start(
        self, script: str, *, user: User = "user", host: str = "head", env: Mapping[str, str] | None = None
    ) -> Running:
        """Starts a snippet. Without root, "root" is the tests' own user, who administers the cluster."""
        script = textwrap.dedent(script).strip()
        needed = script + (" $BIN/heartbeat" if "start_family" in script else "")
        for place, name in re.findall(r"\$(BIN|PLAIN)/([\w.]+)", needed):
            self.program(name, self.mpi if place == "BIN" else "plain")
        command = self.cluster.enter(host, self.dir)
        assert ROOT or user != "stranger", "a test with a second user needs @pytest.mark.root"
        if self.cluster.config.stock and user == "user":
            # A slurmstepd takes on the user's id for a moment as it starts its tasks. If another node's pmix plugin
            # connects just then, MUNGE refuses the credential, which is for root alone, and the job hangs.
            user = "root"
        if ROOT and user != "root":
            account = pwd.getpwnam(ACCOUNTS[user])
            command += ["setpriv", f"--reuid={account.pw_uid}", f"--regid={account.pw_gid}", "--clear-groups"]
            if re.search(r"\bon (head|login|n\d+) ", script):
                command += [f"--inh-caps={HOST_CHANGING}", f"--ambient-caps={HOST_CHANGING}"]
        command += ["bash", "-c", f'eval "$PRELUDE"; unset PRELUDE; {script}']
        return Running(self.cluster, script, command, self.env | {"PRELUDE": PRELUDE} | dict(env or {}))

    def allocate(self) -> str:
        """Starts a job of two nodes with nothing in it, and gives its id, which later snippets have as $JOB."""
        self.env["JOB"] = re.findall(r"allocation (\d+)", self("salloc -N2 -n16 --no-shell").err)[0]
        return self.env["JOB"]

    @property
    def first_child(self) -> str:
        """What follows the job's id and a dot in the id of the first world that step 0 spawns."""
        return "0.1" if self.env.get("BROOD_LAUNCHER") == "fork" else "1"

    def abort_status(self, code: Status) -> Status:
        """What `srun` exits with after an abort. Slurm's pmi2 plugin only kills the step, and loses the code."""
        return FAILURE if self.env.get("SLURM_MPI_TYPE") == "pmi2" else code

    def program(self, name: str, mpi: str | None = None) -> Path:
        """Compiles programs/NAME.c, for the test's MPI unless another is named."""
        return self._programs.build(name, mpi or self.mpi)

    def write(self, name: str, text: str) -> Path:
        """Creates a file in `dir`, dedented. It is executable if it starts "#!"."""
        path = self.dir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        write_script_or_text(path, textwrap.dedent(text).lstrip("\n"))
        return path

    def client(self, code: str, name: str = "client") -> None:
        """Writes ./client, a Python program that starts with all that programs/wire.py defines."""
        start = f"#!{builds.PYTHON} -IS\nimport sys; sys.path.append({self.env['PLAIN']!r}); from wire import *\n"
        self.write(name, start + textwrap.dedent(code))

    def read(self, name: str) -> str:
        return (self.dir / name).read_text()

    def write_conf(self, name: str, text: str) -> Path:
        """Puts a file, such as brood.conf or brood.lua, beside slurm.conf until the test ends."""
        path = self.cluster.path(f"{CONF}/{name}")
        self._conf_files.setdefault(path, path.read_text() if path.exists() else None)
        write_script_or_text(path, text)
        return path

    def restore_conf(self) -> None:
        for path, text in self._conf_files.items():
            path.unlink(missing_ok=True)
            if text is not None:
                write_script_or_text(path, text)

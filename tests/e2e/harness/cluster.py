"""A running `brood cluster`, seen from outside: how to enter its hosts, and what is left on them."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

ROOT = os.geteuid() == 0
# Where slurm.conf and the files beside it are, as the cluster's hosts see it.
CONF = "/run/brood-cluster/etc"
DAEMONS = {"munged", "slurmctld", "slurmscriptd", "slurmd"}
# How long what has ended may take to disappear.
SETTLING_SECONDS = 20
# Whoever starts the tests may ignore signals, as `nohup` and a script's `&` do, and children inherit that.
WITH_DEFAULT_SIGNALS = ["env", "--default-signal"]


@dataclass(frozen=True)
class Config:
    """The arguments of `pytest.mark.cluster`."""

    nodes: int = 2
    cpus: int = 8
    gpus: int = 0
    conf: Sequence[str] = ()  # Lines of slurm.conf.
    node_conf: Sequence[str] = ()  # Attributes of every node.
    files: Mapping[str, str] = field(default_factory=dict)  # Beside slurm.conf. Executable if they start "#!".
    plugstack: bool = True
    plugin: bool = True
    stock: bool = False  # Set by --stock.
    slurm: str | None = None  # Set by --older-slurm.
    separate_hosts: bool = False
    ipv6: bool = False
    fresh: bool = False  # The test gets a cluster that no other test has used or will use.

    def arguments(self) -> list[str]:
        switches = {
            "--no-plugstack": not self.plugstack,
            "--no-plugin": not self.plugin,
            "--separate-hosts": self.separate_hosts,
            "--ipv6": self.ipv6,
        }
        return [
            f"--nodes={self.nodes}",
            f"--cpus={self.cpus}",
            f"--gpus={self.gpus}",
            *(f"--conf={line}" for line in self.conf),
            *(f"--node-conf={attribute}" for attribute in self.node_conf),
            *(f"--file={name}" for name in self.files),
            *([f"--slurm={self.slurm}"] if self.slurm else []),
            *(switch for switch, given in switches.items() if given),
        ]


@dataclass(frozen=True)
class Process:
    pid: int  # As the cluster's hosts see it.
    name: str
    command: str
    in_step: bool

    def __str__(self) -> str:
        return f"process {self.pid}: {self.command[:200]}"


def write_script_or_text(path: Path, text: str) -> None:
    path.write_text(text)
    path.chmod(0o755 if text.startswith("#!") else 0o644)


class Cluster:
    def __init__(self, config: Config, prefix: Path, parent: Path) -> None:
        self.config, self.prefix = config, prefix
        self._home = Path(tempfile.mkdtemp(prefix="cluster-", dir=parent))
        self._home.chmod(0o755)
        self.logs = self._home / "logs"
        for name, text in config.files.items():
            write_script_or_text(self._home / name, text)
        # The command prints its environment, then holds the cluster until our end of the pipe closes.
        self._process = subprocess.Popen(
            [*WITH_DEFAULT_SIGNALS, f"{prefix}/bin/brood", "cluster", "--private-tmp", f"--keep-logs={self.logs}"]
            + [*config.arguments(), "--", "sh", "-c", "env -0; echo; exec cat"],
            env={"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8"},
            cwd=self._home,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        assert self._process.stdout
        first = self._process.stdout.readline()
        if not first.endswith("\0\n"):
            raise RuntimeError(f"the cluster did not start:\n{first}{self._process.communicate()[0]}")
        self.env = dict(pair.split("=", 1) for pair in first.split("\0")[:-1])
        self._init = int(subprocess.check_output(["pgrep", "-P", str(self._process.pid)]))
        self._hosts = Path(f"/proc/{self._init}/root/run/brood-cluster/hosts")
        self._own_pids: set[int] = set()
        self._own_pids = {process.pid for process in self.processes()}
        self._own_files = self._files()

    def stop(self) -> None:
        self._process.communicate(timeout=60)
        shutil.rmtree(self._home)

    def path(self, path: str, host: str = "head") -> Path:
        """An absolute path of one host, such as its /tmp, as this process can reach it."""
        return self._hosts / host / "../root" / path.lstrip("/")

    def enter(self, host: str, directory: Path) -> list[str]:
        """The words that run a command on a host."""
        words = ["nsenter", f"--target={self._init}", "--pid"]
        words += [] if ROOT else ["--user", "--preserve-credentials"]
        words += [f"--{kind}={self._hosts}/{host}/{kind}" for kind in ("net", "uts", "ipc")]
        return [*words, f"--mount={self._hosts}/{host}/mnt", *WITH_DEFAULT_SIGNALS, f"--chdir={directory}"]

    def admin(self, *command: str) -> str:
        """Runs a command as Slurm's administrator, and returns its output."""
        return subprocess.check_output([*self.enter("head", Path("/")), *command], env=self.env, text=True, timeout=60)

    def processes(self) -> list[Process]:
        """Every live process that is not part of the cluster itself."""
        found = []
        for entry in self.path("/proc").glob("[0-9]*"):
            try:
                name = (entry / "comm").read_text().strip()
                if name in DAEMONS or int(entry.name) in self._own_pids:
                    continue
                command = (entry / "cmdline").read_bytes().replace(b"\0", b" ").decode(errors="replace").strip()
                in_step = re.search(rb"(^|\0)SLURM_STEP_ID=\d{1,8}\0", (entry / "environ").read_bytes())
            except PermissionError:
                in_step = None
            except (FileNotFoundError, ProcessLookupError):
                continue
            if command:  # A zombie has none.
                found.append(Process(int(entry.name), name, command, bool(in_step)))
        return found

    def leftovers(self) -> list[str]:
        """What a test has left. With none, the cluster is as good as new."""
        if left := _settle(self._of_steps):
            return left
        if jobs := self.admin("squeue", "-h", "-o", "%F").split():
            self.admin("scancel", "--quiet", *set(jobs))
        return _settle(self._anything)

    def log_tails(self, lines: int = 15) -> str:
        tails = ((log.name, log.read_text(errors="replace").splitlines()[-lines:]) for log in self.logs.glob("s*.log"))
        return "\n".join(f"{name}: {line}" for name, tail in sorted(tails)[:5] for line in tail)

    def _of_steps(self) -> list[str]:
        processes = [str(each) for each in self.processes() if each.in_step or each.name in ("brood", "srun")]
        steps = self.admin("squeue", "-hs", "-o", "%i").split()
        return processes + [f"step {step}" for step in steps if re.search(r"\.\d+(\+\d+)?$", step)]

    def _anything(self) -> list[str]:
        jobs = self.admin("squeue", "-h", "-o", "job %i (%T)").splitlines()
        return [*jobs, *map(str, self.processes()), *sorted(self._files() - self._own_files)]

    def _files(self) -> set[str]:
        places = [(host.name, directory) for host in self._hosts.iterdir() for directory in ("/tmp", "/dev/shm")]
        return {f"file {host}:{at}/{name}" for host, at in places for name in os.listdir(self.path(at, host))}


def _settle(find: Callable[[], list[str]]) -> list[str]:
    deadline = time.monotonic() + SETTLING_SECONDS
    while (left := find()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return left

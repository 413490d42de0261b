"""An emulated machine with Debian's kernel and a Slurm cluster that uses cgroups.

It has no network, and sees this machine's files read-only. files/serve is the other end.
"""

import os
import select
import shlex
import shutil
import subprocess
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path

import pytest

from harness import CACHE, Result
from harness.shell import PRELUDE

FILES = Path(__file__).parent / "files"
# Where scripts/setup has unpacked QEMU, the kernel and busybox.
TOOLS = CACHE / "guest"
# For the boot and for each snippet. Far more than a busy machine needs.
PATIENCE_SECONDS = 600


def _make_initramfs(home: Path, env: Mapping[str, str]) -> Path:
    root = home / "initramfs"
    shutil.copytree(TOOLS / "lib/modules", root / "lib/modules")
    shutil.copytree(FILES, root / "guest")
    (root / "bin").mkdir()
    busybox = shutil.copy(TOOLS / "bin/busybox", root / "bin")
    (root / "guest/init").rename(root / "init")
    (root / "guest/prelude.sh").write_text(PRELUDE)
    (root / "guest/environment").write_text("".join(f"export {key}={shlex.quote(env[key])}\n" for key in env))
    # Whatever the umask of the checkout was, the guest's users must read these.
    subprocess.run(["chmod", "-R", "a+rX", root], check=True)
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    with (home / "initrd").open("wb") as archive:
        command = [busybox, "cpio", "-o", "-H", "newc", "-R", "0:0"]
        subprocess.run(command, input=names.encode(), stdout=archive, cwd=root, check=True)
    return home / "initrd"


class Guest:
    def __init__(self, home: Path, prefix: Path, cgroups: str, env: Mapping[str, str]) -> None:
        own = {"PREFIX": str(prefix), "CGROUPS": cgroups, "SLURM_CONF": "/run/guest/slurm.conf"}
        own["PATH"] = f"{prefix}/bin:/usr/bin:/usr/sbin:/run/guest"
        self._console, self._unread = home / "console", b""
        libraries = [TOOLS / place / "x86_64-linux-gnu" for place in ("usr/lib", "lib")]
        options = [
            ("-accel", "tcg"),
            # With more features than this, the C library picks code that is slow to emulate.
            ("-cpu", "Nehalem"),
            ("-smp", "sockets=1,cores=4"),
            ("-m", "2G"),
            ("-display", "none"),
            ("-L", TOOLS / "usr/share/qemu"),
            ("-L", TOOLS / "usr/share/seabios"),
            ("-kernel", next(TOOLS.glob("boot/vmlinuz-*"))),
            ("-initrd", _make_initramfs(home, own | dict(env))),
            # Without address randomisation, QEMU can reuse its translation of a library.
            ("-append", "console=ttyS0 quiet panic=-1 mitigations=off norandmaps"),
            ("-virtfs", "local,path=/,mount_tag=host,readonly=on,security_model=none,multidevs=remap"),
            ("-serial", f"file:{self._console}"),
            ("-serial", "stdio"),
        ]
        self._qemu = subprocess.Popen(
            ["setpriv", "--pdeathsig=KILL", f"{TOOLS}/usr/bin/qemu-system-x86_64", "-nodefaults", "-no-reboot"]
            + [str(word) for option in options for word in option],
            env=os.environ
            | {"LD_LIBRARY_PATH": ":".join(map(str, libraries)), "QEMU_MODULE_DIR": f"{libraries[0]}/qemu"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        assert self._receive().endswith("ready")

    def __call__(self, script: str, status: int = 0) -> Result:
        """Runs a snippet as an ordinary user in a new directory, after the prelude of the end-to-end tests."""
        __tracebackhide__ = True
        assert self._qemu.stdin and self._qemu.poll() is None, "the guest has ended in an earlier test"
        script = textwrap.dedent(script).strip()
        self._qemu.stdin.write(f"{script}\0".encode())
        done = Result(int(self._receive()), self._receive(), self._receive())
        print(f"$ {script}\n--- stdout\n{done.out}\n--- stderr\n{done.err}\n--- status {done.status}")
        assert done.status == status, f"exit status {done.status}, wanted {status}"
        return done

    def stop(self) -> None:
        self._qemu.kill()
        self._qemu.wait()

    def _receive(self) -> str:
        assert self._qemu.stdout
        deadline = time.monotonic() + PATIENCE_SECONDS
        while b"\0" not in self._unread:
            ready, _, _ = select.select([self._qemu.stdout], [], [], max(0, deadline - time.monotonic()))
            if not (more := ready and self._qemu.stdout.read(65536)):
                self.stop()
                what = "has ended" if ready else f"was silent for {PATIENCE_SECONDS} s"
                console = self._console.read_text(errors="replace") if self._console.exists() else ""
                pytest.fail(f"the guest {what}. Its console ends:\n{console[-6000:]}", False)
            self._unread += more
        part, _, self._unread = self._unread.partition(b"\0")
        return part.decode(errors="replace")

"""run_lines.py LINES RESULTS: runs each of a JSON list of command lines here, and records what it gave."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

SECONDS = 20


def run(line: str) -> dict[str, object]:
    before = set(Path().rglob("*"))
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        shell = subprocess.Popen(["bash", "-c", line], stdin=subprocess.PIPE, stdout=out, stderr=err, process_group=0)
        with contextlib.suppress(subprocess.TimeoutExpired):
            shell.communicate(timeout=SECONDS)
        status = shell.returncode
        if status is None:
            os.killpg(shell.pid, signal.SIGKILL)
            shell.wait()
        out.seek(0)
        err.seek(0)
        streams = {"stdout": out.read(), "stderr": err.read()}
    made = sorted(set(Path().rglob("*")) - before)
    streams |= {str(path): path.read_text() for path in made if path.is_file()}
    for path in made:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    return {"status": status, "streams": streams}


lines, results = map(Path, sys.argv[1:])
results.write_text(json.dumps([run(line) for line in json.loads(lines.read_text())]))

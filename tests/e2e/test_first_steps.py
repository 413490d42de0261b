"""The README's example and docs/first-steps.md, typed as they stand, with the MPI library that they install."""

import re
import shutil
from pathlib import Path

import pytest

from harness import CACHE

pytestmark = pytest.mark.cluster(plugin=False)

SOURCE = Path(__file__).parents[2]
SUBMITTED = re.compile(r"Submitted batch job (\d+)")


def follow(sh, page, heading):
    """Types each command of a section's consoles, and wants the output that is shown, but for a job's id."""
    section = re.search(rf"^#+ {heading}\n(.*?)(?=^## |\Z)", (SOURCE / page).read_text(), re.MULTILINE | re.DOTALL)[1]
    console = "".join(re.findall(r"```console\n(.*?)```", section, re.DOTALL))
    steps = [step.split("\n", 1) for step in re.split(r"^\$ ", console, flags=re.MULTILINE)[1:]]
    assert steps
    sh.env["PATH"] = f"{CACHE}/laptop/bin:{sh.env['PATH']}"
    jobs = {}
    for step in steps:
        command, shown = (re.sub(r"\b\d{4}\b", lambda number: jobs.get(number[0], number[0]), text) for text in step)
        if command.startswith("brood stacks"):  # Ranks take a while to get stuck.
            sh.write("stuck", shown)
            sh(f"is_stuck() {{ {command} 2>&1 | cmp -s - stuck; }}; soon is_stuck || {command}")
        done = sh(command)
        if job := SUBMITTED.match(shown):
            jobs[job[1]] = SUBMITTED.match(done.out)[1]
        else:
            assert (done.out, done.err) == (shown, "")


def test_the_readme_s_example(sh):
    shutil.copytree(SOURCE / "examples", sh.dir / "examples")
    sh.env["BROOD_UNIVERSE_SIZE"] = "4"
    follow(sh, "README.md", "Try it")


@pytest.mark.parametrize("heading", ["On a laptop", "A batch job", "An ensemble", "A job that hangs"])
def test_first_steps(sh, heading):
    for path in (SOURCE / "examples").glob("*.*"):
        shutil.copy(path, sh.dir)
    if heading == "On a laptop":
        sh.env["BROOD_UNIVERSE_SIZE"] = "4"
    else:  # The cluster's only network is loopback, which UCX does not take between hosts.
        sh.env |= {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp"}
    follow(sh, "docs/first-steps.md", heading)

"""The real launchers judge brood's mpiexec, on the command lines of launchers/lines.txt.

`make test-launchers` runs all the lines, and any other run those with a star.
"""

import json
import re
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from harness import CACHE, mpis

HERE = Path(__file__).parent / "launchers"
LETTERS = {"mpich5": "h", "intel": "i", "ompi4": "4", "ompi5": "5"}
CORES = len(set(re.findall(r"(?m)^\d+$", subprocess.check_output(["lscpu", "--parse=core"], text=True))))
# Open MPI 5's launcher now and then hangs as it ends, or loses output. brood is asked only once.
TRIES_OF_ORIGINAL = 3
# What differs from one run to the next.
CHANGING = [
    (r"\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \d{4}|\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", "TIME"),
    (r"(prterun|brood)[-.\w]*@\d+", "WORLD"),
]


@dataclass
class Line:
    place: str
    launchers: str
    is_starred: bool
    text: str
    differences: dict[str, tuple[str, str]] = field(default_factory=dict)  # By launcher: how, and the manual's title.


def table():
    lines, place = [], ""
    for text in (HERE / "lines.txt").read_text().splitlines():
        if text.startswith("["):
            place = text[1:-1]
        elif found := re.fullmatch(r"([hi45]+)(\*?): (.+)", text):
            lines.append(Line(place, found[1], bool(found[2]), found[3]))
        elif found := re.fullmatch(r"  ([hi45]+) (runs|refuses|output|both|status=\d+): (.+)", text):
            assert set(found[1]) <= set(lines[-1].launchers), text
            lines[-1].differences |= dict.fromkeys(found[1], (found[2], found[3]))
        else:
            assert not text or text.startswith("#"), text
    return lines


def steady(text):
    for pattern, name in CHANGING:
        text = re.sub(pattern, name, text)
    return text


def outcome(line, result):
    """The status, and what the ranks have written to each stream and file, without the launcher's own words."""
    streams = {
        steady(name): sorted(steady(text) for text in content.splitlines() if re.match("(?!brood: ).*probe: ", text))
        for name, content in result["streams"].items()
    }
    # Launchers have numbers of their own for a run that cannot start.
    is_of_ranks = re.search(r"exit=|kill=|sleep=", line.text)
    status = result["status"] if is_of_ranks or result["status"] in (0, None) else "failure"
    return status, {name: texts for name, texts in streams.items() if texts}


def difference(line, theirs, ours):
    (their_status, their_output), (our_status, our_output) = outcome(line, theirs), outcome(line, ours)
    if our_status is None:
        return "hangs"
    if their_status is None:
        # If that is only as it ends, its output can still judge brood's.
        return None if our_status == 0 and our_output and their_output == our_output else "the original hangs"
    if (their_status, our_status) == (0, "failure") and not our_output:
        return "refuses" if re.match("brood: ", ours["streams"]["stderr"]) else "fails in silence"
    if (their_status, our_status) == ("failure", 0) and our_output:
        return "runs"
    if their_output != our_output:
        return "output" if our_output and their_status == our_status else "both"
    return None if their_status == our_status else f"status={our_status}"


def run(sh, place, texts, path):
    sh.write("lines.json", json.dumps(texts))
    command = "/usr/bin/python3 $PLAIN/run_lines.py ../lines.json ../results.json"
    if place.startswith("sbatch"):
        # `sbatch --wait` would take seconds longer.
        command = f'-Q -o ../log --wrap "{command}; echo \\$? >../ended"; until [ -s ../ended ]; do sleep 0.1; done'
    sh(f"rm -f ended results.json; cd files; PATH={path}:$PATH; {place} {command}", timeout=60 + 5 * len(texts))
    return json.loads(sh.read("results.json"))


@pytest.mark.cluster(nodes=3, cpus=max(4, CORES), plugin=False, separate_hosts=True)
@mpis(*LETTERS)
def test_brood_does_what_the_launcher_that_it_hides_does(sh, request):
    letter = LETTERS[sh.mpi]
    lines = [line for line in table() if letter in line.launchers]
    lines = [line for line in lines if line.is_starred or request.config.getoption("--all-lines")]
    shutil.copytree(HERE / "files", sh.dir / "files", symlinks=True)
    (sh.dir / "files").chmod(0o777)
    sh("mkdir tmp")
    sh.env |= {"TMPDIR": f"{sh.dir}/tmp", "HYDRA_LAUNCHER": "ssh", "I_MPI_HYDRA_BOOTSTRAP": "ssh"}
    # Intel MPI gives a host that is named a rank for each core, as if the job had whole nodes.
    sh.env["SLOTS"] = str(CORES if letter == "i" else 4)
    # Open MPI 4 is the system's, whose directory must stay behind that of the cluster's Slurm.
    hidden = f"{sh.dir}/files/bin" + ("" if letter == "4" else f":{CACHE / sh.mpi}/bin")

    def originals_text(line):
        # The nodes have more slots than this machine has cores, which Open MPI 5 would number its ranks by.
        needs_real = " cpus" in line.text or (line.place == "env" and not re.search("-n |-host", line.text))
        is_pretended = letter == "5" and not needs_real
        return "export HWLOC_SYNTHETIC='package:1 core:4 pu:1'; " * is_pretended + line.text

    def report(line, theirs, ours):
        found, listed = difference(line, theirs, ours), line.differences.get(letter, (None,))[0]
        return found != listed and (
            f"{line.text}\n  differs by {found}, not {listed}\n  original: {outcome(line, theirs)}\n"
            f"  brood:    {outcome(line, ours)} {ours['streams']['stderr'][:300]!r}"
        )

    wrong = []
    for place in dict.fromkeys(line.place for line in lines):
        some = [line for line in lines if line.place == place]
        broods = run(sh, place, [line.text for line in some], f"$PREFIX/libexec/brood:{hidden}")
        disputed = [(line, ours, "") for line, ours in zip(some, broods, strict=True)]
        for _ in range(TRIES_OF_ORIGINAL if letter == "5" else 1):
            originals = run(sh, place, [originals_text(line) for line, *_ in disputed], hidden) if disputed else []
            pairs = zip(disputed, originals, strict=True)
            disputed = [(line, ours, why) for (line, ours, _), theirs in pairs if (why := report(line, theirs, ours))]
        wrong += [why for *_, why in disputed]
    if wrong:
        pytest.fail("\n".join(wrong), False)


@pytest.mark.cluster(plugin=False)
@mpis(*LETTERS)
def test_every_option_that_a_launcher_lists_is_known(sh):
    home = CACHE / sh.mpi
    listing = {"ompi4": "mpirun.openmpi --help all", "ompi5": f"{home}/bin/prterun --help"}
    text = sh(listing.get(sh.mpi, f"{home}/bin/mpiexec --help") + " 2>&1", None).out
    options = set(re.findall(r"(?m)(?:^[ |]{0,6}|[|/] ?|, )\"?(--?[a-zA-Z][\w-]*)", text))
    options -= {option for option in options if option.endswith("-")}  # These go on in the next line.
    assert len(options) > 40
    done = sh(f"for option in --frobnicate {' '.join(options)}; do brood mpiexec $option || true; done")
    assert re.findall(r"no launcher has the option (\S+):", done.err) == ["--frobnicate"]


def test_the_manual_lists_each_difference_and_counts_the_lines():
    manual = (HERE.parents[2] / "docs/mpiexec.md").read_text()
    section = manual.partition("## Differences")[2].partition("\n## ")[0]
    lines = table()
    titles = {title for line in lines for _, title in line.differences.values()}
    assert set(re.findall(r"(?m)^\| \*\*(.+?)\*\* \|", section)) == titles
    pairs, differing = sum(len(line.launchers) for line in lines), sum(len(line.differences) for line in lines)
    agreeing = sum(not line.differences for line in lines)
    for figure in (f"{len(lines)} command lines", f"{agreeing} agree", f"{pairs - differing} of the {pairs} pairs"):
        assert figure in " ".join(section.split())

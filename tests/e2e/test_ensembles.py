"""The recipes of docs/ensembles.md, with the real packages."""

import re
from collections import Counter
from pathlib import Path

import pytest

from harness import CACHE, mpis

PAGE = (Path(__file__).parents[2] / "docs" / "ensembles.md").read_text()
# Takes a lock on its node's slot or GPU, and fails if there is none left. It ends once both nodes are in use.
SIMULATE = """
    #!/bin/bash
    for slot in ${CUDA_VISIBLE_DEVICES:-0 1 2 3} none; do mkdir $HOME/$SLURMD_NODENAME.$slot 2>/dev/null && break; done
    echo $SLURMD_NODENAME $slot >>$HOME/slots
    until grep -q n1 $HOME/slots && grep -q n2 $HOME/slots; do sleep 0.02; done
    sleep 0.1; rmdir $HOME/$SLURMD_NODENAME.$slot
"""


@pytest.fixture(autouse=True)
def recipes(sh):
    for text, name in re.findall(r"```\w+\n((?:#!.*\n)?# (\S+)\n[^`]*)```", PAGE):
        sh.write(name, text)
    sh.write("simulate", SIMULATE)
    sh.env["PATH"] = f"{sh.env['PREFIX']}/libexec/brood:{CACHE}/tools/bin:{sh.env['PATH']}"


def assert_shared(sh, ranks):
    slots = Counter(sh.read("slots").split())
    assert (slots["n1"] + slots["n2"], slots["none"]) == (ranks, 0)


@pytest.mark.parametrize(("script", "ranks"), [("ensemble.sh", 4), ("gpus.sh", 1)])
@pytest.mark.cluster(gpus=2)
def test_a_loop_is_a_scheduler(sh, script, ranks):
    sh(f"touch {{1..10}}.in; sbatch --wait -o log {script}")
    assert sh.read("log") == ""
    assert_shared(sh, 10 * ranks)


def test_ctest_spreads_its_tests_over_the_job(sh):
    sh.write("CTestTestfile.cmake", "".join(f"add_test(t{n} mpiexec -n {n % 4 + 1} ./simulate)\n" for n in range(8)))
    assert "100% tests passed" in sh("BROOD_OVERSUBSCRIBE=wait salloc -Q -N2 -n8 --ntasks-per-node=4 ctest -j 64").out
    assert_shared(sh, 20)


@mpis("mpich5")
def test_executorlib_uses_the_whole_job(sh):
    sh.env["MPI4PY_LIBMPI"] = f"{CACHE}/mpich5/lib/libmpi.so"
    done = sh("BROOD_OVERSUBSCRIBE=wait salloc -Q -N2 -n8 --ntasks-per-node=4 python executor.py")
    assert sorted(re.findall(r"\(2, '(n\d)'\)", done.out)) == ["n1"] * 4 + ["n2"] * 4


def test_libensemble_leaves_the_choice_of_nodes_to_brood(sh):
    sh("BROOD_OVERSUBSCRIBE=wait salloc -Q -N2 -n8 --ntasks-per-node=4 python libe.py").printed("[0 0 0 0]")
    assert_shared(sh, 16)

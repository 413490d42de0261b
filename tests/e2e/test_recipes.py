"""The files of docs/recipes.md, with the real packages."""

import re
from pathlib import Path

import pytest

from harness import CACHE, mpis
from release import RELEASE

RECIPES = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()


@pytest.fixture(autouse=True)
def recipes(sh):
    """Writes each block that starts with its file's name, and puts the Python tools on PATH."""
    for text, name in re.findall(r"```\w+\n((?:#!.*\n)?# (\S+)\n[^`]*)```", RECIPES):
        sh.write(name, text)
    sh.env |= {"PATH": f"{CACHE}/tools/bin:{sh.env['PATH']}", "MPI4PY_LIBMPI": f"{CACHE}/{sh.mpi}/lib/libmpi.so"}


@mpis("mpich5")
def test_a_batch_script_runs_a_pool(sh):
    sh("sbatch -o log pool.sh; soon grep -qsx 4950 log")


@mpis("mpich5", "ompi5")
def test_a_notebooks_cell_is_run_again_after_a_worker_has_crashed(sh):
    sh.write(
        "server.py",
        """
        import time
        from jupyter_client.manager import start_new_kernel

        manager, client = start_new_kernel()
        cell = open("cell.py").read()
        client.execute("import signal\\n" + cell.replace("abs, range(100)", "signal.raise_signal, [9]"))
        while manager.is_alive():
            time.sleep(0.05)
        manager.restart_kernel(now=True)
        client.wait_for_ready()
        assert client.execute_interactive(cell)["content"]["status"] == "ok"
        manager.shutdown_kernel()
        """,
    )
    done = sh("TMPDIR=$PWD BROOD_PMI=port job srun -N1 -n1 python server.py", 137, timeout=60)
    done.printed("4950")
    done.complained(r"of step \d+\.1 .* was killed by signal 9")


@mpis("ompi4")
def test_snow_makes_and_stops_its_cluster(sh):
    done = sh("TMPDIR=$PWD salloc -Q -N2 -n4 srun -N1 -n1 Rscript cluster.R", timeout=60)
    assert "385" in done.out.split() and not done.complaints


@mpis("mpich5", "ompi5")
def test_dask_gets_its_result_without_a_worker_that_has_died(sh):
    sh.write(
        "fatal.py",
        """
        import os

        def square(x):
            if os.environ["PMI_RANK"] == "3":
                os._exit(5)
            return x * x
    """,
    )
    script = sh.read("squares.py").replace("lambda x: x * x", '__import__("fatal").square')
    sh.write("squares.py", script.replace("    squares =", "    client.wait_for_workers(2)\n    squares ="))
    done = sh("TMPDIR=$PWD srun --kill-on-bad-exit=0 -N2 -n4 python squares.py", 5, timeout=60)
    done.printed("328350")
    done.complained(r"rank 3 .* status 5")


@mpis("mpich5", "ompi5")
def test_gdb_shows_where_a_child_has_crashed(sh):
    if RELEASE[:2] == (25, 5):
        sh.write("under-gdb", sh.read("under-gdb").replace("exec gdb", "exec env --default-signal=CHLD gdb"))
    sh.write("child.py", "from mpi4py import MPI; import ctypes; ctypes.string_at(0)")
    parent = (
        'from mpi4py import MPI; import sys; MPI.COMM_SELF.Spawn("./under-gdb", [sys.executable, "child.py"]).recv()'
    )
    sh.write("parent.py", parent)
    done = sh("job srun -N1 -n1 python parent.py", "failure", timeout=60)
    assert re.search(r"^#\d+ .*ffi_call", done.out, re.MULTILINE)
    done.complained(r"rank 0 of step \d+\.1 ")


@pytest.mark.root  # Many kernels let nobody else attach.
@mpis("mpich5")
def test_gdb_attaches_to_a_running_child(sh):
    script = """
        start_family
        read -r _ _ pid node _ < <(brood ps -l $JOB | awk -v child=$JOB.1 '$1 == child' | tail -1)
        attach="srun --mpi=none --overlap --jobid=$JOB -N1 -n1 -w $node --pty gdb -batch -ex backtrace -p $pid"
        script -qec "$attach" /dev/null
        all_beat
        scancel $JOB
    """
    done = sh(script, user="root")
    assert re.search(r"^#\d+ .* in .*main", done.out, re.MULTILINE)

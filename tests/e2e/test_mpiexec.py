"""`brood run` by the name of mpiexec, under the tools that call that. src/cli/mpiexec tests its options."""

import re

import pytest

from harness import CACHE, FAILURE, mpis

pytestmark = pytest.mark.cluster(plugin=False)


@pytest.fixture(autouse=True)
def on_path(sh):
    sh.env["PATH"] = f"{sh.cluster.prefix}/libexec/brood:{sh.env['PATH']}"


@pytest.fixture
def tools(sh):
    """The Python tools, with an mpi4py that takes the test's MPI."""
    sh.env |= {"TOOLS": f"{CACHE}/tools/bin", "MPI4PY_LIBMPI": f"{CACHE}/{sh.mpi}/lib/libmpi.so"}


def test_both_names_take_their_launchers_options(sh):
    show = "sh -c 'echo $(hostname) $A'"
    done = sh(f"job mpiexec -l -ppn 1 -genv A a {show}; job mpirun -np 2 --map-by node -x A=b --tag-output {show}")
    assert sorted(done.lines) == ["[0] n1 a", "[1,0]<stdout>:n1 b", "[1,1]<stdout>:n2 b", "[1] n2 a"]


def test_an_option_that_cannot_be_honoured_is_named_and_nothing_runs(sh):
    done = sh("mpirun --xml echo ran", 2)
    done.complained("--xml", "--tag-output")
    assert done.out == ""


@pytest.mark.parametrize(
    "mpi, dialect", [("ompi4", "hydra"), ("ompi5", "intel"), ("mpich5", "openmpi4"), ("intel", "openmpi5")]
)
def test_an_mpi_starts_and_spawns_under_anothers_dialect(sh, dialect):
    sh(f"BROOD_MPIEXEC={dialect} job mpiexec -n 2 -ppn 1 $BIN/spawn 2 2").printed("ok")


@mpis("mpich5")
@pytest.mark.parametrize("dialect", ["hydra", "intel"])
def test_a_rank_that_fails_before_the_others_start_mpi_ends_them(sh, dialect):
    rank = "test $PMI_RANK = 0 || exit 3; sleep 0.3; exec $BIN/hello 2"
    sh(f"BROOD_MPIEXEC={dialect} mpiexec -n 2 sh -c '{rank}'", 3).complained("rank 1")


@mpis("intel")
def test_intel_mpi_does_not_load_the_library_that_a_site_names_for_srun(sh):
    done = sh("I_MPI_PMI_LIBRARY=/nonexistent/libpmi.so BROOD_MPIEXEC=intel mpiexec -n 2 $BIN/hello 2")
    assert (done.out, done.err) == ("ok\n", "")


def test_a_file_of_programs_may_come_from_any_editor(sh):
    text = "\ufeff# two programs\r\n-n 2 \\\r\n  echo 'a b'  # the first\r\n\r\n-n 1 -host n2 hostname"
    (sh.dir / "programs").write_bytes(text.encode())
    assert sorted(sh("job mpiexec -configfile programs").lines) == ["a b", "a b", "n2"]


@mpis("mpich5", "mpich4")
def test_a_bare_python_in_a_batch_script_uses_the_whole_job(sh):
    sh("""
        sbatch -Q -N2 -n4 -o log --wrap "$PY $PLAIN/futures.py 3 auto; echo \\$? >status; sleep 300"
        soon test -s status; cat log; exit "$(cat status)"
    """).printed("ok")


@mpis("mpich5")
def test_a_singleton_spawns_outside_a_job_and_fails_with_its_child(sh):
    sh("$BIN/spawn 1 2 | cat").printed("ok")
    done = sh("$BIN/abort_child abort 2>&1 | cat", FAILURE)
    assert re.search(r"^brood: rank 0 of step 0\.\d+\.1 .*aborted with code 42", done.out, re.M)


@mpis("mpich5")
def test_a_singleton_that_is_killed_leaves_nothing(sh):
    sh.env["SLURM_JOB_ID"] = sh.allocate()
    sh("$BIN/heartbeat . & soon all_alive; kill -KILL $!")


@mpis("ompi4", "ompi5")
def test_a_script_that_starts_itself_again_under_mpiexec_uses_the_whole_job(sh):
    """The recipe of docs/run.md, for Open MPI, whose singleton never runs mpiexec."""
    sh.write(
        "start.py",
        """
        import os, sys
        if "PMIX_RANK" not in os.environ:
            os.execvp("mpiexec", ["mpiexec", "-n", "1", sys.executable, *sys.argv])
        """,
    )
    sh("cat start.py $PLAIN/futures.py >pool.py; salloc -Q -N2 -n4 $PY pool.py 3 auto").printed("ok")


@mpis("mpich5")
def test_ctest_runs_an_mpi_test(sh):
    sh.write(
        "CMakeLists.txt",
        """
        cmake_minimum_required(VERSION 3.20)
        project(hello C)
        find_package(MPI REQUIRED)
        enable_testing()
        add_test(NAME hello COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 3 $ENV{PROGRAM} 3)
        """,
    )
    done = sh("PROGRAM=$BIN/hello cmake -DMPI_C_COMPILER=mpicc.mpich . >/dev/null; job ctest --verbose")
    assert "libexec/brood/mpiexec" in done.out and "100% tests passed" in done.out


@mpis("mpich5", "ompi5")
def test_mpi_pytest_runs_a_parallel_test(sh, tools):
    sh.write("pytest.ini", "[pytest]\n")
    sh.write(
        "test_it.py",
        """
        import os, pytest
        from mpi4py import MPI

        @pytest.mark.parallel(nprocs=3)
        def test_size():
            assert MPI.COMM_WORLD.allreduce(1) == 3
            open(os.environ["PMIX_NAMESPACE"][:5] + os.environ["PMIX_RANK"], "w").close()
        """,
    )
    sh("job $TOOLS/pytest -q -p no:cacheprovider; test -e brood0 -a -e brood1 -a -e brood2; rm -rf /tmp/ompi.*")


@mpis("mpich5")
def test_ipyparallel_starts_and_stops_its_engines(sh, tools):
    sh.write(
        "engines.py",
        """
        import ipyparallel

        def total():
            import os
            from mpi4py import MPI
            return MPI.COMM_WORLD.allreduce(1), os.environ["PMIX_NAMESPACE"][:5]

        with ipyparallel.Cluster(engines="mpi", n=2, log_level=40) as client:
            print(client[:].apply_sync(total))
        """,
    )
    sh("salloc -Q -N1 -n2 $TOOLS/python engines.py").printed("[(2, 'brood'), (2, 'brood')]")

"""Each PMIx upcall, with plain clients on libpmix 4, 5 and 6. The server loads the ranks' own library."""

import pytest

from harness import FAILURE, mpis

every_libpmix = mpis("plain", "pmix5", "pmix6")
CASES = "srun -N2 -n4 -m block --ntasks-per-node=2 $BIN/pmix_upcalls"
# Prints the libpmix of each node server.
LOADED = "for pid in $(pgrep -x brood); do grep -os '/.*/libpmix.so.*' /proc/$pid/maps || true; done | sort -u"


@every_libpmix
def test_fences_modex_names_groups_and_logs_work_and_the_rest_is_not_supported(sh):
    cases = ["timeouts", "modex", "fence", "subset", "names", "group", "logs", "unsupported"]
    done = sh(f"{CASES} {' '.join(cases)}", timeout=15)
    done.printed(*cases, "logged to stdout")
    assert done.err == "logged to stderr\n"
    contexts = {tuple(line.split()[1:]) for line in done.lines if line.startswith("context")}
    assert len(contexts) == len({number for _, number in contexts}) == 2


@every_libpmix
@pytest.mark.cluster(nodes=3)
@pytest.mark.stock
def test_whatever_any_subset_of_ranks_puts_every_rank_gets_back_unchanged(sh):
    sh("salloc -Q -N3 -n6 bash -ec 'for seed in $(seq 8); do srun -n5 $BIN/pmix_any_puts $seed; done'")


@every_libpmix
def test_a_get_that_cannot_succeed_returns_its_own_error(sh):
    done = sh(f"BROOD_MODEX_TIMEOUT=0.5 {CASES} default_timeout misses", timeout=15)
    done.printed("default_timeout", "misses")


@every_libpmix
def test_a_childs_crash_spares_a_parent_that_has_disconnected(sh):
    script = """
        srun -N1 -n1 -w n1 $BIN/pmix_connect part &
        soon test -e crashing
        brood wait $SLURM_JOB_ID.1
        touch go
        exits 9 wait $!
    """
    sh(f"job bash -ec '{script}'", timeout=15).printed("survived")


def test_a_childs_crash_ends_a_parent_that_is_still_connected(sh):
    sh("job srun -N1 -n1 $BIN/pmix_connect stay", 9).complained(r"rank 0 of step \d+\.1 on n2")


@every_libpmix
@pytest.mark.stock
def test_an_abort_gives_its_code_and_message(sh):
    sh(f"{CASES} aborts", 7).complained("rank 3 ", "the mesh is torn")


@every_libpmix
def test_the_others_are_told_of_a_lost_peer(sh):
    sh(f"{CASES} loss", 5).complained("rank 3 ")
    assert sorted(path.name for path in sh.dir.glob("*-lost-*")) == ["0-lost-3", "1-lost-3", "2-lost-3"]


@mpis("ompi5")
@pytest.mark.parametrize("setting", ["", "BROOD_PMIX_LIBRARY=$LIBPMIX6"], ids=["own", "pmix6"])
def test_open_mpi_5_makes_communicators_from_groups(sh, setting):
    done = sh(f"{setting} srun -N2 -n4 $BIN/from_group", timeout=15)
    assert sorted(done.lines) == ["0 2", "1 4", "2 2", "3 4"]


@mpis("pmix5")
@pytest.mark.parametrize(("setting", "library"), [("", "/pmix5/"), ("BROOD_PMIX_LIBRARY=$LIBPMIX6", "/pmix6/")])
def test_the_server_loads_the_library_that_is_set_or_else_the_ranks_own(sh, setting, library):
    done = sh(f"{setting} {CASES} straggle >log & soon test -e started; {LOADED}; touch go; wait $!")
    assert [library in line for line in done.lines] == [True]


def test_the_server_falls_back_on_the_systems_library_if_it_cannot_reach_the_ranks(sh):
    # The rank keeps its copy mapped, and the server finds no file by that name.
    sh.client("""
        import ctypes, shutil
        copy = shutil.copy(os.path.realpath(os.environ["LIBPMIX5"]), "./libpmix.so.2")
        library = ctypes.CDLL(copy)
        os.remove(copy)
        assert library.PMIx_Init(ctypes.create_string_buffer(260), None, ctypes.c_size_t(0)) == 0
        touch("started")
        await_file("go")
        assert library.PMIx_Finalize(None, ctypes.c_size_t(0)) == 0
    """)
    launch = "srun env LD_LIBRARY_PATH=${LIBPMIX5%/*} ./client"
    done = sh(f"{launch} & soon test -e started; {LOADED}; touch go; wait $!")
    assert [line.startswith("/usr/lib") for line in done.lines] == [True]


def test_without_libpmix_a_pmix_job_is_told_what_to_install(sh):
    done = sh("BROOD_PMIX_LIBRARY=/nonexistent/libpmix.so srun -N2 -n2 $BIN/pmix_hello 2", FAILURE)
    done.complained("/nonexistent/libpmix.so", "install libpmix2", "BROOD_PMIX_LIBRARY")


def test_a_pmi_job_neither_loads_nor_needs_libpmix(sh):
    sh.client("pmi = connect(); pmi.fence(); touch('started'); await_file('go'); pmi.finalize()")
    done = sh(f"srun -N2 ./client & soon test -e started; pgrep -fc '/brood nod[e]$'; {LOADED}; touch go; wait $!")
    assert done.lines == ["2"]
    sh("BROOD_PMIX_LIBRARY=/nonexistent/libpmix.so srun -N2 ./client")

"""A rank is the program that initialised: a task may run many in turn, and outlive their failures."""

import pytest

from harness import launchers, mpis


@mpis("mpich5", "intel", "ompi4", "ompi41", "ompi5")
def test_a_shell_outlives_each_way_in_which_its_program_ends(sh):
    sh.write(
        "killed.py",
        """
        import os, sys
        from mpi4py import MPI
        worker = "from mpi4py import MPI; import time; time.sleep(300)"
        MPI.COMM_SELF.Spawn(sys.executable, ["-c", worker])
        os.kill(os.getpid(), 9)
        """,
    )
    script = "$BIN/abort_child abort; $PY killed.py; $BIN/spawn 1 2"
    done = sh(f"job srun -N1 -n1 bash -c '{script}'", 42, timeout=40)
    assert done.lines[-1] == "ok"
    done.complained_in_turn("aborted with code 42", "killed by signal 9|without finalizing")


@mpis("mpich5", "ompi5")
@pytest.mark.parametrize("start", ["BROOD_LAUNCHER=fork job srun -N1 -n1", "brood run -n 1"])
def test_so_it_does_where_worlds_are_forked(sh, start):
    done = sh(f"{start} bash -c '$BIN/abort_child abort; $BIN/spawn 1 2'", 42, timeout=30, env={"OMPI_MCA_btl": "^sm"})
    assert done.lines == ["connected", "ok"]


@mpis("mpich5", "ompi4", "ompi5")
@launchers
def test_the_children_of_each_program_get_its_own_environment_and_directory(sh):
    sh.write(
        "task",
        """
        #!/bin/sh
        for word in one two; do mkdir $word && (cd $word; export GREETING=$word; $BIN/spawn_keys 1 host=n2); done
        """,
    )
    sh.program("spawn_keys")
    assert sh("job srun -N1 -n1 ./task").lines == [f"0 n2 {sh.dir}/{word} {word}" for word in ("one", "two")]


@pytest.mark.parametrize("pmi", ["fd", "port"])
@pytest.mark.parametrize("ending", ["pmi.finalize()", "sys.exit(0)", "sys.exit(3)"])
def test_the_next_programs_of_all_tasks_find_nothing_of_the_last(sh, both_pmis, pmi, ending):
    sh.client(f"""
        pmi = connect()
        assert pmi.get("key0") is None and pmi.publish(f"name{{RANK}}", "port")
        pmi.fence()
        pmi.put(f"key{{RANK}}", sys.argv[1])
        pmi.fence()
        assert [pmi.get(f"key{{rank}}") for rank in range(SIZE)] == [sys.argv[1]] * SIZE
        pmi.fence()
        say("ok")
        if sys.argv[1] == "last":
            pmi.finalize()
        else:
            {ending}
    """)
    done = sh(f"BROOD_PMI={pmi} srun -N2 -n4 sh -c './client first; ./client second; ./client last'", timeout=20)
    assert done.lines == ["ok"] * 12


@mpis("plain", "pmix5", "pmix6")
def test_a_get_never_gives_the_value_of_an_earlier_program(sh):
    done = sh("srun -N2 -n3 sh -ec 'for number in 1 2 3; do $BIN/pmix_turn $number; done'", timeout=30)
    assert done.lines == ["ok"] * 9


def test_an_answer_for_a_killed_program_does_not_reach_the_next(sh):
    sh.client("""
        pmi = connect(1)
        if sys.argv[1:]:
            pmi.send("mcmd=spawn\\nnprocs=1\\nexecname=sleep\\ntotspawns=1\\nspawnssofar=1\\nargcnt=1\\narg1=300\\n")
            pmi.send("preput_num=0\\ninfo_num=0\\nendcmd\\ncmd=get_ma")
            os.kill(os.getpid(), 9)
        assert pmi.spawn(shell("echo ok"))
        pmi.finalize()
    """)
    assert sh("job srun -N1 -n1 sh -c './client dies; ./client'", None, timeout=20).lines == ["ok"]


def test_only_its_own_workers_end_with_a_killed_program(sh):
    sh.client("""
        pmi = connect()
        assert pmi.spawn(shell(sys.argv[2]))
        if sys.argv[1] == "dies":
            os.kill(os.getpid(), 9)
        pmi.finalize()
    """)
    sh.write(
        "task",
        """
        #!/bin/bash
        ./client finalizes 'until [ -e over ]; do sleep 0.05; done; echo ok'
        ./client dies 'exec sleep 300'
        ./client finalizes 'touch over'
        exit 9
        """,
    )
    done = sh("job srun -N1 -n1 ./task", None, timeout=20)
    done.printed("ok")
    done.complained(r"rank 0 of step \d+\.0 on n1 (was killed by signal 9|ended without finalizing)$")


def test_in_a_step_of_several_tasks_a_failure_ends_the_shells_too(sh):
    sh.client("""
        pmi = connect()
        if RANK == 1:
            sys.exit(3)
        pmi.fence()
    """)
    done = sh("srun -N2 -n2 sh -c './client; sleep 300'", "failure", timeout=20)
    done.complained(r"rank 1\b")


@mpis("mpich5")
def test_ps_without_a_job_lists_the_users_own(sh):
    done = sh("""
        test "$(brood ps --json)" = '[]'
        start_family
        brood ps | grep -c heartbeat
        brood ps --json | grep -c "^    .job.: $JOB,$"
        scancel $JOB
    """)
    assert done.lines == ["2", "1"]

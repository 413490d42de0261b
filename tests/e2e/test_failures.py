"""Nothing hangs: each failure ends soon, with one line that names its cause."""

import re

import pytest

from harness import FAILURE, launchers, mpis


@pytest.mark.parametrize(
    "command, cause",
    [
        ("Command('/nonexistent/program', n=3)", "/nonexistent/program"),
        ("Command('no-such-program')", "no-such-program"),
        ("Command('/etc/passwd')", "/etc/passwd"),
        ("Command('sleep', '300'), Command('/nonexistent/second', host='n2')", "/nonexistent/second"),
        ("Command('true', wdir='/nonexistent/directory')", "/nonexistent/directory"),
        ("Command('true', host='elsewhere')", "elsewhere"),
        ("Command('true', hostfile='/nonexistent/hosts')", "/nonexistent/hosts"),
        ("Command('true', n=0)", r"\b0 processes"),
        ("Command('true', n=-1)", "-1"),
        ("Command('true', n=1000000)", "1000000"),
    ],
    ids=["path", "name", "not-executable", "second", "wdir", "host", "hostfile", "none", "negative", "too-many"],
)
@launchers
def test_a_bad_spawn_is_an_error_and_the_next_spawn_works(sh, both_pmis, command, cause):
    sh.client(f"""
        pmi = connect()
        assert not pmi.spawn({command})
        assert pmi.spawn(shell("echo ok"))
        pmi.finalize()
    """)
    done = sh("job srun -N1 -n1 ./client")
    done.printed("ok")
    done.complained(cause)


@mpis("mpich5", "ompi5")
@launchers
def test_mpi_returns_an_error_for_a_missing_program(sh):
    done = sh("job srun -N1 -n1 $BIN/spawn_missing")
    done.printed("ok")
    done.complained("/nonexistent/program")


@mpis("mpich5", "ompi5")
@launchers
def test_mpi_returns_an_error_for_an_unknown_host(sh):
    done = sh("srun -w n1 $BIN/spawn_keys 1 host=elsewhere")
    done.printed("refused", f"0 n1 {sh.dir} -")
    done.complained("elsewhere")


@mpis("mpich5", "ompi4", "ompi5")
def test_a_rank_that_exits_before_mpi_init_fails_the_step(sh):
    sh("srun -N2 -n4 $BIN/leave exit 0", FAILURE).complained(r"rank 3\b")


@pytest.mark.parametrize(
    "before, after",
    [
        ("sys.exit(0)", "pass"),
        ("os.kill(os.getpid(), 9)", "pass"),
        ("pass", "sys.exit(0)"),
        ("pass", "os.kill(os.getpid(), 11)"),
        ("pass", "pmi.finalize(); sys.exit(0)"),
    ],
    ids=["exits-before-init", "killed-before-init", "exits", "crashes", "finalizes"],
)
def test_a_rank_that_leaves_while_others_need_it_is_named(sh, before, after):
    sh.client(f"""
        if RANK == 2:
            {before}
        pmi = connect()
        if RANK == 2:
            {after}
        pmi.fence()
        say("survived")
    """)
    done = sh("ulimit -c 0; srun -N2 -n4 ./client", FAILURE)
    done.complained(r"rank 2\b")
    assert done.out == ""


@mpis("mpich5", "ompi5")
def test_a_rank_that_exits_before_mpi_init_fails_a_step_on_one_node(sh):
    """Ranks on one node may wait for each other in shared memory, without any fence."""
    sh("srun -N1 -n2 $BIN/leave exit 3", FAILURE).complained(r"rank 1\b")


def test_a_node_whose_ranks_have_all_ended_before_the_others_start_is_noticed(sh):
    sh.client("""
        if RANK == 1:
            sys.exit(0)
        time.sleep(1)
        connect().fence()
    """)
    sh("srun -N2 -n2 ./client", FAILURE).complained(r"rank 1\b")


def test_a_slow_rank_is_waited_for(sh):
    sh.client("""
        time.sleep(12 * (RANK == 3))
        pmi = connect()
        pmi.fence()
        pmi.finalize()
        say("ok")
    """)
    done = sh("srun -N2 -n4 ./client")
    assert (done.lines, done.err) == (["ok"] * 4, "")


@pytest.mark.parametrize("ending", ["exit 0", "exit 3", "kill -9 $$"])
def test_a_step_that_never_speaks_pmi_behaves_as_under_mpi_none(sh, ending):
    sh.write("task", f'#!/bin/sh\n[ $SLURM_PROCID != 1 ] || {ending}\nsleep 1; echo "$SLURM_PROCID read $(cat)"')
    ours, theirs = (sh(f"echo text | srun --mpi={mpi} -N2 -n3 -w n1,n2 ./task", None) for mpi in ("brood", "none"))
    assert sorted(theirs.lines) == ["0 read text", "2 read text"]
    assert (ours.status, sorted(ours.lines)) == (theirs.status, sorted(theirs.lines))
    assert re.sub(r"StepId=\S+", "", ours.err) == re.sub(r"StepId=\S+", "", theirs.err)


@mpis("mpich5", "mpich4", "mpich40", "ompi4", "ompi5")
@pytest.mark.stock
def test_mpi_abort_ends_the_step_with_its_code(sh):
    done = sh("srun -N2 -n4 $BIN/leave abort 7", sh.abort_status(7))
    done.complained(r"rank 3\b", "abort")


@mpis("ompi4", "ompi5")
@pytest.mark.parametrize("start", ["srun -N2 -n4", "job brood run -n4"])
def test_ranks_that_all_abort_at_once_are_said_to_have_aborted(sh, start):
    for _ in range(3):
        sh(f"{start} $BIN/leave all 7", 7).complained("aborted with code 7")


@mpis("mpich5", "ompi4", "ompi5")
@pytest.mark.parametrize("how, status", [("abort", 42), ("crash", FAILURE)])
@launchers
def test_the_failure_of_a_connected_child_ends_its_parent_too(sh, how, status):
    done = sh(f"job srun -N1 -n1 $BIN/abort_child {how}", status)
    assert done.lines == ["connected"]
    done.complained(rf"rank 0 of step \d+\.{sh.first_child} ")


@pytest.mark.parametrize("signal, status, start", [(9, 137, "brood: "), (11, 14, "with code 14; also, ")])
def test_a_death_is_named_though_a_peers_abort_is_heard_of_first(sh, signal, status, start):
    # Rank 1's server stands still until the abort has killed rank 0, which closes the pipe.
    sh.client(f"""
        import subprocess
        pmi = connect(1)
        pmi.fence()
        if RANK == 1:
            server = int(subprocess.check_output(["pgrep", "-P", str(os.getppid()), "-f", "brood node"]))
            os.kill(server, 19)
            os.symlink(str(server), "server")
            os.symlink(str(os.getpid()), "victim")
            os.kill(os.getpid(), {signal})
        until(lambda: os.path.islink("victim") and not os.path.exists(f"/proc/{{os.readlink('victim')}}/cwd"))
        pipe = open("pipe", "w")
        pmi.send("cmd=abort exitcode=14\\n")
        time.sleep(300)
    """)
    done = sh('mkfifo pipe; srun -N2 ./client & cat pipe; kill -CONT "$(readlink server)"; wait $!', status)
    done.complained(rf"{start}rank 1 .* was killed by signal {signal}$")


@mpis("mpich5", "ompi5")
@launchers
def test_the_death_of_a_parent_ends_its_connected_children(sh):
    done = sh(
        """
        job srun -N1 -n1 $BIN/heartbeat . &
        soon all_alive
        kill -KILL "$(pgrep -fx "$BIN/heartbeat [.]")"; wait $!
        """,
        FAILURE,
    )
    done.complained(r"rank 0\b")


@mpis("mpich5", "ompi5")
@launchers
def test_a_child_that_never_connects_does_not_hang_its_parent(sh):
    done = sh("job srun -N1 -n1 $BIN/spawn_program true", FAILURE)
    # Open MPI answers the failed spawn with an abort, which gets a line of its own.
    assert "before MPI_Init" in done.complaints[0]


@pytest.mark.parametrize(
    "action",
    [
        r"pmi.send('GET / HTTP/1.0\n\n')",
        r"pmi.send('12x456cmd=kvs-fence;')",
        r"pmi.send('7     nothing')",
        r"pmi.send('cmd=put\n')",
        r"pmi.send('mcmd=spawn\nnprocs=many\nendcmd\n')",
        r"pmi.send('cmd=put key=k value=' + 'x' * (5 << 20))",
        r"pmi.send('500   cmd=kvs-put;key=')",
        r"pmi.send('cmd=barrier_'); sys.exit(0)",
    ],
    ids=["foreign", "length", "no-command", "no-key", "spawn", "oversize", "stalled", "cut-off"],
)
def test_a_bad_message_gets_an_error_or_fails_the_step(sh, action):
    sh.client(f"""
        pmi = connect(1)
        if RANK == 1:
            {action}
            assert pmi.line()["rc"] != "0"
            say("refused")
        pmi.fence()
        pmi.finalize()
    """)
    done = sh("srun -N2 -n2 ./client", None)
    if done.status == 0:
        done.printed("refused")
    else:
        done.complained(r"rank 1\b")
    # A slurmstepd that was harmed would leave its step behind, which the harness reports.
    sh("srun -N2 true")


def test_an_unknown_command_gets_an_error_and_the_rank_goes_on(sh, both_pmis):
    sh.client("""
        pmi = connect()
        assert pmi.call("frobnicate")["rc"] != "0"
        pmi.fence()
        pmi.finalize()
        say("ok")
    """)
    sh("srun ./client").printed("ok")


# A parent on both nodes and its connected child on n2 all wait. Each records the process that started it.
WAITING_FAMILY = """
    pmi = connect()
    pmi.fence()
    assert CHILD or RANK or pmi.spawn(Command(SELF, host="n2"), PARENT_ROOT_PORT_NAME="port")
    os.symlink(str(os.getppid()), "child" if CHILD else f"parent{RANK}")
    time.sleep(300)
"""
STARTED = "soon test -L parent0 -a -L parent1 -a -L child"


@pytest.mark.parametrize("victim", ["parent1", "child"])
def test_a_node_server_that_dies_fails_the_family(sh, victim):
    sh.client(WAITING_FAMILY)
    running = sh.start("srun -N2 -n2 ./client")
    sh(f'{STARTED}; kill -KILL "$(pgrep -P "$(readlink {victim})" -f "brood node")"')
    running.wait(FAILURE).complained(r"\bn2\b")


@pytest.mark.parametrize("victim", ["parent1", "child"])
@pytest.mark.cluster(fresh=True)
def test_a_slurmstepd_that_dies_fails_the_family(sh, victim):
    sh.client(WAITING_FAMILY)
    running = sh.start("srun -N2 -n2 ./client")
    sh(f'{STARTED}; kill -KILL "$(readlink {victim})"', user="root")
    running.wait(FAILURE).complained(r"\bn2\b")

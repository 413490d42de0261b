"""A suspension, a stopped process or a blocked stream only delays a job, and never keeps it from ending."""

import json

import pytest

from harness import FAILURE

# The child srun of a family that has one.
CHILD_SRUN = '"$(pgrep -of "srun --comment=brood-[f]amily")"'

WAITING_CHILD = """
    pmi = connect()
    assert CHILD or pmi.spawn(Command(SELF))
    CHILD and touch("up")
    await_file("go")
    pmi.finalize()
"""


@pytest.mark.root
def test_a_spawn_that_begins_while_slurm_suspends_the_job_succeeds_after_the_resume(sh):
    sh.client("""
        import signal
        signal.signal(signal.SIGTSTP, lambda *_: touch("warned"))
        pmi = connect()
        touch("up")
        await_file("warned")
        assert pmi.spawn(shell("echo ok"))
        pmi.finalize()
    """)
    sh.allocate()
    # Slurm's own srun would try again only after a minute.
    running = sh.start("BROOD_SPAWN_TIMEOUT=20 srun --jobid=$JOB -N1 -n1 ./client")
    sh("soon test -e up; scontrol suspend $JOB; soon test -e warned; sleep 3; scontrol resume $JOB", user="root")
    done = running.wait()
    assert (done.lines, done.complaints) == (["ok"], [])


@pytest.mark.root
def test_ps_shows_that_slurm_has_suspended_a_job_and_other_commands_refuse(sh):
    sh.client(WAITING_CHILD)
    sh.allocate()
    running = sh.start("srun --jobid=$JOB -N1 -n1 ./client")
    sh("soon test -e up; scontrol suspend $JOB", user="root")
    steps = json.loads(sh("brood ps --json $JOB").out)["steps"]
    assert [step["state"] for step in steps] == ["suspended-by-slurm"] * 2
    for command in ["suspend", "resume", "signal USR1"]:
        sh(f"brood {command} $JOB.0", 1).complained("suspended by Slurm")
    sh("scontrol resume $JOB; touch go", user="root")
    assert running.wait().complaints == []


def test_children_that_start_while_srun_is_stopped_wait_for_it(sh):
    """For longer than a connection may take to prove itself."""
    sh.client("""
        pmi = connect()
        assert pmi.spawn(shell("echo ok", n=2))
        pmi.finalize()
    """)
    sh.allocate()
    done = sh("""
        srun --jobid=$JOB -N1 -n1 ./client &
        until pgrep -f 'srun --comment=brood-[f]amily' >/dev/null; do :; done
        kill -STOP $!; sleep 22; kill -CONT $!; wait $!
    """)
    assert (done.lines, done.complaints) == (["ok", "ok"], [])


def test_ps_names_a_stopped_child_srun_and_a_cancel_ends_it(sh):
    sh.client(WAITING_CHILD)
    sh.allocate()
    running = sh.start("srun --jobid=$JOB -N1 -n1 ./client")
    sh(f"""
        named() {{ brood ps $JOB | grep "^$JOB.1: the srun of .* is stopped"; }}
        soon test -e up; kill -STOP {CHILD_SRUN}; soon named; scancel $JOB
    """)
    running.wait(FAILURE, timeout=20)


@pytest.mark.root
@pytest.mark.parametrize(
    "victim, problem",
    [("$stepd", "slurmstepd on n2 is stopped"), ("$(pgrep -P $stepd -f 'brood [n]ode')", "n2")],
    ids=["slurmstepd", "server"],
)
def test_ps_names_a_stopped_part_of_a_node(sh, victim, problem):
    sh.client("""
        pmi = connect()
        os.symlink(str(os.getppid()), f"stepd{RANK}")
        await_file("go")
        pmi.fence()
        pmi.finalize()
    """)
    sh.allocate()
    running = sh.start("srun --jobid=$JOB -N2 -n2 ./client")
    listing = sh(
        f"""
        soon test -L stepd0 -a -L stepd1; stepd=$(readlink stepd1); victim={victim}
        kill -STOP $victim; brood ps --json $JOB; kill -CONT $victim; touch go
        """,
        user="root",
    )
    [found] = json.loads(listing.out)["steps"][0]["problems"]
    assert problem in found
    assert running.wait().complaints == []


@pytest.mark.cluster(
    conf=[
        "PreemptType=preempt/partition_prio",
        "PreemptMode=CANCEL",
        "PartitionName=low Nodes=ALL PriorityTier=1 GraceTime=300",
        "PartitionName=urgent Nodes=ALL PriorityTier=9",
    ]
)
def test_an_abort_in_the_grace_time_of_a_preemption_ends_the_step(sh):
    sh.client("""
        import signal
        signal.signal(signal.SIGTERM, lambda *_: touch("warned"))
        pmi = connect(1)
        pmi.fence()
        touch("up")
        await_file("warned")
        RANK or pmi.send("cmd=abort exitcode=7\\n")
        time.sleep(300)
    """)
    sh("""
        sbatch -Q -p low -N2 -n16 -o log --wrap 'trap : TERM; srun -N2 -n2 ./client; echo $? >status'
        soon test -e up; sbatch -Q -p urgent -N2 -n16 -o /dev/null --wrap true; soon test -s status
    """)
    [line] = [line for line in sh.read("log").splitlines() if line.startswith("brood:")]
    assert "preempted" in line and "aborted with code 7" in line
    assert sh.read("status") == "7\n"


def test_ranks_are_killed_though_nobody_reads_standard_error(sh):
    sh.client("""
        pmi = connect()
        pmi.fence()
        touch("up")
        RANK and os.kill(os.getpid(), 11)
        time.sleep(300)
    """)
    done = sh("""
        ulimit -c 0; mkfifo pipe; exec 7<>pipe; head -c 65536 /dev/zero >&7
        srun -N2 -n2 ./client 2>pipe 7<&- & srun=$!
        soon test -e up; soon exits 1 pgrep -x client >/dev/null 2>&1
        exec 8<pipe 7<&-; tr -d '\\0' <&8 >&2; exits 139 wait $srun
    """)
    done.complained(r"rank 1\b.*signal 11")


def test_a_closed_standard_error_hangs_nothing(sh):
    sh.client("pmi = connect(); pmi.fence(); RANK and sys.exit(3); pmi.fence()")
    sh("srun -N2 -n2 ./client 2>&-", 3)

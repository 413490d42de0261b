"""A part of a job dies, is cut off or is taken away. The user reads the true cause, once."""

import random

import pytest

from harness import FAILURE, launchers, mpis


@launchers
def test_a_spawn_uses_only_the_nodes_that_the_job_still_has(sh):
    sh.client("""
        pmi = connect()
        touch("up")
        await_file("go")
        assert pmi.spawn(shell("echo $SLURMD_NODENAME", n=3))
        pmi.finalize()
    """)
    done = sh("""
        salloc -Q -N2 --ntasks-per-node=2 sh -c 'echo $SLURM_JOB_ID >job; srun -N1 -n1 -w n1 ./client' &
        soon test -e up; scontrol update jobid=$(cat job) NodeList=n1 >/dev/null; touch go; wait $!
    """)
    assert (done.lines, done.complaints) == (["n1"] * 3, [])


@pytest.mark.root
@pytest.mark.cluster(fresh=True)
def test_a_slurmstepd_that_dies_after_its_ranks_have_finalized_does_not_hang_srun(sh):
    sh.client("pmi = connect(); pmi.fence(); pmi.finalize(); RANK and os.kill(os.getppid(), 9)")
    sh("srun -N2 -n2 ./client", FAILURE, user="root").complained("slurmstepd", r"\bn2\b")


@mpis("ompi5")
def test_a_server_that_dies_before_any_rank_has_initialised_is_named(sh):
    sh.write("task", '#!/bin/sh\n[ $PMI_RANK = 0 ] || pkill -KILL -P $PPID -f "brood [n]ode"\nexec "$@"')
    sh("srun -N2 -n2 ./task $BIN/hello", FAILURE).complained("node server", r"\bn2\b")
    sh("rm -rf /tmp/ompi.*", host="n2")  # Open MPI leaves this when it finds no server.


def test_a_server_that_is_out_of_descriptors_says_so(sh):
    sh.client("""
        if RANK == 0:
            import resource, subprocess
            server = int(subprocess.check_output(["pgrep", "-P", str(os.getppid()), "-f", "brood [n]ode"]))
            resource.prlimit(server, resource.RLIMIT_NOFILE, (3, 3))
            port = int(os.environ["PMIX_SERVER_URI4"].rpartition(":")[2])
            client = socket.create_connection(("127.0.0.1", port))
        time.sleep(300)
    """)
    sh("srun -N2 -n2 ./client", FAILURE).complained(r"node server.*\bn1\b.*out of descriptors")


@pytest.mark.cluster(nodes=2, separate_hosts=True, fresh=True)
@pytest.mark.first
def test_a_silent_cut_between_two_nodes_is_shown_and_ends_the_job(sh):
    sh.client("""
        pmi = connect()
        pmi.fence()
        touch(f"up{RANK}")
        await_file("cut")
        pmi.fence()
    """)
    running = sh.start("salloc -Q -N2 sh -c 'echo $SLURM_JOB_ID >job; srun ./client'")
    sh(
        """
        soon test -e up0 -a -e up1
        for pair in "n1 n2" "n2 n1"; do
            set -- $pair
            address=$(getent hosts $2 | cut -d' ' -f1)
            on $1 sh -c 'ip neigh replace $0 lladdr 02:00:00:00:00:01 dev $(ip route get $0 | cut -d" " -f3)' $address
        done
        touch cut
        named() { brood ps $(cat job) | grep 'n2 has had no answer from n1'; }
        soon named
        """,
        user="root",
    )
    running.wait(FAILURE, timeout=120).complained("node n2 .* lost its connection to node n1")


# A parent on two nodes fences, spawns a child on both, and all go on fencing. Each notes its stage.
BUSY_FAMILY = """
    def reach(stage):
        os.symlink(f"{os.getpid()} {os.getppid()} {os.environ['SLURM_STEP_ID']}", f"{name}-{stage}")

    name = f"{'child' if CHILD else 'parent'}{RANK}"
    reach("start")
    try:
        pmi = connect()
        pmi.fence()
        reach("fenced")
        if name == "parent0" and not pmi.spawn(Command(SELF, n=2, host="n1:1,n2:1"), PARENT_ROOT_PORT_NAME="port"):
            sys.exit(15)
        while True:
            pmi.fence()
            time.sleep(0.01)
    except (EOFError, OSError):
        time.sleep(300)
"""
# What is done to the rank, and what the line must then say.
FAULTS = {
    "crash": ("kill -SEGV $rank", r"rank {rank} of .* signal 11"),
    "server": ('kill -KILL "$(server_of $rank)"', "node server"),
    "cancel": ("scancel $JOB.$step", "cancelled|signal 9|status 137|keeper .*killed"),
    "srun": ("pkill -KILL -of 'srun --comment=brood-[f]amily'", "srun .*killed by signal 9"),
    "keeper": ("kill -KILL $stepd", "keeper on n. was killed"),
}
STARTS = {
    "step": "srun --jobid=$JOB -N2 -n2",
    "fork": "BROOD_LAUNCHER=fork srun --jobid=$JOB -N2 -n2",
    "run": "SLURM_JOB_ID=$JOB brood run --ppn 1",
}


def chaos_case(start, seed):
    draw = random.Random(seed)
    fault = ["crash", "server", "cancel", "srun" if start == "step" else "keeper"][seed % 4]
    world = "child" if fault in ("srun", "keeper") else draw.choice(["parent", "child"])
    stage = draw.choice(["start", "fenced"]) if world == "child" else "fenced"
    case = start, fault, world, draw.randrange(2), stage, round(draw.expovariate(30), 3)
    return pytest.param(*case, marks=[pytest.mark.cluster(separate_hosts=True)] * (start != "step" and seed >= 8))


@pytest.mark.parametrize(
    "start, fault, world, rank, stage, delay", [chaos_case(start, seed) for start in STARTS for seed in range(16)]
)
def test_a_fault_at_a_random_moment_ends_the_job_with_its_one_line(sh, start, fault, world, rank, stage, delay):
    """The simulator tries every moment. This shows that real daemons behave as it assumes."""
    action, cause = FAULTS[fault]
    sh.client(BUSY_FAMILY)
    sh.allocate()
    done = sh(
        f"""
        ulimit -c 0; {STARTS[start]} ./client &
        until [ -L {world}{rank}-{stage} ]; do sleep 0.005; done
        read -r rank stepd step <<<"$(readlink {world}{rank}-{stage})"
        sleep {delay}; {action}; wait $!
        """,
        FAILURE,
    )
    done.complained(cause.format(rank=rank))
    assert done.status in {"crash": [139], "server": [1, 15]}.get(fault, [15, 137])


# As above, but each rank carries on when a fence fails, until the test says that it is over.
HARDY_FAMILY = """
    name = f"{'child' if CHILD else 'parent'}{RANK}"
    try:
        pmi = connect(1)
        pmi.fence()
        assert name != "parent0" or pmi.spawn(Command(SELF, n=2, host="n1:1,n2:1"), PARENT_ROOT_PORT_NAME="port")
        pmi.fence()
        os.symlink(f"{os.getpid()} {os.getppid()} {os.environ['SLURM_STEP_ID']}", name)
        while CHILD and pmi.call("barrier_in")["rc"] == "0":
            time.sleep(0.01)
        await_file("over")
        pmi.finalize()
        say(name)
    except (EOFError, OSError):
        time.sleep(300)
"""


@pytest.mark.parametrize("rule", ["world", "continue"])
@pytest.mark.parametrize(
    "start, fault",
    [("step", fault) for fault in ("crash", "server", "cancel", "srun")]
    + [("fork", "crash"), ("fork", "keeper"), ("run", "crash"), ("run", "server")],
)
def test_a_fault_in_a_child_at_a_random_moment_spares_whom_the_rule_says(sh, rule, start, fault):
    draw = random.Random(f"{rule} {start} {fault}")
    rank, (action, cause) = draw.randrange(2), FAULTS[fault]
    sh.client(HARDY_FAMILY)
    sh.allocate()
    done = sh(
        f"""
        ulimit -c 0; BROOD_ON_FAILURE={rule} {STARTS[start]} ./client 2>errors &
        soon test -L child0 -a -L child1
        read -r rank stepd step <<<"$(readlink child{rank})"
        sleep {draw.expovariate(30):.3f}; {action}
        soon grep -q ^brood: errors
        touch over; exits failure wait $!; cat errors >&2
        """,
        timeout=40,
    )
    done.complained(cause.format(rank=rank))
    sibling = [f"child{1 - rank}"] * (rule == "continue" and fault not in ("cancel", "srun"))
    assert sorted(done.lines) == [*sibling, "parent0", "parent1"]


def test_a_wrapped_program_does_not_outlive_its_keeper_and_its_server(sh):
    sh.client("connect().fence(); touch('up'); time.sleep(300)")
    done = sh("""
        brood run -n 2 sh -c './client; true' & soon test -e up
        both=$(pgrep -f 'brood ([k]eeper|[n]ode)$'); kill -STOP $both; kill -KILL $both; exits 137 wait $!
    """)
    done.complained("the keeper on .* was killed")


@mpis("mpich5")
def test_a_singleton_does_not_outlive_its_server(sh):
    done = sh("""
        PATH=$PREFIX/libexec/brood:$PATH $BIN/heartbeat . & soon all_alive
        pkill -KILL -P "$(pgrep -f 'brood [a]dopt')" -f 'brood [n]ode'; exits 137 wait $!
    """)
    assert len(done.complaints) <= 1


def test_a_node_that_several_worlds_have_lost_has_one_line(sh):
    sh.client("""
        pmi = connect()
        for _ in range(3 * (not CHILD and RANK == 0)):
            assert pmi.spawn(Command(SELF, n=2, host="n1:1,n2:1"))
        open("up", "a").write(f"{HOST} {os.getppid()}\\n")
        await_file("go")
        pmi.finalize()
    """)
    done = sh("""
        BROOD_ON_FAILURE=continue job brood run --ppn 1 ./client 2>errors &
        all_up() { [ "$(cat up | wc -l)" = 8 ]; }; soon all_up 2>/dev/null
        keeper=$(awk '/n2/ { print $2; exit }' up); both="$keeper $(pgrep -P $keeper -x brood)"
        kill -STOP $both; kill -KILL $both; soon grep -q ^brood: errors; sleep 1.5
        touch go; exits 137 wait $!; cat errors >&2
    """)
    done.complained("the keeper on n2")

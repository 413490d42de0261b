"""Many runs in one job: what they share, and what each has to itself."""

import json
import os
import re
from collections import Counter

import pytest

CPUS = len(os.sched_getaffinity(0))
pytestmark = pytest.mark.cluster(plugin=False)
on_separate_hosts = pytest.mark.cluster(separate_hosts=True)

# hold NAME [TEXT]: notes where it runs in ./up, and ends once there is a file of that name or ./go.
HOLD = """
    #!/bin/bash
    trap 'exit 130' INT
    echo $1 $SLURMD_NODENAME $(eval "echo ${2-}") >>up
    until [ -e go -o -e $1 ]; do sleep 0.02; done
"""
WORDS = """
    set -euo pipefail
    has() { [ "$(cat up 2>/dev/null | wc -l)" = $1 ]; }
    waiting() { [ "$(brood ps | grep -c ' waiting ')" = $1 ]; }
    pool() { pgrep -f 'brood [p]ool$'; }
    steps() { squeue -hs -o %i | grep '\\.[0-9]' || true; }
"""


def in_job(sh, script, job="-N2 --ntasks-per-node=4", **options):
    """Runs a script under salloc."""
    sh.write("hold", HOLD)
    sh.write("script", "#!/bin/bash\n" + WORDS + script)
    return sh(f"salloc -Q {job} ./script", **options)


def places(sh):
    return Counter(sh.read("up").splitlines())


def test_small_runs_get_a_node_each_and_then_share_evenly(sh):
    script = """
        for run in a b; do brood run -n 4 ./hold $run & done; soon has 8
        for run in c d; do brood run -n 4 ./hold $run & done; soon has 16; steps; touch go; wait
    """
    done = in_job(sh, script)
    assert (len(done.lines), done.err) == (1, "")
    assert [count for place, count in places(sh).items() if place[0] in "ab"] == [4, 4]
    assert Counter(place[2:] for place in places(sh).elements()) == {"n1": 8, "n2": 8}


@pytest.mark.cluster(cpus=CPUS, conf=["TaskPlugin=task/affinity"])
@pytest.mark.parametrize("job", ["salloc -Q -N1 -n2", ""])
def test_bound_runs_get_different_cores(sh, job):
    sh.write("hold", HOLD)
    run = "brood run -n 1 --bind-to hwthread ./hold a '$(taskset -cp $$ | cut -d: -f2)'"
    sh.write("script", f"#!/bin/bash\n{WORDS}{run} & {run} & soon has 2; touch go; wait")
    sh(f"{job} ./script")
    assert len(places(sh)) == 2


@pytest.mark.cluster(cpus=CPUS, conf=["TaskPlugin=task/affinity"])
@pytest.mark.parametrize("wide", [f"-c {CPUS}", f"--map-by slot:PE={CPUS}:HWTCPUS"])
def test_a_rank_of_several_cores_takes_their_slots(sh, wide):
    script = f"""
        brood run -n 1 {wide} ./hold a & brood run -n 1 {wide} ./hold b & soon has 2
        BROOD_OVERSUBSCRIBE=wait brood run -n 1 true & soon waiting 1; brood ps; touch go; wait
    """
    assert "free slots: 0 of" in in_job(sh, script, f"-N2 --ntasks-per-node={CPUS}").out
    assert sorted(place[2:] for place in places(sh)) == ["n1", "n2"]


@pytest.mark.cluster(gpus=2)
def test_gpus_that_a_run_has_named_are_given_to_no_other(sh):
    script = """
        CUDA_VISIBLE_DEVICES=0 brood run -n 1 ./hold a '$CUDA_VISIBLE_DEVICES' & soon has 1
        brood run -n 1 ./hold b '$CUDA_VISIBLE_DEVICES' & soon has 2
        export BROOD_GPUS_PER_TASK=1 BROOD_OVERSUBSCRIBE=wait
        brood mpiexec -n 1 ./hold c '$CUDA_VISIBLE_DEVICES' & soon has 3
        brood mpiexec -n 1 ./hold d '$CUDA_VISIBLE_DEVICES' & soon waiting 1; brood ps
        touch a; soon has 4; touch go; wait
    """
    assert "GPUs: 1 needed, 0 free" in in_job(sh, script, "-w n1 -n8 --gpus=2").out
    assert list(places(sh)) == ["a n1 0", "b n1 0,1", "c n1 1", "d n1 0"]


@pytest.mark.cluster(plugin=True)
def test_runs_avoid_the_steps_of_srun_and_their_children(sh):
    sh.client("""
        pmi = connect()
        assert pmi.spawn(shell("exec ./hold child", n=3))
        pmi.finalize()
    """)
    in_job(sh, "srun -N1 -n1 -w n1 ./client & soon has 3; brood run -n 4 ./hold run & soon has 7; touch go; wait")
    assert places(sh) == {"child n1": 3, "run n2": 4}


@on_separate_hosts
def test_runs_from_every_host_and_step_share_one_ledger(sh):
    sh.write("hold", HOLD)
    script = """
        export BROOD_OVERSUBSCRIBE=wait
        on login env SLURM_JOB_ID=$JOB brood run -n 8 ./hold login &
        on n2 env SLURM_JOB_ID=$JOB brood run -n 8 ./hold n2 &
        SLURM_JOB_ID=$JOB brood run -n 8 ./hold head &
        srun --jobid=$JOB --overlap -N1 -n1 -w n1 brood run -n 8 ./hold step &
        export SLURM_JOB_ID=$JOB
        soon waiting 2; soon has 16; touch go; wait
    """
    sh.allocate()
    assert sh(WORDS + script).err == ""
    assert list(places(sh).values()) == [8] * 4


def test_the_queue_is_shown_and_a_waiting_run_can_be_ended(sh):
    script = """
        export BROOD_OVERSUBSCRIBE=wait
        brood run -n 6 ./hold a & soon has 6
        brood run -n 4 ./hold b & doomed=$!; soon waiting 1
        brood run --timeout 1 -n 8 true & patient=$!; soon waiting 2
        exits 1 brood run -n 9 true
        brood ps >table; brood ps --json >json
        brood terminate $SLURM_JOB_ID.1000001; exits 137 wait $doomed
        sleep 1.5; touch go; wait $patient; wait
    """
    in_job(sh, script).complained_in_turn("9 processes need more than the 8", "terminated on request")
    assert re.search(r"\.1000001 waits to start: CPUs: 4 needed, 2 free", sh.read("table"))
    listing = json.loads(sh.read("json"))
    assert [step["state"] for step in listing["steps"]] == ["running", "waiting", "waiting"]
    assert [(waiter["processes"], waiter["spawn"]) for waiter in listing["queue"]] == [(4, False), (8, False)]
    assert listing["slots"] == {"free": 2, "total": 8} and places(sh).total() == 6


@pytest.mark.parametrize("job", ["salloc -Q -N2 -n2", "taskset -c 0"])
def test_a_nested_run_does_not_wait_for_its_caller(sh, job):
    size = 2 if "salloc" in job else 1
    done = sh(f"BROOD_OVERSUBSCRIBE=wait {job} brood run -n {size} brood run -n 1 echo inner", timeout=30)
    assert (done.lines, done.err) == (["inner"] * size, "")


def test_parents_that_fill_the_job_and_spawn_do_not_deadlock(sh):
    sh.client("""
        pmi = connect()
        os.system("./hold parent")
        assert pmi.spawn(shell("echo child"))
        pmi.finalize()
    """)
    script = "brood run -n 1 ./client & brood run -n 1 ./client & soon has 2; touch go; wait"
    done = in_job(sh, script, "-N2 -n2", env={"BROOD_OVERSUBSCRIBE": "wait"})
    assert done.lines == ["child"] * 2
    assert done.complaints and all("oversubscribes" in line for line in done.complaints)


def test_each_run_has_its_own_circumstances(sh):
    script = """
        show='echo $SLURM_STEP_ID ${FIRST-} ${SECOND-} ${PWD##*/} $(umask) $(ulimit -Sn) $(ulimit -Ss) $(cat); exit $0'
        (ulimit -Sn 200 -Ss 4096; umask 077; FIRST=1 brood run -n 1 ./hold a) & soon has 1
        mkdir other; cd other
        (ulimit -Sn 300 -Ss 8192; umask 027; echo input | SECOND=2 exits 3 brood run -n 1 sh -c "$show" 3)
        touch ../go; wait $!
    """
    assert in_job(sh, script).lines == ["1000001 2 other 0027 300 8192 input"]


@pytest.mark.parametrize("signal", ["KILL", "INT", "ABRT"])
def test_the_end_of_the_first_caller_frees_its_slots_and_harms_no_other(sh, signal):
    script = f"""
        export BROOD_OVERSUBSCRIBE=wait; set -m; ulimit -c 0
        brood run -n 4 ./hold a & first=$!; soon has 4
        brood run -n 4 ./hold b & second=$!; soon has 8
        brood run -n 4 sh -c 'pgrep -f "bash ./[h]old a$" || echo alone' & third=$!; soon waiting 1
        kill -{signal} -- -$first
        exits failure wait $first; wait $third; steps >steps; touch go; wait $second
    """
    assert in_job(sh, script).lines == ["alone"] * 4 and len(sh.read("steps").split()) == 1


def test_a_signal_reaches_only_the_run_that_is_named(sh):
    script = """
        brood run -n 2 ./hold a & first=$!; soon has 2
        brood run -n 2 ./hold b & soon has 4
        brood signal USR1 $SLURM_JOB_ID.1000001; exits 138 wait $!
        brood run -n 2 ./hold c & soon has 6
        brood terminate $SLURM_JOB_ID.0; exits 137 wait $first
        exits 1 brood wait --timeout 1; touch go; wait $!; brood wait --timeout 2
    """
    in_job(sh, script)


def test_runs_outlive_their_pool_and_the_next_one_knows_of_them(sh):
    script = """
        export BROOD_OVERSUBSCRIBE=wait
        brood run -n 2 ./hold a & first=$!; soon has 2
        brood run -n 4 ./hold b & second=$!; soon has 6
        brood run -n 4 ./hold c & third=$!; soon waiting 1
        kill -KILL $(pool)
        brood run -n 2 ./hold d & soon has 8; soon waiting 1
        touch go; wait $!; wait $first; wait $second; wait $third
    """
    assert in_job(sh, script).err == ""
    assert {"a n1", "b n2", "d n1"} < set(places(sh))


@pytest.mark.parametrize("victim", ["$keeper", "$(ps -o ppid= $keeper)"], ids=["keeper", "fork server"])
def test_a_run_that_loses_its_keeper_says_so_and_the_next_works(sh, victim):
    script = f"""
        brood run -n 1 -H n1 ./hold a & first=$!; soon has 1
        brood run -n 1 -H n2 ./hold b '$PPID' & soon has 2
        keeper=$(awk '/^b/ {{ print $3 }}' up); kill -KILL {victim}; exits 137 wait $!
        brood run -n 1 -H n2 hostname; touch go; wait $first
    """
    done = in_job(sh, script)
    done.complained("keeper on n2")
    assert done.lines == ["n2"]


def test_a_lone_run_takes_its_step_along_and_later_ones_leave_theirs_for_a_moment(sh):
    script = """
        brood run true; steps; exits 1 pool
        for _ in 1 2 3 4; do brood run true; done
        squeue -hs -o '%i %j'; brood wait --timeout 1; srun -N2 -n8 --mpi=none true
        gone() { ! pool >/dev/null; }; soon gone
    """
    done = in_job(sh, script)
    assert re.fullmatch(r"\d+\.1 brood-pool\n", done.out) and done.err == ""


def test_an_idle_pool_leaves_a_batch_job_as_it_was(sh):
    wrap = "for _ in 1 2 3; do brood run true; done"
    done = sh(f"job=$(sbatch --parsable --wait -N2 -n4 -o log --wrap '{wrap}'); cat log; scontrol show job $job >shown")
    assert done.out == "" and "JobState=COMPLETED" in sh.read("shown")


@pytest.mark.root
def test_the_pool_is_closed_to_a_stranger(sh):
    sh.write("hold", HOLD)
    sh.write(
        "ask",
        """
        #!/usr/bin/python3 -IS
        import socket, sys
        local = socket.socket(socket.AF_UNIX)
        local.connect("\\0" + sys.argv[1])
        answer = local.makefile("rb").read()[4:]
        print("key" if answer[32] else "no key", len(answer) > 40)
        """,
    )
    job = sh.allocate()
    running = sh.start("SLURM_JOB_ID=$JOB brood run -n 1 ./hold a")
    sh("soon test -e up")
    ask = f"./ask brood/brood/{job}.{0xFFFF0000}"
    assert (sh(ask).out, sh(ask, user="stranger").out) == ("key True\n", "no key False\n")
    sh("SLURM_JOB_ID=$JOB brood run -n 1 touch intruded", "failure", user="stranger")
    sh("test ! -e intruded; touch go")
    assert running.wait().err == ""

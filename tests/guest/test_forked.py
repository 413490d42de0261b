"""Forked worlds on a node with cgroups. The keepers' step must have all of the job, and end at once."""

import re

import pytest

STARTS = {"srun": "env BROOD_LAUNCHER=fork srun -n1", "run": "brood run -n 1"}
both = pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)


@both
def test_a_crash_and_a_death_by_the_oom_killer_are_told_apart(sh, start):
    done = sh(f"""
        fail() {{ exits $1 {start} rank 'spawn 2; await never' "fence; only 1 $2; fence"; }}
        export -f fail
        salloc -Q -N1 -n3 --mem=200 bash -ec 'fail 137 eat; fail 139 "kill -SEGV \\$\\$"'
    """)
    assert [re.sub(r".*rank 1 of step \d+\.\d\.1 on n. ", "", line) for line in done.complaints] == [
        "ran out of memory, and the kernel killed it",
        "was killed by signal 11",
    ]


@pytest.mark.parametrize("start", [f"{STARTS['srun']} --cpu-bind=cores", f"{STARTS['run']} --bind-to core"], ids=STARTS)
def test_children_get_cores_and_gpus_of_their_own_out_of_the_whole_job(sh, start):
    show = "echo $(cpus) $CUDA_VISIBLE_DEVICES"
    ranks = f"rank '{show}; spawn 2; spawn 1; touch spawned' '{show}; await spawned'"
    done = sh(f"salloc -Q -N1 -n4 --gpus-per-task=1 {start} {ranks}")
    assert (sorted(done.lines), done.err) == (["0 0", "1 1", "2 2", "3 3"], "")


@pytest.mark.parametrize("ending", ["scancel --signal=KILL $SLURM_JOB_ID.0", "pkill -KILL -f 'brood [k]eeper$'"])
def test_a_killed_keeper_leaves_nothing_in_the_jobs_private_tmp(sh, ending):
    done = sh(f"""
        list() {{ srun --mpi=none --overlap find /tmp /dev/shm -mindepth 1 -maxdepth 1; }}
        end() {{
            brood run bash -c '$PLAIN/pmix_hello 1; sleep 600 & touch started; wait' >/dev/null &
            soon test -e started
            list
            {ending}
            exits 137 wait $!
            list
        }}
        export -f list end
        salloc -Q -N1 -n1 bash -ec end
    """)
    assert [line.startswith("/tmp/brood-") for line in done.lines] == [True]


def test_slurm_finds_nothing_to_kill_when_the_keepers_end(sh):
    done = sh("""
        salloc -Q -N1 -n2 -w n1 bash -ec '
            brood run rank "spawn 1" "sleep 600 >/dev/null 2>&1 &"
            srun -n1 --mpi=none sh -c "sleep 600 >/dev/null 2>&1 &"
            echo $SLURM_JOB_ID >job'
        sed -En "s/.*\\[$(<job)\\.([0-9]+)\\].*killing process.*/\\1/p" /run/guest/log/n1 | sort -u
    """)
    assert done.lines == ["1"]


@pytest.mark.parametrize("start", ["srun -n2", "brood run -n 2"])
def test_slurms_signals_reach_each_rank_once_and_the_end_of_the_script_cuts_no_checkpoint_short(sh, start):
    done = sh(f"""
        cat >saver <<'END'
#!/bin/bash
trap 'echo USR1 >>got.$SLURM_PROCID' USR1
trap 'echo TERM >>got.$SLURM_PROCID; sleep 1.5; echo saving; echo saved >>got.$SLURM_PROCID; exit' TERM
: >up.$SLURM_PROCID
while :; do sleep 0.2; done
END
        chmod +x saver
        job=$(sbatch --parsable -N2 -n2 -o log --wrap '{start} ./saver; true')
        soon test -e up.0 -a -e up.1; scancel -s USR1 $job; soon test -e got.0 -a -e got.1
        scancel $job; soon grep -q saved got.0; soon grep -q saved got.1
        cat got.0 got.1; soon exits 1 pgrep -x brood >/dev/null
    """)
    assert done.lines == ["USR1", "TERM", "saved"] * 2

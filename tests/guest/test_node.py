"""What only a node with cgroups, binding and a private /tmp shows, on a kernel that keeps no exit status."""

import re

import pytest


@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [("kill -SEGV $$", 139, "was killed by signal 11"), ("exit 7", 7, "exited with status 7")],
    ids=["signal", "code"],
)
@pytest.mark.parametrize("launch", ["-N2 -n4 rank", "-N1 -n1 rank 'spawn 2; await never'"], ids=["rank", "child"])
def test_every_crash_has_its_exact_status(sh, launch, ending, status, words):
    done = sh(f"""
        crash() {{ exits {status} srun {launch} 'fence; only 1 {ending}; fence'; }}
        export -f crash
        salloc -Q -N2 -n4 bash -ec 'crash; crash; crash'
    """)
    assert [bool(re.search(f"rank 1 .*{words}", line)) for line in done.complaints] == [True] * 3


@pytest.mark.parametrize("launch", ["-n2 rank", "-n1 rank 'spawn 2; await never'"], ids=["rank", "child"])
def test_a_death_by_the_oom_killer_is_called_that(sh, launch):
    done = sh(f"exits failure salloc -Q -N1 -n3 --mem=150 srun {launch} 'fence; only 1 eat; fence'")
    done.complained("rank 1 .*ran out of memory")


def test_another_sigkill_is_not_blamed_on_memory(sh):
    sh("srun -n2 rank 'fence; only 1 kill -KILL $$; fence'", 137).complained("rank 1 .*was killed by signal 9")


def test_slurm_finds_nothing_to_kill_when_a_step_ends(sh):
    """If it does, it sleeps for a second. The last step leaves a process, to show that the log would tell."""
    done = sh("""
        salloc -Q -N1 -n2 -w n1 bash -ec '
            for round in 1 2; do srun true; srun rank fence; srun $PLAIN/pmix_hello 2 >/dev/null; done
            srun -n1 rank "spawn 1" fence
            srun -n1 --mpi=none sh -c "sleep 600 >/dev/null 2>&1 &"
            echo $SLURM_JOB_ID >job'
        sed -En "s/.*\\[$(<job)\\.([0-9]+)\\].*killing process.*/\\1/p" /run/guest/log/n1 | sort -u
    """)
    assert done.lines == ["8"]


def test_a_cancelled_step_leaves_nothing_in_the_jobs_private_tmp(sh):
    done = sh("""
        list() { srun --mpi=none --overlap find /tmp /dev/shm -mindepth 1 -maxdepth 1; }
        is_empty() { [ -z "$(list)" ]; }
        cancel() {
            srun --overlap bash -c '$PLAIN/pmix_hello 1; touch started; sleep 600' >/dev/null &
            soon test -e started
            list
            test -z "$(ls /tmp)"
            scancel --signal=KILL $SLURM_JOB_ID.0
            exits failure wait $!
            soon is_empty
        }
        export -f list is_empty cancel
        salloc -Q -N1 -n1 bash -ec cancel
    """)
    assert [line.startswith("/tmp/brood-") for line in done.lines] == [True]


def test_a_child_shares_its_parents_private_tmp(sh):
    script = "salloc -Q -N1 -n2 srun -n1 rank 'touch /tmp/mark; spawn 1' 'ls /tmp/mark'; test ! -e /tmp/mark"
    assert sh(script).lines == ["/tmp/mark"]


@pytest.mark.parametrize(
    "launch", ["salloc -Q -N1 -n4 srun --cpu-bind=cores", "salloc -Q -N1 -n4 -p bound srun"], ids=["user", "site"]
)
def test_children_of_a_bound_parent_get_cores_of_their_own(sh, launch):
    parent = "cpus; spawn 2; spawn 1; touch spawned"
    assert sorted(sh(f"{launch} -n1 rank '{parent}' 'cpus; await spawned'").lines) == ["0", "1", "2", "3"]


def test_children_of_an_unbound_parent_are_unbound(sh):
    done = sh("salloc -Q -N1 -n4 srun --cpu-bind=none -n1 rank 'spawn 2' 'cpus | xargs'")
    assert done.lines == ["0 1 2 3"] * 2


def test_children_of_a_parent_with_two_cpus_get_the_other_two(sh):
    done = sh("salloc -Q -N1 -n2 -c2 srun -n1 -c2 rank 'spawn 1' 'echo $(cpus) of $SLURM_CPUS_PER_TASK'")
    assert done.lines == ["2 3 of 2"]


@pytest.mark.parametrize("taken", [0, 1], ids=["whole node", "shared node"])
def test_each_child_can_open_just_its_own_free_gpu(sh, taken):
    done = sh(f"""
        [ {taken} = 0 ] || salloc -Q -n1 --gres=gpu:1 --no-shell
        salloc -Q -N1 -n{4 - taken} --gpus-per-task=1 srun -n1 rank \\
            'gpus; spawn 1; spawn {2 - taken}; touch spawned' 'fence; gpus; await spawned'
        scancel --me
    """)
    assert (sorted(done.lines), done.err) == ([f"{gpu}/0" for gpu in range(taken, 4)], "")


@pytest.mark.parametrize("launch", ["salloc -Q -n1 srun", "sbatch -Q -n1 -o log launch"], ids=["salloc", "sbatch"])
def test_ps_shows_a_frozen_job_and_terminate_refuses_it(sh, launch):
    done = sh(f"""
        printf '#!/bin/sh\\nsrun "$@"' >launch
        {launch} rank 'touch started; await end' &
        soon test -e started; job=$(squeue -ho %i)
        as_admin scontrol suspend $job
        is_frozen() {{ grep -qsx -e 'frozen 1' -e FROZEN $(find /sys/fs/cgroup \\
            -path "*job_$job/step_0*" '(' -name cgroup.events -o -name freezer.state ')'); }}
        soon is_frozen
        brood ps $job
        exits 1 brood terminate $job.0
        as_admin scontrol resume $job; touch end; wait
    """)
    assert "suspended-by-slurm" in done.out
    done.complained("is suspended by Slurm", "scancel")


def test_the_doctor_finds_nothing_wrong(sh):
    done = sh("brood doctor --timeout=120")
    assert {line.split()[0] for line in done.lines} == {"ok"}

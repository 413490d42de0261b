"""brood wait, and swait."""

import re

import pytest

HOLD = "sh -c 'touch ready$SLURM_STEP_ID; until [ -e go$SLURM_STEP_ID ]; do sleep 0.05; done'"


def in_job(sh, script):
    sh.write("script", "set -euo pipefail\n" + script)
    return sh("job bash script", timeout=60)


def test_it_waits_for_every_step_whoever_launched_it(sh):
    script = f"""
        brood wait
        srun --overlap -n1 -N1 {HOLD} &
        soon test -e ready0
        srun --overlap --mpi=none -n1 -N1 {HOLD} &
        soon test -e ready1
        exits 1 brood wait --timeout 0.2 -Q
        touch go0
        brood wait $SLURM_JOB_ID.0
        exits 1 $PREFIX/libexec/brood/swait --timeout 0.2
        brood wait -v 2>verbose &
        soon grep -qs waiting verbose
        touch go1
        wait $!
        test -z "$(squeue -hs -o %i | grep '[.]1$')"
        wait
    """
    in_job(sh, script).complained("timed out")
    assert re.search(r"waiting for .*\d+\.1 \(sh\)", sh.read("verbose"))


def test_it_misses_no_child_that_is_about_to_start(sh):
    sh.client("""
        generation = int(sys.argv[1])
        pmi = connect()
        touch("ready")
        await_file("go")
        assert generation == 3 or pmi.spawn(Command(SELF, str(generation + 1)))
        pmi.finalize()
        touch(f"done{generation}")
    """)
    in_job(sh, "srun -N1 -n1 ./client 0 & soon test -e ready; touch go; brood wait; test -e done3; wait $!")


@pytest.mark.parametrize("plugin", ["brood", "none"])
def test_inside_a_step_it_does_not_wait_for_itself(sh, plugin):
    sh(f"srun --mpi={plugin} -N2 brood wait --timeout 20")


def test_it_shows_progress_on_a_terminal(sh):
    script = f"""
        srun -n1 -N1 {HOLD} &
        soon test -e ready0
        TERM=xterm script -qefc 'stty cols 80 rows 24; brood wait' screen >/dev/null &
        soon grep -qs "waiting for $SLURM_JOB_ID.0" screen
        touch go0
        wait $!
        wait
    """
    in_job(sh, script)


def test_arrays_are_waited_for_by_task_and_each_error_says_why(sh):
    sh.write("batch", "#!/bin/sh\nsrun sh -c 'touch ready; until [ -e go ]; do sleep 0.05; done'; sleep 300\n")
    array, held = sh("sbatch --parsable --array=1-2%1 batch; sbatch --parsable --hold batch; soon test -e ready").lines
    errors = {
        "": "name a job",
        "999999": "unknown job",
        held: "still pending",
        f"{held}_1": "not an array job",
        array: "name one of its tasks",
        f"{array}_2": "still pending",
        f"{array}_7": "unknown job",
    }
    for target, reason in errors.items():
        sh(f"brood wait {target}", 2).complained(reason)
    sh(f"exits 1 brood wait --timeout 0.2 {array}_1; touch go; brood wait {array}_1; scancel {array}")

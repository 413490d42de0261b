"""The GPUs, CPUs and variables that ranks of `brood run` have of their job and their caller."""

import os

import pytest

from harness import launchers

CPUS = sorted(os.sched_getaffinity(0))
with_gpus = pytest.mark.cluster(gpus=4)
SHOW = """#!/bin/sh
echo $SLURM_PROCID $SLURMD_NODENAME "$(eval "echo $1")"
"""


def shown(sh, launch, what="$CUDA_VISIBLE_DEVICES", batch=None):
    """What each rank has, by rank. With `batch`, those are the options of a batch job."""
    sh.write("show", SHOW)
    sh.write("script", f"#!/bin/bash\n{launch} ./show '{what}'\n")
    done = sh(f"sbatch -Q --wait -o log {batch} script; cat log" if batch else "./script")
    return [" ".join(line.split()[1:]) for line in sorted(done.lines)]


@with_gpus
def test_ranks_have_all_the_jobs_gpus_however_it_has_asked(sh):
    for request, gpus in {
        "-n2": ["", ""],
        "--gpus=8": ["0,1,2,3", "0,1,2,3"],
        "--gpus=7": ["0,1,2,3", "0,1,2"],
        "--gpus-per-node=2": ["0,1", "0,1"],
        "--gpus-per-socket=3 --sockets-per-node=1": ["0,1,2", "0,1,2"],
        "--gres=gpu:2": ["0,1", "0,1"],
        "--exclusive": ["0,1,2,3", "0,1,2,3"],
        "--exclusive --gres=gpu:1": ["0,1,2,3", "0,1,2,3"],
        "-n4 --gpus-per-task=2 --gpu-bind=none": ["0,1,2,3", "0,1,2,3"],
    }.items():
        seen = shown(sh, f"salloc -Q -N2 {request} brood run --ppn 1 -n 2")
        assert sorted(line[3:] for line in seen) == sorted(gpus), request
    assert shown(sh, "brood run -n 1", batch="-w n1 --exclusive --gpus=1") == ["n1 0,1,2,3"]


@with_gpus
def test_ranks_have_the_gpus_that_the_jobs_binding_gives_the_tasks_of_srun(sh):
    for request in [
        "--gpus=4 --gpu-bind=map_gpu:3,1",
        "--gpus=4 --gpu-bind=mask_gpu:0x3,0xc",
        "--gpus=4 --gpu-bind=per_task:1",
        "--gpus=2 --ntasks-per-gpu=2",
        "--gpus-per-task=1",
    ]:
        job = f"salloc -Q -w n1 -N1 -n4 {request}"
        of_srun = shown(sh, f"{job} srun")
        assert shown(sh, f"{job} brood run") == of_srun and len(set(of_srun)) > 1, request


@with_gpus
def test_the_gpus_that_the_caller_names_are_kept_to_on_every_node(sh):
    run = "brood run --ppn 2"
    for launch, gpus in {
        f"CUDA_VISIBLE_DEVICES=3,1 {run}": ["3,1"] * 4,
        f"CUDA_VISIBLE_DEVICES=1,3 {run} --gpus-per-task=1": ["1", "3"] * 2,
        f"ROCR_VISIBLE_DEVICES=2 {run}": ["2"] * 4,
        f"CUDA_VISIBLE_DEVICES= {run}": [""] * 4,
    }.items():
        assert [line[3:] for line in shown(sh, launch, batch="-N2 --gpus-per-node=4")] == gpus, launch
    # What Slurm has given a task is no choice of the user's.
    assert shown(sh, "salloc -Q -w n1 -n4 --gpus=4 srun -n1 --gpus=1 brood run -n 1") == ["n1 0,1,2,3"]


@with_gpus
def test_amds_runtimes_choose_among_the_gpus_that_its_driver_shows(sh):
    what = "$ROCR_VISIBLE_DEVICES ${HIP_VISIBLE_DEVICES-$CUDA_VISIBLE_DEVICES} $GPU_DEVICE_ORDINAL $ZE_AFFINITY_MASK"
    seen = shown(sh, "salloc -Q -w n1 -n2 --gpus-per-task=2 brood run", what)
    assert seen == ["n1 0,1 0,1 0,1 0,1", "n1 2,3 0,1 0,1 2,3"]
    seen = shown(sh, "HIP_VISIBLE_DEVICES=0,2 brood run --gpus-per-task=1", what, "-w n1 -n2 --gpus=4")
    assert seen == ["n1 0 0 0 0", "n1 2 0 0 2"]
    seen = shown(sh, "salloc -Q -w n1 -n2 --gpus=2 brood run -n 1 --gpus-per-task=1 brood run -n 1", what)
    assert seen == ["n1 0,1 0,1 0,1 0,1"]


@pytest.mark.cluster(cpus=len(CPUS), conf=["TaskPlugin=task/affinity"])
def test_a_mask_that_the_caller_has_narrowed_holds_on_its_host_only(sh):
    what, job = "$(nproc)", "-N2 --exclusive"
    whole = [f"n1 {len(CPUS)}", f"n2 {len(CPUS)}"]
    assert shown(sh, f"taskset -c {CPUS[-1]} brood run --ppn 1", what, job) == ["n1 1", whole[1]]
    assert shown(sh, f"salloc -Q {job} srun -N1 -n1 --cpu-bind=threads brood run --ppn 1", what) == whole


def test_ranks_have_the_variables_of_the_shell_and_the_job_that_are_true_of_them(sh):
    job = "SLURM_SCRATCH=s SRUN_MINE=m salloc -Q -N2 --ntasks-per-node=2 --mem=100 -J name"
    what = "$SLURM_SCRATCH $SRUN_MINE $SLURM_MEM_PER_NODE $SLURM_JOB_NAME $SLURM_NTASKS $SLURM_NTASKS_PER_NODE"
    assert shown(sh, f"{job} brood run", what) == [f"n{node} s m 100 name 4 2" for node in (1, 1, 2, 2)]
    assert shown(sh, f"{job} brood run -n 1", what) == ["n1 s m 100 name 1 1"]


@with_gpus
def test_ranks_have_no_variable_that_only_the_keepers_step_has(sh):
    sh("salloc -Q -w n1 -n2 --gpus=2 bash -ec 'env >shell; srun env >srun; brood run env >run'")
    shell, of_srun, of_run = (
        {line.split("=")[0] for line in sh.read(name).splitlines()} for name in ("shell", "srun", "run")
    )
    of_slurm = {name for name in of_run - of_srun - shell if name.startswith(("SLURM", "SRUN"))}
    assert {name for name in of_slurm if not name.startswith("SLURM_CPU_BIND")} == set()


@launchers
def test_children_have_such_variables_of_their_parent(sh):
    sh.client("""
        pmi = connect()
        assert pmi.spawn(shell("echo $SLURM_SCRATCH $SLURM_MEM_PER_NODE $SLURM_NTASKS_PER_NODE", n=2, host="n2"))
        pmi.finalize()
    """)
    assert sh("SLURM_SCRATCH=s job --mem=100 srun -N1 --ntasks-per-node=1 -n1 ./client").lines == ["s 100 2"] * 2

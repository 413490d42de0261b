"""The devices and CPUs of `brood run`, where Slurm confines a job to its own and numbers them from 0."""


def test_ranks_can_open_all_the_jobs_gpus_and_keep_to_the_callers_choice(sh):
    done = sh("""
        other=$(salloc -w n1 -n1 --gres=gpu:1 --no-shell 2>&1 | grep -om1 '[0-9]*$')
        cat >script <<'END'
#!/bin/bash -e
show='echo $PMI_RANK $(gpus) $SLURM_STEP_GPUS $(cpus | wc -l)'
brood run -n 1 rank "$show"
CUDA_VISIBLE_DEVICES=1,2 taskset -c "$(rank_cpu)" brood run -n 2 --gpus-per-task=1 rank "$show" | sort
END
        rank_cpu() { grep -oP 'Cpus_allowed_list:\\s*\\K\\d+' /proc/self/status; }
        export -f rank_cpu
        sbatch -Q --wait -w n1 -n3 --gpus=3 -o log script
        scancel $other
        cat log
    """)
    assert done.lines == ["0 123/0,1,2 1,2,3 3", "0 123/1 2 1", "1 123/2 3 1"]

"""Runs that share a job, and so the cgroup of one step."""


def test_waiting_runs_get_cores_and_gpus_of_their_own_and_one_out_of_memory_ends_no_other(sh):
    done = sh("""
        run() { brood run -n 1 --bind-to core rank "$@"; }
        three() { [ $(wc -l <up) = 3 ]; }
        script() {
            touch up
            for _ in 1 2 3; do run 'echo $(cpus) $CUDA_VISIBLE_DEVICES >>up; await go' & runs+=($!); done
            soon three
            exits 137 run eat
            run 'echo $(cpus) $CUDA_VISIBLE_DEVICES >>up'
            touch go; for pid in ${runs[@]}; do wait $pid; done
            cat up
        }
        export -f run three script
        BROOD_OVERSUBSCRIBE=wait salloc -Q -N1 -n4 --gpus-per-task=1 --mem=200 bash -ec script
    """)
    cores, gpus = zip(*map(str.split, done.lines), strict=True)
    assert sorted(cores) == sorted(gpus) == ["0", "1", "2", "3"]
    done.complained("ran out of memory")

"""Signals under `brood run` and to forked ranks. The guest's tests show the same under cgroups."""

import pytest

from harness import mpis

# Notes each signal, and on SIGTERM or SIGHUP takes SAVE seconds to save its work. Rank 0 leaves at once.
SAVER = """
    import signal
    def note(number, _):
        with open(f"got.{name}", "a") as file:
            print(signal.Signals(number).name, file=file)
    name = f"{'child' if CHILD else 'parent'}{RANK}"
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, note)
    pmi = connect()
    assert name != "parent0" or pmi.spawn(Command(SELF, n=1, host="n2"))
    touch(f"up.{name}")
    got = f"got.{name}"
    until(lambda: os.path.exists(got) and open(got).read().split()[-1:] in (["SIGTERM"], ["SIGHUP"]))
    name == "parent0" and os._exit(0)
    time.sleep(float(os.environ.get("SAVE", 0)))
    print("saving", flush=True)
    touch(f"saved.{name}")
    os._exit(int(os.environ.get("STATUS", 0)))
"""
NAMES = ["parent0", "parent1", "child0"]
ALL_UP = "soon test -e up.parent0 -a -e up.parent1 -a -e up.child0"
ALL_SAVED = "test -e saved.parent1 -a -e saved.child0"


def got(sh):
    return [sh.read(f"got.{name}").split() for name in NAMES]


@pytest.mark.parametrize("signal", ["TERM", "HUP"])
def test_a_signal_that_only_the_launcher_gets_lets_the_whole_family_save(sh, signal):
    sh.client(SAVER)
    sh.env["SLURM_JOB_ID"] = sh.allocate()
    done = sh(f"""
        SAVE=3 STATUS=9 brood run --ppn 1 ./client & {ALL_UP}
        kill -{signal} $!; soon test -e got.child0; kill -{signal} $!
        exits 9 wait $!; {ALL_SAVED}
    """)
    assert (got(sh), done.lines, done.complaints) == ([[f"SIG{signal}"]] * 3, ["saving"] * 2, [])


def test_ranks_that_outlast_the_grace_period_are_killed(sh):
    deaf = "sh -c 'trap \"\" TERM; touch up; sleep 300'"
    done = sh(f"BROOD_KILL_WAIT=0.5 brood run {deaf} & soon test -e up; kill $!; wait $!", 137)
    done.complained("0.5 s after signal 15", "BROOD_KILL_WAIT")


def test_a_program_may_save_after_its_wrapper_has_died_of_the_signal(sh):
    sh.write("saver", "#!/bin/bash\ntrap 'sleep 1; echo saved; exit' TERM; touch up; while :; do sleep 0.1; done")
    assert sh("brood run sh -c './saver; true' & soon test -e up; kill $!; wait $!", 143).lines == ["saved"]


@pytest.mark.parametrize("start", ["exec brood run --ppn 1", "BROOD_LAUNCHER=fork srun -n2", "srun -n2"])
def test_each_signal_of_slurm_s_comes_once_and_kills_nobody(sh, start):
    """With --full, `brood run` gets it too, or in some releases alone."""
    sh.client(SAVER)
    full = "--full" if start.startswith("exec") else ""
    start = start.replace("-n2", "-n2 -m cyclic")
    sh(f"""
        job=$(SAVE=3 sbatch --parsable -N2 -n4 --ntasks-per-node=2 -o log --wrap '{start} ./client')
        {ALL_UP}; scancel -s USR1 $job; soon test -e got.parent0 -a -e got.parent1 -a -e got.child0
        scancel {full} -s TERM $job; soon {ALL_SAVED}
    """)
    assert got(sh) == [["SIGUSR1", "SIGTERM"]] * 3


@pytest.mark.parametrize("start", ["brood run --ppn 1", "srun -n2 -m cyclic"])
def test_ranks_save_though_the_launcher_is_killed_with_the_batch_script(sh, start):
    """Under cgroups Slurm does that to whatever the script leaves."""
    sh.client(SAVER)
    sh.write("batch", f"#!/bin/bash\n{start} ./client & trap 'kill -KILL $!; exit' TERM; wait")
    sh(f"""
        job=$(SAVE=1.5 sbatch --parsable -N2 --ntasks-per-node=2 -o log batch)
        {ALL_UP}; scancel $job; soon {ALL_SAVED}
        is_over() {{ [ -z "$(squeue -hj $job; pgrep -x 'client|srun')" ]; }}; soon is_over
    """)


@mpis("mpich5", "ompi5")
@pytest.mark.root
@pytest.mark.cluster(conf=["KillWait=30"])
def test_an_mpi_program_and_its_children_save_for_five_seconds_at_the_time_limit(sh):
    job = sh('sbatch --parsable -N2 -n4 -t 5 -o log --wrap "brood run --ppn 1 $BIN/checkpoint 5; true"').out.strip()
    sh("soon test -s up.parent0 -a -s up.parent1 -a -s up.child0 -a -s up.child1")
    # The controller looks at time limits every 30 s.
    sh(f"scontrol update jobid={job} EndTime=now+1; until grep -qs 'TIME LIMIT' log; do sleep 0.2; done", user="root")
    sh("soon test -s saved.parent0 -a -s saved.parent1 -a -s saved.child0 -a -s saved.child1")


def test_ctrl_z_and_fg_suspend_and_resume_the_family(sh):
    sh.client("""
        pmi = connect()
        assert CHILD or pmi.spawn(Command(SELF, host="n2"))
        touch(f"up{int(bool(CHILD))}")
        await_file("go")
        pmi.finalize()
    """)
    sh.env["SLURM_JOB_ID"] = sh.allocate()
    done = sh("""
        states() { [ "$(ps -o state= -p $run -C client | xargs | tr R S)" = "$1" ]; }
        set -m; brood run -n 1 ./client & run=$!
        soon test -e up0 -a -e up1; kill -TSTP $run; soon states 'T T T'
        kill -CONT $run; soon states 'S S S'
        touch go; wait -f $run
    """)
    assert done.complaints == []


@pytest.mark.parametrize("ending, status", [("exit 3", 3), ("kill -KILL $$", 137)])
def test_a_failed_rank_ends_the_others_though_none_has_spoken_pmi(sh, ending, status):
    done = sh(f"job brood run --ppn 1 -n 1 sleep 300 : -n 1 sh -c '{ending}'", status)
    done.complained(r"rank 1 of step \d+\.0 on n2")


@pytest.mark.parametrize("setting, code", [("", 0), ("BROOD_ON_FAILURE=continue", 3)])
def test_an_exit_with_0_ends_nobody_and_continue_spares_the_others(sh, setting, code):
    done = sh(f"{setting} brood run -n 1 sh -c 'sleep 2.5; echo done' : -n 1 sh -c 'exit {code}'", code)
    assert (done.lines, done.complaints) == (["done"], [])

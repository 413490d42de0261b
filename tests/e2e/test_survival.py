"""`OnFailure=world` and `continue`: who runs on after a death, and what they are told."""

import pytest

from harness import FAILURE, launchers, mpis

TOLERANT = {"OMPI_MCA_mpi_ft_enable": "1", "BROOD_ON_FAILURE": "continue"}


@pytest.mark.parametrize(
    "start",
    ["srun -K0 -N2 -n5", "BROOD_ON_FAILURE=continue srun -N2 -n5", "job brood mpiexec -disable-auto-cleanup -n 5"],
)
def test_survivors_read_who_has_died_and_their_fence_fails(sh, both_pmis, start):
    sh.client("""
        pmi = connect()
        dead = lambda: pmi.get("PMI_dead_processes")
        assert not dead()
        pmi.fence()
        pmi.fence()
        if RANK == 0:
            sys.exit(3)
        if RANK == 4:
            until(dead)
            os.kill(os.getpid(), 11)
        assert pmi.call("barrier_in" if isinstance(pmi, Pmi1) else "kvs-fence")["rc"] != "0"
        until(lambda: dead() == "0,4")
        pmi.finalize()
        say("ok")
    """)
    done = sh(f"ulimit -c 0; {start} ./client", 3, timeout=20)
    assert done.lines == ["ok"] * 3
    assert [line.split()[2] for line in done.complaints] == ["0", "4"]


@mpis("plain", "pmix5", "pmix6")
@pytest.mark.parametrize(("how", "status"), [("dies", 137), ("absent", 3)])
def test_nothing_of_pmix_waits_for_the_dead(sh, how, status):
    done = sh(f"srun -K0 -N2 -n4 $BIN/pmix_events {how}", status, timeout=20)
    assert done.lines == ["ok"] * 3
    done.complained(r"rank 1\b")


@mpis("plain", "pmix5", "pmix6")
def test_an_event_of_a_rank_reaches_other_nodes(sh):
    assert sh("srun -N2 -n4 $BIN/pmix_events notify", timeout=20).lines == ["ok"] * 4


@mpis("mpich5", "mpich4", "ompi4", "ompi5")
def test_a_survivor_that_finalizes_does_not_end_those_that_still_work(sh):
    done = sh("srun -K0 -N2 -n3 -m cyclic $BIN/outlive", 3, timeout=20)
    assert done.lines == ["ok"] * 2
    assert "rank 2 " in done.complaints[0]


@mpis("mpich5", "ompi5")
def test_an_abort_still_ends_the_callers_world(sh):
    sh("srun -K0 -N2 -n4 $BIN/leave abort 7", 7, timeout=20).complained(r"rank 3\b", "abort")


# The child's rank 0 spawns a sleeper and crashes. The parent waits until only it is left.
THREE_GENERATIONS = """
    import subprocess
    pmi = connect()
    if not CHILD:
        assert pmi.spawn(Command(SELF, n=2, **dict(word.split("=") for word in sys.argv[1:])))
        await_file("crashing")
        until(lambda: subprocess.getoutput("brood ps").count(" running ") <= 1)
        pmi.finalize()
        say("ok")
    elif RANK == 0:
        assert pmi.spawn(Command("sleep", "300"))
        touch("crashing")
        sys.exit(3)
    else:
        time.sleep(300)
"""


@launchers
@pytest.mark.parametrize(
    ("setting", "key"), [("world", ""), ("family", "on_failure=world"), ("continue", "on_failure=world")]
)
def test_a_world_ends_with_its_descendants_and_its_parent_runs_on(sh, setting, key):
    sh.client(THREE_GENERATIONS)
    done = sh(f"BROOD_ON_FAILURE={setting} job srun -N1 -n1 ./client {key}", 3, timeout=20)
    done.printed("ok")
    done.complained(rf"rank 0 of step \d+\.{sh.first_child} ", "status 3")


def test_a_value_that_is_not_known_is_refused(sh):
    sh("BROOD_ON_FAILURE=ignore srun true", FAILURE).complained("ignore", "family, world or continue")
    sh.client("""
        pmi = connect()
        assert not pmi.spawn(Command("true", on_failure="ignore"))
        pmi.finalize()
    """)
    sh("job srun -N1 -n1 ./client").complained("on_failure=ignore", "family, world or continue")


@pytest.mark.parametrize(("server", "client"), [("world", "family"), ("family", "world")])
def test_a_step_outlives_one_that_it_is_connected_to(sh, server, client):
    sh.client("""
        pmi = connect()
        if sys.argv[1] == "client":
            assert pmi.publish("client", "there")
            until(lambda: pmi.lookup("server"))
            await_file("met")
            sys.exit(3)
        assert pmi.publish("server", "here")
        until(lambda: pmi.lookup("client"))
        touch("met")
        until(lambda: not pmi.lookup("client"))
        await_file("over")
        pmi.finalize()
        say("ok")
    """)
    sh.allocate()
    done = sh(
        f"""
        BROOD_ON_FAILURE={server} srun --jobid $JOB -N1 -n1 -w n1 ./client server &
        BROOD_ON_FAILURE={client} exits 3 srun --jobid $JOB -N1 -n1 -w n2 ./client client
        touch over; wait $!
        """,
        timeout=20,
    )
    done.printed("ok")
    done.complained("status 3")


@mpis("mpich5", "ompi5")
def test_no_parent_waits_for_a_child_that_never_connects(sh):
    done = sh("BROOD_ON_FAILURE=continue job srun -N1 -n1 $BIN/spawn_program true", FAILURE, timeout=20)
    assert "before MPI_Init" in done.complaints[0]


@mpis("ompi5")
@launchers
def test_open_mpi_replaces_every_rank_in_turn_in_the_slot_that_it_had(sh):
    done = sh("BROOD_OVERSUBSCRIBE=0 salloc -Q -N2 -n3 srun $BIN/replace 4", 137, env=TOLERANT, timeout=60)
    assert sorted(done.lines) == ["3 n1", "3 n1", "3 n2"]
    assert len(done.complaints) == 4 and all("killed by signal 9" in line for line in done.complaints)


@launchers
@pytest.mark.parametrize("oversubscribe", [0, 1])
def test_a_substitute_gets_the_slot_of_a_rank_whose_node_is_slow_to_report_its_death(sh, oversubscribe):
    sh.client("""
        pmi = connect()
        os.symlink(str(os.getpid()), f"rank{RANK}")
        await_file("dead")
        assert pmi.spawn(shell("echo $SLURMD_NODENAME"))
        pmi.finalize()
    """)
    script = f"""
        BROOD_ON_FAILURE=continue BROOD_OVERSUBSCRIBE={oversubscribe} salloc -Q -N2 -n2 srun ./client &
        soon test -L rank0 -a -L rank1
        server=$(server_of $(readlink rank1))
        kill -STOP $server; kill -KILL $(readlink rank1); touch dead
        sleep 0.3; kill -CONT $server; wait $!
    """
    assert sh(script, 137).lines == ["n2"]


@mpis("ompi5")
@pytest.mark.root
@pytest.mark.cluster(nodes=3, fresh=True)
@pytest.mark.parametrize(
    ("launcher", "start"), [("step", "srun --no-kill"), ("fork", "srun --no-kill"), ("fork", "brood run")]
)
def test_open_mpi_replaces_a_lost_node_though_it_was_the_root_of_the_fences(sh, start):
    running = sh.start(f"salloc -Q --no-kill -N3 --ntasks-per-node=2 {start} $BIN/replace 1 wait", env=TOLERANT)
    sh(
        """
        all_run() { [ "$(cat pids-* 2>&- | wc -l)" = 6 ]; }
        soon all_run
        stepd=$(head -n1 pids-n1)
        until [[ $(ps -o comm= "$stepd") = slurmstepd ]]; do stepd=$(ps -o ppid= "$stepd" | tr -d ' '); done
        below() { for child in $(pgrep -P "$1"); do echo "$child"; below "$child"; done; }
        all="$stepd $(below "$stepd")"
        kill -STOP $all
        rm -r /proc/$stepd/root/tmp/brood-*  # As a reboot would.
        kill -KILL $all
        scontrol update nodename=n1 state=down reason=test
        """,
        user="root",
    )
    done = running.wait(FAILURE, timeout=60)
    assert len(done.lines) == 6 and set(done.lines) == {"6 n2", "6 n3"}
    done.complained(r"\bn1\b")


@mpis("ompi5")
@launchers
def test_the_example_gets_its_sum_through_random_kills(sh, request):
    kills = request.config.getoption("--kills")
    sh.write(
        "feed.py",
        f"""
        import os, random, subprocess, sys, time
        draw, count, victims = random.Random(16), 0, set()
        while len(victims) < {kills}:
            for _ in range(6):
                count += 1
                print(count, flush=True)
            time.sleep(draw.expovariate(3))
            found = subprocess.run(["pgrep", "-fx", sys.argv[1] + " worker"], capture_output=True).stdout.split()
            # The manager gives up if its workers never get to work, so they are left some time for that.
            if len(found) > 1:
                victim = int(draw.choice(found))
                os.kill(victim, 9)
                victims.add(victim)
        open("sum", "w").write(str(sum(n * n for n in range(count + 1))))
        """,
    )
    env = TOLERANT | {"BROOD_ON_FAILURE": "world"}
    done = sh("python3 feed.py $BIN/survivor | job srun -N1 -n1 $BIN/survivor", 137, env=env, timeout=30 + 3 * kills)
    assert done.lines == [sh.read("sum")]
    assert len(done.complaints) == kills

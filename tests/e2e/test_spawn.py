"""MPI programs spawn children across nodes, wherever they were started."""

from harness import FAILURE, launchers, mpis


@mpis("mpich5", "mpich4", "intel", "ompi4", "ompi5")
@launchers
def test_parent_and_children_talk_merge_and_disconnect_quietly(sh):
    done = sh("job srun -N1 -n1 $BIN/spawn 1 2")
    assert (done.out, done.err) == ("ok\n", "")


@mpis("mpich5", "ompi4", "ompi5")
@launchers
def test_a_parent_that_fills_the_allocation_can_spawn(sh):
    sh("salloc -Q -N2 -n2 srun -n2 $BIN/spawn 2 3").printed("ok")


@mpis("mpich5", "ompi5")
@launchers
def test_a_bare_srun_can_spawn(sh):
    sh("srun -n1 $BIN/spawn 1 2").printed("ok")


@mpis("mpich5", "ompi5")
@launchers
def test_a_batch_job_can_spawn(sh):
    sh("""
        sbatch -Q -N2 -n8 -o log --wrap "srun -n2 $BIN/spawn 2 3; echo \\$? >status"
        soon test -s status; cat log; exit "$(cat status)"
    """).printed("ok")


@mpis("mpich5", "mpich4", "intel", "ompi4", "ompi5")
@launchers
def test_several_commands_share_a_world_with_their_own_appnum_and_directory(sh):
    sh("job srun -N1 -n1 $BIN/spawn_multiple").printed("ok")


@mpis("mpich5", "ompi4", "ompi5")
@launchers
def test_children_spawn_grandchildren_at_the_same_time(sh):
    sh("job srun -N1 -n1 $BIN/spawn_nested").printed("ok")


@mpis("mpich5", "ompi4")
@launchers
def test_an_mpi_program_spawns_again_and_again(sh):
    sh("salloc -Q -N2 -n4 srun -N1 -n1 $BIN/spawn_loop 6").printed("ok")


@mpis("mpich5", "mpich4", "ompi4", "ompi5")
@launchers
def test_arguments_from_mpi_arrive_byte_for_byte(sh):
    assert sh("for how in single multiple; do job srun -N1 -n1 $BIN/spawn_args $how; done").lines == ["ok", "ok"]


@mpis("mpich5", "ompi4", "ompi5")
@launchers
def test_host_and_wdir_from_mpi_place_the_children(sh):
    sh("job srun -N1 -n1 -w n1 $BIN/spawn_keys 2 host=n2 wdir=/usr").printed("0 n2 /usr -", "1 n2 /usr -")


@mpis("mpich5", "ompi4", "ompi5")
@launchers
def test_env_from_mpi_reaches_the_children(sh):
    sh("srun -w n1 $BIN/spawn_keys 1 $'env=OTHER=1\\nGREETING=a b=c'").printed(f"0 n1 {sh.dir} a b=c")


@mpis("mpich5", "ompi4", "ompi5")
@launchers
def test_the_universe_is_the_allocation_s_task_slots(sh):
    sh("job srun -N1 -n1 $BIN/universe 16").printed("ok")


@mpis("mpich5", "ompi4", "ompi5")
@launchers
def test_mpi4py_futures_sizes_its_pool_from_the_allocation(sh):
    done = sh("salloc -Q -N2 -n4 srun -N1 -n1 $PY $PLAIN/futures.py 3 auto")
    assert (done.out, done.err) == ("ok\n", "")


@mpis("mpich5")
@launchers
def test_mpi4py_futures_gets_its_workers_under_a_bare_srun(sh):
    sh("srun -n1 $PY $PLAIN/futures.py 2").printed("ok")


@launchers
def test_slurm_s_pmi2_client_spawns_with_preput_values(sh):
    sh("job srun -N1 -n1 $PLAIN/pmi2_spawn").printed("ok")


@launchers
def test_slurm_s_pmi2_client_spawns_two_hundred_times_in_a_row(sh):
    done = sh("salloc -Q -N2 -n4 srun -N1 -n1 $PLAIN/pmi2_spawn_loop 200", timeout=400)
    assert sorted(done.lines) == sorted(f"{turn} {rank}" for turn in range(200) for rank in range(2))
    assert done.err == ""


@launchers
def test_every_rank_may_spawn_at_once(sh, both_pmis):
    sh.client("""
        pmi = connect()
        pmi.fence()
        if CHILD:
            say(pmi.get("parent"), RANK, SIZE)
        else:
            assert pmi.spawn(Command(SELF, n=2), parent=str(RANK))
        pmi.finalize()
    """)
    done = sh("job srun -N2 -n6 ./client")
    assert sorted(done.lines) == [f"{parent} {rank} 2" for parent in range(6) for rank in range(2)]


@mpis("mpich5", "ompi5")
@launchers
def test_srun_waits_for_a_child_that_outlives_its_parent_and_takes_its_status(sh):
    sh("srun -n1 $BIN/spawn_outlive 1 7", 7).printed("ok")


@launchers
def test_srun_waits_for_a_grandchild_whose_ancestors_have_ended(sh):
    sh.client("""
        pmi = connect()
        assert pmi.spawn(shell("sleep 2; echo late") if CHILD else Command(SELF))
        pmi.finalize()
    """)
    assert sh("srun -n1 ./client; echo after").lines == ["late", "after"]


@launchers
def test_srun_exits_with_the_family_s_first_failure_and_lets_the_others_finish(sh):
    sh.client("""
        pmi = connect()
        assert pmi.spawn(shell("until [ -e first-ended ]; do sleep 0.05; done; echo child; exit 9"))
        assert pmi.spawn(shell("exit 3"))
        until(lambda: os.popen("brood ps").read().count(" sh ") == 1)
        touch("first-ended")
        pmi.finalize()
        say("parent")
        sys.exit(5)
    """)
    sh("job srun -N1 -n1 ./client", 3).printed("parent", "child")


@launchers
def test_srun_wait_bounds_the_wait_and_then_ends_the_children(sh):
    sh.client("""
        pmi = connect()
        assert pmi.spawn(Command("sleep", "300", n=2))
        pmi.finalize()
    """)
    sh("srun --wait=1 -n1 ./client", FAILURE).complained("wait")

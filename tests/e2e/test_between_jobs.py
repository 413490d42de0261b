"""Open MPI's connect and accept between two jobs."""

import pytest

from harness import mpis

SERVER, CLIENT = "$BIN/port_file server port ocean", "$BIN/port_file client port ocean"
NO_SUCH_PORT = "cannot connect to port .* no running job of yours"


@mpis("ompi4", "ompi41", "ompi5")
def test_two_jobs_of_one_user_connect_and_keep_their_own_names(sh):
    done = sh(f"srun -Q -N2 -n2 {SERVER} & soon test -s port; srun -Q -w n2 -n2 {CLIENT}; wait $!")
    assert (done.lines, done.complaints) == (["ok", "ok"], [])


@mpis("ompi4", "ompi5")
@pytest.mark.cluster(separate_hosts=True)
def test_they_connect_under_brood_run_from_different_hosts(sh):
    done = sh(f"""
        salloc -Q -w n1 -n1 brood run {SERVER} &
        soon test -s port; on login salloc -Q -w n2 -n1 brood run {CLIENT}; wait $!
    """)
    assert (done.lines, done.complaints) == (["ok", "ok"], [])


@mpis("ompi4", "ompi5")
@pytest.mark.cluster(separate_hosts=True)
def test_runs_connect_that_have_no_step_of_their_own(sh):
    sh.write(
        "second",
        """
        #!/bin/bash -e
        brood run -n 1 sh -c 'touch up$SLURM_JOB_ID; until test -e done$SLURM_JOB_ID; do sleep 0.1; done' &
        soon test -e up$SLURM_JOB_ID
        brood run -n 1 "$@"
        squeue -hs -j $SLURM_JOB_ID | wc -l >done$SLURM_JOB_ID
        wait $!
        """,
    )
    done = sh(f"""
        salloc -Q -w n1 -n2 ./second {SERVER} &
        soon test -s port; on login salloc -Q -w n2 -n2 ./second {CLIENT}; wait $!
    """)
    assert (done.lines, done.complaints) == (["ok", "ok"], [])
    assert sh("cat done*").lines == ["1", "1"]


@mpis("ompi5")
def test_a_client_says_that_it_waits_for_a_stopped_server_and_then_connects(sh):
    done = sh(f"""
        srun -Q -w n1 -n1 {SERVER} & server=$!
        soon test -s port; kill -STOP $server
        srun -Q -w n2 -n1 {CLIENT} 2>said &
        soon grep -qs 'waits to connect' said; kill -CONT $server
        wait $! && wait $server
    """)
    assert done.lines == ["ok", "ok"]


@mpis("ompi4", "ompi5")
@pytest.mark.root
def test_another_user_s_client_fails_at_once_and_the_server_waits_on_for_its_own(sh):
    server = sh.start(f"srun -Q -w n1 -n1 {SERVER}")
    sh("soon test -s port")
    for user in ("stranger", "root"):
        done = sh(f"srun -Q -w n2 -n1 {CLIENT}", user=user, timeout=30)
        done.printed("refused")
        done.complained(NO_SUCH_PORT)
    sh(f"srun -Q -w n2 -n1 {CLIENT}").printed("ok")
    server.wait().printed("ok")

    sh(f"srun -Q -w n2 -n1 {CLIENT}", timeout=30).complained(NO_SUCH_PORT)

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

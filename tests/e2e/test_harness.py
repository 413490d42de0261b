"""The harness notices what other tests rely on it to notice."""

import os
import signal

import pytest

import harness.cluster
from harness import FAILURE

pytestmark = pytest.mark.cluster(plugin=False)


@pytest.fixture
def impatient(sh):
    """Undone before the harness's own check, which needs its patience."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(harness.cluster, "SETTLING_SECONDS", 0.5)
        yield


def test_jobs_run_as_an_ordinary_user_without_capabilities(sh):
    user, capabilities = sh("srun id -u; grep CapEff /proc/self/status").lines
    assert int(user) != 0
    assert int(capabilities.split()[1], 16) == 0


def test_a_signal_that_pytest_ignores_reaches_a_snippet(sh):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        sh("sh -c 'kill -HUP $$'; exit $?", 128 + signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_wrong_status_fails_the_test(sh):
    with pytest.raises(AssertionError, match="exit status 1"):
        sh("false; true")
    with pytest.raises(AssertionError, match="exit status 0"):
        sh("true", FAILURE)


def test_a_hang_fails_the_test_and_lists_the_processes(sh):
    running = sh.start("touch started; soon test -e stop")
    sh("soon test -e started")
    with pytest.raises(pytest.fail.Exception, match="soon test -e stop"):
        running.wait(timeout=0.1)
    sh.write("stop", "")
    running.wait()


def test_files_left_on_any_host_are_found(sh, impatient):
    sh("srun -w n2 touch /tmp/a /dev/shm/b; touch /tmp/c")
    left = {"file n2:/tmp/a", "file n2:/dev/shm/b", "file head:/tmp/c"}
    sh("while pgrep -x slurmstepd || squeue -h | grep .; do sleep 0.1; done")
    assert left <= set(sh.cluster.leftovers())
    sh("srun -w n2 rm /tmp/a /dev/shm/b; rm /tmp/c")


def test_a_step_that_is_left_is_found(sh, impatient):
    sh("srun sh -c 'touch started; until [ -e stop ]; do sleep 0.1; done' & soon test -e started")
    left = "\n".join(sh.cluster.leftovers())
    sh.write("stop", "")
    assert "step " in left and "srun sh" in left


def test_a_process_that_is_left_is_found(sh, impatient):
    sh("sleep 300 & echo $! >pid; soon pgrep -x sleep")
    left = sh.cluster.leftovers()
    sh("kill $(cat pid)")
    assert f"process {sh.read('pid').strip()}: sleep 300" in left


def test_a_file_beside_slurm_conf_lasts_for_one_test(sh):
    path = sh.write_conf("note", "text\n")
    sh('cat "$(dirname $SLURM_CONF)/note"').printed("text")
    sh.restore_conf()
    assert not path.exists()


@pytest.mark.cluster(separate_hosts=True)
def test_a_snippet_reaches_other_hosts_as_the_same_user(sh):
    here, there = sh("echo $(hostname; id -u); on n2 sh -c 'echo $(hostname; id -u)'", host="login").lines
    user = here.split()[1]
    assert (here, there) == (f"login {user}", f"n2 {user}")
    assert sh("id -u", user="stranger").out.strip() not in (user, str(os.geteuid()))

"""`brood cluster`, run the way a user runs it."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from harness.cluster import ROOT

ORDINARY = ["setpriv", "--reuid=daemon", "--regid=daemon", "--clear-groups"] if ROOT else []
ENV = {"PATH": "/usr/bin:/bin"}
both_users = pytest.mark.parametrize("user", ["ordinary", pytest.param("root", marks=pytest.mark.root)])


@pytest.fixture
def user():
    return "ordinary"


@pytest.fixture
def command(prefix, user):
    return [*(ORDINARY if user == "ordinary" else []), f"{prefix}/bin/brood", "cluster"]


@pytest.fixture
def run(command, scratch):
    def run(*options, script="true", status=0, cwd=scratch):
        words = [*command, "--time-limit=200", *options, "--", "bash", "-ec", script]
        done = subprocess.run(words, cwd=cwd, env=ENV, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


def members(namespace):
    """The processes in a PID namespace, zombies aside."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if os.readlink(process / "ns/pid") == namespace and (process / "cmdline").read_bytes():
                found.append(process.name)
        except OSError:
            pass
    return found


@both_users
def test_the_command_runs_jobs_and_its_status_is_returned(run):
    done = run(script="srun -N2 hostname | sort; scontrol show config | grep MpiDefault; exit 9", status=9)
    assert done.stdout.split() == ["n1", "n2", "MpiDefault", "=", "brood"]
    assert done.stderr == ""


@both_users
def test_each_node_has_its_own_tmp_and_shm(run):
    script = """
        srun -N2 sh -c 'touch /tmp/of-$(hostname) /dev/shm/of-$(hostname)'
        srun -w n2 sh -c 'echo /tmp/of-n* /dev/shm/of-n*'"""
    assert run(script=script).stdout == "/tmp/of-n2 /dev/shm/of-n2\n"
    assert not Path("/tmp/of-n2").exists()


@both_users
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda ending: ending.name)
def test_a_signal_leaves_no_process_or_file(command, scratch, ending):
    job = ["srun", "sh", "-c", "readlink /proc/self/ns/pid; exec sleep 300"]
    words = ["env", "--default-signal", *command, "--", *job]
    with subprocess.Popen(words, cwd=scratch, env=ENV, stdout=subprocess.PIPE, text=True, process_group=0) as cluster:
        namespace = cluster.stdout.readline().strip()
        assert len(members(namespace)) > 5
        (os.killpg if ending == signal.SIGINT else os.kill)(cluster.pid, ending)
        assert cluster.wait(30) == -ending
    deadline = time.monotonic() + 30
    while members(namespace):
        assert time.monotonic() < deadline, members(namespace)
        time.sleep(0.05)
    assert not Path("/run/brood-cluster").exists() and not list(scratch.iterdir())


def test_the_time_limit_ends_the_cluster(command, scratch):
    done = subprocess.run([*command, "-t1", "sleep", "300"], cwd=scratch, env=ENV, capture_output=True, timeout=60)
    assert done.returncode == 124
    assert done.stderr.startswith(b"brood:") and b"time limit" in done.stderr


def test_a_prefix_and_a_working_directory_under_tmp_work(prefix, command, run):
    with tempfile.TemporaryDirectory(dir="/tmp") as copy, tempfile.TemporaryDirectory(dir="/tmp") as work:
        shutil.copytree(prefix, copy, symlinks=True, dirs_exist_ok=True)
        os.chmod(work, 0o777)
        command[-2] = f"{copy}/bin/brood"
        run(script="srun -N2 sh -c 'brood --version >$(hostname)'", cwd=work)
        assert sorted(os.listdir(work)) == ["n1", "n2"]


def test_sixty_four_nodes_come_up(run):
    assert len(set(run("-N64", "-c1", script="srun -N64 hostname").stdout.split())) == 64


@pytest.mark.parametrize("version", ["4", "6"])
def test_separate_hosts_have_networks_of_their_own_without_root(run, version):
    script = """
        show='echo $(hostname) $(readlink /proc/self/ns/net) $(ip -o address show eth0 scope global | cut -d" " -f6)'
        brood cluster --on login -- srun -N2 sh -c "$show"
        brood cluster --on login -- sh -c "$show"
        sh -c "$show" """
    lines = run("--separate-hosts", *["--ipv6"] * (version == "6"), script=script).stdout.splitlines()
    hosts, networks, families = zip(*(line.split() for line in lines), strict=True)
    assert sorted(hosts) == ["head", "login", "n1", "n2"]
    assert len(set(networks)) == 4
    assert set(families) == {"inet6" if version == "6" else "inet"}


def test_nodes_can_have_gpus(run):
    assert run("--gpus=3", script="srun --gres=gpu:2 printenv CUDA_VISIBLE_DEVICES").stdout == "0,1\n"


def test_extra_settings_and_files_reach_slurm(run, scratch):
    (scratch / "prolog").write_text("#!/bin/sh\necho export GREETING=hello\n")
    (scratch / "prolog").chmod(0o755)
    options = ["-x", "TaskProlog=/run/brood-cluster/etc/prolog", "--node-conf", "Features=fast", "-f", "prolog"]
    assert run(*options, script="srun -C fast printenv GREETING").stdout == "hello\n"


def test_logs_are_kept_on_request_and_the_plugstack_line_can_be_left_out(run, scratch):
    show = "cat $(dirname $SLURM_CONF)/plugstack.conf"
    assert run(script=show).stdout.startswith("optional /")
    assert run("--keep-logs=logs", "--no-plugstack", script=show).stdout == ""
    assert {"slurm.conf", "slurmctld.log", "slurmd-n2.log"} <= set(os.listdir(scratch / "logs"))


@pytest.mark.parametrize(
    "option, cause",
    [
        ("--slurm=/nonexistent", "install Slurm"),
        ("--conf=NoSuchKey=1", "NoSuchKey"),
        ("--file=/nonexistent/gres.conf", "/nonexistent/gres.conf"),
    ],
)
def test_a_cluster_that_cannot_start_says_why(run, option, cause):
    done = run(option, status=125)
    assert done.stderr.startswith("brood:") and cause in done.stderr


def test_an_executable_without_its_plugin_says_how_to_get_it(prefix, command, run, scratch):
    (scratch / "bin").mkdir()
    command[-2] = shutil.copy(prefix / "bin/brood", scratch / "bin")
    error = run(status=125).stderr
    assert f"{scratch}/lib/slurm/mpi_brood.so" in error and "make install" in error

"""What a site's network, limits, settings and half-done upgrades do to a job."""

import re
import shutil
import subprocess

import pytest

from harness import FAILURE, mpis
from release import RELEASE, VERSION

SPAWNER = """
    pmi = connect()
    pmi.fence()
    assert CHILD or RANK or pmi.spawn(Command(SELF, n=2))
    pmi.fence()
    say("ok")
    pmi.finalize()
"""
SAY_HOOKED = """
    local function fine() return slurm.SUCCESS end
    slurm_runtime_setup, slurm_runtime_cleanup, slurm_runtime_run = fine, fine, fine
    function slurm_runtime_task_init() slurm.log_user("hooked"); return slurm.SUCCESS end
"""


@pytest.mark.cluster(nodes=3, separate_hosts=True, ipv6=True)
def test_a_family_runs_over_ipv6_alone(sh):
    sh.client(SPAWNER)
    assert sh("BROOD_FANOUT=2 srun -N3 ./client").lines == ["ok"] * 5
    sh("srun -N3 $BIN/pmix_hello 3").printed("ok")


@mpis("mpich5")
@pytest.mark.cluster(nodes=3, separate_hosts=True, ipv6=True)
def test_mpi_spawns_over_ipv6_alone(sh):
    sh("salloc -Q -N3 -n6 srun -N2 -n2 $BIN/spawn 2 4").printed("ok")


@pytest.mark.cluster(conf=["SrunPortRange=61000-61015"])
def test_a_narrow_port_range_serves_spawns_until_it_is_full_and_again_afterwards(sh):
    sh.client("""
        pmi = connect()
        started = 0
        while pmi.spawn(shell("until [ -e stop ]; do sleep 0.1; done")):
            started += 1
        touch("stop")
        assert 1 <= started < 16
        until(lambda: pmi.spawn(shell("echo ok")))
        pmi.finalize()
    """)
    done = sh("srun ./client", timeout=40)
    done.printed("ok")
    assert re.search("(?i)port", done.complaints[0])


@pytest.mark.cluster(conf=["MaxStepCount=3"])
def test_a_spawn_beyond_max_step_count_is_an_error(sh):
    sh.client("pmi = connect(); say(*(pmi.spawn(shell('true')) for _ in range(3))); pmi.finalize()")
    done = sh("srun ./client")
    done.printed("True True False")
    done.complained("(?i)step limit|MaxStepCount")


# How the controller is lost, and how it comes back.
OUTAGES = {
    "silent": ("kill -STOP $controller", "kill -CONT $controller"),
    "gone": ("kill $controller; soon test ! -e /proc/$controller", "$program"),
}


@pytest.mark.parametrize("outage", OUTAGES)
@pytest.mark.cluster(conf=["MessageTimeout=2"], fresh=True)
def test_a_spawn_without_the_controller_is_an_error_and_the_next_with_it_works(sh, outage):
    lose, restore = OUTAGES[outage]
    sh.client("""
        pmi = connect()
        touch("ready")
        await_file("lost")
        assert not pmi.spawn(shell("echo too late"))
        touch("failed")
        await_file("back")
        until(lambda: pmi.spawn(shell("echo ok")))
        pmi.finalize()
    """)
    running = sh.start("BROOD_SPAWN_TIMEOUT=1 srun ./client")
    script = f"""
        soon test -e ready
        controller=$(cat $CONF/../state/slurmctld.pid)
        read -rd '' program </proc/$controller/cmdline
        {lose}; touch lost
        soon test -e failed
        {restore}; soon squeue; touch back
    """
    sh(script, user="root")
    done = running.wait()
    assert set(done.lines) == {"ok"}
    # Until the nodes have registered with a new controller, it refuses further steps.
    assert re.search("cannot spawn .*controller or the job's pool did not answer within 1 s", done.complaints[0])


def test_idle_and_junk_connections_neither_stall_a_family_nor_grow_it(sh):
    sh.client("""
        import contextlib, random, re, subprocess
        pmi = connect()
        if not CHILD and RANK == 0:
            # The ports of this step's srun and node servers that are brood's, not Slurm's.
            listening = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
            ours = [line for line in listening if '"brood"' in line or '"srun"' in line and " *:" in line]
            ports = [int(line.split()[3].rsplit(":", 1)[1]) for line in ours]
            pids = {re.search(r"pid=(\\d+)", line)[1] for line in ours}
            assert len(pids) == 3, listening
            resident = lambda: [int(open(f"/proc/{pid}/statm").read().split()[1]) * 4096 for pid in sorted(pids)]
            junk = random.Random(1).randbytes(1 << 18)

            def pester(times):
                for port in ports:
                    for start in [b"", b"\\xff" * 8, b"GET / HTTP/1.0\\r\\n\\r\\n", bytes(8)] * times:
                        with socket.create_connection(("localhost", port), 30) as peer, contextlib.suppress(OSError):
                            peer.sendall(start + junk)
                            peer.shutdown(socket.SHUT_WR)
                            peer.recv(1)

            pester(2)
            before = resident()
            pester(25)
            idle = [socket.create_connection(("localhost", port)) for port in ports * 100]
            assert pmi.spawn(Command(SELF, n=2))
            assert all(now - then < 8 << 20 for then, now in zip(before, resident())), (before, resident())
        pmi.fence()
        say("ok")
        pmi.finalize()
    """)
    assert sh("srun -N2 ./client", timeout=40).lines == ["ok"] * 4


class TestSettings:
    @pytest.fixture(autouse=True)
    def universe(self, sh):
        sh.client("pmi = connect(); say(pmi.universe()); pmi.finalize()")

    def test_a_file_from_any_editor_is_read_and_a_variable_overrides_it(self, sh):
        sh.write_conf("brood.conf", "\ufeff# Ours\r\n\r\n  universeSIZE = 12  # twelve\r\nOversubscribe=NO")
        assert sh("srun ./client; BROOD_UNIVERSE_SIZE=5 srun ./client").lines == ["12", "5"]

    @pytest.mark.parametrize("line, cause", [("Fanout=many", "Fanout=many"), ("Fanuot=4", "unknown.*Fanuot")])
    def test_a_bad_line_is_named_and_stops_only_brood_s_steps(self, sh, line, cause):
        sh.write_conf("brood.conf", f"# Ours\n{line}\n")
        done = sh("exits failure srun ./client; srun --mpi=none echo other")
        assert done.lines == ["other"]
        done.complained(r"brood\.conf:2", cause)

    def test_a_bad_variable_is_named(self, sh):
        sh("BROOD_SPAWN_TIMEOUT=2m srun ./client", FAILURE).complained("BROOD_SPAWN_TIMEOUT=2m", "seconds")


@pytest.mark.root
@pytest.mark.cluster(fresh=True)
class TestANodeThatDiffers:
    """Each host has mounts of its own, so one can be given other files."""

    @pytest.mark.parametrize("files", [["bin/brood"], ["bin/brood", "lib/slurm/mpi_brood.so"]], ids=["half", "whole"])
    def test_another_version_of_brood_is_refused(self, sh, prefix, files):
        for name in files:
            copy, content = sh.dir / name.replace("/", "-"), (prefix / name).read_bytes()
            copy.write_bytes(content.replace(f"{VERSION}/".encode(), f"9{VERSION[1:]}/".encode()))
            copy.chmod(0o755)
            sh(f"mount --bind {copy} $PREFIX/{name}", user="root", host="n2")
        sh.client(SPAWNER)
        complaint = sh("srun -N2 ./client", FAILURE).complaints[0]
        assert f"9{VERSION[1:]}" in complaint and "install one version" in complaint
        sh.client("pmi = connect(); assert not pmi.spawn(shell('true', host='n2')); pmi.finalize()")
        assert "install one version" in sh("job srun -N1 -n1 -w n1 ./client").err
        assert re.search(r"FAIL nodes +n2 has brood 9", sh("brood doctor", 1).out)

    def test_a_missing_executable_is_named(self, sh):
        sh("mount -t tmpfs none $PREFIX/bin", user="root", host="n2")
        sh.client(SPAWNER)
        sh("srun -N2 ./client", FAILURE).complained("bin/brood", r"\bn2\b")
        assert re.search(r"(?s)FAIL nodes.*n2.*fix: install", sh("brood doctor", 1).out)

    def test_a_missing_plugin_is_named_by_the_doctor_which_drains_no_node(self, sh):
        sh("mount -t tmpfs none $PREFIX/lib/slurm", user="root", host="n2")
        assert re.search(r"FAIL nodes .*mpi_brood.so is missing on n2\n +fix: install", sh("brood doctor", 1).out)
        assert sh("sinfo -hR").out == ""


@pytest.mark.root
@pytest.mark.cluster(nodes=1, conf=["SlurmctldParameters=enable_configless"], fresh=True)
def test_a_configless_host_takes_broods_files_from_etc_slurm(sh):
    sh.write("etc/brood.conf", "UniverseSize=77")
    sh.write("etc/brood.lua", SAY_HOOKED)
    sh.client("pmi = connect(); say(pmi.universe()); pmi.finalize()")
    # Hooks run only from files that root alone can change.
    provide = "mount -t tmpfs -o mode=755 none /etc/slurm; cp etc/* /etc/slurm"
    sh(provide, user="root")
    restart = """
        slurmd=$(cat $CONF/../spool/n1.pid)
        read -rd '' program </proc/$slurmd/cmdline
        kill $slurmd; soon test ! -e /proc/$slurmd
        env -u SLURM_CONF $program -N n1 --conf-server head
        soon srun --mpi=none true
    """
    sh(provide + restart, user="root", host="n1")

    batch = "echo $SLURM_CONF; srun ./client; brood doctor; touch ran"
    sh(f"sbatch -Q -o log --wrap '{batch}'; soon test -e ran")
    log = sh.read("log").splitlines()
    place, universe, *checks = [line for line in log if line != "hooked"]
    assert place.endswith("/conf-cache/slurm.conf") and universe == "77" and "hooked" in log
    assert {line.split()[0] for line in checks} == {"ok"}

    # A login host fetches the configuration for each command, unless it finds the link of a slurmd.
    sh("rm /run/slurm/conf", user="root")
    done = sh("unset SLURM_CONF; export SLURM_CONF_SERVER=head; srun ./client; brood doctor")
    universe, *checks = [line for line in done.lines if line != "hooked"]
    assert universe == "77" and {line.split()[0] for line in checks} == {"ok"}


OTHER_JOBS = "srun -N2 echo ok; srun --mpi=pmi2 -N2 echo ok; sbatch -Q -o log --wrap 'touch ran'; soon test -e ran"


def built_for(version, prefix, scratch):
    """A copy of the installation, whose plugin says that it was built for another version of Slurm."""
    plugin = shutil.copytree(prefix, scratch / "prefix", symlinks=True) / "lib/slurm/mpi_brood.so"
    listing = subprocess.check_output(["objdump", "-DF", "--disassemble=plugin_version", "-j.data", plugin], text=True)
    offset = int(re.search(r"<plugin_version> \(File Offset: (\w+)\)", listing)[1], 16)
    with plugin.open("r+b") as file:
        file.seek(offset)
        assert file.read(3) == bytes(reversed(RELEASE))
        file.seek(offset)
        file.write(bytes(reversed(version)))
    return scratch / "prefix"


@pytest.mark.cluster(fresh=True)
class TestOnAnotherPatchLevel:
    @pytest.fixture
    def prefix(self, prefix, scratch):
        return built_for((*RELEASE[:2], RELEASE[2] + 1), prefix, scratch)

    def test_the_same_build_spawns_and_runs_its_hooks(self, sh):
        sh.write_conf("brood.lua", SAY_HOOKED)
        sh.client(SPAWNER)
        done = sh("job srun -N2 -n2 ./client; sbatch -Q -o log --wrap 'srun ./client; touch ran'; soon test -e ran")
        assert (done.lines, done.err) == (["ok"] * 4, "hooked\n" * 4)
        assert sh.read("log").split().count("ok") == 3
        assert "Incompatible" not in sh.cluster.log_tails(1000)


@pytest.mark.cluster(conf=["MpiDefault=none"], fresh=True)
class TestOnAnotherRelease:
    @pytest.fixture
    def prefix(self, prefix, scratch):
        return built_for((RELEASE[0] - 1, *RELEASE[1:]), prefix, scratch)

    def test_the_daemons_start_and_other_jobs_run(self, sh):
        assert sh(OTHER_JOBS).lines == ["ok"] * 4
        assert "mpi_brood.so" in sh("srun --mpi=brood true", FAILURE).err
        assert re.search(r"FAIL.*--mpi=list", sh("brood doctor", 1).out)


@pytest.mark.cluster(conf=["MpiDefault=none"], fresh=True)
class TestAfterBroodIsRemoved:
    @pytest.fixture
    def prefix(self, prefix, scratch):
        return shutil.copytree(prefix, scratch / "prefix", symlinks=True)

    def test_other_jobs_run_under_the_daemons_that_had_loaded_it(self, sh, prefix):
        (prefix / "lib/slurm/mpi_brood.so").unlink()
        assert sh(OTHER_JOBS).lines == ["ok"] * 4


@pytest.mark.cluster(plugin=False, files={"plugstack.conf": "optional /nonexistent/mpi_brood.so\n"})
def test_the_daemons_start_with_the_line_of_a_plugin_that_was_removed(sh):
    assert sh(OTHER_JOBS).lines == ["ok"] * 4

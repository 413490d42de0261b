"""Steps that root launches for their owner, as Slurm's step manager does under `srun --async`.

Releases before 26.05 lack that. On all of them, root's srun can stand in for the step manager with launch_as_root.c.
"""

import pwd
import re
import subprocess

import pytest

from harness import FAILURE, mpis
from harness.mpi import SOURCES
from harness.shell import ACCOUNTS
from release import RELEASE
from test_strangers import SQUAT

HAS_ASYNC = RELEASE >= (26, 5)
STEP_MANAGER = ["SlurmctldParameters=enable_stepmgr", "PrologFlags=Contain"]
pytestmark = [pytest.mark.root, pytest.mark.cluster(conf=STEP_MANAGER if HAS_ASYNC else [])]


class Steps:
    """Launches steps in one job. All their output goes to files."""

    def __init__(self, sh, way):
        self.sh, self.way, self.sruns = sh, way, []
        self.job = sh.allocate()
        sh.env["SLURM_JOB_ID"] = self.job

    def launch(self, arguments, env=None):
        if self.way == "async":
            self.sh(f"srun --async -Q -o log-%s-%n {arguments}", env=env)
            return
        library, owner = self.sh.dir / "root.so", ACCOUNTS["user"]
        if not library.exists():
            compiler = ["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", SOURCES / "launch_as_root.c"]
            subprocess.run([*compiler, "-o", library], check=True)
        # By the last word, brood's commands know where to look for the hub. The programs ignore it.
        command = f"OWNER={owner} LD_PRELOAD={library} srun -o log-%s-%n {arguments} --async"
        self.sruns.append(self.sh.start(command, user="root", env=env))

    def finish(self):
        """Gives the lines of all the steps, without Slurm's own."""
        for srun in self.sruns:
            srun.wait(None, 60)
        self.sh("brood wait --timeout 60")
        lines = [line for log in sorted(self.sh.dir.glob("log-*")) for line in log.read_text().splitlines()]
        return [line for line in lines if not re.search(r"^(srun|slurmstepd|\[\d{4}-)", line)]


@pytest.fixture(params=["root", "async"] if HAS_ASYNC else ["root"])
def steps(request, sh):
    return Steps(sh, request.param)


def of_brood(sh):
    """The saved users of brood's processes and threads, apart from those that make the cluster."""
    threads = [line.split()[:2] for line in sh("ps -eLo suser,comm:20,args").lines if " cluster " not in line]
    return {user for user, name in threads if name == "brood"}


def test_root_serves_no_one_and_opens_nothing(sh, steps):
    sh.client("""
        pmi = connect()
        if CHILD:
            say("child of", os.getuid())
        elif RANK == 0:
            touch("up")
            await_file("go")
            say(pmi.spawn(Command(SELF)), pmi.spawn(Command(SELF, hostfile="private")))
        pmi.fence()
        pmi.finalize()
    """)
    sh.write("private", "n2\n").chmod(0o600)
    steps.launch("-N2 -n2 ./client", {"BROOD_TRACE": "trace.json"})
    sh("soon test -e up")
    assert of_brood(sh) == {ACCOUNTS["user"]}
    sh("touch go")
    lines, owner = steps.finish(), pwd.getpwnam(ACCOUNTS["user"]).pw_uid
    assert {"True False", f"child of {owner}"} <= set(lines)
    (complaint,) = (line for line in lines if line.startswith("brood:"))
    assert re.search("private.*Permission denied", complaint)
    assert (sh.dir / "trace.json").stat().st_uid == owner


@mpis("mpich5", "ompi5")
def test_mpi_programs_spawn(sh, steps):
    steps.launch("-N2 -n2 $BIN/spawn_nested")
    assert steps.finish() == ["ok"]


def test_the_step_lasts_until_its_other_nodes_and_its_children_are_through(sh, steps):
    sh.client("""
        pmi = connect(1)
        say("appnum", pmi.appnum, "of", pmi.universe())
        if RANK == 1:
            await_file("first ended")
            assert pmi.spawn(Command(SELF))
        if CHILD:
            touch("child")
            await_file("go")
            assert pmi.publish("ocean", "child")
            say("through")
        pmi.finalize()
        if not CHILD:
            os.rename(f"rank{RANK}", f"ended{RANK}")
    """)
    sh.write("programs", "0 ./client\n1 ./client\n")
    sh("touch rank0 rank1")
    steps.launch("-N2 -n2 --export=NONE --multi-prog programs", {"BROOD_UNIVERSE_SIZE": "5"})
    listing = sh("""
        soon test -e ended0; soon exits 1 pgrep -f '[.]/client' -P "$(ps -o ppid= $(pgrep -f 'brood [h]ub') | xargs)"
        touch 'first ended'; soon test -e child -a -e ended1
        exits 1 brood wait -Q --timeout 0.3 $JOB.0; brood ps; touch go
    """)
    assert re.search(rf"{steps.job}\.1 .*running", listing.out)
    assert sorted(steps.finish()) == ["appnum 0 of 5", "appnum 0 of 5", "appnum 1 of 5", "through"]


WAITING = """
    pmi = connect()
    if RANK == 0 and not CHILD:
        assert pmi.spawn(Command(SELF))
    pmi.fence()
    open("pid.new" + str(os.getpid()), "w").close()
    os.rename("pid.new" + str(os.getpid()), "child" if CHILD else f"rank{RANK}-{os.getpid()}")
    time.sleep(300)
"""
LAST_RANK = "$(echo rank1-* | cut -d- -f2)"


@pytest.mark.parametrize(
    ("damage", "line"),
    [
        (f"kill -SEGV {LAST_RANK}", "rank 1 .* on n2 .*signal 11"),
        (f"kill -KILL $(server_of {LAST_RANK})", "node server .* n2"),
        ("brood terminate $JOB.0", None),
        ("scancel $JOB.0", None),
    ],
    ids=["rank", "server", "terminate", "scancel"],
)
def test_the_family_ends_together_and_the_step_s_file_says_why(sh, steps, damage, line):
    sh.client(WAITING)
    steps.launch("-N2 -n2 ./client")
    sh(f"soon test -e child; soon compgen -G 'rank1-*'; {damage}")
    complaints = [each for each in steps.finish() if each.startswith("brood:")]
    if line:
        assert len(complaints) == 1 and re.search(line, complaints[0]), complaints


def test_the_nodes_find_the_hub_behind_a_stranger_s_ports(sh, steps):
    sh.write("squat", SQUAT)
    sh.client("pmi = connect(); pmi.fence(); say('ok'); pmi.finalize()")
    squatter = sh.start(f"./squat brood/brood/{steps.job}.0 30 slow", user="stranger")
    sh("soon test -e taken")
    steps.launch("-N2 -n2 ./client")
    assert steps.finish() == ["ok", "ok"]
    sh("touch through")
    squatter.wait()


def test_the_site_s_policy_sees_its_spawns(sh, steps):
    hooks = ("setup", "cleanup", "task_init")
    script = "".join(f"function slurm_runtime_{hook}() return slurm.SUCCESS end\n" for hook in hooks)
    script += "function slurm_runtime_run() return slurm.ESLURM_NOT_SUPPORTED end\n"
    sh.write_conf("brood.lua", script + "function brood_spawn() return slurm.ERROR, 'not today' end\n")
    sh.client("pmi = connect(); say(pmi.spawn(Command('true'))); pmi.finalize()")
    steps.launch("-N1 -n1 ./client")
    lines = steps.finish()
    assert "False" in lines and any("not today" in line for line in lines), lines


def test_without_the_plugstack_line_only_programs_that_need_no_hub_run(sh, steps):
    sh.write_conf("plugstack.conf", "")
    sh.client("connect()")
    steps.launch("-N1 -n1 sh -c 'echo plain; ./client'")
    plain, complaint = steps.finish()
    assert plain == "plain" and re.search("^brood: .*plugstack.conf", complaint)


def test_root_s_srun_cannot_make_a_step_of_another_s_job_as_root(sh):
    job = sh.allocate()
    assert "Unable to create step" in sh(f"srun --jobid={job} -n1 true", FAILURE, user="root").err
    # Later releases have no --uid.
    if RELEASE < (23, 2):
        srun = "srun --uid={0} --gid={0} --jobid=$JOB -N1 -n1".format(ACCOUNTS["user"])
        running = sh.start(f"{srun} bash -c 'touch up; soon test -e go'", user="root")
        sh("soon test -e up")
        assert of_brood(sh) == {ACCOUNTS["user"]}
        sh("touch go")
        running.wait()


if HAS_ASYNC:

    def test_many_wait_their_turn_and_leave_nothing_in_the_step_manager(sh):
        sh.allocate()
        sh.client("pmi = connect(int(sys.argv[1])); pmi.fence(); say('ok'); pmi.finalize()")
        done = sh("""
            export SLURM_JOB_ID=$JOB
            for _ in {1..9}; do
                for program in './client 1' './client 2' "$PLAIN/pmix_hello 4"; do
                    srun --async -Q --exact -N2 -n4 $program
                done
            done
            brood ps >/dev/null
            brood wait --timeout 80
        """)
        assert done.err == ""
        logs = [log.read_text() for log in sh.dir.glob("slurm-*.out")]
        assert len(logs) == 27 and all(set(log.split()) == {"ok"} for log in logs), logs
        held = sh("for pid in $(pgrep -f '[.]extern'); do cat /proc/$pid/task/*/comm; done; ss -Hlxp", user="root")
        assert "slurmstepd" in held.out and not re.search("^brood|@brood/", held.out, re.MULTILINE)

    @mpis("mpich5", "ompi5")
    @pytest.mark.cluster(separate_hosts=True)
    def test_they_meet_by_name_and_are_found_from_another_host(sh):
        sh.allocate()
        done = sh("""
            export SLURM_JOB_ID=$JOB
            srun --async -Q --overlap -N1 -n2 -w n2 -o server $BIN/connect server ocean
            soon bash -c 'brood ps | grep -q "$JOB.0 .*running"'
            srun --async -Q --overlap -N2 -n2 -o client $BIN/connect client ocean
            brood wait --timeout 60; cat server client
        """)
        assert (done.lines, done.err) == (["ok", "ok"], "")

    def test_a_bad_setting_is_refused_before_there_is_a_step(sh):
        sh.allocate()
        sh("BROOD_FANOUT=many srun --jobid=$JOB --async true", 1).complained("BROOD_FANOUT")

    @pytest.mark.parametrize(("first", "second"), [("brood", "none"), ("pmi2", "brood")])
    def test_slurm_keeps_the_plugin_of_a_job_s_first_one(sh, first, second):
        sh.allocate()
        steps = (f"srun --jobid=$JOB --async -Q -N1 -n1 --mpi={mpi} -o {mpi}.log env" for mpi in (first, second))
        sh(f"{'; '.join(steps)}; brood wait $JOB")
        logs = {mpi: sh.read(f"{mpi}.log") for mpi in (first, second)}
        assert "BROOD" not in logs[first] + logs[second]
        if first == "brood":
            assert "PMI_FD" in logs["brood"] and "PMI_FD" not in logs["none"]
        else:
            assert "brood: this step runs without brood" in logs["brood"]

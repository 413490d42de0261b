"""A site's Lua hooks, as docs/hooks.md describes them."""

import os
import re
import subprocess
import textwrap
from pathlib import Path

import pytest

from harness import CONF, FAILURE, mpis

pytestmark = pytest.mark.cluster(
    conf=[
        "LaunchParameters=use_interactive_step",
        'InteractiveStepOptions="--interactive --preserve-env echo interactive"',
        "SlurmdDebug=debug",
    ]
)

EXAMPLES = Path(__file__).parents[2] / "examples/hooks"
REQUIRED = ["setup", "task_init", "run", "cleanup"]
OPTIONAL = ["apply_job_desc", "apply_step_req", "apply_launch_params", "apply_env", "apply_interactive_step"]
# One line, so that a test's own text starts at line 2.
BASE = " ".join(f"function slurm_runtime_{hook}() return 0 end" for hook in REQUIRED)


def install(sh, text, name="brood.lua"):
    """In `text`, note(...) adds a line to the file `notes`, and first_line(command) runs a command."""
    sh.write("notes", "").chmod(0o666)
    helpers = (
        f'function note(...) local f <close> = assert(io.open("{sh.dir}/notes", "a")) '
        'f:write(table.concat({...}, " ") .. "\\n") return 0 end '
        "function first_line(command) local p <close> = io.popen(command) return p:read() end"
    )
    return sh.write_conf(name, f"{BASE} {helpers}\n{textwrap.dedent(text).strip()}\n")


def noting(hooks, extra="''"):
    body = 'function(step, task) return note("{}", tostring(step), tostring(task), {}) end'
    return "\n".join(f"slurm_runtime_{hook} = {body.format(hook, extra)}" for hook in hooks)


def notes(sh, count):
    """Cleanup may come after srun has ended."""
    sh(f"enough() {{ [ $(wc -l <notes) -ge {count} ]; }}; soon enough")
    found = [line.strip() for line in sh.read("notes").splitlines()]
    sh.write("notes", "").chmod(0o666)
    return found


def configure(sh, arguments):
    sh.write_conf("plugstack.conf", f"optional {sh.cluster.prefix}/lib/slurm/mpi_brood.so {arguments}\n")


def logged(sh, text):
    sh(f"soon grep -qF '{text}' {sh.cluster.logs}/slurmd*.log", user="root")


def nodes_are_well(sh):
    assert sh("sinfo -h -t drain,down -o %N").out.strip() == ""


# Points srun at a copy of the configuration without the script, as on a login host that lacks it.
ELSEWHERE = "mkdir -p own; cp $CONF/*.conf own; export SLURM_CONF=$PWD/own/slurm.conf;"


@pytest.mark.root
def test_the_required_hooks_run_in_order_each_as_the_right_user(sh):
    install(sh, noting(REQUIRED, 'first_line("hostname"), first_line("id -u"), brood.uid'))
    task = "echo task $SLURM_JOB_ID.$SLURM_STEP_ID $SLURM_LOCALID $(hostname) >>notes"
    job, uid = sh(f"job bash -c 'echo $SLURM_JOB_ID $UID; srun --mpi=none -N2 -n4 sh -c \"$0\"' '{task}'").out.split()
    found = notes(sh, 16)
    assert len(found) == 16
    for node in ("n1", "n2"):
        here = [line for line in found if node in line.split()]
        assert (here[0], here[-1]) == (f"setup {job}.0 nil {node} 0 {uid}", f"cleanup {job}.0 nil {node} 0 {uid}")
        for task in {line.split()[2] for line in here[1:-1]}:
            who = f"{job}.0 {task} {node}"
            own = [line for line in here if line.split()[2] == task]
            assert own == [f"task_init {who} {uid} {uid}", f"run {who} {uid} {uid}", f"task {who}"]


def test_a_step_id_shows_its_array_or_its_component(sh):
    install(sh, noting(["run"]))
    job = sh("sbatch --parsable -a 3 -o log --wrap 'srun true'").out.strip()
    assert notes(sh, 2) == [f"run {job}_3.batch 0", f"run {job}_3.0 0"]
    job = sh("srun -n1 printenv SLURM_JOB_ID : -n1 true").out.strip()
    assert sorted(notes(sh, 2)) == [f"run {job}+0.0 0", f"run {job}+1.0 0"]
    job = sh('sbatch --parsable -a 5 -n3 -o log --wrap "srun --mpi=brood -n1 $PLAIN/pmi2_spawn"').out.strip()
    assert f"run {job}_5.1 0" in notes(sh, 4)


def test_each_call_has_a_fresh_state_with_the_standard_libraries(sh):
    hook = """function()
        calls = (calls or 0) + 1
        return note(calls, type(debug.traceback), utf8.char(65), slurm.ERROR, slurm.ESLURM_NOT_SUPPORTED)
    end"""
    install(sh, "\n".join(f"slurm_runtime_{name} = {hook}" for name in REQUIRED))
    sh("srun true")
    assert notes(sh, 4) == ["1 function A -1 2036"] * 4


def test_the_task_hooks_run_in_the_process_of_the_task(sh):
    install(sh, 'function slurm_runtime_run() print(io.open("/proc/self/stat"):read("n")) return 0 end')
    hook, task = sh("srun sh -c 'echo $$'").lines
    assert hook == task


def test_a_failed_setup_ends_the_step_on_every_node_and_drains_none(sh):
    install(
        sh,
        f"""
        function slurm_runtime_setup()
          if first_line("hostname") == "n1" then return slurm.SUCCESS end
          os.execute("until [ -e {sh.dir}/ran-n1 ]; do sleep 0.05; done")
          slurm.log_user("ask for %s", "n1")
          return slurm.ESLURM_ACCESS_DENIED, "no scratch space"
        end
        function slurm_runtime_cleanup() return note(first_line("hostname")) end
        """,
    )
    sh.write("task", "#!/bin/sh\ntouch ran-$(hostname)\nexec sleep 600\n")
    done = sh("srun -N2 task", FAILURE)
    done.complained("on n2: no scratch space", "slurm_runtime_setup returned ESLURM_ACCESS_DENIED")
    assert "ask for n1\n" in done.err
    sh("rm ran-n1; srun -w n1 task : -w n2 task", FAILURE).complained(r"step \d+\+1.0 cannot start on n2")
    sh("""
        soon grep -qx n2 notes
        job=$(sbatch --parsable -w n2 -o log --wrap 'touch ran-n2')
        failed() { [ "$(squeue -h -t all -j $job -o %T)" = FAILED ]; }
        soon failed; grep -q 'no scratch space' log
    """)
    assert not (sh.dir / "ran-n2").exists()
    nodes_are_well(sh)


def test_the_end_of_the_job_does_not_cut_cleanup_short(sh):
    install(sh, "function slurm_runtime_cleanup() return note(select(2, os.execute('sleep 1'))) end")
    sh("srun true")
    assert notes(sh, 1) == ["exit 0"]


def test_errors_in_task_init_and_cleanup_are_only_logged(sh):
    install(
        sh,
        """
        function slurm_runtime_task_init() brood.setenv("HALF", "done") error("init broke") end
        function slurm_runtime_cleanup() return 77 end
        """,
    )
    done = sh("srun sh -c 'echo ran${HALF:-}'")
    assert done.lines == ["ran"] and "brood.lua:2: init broke" in done.err
    logged(sh, "brood.lua:2: init broke")
    logged(sh, "slurm_runtime_cleanup returned 77")
    nodes_are_well(sh)


@pytest.mark.parametrize(
    ("body", "status", "out", "err"),
    [
        ("return slurm.ESLURM_NOT_SUPPORTED", 0, "task\n", ""),
        ('return brood.exec{"echo", "instead of", brood.argv()[2]}', 0, "instead of task\n", ""),
        ('io.write("own way") os.exit(9)', 9, "own way", ""),
        ("return 42", 42, "", "slurm_runtime_run returned 42"),
        ("return 256", 1, "", "slurm_runtime_run returned 256"),
        ('return "fine"', 1, "", "brood.lua:2: slurm_runtime_run returned a string, not a numeric code"),
        ("nothing()", 1, "", "brood.lua:2: attempt to call a nil value"),
    ],
)
def test_run_declines_replaces_or_fails_the_task(sh, body, status, out, err):
    install(sh, f"function slurm_runtime_run() {body} end")
    done = sh("srun echo task", status)
    assert done.out == out and err in done.err


def test_a_task_gets_its_changed_environment_under_its_wrappers(sh):
    install(
        sh,
        """
        function slurm_runtime_task_init()
          brood.setenv("ADDED", brood.getenv("GONE") .. " %s\\n2") brood.setenv("GONE", nil)
          return brood.wrap{"env", "INNER=1"}
        end
        function slurm_runtime_run()
          note(table.concat(brood.argv(), "|"), brood.environ().SLURM_PROCID)
          return brood.wrap{"nice", "-n7"}
        end
        """,
    )
    sh.write("show", '#!/bin/sh\necho "$#:$1:$ADDED:${GONE:-unset}:$INNER:$(nice):${LATE:-}:$(ulimit -n)"\n')
    sh.write("prolog", "#!/bin/sh\necho export LATE=prolog\n")
    done = sh("ulimit -n 321; GONE=1 srun --task-prolog=$PWD/prolog show 'a b' ''")
    assert done.out == f"2:a b:1 %s\n2:unset:1:{min(os.nice(0) + 7, 19)}:prolog:321\n"
    assert notes(sh, 1) == ["env|INNER=1|./show|a b| 0"]

    sh.write("programs", "0 echo first %t\n1 /bin/echo second %t\n")
    done = sh("GONE=1 srun -N1 -n2 --multi-prog programs; GONE=1 srun --bcast=$PWD/ echo copied")
    assert sorted(done.lines) == ["copied", "first 0", "second 1"]
    assert {"env|INNER=1|echo|first|0 0", "env|INNER=1|/bin/echo|second|1 1"} < set(notes(sh, 3))


@pytest.mark.parametrize("change", ['wrap{"env", "--"}', "exec(brood.argv())"])
def test_a_changed_multi_prog_task_gets_what_slurm_gives_an_unchanged_one(sh, change):
    sh.write(
        "show",
        '#!/bin/sh\necho "$(printf "<%s>" "$@") $(ulimit -n) $(ulimit -m) $(env | grep -E $WATCHED | sort | xargs)"\n',
    )
    sh.write(
        "prolog", "#!/bin/sh\necho export LATE=$SLURM_PROCID $SLURM_SCRIPT_CONTEXT; echo unset GONE; echo print hi\n"
    )
    sh.write("programs", "# 0 no\n\n 4,1-2 ./show %t:%o 'a %t' b\\ c\\\n d\n0 show '' x\n* ./show rest%o\n")
    run = """
        ulimit -n 321; export GONE=1 WATCHED='^(LATE|GONE|SLURM_RLIMIT|SLURM_BROOD)'
        srun -N1 -n5 --mem=100 --task-prolog=$PWD/prolog --multi-prog programs 'for all'
    """
    unchanged = sorted(sh(run).lines)
    assert len(unchanged) == 10 and any(line.startswith("<2:2><a %t><b c><d><for all> 321 ") for line in unchanged)
    install(sh, f"function slurm_runtime_run() note(#brood.argv()) return brood.{change} end")
    assert sorted(sh(run).lines) == unchanged
    assert sorted(notes(sh, 5)) == ["3", "4", "6", "6", "6"]


SITE_PROLOG = "#!/bin/sh\necho export SITE=prolog\nexit ${STATUS:-0}\n"


@pytest.mark.cluster(conf=[f"TaskProlog={CONF}/task-prolog"], files={"task-prolog": SITE_PROLOG})
def test_the_sites_task_prolog_runs_before_a_wrapped_task_and_may_fail_it(sh):
    install(sh, 'function slurm_runtime_run() return brood.wrap{"env", "WRAPPED=yes"} end')
    sh.write("programs", "0 printenv SITE WRAPPED\n")
    for command in ("srun printenv SITE WRAPPED", "srun --multi-prog programs"):
        assert sh(command).lines == ["prolog", "yes"]
        done = sh(f"STATUS=3 {command}", 3)
        assert done.out == "" and "TaskProlog failed" in done.err
    assert sh("sbatch -Q -W -o log --wrap 'printenv SITE WRAPPED'; cat log").lines == ["prolog", "yes"]


def test_a_missing_replacement_is_named(sh):
    install(sh, 'function slurm_runtime_run() return brood.exec{"no-such-program"} end')
    sh.write("programs", "0 true\n")
    for command in ("srun true", "srun --multi-prog programs"):
        assert "cannot run no-such-program" in sh(command, 2).err


def test_the_commands_call_the_optional_hooks(sh):
    install(sh, noting(OPTIONAL))
    allocating = ["apply_job_desc nil nil", "apply_env nil nil"]

    def launching(job, step, last="apply_env"):
        return [f"apply_step_req {job} nil", f"apply_launch_params {step} nil", f"{last} {step} nil"]

    job = sh("srun printenv SLURM_JOB_ID").out.strip()
    assert notes(sh, 4) == [allocating[0], *launching(job, f"{job}.0")]
    job = sh("salloc -Q sh -c 'echo $SLURM_JOB_ID; env -u SLURM_JOB_ID srun --jobid=$SLURM_JOB_ID true'").out.strip()
    assert notes(sh, 5) == [*allocating, *launching(job, "nil")]
    sh("sbatch --hold --wrap true")
    assert notes(sh, 2) == allocating
    done = sh("salloc")
    done.printed("interactive")
    job = re.findall(r"allocation (\d+)", done.err)[0]
    assert notes(sh, 5) == [*allocating, *launching(job, "nil", "apply_interactive_step")]


@pytest.mark.parametrize(
    ("hook", "commands"),
    [
        ("apply_job_desc", ["srun touch ran", "salloc touch ran", "sbatch --wrap 'touch ran'"]),
        ("apply_step_req", ["srun touch ran"]),
        ("apply_launch_params", ["srun touch ran"]),
        ("apply_env", ["srun touch ran", "salloc touch ran", "sbatch --wrap 'touch ran'"]),
        ("apply_interactive_step", ["salloc -Q"]),
    ],
)
def test_an_optional_hook_refuses_and_leaves_no_job(sh, hook, commands):
    install(sh, f'function slurm_runtime_{hook}() return slurm.ERROR, "not today" end')
    for command in commands:
        done = sh(command, 1)
        done.complained("not today", f"slurm_runtime_{hook} returned -1")
        assert done.out == ""
    sh('no_job() { [ -z "$(squeue -h)" ]; }; soon no_job; test ! -e ran')


def test_a_refused_step_leaves_its_job_usable(sh):
    install(sh, 'function slurm_runtime_apply_launch_params() return os.getenv("REFUSE") or 0 end')
    assert sh("salloc -Q -n1 bash -c 'REFUSE=1 exits 1 srun echo first && srun echo next'").lines == ["next"]


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("local fine\nx = = 1", "brood.lua:3: unexpected symbol"),
        ("slurm_runtime_cleanup = nil", "brood.lua:2: .* without the required function slurm_runtime_cleanup"),
    ],
)
def test_a_broken_script_fails_the_step_until_it_is_mended_or_removed(sh, text, fault):
    path = install(sh, text)
    sh("srun touch ran", 1).complained(fault)
    sh(f"{ELSEWHERE} srun touch ran", 1).complained("cannot start on n", fault)
    assert not (sh.dir / "ran").exists()
    install(sh, "")
    sh("srun -N2 true")
    path.unlink()
    assert sh("srun -N2 true").err == ""


def test_messages_reach_the_log_at_their_level(sh):
    calls = " ".join(f'slurm.log_{level}("at %s 100%%", "{level}")' for level in ("error", "info", "debug", "debug4"))
    install(sh, f"function slurm_runtime_setup() {calls} return 0 end")
    sh("srun true")
    for line in ("error: lua: at error 100%", "] lua: at info 100%", "debug:  lua: at debug 100%"):
        logged(sh, line)
    sh(f"exits 1 grep -q 'at debug4' {sh.cluster.logs}/slurmd*.log", user="root")


def test_plugstack_names_another_script_which_may_have_a_bom_and_crlf(sh):
    install(sh, "error('the default script')")
    path = install(sh, "function slurm_runtime_run()\n  print('other')\n  return 0\nend", "runtime.lua")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    for argument in ("script=runtime.lua", f"{CONF}/runtime.lua"):
        configure(sh, argument)
        assert sh("srun true").lines == ["other"]
    configure(sh, "scrpt=runtime.lua")
    sh("srun true", 1).complained("`scrpt=runtime.lua` in plugstack.conf", "script=PATH")


SPIN = "while true do pcall(coroutine.wrap(function() while true do end end)) end"
BLOCK = "os.execute('setsid sleep 600') os.execute('sleep 600')"


@pytest.mark.parametrize(
    ("hook", "body", "status"),
    [("setup", BLOCK, 1), ("task_init", SPIN, 0), ("run", BLOCK, 1), ("cleanup", SPIN, 0), ("apply_env", BLOCK, 1)],
    ids=lambda value: {SPIN: "spin", BLOCK: "block"}.get(value),
)
def test_a_hook_is_stopped_at_the_time_limit_with_its_processes(sh, hook, body, status):
    configure(sh, "timeout=2")
    install(sh, f"function slurm_runtime_{hook}() {body} end")
    done = sh("srun echo ran", status)
    assert done.lines == ([] if status else ["ran"])
    message = f"slurm_runtime_{hook} was stopped at the time limit of 2 s"
    if hook == "cleanup":
        logged(sh, message)
    else:
        assert message in done.err
    nodes_are_well(sh)


@pytest.mark.parametrize("hook", ["setup", "run"])
def test_a_hook_is_stopped_at_the_memory_limit(sh, hook):
    install(sh, f"function slurm_runtime_{hook}() local s = 'x' while true do s = s .. s end end")
    assert "stopped at the memory limit of 64 MiB" in sh("srun true", 1).err


@pytest.mark.root
def test_root_refuses_a_script_that_a_user_can_write(sh):
    path = install(sh, "function slurm_runtime_setup() return note('root ran it') end")
    path.chmod(0o666)
    sh("srun touch ran", 1).complained("root refuses to run .*brood.lua", "chmod go-w")
    path.chmod(0o644)
    sh("chown daemon $CONF/brood.lua", user="root")
    sh("srun touch ran", 1).complained("root refuses to run .*brood.lua", "Give it to root or SlurmUser")
    assert sh.read("notes") == "" and not (sh.dir / "ran").exists()


def test_the_nodes_take_no_script_module_or_umask_from_the_user(sh):
    sh.write_conf("site.lua", "return 'site'")
    hook = "function() return note((require 'site'), tostring((pcall(require, 'extra'))), first_line('umask')) end"
    install(sh, f"slurm_runtime_setup = {hook}\nslurm_runtime_cleanup = {hook}\nslurm_runtime_run = {hook}")
    for name in ("site.lua", "extra.lua"):
        sh.write(name, "return 'user'")
    own = f"{BASE} function slurm_runtime_setup() return 1 end"
    paths = "export LUA_PATH=$PWD/?.lua LUA_PATH_5_4=$PWD/?.lua LUA_INIT='error()'"
    sh(f"{ELSEWHERE} echo '{own}' >own/brood.lua; {paths}; umask 0; srun true")
    assert notes(sh, 3) == ["site false 0022", "site false 0000", "site false 0022"]


@mpis("mpich5", "ompi5")
def test_brood_spawn_moves_a_spawn_whose_tasks_run_wrapped(sh):
    install(
        sh,
        """
        function brood_spawn(request)
          local command = request.commands[1]
          command.info.host, command.environment.FROM_POLICY = "n2", "yes"
          return note("spawn", request.rank, command.processes, command.program:match("[^/]*$"), command.arguments[1])
        end
        function slurm_runtime_run()
          note("run", brood.getenv("SLURMD_NODENAME"), brood.argv()[1]:match("[^/]*$"), brood.argv()[2])
          return brood.wrap{"sh", "-c", '"$@"; exit', "wrapper"}
        end
        """,
    )
    sh("job srun --mpi=brood -w n1 -N1 -n2 $BIN/spawn 2 3").printed("ok")
    assert notes(sh, 6) == ["run n1 spawn 2"] * 2 + ["spawn 1 3 spawn child"] + ["run n2 brood exec"] * 3


def test_brood_spawn_refuses_with_a_reason(sh):
    install(sh, 'function brood_spawn() return slurm.ERROR, "no spawning on Fridays" end')
    sh("job srun --mpi=brood -N1 -n1 $PLAIN/pmi2_spawn", FAILURE).complained("no spawning on Fridays")


@mpis("mpich5")
def test_the_spawn_example_caps_places_and_marks_spawns(sh):
    sh.write_conf("brood.lua", (EXAMPLES / "spawn_policy.lua").read_text())
    sh.write("child", '#!/bin/sh\necho "$(hostname) $SITE_SPAWNED_BY"\nexec "$PY" child.py\n')
    sh.write("child.py", "from mpi4py import MPI\nMPI.Comm.Get_parent().Disconnect()\n")
    sh.write(
        "parent.py",
        """
        from mpi4py import MPI
        try:
            MPI.COMM_SELF.Spawn("./child", maxprocs=257)
        except MPI.Exception:
            MPI.COMM_SELF.Spawn("./child").Disconnect()
        """,
    )
    done = sh("SITE_SPAWN_HOSTS=n2 job srun --mpi=brood -w n1 -N1 -n1 $PY parent.py")
    done.complained("this site allows 256 processes in one spawn, not 257")
    assert re.fullmatch(r"n2 \d+\.0:0\n", done.out)


def test_the_task_example_sets_threads_and_flushes_lines(sh):
    sh.write_conf("brood.lua", (EXAMPLES / "task_defaults.lua").read_text())
    show = "printenv OMP_NUM_THREADS MKL_NUM_THREADS"
    assert sh(f"srun -n1 -c3 {show}; OMP_NUM_THREADS=2 srun -n1 -c3 {show}").lines == ["3", "3", "2", "2"]
    # cut is killed with the first file's line in stdio's buffer, unless that is flushed at each line end.
    sh.write("input", "kept\n")
    task = "echo $$ >pid; exec cut -c1- input fifo"
    crash = f"srun -n1 sh -c '{task}' & exec 3>fifo; kill -KILL $(cat pid); exits failure wait $!"
    assert sh(f"mkfifo fifo; {crash}").out == ""
    sh(f"export SITE_LINE_BUFFERED=1; {crash}").printed("kept")


def check(prefix, path):
    return subprocess.run([prefix / "bin/brood", "hooks", "check", path], capture_output=True, text=True, timeout=60)


def test_check_reports_faults_without_a_cluster(prefix, tmp_path):
    path = tmp_path / "site.lua"
    for text, status, message in [
        (None, 1, f"brood: {path} does not exist"),
        ("local fine\nfunction (", 1, f"brood: {path}:2: "),
        ("function slurm_runtime_run() end", 1, "slurm_runtime_setup, slurm_runtime_task_init, slurm_runtime_cleanup"),
        (f"{BASE} function slurm_runtime_aply_env() end", 0, "slurm_runtime_aply_env is not the name of a hook"),
    ]:
        if text:
            path.write_text(text)
        done = check(prefix, path)
        assert done.returncode == status and message in done.stderr, done
    path.chmod(0o666)
    assert "root refuses to run" in check(prefix, path).stderr
    assert check(prefix, EXAMPLES / "spawn_policy.lua").stdout.endswith("slurm_runtime_cleanup, brood_spawn\n")

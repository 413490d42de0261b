use super::source::read;
use super::*;
use crate::hooks::sandbox::Place;
use crate::model::{Command, Proc, SpawnRequest, WorldId};
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::time::Duration;

/// One line that defines the required functions, so that a test's own text starts at line 2.
const BASE: &str = "local function ok() return 0 end slurm_runtime_setup, slurm_runtime_cleanup, \
                    slurm_runtime_task_init, slurm_runtime_run = ok, ok, ok, ok\n";

fn script(text: &str) -> Script {
    Script {
        path: "/site/brood.lua".into(),
        text: format!("{BASE}{text}").into(),
        limits: Limits { time: Duration::from_secs(60), mebibytes: 8 },
        trust: Trust::Anyone,
        site: Site::default(),
    }
}

fn words(list: &[&'static str]) -> Vec<Bytes> {
    list.iter().map(|&word| word.into()).collect()
}

fn call(hook: Hook, subject: Subject) -> Call {
    Call { hook, subject, place: Place::Child, uid: 1000, job: Some(12) }
}

fn setup(script: &Script) -> Result<Outcome, String> {
    script.require(call(Hook::Setup, Subject::Step(Some("12.0".into()))), |_, _| {})
}

fn in_setup(body: &str) -> Script {
    script(&format!("function slurm_runtime_setup() {body} end"))
}

fn run(body: &str) -> Result<Outcome, String> {
    let task = Task { argv: words(&["solver", "a b"]), environment: words(&["A=1", "B=x=y"]) };
    let script = script(&format!("function slurm_runtime_run() {body} end"));
    script.call(call(Hook::Run, Subject::Task("12.0".into(), 0, task)), |_, _| {})
}

fn request() -> SpawnRequest {
    let command = Command {
        program: "worker".into(),
        arguments: words(&["-v"]),
        processes: 4,
        info: vec![("wdir".into(), "/a".into()), ("host".into(), "n1".into())],
        environment: words(&["Z=1", "OMPI_PARENT_PORT=p"]),
    };
    SpawnRequest { commands: vec![command], ..SpawnRequest::default() }
}

fn spawn(body: &str) -> Result<Vec<Command>, String> {
    let parent = Proc { world: WorldId::of_step(12, 3), rank: 5 };
    let text = format!("function brood_spawn(r) local c = r.commands[1] {body} return 0 end");
    let call = call(Hook::Spawn, Subject::Spawn(request(), parent));
    script(&text).require(call, |_, _| {}).map(|outcome| outcome.commands)
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T, String>, part: &str) {
    let message = result.unwrap_err();
    assert!(message.contains(part), "`{part}` is not in: {message}");
}

#[test]
fn a_fault_names_the_file_and_the_line() {
    for (body, part) in [
        ("\nx = = 1", "/site/brood.lua:3: unexpected symbol"),
        ("\nerror('no')", "/site/brood.lua:3: no"),
        ("\nerror({})", "/site/brood.lua:3: table"),
        ("\nslurm.log_info('%d', 'x')", "/site/brood.lua:3: bad argument"),
        ("\nbrood.getenv('A')", "/site/brood.lua:3: brood.getenv works only in"),
        ("return true", "/site/brood.lua:2: slurm_runtime_setup returned true, not a numeric"),
        ("return 0.5", "/site/brood.lua:2: slurm_runtime_setup returned 0.5, not a numeric"),
        ("return 1 << 32", "returned 4294967296, not a numeric"),
        ("os.exit(0)", "slurm_runtime_setup called os.exit"),
        ("os.execute('kill -9 $PPID')", "slurm_runtime_setup ended without a result"),
    ] {
        assert_fails(setup(&in_setup(body)), part);
    }
    assert_fails(setup(&script("slurm_runtime_run = nil")), ":2: the script ends without the");
    assert_fails(setup(&script("brood_spawn = 1")), "brood_spawn must be a function");
    assert_fails(setup(&script("return 3")), "returned 3 as it loaded");
}

#[test]
fn a_long_path_is_shown_whole() {
    let path = format!("/{}/brood.lua", "deep".repeat(30));
    assert_fails(
        setup(&Script { path: path.clone().into(), ..script("(") }),
        &format!("{path}:2:"),
    );
}

#[test]
fn a_result_may_be_anything_that_lua_reads_as_a_whole_number() {
    for body in ["return 0.0", "return '0'", "return slurm.SUCCESS"] {
        assert_eq!(setup(&in_setup(body)).unwrap().code, 0);
    }
    assert_fails(setup(&in_setup("return slurm.ERROR, 'no\\nroom'")), "no room (/site/brood.lua");
}

#[test]
fn no_trick_outlasts_the_time_limit() {
    for body in [
        "while true do pcall(function() while true do end end) end",
        "while true do coroutine.resume(coroutine.create(function() while true do end end)) end",
        "debug.sethook() while true do end",
        "keep = setmetatable({}, { __gc = function() while true do end end }) return 0",
        "('a'):rep(100):find(('a*'):rep(40) .. 'b')",
        "while true do slurm.log_info('again') end",
        "io.popen('sleep 600'):read()",
    ] {
        let mut script = in_setup(body);
        script.limits.time = Duration::from_millis(100);
        assert_fails(setup(&script), "was stopped at the time limit of 0.1 s");
    }
}

#[test]
fn the_memory_limit_holds_even_where_its_error_is_caught() {
    assert_fails(setup(&in_setup("local s = 'x' while true do s = s .. s end")), "limit of 8 MiB");
    let hoard = "local kept = {} for i = 1, 40 do pcall(function() kept[#kept + 1] = \
                 ('x'):rep(1000):rep(1000) end) end return #kept < 9 and 0 or #kept";
    setup(&in_setup(hoard)).unwrap();
    assert_fails(run("for i = 1, 1e9 do brood.setenv('V' .. i, ('x'):rep(1e4)) end"), "2 MiB");
}

#[test]
fn messages_keep_their_level_and_are_capped() {
    let body = "slurm.log_debug2('%s=%d', 'a', 1) slurm.log(1, '100%') \
                for i = 1, 2000 do slurm.log_user('%s', ('x'):rep(5000)) end return 0";
    let mut notes = Vec::new();
    let log = |level, text: &str| notes.push((level, text.to_string()));
    in_setup(body).require(call(Hook::Setup, Subject::Step(None)), log).unwrap();
    assert_eq!(notes[..2], [(Level::Debug2, "a=1".into()), (Level::Verbose, "100%".into())]);
    assert_eq!((notes.len(), notes[2].1.len(), notes[1000].0), (1001, 4096, Level::Error));
}

#[test]
fn a_task_hook_sees_its_own_changes() {
    let changes = run("brood.setenv('A', nil) brood.setenv('C', 3) \
        assert(brood.getenv('A') == nil and brood.getenv('B') == 'x=y' and brood.environ().C == '3') \
        brood.wrap{'inner', 1} brood.wrap{'outer'} assert(brood.uid == 1000 and brood.job_id == 12) \
        assert(table.concat(brood.argv(), '|') == 'outer|inner|1|solver|a b') return 0");
    let environment = [("A".into(), None), ("C".into(), Some("3".into()))].into();
    let wrapper = words(&["outer", "inner", "1"]);
    assert_eq!(changes.unwrap().changes, Changes { environment, command: None, wrapper });

    let changes = run("brood.wrap{'lost'} return brood.exec{'other'}").unwrap().changes;
    assert_eq!(changes, Changes { command: Some(words(&["other"])), ..Changes::default() });
}

#[test]
fn a_task_cannot_be_given_what_exec_would_not_take() {
    assert_fails(run("brood.setenv('A=B', 'x')"), "must not be empty or hold `=`");
    assert_fails(run("brood.setenv('A', 'x\\0y')"), "holds a NUL byte");
    assert_fails(run("brood.setenv('A', ('x'):rep(131070))"), "longer than 128 KiB");
    assert_fails(run("brood.wrap('nice')"), "give a program and its arguments");
    assert_fails(run("brood.exec{}"), "give a program and its arguments");
    assert_fails(run("brood.wrap{'nice', true}"), "must be a string, not boolean");
}

#[test]
fn a_spawn_changes_only_where_the_script_changed_it() {
    let look = "assert(r.step == '12.3' and r.rank == 5 and c.arguments[1] == '-v')";
    assert!(spawn(look).unwrap() == request().commands);

    let changed = spawn("c.processes = 2 c.info.host = nil c.environment.N = 7").unwrap().remove(0);
    assert_eq!((changed.processes, changed.info), (2, vec![("wdir".into(), "/a".into())]));
    assert_eq!(changed.environment, words(&["N=7", "OMPI_PARENT_PORT=p", "Z=1"]));
}

#[test]
fn a_spawn_that_the_script_mangled_is_refused() {
    assert_fails(spawn("r.commands[2] = c"), "not add or remove commands");
    assert_fails(spawn("c.program = 'other'"), "not change a program");
    assert_fails(spawn("c.arguments[2] = 'x'"), "not change a program");
    assert_fails(spawn("c.processes = 1.5"), "a whole number");
    assert_fails(spawn("c.info = nil"), "leave `info` a table");
    assert_fails(spawn("c.info.host = {}"), "a value in `info` must be a string");
    assert_fails(spawn("c.environment['A=B'] = 1"), "hold `=`");
}

#[test]
fn a_file_from_another_system_keeps_its_line_numbers() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("brood.lua");
    let load = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        setup(&Script { text: read(&path, Trust::Anyone)?.unwrap(), ..script("") })
    };
    assert_fails(load(b"\xef\xbb\xbf#!/usr/bin/lua\r\nx = 1\r\nerror('here')\r\n"), ":3: here");
    assert_fails(load(b"\xff\xfex\0"), "save it as UTF-8");
    assert_fails(load(b"\x1bLua"), "binary chunk");
    assert_fails(load(&vec![b' '; (1 << 20) + 1]), "larger than 1 MiB");
    assert_fails(read(directory.path(), Trust::Anyone), "not a regular file");
    assert_eq!(read(&directory.path().join("absent"), Trust::Anyone), Ok(None));
}

#[test]
fn a_script_or_module_that_others_can_replace_is_refused() {
    let trust = Trust::Admins(rustix::process::geteuid().as_raw());
    let top = tempfile::tempdir_in("/tmp").unwrap();
    let at = |name: &str| top.path().join(name);
    let chmod = |name, mode| fs::set_permissions(at(name), Permissions::from_mode(mode)).unwrap();
    fs::create_dir(at("lib")).unwrap();
    fs::write(at("lib/site.lua"), "return 0").unwrap();
    symlink("lib/../lib/site.lua", at("site.lua")).unwrap();
    let script = Script { path: at("brood.lua"), trust, ..in_setup("return (require 'site')") };

    for (directory, file, weak) in [
        (0o755, 0o644, None),
        (0o1777, 0o644, None),
        (0o755, 0o664, Some("site.lua is writable")),
        (0o755, 0o646, Some("site.lua is writable")),
        (0o775, 0o644, Some("lib is writable")),
    ] {
        chmod("", 0o755);
        chmod("lib", directory);
        chmod("lib/site.lua", file);
        for result in [read(&at("site.lua"), trust).map(drop), setup(&script).map(drop)] {
            match weak {
                Some(part) => assert_fails(result, part),
                None => result.unwrap(),
            }
        }
    }
}

#[test]
fn plugstack_arguments_are_checked() {
    let limits = Limits { time: Duration::from_millis(2500), mebibytes: 9 };
    let options = HookOptions::parse(["script=runtime.lua", "timeout=2.5", "memory=9"]);
    assert_eq!(options, Ok(HookOptions { script: "runtime.lua".into(), limits }));
    assert_eq!(HookOptions::parse(["/a=b.lua"]).unwrap().script, "/a=b.lua");
    for bad in ["scrpt=x", "script=", "timeout=0", "timeout=nan", "memory=0", "memory=1G"] {
        assert_fails(HookOptions::parse([bad]), bad);
    }
}

//! The SPANK entry points, through which a site's Lua script sees every job and step.
//!
//! The library is listed as `optional`, so Slurm ignores what these return: a hook that refuses
//! ends the task or the command itself. With no script, each process makes one `stat`.

mod client;
mod command;
mod last_steps;
mod step_name;
mod stepd;

use crate::hooks::{Hook, HookOptions, Level, Script};
use crate::launch::Policy;
use crate::os::{c, guard, own};
use crate::slurm;
use crate::slurm::spank::{self, Context, Item, Spank};
use std::ffi::{c_char, c_int};
use std::io::Write;
use std::sync::atomic::Ordering;
use std::sync::{Arc, LazyLock, OnceLock};

/// The script as it was when this process started, or why it cannot be used. Unset if there is
/// none. Tasks inherit it from slurmstepd, so a step sees one text from setup to cleanup.
static SCRIPT: OnceLock<Result<Script, String>> = OnceLock::new();

/// Those on the library's line in plugstack.conf.
static ARGUMENTS: OnceLock<Vec<String>> = OnceLock::new();

/// # Safety
/// `argv` holds `argc` strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn slurm_spank_init(
    handle: Spank,
    argc: c_int,
    argv: *const *const c_char,
) -> c_int {
    guard(0, || {
        let context = spank::context();
        if context == Context::Other {
            return 0;
        }
        slurm::log::init();
        if context == Context::Stepd {
            super::stepd::ORDERLY.store(true, Ordering::Relaxed);
        } else {
            // SAFETY: srun, salloc and sbatch load their SPANK plugins before they start a thread.
            unsafe { super::forget_outer_step() };
        }
        // SAFETY: by the contract.
        let arguments = unsafe { c::array(argv, argc).iter().map(|&text| c::string(text)) };
        let arguments = ARGUMENTS.get_or_init(|| arguments.collect());
        if let Some(script) = find_script(arguments.iter().map(String::as_str)).transpose() {
            let script = SCRIPT.get_or_init(|| script);
            if context == Context::Stepd {
                stepd::setup(&handle, script);
            }
        }
        0
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn slurm_spank_init_post_opt(_: Spank, _: c_int, _: *const *const c_char) -> c_int {
    if spank::context() == Context::Srun {
        // SAFETY: srun reads its options before it starts a thread.
        guard((), || unsafe { command::announce_multi_prog() });
    }
    with_script(|script| {
        if let context @ (Context::Srun | Context::Allocator) = spank::context() {
            client::after_options(context, script);
        }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn slurm_spank_local_user_init(
    handle: Spank,
    _: c_int,
    _: *const *const c_char,
) -> c_int {
    with_script(|script| script.iter().for_each(|script| client::before_launch(&handle, script)))
}

#[unsafe(no_mangle)]
pub extern "C" fn slurm_spank_task_init(handle: Spank, _: c_int, _: *const *const c_char) -> c_int {
    guard((), || super::unattended::task::finish(&handle));
    let multi_prog = guard(None, || command::take_announcement(&handle));
    if super::task::is_of_first_world() {
        guard((), || command::tell_library(&handle, multi_prog.is_some()));
    }
    if with_script(|script| stepd::start_task(&handle, script, multi_prog)) != 0 {
        own::exit_now(1);
    }
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn slurm_spank_task_exit(handle: Spank, _: c_int, _: *const *const c_char) -> c_int {
    guard((), || {
        if let Some((pid, status)) = handle.number(Item::Pid).zip(handle.number(Item::ExitStatus)) {
            super::stepd::report_exit(pid as i32, status as i32);
        }
    });
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn slurm_spank_exit(_: Spank, _: c_int, _: *const *const c_char) -> c_int {
    with_script(|script| script.iter().for_each(stepd::cleanup))
}

pub(super) fn arguments() -> Vec<String> {
    ARGUMENTS.get().cloned().unwrap_or_default()
}

/// The site's say in the spawns of a hub that is not in `srun`. The first spawn reads the script.
pub(super) fn policy_of(arguments: Vec<String>) -> Policy {
    let script = LazyLock::new(move || -> Result<_, String> {
        let Some(script) = find_script(arguments.iter().map(String::as_str))? else {
            return Ok(None);
        };
        let has_policy = script.inspect(relay)?.iter().any(|name| name == Hook::Spawn.name());
        Ok(has_policy.then_some(script))
    });
    Arc::new(move |request, parent| match script.as_ref().map_err(String::clone)? {
        Some(script) => client::judge_spawn(script, request, parent),
        None => Ok(()),
    })
}

/// Runs `hook` if there is a script, and gives -1 if it panics.
fn with_script(hook: impl FnOnce(&'static Result<Script, String>)) -> c_int {
    guard(-1, || {
        SCRIPT.get().map(hook);
        0
    })
}

/// In slurmstepd, slurm.conf's place comes from slurmd's environment; the user's is kept apart.
fn find_script<'a>(arguments: impl Iterator<Item = &'a str>) -> Result<Option<Script>, String> {
    let options = HookOptions::parse(arguments)?;
    let script = Script::configured(&options, rustix::process::geteuid().is_root())?;
    if script.is_none() {
        log::debug!("no hooks, as {} is absent", options.path().display());
    }
    Ok(script)
}

/// Passes on one of the script's messages, where standard error is the user's.
fn relay(level: Level, text: &str) {
    let function = match level {
        Level::User => return tell(text),
        Level::Error => c"slurm_error",
        Level::Info => c"slurm_info",
        Level::Verbose => c"slurm_verbose",
        Level::Debug => c"slurm_debug",
        Level::Debug2 => c"slurm_debug2",
        Level::Debug3 => c"slurm_debug3",
        Level::Debug4 => c"slurm_debug4",
    };
    slurm::log::write(function, &format!("lua: {text}"));
}

fn tell(text: &str) {
    let _ = std::io::stderr().write_all(format!("{text}\n").as_bytes());
}

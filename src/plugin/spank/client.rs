//! The optional hooks, which run in srun, salloc and sbatch.

use super::{relay, step_name};
use crate::hooks::sandbox::Place;
use crate::hooks::{Call, Hook, Script, Subject};
use crate::model::{Proc, SpawnRequest};
use crate::os;
use crate::slurm::options::ClientOptions;
use crate::slurm::spank::{Context, Item, Spank};
use std::env;
use std::ffi::OsString;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

/// The hooks that the script defines.
static DEFINED: OnceLock<Vec<String>> = OnceLock::new();

/// Whether this is an srun that asks for a job of its own.
static OWN_JOB: AtomicBool = AtomicBool::new(false);

/// Slurm calls this once for each component of a heterogeneous job, before it asks for anything.
pub fn after_options(context: Context, script: &'static Result<Script, String>) {
    let script = script.as_ref().unwrap_or_else(|fault| refuse(fault));
    let first = DEFINED.get().is_none();
    DEFINED.get_or_init(|| script.inspect(relay).unwrap_or_else(|fault| refuse(&fault)));
    if context == Context::Allocator {
        apply(script, Hook::JobDesc, None, None);
        if first {
            apply(script, Hook::Env, None, None);
        }
        return;
    }
    if first && defines(Hook::Spawn) {
        let policy = |request: &mut _, parent| judge_spawn(script, request, parent);
        crate::plugin::srun::set_policy(Arc::new(policy));
    }
    let job = ClientOptions::read()
        .get("jobid")
        .map(OsString::from)
        .or_else(|| env::var_os("SLURM_JOB_ID"));
    if first {
        OWN_JOB.store(job.is_none(), Ordering::Relaxed);
    }
    if OWN_JOB.load(Ordering::Relaxed) {
        apply(script, Hook::JobDesc, None, None);
    } else if first {
        // Now, because a step that is refused once it exists holds its CPUs until the job ends.
        apply_to_step(script, job.and_then(|job| job.to_str()?.parse().ok()), None);
    }
}

/// Slurm calls this in srun, once the step exists and before any task does.
pub fn before_launch(handle: &Spank, script: &Script) {
    if OWN_JOB.load(Ordering::Relaxed) {
        apply_to_step(script, handle.number(Item::Job), handle.number(Item::Step));
    }
}

fn apply_to_step(script: &Script, job: Option<u32>, step: Option<u32>) {
    let variable = |name: &str| env::var(name).ok()?.parse().ok();
    let array = variable("SLURM_ARRAY_JOB_ID").zip(variable("SLURM_ARRAY_TASK_ID"));
    let array = array.filter(|_| variable("SLURM_JOB_ID").is_none_or(|own| Some(own) == job));
    let job_name = job.map(|job| step_name::job(job, array, variable));
    let name = job_name.as_ref().zip(step).map(|(job, step)| step_name::step(job, step));
    // salloc has applied the environment of its interactive step already.
    let last =
        ClientOptions::read().get("interactive").map_or(Hook::Env, |_| Hook::InteractiveStep);
    apply(script, Hook::StepReq, job_name, job);
    apply(script, Hook::LaunchParams, name.clone(), job);
    apply(script, last, name, job);
}

pub fn judge_spawn(
    script: &Script,
    request: &mut SpawnRequest,
    parent: Proc,
) -> Result<(), String> {
    let subject = Subject::Spawn(request.clone(), parent);
    let outcome = script.require(call(Hook::Spawn, subject, Some(parent.world.job)), relay)?;
    request.commands = outcome.commands;
    request.check().map_err(|why| format!("{}: after brood_spawn, {why}", script.path.display()))
}

fn apply(script: &Script, hook: Hook, id: Option<String>, job: Option<u32>) {
    if defines(hook)
        && let Err(reason) = script.require(call(hook, Subject::Step(id), job), relay)
    {
        refuse(&reason);
    }
}

fn call(hook: Hook, subject: Subject, job: Option<u32>) -> Call {
    Call { hook, subject, place: Place::Child, uid: os::uid(), job }
}

fn defines(hook: Hook) -> bool {
    DEFINED.get().is_some_and(|names| names.iter().any(|name| name == hook.name()))
}

/// If srun has made a job by now, its shepherd process ends that.
fn refuse(reason: &str) -> ! {
    os::say(reason);
    std::process::exit(1)
}

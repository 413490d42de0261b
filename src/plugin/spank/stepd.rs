//! The required hooks: setup and cleanup in slurmstepd, and the two in each task.
//!
//! An error from slurmstepd itself would drain the node, and the user would not see it. So a failed
//! setup is only remembered, and each task, which inherits that memory, reports it and ends.

use super::command::{MultiProg, TaskCommand};
use super::{relay, step_name, tell};
use crate::hooks::sandbox::Place;
use crate::hooks::{Call, Changes, Hook, Level, Script, Subject, Task};
use crate::model::{shown, variable};
use crate::os::{own::exit_now, say};
use crate::slurm::StepId;
use crate::slurm::spank::{Item, Spank};
use crate::slurm::{controller, ffi};
use std::sync::OnceLock;

static STEP: OnceLock<ThisStep> = OnceLock::new();

struct ThisStep {
    name: String,
    job: u32,
    id: u32,
    uid: u32,
    /// If other nodes may run tasks of this step, the job in which to kill it to reach them all.
    shared_in: Option<u32>,
    /// What setup had for the user, who could not be reached then.
    messages: Vec<String>,
    failure: Option<String>,
}

impl ThisStep {
    fn call(&self, hook: Hook, subject: Subject, place: Place) -> Call {
        Call { hook, subject, place, uid: self.uid, job: Some(self.job) }
    }

    fn call_as_root(&self, hook: Hook) -> Call {
        self.call(hook, Subject::Step(Some(self.name.clone())), Place::Detached)
    }
}

pub fn setup(handle: &Spank, script: &Result<Script, String>) {
    let number = |item| handle.number(item).unwrap_or_default();
    let (job, id, environment) = (number(Item::Job), number(Item::Step), handle.environment());
    let array = handle.number(Item::ArrayJob).zip(handle.number(Item::ArrayTask));
    let from_user = |name: &str| str::from_utf8(variable(&environment, name)?).ok()?.parse().ok();
    let job_name = step_name::job(job, array.filter(|&(array, _)| array != 0), from_user);
    let launched = i64::from(id) < ffi::SLURM_INTERACTIVE_STEP;
    let leader = job_name.split_once('+').and_then(|(leader, _)| leader.parse().ok());
    let mut step = ThisStep {
        name: step_name::step(&job_name, id),
        job,
        id,
        uid: number(Item::Uid),
        shared_in: leader.or((number(Item::Nodes) > 1).then_some(job)).filter(|_| launched),
        messages: Vec::new(),
        failure: None,
    };
    let call = step.call_as_root(Hook::Setup);
    let log = |level, text: &str| match level {
        Level::User => step.messages.push(text.into()),
        _ => relay(level, text),
    };
    step.failure = script.as_ref().map_err(String::clone).and_then(|s| s.require(call, log)).err();
    if let Some(failure) = &step.failure {
        log::error!("{failure}");
    }
    let _ = STEP.set(step);
}

pub fn cleanup(script: &Script) {
    let Some(step) = STEP.get() else { return };
    let log =
        |level, text: &str| relay(if level == Level::User { Level::Info } else { level }, text);
    if let Err(fault) = script.require(step.call_as_root(Hook::Cleanup), log) {
        log::error!("{fault}");
    }
}

/// Returns if Slurm is to go on and exec the task.
pub fn start_task(handle: &Spank, script: &Result<Script, String>, multi_prog: Option<MultiProg>) {
    let Some(step) = STEP.get() else { fail(1, "the hooks of this step were not set up") };
    let task = handle.number(Item::LocalTask).unwrap_or_default();
    let (Ok(script), None) = (script, &step.failure) else { refuse_task(handle, step, task) };
    if task == 0 {
        step.messages.iter().for_each(|text| tell(text));
    }

    let command = TaskCommand::read(handle, StepId { job: step.job, step: step.id }, multi_prog);
    let mut command = command.unwrap_or_else(|| fail(1, "Slurm has no command for this task"));
    if let Err((_, fault)) = run_in_task(handle, script, step, Hook::TaskInit, &mut command) {
        log::error!("{fault}");
    }
    if let Err((status, fault)) = run_in_task(handle, script, step, Hook::Run, &mut command) {
        fail(status, &fault);
    }
    if let Err((status, fault)) = command.apply(handle) {
        fail(status, &fault);
    }
}

/// Ends the step after a failed setup.
fn refuse_task(handle: &Spank, step: &ThisStep, task: u32) -> ! {
    let environment = handle.environment();
    let node = shown(variable(&environment, "SLURMD_NODENAME").unwrap_or_default());
    let failure = step.failure.as_deref().unwrap_or_default();
    let reason = format!("step {} cannot start on {node}: {failure}", step.name);
    // Once any task has died of a signal, srun drops the output that it has yet to read. So the
    // reason goes to the hub, if there is one, which kills only when it has that.
    let remarks: String = step.messages.iter().map(|text| format!("{text}\n")).collect();
    if !crate::plugin::task::fail_step(&reason, &remarks) {
        if task == 0 {
            step.messages.iter().for_each(|text| tell(text));
        }
        // Every task says why, as the first to end may take the others with it.
        say(&reason);
        if let (Some(job), 0) = (step.shared_in, task) {
            let _ = controller::cancel(StepId { job, step: step.id });
        }
    }
    exit_now(1)
}

/// In a task, Slurm shows the user an error that is logged.
fn fail(status: u8, message: &str) -> ! {
    log::error!("{message}");
    exit_now(status)
}

/// Calls a hook and notes its changes. An error comes with an exit status for the task.
fn run_in_task(
    handle: &Spank,
    script: &Script,
    step: &ThisStep,
    hook: Hook,
    command: &mut TaskCommand,
) -> Result<(), (u8, String)> {
    let fault = |message: String| (1, message);
    let id = handle.number(Item::LocalTask).unwrap_or_default();
    let task = Task { argv: command.argv(), environment: handle.environment() };
    let subject = Subject::Task(step.name.clone(), id, task);
    let outcome = script.call(step.call(hook, subject, Place::Thread), relay).map_err(fault)?;
    if outcome.exited {
        exit_now(outcome.code as u8);
    }
    let declined = hook == Hook::Run && outcome.code == ffi::ESLURM_NOT_SUPPORTED as i32;
    if outcome.code != 0 && !declined {
        return Err(((outcome.code as u8).max(1), script.refusal(hook, &outcome)));
    }
    let Changes { environment, command: replacement, wrapper } = outcome.changes;
    for (name, value) in &environment {
        let refused = || fault(format!("Slurm did not take the changes of {}", hook.name()));
        handle.set_variable(name, value.as_deref()).ok_or_else(refused)?;
    }
    command.change(replacement, wrapper, &handle.environment());
    Ok(())
}

//! One call: a fresh Lua state, the script loaded into it, one function run, all within limits.

use super::{Changes, Level, Script, Task, fault, library, spawn, task};
use crate::hooks::sandbox::{self, Place, Stop};
use crate::model::{Command, Proc, SpawnRequest};
use mlua::{BString, Error, Function, HookTriggers, Lua, Value, VmState};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

pub(super) type Outbox = sandbox::Outbox<(Level, String), Ending>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hook {
    Setup,
    TaskInit,
    Run,
    Cleanup,
    JobDesc,
    StepReq,
    LaunchParams,
    Env,
    InteractiveStep,
    Spawn,
}

impl Hook {
    pub const REQUIRED: [Self; 4] = [Self::Setup, Self::TaskInit, Self::Run, Self::Cleanup];
    pub const OPTIONAL: [Self; 6] = [
        Self::JobDesc,
        Self::StepReq,
        Self::LaunchParams,
        Self::Env,
        Self::InteractiveStep,
        Self::Spawn,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Setup => "slurm_runtime_setup",
            Self::TaskInit => "slurm_runtime_task_init",
            Self::Run => "slurm_runtime_run",
            Self::Cleanup => "slurm_runtime_cleanup",
            Self::JobDesc => "slurm_runtime_apply_job_desc",
            Self::StepReq => "slurm_runtime_apply_step_req",
            Self::LaunchParams => "slurm_runtime_apply_launch_params",
            Self::Env => "slurm_runtime_apply_env",
            Self::InteractiveStep => "slurm_runtime_apply_interactive_step",
            Self::Spawn => "brood_spawn",
        }
    }
}

/// What a hook is called about.
pub enum Subject {
    Step(Option<String>),
    /// With the step's id, and the task's among those of its node.
    Task(String, u32, Task),
    Spawn(SpawnRequest, Proc),
}

pub struct Call {
    pub hook: Hook,
    pub subject: Subject,
    pub place: Place,
    /// The job's user, and the job if there is one yet.
    pub uid: u32,
    pub job: Option<u32>,
}

/// What a hook that kept the rules gave back.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    pub code: i32,
    /// Its second result.
    pub reason: Option<String>,
    /// Whether `code` comes from `os.exit`, which only a hook with a task may call.
    pub exited: bool,
    pub changes: Changes,
    /// The commands of a spawn that it accepted.
    pub commands: Vec<Command>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Ending {
    /// With the global functions whose names look like a hook's.
    Loaded(Vec<String>),
    Returned(Outcome),
    Exited(i32),
    Failed(String),
}

impl Script {
    /// Loads the script and calls nothing. Gives its functions whose names look like a hook's.
    pub fn inspect(&self, log: impl FnMut(Level, &str)) -> Result<Vec<String>, String> {
        match self.confined(None, log)? {
            Ending::Loaded(names) => Ok(names),
            _ => Err(format!("{}: the script called os.exit as it loaded", self.path.display())),
        }
    }

    /// Calls one function, which the script must define.
    pub fn call(&self, call: Call, log: impl FnMut(Level, &str)) -> Result<Outcome, String> {
        let (name, has_task) = (call.hook.name(), matches!(call.subject, Subject::Task(..)));
        match self.confined(Some(call), log)? {
            Ending::Returned(outcome) => Ok(outcome),
            Ending::Exited(code) if has_task => {
                Ok(Outcome { code, exited: true, ..Outcome::default() })
            }
            _ => Err(format!("{}: {name} called os.exit: return instead", self.path.display())),
        }
    }

    /// Like [`Script::call`], for a hook whose every result but 0 is a failure.
    pub fn require(&self, call: Call, log: impl FnMut(Level, &str)) -> Result<Outcome, String> {
        let hook = call.hook;
        let outcome = self.call(call, log)?;
        if outcome.code == 0 { Ok(outcome) } else { Err(self.refusal(hook, &outcome)) }
    }

    /// Says that a hook returned a code that is not 0, and why.
    pub fn refusal(&self, hook: Hook, outcome: &Outcome) -> String {
        let mut named = self.site.codes.iter().filter(|(name, _)| name.starts_with("ESLURM"));
        let known = named.find(|(_, code)| *code == i64::from(outcome.code));
        let code = known.map_or(outcome.code.to_string(), |(name, _)| name.to_string());
        let result = format!("{}: {} returned {code}", self.path.display(), hook.name());
        outcome.reason.as_ref().map_or(result.clone(), |reason| format!("{reason} ({result})"))
    }

    fn confined(
        &self,
        call: Option<Call>,
        mut log: impl FnMut(Level, &str),
    ) -> Result<Ending, String> {
        let place = call.as_ref().map_or(Place::Child, |call| call.place);
        let what = call.as_ref().map_or("the script", |call| call.hook.name());
        let script = self.clone();
        let code = move |outbox| {
            // The state closes first: that flushes the script's files and runs its finalizers.
            let ending = script.run(&super::state::new(), call, &outbox);
            ending.unwrap_or_else(|error| Ending::Failed(fault::describe(&script, &error)))
        };
        let path = self.path.display();
        let on_note = |(level, text): (Level, String)| log(level, &text);
        #[allow(unsafe_code)]
        // SAFETY: `code` runs a Lua state of its own, whose functions reach this process only
        // through the outbox and through libc.
        let ending = unsafe { sandbox::confine(place, self.limits.time, code, on_note) };
        match ending {
            Ok(Ending::Failed(message)) => Err(message),
            Ok(ending) => Ok(ending),
            Err(Stop::Late) => Err(format!(
                "{path}: {what} was stopped at the time limit of {} s (timeout= in plugstack.conf)",
                self.limits.time.as_secs_f64()
            )),
            Err(stop) => Err(format!("{path}: {what} {stop}")),
        }
    }

    fn run(&self, lua: &Lua, call: Option<Call>, outbox: &Arc<Outbox>) -> mlua::Result<Ending> {
        library::install(lua, self, outbox)?;
        let brood = lua.create_table()?;
        task::install_refusals(lua, &brood)?;
        lua.globals().set("brood", &brood)?;
        lua.set_memory_limit(self.limits.mebibytes << 20)?;
        let Some(call) = call else {
            self.load(lua)?;
            let globals = lua.globals();
            let names = globals.pairs::<Value, Value>().flatten();
            let names = names.filter(|(_, value)| value.is_function());
            let names = names.filter_map(|(name, _)| lua.unpack::<String>(name).ok());
            let alike = |name: &String| name.starts_with("slurm_") || name.starts_with("brood_");
            return Ok(Ending::Loaded(names.filter(alike).collect()));
        };

        if call.place == Place::Thread {
            let outbox = outbox.clone();
            let triggers = HookTriggers::ON_CALLS.every_nth_instruction(10_000);
            lua.set_global_hook(triggers, move |_, _| {
                outbox.checkpoint();
                Ok(VmState::Continue)
            })?;
        }
        self.load(lua)?;
        brood.set("uid", call.uid)?;
        brood.set("job_id", call.job)?;
        let function: Function = lua.globals().raw_get(call.hook.name())?;
        let judge = |results| self.judge(lua, call.hook, &function, results);
        let outcome = match call.subject {
            Subject::Step(step) => judge(function.call((step, Value::Nil))?)?,
            Subject::Task(step, id, task) => {
                let state = task::install(lua, &brood, task)?;
                let outcome = judge(function.call((step, id))?)?;
                Outcome { changes: state.borrow().changes.clone(), ..outcome }
            }
            Subject::Spawn(request, parent) => {
                let table = spawn::to_table(lua, &request, parent)?;
                let mut outcome = judge(function.call(&table)?)?;
                if outcome.code == 0 {
                    outcome.commands = spawn::from_table(lua, &table, &request)?;
                }
                outcome
            }
        };
        Ok(Ending::Returned(outcome))
    }

    /// Runs the script's top level, and checks what it defined.
    fn load(&self, lua: &Lua) -> mlua::Result<()> {
        let result: Value = library::compile(lua, &self.path, &self.text)?.call(())?;
        let last_line = self.text.split_inclusive(|&byte| byte == b'\n').count().max(1);
        let fault =
            |why| Err(Error::runtime(format!("{}:{last_line}: {why}", self.path.display())));
        if let Some(code) = lua.coerce_number(result)?.filter(|&code| code != 0.0) {
            return fault(format!("the script returned {code} as it loaded"));
        }
        let mut missing = Vec::new();
        for hook in Hook::REQUIRED.into_iter().chain(Hook::OPTIONAL) {
            match lua.globals().raw_get(hook.name())? {
                Value::Nil if Hook::REQUIRED.contains(&hook) => missing.push(hook.name()),
                Value::Nil | Value::Function(_) => {}
                other => {
                    let kind = other.type_name();
                    return fault(format!("{} must be a function, not {kind}", hook.name()));
                }
            }
        }
        if missing.is_empty() {
            return Ok(());
        }
        fault(format!("the script ends without the required function {}", missing.join(", ")))
    }

    fn judge(
        &self,
        lua: &Lua,
        hook: Hook,
        function: &Function,
        (code, reason): (Value, Value),
    ) -> mlua::Result<Outcome> {
        let reason = lua.unpack::<BString>(reason).ok();
        let reason = reason.map(|text| fault::one_line(&text.to_string()));
        let whole = lua.coerce_integer(code.clone())?.and_then(|code| i32::try_from(code).ok());
        if let Some(code) = whole {
            return Ok(Outcome { code, reason, ..Outcome::default() });
        }
        let info = function.info();
        let start = info.short_src.zip(info.line_defined);
        Err(Error::runtime(format!(
            "{}{} returned {}{}, not a numeric code such as slurm.SUCCESS",
            start.map(|(file, line)| format!("{file}:{line}: ")).unwrap_or_default(),
            hook.name(),
            match &code {
                Value::Nil | Value::Boolean(_) | Value::Integer(_) | Value::Number(_) => {
                    code.to_string()?
                }
                other => format!("a {}", other.type_name()),
            },
            reason.map(|reason| format!(" ({reason})")).unwrap_or_default(),
        )))
    }
}

//! A task's command: what it is, and how the hooks' changes to it reach Slurm.
//!
//! SPANK tells only the step's argv. It lets a plugin put words before a task's from 23.11, and
//! never take any out. docs/hooks.md has a table of the ways round that.

use super::last_steps;
use crate::hooks::stand_in;
use crate::model::{mpi, variable};
use crate::os::{self, own, path, procfs};
use crate::plugin::multi_prog;
use crate::slurm::options::ClientOptions;
use crate::slurm::spank::{CAN_PREPEND, Item, Spank};
use crate::slurm::{StepId, installation, is_at_least};
use bytes::Bytes;
use std::os::unix::ffi::OsStringExt;

/// Set by `srun` under `--multi-prog`, to its `--task-prolog`. SPANK tells a node of neither.
const MULTI_PROG_VARIABLE: &str = "SLURM_BROOD_MULTI_PROG";

pub struct MultiProg {
    /// Empty if the user has none.
    task_prolog: Bytes,
}

/// In `srun`, once its options are read.
///
/// # Safety
/// No other thread may be using the environment.
pub unsafe fn announce_multi_prog() {
    let options = ClientOptions::read();
    let prolog = options.get("task-prolog").unwrap_or_default();
    // SAFETY: the caller's promise.
    unsafe {
        match options.get("multi-prog") {
            Some(_) => own::set_variable(MULTI_PROG_VARIABLE, prolog),
            None => own::forget_variable(MULTI_PROG_VARIABLE),
        }
    }
}

/// In a task, whose program is not to see the variable.
pub fn take_announcement(handle: &Spank) -> Option<MultiProg> {
    let task_prolog = Bytes::copy_from_slice(variable(&handle.environment(), MULTI_PROG_VARIABLE)?);
    handle.set_variable(MULTI_PROG_VARIABLE.as_bytes(), None);
    Some(MultiProg { task_prolog })
}

fn tasks_argv(handle: &Spank, is_multi_prog: bool) -> Option<Vec<Bytes>> {
    let mut argv = handle.argv()?;
    if is_multi_prog {
        let line = multi_prog::command(argv.get(1)?, handle.number(Item::GlobalTask)?)?;
        argv.splice(..2, line);
    }
    Some(argv)
}

/// Tells a rank's library its command, which Slurm's hook for MPI plugins is not given.
pub fn tell_library(handle: &Spank, is_multi_prog: bool) {
    let Some(argv) = tasks_argv(handle, is_multi_prog) else { return };
    let directory = procfs::directory("self").unwrap_or_default();
    for (name, value) in mpi::all(|library| library.command_variables(&argv, &directory)) {
        handle.set_variable(name.as_bytes(), Some(&value));
    }
}

pub struct TaskCommand {
    /// What Slurm would exec.
    original: Vec<Bytes>,
    /// What is to run under the wrappers.
    inner: Vec<Bytes>,
    wrappers: Vec<Bytes>,
    /// Whether a hook has replaced the command, and other plugins' wrappers with it.
    replaced: bool,
    multi_prog: Option<MultiProg>,
}

impl TaskCommand {
    pub fn read(handle: &Spank, step: StepId, multi_prog: Option<MultiProg>) -> Option<Self> {
        let original = tasks_argv(handle, multi_prog.is_some())?;
        let mut inner = original.clone();
        let program = inner.first_mut()?;
        if program.ends_with(b"/") {
            // `--bcast=DIRECTORY/`: Slurm would complete the name only just before the exec.
            let environment = handle.environment();
            let node = variable(&environment, "SLURMD_NODENAME").unwrap_or_default();
            let file = format!("slurm_bcast_{}.{}_", step.job, step.step);
            *program = [program, file.as_bytes(), node].concat().into();
        }
        Some(Self { original, inner, wrappers: Vec::new(), replaced: false, multi_prog })
    }

    pub fn argv(&self) -> Vec<Bytes> {
        [&self.wrappers[..], &self.inner].concat()
    }

    /// Notes one hook's changes.
    pub fn change(&mut self, command: Option<Vec<Bytes>>, wrapper: Vec<Bytes>, env: &[Bytes]) {
        if let Some(command) = command {
            (self.inner, self.wrappers, self.replaced) = (command, Vec::new(), true);
        }
        let program = self.wrappers.first_mut().unwrap_or(&mut self.inner[0]);
        // Slurm falls back on the working directory for a program; a wrapper's `execvp` does not.
        if !wrapper.is_empty() && only_here(program, env) {
            *program = [&b"./"[..], program].concat().into();
        }
        self.wrappers.splice(..0, wrapper);
    }

    /// Returns if Slurm is to go on. An error comes with an exit status for the task.
    pub fn apply(self, handle: &Spank) -> Result<(), (u8, String)> {
        if !self.replaced && self.wrappers.is_empty() {
            return Ok(());
        }
        let taken = |outcome: Option<()>| {
            outcome.ok_or_else(|| (1, "Slurm did not take the command of the Lua hooks".to_owned()))
        };
        if CAN_PREPEND && !self.replaced && self.inner == self.original {
            return taken(handle.prepend(&self.wrappers));
        }
        let argv = self.argv();
        // Slurm 22.05 has settled a container's command already, and ignores what is done here.
        let oci =
            is_at_least(23, 2) && variable(&handle.environment(), "SLURM_CONTAINER").is_some();
        let leave_argv = || {
            let failed = |error| (1, format!("cannot keep the command: {}", os::describe(&error)));
            let value = stand_in::leave(&argv).map_err(failed)?;
            taken(handle.set_variable(stand_in::VARIABLE.as_bytes(), Some(value.as_bytes())))
        };
        match (stand_in_path().filter(|_| !oci), self.multi_prog) {
            (Some(path), _) if CAN_PREPEND => {
                leave_argv().and_then(|()| taken(handle.prepend(&[path])))
            }
            (None, _) if CAN_PREPEND => taken(handle.prepend(&through_shell(&argv))),
            _ if oci => {
                Err((1, "brood.wrap and brood.exec need Slurm 23.11 under --container".into()))
            }
            (Some(path), None) => leave_argv().and_then(|()| taken(handle.set_program(&path))),
            (_, multi_prog) => {
                let prolog = multi_prog.map(|step| step.task_prolog).unwrap_or_default();
                Err(last_steps::exec(handle, &argv, &prolog))
            }
        }
    }
}

/// Absent where another plugin has put the task into a container.
fn stand_in_path() -> Option<Bytes> {
    let executable = installation::executable().ok()?;
    let path = executable.ancestors().nth(2)?.join("libexec/brood").join(stand_in::NAME);
    path.is_file().then(|| path.into_os_string().into_vec().into())
}

/// Words that run `argv` and ignore whatever follows them. The script only counts the arguments.
fn through_shell(argv: &[Bytes]) -> Vec<Bytes> {
    let script: String = (1..=argv.len()).map(|index| format!(" \"${{{index}}}\"")).collect();
    let shell = ["/bin/sh".into(), "-c".into(), format!("exec{script}").into(), "brood".into()];
    [&shell, argv].concat()
}

/// Whether a bare name is a file in the working directory and none on the task's PATH.
fn only_here(program: &[u8], environment: &[Bytes]) -> bool {
    let mut search = variable(environment, "PATH").unwrap_or_default().split(|&byte| byte == b':');
    !program.contains(&b'/')
        && path(program).is_file()
        && !search.any(|place| !place.is_empty() && path(place).join(path(program)).is_file())
}

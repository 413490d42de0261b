//! `brood_spawn_*`: the launcher's handle, and its plans.

use super::arguments::*;
use super::children::{self, Choices, Prepared};
use super::driver::{self, Child};
use super::lock;
use super::request::brood_spawn_req;
use super::response::brood_spawn_resp;
use super::result::*;
use crate::launch::step::plan::Plan;
use crate::model::shown;
use crate::wire::spawn::Response;
use std::ffi::{CString, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

/// For brood_spawn_launcher_set: the job to launch in. The default is $SLURM_JOB_ID.
pub const BROOD_SPAWN_JOB: c_int = 1;
/// The path of srun. The default is the one on $PATH.
pub const BROOD_SPAWN_SRUN: c_int = 2;
/// The path of the brood executable on the nodes. The default is bin/brood in the library's prefix.
pub const BROOD_SPAWN_EXECUTABLE: c_int = 3;
/// One more argument for srun, such as "--label". Each is added to those before it.
pub const BROOD_SPAWN_SRUN_OPTION: c_int = 4;

/// Launches requests as steps of a job, and owns those steps. Thread-safe.
#[derive(Default)]
pub struct brood_spawn_launcher {
    choices: Mutex<Choices>,
    children: Mutex<Vec<Child>>,
    sequence: AtomicU64,
}

impl Drop for brood_spawn_launcher {
    fn drop(&mut self) {
        driver::wait_for(&mut self.take_children(), Deadline::after(0));
    }
}

impl brood_spawn_launcher {
    fn take_children(&self) -> Vec<Child> {
        std::mem::take(&mut lock(&self.children))
    }

    fn prepare(&self, request: &brood_spawn_req) -> Outcome<Prepared> {
        let choices = lock(&self.choices).clone();
        Prepared::new(choices, &request.0)
    }
}

/// What a launch would run. It cannot be changed.
pub struct brood_spawn_plan {
    argv: Strings,
    environment: Strings,
    multi_prog: CString,
    /// Holds open the files that the arguments name.
    _plan: Plan,
}

/// An array of C strings that ends with NULL.
struct Strings {
    pointers: Vec<*const c_char>,
    _texts: Vec<CString>,
}

impl Strings {
    fn new(texts: impl Iterator<Item = impl Into<Vec<u8>>>) -> Outcome<Self> {
        let texts = texts.map(c_string).collect::<Outcome<Vec<_>>>()?;
        let pointers = texts.iter().map(|text| text.as_ptr()).chain([std::ptr::null()]).collect();
        Ok(Self { pointers, _texts: texts })
    }
}

fn c_string(text: impl Into<Vec<u8>>) -> Outcome<CString> {
    CString::new(text).map_err(|error| invalid(error.to_string()))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_launcher_new(
    launcher: *mut *mut brood_spawn_launcher,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        output(launcher, "launcher")?.write(new_handle(brood_spawn_launcher::default()));
        Ok(())
    })
}

/// Terminates the steps that have not been waited for. They also end if your process does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_launcher_free(launcher: *mut brood_spawn_launcher) {
    // SAFETY: the header's rules.
    unsafe { free_handle(launcher) }
}

/// Sets one of the BROOD_SPAWN_ settings for later plans and launches.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_launcher_set(
    launcher: *mut brood_spawn_launcher,
    setting: c_int,
    value: *const c_char,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let mut choices = lock(&given(launcher.as_ref(), "launcher")?.choices);
        let value = OsStr::from_bytes(text(value, "value")?.to_bytes());
        match setting {
            _ if value.is_empty() => return Err(invalid("`value` is empty")),
            BROOD_SPAWN_JOB => {
                let bad = || invalid(format!("`{}` is not a job id", shown(value.as_bytes())));
                choices.job = Some(children::job_id(value).ok_or_else(bad)?);
            }
            BROOD_SPAWN_SRUN => choices.srun = Some(value.into()),
            BROOD_SPAWN_EXECUTABLE => choices.executable = Some(value.into()),
            BROOD_SPAWN_SRUN_OPTION => choices.options.push(value.into()),
            _ => return Err(invalid(format!("{setting} is not a BROOD_SPAWN_ setting"))),
        }
        Ok(())
    })
}

/// Gives the launcher's next sequence number: 1, 2, 3 and so on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_seq_next(
    launcher: *mut brood_spawn_launcher,
    seq: *mut u64,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let (launcher, seq) = (given(launcher.as_ref(), "launcher")?, output(seq, "seq")?);
        seq.write(launcher.sequence.fetch_add(1, Ordering::Relaxed) + 1);
        Ok(())
    })
}

/// Checks a request and plans its srun, without running anything. A plan is for reading: the
/// commands are not in it, as they reach the ranks on a socket that only a launch provides.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_plan_new(
    launcher: *const brood_spawn_launcher,
    req: *const brood_spawn_req,
    plan: *mut *mut brood_spawn_plan,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let (launcher, plan) = (given(launcher.as_ref(), "launcher")?, output(plan, "plan")?);
        let planned = launcher.prepare(given(req.as_ref(), "req")?)?.plan()?;
        let variables = planned.environment.iter();
        plan.write(new_handle(brood_spawn_plan {
            argv: Strings::new(planned.argv.iter().map(|word| word.as_bytes()))?,
            environment: Strings::new(variables.map(children::assignment))?,
            multi_prog: c_string(planned.multi_prog.clone().unwrap_or_default())?,
            _plan: planned,
        }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_plan_free(plan: *mut brood_spawn_plan) {
    // SAFETY: the header's rules.
    unsafe { free_handle(plan) }
}

/// srun's arguments, up to a NULL. Their form may change between releases.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_plan_get_argv(
    plan: *const brood_spawn_plan,
    argv: *mut *const *const c_char,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        output(argv, "argv")?.write(given(plan.as_ref(), "plan")?.argv.pointers.as_ptr());
        Ok(())
    })
}

/// srun's own environment, as NAME=value up to a NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_plan_get_env(
    plan: *const brood_spawn_plan,
    env: *mut *const *const c_char,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        output(env, "env")?.write(given(plan.as_ref(), "plan")?.environment.pointers.as_ptr());
        Ok(())
    })
}

/// The text of the multi-prog file; empty for a single command, which needs none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_plan_get_multi_prog(
    plan: *const brood_spawn_plan,
    text: *mut *const c_char,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        output(text, "text")?.write(given(plan.as_ref(), "plan")?.multi_prog.as_ptr());
        Ok(())
    })
}

/// Starts a request as a new step, and returns once every rank runs its program. The ranks get your
/// environment, working directory, standard output and standard error. After a failure, nothing of
/// the step is left. srun is a child of your process: leave it to brood to reap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_launch(
    launcher: *mut brood_spawn_launcher,
    req: *const brood_spawn_req,
    timeout_ms: c_int,
    resp: *mut *mut brood_spawn_resp,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let (launcher, req) = (given(launcher.as_ref(), "launcher")?, given(req.as_ref(), "req")?);
        let (resp, deadline) = (output(resp, "resp")?, Deadline::after(timeout_ms));
        let (child, step, error_codes) = launcher.prepare(req)?.launch(deadline)?;
        lock(&launcher.children).push(child);
        let job_id = c_string(step.namespace())?;
        let response = Response { sequence: req.0.sequence, status: BROOD_OK, job_id, error_codes };
        resp.write(new_handle(brood_spawn_resp(response)));
        Ok(())
    })
}

/// Waits for every step launched so far that no other call waits for, and for all that those have
/// spawned. `status` is the highest exit status of their sruns, or 0 if there is none. When the
/// time runs out, terminates the rest, which may take 12 s more, and gives BROOD_ERR_TIMEOUT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_wait(
    launcher: *mut brood_spawn_launcher,
    timeout_ms: c_int,
    status: *mut c_int,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let (launcher, status) = (given(launcher.as_ref(), "launcher")?, output(status, "status")?);
        let ended = driver::wait_for(&mut launcher.take_children(), Deadline::after(timeout_ms));
        if ended.terminated > 0 {
            let count = ended.terminated;
            let why = format!("terminated the steps that still ran after {timeout_ms} ms: {count}");
            return Err(Error(BROOD_ERR_TIMEOUT, why));
        }
        status.write(ended.ends.iter().map(|end| end.exit.status()).max().unwrap_or(0).into());
        Ok(())
    })
}

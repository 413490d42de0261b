//! The symbols that Slurm looks for in `mpi_brood.so`.
//!
//! slurmctld and slurmd load every MPI plugin, and refuse to start if one lacks an entry point or
//! fails its `init`. So every one is here, and only `srun` and slurmstepd reach any work.
//! docs/security.md lists who calls each, and as which user.
#![allow(unsafe_code, non_upper_case_globals)]

mod child;
mod family;
mod labels;
mod multi_prog;
mod server;
mod spank;
pub mod srun;
pub mod stepd;
mod task;
pub mod unattended;

use crate::os::{self, guard};
use crate::slurm::environment::Environment;
use crate::slurm::step::NewStep;
use crate::slurm::{self, ffi};
use std::ffi::{c_char, c_int, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicU32, Ordering};

pub use srun::forget_outer_step;

const SUCCESS: c_int = 0;
const ERROR: c_int = -1;

#[unsafe(no_mangle)]
pub static plugin_name: [u8; 6] = *b"brood\0";

#[unsafe(no_mangle)]
pub static plugin_type: [u8; 10] = *b"mpi/brood\0";

/// Slurm refuses a plugin unless this is its own version, down to the patch level.
#[unsafe(no_mangle)]
pub static plugin_version: AtomicU32 = AtomicU32::new(ffi::SLURM_VERSION_NUMBER as u32);

/// The loader calls this within Slurm's `dlopen`, and so before Slurm reads [`plugin_version`].
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = take_slurms_patch_level;

extern "C" fn take_slurms_patch_level() {
    guard((), || {
        if let Some(version) = slurm::running_version(plugin_version.load(Ordering::Relaxed)) {
            plugin_version.store(version, Ordering::Relaxed);
        }
    });
}

/// Tells slurmstepd which plugin `srun` chose. Slurm's own have numbers from 101 up.
#[unsafe(no_mangle)]
pub static plugin_id: u32 = 0xb00d;

#[unsafe(no_mangle)]
pub extern "C" fn init() -> c_int {
    guard((), os::fd::fill_standard);
    // SAFETY: only srun sets a variable here, in the call in which it sets SLURM_MPI_TYPE itself.
    guard((), || unsafe { unattended::submission::announce() });
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn fini() -> c_int {
    guard((), stepd::clean_up);
    SUCCESS
}

/// Runs a hook. Its error goes straight to standard error, which in `srun` and in a task is the
/// user's.
fn run(hook: impl FnOnce() -> Result<(), String>) -> c_int {
    guard(ERROR, || {
        slurm::log::init();
        hook().inspect_err(|why| os::say(why)).map_or(ERROR, |()| SUCCESS)
    })
}

/// # Safety
/// Slurm passes its step and an environment array that is the plugin's to change.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpi_p_client_prelaunch(
    step: *const c_void,
    env: *mut *mut *mut c_char,
) -> *mut c_void {
    // SAFETY: the caller's promise.
    let status = run(|| unsafe {
        let mut environment = Environment::new(env).ok_or("Slurm passed no environment")?;
        if unattended::may_attend(NewStep::read_id(step).job) {
            srun::prelaunch(&NewStep::read(step)?, &mut environment)
        } else {
            unattended::hand_over(&mut environment)
        }
    });
    // Any pointer but NULL means success. The state is global, as a step's components share it.
    if status == SUCCESS { NonNull::dangling().as_ptr() } else { null_mut() }
}

/// A result other than 0 becomes `srun`'s exit status.
#[unsafe(no_mangle)]
pub extern "C" fn mpi_p_client_fini(_state: *mut c_void) -> c_int {
    guard(1, srun::finish).into()
}

#[unsafe(no_mangle)]
pub extern "C" fn mpi_p_slurmstepd_prefork(
    _step: *const c_void,
    _env: *mut *mut *mut c_char,
) -> c_int {
    // An error here would drain the node. Each task fails instead, and tells the user.
    guard((), stepd::prepare);
    SUCCESS
}

/// # Safety
/// Slurm passes its task and that task's environment array.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpi_p_slurmstepd_task(
    task: *const c_void,
    env: *mut *mut *mut c_char,
) -> c_int {
    // SAFETY: the caller's promise.
    run(|| unsafe {
        let mut environment = Environment::new(env).ok_or("Slurm passed no environment")?;
        task::attach(&ffi::shim_read_task(task), &mut environment)
    })
}

// brood has no keys in mpi.conf: Slurm's daemons would refuse to start on them once it is removed.

#[unsafe(no_mangle)]
pub extern "C" fn mpi_p_conf_options(_options: *mut c_void, _count: *mut c_int) {}

#[unsafe(no_mangle)]
pub extern "C" fn mpi_p_conf_set(_table: *mut c_void) {}

#[unsafe(no_mangle)]
pub extern "C" fn mpi_p_conf_get() -> *mut c_void {
    null_mut()
}

#[unsafe(no_mangle)]
pub extern "C" fn mpi_p_conf_get_printable() -> *mut c_void {
    null_mut()
}

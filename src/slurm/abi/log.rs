//! Routes the `log` crate into Slurm's log.

use super::library::function;
use log::{Level, LevelFilter, Log, Metadata, Record};
use std::ffi::{CStr, CString, c_char};

struct SlurmLog;

impl Log for SlurmLog {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    /// Slurm's info level reaches users' terminals, so ours is its verbose one.
    fn log(&self, record: &Record) {
        let name = match record.level() {
            Level::Error | Level::Warn => c"slurm_error",
            Level::Info => c"slurm_verbose",
            Level::Debug | Level::Trace => c"slurm_debug",
        };
        write(name, &format!("brood: {}", record.args()));
    }

    fn flush(&self) {}
}

/// Writes through one of Slurm's log functions, such as `slurm_debug2`, if the process has it.
pub fn write(name: &CStr, text: &str) {
    let text = CString::new(text.replace('\0', "\\0")).unwrap_or_default();
    // SAFETY: they all take a format, and this one reads one string.
    unsafe {
        if let Ok(write) = function::<unsafe extern "C" fn(*const c_char, ...)>(name) {
            write(c"%s".as_ptr(), text.as_ptr());
        }
    }
}

/// May be called more than once.
pub fn init() {
    if log::set_logger(&SlurmLog).is_ok() {
        log::set_max_level(LevelFilter::Debug);
    }
}

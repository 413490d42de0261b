//! Routes the `log` crate into Slurm's log.

use log::{Level, LevelFilter, Log, Metadata, Record};
use std::ffi::{CString, c_char};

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
        let text = CString::new(record.args().to_string().replace('\0', " ")).unwrap_or_default();
        // SAFETY: all three take a format, and this one reads one string.
        unsafe {
            if let Ok(write) = super::function::<unsafe extern "C" fn(*const c_char, ...)>(name) {
                write(c"brood: %s".as_ptr(), text.as_ptr());
            }
        }
    }

    fn flush(&self) {}
}

/// May be called more than once.
pub fn init() {
    if log::set_logger(&SlurmLog).is_ok() {
        log::set_max_level(LevelFilter::Debug);
    }
}

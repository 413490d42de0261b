//! The options of the `srun` that this library is loaded into.
//!
//! No public call gives them, but `srun` exports its option set for cli_filter plugins, which read
//! it by name. That takes in its command line and its variables alike.

use super::conf::conf;
use super::library::{function, take};
use crate::sys::c::symbol;
use std::ffi::{OsStr, OsString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStringExt;
use std::ptr::null_mut;
use std::time::Duration;

/// Each option that is set, by its long name.
#[derive(Default)]
pub struct Options(Vec<(String, OsString)>);

/// Whether this process is `srun`, and not another user of Slurm's launch API.
pub fn in_srun() -> bool {
    symbol(c"sropt").is_some()
}

/// How many components the step has.
pub fn components() -> usize {
    // SAFETY: in srun `opt_list` is a list, or NULL for a plain step; this is the function's type.
    let count = unsafe {
        let list = symbol(c"opt_list")
            .filter(|_| in_srun())
            .map(|list| *list.cast::<*mut c_void>().as_ptr());
        let count =
            function::<unsafe extern "C" fn(*mut c_void) -> c_int>(c"slurm_list_count").ok();
        list.filter(|list| !list.is_null()).zip(count).map(|(list, count)| count(list))
    };
    count.unwrap_or(1).max(1) as usize
}

impl Options {
    pub fn read() -> Self {
        type Next = unsafe extern "C" fn(
            *mut c_void,
            *mut *mut c_char,
            *mut *mut c_char,
            *mut usize,
        ) -> bool;
        let mut options = Self::default();
        let Some(set) = symbol(c"opt").filter(|_| in_srun()) else { return options };
        // SAFETY: this is the function's type, `opt` is what it takes, and the strings are ours.
        unsafe {
            let Ok(next) = function::<Next>(c"slurm_option_get_next_set") else { return options };
            let (mut name, mut value, mut cursor) = (null_mut(), null_mut(), 0);
            while next(set.as_ptr(), &raw mut name, &raw mut value, &raw mut cursor) {
                if let (Some(name), Some(value)) = (take(name), take(value)) {
                    let value = OsString::from_vec(value.into_bytes());
                    options.0.push((name.to_string_lossy().into_owned(), value));
                }
            }
        }
        options
    }

    pub fn get(&self, name: &str) -> Option<&OsStr> {
        let (_, value) = self.0.iter().find(|(key, value)| key == name && value != "unset")?;
        Some(value)
    }

    fn number(&self, name: &str) -> Option<u32> {
        self.get(name)?.to_str()?.parse().ok()
    }

    /// What follows `resource` in a list such as `--tres-per-task=cpu=2,gres/gpu:1`.
    pub fn of_resource(&self, option: &str, resource: &str) -> Option<&str> {
        self.get(option)?.to_str()?.split([',', '+']).find_map(|item| {
            let item = item.trim_start_matches("gres/").trim_start_matches("gres:");
            item.strip_prefix(resource)?.strip_prefix([':', '='])
        })
    }

    pub fn cpus_per_task(&self) -> u32 {
        let listed = || self.of_resource("tres-per-task", "cpu")?.parse().ok();
        self.number("cpus-per-task").or_else(listed).unwrap_or(1).max(1)
    }

    /// `--wait`, or the site's `WaitTime`; absent for no limit.
    pub fn wait(&self) -> Option<Duration> {
        let seconds = self.number("wait").or(conf().map(|conf| conf.wait_time.into()))?;
        (seconds > 0).then(|| Duration::from_secs(seconds.into()))
    }
}

//! The options of the `srun` that this library is loaded into.
//!
//! No public call gives them, but `srun` exports its option set for cli_filter plugins, which read
//! it by name. That takes in its command line and its variables alike.

use super::conf::conf;
use super::library::{function, take};
use crate::model::variable;
use crate::sys::{c::symbol, procfs};
use std::ffi::{OsStr, OsString, c_char, c_int, c_void};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::ptr::null_mut;
use std::time::Duration;

/// What a child step takes over from its parent: per-task resources, and where output goes.
const INHERITED: [&str; 14] = [
    "cpus-per-task",
    "threads-per-core",
    "gres",
    "gpus-per-task",
    "gpus-per-node",
    "gpu-bind",
    "gpu-freq",
    "output",
    "error",
    "label",
    "unbuffered",
    "chdir",
    "task-prolog",
    "task-epilog",
];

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

    pub fn cpus_per_task(&self) -> u32 {
        self.number("cpus-per-task").unwrap_or(1).max(1)
    }

    /// `--wait`, or the site's `WaitTime`; absent for no limit.
    pub fn wait(&self) -> Option<Duration> {
        let seconds = self.number("wait").or(conf().map(|conf| conf.wait_time.into()))?;
        (seconds > 0).then(|| Duration::from_secs(seconds.into()))
    }

    /// `--gpus` is a total, which suits no step of another size. If it narrows what the job has,
    /// children get each node's share of it.
    fn gpu_share(&self, nodes: u32) -> Option<OsString> {
        let total = self.get("gpus")?.to_str()?;
        let of_job = procfs::entries("self", "environ").unwrap_or_default();
        let in_job = variable(&of_job, "SLURM_JOB_ID").is_some();
        let is_whole = variable(&of_job, "SLURM_GPUS") == Some(total.as_bytes());
        let others = ["gres", "gpus-per-task", "gpus-per-node"].map(|name| self.get(name));
        if !in_job || is_whole || others.iter().any(Option::is_some) {
            return None;
        }
        let (kind, count) = total.split_at(total.rfind(':').map_or(0, |at| at + 1));
        let share = count.parse::<u32>().ok()?.checked_div(nodes).filter(|&share| share > 0)?;
        Some(format!("--gpus-per-node={kind}{share}").into())
    }

    /// The arguments that give a child `srun` what it inherits from a step on so many nodes.
    pub fn for_child(&self, nodes: u32) -> Vec<OsString> {
        let argument = |name: &str| {
            let (value, mut argument) = (self.get(name)?, OsString::from(format!("--{name}")));
            match name {
                "label" | "unbuffered" => {}
                // Slurm keeps this list in a form that it does not take back.
                "gres" => {
                    let list = value.to_string_lossy().replace("gres:", "").replace("gres/", "");
                    argument.push(format!("={list}"));
                }
                "output" | "error" => {
                    let job = std::env::var_os("SLURM_JOB_NAME").unwrap_or_default();
                    argument.extend([OsStr::new("="), &with_job_name(value, &job)]);
                }
                _ => argument.extend([OsStr::new("="), value]),
            }
            Some(argument)
        };
        INHERITED.into_iter().filter_map(argument).chain(self.gpu_share(nodes)).collect()
    }
}

/// Fills in a file pattern's `%x`, for which a child would put its own name.
fn with_job_name(pattern: &OsStr, job: &OsStr) -> OsString {
    let (mut rest, mut filled) = (pattern.as_bytes(), Vec::new());
    // A backslash anywhere turns Slurm's patterns off.
    if rest.contains(&b'\\') {
        return pattern.into();
    }
    while !rest.is_empty() {
        let (text, used) = match rest {
            [b'%', b'x', ..] => (job.as_bytes(), 2),
            [b'%', b'%', ..] => (&rest[..2], 2),
            _ => (&rest[..1], 1),
        };
        filled.extend(text);
        rest = &rest[used..];
    }
    OsString::from_vec(filled)
}

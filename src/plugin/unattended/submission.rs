//! What the `srun` that submits an unattended step tells that step's hub.

use crate::model::{Pmi, split_pair};
use crate::os::{self, own, procfs};
use crate::plugin::family::Invocation;
use crate::slurm::options::{self, ClientOptions};
use crate::slurm::{self, is_at_least};
use crate::wire;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use std::ops::RangeInclusive;

/// Slurm passes on a variable whose name starts so whatever `--export` says.
pub const VARIABLE: &str = "SLURM_BROOD_SUBMISSION";

/// Linux's limit on one variable, less its name.
const MOST_BYTES: usize = 127 << 10;

/// How the variables start that a hub must have as `srun` found them. A task has the step's values
/// of some, and may lack the others.
const OF_SRUN: [&str; 7] = [
    "BROOD_",
    "SLURM_HET_SIZE=",
    "SLURM_JOB_CPUS_PER_NODE",
    "SLURM_JOB_ID=",
    "SLURM_JOB_NODELIST",
    "SLURM_STEP_ID=",
    "SLURM_TASKS_PER_NODE",
];

#[derive(Serialize, Deserialize)]
pub struct Submission {
    pub invocation: Invocation,
    pub pmi: Pmi,
    pub ports: RangeInclusive<u16>,
    variables: Vec<Bytes>,
}

/// When `srun` loads the MPI plugin, which is after it has read its options.
///
/// # Safety
/// No other thread may be using the environment.
pub unsafe fn announce() {
    if !is_at_least(26, 5) || !options::in_srun() || ClientOptions::read().get("async").is_none() {
        return;
    }
    let text = Submission::of_this_process().map(|submission| submission.to_text());
    match text {
        // SAFETY: the caller's promise.
        Ok(text) if text.len() <= MOST_BYTES => unsafe {
            own::set_variable(VARIABLE, text.as_ref());
        },
        Ok(_) => refuse(&format!(
            "the options and the node list of this step are over the limit of {} KiB for --async",
            MOST_BYTES >> 11
        )),
        Err(why) => refuse(&why),
    }
}

/// There is no step yet.
fn refuse(reason: &str) -> ! {
    os::say(reason);
    own::exit_now(1)
}

fn is_of_srun(entry: &[u8]) -> bool {
    OF_SRUN.iter().any(|start| entry.starts_with(start.as_bytes()))
}

impl Submission {
    pub fn of_this_process() -> Result<Self, String> {
        let site = slurm::site()?;
        let mut variables = procfs::entries("self", "environ").unwrap_or_default();
        variables.retain(|entry| is_of_srun(entry) && split_pair(entry).is_some());
        Ok(Self {
            invocation: Invocation::read(),
            pmi: site.settings()?.pmi.unwrap_or(Pmi::Descriptor),
            ports: site.cluster.ports,
            variables,
        })
    }

    /// The hub's variables, from those of the task that starts it.
    pub fn environment<'a>(&'a self, task: impl Iterator<Item = &'a [u8]>) -> Vec<&'a [u8]> {
        let srun = self.variables.iter().map(|entry| &entry[..]);
        task.filter(|entry| !is_of_srun(entry)).chain(srun).collect()
    }

    pub fn to_text(&self) -> String {
        wire::pack(self).iter().map(|byte| format!("{byte:02x}")).collect()
    }

    pub fn from_text(digits: &str) -> Option<Self> {
        let byte = |pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok();
        wire::unpack(&digits.as_bytes().chunks(2).map(byte).collect::<Option<Vec<_>>>()?).ok()
    }
}

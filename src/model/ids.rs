//! Names of steps and of processes.

use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

/// A Slurm step, which is also one MPI world. In a heterogeneous job, `job` is the leader.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StepId {
    pub job: u32,
    pub step: u32,
}

/// Open MPI 5 keeps 15 bits of the number after the `@` of a namespace, and reserves 0.
const WORLDS_PER_BASE: u32 = 32767;

impl StepId {
    /// The world's name under PMI and PMIx. Open MPI 5 hashes the part before the `@` to 16 bits,
    /// so a job's worlds share that part instead of risking a collision.
    pub fn namespace(self) -> String {
        let (base, number) = (self.step / WORLDS_PER_BASE, self.step % WORLDS_PER_BASE + 1);
        format!("brood-{}-{base}@{number}", self.job)
    }

    /// The reverse of [`StepId::namespace`].
    pub fn from_namespace(name: &[u8]) -> Option<Self> {
        let text = std::str::from_utf8(name).ok()?;
        let (job, rest) = text.strip_prefix("brood-")?.split_once('-')?;
        let (base, number) = rest.split_once('@')?;
        let first = base.parse::<u32>().ok()?.checked_mul(WORLDS_PER_BASE)?;
        let id = Self {
            job: job.parse().ok()?,
            step: first.checked_add(number.parse::<u32>().ok()?.checked_sub(1)?)?,
        };
        (id.namespace() == text).then_some(id)
    }
}

impl fmt::Display for StepId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}", self.job, self.step)
    }
}

impl fmt::Debug for StepId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for StepId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.split_once('.')
            .and_then(|(job, step)| Some(Self { job: job.parse().ok()?, step: step.parse().ok()? }))
            .ok_or_else(|| format!("`{text}` is not a step: write JOB.STEP, as in 1234.0"))
    }
}

/// One rank of one world.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Proc {
    pub world: StepId,
    pub rank: u32,
}

impl fmt::Display for Proc {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "rank {} of step {}", self.rank, self.world)
    }
}

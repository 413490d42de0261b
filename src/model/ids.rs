//! Names of worlds and of processes.

use serde::{Deserialize, Serialize};
use std::fmt;

/// One `MPI_COMM_WORLD`. Its launcher chooses the number, which no other world of the job has.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WorldId {
    pub job: u32,
    pub number: u32,
}

/// Open MPI 5 keeps 15 bits of the number after the `@` of a namespace, and reserves 0.
const WORLDS_PER_BASE: u32 = 32767;

impl WorldId {
    /// The world's name under PMI and PMIx. Open MPI 5 hashes the part before the `@` to 16 bits,
    /// so a job's worlds share that part instead of risking a collision.
    pub fn namespace(self) -> String {
        let (base, number) = (self.number / WORLDS_PER_BASE, self.number % WORLDS_PER_BASE + 1);
        format!("brood-{}-{base}@{number}", self.job)
    }

    /// The reverse of [`WorldId::namespace`].
    pub fn from_namespace(name: &[u8]) -> Option<Self> {
        let text = std::str::from_utf8(name).ok()?;
        let (job, rest) = text.strip_prefix("brood-")?.split_once('-')?;
        let (base, number) = rest.split_once('@')?;
        let first = base.parse::<u32>().ok()?.checked_mul(WORLDS_PER_BASE)?;
        let id = Self {
            job: job.parse().ok()?,
            number: first.checked_add(number.parse::<u32>().ok()?.checked_sub(1)?)?,
        };
        (id.namespace() == text).then_some(id)
    }
}

impl fmt::Display for WorldId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}", self.job, self.number)
    }
}

impl fmt::Debug for WorldId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// One rank of one world.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Proc {
    pub world: WorldId,
    pub rank: u32,
}

impl fmt::Display for Proc {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "rank {} of step {}", self.rank, self.world)
    }
}

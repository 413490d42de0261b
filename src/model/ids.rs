//! Names of worlds and of processes.

use serde::{Deserialize, Serialize};
use std::fmt;

/// One `MPI_COMM_WORLD`: `12.3` if it is a step, and `12.3.1` if it is forked.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WorldId {
    pub job: u32,
    /// Its own step, or the first step of the family that has forked it.
    pub number: u32,
    /// Counts the family's forked worlds from 1.
    pub fork: u32,
}

/// The job of a family that runs outside Slurm, which gives no job this id.
pub const LOCAL_JOB: u32 = 0;

/// Open MPI 5 keeps 15 bits of the number after the `@` of a namespace, and reserves 0.
const WORLDS_PER_BASE: u32 = 32767;

/// The runs that share a step of keepers have numbers from this up, which no job's steps reach.
const FIRST_RUN: u32 = 1_000_000;

/// Stands for a job's pool in the rendezvous. Slurm's special steps have higher numbers.
const POOL: u32 = 0xffff_0000;

impl WorldId {
    /// The first world of the run that comes after `earlier` others in a step of keepers. That of
    /// the first has the step's number, and the millions of the others' count the step from 1.
    pub fn of_run(job: u32, step: u32, earlier: u32) -> Self {
        let later = (step % (POOL / FIRST_RUN - 1) + 1) * FIRST_RUN + earlier % FIRST_RUN;
        Self::of_step(job, if earlier == 0 { step } else { later })
    }

    /// The step that holds the run of this number.
    pub fn step_of_run(number: u32) -> u32 {
        (number / FIRST_RUN).checked_sub(1).unwrap_or(number)
    }

    pub const fn of_pool(job: u32) -> Self {
        Self::of_step(job, POOL)
    }

    /// Whether its family is such a later run, and so has no step of its number.
    pub fn is_of_later_run(self) -> bool {
        self.job != LOCAL_JOB && self.number >= FIRST_RUN
    }

    pub const fn of_step(job: u32, number: u32) -> Self {
        Self { job, number, fork: 0 }
    }

    /// The world's name under PMI and PMIx. Open MPI 5 hashes the part before the `@` to 16 bits,
    /// so a job's steps share that part instead of risking a collision, as do a family's forks.
    pub fn namespace(self) -> String {
        let (family, count) = match self.fork {
            0 => (String::new(), self.number),
            fork => (format!("{}f", self.number), fork),
        };
        let (base, number) = (count / WORLDS_PER_BASE, count % WORLDS_PER_BASE + 1);
        format!("brood-{}-{family}{base}@{number}", self.job)
    }

    /// The reverse of [`WorldId::namespace`].
    pub fn from_namespace(name: &[u8]) -> Option<Self> {
        let text = std::str::from_utf8(name).ok()?;
        let (job, rest) = text.strip_prefix("brood-")?.split_once('-')?;
        let (family, rest) = rest.split_once('f').map_or((None, rest), |(a, b)| (Some(a), b));
        let (base, number) = rest.split_once('@')?;
        let first = base.parse::<u32>().ok()?.checked_mul(WORLDS_PER_BASE)?;
        let count = first.checked_add(number.parse::<u32>().ok()?.checked_sub(1)?)?;
        let job = job.parse().ok()?;
        let id = match family {
            Some(family) => Self { job, number: family.parse().ok()?, fork: count },
            None => Self::of_step(job, count),
        };
        (id.namespace() == text).then_some(id)
    }
}

impl fmt::Display for WorldId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}", self.job, self.number)?;
        if self.fork > 0 { write!(f, ".{}", self.fork) } else { Ok(()) }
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

//! What the controller says of jobs and steps, whether libslurm or a command has asked it.
#![forbid(unsafe_code)]

use crate::model::WorldId;
use std::fmt;

/// A step of a job. The steps of a heterogeneous job go by its first component's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StepId {
    pub job: u32,
    pub step: u32,
}

impl StepId {
    /// The world that a step's tasks make up has the step's number.
    pub fn world(self) -> WorldId {
        WorldId::of_step(self.job, self.step)
    }

    /// The reverse of [`StepId::world`]. For a forked world, it is the first step of its family.
    pub fn of(world: WorldId) -> Self {
        Self { job: world.job, step: world.number }
    }
}

impl fmt::Display for StepId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}", self.job, self.step)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no such job")]
    UnknownJob,
    #[error("{0}")]
    Other(String),
}

impl From<String> for Error {
    fn from(why: String) -> Self {
        Self::Other(why)
    }
}

/// A regular step: not the batch, extern or interactive one, nor one that is still pending.
#[derive(Clone, Debug)]
pub struct StepRecord {
    /// In a heterogeneous job, the job of the component.
    pub id: StepId,
    pub name: String,
    pub owner: u32,
    pub tasks: u32,
    pub nodes: String,
    pub seconds: u64,
    pub srun_host: String,
    pub command_line: String,
}

#[derive(Clone, Debug, Default)]
pub struct JobRecord {
    pub id: u32,
    /// The first component of a heterogeneous job; else `id`.
    pub leader: u32,
    pub owner: u32,
    /// The id of its array, if it is in one.
    pub array: Option<u32>,
    /// Its index in that array; absent for the record of all tasks that are still pending.
    pub task: Option<u32>,
    /// Those pending tasks, as `3-9:2%4`.
    pub pending_tasks: String,
    pub pending: bool,
    pub suspended: bool,
    /// Why it is ending or has ended, to follow the words "job 12".
    pub ending: Option<&'static str>,
    pub finished: bool,
    /// When its time is up, in seconds since 1970.
    pub ends: Option<u64>,
}

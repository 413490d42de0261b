//! What the command line asks a hub, and how anyone who is entitled gets a hub's key.

use crate::model::stacks::Group;
use crate::model::{Key, Protocol, WorldId};
use serde::{Deserialize, Serialize};
use std::time::Duration;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Query {
    Status,
    /// Acts on a step and its descendants.
    Control(WorldId, Verb),
    /// Answered once `step` and its descendants, or else the whole family, have ended, apart
    /// from `except`.
    Wait {
        step: Option<WorldId>,
        except: Option<WorldId>,
    },
    /// Of `step` and its descendants, or else of the whole family. `all` asks for every frame of
    /// every thread.
    Stacks {
        step: Option<WorldId>,
        all: bool,
    },
    /// From a pool that has started on the sender's host. [`Answer::Done`] if the hub will enter.
    EnterPool {
        port: u16,
        key: Key,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verb {
    Signal(i32),
    Suspend,
    Resume,
    Terminate,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Status(Status),
    Done,
    /// The step is not of this family.
    Unknown,
    Refused(String),
    Stacks(Vec<Group>),
}

/// A family as `brood ps` shows it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub steps: Vec<StepStatus>,
    pub hosts: Vec<HostStatus>,
    pub spawns: Vec<SpawnStatus>,
    /// Each published name, with its step.
    pub names: Vec<(String, WorldId)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostStatus {
    pub name: String,
    pub slots: u32,
    pub cpus_per_slot: u32,
    /// How many of them the family's ranks take.
    pub load: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepStatus {
    pub id: WorldId,
    pub parent: Option<WorldId>,
    pub program: String,
    pub ranks: u32,
    pub nodes: Vec<String>,
    pub protocol: Option<Protocol>,
    pub state: State,
    pub age: Duration,
    pub waits: Vec<WaitStatus>,
    /// Its parts that are dead, stopped or cut off, a line each.
    pub problems: Vec<String>,
    /// The ranks that run, on the nodes that have answered.
    pub processes: Vec<RankStatus>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RankStatus {
    pub rank: u32,
    pub pid: i32,
    pub node: String,
    pub cpus: Vec<u32>,
    pub gpus: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    /// A run that is in its pool's queue.
    Waiting,
    Starting,
    Running,
    /// By `brood suspend`.
    Suspended,
    /// Suspended by Slurm.
    Frozen,
    Ending,
    /// Shown only while it has descendants.
    Ended,
    /// No hub speaks for it: another plugin launched it, or its `srun` does not answer.
    Unmanaged,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WaitStatus {
    pub what: String,
    pub missing: Vec<(WorldId, Vec<u32>)>,
    pub age: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SpawnStatus {
    pub parent: WorldId,
    pub program: String,
    pub processes: u32,
    pub age: Duration,
}

/// Asks the hub of the family that began with `root` for its key. Over TCP it travels inside a
/// munge credential that only the job's owner can open.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyRequest {
    /// A job and a step. This must stay the same in every version, so that two can tell that they differ.
    pub root: (u32, u32),
    pub nonce: Key,
}

/// The answer to a [`KeyRequest`], in a credential that only the asker can open.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyReply {
    pub nonce: Key,
    /// The family's key and the hub's port; absent if the asker may not act on the job.
    pub entry: Option<(Key, u16)>,
}

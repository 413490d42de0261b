//! What a job's pool says to its members, its fork servers and other pools, and they to it.

use super::keeper::{Hello, Invitation};
use crate::model::{Key, WorldId};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

/// How a pool is reached. A loopback address stands for the host of whoever tells of it.
pub type Contact = (SocketAddr, Key);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToPool {
    /// A family becomes a member, or tells the id that it has got since.
    Enter(Box<Entry>),
    Update(Box<Update>),
    /// Have keepers forked for a member, on these hosts. [`FromPool::KeepersEnded`] follows.
    Fork {
        component: Option<u32>,
        hosts: Vec<String>,
        assignment: Box<Assignment>,
    },
    /// The member has ended. The pool closes the link, after its step if this was the only run.
    Leave,
    /// For the command line.
    Census,
    /// Another pool of the job has started, and asks whether this one leads.
    Rival {
        port: u16,
        key: Key,
    },
    Hello(Box<ServerHello>),
    /// With what the keeper has said, if it has failed.
    KeeperEnded(OrderId, String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FromPool {
    /// With keepers, if the member has asked for them and may share them.
    Welcome {
        keepers: Option<SharedKeepers>,
        lingers: bool,
    },
    /// The keepers that the member has asked for cannot be started, for this reason.
    Refused(String),
    /// The job's pool is this other one. Absent, for a rival, if it is the sender.
    Refer(Option<Contact>),
    /// To a rival: it comes first.
    Yield,
    Turn(Turn),
    /// The turn has taken too long, and what it has shown may be out of date.
    Revoked,
    /// Some keepers of a [`ToPool::Fork`] will never come. Without `hosts`, all have ended.
    KeepersEnded {
        start: u32,
        hosts: Option<Vec<String>>,
        complaints: String,
    },
    Census(Census),
    /// To a fork server, before all else: what its `srun` was run with.
    Origin(Box<Circumstances>),
    Fork(OrderId, Box<Assignment>),
}

/// A member, by the pool's number for its link, and one of its starts.
pub type OrderId = (u64, u32);

/// Who a member is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// Absent for a run that has yet to get one.
    pub id: Option<WorldId>,
    pub program: String,
    /// Where its hub is.
    pub host: String,
    /// The step that it runs in, unless that lasts as long as the job.
    pub step: Option<u32>,
    /// The number of the world whose rank has started it, if it is nested.
    pub caller: Option<u32>,
    /// False if it only tells what it holds. The pool does not stay for such a member.
    pub is_active: bool,
    pub wants_keepers: Option<Gathering>,
    /// The step of its keepers, once it shares them.
    pub shared_step: Option<u32>,
}

/// The nodes that a run must hear of before it can place its ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gathering {
    /// The run has the number of the first one's step.
    pub components: Vec<Option<u32>>,
    /// Whether it needs all their nodes, or none.
    pub all: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SharedKeepers {
    /// For the run's first world.
    pub id: WorldId,
    pub step: u32,
    pub nodes: Vec<ServerHello>,
}

/// What some ranks have of one host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Holding {
    /// Their slots, in CPUs, as runs differ in how many of those make a slot.
    pub cpus: u32,
    /// The load that the ranks put on each hardware thread that they are bound to, and on each GPU.
    pub threads: BTreeMap<u32, u64>,
    pub gpus: BTreeMap<u32, u64>,
}

/// By the host's name.
pub type Holdings = BTreeMap<String, Holding>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Update {
    /// What the member has now, on the hosts where that has changed.
    pub holdings: Holdings,
    pub stance: Stance,
    /// Each [`Turn`] is ended by exactly one update, whether or not it was revoked.
    pub ends_turn: bool,
}

/// What a member waits for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stance {
    /// It has something to choose that waits for no free slot.
    pub wants_turn: bool,
    /// Its oldest request that does.
    pub need: Option<Need>,
    /// Whether none of its worlds will end before that is met.
    pub is_stuck: bool,
    /// The numbers of its worlds, by which nested runs name their callers.
    pub worlds: Vec<u32>,
}

/// The least that must be free before a request is worth a turn. Only the member knows whether it
/// then fits.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Need {
    /// The member's number for the request.
    pub request: u64,
    pub processes: u32,
    pub cpus: u32,
    pub gpus: u32,
    pub among: Arc<[Room]>,
    /// Whether it may oversubscribe to break a deadlock.
    pub may_be_forced: bool,
}

/// All that a member could have of a host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Room {
    pub host: String,
    pub cpus: u32,
    pub gpus: Vec<u32>,
}

/// While one member has the turn, no other takes anything.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Turn {
    /// What all other members have.
    pub others: Holdings,
    /// The same but for the member's callers, if it is nested.
    pub without_callers: Option<Holdings>,
    pub admission: Admission,
}

/// What a turn means for the requests that wait for free slots.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Admission {
    /// Others come first.
    None,
    #[default]
    IfFree,
    /// Every holder waits, so the oldest request must oversubscribe.
    Forced,
}

/// The job as its pool sees it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Census {
    /// The steps that hold shared keepers.
    pub steps: Vec<u32>,
    /// The runs in those, which the controller does not know.
    pub runs: Vec<RunRecord>,
    /// From the oldest.
    pub queue: Vec<Waiter>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunRecord {
    pub id: WorldId,
    pub program: String,
    pub host: String,
    pub age: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Waiter {
    pub id: WorldId,
    pub program: String,
    pub processes: u32,
    /// False for a run that has not started; true for a spawn.
    pub is_running: bool,
    pub age: Duration,
    pub reason: String,
}

/// A fork server tells of its node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ServerHello {
    /// As a keeper would whose caller has chosen no GPUs.
    pub keeper: Hello,
    /// The variables that name the step's GPUs, for a caller that has.
    pub gpu_variables: BTreeMap<String, String>,
}

/// All that makes a forked keeper one run's own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    pub invitation: Invitation,
    /// Where the run is, unless on the pool's host. The pool fills this in.
    pub launcher: Option<IpAddr>,
    pub circumstances: Circumstances,
}

/// What an `srun` passes on to its tasks.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Circumstances {
    /// As `NAME=value`.
    pub environment: Vec<Bytes>,
    pub directory: Bytes,
    pub umask: u32,
    /// The soft ones, in the order of [`crate::os::rlimits`].
    pub limits: Vec<Option<u64>>,
}

// Environments hold users' secrets.
impl std::fmt::Debug for Circumstances {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} variables", self.environment.len())
    }
}

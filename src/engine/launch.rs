//! What an engine asks of a launcher, and what it hears back. This is all that it knows of Slurm.
//!
//! Each spawn has a launch, which lasts as long as the spawned world does. The step launcher's is a
//! process, and the fork launcher's is a part at each keeper.

use super::placement::Demand;
use crate::model::mpi::Opener;
use crate::model::{Exit, GpuPool, Host, Key, Layout, Proc, Programs, SpawnRequest, WorldId};
use crate::wire::link::Note;
use crate::wire::pool::{Contact, Turn, Update};
use bytes::Bytes;
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

/// The sequence number of a spawn.
pub type SpawnId = u64;

/// Most are methods of [`crate::launch::Launcher`] or [`crate::launch::Allocation`], which describe them.
#[derive(Debug, PartialEq)]
pub enum Command {
    Prepare {
        spawn: SpawnId,
        parent: Option<Proc>,
        request: Box<SpawnRequest>,
    },
    Start {
        spawn: SpawnId,
        launch: Box<Launch>,
    },
    Stop {
        spawn: SpawnId,
        how: Stop,
    },
    Hasten {
        spawn: SpawnId,
    },
    Cancel(WorldId),
    CheckJob,
    FindHubs {
        known: Vec<WorldId>,
        sought: Vec<Sought>,
    },
    Resolve(String),
    /// Enter the pool that has invited the hub. Without one, find or start that of this host.
    EnterPool(Option<Contact>),
    TellPool(Box<Update>),
}

/// A world whose hub is wanted, even if that serves another of the user's jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sought {
    World(WorldId),
    Opener(Opener),
}

/// The ways to end a spawn's process, from the mildest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stop {
    /// It ends its world in good order. It hears this only once it has a world.
    Ask,
    Terminate,
    Kill,
}

impl Stop {
    pub fn harder(self) -> Self {
        if self == Self::Ask { Self::Terminate } else { Self::Kill }
    }
}

/// A world to start.
#[derive(Debug, PartialEq)]
pub struct Launch {
    pub name: String,
    /// The processes of each command.
    pub counts: Vec<u32>,
    /// The host of each rank; empty to let the launcher choose.
    pub hosts: Vec<String>,
    pub components: Components,
    /// The GPUs of each rank, out of those in [`Report::Gpus`].
    pub gpus: Vec<Vec<u32>>,
    pub environment: Vec<Bytes>,
    pub programs: Programs,
    /// Whether it must run on when some of its ranks or nodes are lost.
    pub continues: bool,
    /// As in [`crate::wire::local::HubContact`].
    pub needs_topology: bool,
}

impl Launch {
    /// That of its first host, which for a step is that of all.
    pub fn component(&self) -> Option<u32> {
        self.components.of(self.hosts.first()?)
    }
}

/// The component of a heterogeneous job that each of some hosts is in. Empty in any other job.
#[derive(Debug, Default, PartialEq)]
pub struct Components(pub BTreeMap<String, u32>);

impl Components {
    pub fn of(&self, host: &str) -> Option<u32> {
        self.0.get(host).copied()
    }
}

#[derive(Debug)]
pub enum Report {
    Prepared {
        spawn: SpawnId,
        outcome: Result<(SpawnRequest, Vec<Demand>), String>,
    },
    /// The job's GPUs that children may have on each host. It comes once, if there are any, before
    /// the first spawn is prepared.
    Gpus(Vec<(String, GpuPool)>),
    /// The world has its number and its nodes. Those may join before this is reported.
    Created {
        spawn: SpawnId,
        world: WorldId,
        layout: Layout,
    },
    /// From a world that has a hub of its own: every rank runs its program, or why not.
    Started {
        spawn: SpawnId,
        outcome: Result<(), String>,
    },
    /// A world cannot start in full, for this reason.
    Failed {
        world: WorldId,
        reason: String,
    },
    /// A world's keeper on a host has died, or has fallen silent.
    KeeperLost {
        world: WorldId,
        host: String,
        is_silent: bool,
    },
    /// Slurm has sent this signal to the step that holds the forked worlds.
    Signalled(i32),
    /// The spawn's process has been stopped by a signal, or continued.
    Stopped {
        spawn: SpawnId,
        stopped: bool,
    },
    /// The spawn's process has ended, or never ran. This is its last report.
    Ended {
        spawn: SpawnId,
        end: LaunchEnd,
    },
    /// An entry for the trace.
    Note(Note),
    Job(Result<JobState, String>),
    /// Absent if the search failed, or a hub that was sought cannot be reached.
    Hubs(Option<Vec<(SocketAddr, Key)>>),
    /// A host's name, and the address by which the cluster reaches it, if that is known.
    Resolved(String, Option<IpAddr>),
    Pool(PoolNews),
}

#[derive(Debug)]
pub enum PoolNews {
    /// The family is a member of a pool, which knows nothing yet of what it holds.
    Entered,
    Turn(Turn),
    /// A turn has passed while this process was stopped.
    MissedTurn,
    /// The pool has died or left.
    Lost,
    /// No pool can be had, for this reason.
    Unreachable(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct LaunchEnd {
    pub exit: Exit,
    /// What the process said itself, or why it never ran.
    pub complaints: String,
}

impl LaunchEnd {
    pub fn quiet(exit: Exit) -> Self {
        Self { exit, complaints: String::new() }
    }

    /// Why it ended before its ranks ran, in one line.
    pub fn reason(&self) -> String {
        let lines = self.complaints.lines().map(|line| line.trim_start_matches("srun: "));
        let errors: Vec<_> = lines.map(|line| line.trim_start_matches("error: ")).take(3).collect();
        if errors.is_empty() || matches!(self.exit, Exit::Signal(_)) {
            format!("its srun {}", self.exit)
        } else {
            errors.join("; ")
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum JobState {
    /// With the hosts that it has now.
    Running(Vec<Host>),
    Suspended,
    /// With why, to follow the words "job 12".
    Ending(String),
}

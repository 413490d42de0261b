//! What hubs, node servers and the command line say to each other on authenticated links.

use super::control::{Answer, Query};
use super::keeper::{FromKeeper, ToKeeper};
use super::pool::{FromPool, ToPool};
use crate::model::stacks::Merged;
use crate::model::{
    Binding, Collective, Cpu, Exit, Failure, Kind, Lifetime, Name, Notice, Proc, Programs,
    Protocol, Reply, Request, Settings, WorldId, WorldInfo,
};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

/// Both ends of a link must agree on this. Raise the number after the `/` whenever a message
/// changes within one version of the package.
pub const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "/13");

/// A link, as its owner numbers them: even if it dialled, odd if it accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LinkId(pub u64);

impl LinkId {
    /// A node server's link to its hub.
    pub const HUB: Self = Self(0);

    /// Advances to an unused number of the same kind.
    pub fn advance(&mut self) -> Self {
        self.0 += 2;
        *self
    }
}

/// Why a link has ended.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum LinkEnd {
    /// No connection could be made, for this reason.
    #[error("{0}")]
    Unreachable(String),
    #[error("the connection was not answered in time")]
    Unanswered,
    /// The other host stopped acknowledging what it was sent.
    #[error("it has not answered for a minute")]
    Silent,
    #[error("{0}")]
    Closed(String),
}

/// One node server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NodeId {
    pub world: WorldId,
    pub node: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    /// A node's part of a collective, with those of the nodes below it in the tree.
    Gather {
        what: Collective,
        node: u32,
        part: Contribution,
        /// How many times the sender has had [`Down::Afresh`].
        restarts: u32,
    },
    Release {
        what: Collective,
        outcome: Result<Contribution, Failure>,
    },
    /// A request that a node cannot answer itself.
    Ask {
        sequence: u64,
        rank: u32,
        request: Request,
    },
    Reply {
        sequence: u64,
        reply: Reply,
    },
    /// A message of [`super::modex`].
    Modex(Bytes),
    /// The gets that follow come from the program with this number, as in [`Up::Begins`].
    Program(u32),
    /// Where does this node listen? Answered once it has joined, or never will.
    Locate(NodeId),
    /// A loopback address stands for the sender's host.
    Located(NodeId, Option<SocketAddr>),
    Up(Up),
    Down(Down),
    Mesh(Mesh),
    Query(Query),
    Answer(Answer),
    ToKeeper(ToKeeper),
    FromKeeper(FromKeeper),
    /// The sender's kernel says that both ends are this user's, on loopback. The rest of what is sent
    /// to it need not be encrypted.
    TakesClear,
    ToPool(ToPool),
    FromPool(FromPool),
}

impl Message {
    /// A collective's data, which travels after the rest of its message, so that it need not be
    /// copied for each link.
    pub fn bulk(&self) -> Option<&Bytes> {
        match self {
            Self::Gather { part, .. }
            | Self::Release { outcome: Ok(part), .. }
            | Self::Mesh(Mesh::Part { part, .. }) => Some(&part.data),
            Self::FromKeeper(FromKeeper::Output(_, text)) => Some(text),
            _ => None,
        }
    }

    pub fn bulk_mut(&mut self) -> Option<&mut Bytes> {
        match self {
            Self::Gather { part, .. }
            | Self::Release { outcome: Ok(part), .. }
            | Self::Mesh(Mesh::Part { part, .. }) => Some(&mut part.data),
            Self::FromKeeper(FromKeeper::Output(_, text)) => Some(text),
            _ => None,
        }
    }
}

/// The address in a [`Message::Located`] that came from `sender`.
pub fn as_seen_from(sender: IpAddr, address: SocketAddr) -> SocketAddr {
    if address.ip().is_loopback() { SocketAddr::new(sender, address.port()) } else { address }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Contribution {
    pub data: Bytes,
    /// Under PMIx, how much of that is from each node that has any.
    pub lengths: Vec<u32>,
    /// Set by the hub: a number that no other collective has.
    pub context: u64,
    /// Whether all who wait for it will give up by themselves.
    pub bounded: bool,
}

/// How far a rank has come with its protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    Silent,
    Active,
    Finalized,
}

/// From a node server to its hub.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Up {
    /// A node is known by any of its ranks.
    Join {
        proc: Proc,
        port: u16,
        hostname: String,
        /// Whether its slurmstepd lets the server say goodbye, as it does with the SPANK hooks.
        orderly: bool,
        /// The job's CPUs on the node, if the world is spawned.
        cpus: Vec<Cpu>,
    },
    /// How Slurm has bound some of the node's tasks, and the step's GPUs there. It is not sent if
    /// there is nothing to say.
    Bound {
        tasks: Vec<(u32, Binding)>,
        gpus: Vec<u32>,
    },
    /// From a task, in place of a join: it cannot start, for this reason. The hub then closes the
    /// link.
    Unserved {
        world: WorldId,
        reason: String,
        /// What the site's hooks have to say about that.
        remarks: String,
    },
    /// Every rank of the node runs its spawned program.
    Started,
    /// A rank has begun to use a protocol, when none on the node was using one.
    Speaks(Protocol),
    /// Every rank of the node has finalized or ended.
    Settled {
        epoch: u64,
    },
    /// `epoch` counts the world's collectives that the node had seen through.
    Gone {
        rank: u32,
        exit: Exit,
        phase: Phase,
        epoch: u64,
    },
    /// A task's program has initialised. `number` counts the task's programs from 1, and one is
    /// `wrapped` if it is not the task itself. It is not sent for a first one that is not wrapped.
    Begins {
        rank: u32,
        number: u32,
        wrapped: bool,
    },
    /// A wrapped program has ended without finalizing, and its task runs on.
    Interrupted {
        rank: u32,
        exit: Exit,
        epoch: u64,
    },
    /// Under `OnFailure=continue`: ranks wait for one of their own node that has ended.
    Missed {
        rank: u32,
        kind: Kind,
    },
    /// After [`Down::Watch`]: a rank waits in the world's collective that follows `epoch`.
    Waiting {
        epoch: u64,
    },
    /// Every rank of the node has ended, and so does the server.
    Done,
    Abort {
        rank: u32,
        code: Option<i32>,
        message: Bytes,
    },
    /// The world cannot go on, for this reason.
    Fail(String),
    /// It cannot go on without this other node, which it has not reached.
    Unreachable {
        node: u32,
        reason: String,
    },
    /// The tasks' parent has died. The server kills its ranks and leaves.
    StepdDied,
    KeeperDied,
    /// A line for the user, unless there has been one on the same topic.
    Warn {
        topic: String,
        line: String,
    },
    /// A line for Slurm's log.
    Log(String),
    Describe(WorldId),
    /// Slurm is suspending the step, or has resumed it.
    Frozen(bool),
    /// Slurm has sent the step SIGTERM, as it does before it ends a job.
    Warned,
    Obeyed {
        sequence: u64,
        findings: Findings,
    },
    Trace(Note),
    /// Answers [`Down::CheckDeaths`].
    DeathsChecked(u64),
}

/// One entry of a trace.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Note {
    /// The wall-clock time; absent for when it is written.
    pub micros: Option<u64>,
    pub proc: Proc,
    pub edge: Edge,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Edge {
    Request,
    Reply,
    Moment,
}

/// A node's answer to [`Order::Inspect`] or [`Order::Stacks`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Findings {
    pub waits: Vec<Wait>,
    /// The ranks that have not initialised.
    pub silent: Vec<u32>,
    /// Lines for the user.
    pub problems: Vec<String>,
    pub tasks: Vec<Task>,
    pub stacks: Merged,
}

/// A task that runs, and the CPUs that it may run on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub rank: u32,
    pub pid: i32,
    pub cpus: Vec<u32>,
    pub executable: Bytes,
}

/// An unfinished collective on one node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    pub what: Collective,
    pub arrived: Vec<u32>,
    pub age: Duration,
}

/// From the hub to a node server.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Down {
    Welcome(Box<Welcome>),
    Described(WorldId, Option<Arc<WorldInfo>>),
    /// A world that was described has ended.
    Forget(WorldId),
    /// A rank of the world has ended: say when one waits for it.
    Watch,
    /// Stop or restart the clock of deadlines.
    Pause(bool),
    /// Answered with [`Up::Obeyed`] once it is done.
    Order {
        sequence: u64,
        order: Order,
    },
    /// End every rank, after telling PMIx clients who was lost.
    Kill {
        lost: Option<Proc>,
    },
    /// Likewise, but only the program with this number, and not its wrapper.
    KillProgram {
        number: u32,
        lost: Option<Proc>,
    },
    Dead(Deaths),
    /// After a failure, every rank is through. The next programs may begin, without these ranks,
    /// whose tasks have ended.
    Afresh {
        dead: Vec<u32>,
    },
    Notice(Notice),
    /// Answered once every task that is dying now has been reported.
    CheckDeaths(u64),
}

/// Ranks that no one must wait for any more.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Deaths {
    pub world: WorldId,
    pub ranks: Vec<u32>,
    /// How many collectives of their whole world they have all seen through.
    pub epoch: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Order {
    /// To the tasks alone.
    Signal(i32),
    /// To the tasks and all their subprocesses, as `srun` passes a signal on.
    Forward(i32),
    Suspend,
    Resume,
    Inspect,
    /// With whether every frame of every thread is wanted.
    Stacks {
        all: bool,
    },
}

/// The hub's answer to [`Up::Join`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Welcome {
    pub world: Arc<WorldInfo>,
    pub node: u32,
    pub universe: u32,
    /// The first rank and the `MPI_APPNUM` of each run of ranks, ascending.
    pub apps: Arc<[(u32, u32)]>,
    pub spawned: Option<Arc<Programs>>,
    /// What the hub has chosen for each of the node's ranks in turn, if it chooses.
    pub bindings: Vec<Binding>,
    /// For each of them, a number that no other rank of the family has on the host.
    pub node_ranks: Vec<u32>,
    /// Whether the family now has more ranks on the host than the job has CPUs.
    pub oversubscribed: bool,
    pub settings: Settings,
}

impl Welcome {
    pub fn has_one_program(&self) -> bool {
        self.runs().all(|(_, appnum)| appnum == 0)
    }

    pub fn appnum(&self, rank: u32) -> u32 {
        let runs = self.apps.partition_point(|&(first, _)| first <= rank);
        runs.checked_sub(1).map_or(0, |run| self.apps[run].1)
    }

    /// Each run of ranks, with its `MPI_APPNUM`.
    pub fn runs(&self) -> impl Iterator<Item = (Range<u32>, u32)> {
        let (first, rest) = self.apps.split_first().unwrap_or((&(0, 0), &[]));
        let ends = rest.iter().map(|&(first, _)| first).chain([self.world.layout.size()]);
        [first].into_iter().chain(rest).zip(ends).map(|(&(first, app), end)| (first..end, app))
    }

    /// How many lower ranks run the same program.
    pub fn app_rank(&self, rank: u32) -> u32 {
        let appnum = self.appnum(rank);
        let own = self.runs().filter(|&(_, other)| other == appnum);
        own.map(|(ranks, _)| ranks.end.min(rank).saturating_sub(ranks.start)).sum()
    }

    pub fn parent(&self) -> Option<Proc> {
        self.spawned.as_ref()?.parent
    }
}

/// Between the hubs of steps that were started apart. A hub is known by its first step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Mesh {
    Hello(WorldId),
    World(Arc<WorldInfo>),
    Ended(WorldId),
    Publish(Name, Lifetime),
    Withdraw(Name),
    /// Once the pong is back, all that the other hub knew before has arrived. The number names
    /// the link that the ping went on, as the pong may come on another.
    Ping(u64),
    Pong(u64),
    /// One hub's part of a collective among `hubs`.
    Part {
        what: Collective,
        hubs: Vec<WorldId>,
        part: Contribution,
    },
    Connect {
        worlds: [WorldId; 2],
        on: bool,
    },
    /// A world that is connected to `world` has failed.
    Fail {
        world: WorldId,
        reason: String,
        status: u8,
    },
    /// With the worlds that must be told.
    Dead(Deaths, Vec<WorldId>),
    Notice(Notice),
}

//! What a hub decides for one world and all that it spawns.
//!
//! [`Hub`] only routes. It hands each event to the parts, which own their state. What one part finds
//! and others must act on, it posts to one queue, which [`Hub::advance`] drains.
//!
//! | Part | Job |
//! |---|---|
//! | `context` | The timers, the queue of posts and the queue of actions |
//! | `job` | Whether the job runs, is suspended or is ending |
//! | `spawns`, `death_checks` | From a request to a world; whether a slot is about to come free for it |
//! | `sharing`, `admission` | The family's part in its job's pool; whether a request gets its slots now |
//! | `world`, with `roster`, `bindings`, `departures` | One world's life; its nodes, its cores and GPUs, its ranks that have ended |
//! | `worlds`, `early` | All worlds, and how they are related; the nodes that have come before theirs |
//! | `exchange`, with `mesh`, `directory`, `collectives`, `addresses` | What passes between worlds: the job's other hubs, names, collectives, addresses |
//! | `symptom`, `policy`, `failures` | What has gone wrong; who ends for it; what is yet to be decided |
//! | `log`, `report` | What has happened; the user's lines and the exit status |
//! | `signals` | The signals of the hub's own process, and the grace period |
//! | `status`, `stacks`, `orders` | What the command line asks |
//!
//! The routing itself is in `routing`, with a file for each source of events.

mod addresses;
mod admission;
mod bindings;
mod collectives;
mod context;
mod death_checks;
mod departures;
mod directory;
mod early;
mod exchange;
mod failures;
mod job;
mod log;
mod mesh;
mod orders;
mod policy;
mod report;
mod roster;
mod routing;
mod sharing;
mod signals;
pub mod spawns;
mod stacks;
mod status;
mod symptom;
mod world;
mod worlds;

pub use context::{Context, Post, Timer};
pub use job::Job;
pub use report::{FinalStatus, KILLED};
pub use routing::Hub;
pub use sharing::Sharing;
pub use signals::{Signal, Source};
pub use status::Process;
pub use world::Description;

use super::launch::{Command, Report};
use super::placement::{Demand, Slots};
use crate::model::placement::Policy;
use crate::model::{Key, Layout, Settings, SpawnRequest, WorldId};
use crate::wire::link::{LinkEnd, LinkId, Message, Note};
use bytes::Bytes;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

pub const TIMED_OUT: &str = "the time of --timeout is up";

/// The world that a family begins with, and what the family may use.
pub struct HubSetup {
    pub id: WorldId,
    pub first: First,
    pub slots: Slots,
    pub descriptors: spawns::Descriptors,
    pub settings: Settings,
    pub key: Key,
}

/// How the first world comes to be.
pub enum First {
    /// The hub's own process sees to it, and to [`Event::RootEnded`].
    Launched(Layout, Box<Description>),
    /// As any other does. `home` is the index of the hub's own host.
    Spawn { request: Box<SpawnRequest>, demands: Vec<Demand>, placement: Box<Policy>, home: usize },
}

/// How a family has ended.
#[derive(Clone, Debug, PartialEq)]
pub struct Summary {
    pub status: FinalStatus,
    /// A line for the user, unless the first step turns out to have been killed.
    pub unless_killed: Option<String>,
    /// How long its last output may wait for a reader. Absent for as long as there is one.
    pub output_time: Option<Duration>,
}

#[derive(Debug)]
pub enum Event {
    /// With the address that the link comes from.
    Message(LinkId, IpAddr, Message),
    Closed(LinkId, LinkEnd),
    Launcher(Report),
    /// The first world's launch has ended. Its descendants get `wait` more, or for ever.
    RootEnded {
        wait: Option<Duration>,
    },
    Signalled(Signal),
    /// Ctrl-Z. With the signal for [`Action::Stop`].
    Suspend(i32),
    Resume,
    TimedOut,
    /// The job is about to reach its time limit, and the user wants its stacks.
    TimeIsShort,
    /// A node, of a world that cannot be told, was turned away for this reason.
    Refused(String),
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Send(LinkId, Message),
    Dial {
        link: LinkId,
        address: SocketAddr,
        key: Key,
    },
    Close(LinkId),
    Launcher(Command),
    /// One line for the user, without its `brood:`.
    Say(String),
    /// Another program's text for the user.
    Print {
        text: Bytes,
        stdout: bool,
    },
    /// A line for `srun -v`.
    Log(String),
    Trace(Note),
    /// Tell the C program that launched the first world whether it runs.
    Started(Result<(), String>),
    /// The family has begun to wait for free slots, or has ceased to.
    Queued(bool),
    /// Show a parallel debugger the first world of `brood run`, before any action that follows.
    Publish(Vec<Process>),
    /// Stop this process with this signal, and tell of [`Event::Resume`] when it goes on.
    Stop(i32),
    /// The first world cannot be ended: leave `srun` at once, with this status.
    Abandon(u8),
}

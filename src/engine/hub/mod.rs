//! What a hub decides for one world and all that it spawns.
//!
//! [`Hub`] only routes: it hands each event to the parts, which own their state. A part uses only
//! those above it in this table.
//!
//! | Part | Job |
//! |---|---|
//! | `context` | The timer table and the queue of actions |
//! | `job` | Whether the job runs, is suspended or is ending |
//! | `addresses` | Where nodes reach each other |
//! | `roster`, `bindings`, `departures`, `world` | One world: its nodes, its cores and GPUs, its ranks that have ended, and its life |
//! | `worlds` | All worlds, and how they are related |
//! | `spawns`, `roll_calls` | From a request to a running child; whether a slot is about to come free for it |
//! | `mesh` | The hubs of the job's other steps |
//! | `directory`, `collectives` | Publish and lookup; the collectives that no one tree can finish |
//! | `symptom`, `policy`, `diagnosis`, `failures` | What has gone wrong, who ends for it, and why |
//! | `account`, `inquests` | The user's lines and exit status; the lines that wait for the last reports |
//! | `status`, `stacks`, `orders` | What the command line asks |
//!
//! The routing itself is in `routing`, with a file for each source of events.

mod account;
mod addresses;
mod bindings;
mod collectives;
mod context;
mod departures;
mod diagnosis;
mod directory;
mod failures;
mod inquests;
mod job;
mod mesh;
mod orders;
mod policy;
mod roll_calls;
mod roster;
mod routing;
pub mod spawns;
mod stacks;
mod status;
mod symptom;
mod world;
mod worlds;

pub use account::{FinalStatus, Summary};
pub use context::{Context, Timer};
pub use job::Job;
pub use routing::Hub;
pub use world::Description;

use super::launch::{Command, Report};
use super::placement::Slots;
use crate::model::{Key, Layout, Settings, WorldId};
use crate::wire::link::{LinkEnd, LinkId, Message, Note};
use bytes::Bytes;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

/// The world that a family begins with, and what the family may use.
pub struct Setup {
    pub id: WorldId,
    pub layout: Layout,
    pub description: Description,
    pub slots: Slots,
    pub descriptors: spawns::Descriptors,
    pub settings: Settings,
    pub key: Key,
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
    /// The family must end, for this reason and with this status.
    Interrupted(String, u8),
    /// `brood run` has had this signal.
    Signalled(i32),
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
    /// Nothing is left to do.
    Finish(Summary),
    /// The first world cannot be ended: leave `srun` at once, with this status.
    Abandon(u8),
}

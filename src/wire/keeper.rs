//! What the fork launcher and its keepers say to each other.

use super::local::HubContact;
use crate::model::output::{Heading, OutputRules, Target};
use crate::model::{Exit, Grace, Key, Layout, Proctrack, WorldId};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// Carries an [`Invitation`]. The standard input would not do: `srun` holds that back until the
/// slowest node has started.
pub const INVITATION_VARIABLE: &str = "SLURM_BROOD_KEEPER";

/// What a keeper needs to reach its launcher.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Invitation {
    /// Where the launcher listens.
    pub port: u16,
    pub key: Key,
    /// Which of the launcher's starts this is.
    pub start: u32,
    /// Absent if the keeper is no task of Slurm's, but the launcher's own child.
    pub proctrack: Option<Proctrack>,
    /// If so, the process is to be the pool's fork server.
    pub is_from_pool: bool,
}

impl Invitation {
    pub fn in_step(&self) -> bool {
        self.proctrack.is_some()
    }

    pub fn to_text(self) -> String {
        let Self { port, key, start, proctrack, is_from_pool } = self;
        let proctrack = proctrack.map_or("", Proctrack::name);
        format!("{port}:{start}:{proctrack}:{}:{is_from_pool}", key.to_text())
    }

    pub fn from_text(text: &str) -> Option<Self> {
        let mut fields = text.split(':');
        Some(Self {
            port: fields.next()?.parse().ok()?,
            start: fields.next()?.parse().ok()?,
            proctrack: Some(fields.next()?).filter(|name| !name.is_empty()).map(Proctrack::parse),
            key: Key::from_text(fields.next()?)?,
            is_from_pool: fields.next() == Some("true"),
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToKeeper {
    Start(Box<Part>),
    /// A world is being killed, so nothing must hold up its end.
    Hasten(WorldId),
    /// Kill a world without the help of its node server.
    Kill(WorldId),
    /// This much output has been written, or could not be, as its target is closed.
    Written {
        length: usize,
        closed: Option<Target>,
    },
    /// For the ranks that read the standard input. Empty at its end.
    Input(Bytes),
}

/// One node's share of a world.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub contact: HubContact,
    pub layout: Layout,
    pub node: u32,
    /// Only a world that has no parent gets the standard input.
    pub has_parent: bool,
    /// Whether its programs are started by a shell, as those in a container are.
    pub by_shell: bool,
    /// Their [digest](crate::model::Programs::digest).
    pub commands: u64,
    /// As `NAME=value`.
    pub environment: Vec<Bytes>,
    pub output: OutputRules,
    pub grace: Grace,
}

impl Part {
    pub fn takes_input(&self) -> bool {
        !self.has_parent && self.output.input.are_on(&self.layout, self.node)
    }
}

// Environments hold users' secrets.
impl std::fmt::Debug for Part {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "node {} of {}", self.node, self.contact.world)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FromKeeper {
    Hello(Hello),
    Output(Heading, Bytes),
    /// The last [`ToKeeper::Input`] has gone to its ranks.
    InputTaken,
    /// None of them reads any more.
    InputClosed,
    /// Slurm has sent the keepers' step this signal.
    Signalled(i32),
    /// A line for the user, who needs it from only one keeper.
    Remark(String),
    /// Some output will never arrive, for this reason.
    LostOutput(String),
    /// A part cannot start in full, for this reason.
    Refused(WorldId, String),
    /// A part's processes and files are gone, and its output is sent. With the ranks that failed.
    Ended(WorldId, Vec<(u32, Exit)>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    /// As in its [`Invitation`].
    pub start: u32,
    pub host: String,
    /// The number of its step, and all the nodes of that as Slurm lists them.
    pub step: Option<(u32, String)>,
    /// The step's CPUs and GPUs there.
    pub cpus: u32,
    pub gpus: Vec<u32>,
    /// Where those CPUs lie. A keeper outside a step does not say.
    pub topology: Vec<crate::model::Cpu>,
}

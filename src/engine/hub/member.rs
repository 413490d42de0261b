//! What the hub knows of one world of its family.

use crate::model::{Exit, Proc, Programs, Protocol, Time, WorldId, WorldInfo};
use crate::wire::link::LinkId;
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

pub struct Member {
    pub world: Arc<WorldInfo>,
    pub parent: Option<WorldId>,
    pub program: String,
    pub born: Time,
    pub apps: Arc<[(u32, u32)]>,
    pub spawned: Option<Arc<Programs>>,
    pub nodes: Vec<Node>,
    /// How many nodes have yet to join, to start their programs, to settle and to close.
    pub unjoined: usize,
    pub unstarted: usize,
    pub unsettled: usize,
    pub linked: usize,
    /// When all nodes must have joined; set once a rank depends on it.
    pub join_by: Option<Time>,
    /// The spawn that is not yet answered.
    pub spawn: Option<u64>,
    /// Whether its parent waits for every rank to connect.
    pub awaited: bool,
    pub protocol: Option<Protocol>,
    /// The worlds, of any hub, that fail with it.
    pub connected: BTreeSet<WorldId>,
    /// Nodes of other worlds that must be told of its end.
    pub known_to: BTreeSet<LinkId>,
    pub gone: BTreeMap<u32, Exit>,
    /// The first rank that ended without having spoken.
    pub gone_silent: Option<u32>,
    /// The least epoch at which a rank ended, with that rank, and the greatest at which one waits.
    pub gone_epoch: Option<(u64, u32)>,
    pub waiting_epoch: Option<u64>,
    pub suspended: bool,
    pub frozen: bool,
    /// The last signal that `brood signal` sent it.
    pub signalled: Option<i32>,
    /// Whether it is being ended for a reason that has been given.
    pub ending: bool,
    /// When to take the next harder measure to end it.
    pub escalation: Option<(Time, Measure)>,
    pub ended: Option<Ended>,
    /// A host whose server vanished when its ranks had no use for it.
    pub vanished: Option<String>,
    pub concluded: bool,
}

/// What a world is to be, before it has a step.
pub struct Charter {
    pub program: String,
    /// As in [`crate::wire::link::Welcome::apps`].
    pub apps: Vec<(u32, u32)>,
    /// Absent unless it is spawned, by a rank or by a C program.
    pub spawned: Option<Programs>,
}

/// What is tried when a world's node servers have not ended it.
#[derive(Clone, Copy)]
pub enum Measure {
    Cancel,
    /// Its `srun` is killed, or for the first step abandoned.
    DropSrun,
}

/// The end of a world's `srun`.
pub struct Ended {
    pub exit: Exit,
    /// What `srun` said itself.
    pub complaints: String,
    /// Until when the world's nodes are listened to.
    pub linger: Option<Time>,
}

#[derive(Default)]
pub struct Node {
    pub state: NodeState,
    /// Its index in the allocation, and how many slots it still holds there.
    pub host: Option<usize>,
    pub held: u32,
    /// Whether its ranks have all finalized or ended.
    pub settled: bool,
    pub idle: Idle,
    /// Links that have asked where it listens.
    pub seekers: Vec<LinkId>,
}

/// Whether a node's ranks can do without their server.
#[derive(Clone, Copy, Default)]
pub enum Idle {
    #[default]
    Silent,
    No,
    Finalized {
        epoch: u64,
    },
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum NodeState {
    #[default]
    Expected,
    Joined(LinkId, SocketAddr),
    Done,
    Lost,
}

impl Member {
    pub fn new(world: Arc<WorldInfo>, nodes: Vec<Node>, charter: Charter, born: Time) -> Self {
        let Charter { program, apps, spawned } = charter;
        Self {
            world,
            parent: spawned.as_ref().and_then(|spawned| Some(spawned.parent?.world)),
            program,
            born,
            apps: apps.into(),
            unjoined: nodes.len(),
            unstarted: if spawned.is_some() { nodes.len() } else { 0 },
            unsettled: nodes.len(),
            linked: 0,
            spawned: spawned.map(Arc::new),
            nodes,
            join_by: None,
            spawn: None,
            awaited: false,
            protocol: None,
            connected: BTreeSet::new(),
            known_to: BTreeSet::new(),
            gone: BTreeMap::new(),
            gone_silent: None,
            gone_epoch: None,
            waiting_epoch: None,
            suspended: false,
            frozen: false,
            signalled: None,
            ending: false,
            escalation: None,
            ended: None,
            vanished: None,
            concluded: false,
        }
    }

    /// Whether its nodes report ranks that wait.
    pub fn is_watched(&self) -> bool {
        self.protocol.is_some() && !self.gone.is_empty()
    }

    pub fn links(&self) -> impl Iterator<Item = LinkId> {
        self.nodes.iter().filter_map(|node| match node.state {
            NodeState::Joined(link, _) => Some(link),
            _ => None,
        })
    }

    /// Whether its ranks may be running, and are meant to.
    pub fn is_live(&self) -> bool {
        !self.ending && self.is_running()
    }

    /// Whether its `srun` still waits for its step.
    pub fn is_running(&self) -> bool {
        self.ended.is_none()
    }

    /// Whether it was spawned, and some rank has yet to exec its program.
    pub fn is_unstarted(&self) -> bool {
        self.unstarted > 0
    }

    /// Whether its step has ended and all its nodes have been heard out.
    pub fn is_over(&self) -> bool {
        self.ended.is_some() && self.linked == 0
    }

    /// Whether it has ranks that may be waiting for another's.
    pub fn is_needy(&self) -> bool {
        !self.ending && self.unsettled > 0 && (self.protocol.is_some() || self.awaited)
    }

    /// The status of its `srun`, if that is a child's and has ended.
    pub fn status(&self) -> u8 {
        self.ended.as_ref().map_or(0, |ended| ended.exit.status())
    }

    pub fn has_lost_node(&self) -> bool {
        self.nodes.iter().any(|node| node.state == NodeState::Lost)
    }

    pub fn is_pmix(&self) -> bool {
        self.protocol == Some(Protocol::Pmix)
    }

    pub fn is_starting(&self) -> bool {
        self.unjoined > 0 || self.unstarted > 0
    }

    pub fn end_deadlines(&self) -> [Option<Time>; 2] {
        [self.escalation.map(|(time, _)| time), self.ended.as_ref().and_then(|ended| ended.linger)]
    }

    /// `rank 3 of step 12.0 on n2`.
    pub fn name_rank(&self, rank: u32) -> String {
        let WorldInfo { id, layout, .. } = &*self.world;
        let host = layout.node_of(rank).map(|node| layout.name(node)).unwrap_or_default();
        format!("{} on {host}", Proc { world: *id, rank })
    }
}

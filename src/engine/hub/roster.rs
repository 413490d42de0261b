//! The nodes of one world: which have joined, what their ranks are doing, and the slots they hold.

use super::context::Context;
use crate::engine::placement::Slots;
use crate::model::{Layout, WorldId};
use crate::wire::link::{LinkId, Message, NodeId};
use std::net::SocketAddr;

pub struct Roster {
    world: WorldId,
    nodes: Vec<Node>,
    /// How many nodes have yet to join, are joined now, and are not through.
    expected: usize,
    joined: usize,
    unfinished: usize,
    /// How many have yet to exec their programs, if the world is spawned.
    unstarted: usize,
    /// Whether Slurm has suspended them.
    is_frozen: bool,
}

struct Node {
    presence: Presence,
    usage: Usage,
    /// Whether its slurmstepd lets the server say goodbye. If not, a closed link proves little.
    orderly: bool,
    /// Its index in the allocation, and how many slots it still holds there.
    host: Option<usize>,
    held: u32,
    /// Links that have asked where it listens.
    seekers: Vec<LinkId>,
}

#[derive(Clone, Copy, PartialEq)]
enum Presence {
    Expected,
    Joined(LinkId, SocketAddr),
    Done,
    /// Its server went without a goodbye, but had told of all its ranks.
    Vanished,
    Lost(Loss),
}

/// How a node left without saying goodbye.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Loss {
    /// Its server's link closed.
    Server,
    /// Its host stopped answering.
    CutOff,
    /// The parent of its tasks died.
    Stepd,
    Keeper,
}

/// Whether a node's ranks need their server.
#[derive(Clone, Copy, PartialEq)]
pub enum Usage {
    Unused,
    InUse,
    /// All have finalized or ended, after this many collectives of the whole world.
    Through {
        epoch: u64,
    },
}

impl Roster {
    /// Takes a slot for each rank.
    pub fn new(world: WorldId, layout: &Layout, slots: &mut Slots) -> Self {
        let node = |(index, held): (u32, u32)| {
            let host = slots.find(&layout.name(index));
            if let Some(host) = host {
                slots.take(host, held);
            }
            let (presence, usage) = (Presence::Expected, Usage::Unused);
            Node { presence, usage, orderly: false, host, held, seekers: Vec::new() }
        };
        let nodes: Vec<_> = (0..).zip(layout.ranks_per_node()).map(node).collect();
        let all = nodes.len();
        Self {
            world,
            nodes,
            expected: all,
            joined: 0,
            unfinished: all,
            unstarted: all,
            is_frozen: false,
        }
    }

    /// False unless the node was expected.
    pub fn join(
        &mut self,
        node: u32,
        (link, address): (LinkId, SocketAddr),
        orderly: bool,
    ) -> bool {
        let state = &mut self.nodes[node as usize];
        if state.presence != Presence::Expected {
            return false;
        }
        (state.presence, state.orderly) = (Presence::Joined(link, address), orderly);
        self.expected -= 1;
        self.joined += 1;
        true
    }

    /// A node has left: in good order, unless there is a `loss`. Gives its link, if it had one.
    pub fn leave(&mut self, node: u32, loss: Option<Loss>) -> Option<LinkId> {
        let presence = &mut self.nodes[node as usize].presence;
        match std::mem::replace(presence, loss.map_or(Presence::Done, Presence::Lost)) {
            Presence::Joined(link, _) => {
                self.joined -= 1;
                return Some(link);
            }
            Presence::Expected => self.expected -= 1,
            Presence::Done | Presence::Vanished | Presence::Lost(_) => {}
        }
        None
    }

    pub fn mark_vanished(&mut self, node: u32) {
        self.nodes[node as usize].presence = Presence::Vanished;
    }

    /// A node that has vanished, once all the others have left too. If the launch does not end now,
    /// that node's slurmstepd has died as well.
    pub fn last_vanished(&self) -> Option<u32> {
        let has_vanished = |node: &Node| node.presence == Presence::Vanished && node.orderly;
        let all_have_left = self.expected == 0 && self.joined == 0;
        all_have_left
            .then(|| self.nodes.iter().position(has_vanished))
            .flatten()
            .map(|node| node as u32)
    }

    /// A node has exec'd its programs. True if it is the last.
    pub fn count_started(&mut self) -> bool {
        self.unstarted = self.unstarted.saturating_sub(1);
        self.unstarted == 0
    }

    pub fn set_frozen(&mut self, is_frozen: bool) {
        self.is_frozen = is_frozen;
    }

    pub fn is_frozen(&self) -> bool {
        self.is_frozen
    }

    /// The world has ended, so no node holds a slot or will join.
    pub fn close(&mut self, cx: &mut Context, slots: &mut Slots) {
        for node in 0..self.nodes.len() as u32 {
            self.release(slots, node, u32::MAX);
            for seeker in self.take_seekers(node) {
                cx.send(seeker, Message::Located(NodeId { world: self.world, node }, None));
            }
            self.nodes[node as usize].presence = Presence::Done;
        }
        (self.expected, self.unfinished) = (0, 0);
    }

    /// Where a node has joined from. Otherwise `seeker` is told that it is gone, or noted until it
    /// joins.
    pub fn locate(&mut self, cx: &mut Context, seeker: LinkId, id: NodeId) -> Option<SocketAddr> {
        match self.nodes.get_mut(id.node as usize) {
            Some(Node { presence: Presence::Joined(_, address), .. }) => return Some(*address),
            Some(Node { presence: Presence::Expected, seekers, .. }) => seekers.push(seeker),
            _ => cx.send(seeker, Message::Located(id, None)),
        }
        None
    }

    pub fn take_seekers(&mut self, node: u32) -> Vec<LinkId> {
        std::mem::take(&mut self.nodes[node as usize].seekers)
    }

    pub fn usage(&self, node: u32) -> Usage {
        self.nodes[node as usize].usage
    }

    pub fn set_usage(&mut self, node: u32, usage: Usage) {
        let unfinished = |usage| usize::from(!matches!(usage, Usage::Through { .. }));
        let before = std::mem::replace(&mut self.nodes[node as usize].usage, usage);
        self.unfinished = self.unfinished + unfinished(usage) - unfinished(before);
    }

    /// Gives back up to `most` of a node's slots.
    pub fn release(&mut self, slots: &mut Slots, node: u32, most: u32) {
        let node = &mut self.nodes[node as usize];
        let count = node.held.min(most);
        node.held -= count;
        if let Some(host) = node.host {
            slots.give_back(host, count);
        }
    }

    pub fn host(&self, node: u32) -> Option<usize> {
        self.nodes[node as usize].host
    }

    pub fn is_orderly(&self, node: u32) -> bool {
        self.nodes[node as usize].orderly
    }

    pub fn links(&self) -> impl Iterator<Item = LinkId> {
        self.nodes.iter().filter_map(|node| match node.presence {
            Presence::Joined(link, _) => Some(link),
            _ => None,
        })
    }

    pub fn loss(&self, node: u32) -> Option<Loss> {
        match self.nodes[node as usize].presence {
            Presence::Lost(loss) => Some(loss),
            _ => None,
        }
    }

    pub fn losses(&self) -> impl Iterator<Item = (u32, Loss)> {
        (0..self.nodes.len() as u32).filter_map(|node| Some((node, self.loss(node)?)))
    }

    pub fn first_expected(&self) -> Option<u32> {
        (0..).zip(&self.nodes).find(|(_, node)| node.presence == Presence::Expected).map(|(n, _)| n)
    }

    pub fn all_have_joined(&self) -> bool {
        self.expected == 0
    }

    /// Whether every node has joined, and none has been lost.
    pub fn all_are_in_reach(&self) -> bool {
        self.all_have_joined() && self.losses().next().is_none()
    }

    pub fn any_is_joined(&self) -> bool {
        self.joined > 0
    }

    /// Whether every rank has finalized or ended.
    pub fn all_are_through(&self) -> bool {
        self.unfinished == 0
    }
}

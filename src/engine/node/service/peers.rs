//! Links to other nodes, opened on first use and kept, and the direct modex that runs over them.

use super::{Action, Service};
use crate::engine::dmdx::{Answer, Processed};
use crate::model::{Failure, Proc, Reply, WorldId};
use crate::wire::link::{LinkEnd, LinkId, Message, NodeId};
use crate::wire::modex::{self, Target};
use bytes::Bytes;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;
use std::time::Duration;

pub struct Peers {
    routes: HashMap<NodeId, Route>,
    dialled: HashMap<LinkId, NodeId>,
    last_link: LinkId,
    /// For each local rank whose data libpmix has been asked for: who waits, with what number.
    wanted: BTreeMap<u32, BTreeMap<LinkId, u64>>,
    /// The number of the program that each link asks for, unless that is the first.
    programs: HashMap<LinkId, u32>,
    /// The link, number and rank of each get for a program that has yet to begin here.
    early: Vec<(LinkId, u64, u32)>,
}

impl Peers {
    pub fn note_program(&mut self, link: LinkId, number: u32) {
        self.programs.insert(link, number);
    }
}

enum Route {
    /// The hub is yet to say where the node is; these messages wait.
    Locating(Vec<Message>),
    Open(LinkId),
}

impl Default for Peers {
    fn default() -> Self {
        Self {
            routes: HashMap::new(),
            dialled: HashMap::new(),
            last_link: LinkId::HUB,
            wanted: BTreeMap::new(),
            programs: HashMap::new(),
            early: Vec::new(),
        }
    }
}

impl<T> Service<T> {
    /// A link other than the hub's has closed, or could not be opened.
    pub fn link_closed(&mut self, link: LinkId, end: LinkEnd) {
        self.peers.wanted.values_mut().for_each(|askers| _ = askers.remove(&link));
        self.peers.programs.remove(&link);
        self.peers.early.retain(|&(asker, ..)| asker != link);
        if let Some(node) = self.peers.dialled.remove(&link) {
            self.node_lost(node, Some(end));
        }
    }

    /// The name of the node that a link was opened to.
    pub fn peer_name(&self, link: LinkId) -> Option<String> {
        let NodeId { world, node } = self.peers.dialled.get(&link)?;
        Some(self.worlds.get(world)?.layout.name(*node))
    }

    /// Takes libpmix's answer to [`Action::Provide`].
    pub fn provided(&mut self, rank: u32, outcome: Result<Bytes, Failure>) {
        for (link, sequence) in self.peers.wanted.remove(&rank).unwrap_or_default() {
            let reply = modex::reply(sequence, outcome.as_deref().map_err(|&failure| failure));
            self.send(link, Message::Modex(reply));
        }
    }

    /// libpmix is asked once, however long the rank takes and however many want its data.
    fn provide(&mut self, link: LinkId, sequence: u64, rank: u32) {
        if self.peers.programs.get(&link).is_some_and(|&number| number > self.program) {
            return self.peers.early.push((link, sequence, rank));
        }
        if self.dead.contains(Proc { world: self.id(), rank }) {
            let reply = modex::reply(sequence, Err(Failure::Unreachable));
            return self.send(link, Message::Modex(reply));
        }
        if !self.peers.wanted.contains_key(&rank) {
            self.actions.push_back(Action::Provide(rank));
        }
        // A node asks again only after it has given up on its last request.
        if let Some(old) = self.peers.wanted.entry(rank).or_default().insert(link, sequence) {
            self.send(link, Message::Modex(modex::reply(old, Err(Failure::Timeout))));
        }
    }

    pub(super) fn serve_early_gets(&mut self) {
        for (link, sequence, rank) in std::mem::take(&mut self.peers.early) {
            self.provide(link, sequence, rank);
        }
    }

    /// Begins to open a link to a node, unless there is one.
    pub(super) fn reach(&mut self, node: NodeId) {
        if !self.peers.routes.contains_key(&node) {
            self.send(LinkId::HUB, Message::Locate(node));
            self.peers.routes.insert(node, Route::Locating(Vec::new()));
        }
    }

    pub(super) fn send_to(&mut self, node: NodeId, message: Message) {
        self.reach(node);
        match self.peers.routes.get_mut(&node) {
            Some(Route::Locating(queue)) => queue.push(message),
            Some(&mut Route::Open(link)) => self.send(link, message),
            None => {}
        }
    }

    pub(super) fn located(&mut self, node: NodeId, address: Option<SocketAddr>) {
        let Some(Route::Locating(queue)) = self.peers.routes.get_mut(&node) else { return };
        let queue = std::mem::take(queue);
        let (Some(address), Some(world)) = (address, self.worlds.get(&node.world)) else {
            return self.node_lost(node, None);
        };
        let link = self.peers.last_link.advance();
        self.actions.push_back(Action::Dial { link, address, key: world.key });
        self.peers.routes.insert(node, Route::Open(link));
        self.peers.dialled.insert(link, node);
        queue.into_iter().for_each(|message| self.send(link, message));
    }

    fn node_lost(&mut self, node: NodeId, end: Option<LinkEnd>) {
        self.peers.routes.remove(&node);
        self.fail_requests_to(node);
        self.tree_node_lost(node, end);
    }

    pub(super) fn fail_requests_to(&mut self, node: NodeId) {
        let answer = self.tracker.node_lost(node);
        self.answer_fetch(answer);
        for (_, (_, ticket)) in self.asked.remove_where(|(asked, _)| *asked == Some(node)) {
            self.reply(ticket, Reply::Failed(Failure::Unreachable));
        }
    }

    pub(super) fn fail_fetches_from(&mut self, world: WorldId) {
        let nodes = self.peers.routes.keys().filter(|node| node.world == world);
        for node in nodes.copied().collect::<BTreeSet<_>>() {
            let answer = self.tracker.node_lost(node);
            self.answer_fetch(answer);
        }
    }

    pub(super) fn fetch(&mut self, proc: Proc, timeout: Option<Duration>, ticket: T) {
        let Proc { world, rank } = proc;
        let Some(node) = self.worlds.get(&world).and_then(|world| world.layout.node_of(rank))
        else {
            return self.reply(ticket, Reply::Failed(Failure::BadRank));
        };
        if self.dead.contains(proc) {
            return self.reply(ticket, Reply::Failed(Failure::Unreachable));
        }
        let node = NodeId { world, node };
        let target = Target { namespace: world.namespace().into(), rank };
        if let Some(request) = self.tracker.get(target, node, ticket, self.now, timeout) {
            if world == self.id() && self.program > 1 {
                self.send_to(node, Message::Program(self.program));
            }
            self.send_to(node, Message::Modex(request.message));
        }
    }

    pub(super) fn modex(&mut self, link: LinkId, message: &[u8]) {
        let (sequence, failure) = match self.tracker.process(message) {
            Processed::Dropped => return,
            Processed::Answered(answer) => return self.answer_fetch(answer),
            Processed::Serve { sequence, target } => match target {
                Err(failure) => (sequence, failure),
                Ok(target) if target.namespace != self.namespace => {
                    (sequence, Failure::UnknownWorld)
                }
                Ok(target) if !self.ranks.contains_key(&target.rank) => {
                    (sequence, Failure::BadRank)
                }
                Ok(Target { rank, .. }) => return self.provide(link, sequence, rank),
            },
        };
        self.send(link, Message::Modex(modex::reply(sequence, Err(failure))));
    }

    pub(super) fn answer_fetch(&mut self, Answer { waiters, outcome }: Answer<T>) {
        for ticket in waiters {
            self.reply(ticket, outcome.clone().map_or_else(Reply::Failed, Reply::Value));
        }
    }
}

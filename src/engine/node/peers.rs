//! Links to other nodes, opened on first use and kept, and the direct modex that runs over them.

use super::{Action, Agent};
use crate::engine::dmdx::{Answer, Processed};
use crate::model::{Failure, Proc, Reply};
use crate::wire::link::{LinkId, Message, NodeId};
use crate::wire::modex::{self, Target};
use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

pub struct Peers {
    routes: HashMap<NodeId, Route>,
    dialled: HashMap<LinkId, NodeId>,
    last_link: LinkId,
}

enum Route {
    /// The hub is yet to say where the node is; these messages wait.
    Locating(Vec<Message>),
    Open(LinkId),
}

impl Default for Peers {
    fn default() -> Self {
        Self { routes: HashMap::new(), dialled: HashMap::new(), last_link: LinkId::HUB }
    }
}

impl<T> Agent<T> {
    /// A link other than the hub's has closed, or could not be opened.
    pub fn link_closed(&mut self, link: LinkId) {
        if let Some(node) = self.peers.dialled.remove(&link) {
            self.node_lost(node);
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
            return self.node_lost(node);
        };
        let link = self.peers.last_link.advance();
        self.actions.push_back(Action::Dial { link, address, key: world.key });
        self.peers.routes.insert(node, Route::Open(link));
        self.peers.dialled.insert(link, node);
        queue.into_iter().for_each(|message| self.send(link, message));
    }

    fn node_lost(&mut self, node: NodeId) {
        self.peers.routes.remove(&node);
        let answer = self.tracker.node_lost(node);
        self.answer_fetch(answer);
        for (_, (_, ticket)) in self.asked.remove_where(|(asked, _)| *asked == Some(node)) {
            self.reply(ticket, Reply::Failed(Failure::Unreachable));
        }
        self.tree_node_lost(node);
    }

    pub(super) fn fetch(&mut self, proc: Proc, timeout: Option<Duration>, ticket: T) {
        let Proc { world, rank } = proc;
        let Some(node) = self.worlds.get(&world).and_then(|world| world.layout.node_of(rank))
        else {
            return self.reply(ticket, Reply::Failed(Failure::BadRank));
        };
        let node = NodeId { world, node };
        let target = Target { namespace: world.namespace().into(), rank };
        if let Some(request) = self.tracker.get(target, node, ticket, self.active_time(), timeout) {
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
                Ok(Target { rank, .. }) => {
                    return self.actions.push_back(Action::Provide { link, sequence, rank });
                }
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

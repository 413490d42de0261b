//! After a world's `srun` has ended: its nodes are heard out, and its books are closed.

use super::member::{Ended, NodeState};
use super::{Action, Family};
use crate::model::{Exit, WorldId};
use crate::wire::link::{Down, LinkId, Mesh, Message, NodeId};
use std::collections::BTreeSet;
use std::time::Duration;

/// How long after its `srun` a world's last messages may arrive.
const LINGER: Duration = Duration::from_secs(2);

impl Family {
    /// Finds the steps that were cancelled while no rank was using its server.
    pub(super) fn notice_cancellations(&mut self) {
        let mut cancelled = Vec::new();
        for (&id, member) in self.worlds.iter_mut().filter(|(_, member)| member.is_over()) {
            let killed = if id == self.root { self.orderly } else { member.status() > 128 };
            cancelled.extend(member.vanished.take().filter(|_| killed).map(|host| (id, host)));
        }
        for (id, host) in cancelled {
            self.server_lost(id, host);
        }
    }

    /// The `srun` of a world has seen its step end.
    pub(super) fn step_ended(&mut self, id: WorldId, exit: Exit, complaints: String) {
        if let Some(member) = self.worlds.get_mut(&id) {
            member.ended = Some(Ended { exit, complaints, linger: Some(self.now + LINGER) });
            (member.escalation, member.join_by) = (None, None);
        }
    }

    pub(super) fn expire_lingering(&mut self) {
        let mut stale = Vec::new();
        for member in self.worlds.values_mut() {
            let linger = member.ended.as_mut().map(|ended| &mut ended.linger);
            if linger.and_then(|time| time.take_if(|time| *time <= self.now)).is_some() {
                stale.extend(member.links());
            }
        }
        for link in stale {
            self.actions.push_back(Action::Close(link));
            self.node_closed(link);
        }
    }

    /// Closes the books of each world that is over, once no failure is being judged.
    pub(super) fn conclude_worlds(&mut self) {
        let mut over = self.worlds_where(|member| member.is_over() && !member.concluded);
        over.retain(|&id| !self.failures.holds(id));
        over.into_iter().for_each(|id| self.conclude(id));
        // An ended world stays while it is some other's parent. Children have higher numbers.
        for id in self.worlds_where(|member| member.concluded).into_iter().rev() {
            let is_parent = self.worlds.values().any(|member| member.parent == Some(id));
            if !is_parent && !self.spawns.any_of(id) {
                self.worlds.remove(&id);
            }
        }
    }

    fn conclude(&mut self, id: WorldId) {
        let Some(member) = self.worlds.get_mut(&id) else { return };
        let blank = Ended { exit: Exit::Unknown, complaints: String::new(), linger: None };
        let Some(Ended { exit, complaints, .. }) = member.ended.replace(blank) else { return };
        let (nodes, known_to) = (member.nodes.len() as u32, std::mem::take(&mut member.known_to));
        if member.is_unstarted() && !member.ending && id != self.root && exit == Exit::Code(0) {
            self.started(id);
        } else if member.is_unstarted() && !member.ending {
            self.not_started(id, super::spawn::srun_failure(exit, &complaints));
        } else if !member.ending && id != self.root {
            if !complaints.is_empty() && member.signalled.is_none() {
                self.actions.push_back(Action::Print { text: complaints.into(), stdout: false });
            }
            self.failures.note_status(exit.status(), true);
        }
        for node in (0..nodes).map(|node| NodeId { world: id, node }) {
            self.settle(node);
            let Some(member) = self.worlds.get_mut(&id) else { return };
            let state = &mut member.nodes[node.node as usize];
            state.state = NodeState::Done;
            for seeker in std::mem::take(&mut state.seekers) {
                self.send(seeker, Message::Located(node, None));
            }
        }
        if let Some(member) = self.worlds.get_mut(&id) {
            (member.concluded, member.escalation, member.spawned) = (true, None, None);
        }
        self.tell_peers(&Mesh::Ended(id));
        self.retire(id, known_to);
    }

    /// Drops all that refers to a world, of any hub, that has ended.
    pub(super) fn retire(&mut self, id: WorldId, known_to: BTreeSet<LinkId>) {
        self.names.remove_where(|name| name.publisher.world == id);
        self.lookups.remove_where(|lookup| lookup.asker.proc.world == id);
        self.abandon_collectives(id);
        for link in known_to {
            self.send(link, Message::Down(Down::Forget(id)));
        }
    }
}

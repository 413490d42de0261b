//! The life of a world: its nodes join and leave, and its ranks speak and end.

use super::failure::Cause;
use super::member::{Charter, Idle, Member, Node, NodeState};
use super::mesh::Deferred;
use super::{Action, Family};
use crate::model::{Exit, Layout, Proc, WorldId, WorldInfo, shown};
use crate::wire::link::{Down, LinkId, Mesh, Message, NodeId, Phase, Up, Welcome};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

impl Family {
    pub(super) fn add_world(
        &mut self,
        id: WorldId,
        layout: Layout,
        charter: Charter,
    ) -> &mut Member {
        let nodes = (0..layout.nodes()).map(|node| {
            let (host, held) = (self.slots.find(&layout.name(node)), layout.ranks_on(node).count());
            host.inspect(|&host| self.slots.take(host, held as u32));
            Node { host, held: held as u32, ..Node::default() }
        });
        let nodes: Vec<_> = nodes.collect();
        let world = Arc::new(WorldInfo { id, layout, key: self.key });
        self.tell_peers(&Mesh::World(world.clone()));
        self.worlds.entry(id).or_insert(Member::new(world, nodes, charter, self.now))
    }

    fn join(&mut self, link: LinkId, proc: Proc, address: SocketAddr, hostname: &str) {
        let found = self.worlds.get_mut(&proc.world).and_then(|member| {
            let node = member.world.layout.node_of(proc.rank)?;
            let expected = member.nodes.get(node as usize)?.state == NodeState::Expected;
            (expected && member.ended.is_none()).then_some((member, node))
        });
        let Some((member, node)) = found else {
            return self.send(link, Message::Down(Down::Kill { lost: None }));
        };
        let state = &mut member.nodes[node as usize];
        state.state = NodeState::Joined(link, address);
        state.host.inspect(|&host| self.slots.alias(host, hostname));
        let seekers = std::mem::take(&mut state.seekers);
        (member.unjoined, member.linked) = (member.unjoined - 1, member.linked + 1);
        member.join_by = member.join_by.filter(|_| member.unjoined > 0);

        let size = member.world.layout.size();
        let welcome = Down::Welcome(Box::new(Welcome {
            world: member.world.clone(),
            node,
            universe: self.settings.universe_size.unwrap_or(self.slots.total().max(size)),
            apps: member.apps.clone(),
            spawned: member.spawned.clone(),
            settings: self.settings.clone(),
        }));
        let greeting = [
            Some(if member.ending { Down::Kill { lost: None } } else { welcome }),
            member.is_watched().then_some(Down::Watch),
            self.watch.is_paused().then_some(Down::Pause(true)),
        ];
        for message in greeting.into_iter().flatten() {
            self.send(link, Message::Down(message));
        }
        let node = NodeId { world: proc.world, node };
        self.nodes.insert(link, node);
        for seeker in seekers {
            self.send(seeker, Message::Located(node, Some(address)));
        }
    }

    pub(super) fn expire_joins(&mut self) {
        let (now, mut late) = (self.active_time(), Vec::new());
        for (&id, member) in &mut self.worlds {
            if member.join_by.take_if(|time| *time <= now).is_some() {
                let node = member.nodes.iter().position(|node| node.state == NodeState::Expected);
                late.extend(node.map(|node| (id, member.world.layout.name(node as u32))));
            }
        }
        for (id, host) in late {
            let seconds = self.settings.start_timeout.as_secs_f64();
            let reason = format!(
                "node {host} of step {id} did not report within {seconds} s: check that it can \
                 reach this host's SrunPortRange, or raise BROOD_START_TIMEOUT"
            );
            self.fail_world(id, reason);
        }
    }

    pub(super) fn locate(&mut self, link: LinkId, id: NodeId) {
        let Some(member) = self.worlds.get_mut(&id.world) else {
            return self.locate_at_peer(link, id);
        };
        let address = match member.nodes.get_mut(id.node as usize) {
            Some(Node { state: NodeState::Joined(_, address), .. }) => Some(*address),
            Some(Node { state: NodeState::Expected, seekers, .. }) => return seekers.push(link),
            _ => None,
        };
        self.send(link, Message::Located(id, address));
    }

    pub(super) fn news(&mut self, link: LinkId, address: IpAddr, news: Up) {
        match (news, self.nodes.get(&link)) {
            (Up::Join { proc, port, hostname }, None) => {
                self.join(link, proc, SocketAddr::new(address, port), &hostname);
            }
            (Up::Unserved { world, reason }, _) => self.fail_world(world, reason),
            (news, Some(&node)) => self.node_news(link, node, news),
            (_, None) => {}
        }
    }

    fn node_news(&mut self, link: LinkId, node: NodeId, news: Up) {
        let (id, now) = (node.world, self.active_time());
        let Some(member) = self.worlds.get_mut(&id) else { return };
        match news {
            Up::Join { .. } | Up::Unserved { .. } => {}
            Up::Started => {
                member.unstarted = member.unstarted.saturating_sub(1);
                if member.unstarted == 0 {
                    self.started(id);
                }
            }
            Up::NotStarted(reason) => self.trouble(id, Cause::Fatal, reason, 127, None),
            Up::Speaks(protocol) => {
                let state = &mut member.nodes[node.node as usize];
                state.idle = Idle::No;
                member.unsettled += usize::from(std::mem::take(&mut state.settled));
                if member.unjoined > 0 {
                    member.join_by.get_or_insert(now + self.settings.start_timeout);
                }
                let watched = member.is_watched();
                member.protocol = Some(protocol);
                self.check_world(id, watched);
            }
            Up::Settled { epoch } => {
                member.nodes[node.node as usize].idle = Idle::Finalized { epoch };
                self.settle(node);
            }
            Up::Gone { rank, exit, phase, epoch } => self.gone(node, rank, exit, phase, epoch),
            Up::Waiting { epoch } => {
                member.waiting_epoch = member.waiting_epoch.max(Some(epoch));
                self.check_world(id, true);
            }
            Up::Done => self.unlink(link, NodeState::Done),
            Up::Abort { rank, code, message } => {
                let mut reason = format!("{} aborted", member.name_rank(rank));
                reason.extend(code.map(|code| format!(" with code {code}")));
                if !matches!(message.trim_ascii(), b"" | b"abort" | b"N/A") {
                    reason = format!("{reason}: {}", shown(message.trim_ascii()));
                }
                self.trouble(id, Cause::Fatal, reason, code.unwrap_or(1) as u8, Some(rank));
            }
            Up::Fail(reason) => self.fail_world(id, reason),
            Up::Describe(other) => match self.describe(other) {
                None if other.job == self.root.job => self.defer(Deferred::Describe(link, other)),
                _ => self.introduce(link, other),
            },
            Up::Warn(text) => self.actions.push_back(Action::Say(text)),
            Up::Log(line) => log::info!("{}: {line}", member.world.layout.name(node.node)),
            Up::Frozen(frozen) => member.frozen = frozen,
            Up::Obeyed { sequence, waits, silent } => {
                self.obeyed(node, link, sequence, waits, silent)
            }
            Up::Trace(note) => self.actions.push_back(Action::Trace(note)),
        }
    }

    fn gone(&mut self, node: NodeId, rank: u32, exit: Exit, phase: Phase, epoch: u64) {
        self.release_slots(node, 1);
        let Some(member) = self.worlds.get_mut(&node.world) else { return };
        let watched = member.is_watched();
        member.gone.insert(rank, exit);
        member.gone_silent = member.gone_silent.or((phase == Phase::Silent).then_some(rank));
        if member.gone_epoch.is_none_or(|(least, _)| epoch < least) {
            member.gone_epoch = Some((epoch, rank));
        }
        self.judge_exit(Proc { world: node.world, rank }, exit, phase);
        self.check_world(node.world, watched);
    }

    /// A world whose ranks have all finalized or ended is connected to no other.
    pub(super) fn settle(&mut self, id: NodeId) {
        self.release_slots(id, u32::MAX);
        let Some(member) = self.worlds.get_mut(&id.world) else { return };
        if !std::mem::replace(&mut member.nodes[id.node as usize].settled, true) {
            member.unsettled -= 1;
        }
        if member.unsettled == 0 {
            member.join_by = None;
            for other in member.connected.clone() {
                self.connect(id.world, other, false);
            }
        }
    }

    fn release_slots(&mut self, id: NodeId, most: u32) {
        let Some(member) = self.worlds.get_mut(&id.world) else { return };
        let node = &mut member.nodes[id.node as usize];
        let count = node.held.min(most);
        node.held -= count;
        node.host.inspect(|&host| self.slots.give_back(host, count));
    }

    fn unlink(&mut self, link: LinkId, state: NodeState) {
        let Some(id) = self.nodes.remove(&link) else { return };
        self.control.link_closed(link);
        if let Some(member) = self.worlds.get_mut(&id.world) {
            member.nodes[id.node as usize].state = state;
            member.linked -= 1;
        }
    }

    /// Slurm kills a server right after its last rank, at times before it has said goodbye. So if
    /// no rank was using it, that is taken to be what happened.
    pub(super) fn node_closed(&mut self, link: LinkId) {
        let Some(&id) = self.nodes.get(&link) else { return };
        self.unlink(link, NodeState::Lost);
        let Some(member) = self.worlds.get_mut(&id.world) else { return };
        let (world, host) = (member.world.clone(), member.world.layout.name(id.node));
        let (phase, epoch) = match member.nodes[id.node as usize].idle {
            Idle::No => return self.server_lost(id.world, host),
            Idle::Silent => (Phase::Silent, 0),
            Idle::Finalized { epoch } => (Phase::Finalized, epoch),
        };
        member.vanished = Some(host);
        let ranks = world.layout.ranks_on(id.node).filter(|rank| !member.gone.contains_key(rank));
        for rank in ranks.collect::<Vec<_>>() {
            self.gone(id, rank, Exit::Unknown, phase, epoch);
        }
        self.settle(id);
    }

    /// A world of any hub that has not ended.
    pub(super) fn describe(&self, id: WorldId) -> Option<&Arc<WorldInfo>> {
        match self.worlds.get(&id) {
            Some(member) => (!member.concluded).then_some(&member.world),
            None => self.mesh.worlds.get(&id).map(|foreign| &foreign.world),
        }
    }

    /// Tells a node of a world, or that there is none.
    pub(super) fn introduce(&mut self, link: LinkId, id: WorldId) {
        self.send(link, Message::Down(Down::Described(id, self.describe(id).cloned())));
        let own = self.worlds.get_mut(&id).map(|member| &mut member.known_to);
        let foreign = self.mesh.worlds.get_mut(&id).map(|foreign| &mut foreign.known_to);
        if let Some(known_to) = own.or(foreign) {
            known_to.insert(link);
            // A world that outlasts many others must not collect their links.
            if known_to.len().is_power_of_two() {
                known_to.retain(|link| self.nodes.contains_key(link));
            }
        }
    }
}

//! The collectives that a world's tree cannot finish: of some ranks, of several worlds, or that
//! connect worlds.
//!
//! A hub first gathers its own nodes. If worlds of other hubs take part, each hub then sends its
//! part to all the others, and each finishes by itself.

use super::Family;
use crate::engine::gather::{self, Gatherer, Round};
use crate::model::{Collective, Failure, Kind, Proc, WorldId};
use crate::wire::link::{LinkId, Mesh, Message, NodeId, Part};
use std::collections::BTreeSet;

#[derive(Default)]
pub struct Collectives {
    nodes: Gatherer<NodeId, LinkId>,
    /// This hub's own part carries the round of its nodes.
    hubs: Gatherer<WorldId, Round<LinkId>>,
    last_context: u32,
}

impl Family {
    pub(super) fn gathered(&mut self, link: LinkId, what: Collective, part: Part) {
        let Some(&node) = self.nodes.get(&link) else { return };
        if what.members.keys().any(|&id| self.describe(id).is_none()) {
            return self.send(link, Message::Release { what, outcome: Err(Failure::Unreachable) });
        }
        let bounded = part.bounded;
        let worlds = &self.worlds;
        let sources = || {
            let own = what.members.iter().filter_map(|(id, ranks)| Some((worlds.get(id)?, ranks)));
            let nodes = own.flat_map(|(member, ranks)| {
                let (world, layout) = (member.world.id, &member.world.layout);
                let nodes = match what.spans(world) {
                    true => vec![0],
                    false => ranks.nodes(layout),
                };
                nodes.into_iter().map(move |node| NodeId { world, node })
            });
            nodes.collect()
        };
        match self.collectives.nodes.arrive(&what, node, (part, link), sources) {
            Ok(Some(round)) => self.nodes_gathered(&what, round),
            Ok(None) if bounded => {}
            Ok(None) => self.check_members(&what),
            Err(link) => self.send(link, Message::Release { what, outcome: Err(Failure::BadRank) }),
        }
    }

    fn nodes_gathered(&mut self, what: &Collective, round: Round<LinkId>) {
        let serial = &mut self.collectives.last_context;
        *serial = serial.wrapping_add(1);
        let context = (u64::from(self.root.number) + 1) << 32 | u64::from(*serial);
        let part = Part { context, ..gather::join(&what.kind, &round) };
        let foreign = what.members.keys().filter_map(|id| self.mesh.worlds.get(id));
        let others: BTreeSet<_> = foreign.map(|foreign| foreign.hub).collect();
        if others.is_empty() {
            return self.release(what, round, part);
        }
        let hubs: Vec<_> = others.iter().copied().chain([self.root]).collect();
        for hub in others {
            let (what, hubs, part) = (what.clone(), hubs.clone(), part.clone());
            self.tell_hub(hub, Mesh::Part { what, hubs, part });
        }
        self.hub_gathered(self.root, what, hubs, (part, round));
    }

    pub(super) fn hub_gathered(
        &mut self,
        hub: WorldId,
        what: &Collective,
        hubs: Vec<WorldId>,
        entry: (Part, Round<LinkId>),
    ) {
        let bounded = entry.0.bounded;
        match self.collectives.hubs.arrive(what, hub, entry, || hubs) {
            Ok(Some(round)) => {
                let whole = gather::join(&what.kind, &round);
                self.release(what, round.into_iter().flat_map(|(_, own)| own).collect(), whole);
            }
            Ok(None) if !bounded => self.check_members(what),
            _ => {}
        }
    }

    fn release(&mut self, what: &Collective, round: Round<LinkId>, whole: Part) {
        if let Kind::Connect | Kind::Construct(_) | Kind::Disconnect = what.kind {
            for &one in what.members.keys() {
                for &other in what.members.range(..one).map(|(id, _)| id) {
                    self.record_connection([one, other], what.kind != Kind::Disconnect);
                }
            }
        }
        for (share, link) in gather::split(&what.kind, round, &gather::close(&what.kind, whole)) {
            self.send(link, Message::Release { what: what.clone(), outcome: Ok(share) });
        }
    }

    /// A rank of this world has ended: does a collective wait for it?
    pub(super) fn check_open_collectives(&mut self, id: WorldId) {
        let Collectives { nodes, hubs, .. } = &self.collectives;
        let parts = nodes.waiting().map(|(what, (part, _))| (what, part));
        let parts = parts.chain(hubs.waiting().map(|(what, (part, _))| (what, part)));
        let open = parts.filter(|(what, part)| !part.bounded && what.members.contains_key(&id));
        let open: BTreeSet<_> = open.map(|(what, _)| what).collect();
        for what in open.into_iter().cloned().collect::<Vec<_>>() {
            self.check_members(&what);
        }
    }

    fn check_members(&mut self, what: &Collective) {
        let own = what.members.keys().filter_map(|id| self.worlds.get(id));
        let mut gone = own.flat_map(|member| {
            member.gone.keys().map(|&rank| Proc { world: member.world.id, rank })
        });
        if let Some(proc) = gone.find(|&proc| what.includes(proc)) {
            let worlds: Vec<_> = what.members.keys().copied().collect();
            self.deserted(proc, &format!("wait for it in a {}", what.kind), &worlds);
        }
    }

    /// Fails the collectives that still need a world which has ended.
    pub(super) fn abandon_collectives(&mut self, id: WorldId) {
        let owner = self.mesh.worlds.get(&id).map_or(self.root, |foreign| foreign.hub);
        let names = |what: &Collective| what.members.contains_key(&id);
        let mut links = self.collectives.nodes.abandon(|what, _| names(what));
        let rounds = self.collectives.hubs.abandon(|what, &hub| hub == owner && names(what));
        for (what, round) in rounds {
            links.extend(round.into_iter().map(|(_, link)| (what.clone(), link)));
        }
        for (what, link) in links {
            self.send(link, Message::Release { what, outcome: Err(Failure::Unreachable) });
        }
    }
}

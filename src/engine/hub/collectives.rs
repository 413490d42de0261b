//! The collectives that a world's tree cannot finish: of some ranks, of several worlds, or that
//! connect worlds.
//!
//! A hub first gathers its own nodes. If worlds of other hubs take part, each hub then sends its
//! part to all the others, and each finishes by itself.

use super::context::Context;
use super::mesh::Mesh;
use super::world::World;
use super::worlds::Worlds;
use crate::engine::gather::{self, Gatherer, Round};
use crate::model::{Collective, Failure, Kind, Proc, WorldId};
use crate::wire::link::{self, Contribution, Deaths, LinkId, Message, NodeId};
use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

#[derive(Default)]
pub struct Collectives {
    nodes: Gatherer<NodeId, LinkId>,
    /// This hub's own part carries the round of its nodes.
    hubs: Gatherer<WorldId, Round<LinkId>>,
    last_context: u64,
}

/// Why a collective can never finish.
pub enum Obstacle {
    /// This member has ended.
    Ended(Proc),
    TooLarge,
}

impl Collectives {
    /// Takes the part of one of this hub's nodes.
    pub fn node_arrived(
        &mut self,
        cx: &mut Context,
        (worlds, mesh): (&mut Worlds, &Mesh),
        what: &Collective,
        (link, part): (LinkId, Contribution),
    ) -> Result<(), Obstacle> {
        let Some(node) = worlds.node_at(link) else { return Ok(()) };
        let mut refuse = |failure| {
            cx.send(link, Message::Release { what: what.clone(), outcome: Err(failure) });
            Ok(())
        };
        // Its ranks will not live to hear the answer, so no one is to be blamed for their wait.
        if worlds.get(node.world).is_some_and(World::is_doomed) {
            return Ok(());
        }
        if what
            .members
            .keys()
            .any(|&id| worlds.describe(id).is_none() || has_lost_member(worlds, what, id))
        {
            return refuse(Failure::Unreachable);
        }
        let bounded = part.bounded;
        match self.nodes.arrive(what, node, (part, link), || sources(worlds, what)) {
            Ok(Some(round)) => self.nodes_gathered(cx, (worlds, mesh), what, round),
            Ok(None) if bounded => Ok(()),
            Ok(None) => check_members(worlds, what),
            Err(_) => refuse(Failure::BadRank),
        }
    }

    fn nodes_gathered(
        &mut self,
        cx: &mut Context,
        (worlds, mesh): (&mut Worlds, &Mesh),
        what: &Collective,
        mut round: Round<LinkId>,
    ) -> Result<(), Obstacle> {
        let own = worlds.root();
        self.last_context += 1;
        let context = first_context(own) + self.last_context;
        let part = Contribution {
            context,
            ..gather::join(&what.kind, &mut round).ok_or(Obstacle::TooLarge)?
        };
        let others: BTreeSet<_> =
            what.members.keys().filter_map(|&id| worlds.foreign_hub(id)).collect();
        if others.is_empty() {
            release(cx, worlds, what, round, part);
            return Ok(());
        }
        let hubs: Vec<_> = others.iter().copied().chain([own]).collect();
        for hub in others {
            let (what, hubs, part) = (what.clone(), hubs.clone(), part.clone());
            mesh.tell(cx, hub, link::Mesh::Part { what, hubs, part });
        }
        self.hub_arrived(cx, worlds, what, (own, hubs), (part, round))
    }

    /// Takes the part of one `hub` among `hubs`.
    pub fn hub_arrived(
        &mut self,
        cx: &mut Context,
        worlds: &mut Worlds,
        what: &Collective,
        (hub, hubs): (WorldId, Vec<WorldId>),
        entry: (Contribution, Round<LinkId>),
    ) -> Result<(), Obstacle> {
        let bounded = entry.0.bounded;
        match self.hubs.arrive(what, hub, entry, || hubs) {
            Ok(Some(mut round)) => {
                let whole = gather::join(&what.kind, &mut round).ok_or(Obstacle::TooLarge)?;
                let nodes = round.into_iter().flat_map(|(_, own)| own).collect();
                release(cx, worlds, what, nodes, whole);
                Ok(())
            }
            Ok(None) if !bounded => check_members(worlds, what),
            _ => Ok(()),
        }
    }

    /// The collectives that wait, with no deadline, for a rank of this world that has ended.
    pub fn stuck_on(&self, worlds: &Worlds, id: WorldId) -> Vec<(Collective, Obstacle)> {
        let of_nodes = self.nodes.waiting().map(|(what, (part, _))| (what, part));
        let of_hubs = self.hubs.waiting().map(|(what, (part, _))| (what, part));
        let endless = of_nodes.chain(of_hubs).filter(|(_, part)| !part.bounded);
        let open: BTreeSet<_> =
            endless.map(|(what, _)| what).filter(|what| what.members.contains_key(&id)).collect();
        let stuck = |what: &Collective| Some((what.clone(), check_members(worlds, what).err()?));
        open.into_iter().filter_map(stuck).collect()
    }

    /// Fails the collectives that still need a world which has ended. `owner` is its hub.
    pub fn abandon(&mut self, cx: &mut Context, id: WorldId, owner: WorldId) {
        self.fail(cx, |what| what.members.contains_key(&id), |hub| hub == owner);
    }

    /// Fails the collectives that dead ranks are members of.
    pub fn abandon_dead(&mut self, cx: &mut Context, Deaths { world, ranks, .. }: &Deaths) {
        let names = |what: &Collective| {
            ranks.iter().any(|&rank| what.includes(Proc { world: *world, rank }))
        };
        self.fail(cx, names, |_| true);
    }

    /// Fails those that `names` picks, if they wait for a node or for a hub that `is_lost`.
    fn fail(
        &mut self,
        cx: &mut Context,
        names: impl Fn(&Collective) -> bool,
        is_lost: impl Fn(WorldId) -> bool,
    ) {
        let mut links = self.nodes.abandon(|what, _| names(what));
        for (what, round) in self.hubs.abandon(|what, &hub| is_lost(hub) && names(what)) {
            links.extend(round.into_iter().map(|(_, link)| (what.clone(), link)));
        }
        for (what, link) in links {
            cx.send(link, Message::Release { what, outcome: Err(Failure::Unreachable) });
        }
    }
}

/// Hubs of any jobs may meet, and their ids leave no bits to count in. So each counts from a place of
/// its own in a range that is too wide for two to run into each other.
fn first_context(hub: WorldId) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(hub) >> 2 | 1 << 62
}

/// The nodes of this hub that send a part. A whole world sends one, from the root of its tree.
fn sources(worlds: &Worlds, what: &Collective) -> Vec<NodeId> {
    let mut sources = Vec::new();
    for (&id, ranks) in &what.members {
        let Some(world) = worlds.get(id) else { continue };
        let nodes = if what.spans(id) { vec![0] } else { ranks.nodes(&world.info().layout) };
        sources.extend(nodes.into_iter().map(|node| NodeId { world: id, node }));
    }
    sources
}

fn release(
    cx: &mut Context,
    worlds: &mut Worlds,
    what: &Collective,
    round: Round<LinkId>,
    whole: Contribution,
) {
    if let Kind::Connect | Kind::Construct(_) | Kind::Disconnect = what.kind {
        for &one in what.members.keys() {
            for (&other, _) in what.members.range(..one) {
                worlds.set_connected([one, other], what.kind != Kind::Disconnect);
            }
        }
    }
    for (share, link) in gather::split(&what.kind, round, &gather::close(&what.kind, whole)) {
        cx.send(link, Message::Release { what: what.clone(), outcome: Ok(share) });
    }
}

/// Whether a member from this world has been killed, or is known to all as dead.
fn has_lost_member(worlds: &Worlds, what: &Collective, id: WorldId) -> bool {
    let is_member = |&rank: &u32| what.includes(Proc { world: id, rank });
    worlds
        .get(id)
        .is_some_and(|world| world.is_doomed() || world.departures().told().iter().any(is_member))
}

fn check_members(worlds: &Worlds, what: &Collective) -> Result<(), Obstacle> {
    for world in what.members.keys().filter_map(|&id| worlds.get(id)) {
        let mut ended = world.departures().ranks().map(|rank| Proc { world: world.id(), rank });
        if let Some(proc) = ended.find(|&proc| what.includes(proc)) {
            return Err(Obstacle::Ended(proc));
        }
    }
    Ok(())
}

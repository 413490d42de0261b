//! Merging the nodes' stacks, and accounting for every rank that no node has spoken for.

use super::world::World;
use super::worlds::Worlds;
use crate::model::WorldId;
use crate::model::stacks::{self, Group, Merged, RankSet, Stack};
use crate::wire::control::State;
use crate::wire::link::{LinkId, NodeId};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// How long a node has to answer: a little more than it gives its reader.
pub const ANSWER_TIME: Duration = Duration::from_secs(10);

/// Whom the stacks are read for.
#[derive(Clone, Copy)]
pub enum Occasion {
    Client(LinkId),
    /// For the user, before `--timeout` kills the family.
    Timeout,
    /// For the user, with the family left to Slurm.
    TimeLimit,
}

/// What the nodes of some worlds have said so far.
pub struct Census {
    worlds: BTreeMap<WorldId, Merged>,
}

impl Census {
    /// Of `top` and its descendants.
    pub fn new(worlds: &Worlds, top: WorldId) -> Self {
        let ids = worlds.select(|world| worlds.is_within(world.id(), top));
        Self { worlds: ids.into_iter().map(|id| (id, Merged::default())).collect() }
    }

    pub fn covers(&self, id: WorldId) -> bool {
        self.worlds.contains_key(&id)
    }

    pub fn add(&mut self, id: WorldId, Merged(stacks): Merged) {
        if let Some(merged) = self.worlds.get_mut(&id) {
            stacks.into_iter().for_each(|(stack, ranks)| merged.add(stack, &ranks));
        }
    }

    pub fn into_groups(self, worlds: &Worlds, silent: &BTreeSet<NodeId>) -> Vec<Group> {
        let mut groups = Vec::new();
        for (step, mut merged) in self.worlds {
            let Some(world) = worlds.get(step).filter(|world| world.state() != State::Ended) else {
                continue;
            };
            let layout = &world.info().layout;
            let mut read = RankSet::default();
            merged.0.values().for_each(|ranks| read.add(ranks));
            for rank in (0..layout.size()).filter(|&rank| !read.contains(rank)) {
                merged.add(Stack::of_note(why_unread(world, rank, silent)), &RankSet::of(rank));
            }
            for (stack, ranks) in merged.0 {
                let nodes: BTreeSet<_> =
                    ranks.iter().flat_map(|rank| layout.node_of(rank)).collect();
                let node = nodes.first().filter(|_| nodes.len() == 1).map(|&node| world.host(node));
                groups.push(Group { step, ranks, node, stack });
            }
        }
        stacks::sort(&mut groups);
        groups
    }
}

fn why_unread(world: &World, rank: u32, silent: &BTreeSet<NodeId>) -> String {
    let node = world.info().layout.node_of(rank).unwrap_or_default();
    if world.roster().loss(node).is_some() {
        "not read: its node server is lost; see `brood ps`".into()
    } else if world.departures().exit(rank).is_some() {
        "has ended".into()
    } else if world.state() == State::Frozen {
        "not read: suspended by Slurm".into()
    } else if silent.contains(&NodeId { world: world.id(), node }) {
        format!("not read: its node did not answer within {} s", ANSWER_TIME.as_secs())
    } else {
        "has not started".into()
    }
}

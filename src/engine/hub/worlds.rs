//! Every world that a hub knows, its own and those of other hubs, and how they are related.

use super::context::Context;
use super::spawns::Load;
use super::world::World;
use crate::engine::launch::SpawnId;
use crate::model::{WorldId, WorldInfo};
use crate::wire::link::{Down, LinkId, NodeId};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

pub struct Worlds {
    root: WorldId,
    /// Every world of the family that runs, and each that has ended but has descendants.
    own: BTreeMap<WorldId, World>,
    /// Each with its hub.
    foreign: BTreeMap<WorldId, (Arc<WorldInfo>, WorldId)>,
    nodes: HashMap<LinkId, NodeId>,
    /// For each world of the family, those of any hub that fail with it.
    connections: BTreeMap<WorldId, BTreeSet<WorldId>>,
    /// For each world, the nodes of other worlds that must be told of its end.
    known_to: BTreeMap<WorldId, BTreeSet<LinkId>>,
    /// As [`Worlds::any_left_early`], of the worlds that have ended.
    has_left_early: bool,
}

impl Worlds {
    pub fn new(root: WorldId) -> Self {
        Self {
            root,
            own: BTreeMap::new(),
            foreign: BTreeMap::new(),
            nodes: HashMap::new(),
            connections: BTreeMap::new(),
            known_to: BTreeMap::new(),
            has_left_early: false,
        }
    }

    /// The first world of the family, which also names its hub.
    pub fn root(&self) -> WorldId {
        self.root
    }

    pub fn add(&mut self, mut world: World) {
        let parent = world.parent().and_then(|id| self.get(id));
        world.spawned_by = parent.map_or(0, |parent| parent.program().number);
        self.own.insert(world.id(), world);
    }

    pub fn add_foreign(&mut self, info: Arc<WorldInfo>, hub: WorldId) {
        self.foreign.entry(info.id).or_insert((info, hub));
    }

    pub fn get(&self, id: WorldId) -> Option<&World> {
        self.own.get(&id)
    }

    pub fn get_mut(&mut self, id: WorldId) -> Option<&mut World> {
        self.own.get_mut(&id)
    }

    pub fn launched_by(&mut self, spawn: SpawnId) -> Option<&mut World> {
        self.own.values_mut().find(|world| world.launch() == Some(spawn))
    }

    /// Whether a rank that had been sent SIGTERM has ended without finalizing or aborting.
    pub fn any_left_early(&self) -> bool {
        self.has_left_early
            || self.iter().any(|world| world.is_warned() && world.departures().any_left_early())
    }

    /// Must come before a world's ranks are forgotten.
    pub fn remember_departures(&mut self) {
        self.has_left_early = self.any_left_early();
    }

    pub fn load(&self) -> Load {
        let mut load = Load::default();
        for world in self.iter().filter(|world| world.parent().is_some() && !world.has_ended()) {
            load.worlds += 1;
            load.nodes += u64::from(world.info().layout.nodes());
            load.starting += usize::from(world.is_unstarted());
        }
        load
    }

    pub fn root_is_live_among(&self, ids: &BTreeSet<WorldId>) -> bool {
        ids.contains(&self.root) && self.get(self.root).is_some_and(World::is_live)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &World> {
        self.own.values()
    }

    pub fn select(&self, wanted: impl Fn(&World) -> bool) -> Vec<WorldId> {
        self.iter().filter(|world| wanted(world)).map(World::id).collect()
    }

    /// Whether the family has more than one world.
    pub fn are_several(&self) -> bool {
        self.own.len() > 1
    }

    /// A lone world that uses no protocol is left to Slurm, as under `--mpi=none`.
    pub fn is_plain(&self, id: WorldId) -> bool {
        let plain = |world: &World| world.protocol().is_none() && !world.is_unstarted();
        !self.are_several() && self.get(id).is_none_or(plain)
    }

    /// The hub of a world, if that is another hub.
    pub fn foreign_hub(&self, id: WorldId) -> Option<WorldId> {
        self.foreign.get(&id).map(|&(_, hub)| hub)
    }

    /// Those of all hubs.
    pub fn ids(&self) -> impl Iterator<Item = WorldId> {
        self.own.keys().chain(self.foreign.keys()).copied()
    }

    pub fn of_hub(&self, hub: WorldId) -> Vec<WorldId> {
        self.foreign.iter().filter(|(_, (_, owner))| *owner == hub).map(|(&id, _)| id).collect()
    }

    /// A world of any hub that has not ended.
    pub fn describe(&self, id: WorldId) -> Option<&Arc<WorldInfo>> {
        match self.get(id) {
            Some(world) => (!world.has_ended()).then(|| world.info()),
            None => self.foreign.get(&id).map(|(info, _)| info),
        }
    }

    /// Tells a node of a world, or that there is none.
    pub fn introduce(&mut self, cx: &mut Context, link: LinkId, id: WorldId) {
        let info = self.describe(id).cloned();
        if info.is_some() {
            let links = self.known_to.entry(id).or_default();
            links.insert(link);
            // A world that outlasts many others must not collect their links.
            if links.len().is_power_of_two() {
                links.retain(|link| self.nodes.contains_key(link));
            }
        }
        cx.tell_node(link, Down::Described(id, info));
    }

    /// Drops all that refers to a world, of any hub, that has ended.
    pub fn retire(&mut self, cx: &mut Context, id: WorldId) {
        for link in self.known_to.remove(&id).unwrap_or_default() {
            cx.tell_node(link, Down::Forget(id));
        }
        self.connections.remove(&id);
        for others in self.connections.values_mut() {
            others.remove(&id);
        }
        self.foreign.remove(&id);
    }

    /// Removes the worlds that have ended and are no other's parent. `expects` says whether a world
    /// has a child still to come.
    pub fn prune(&mut self, expects: impl Fn(WorldId) -> bool) {
        // Children come after their parents, so from the end a whole line goes in one pass.
        for id in self.select(World::has_ended).into_iter().rev() {
            if !expects(id) && !self.iter().any(|world| world.parent() == Some(id)) {
                self.own.remove(&id);
            }
        }
    }

    pub fn node_at(&self, link: LinkId) -> Option<NodeId> {
        self.nodes.get(&link).copied()
    }

    pub fn links(&self) -> impl Iterator<Item = LinkId> {
        self.iter().flat_map(|world| world.roster().links())
    }

    pub fn link(&mut self, link: LinkId, node: NodeId) {
        self.nodes.insert(link, node);
    }

    pub fn unlink(&mut self, link: LinkId) -> Option<NodeId> {
        self.nodes.remove(&link)
    }

    /// Whether `id` is `top` or descends from it.
    pub fn is_within(&self, id: WorldId, top: WorldId) -> bool {
        std::iter::successors(Some(id), |&id| self.get(id)?.parent()).any(|id| id == top)
    }

    /// `top` and its descendants, as far as they have not ended.
    pub fn subtree(&self, top: WorldId) -> Vec<WorldId> {
        self.select(|world| !world.has_ended() && self.is_within(world.id(), top))
    }

    /// [`Worlds::subtree`], without what earlier programs of the same task have spawned.
    pub fn offspring(&self, top: WorldId) -> Vec<WorldId> {
        let program = self.get(top).map_or(0, |world| world.program().number);
        let is_earlier = |world: &World| world.parent() == Some(top) && world.spawned_by != program;
        let (earlier, mut worlds) = (self.select(is_earlier), self.subtree(top));
        worlds.retain(|&id| !earlier.iter().any(|&child| self.is_within(id, child)));
        worlds
    }

    pub fn neighbours(&self, id: WorldId) -> Vec<WorldId> {
        self.connections.get(&id).into_iter().flatten().copied().collect()
    }

    /// A world and all that fail with it.
    pub fn connected_to(&self, id: WorldId) -> BTreeSet<WorldId> {
        let (mut found, mut unvisited) = (BTreeSet::from([id]), vec![id]);
        while let Some(id) = unvisited.pop() {
            unvisited.extend(self.neighbours(id).into_iter().filter(|&other| found.insert(other)));
        }
        found
    }

    /// Makes two worlds fail together, or apart. Other hubs are not told.
    pub fn set_connected(&mut self, [one, other]: [WorldId; 2], connected: bool) {
        let both_run = self.describe(one).is_some() && self.describe(other).is_some();
        for (id, neighbour) in [(one, other), (other, one)] {
            if connected && both_run && one != other && self.own.contains_key(&id) {
                self.connections.entry(id).or_default().insert(neighbour);
            } else if let Some(neighbours) = self.connections.get_mut(&id) {
                neighbours.remove(&neighbour);
            }
        }
    }
}

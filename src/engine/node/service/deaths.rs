//! Ranks that have died while this world runs on, and fresh starts for the tasks' next programs.

use super::{Action, Service};
use crate::engine::store::Store;
use crate::model::{Collective, Exit, Failure, Proc, Reply, WorldId};
use crate::wire::link::{Deaths, NodeId, Phase, Up, Welcome};
use std::collections::{BTreeSet, HashMap};

#[derive(Default)]
pub struct Dead {
    ranks: HashMap<WorldId, BTreeSet<u32>>,
    /// How many collectives of this whole world its dead ranks have all seen through.
    pub epoch: Option<u64>,
    /// Whether next programs must wait for the hub's word to start afresh.
    troubled: bool,
}

impl Dead {
    pub fn contains(&self, Proc { world, rank }: Proc) -> bool {
        self.ranks.get(&world).is_some_and(|ranks| ranks.contains(&rank))
    }

    pub fn of(&self, world: WorldId) -> impl Iterator<Item = u32> {
        self.ranks.get(&world).into_iter().flatten().copied()
    }

    pub fn any_is_in(&self, what: &Collective) -> bool {
        what.members.iter().any(|(&world, ranks)| self.of(world).any(|rank| ranks.contains(rank)))
    }

    pub fn forget(&mut self, world: WorldId) {
        self.ranks.remove(&world);
    }
}

/// The keys that a world starts with.
pub fn new_store(welcome: &Welcome) -> Store {
    let mut store = Store::default();
    for (key, value) in welcome.spawned.iter().flat_map(|spawned| &spawned.preput) {
        store.preset(key.clone(), value.clone());
    }
    store
}

impl<T> Service<T> {
    pub(super) fn continues(&self) -> bool {
        self.welcome.settings.continues()
    }

    /// Tells the ranks, and fails all that waits for the dead.
    pub(super) fn note_deaths(&mut self, Deaths { world, mut ranks, epoch }: Deaths) {
        // Of a world that is not known here, the hub will tell again if that matters.
        let layout = self.worlds.get(&world).map(|info| info.layout.clone());
        if layout.is_some() {
            let known = self.dead.ranks.entry(world).or_default();
            ranks.retain(|&rank| known.insert(rank));
        }
        if world == self.id() {
            self.dead.epoch = Some(self.dead.epoch.map_or(epoch, |least| least.min(epoch)));
            self.dead.troubled |= !ranks.is_empty();
        }
        for &rank in &ranks {
            if world == self.id() && self.ranks.contains_key(&rank) {
                self.actions.push_back(Action::Exclude(rank));
                self.provided(rank, Err(Failure::Unreachable));
            }
            self.actions.push_back(Action::ReportLost(Proc { world, rank }));
        }
        self.abandon_collectives();

        // A node that has been cut off would never answer.
        let Some(layout) = layout else { return };
        let nodes: BTreeSet<_> = ranks.iter().filter_map(|&rank| layout.node_of(rank)).collect();
        for node in nodes {
            if layout.ranks_on(node).all(|rank| self.dead.contains(Proc { world, rank })) {
                self.fail_requests_to(NodeId { world, node });
            }
        }
    }

    /// A wrapped program has ended. Unless it had finalized, the rank is gone until a fresh start.
    pub fn interrupted(&mut self, rank: u32, exit: Exit) {
        let is_active = |state: &&mut super::RankState| state.phase == Phase::Active && !state.gone;
        let Some(state) = self.ranks.get_mut(&rank).filter(is_active) else { return };
        (state.gone, state.interrupted, self.dead.troubled) = (true, true, true);
        self.tell(Up::Interrupted { rank, exit, epoch: self.collectives.epoch() });
        self.review_departure();
    }

    pub fn is_troubled(&self) -> bool {
        self.dead.troubled
    }

    /// Whether a rank is still in a program that came before those with this number.
    pub fn runs_earlier_program(&self, number: u32) -> bool {
        number > self.program
            && self.ranks.values().any(|state| state.phase == Phase::Active && !state.gone)
    }

    /// The first rank to begin its next program clears the node of the last, if no rank is in that.
    pub fn begin_program(&mut self, number: u32) {
        if number > self.program && !self.runs_earlier_program(number) {
            self.store = new_store(&self.welcome);
            self.attributes.clear();
            self.actions.push_back(Action::Reset);
            let local = self.dead.of(self.id()).filter(|rank| self.ranks.contains_key(rank));
            self.actions.extend(local.map(Action::Exclude));
        }
        if number > self.program {
            self.program = number;
            self.serve_early_gets();
        }
    }

    /// Every rank of the world is through. All that they have left open fails.
    pub(super) fn start_afresh(&mut self, dead: Vec<u32>) {
        for state in self.ranks.values_mut().filter(|state| state.interrupted) {
            (state.phase, state.gone, state.interrupted) = (Phase::Finalized, false, false);
        }
        let epoch = (!dead.is_empty()).then_some(0);
        self.dead = Dead {
            ranks: [(self.id(), dead.into_iter().collect())].into(),
            epoch,
            troubled: false,
        };
        let asked = self.asked.remove_where(|_| true).into_iter().map(|(_, (_, ticket))| ticket);
        let parked = self.parked.drain().flat_map(|(_, parked)| parked).map(|parked| parked.ticket);
        for ticket in asked.chain(parked).chain(self.attributes.take_readers()).collect::<Vec<_>>()
        {
            self.reply(ticket, Reply::Failed(Failure::Shutdown));
        }
        self.shut_down();
        self.restart_collectives();
    }
}

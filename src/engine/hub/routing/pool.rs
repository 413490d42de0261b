//! What the family tells its pool.

use super::Hub;
use crate::engine::hub::world::World;
use crate::wire::pool::Stance;

impl Hub {
    pub(super) fn review_sharing(&mut self) {
        let (worlds, spawns) = (&self.worlds, &self.spawns);
        let stance = || {
            let holders = || worlds.iter().filter(|world| !world.has_ended());
            // A world waits for its descendants too, as a caller does for a nested run.
            let waits = |world: &World| {
                spawns.waiting_parents().any(|parent| worlds.is_within(parent, world.id()))
            };
            let need = spawns.need().cloned();
            let is_stuck =
                need.is_some() && spawns.launching().next().is_none() && holders().all(waits);
            let mut numbers: Vec<_> = holders().map(|world| world.id().number).collect();
            numbers.dedup();
            Stance { wants_turn: false, need, is_stuck, worlds: numbers }
        };
        self.sharing.report(&mut self.cx, &mut self.slots, spawns.need().is_some(), stance);
    }
}

//! Before a spawn goes beyond the free slots, the nodes are asked for the deaths that they have yet
//! to report.
//!
//! Survivors learn of a death from their sockets, and may ask for a substitute before the hub has
//! heard. That would then share a core with one of them, while the dead rank's stood idle.

use super::context::{Context, Timer};
use super::world::World;
use super::worlds::Worlds;
use crate::model::Proc;
use crate::wire::link::{Down, LinkId};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// How long a spawn waits for a node that does not answer.
const ANSWER_TIME: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct DeathChecks {
    open: BTreeMap<u64, Check>,
    last: u64,
}

struct Check {
    parent: Proc,
    unheard: BTreeSet<LinkId>,
}

impl DeathChecks {
    /// Asks the worlds whose deaths a parent can outlive. With the default rule there are none.
    pub fn begin(&mut self, cx: &mut Context, worlds: &Worlds, parent: Proc) {
        let is_outlived = |world: &&World| !world.ends_with_family();
        let links = worlds.iter().filter(is_outlived).flat_map(|world| world.roster().links());
        let unheard: BTreeSet<_> = links.collect();
        if unheard.is_empty() {
            return;
        }
        self.last += 1;
        unheard.iter().for_each(|&link| cx.tell_node(link, Down::CheckDeaths(self.last)));
        cx.timers.set(Timer::DeathCheck(self.last), ANSWER_TIME);
        self.open.insert(self.last, Check { parent, unheard });
    }

    /// Whether a rank's spawn must wait.
    pub fn hold(&self, parent: Proc) -> bool {
        self.open.values().any(|check| check.parent == parent)
    }

    pub fn answered(&mut self, cx: &mut Context, link: LinkId, number: u64) {
        let Some(check) = self.open.get_mut(&number) else { return };
        check.unheard.remove(&link);
        if check.unheard.is_empty() {
            self.end(cx, number);
        }
    }

    pub fn link_closed(&mut self, cx: &mut Context, link: LinkId) {
        for number in self.open.keys().copied().collect::<Vec<_>>() {
            self.answered(cx, link, number);
        }
    }

    /// Also takes [`Timer::DeathCheck`].
    pub fn end(&mut self, cx: &mut Context, number: u64) {
        cx.timers.cancel(Timer::DeathCheck(number));
        self.open.remove(&number);
    }
}

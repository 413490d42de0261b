//! Lines that wait for the last reports of the worlds that were killed.
//!
//! A dying process closes its sockets before anyone is told of its end. So a peer that aborts over
//! a lost connection may be heard of before the rank that died.

use super::account::Account;
use super::context::{Context, Timer};
use super::world::World;
use super::worlds::Worlds;
use crate::model::{Exit, Proc, WorldId};
use std::collections::BTreeSet;
use std::time::Duration;

/// How long a line waits for nodes that do not report.
const INQUEST_TIME: Duration = Duration::from_secs(1);

pub struct Inquest {
    /// The rank whose failure was heard of first.
    pub first: Proc,
    pub line: String,
    /// Whether the line is worth saying even if the job is ending.
    pub stands: bool,
    /// Whether the family has its exit status from this failure.
    pub gave_status: bool,
    /// The killed worlds that have yet to be looked at.
    pub worlds: BTreeSet<WorldId>,
}

#[derive(Default)]
pub struct Inquests(Vec<Inquest>);

impl Inquests {
    pub fn open(&mut self, cx: &mut Context, inquest: Inquest) {
        cx.timers.set(Timer::Inquest(inquest.first.world), INQUEST_TIME);
        self.0.push(inquest);
    }

    pub fn concern(&self, id: WorldId) -> bool {
        self.0.iter().any(|inquest| inquest.worlds.contains(&id))
    }

    /// Passes on the lines that are complete or overdue. A world must be seen here after its last
    /// report, before it is forgotten.
    pub fn review(&mut self, cx: &mut Context, worlds: &Worlds, account: &mut Account) {
        for mut inquest in std::mem::take(&mut self.0) {
            let timer = Timer::Inquest(inquest.first.world);
            let overdue = !cx.timers.is_set(timer);
            let is_due = |id: &WorldId| {
                let is_heard_out = |world: &World| world.outcome().is_some() || world.can_restart();
                overdue || worlds.get(*id).is_none_or(is_heard_out)
            };
            let due: BTreeSet<WorldId>;
            (due, inquest.worlds) = inquest.worlds.into_iter().partition(is_due);
            let death = due.iter().find_map(|&id| other_death(worlds.get(id)?, inquest.first));
            if death.is_some() || inquest.worlds.is_empty() {
                cx.timers.cancel(timer);
                inquest.close(death, account);
            } else {
                self.0.push(inquest);
            }
        }
    }
}

impl Inquest {
    /// No program reacts to an abort with SIGKILL, so such a death is the cause. Any other signal
    /// may be the cause or an effect.
    fn close(self, death: Option<(String, Exit)>, account: &mut Account) {
        match death {
            Some((who, exit)) if exit.signal() == Some(libc::SIGKILL) => {
                if self.gave_status {
                    account.correct_status(exit.status());
                }
                account.explain(format!("{who} {exit}"), false);
            }
            Some((who, exit)) => {
                account.explain(format!("{}; also, {who} {exit}", self.line), self.stands);
            }
            None => account.explain(self.line, self.stands),
        }
    }
}

/// Names a rank other than `first` that died of a signal.
fn other_death(world: &World, first: Proc) -> Option<(String, Exit)> {
    let mut deaths = world.departures().deaths_by_signal().iter();
    let &(rank, exit) = deaths.find(|&&(rank, _)| Proc { world: world.id(), rank } != first)?;
    Some((world.name_rank(rank), exit))
}

//! A spawn's way from being ready to being launched: it gets its slots, or waits for them.

use super::{Descriptors, Load, Prepared, SLOW_LAUNCH, Spawn, Spawns, Stage, Why};
use crate::engine::hub::Action;
use crate::engine::hub::admission::{Applicant, Verdict};
use crate::engine::hub::context::{Context, Timer};
use crate::engine::hub::sharing::Sharing;
use crate::engine::launch::{Command, SpawnId};
use crate::engine::mapping;
use crate::engine::placement::{Placement, Slots};
use crate::model::{OnFailure, Oversubscribe, WorldId};
use crate::wire::link::{Edge, Note};
use crate::wire::pool::Need;
use std::collections::BTreeSet;
use std::time::Duration;

/// How long a rank's spawn that may not oversubscribe waits for slots. A parent can learn of a
/// rank's end from its sockets, before that rank's node has reported it.
const SLOT_TIME: Duration = Duration::from_secs(2);

/// How long a request waits for slots before the user is told.
const LONG_WAIT: Duration = Duration::from_secs(30);

impl Spawns {
    /// Launches a spawn if it gets its slots, and says whether it has. It has a [`Need`] if it has
    /// been waiting.
    pub(super) fn place(
        &mut self,
        cx: &mut Context,
        (slots, sharing): (&mut Slots, &mut Sharing),
        (id, prepared, need): (SpawnId, Prepared, Option<Need>),
        home: usize,
        load: Load,
    ) -> bool {
        let (rule, parent) = (self.rules.oversubscribe, self.spawns[&id].parent());
        let is_wait = rule == Oversubscribe::Wait;
        let has_time = parent.is_some() && (need.is_none() || cx.timers.is_set(Timer::Slots(id)));
        let applicant = Applicant {
            demands: &prepared.demands,
            home,
            rule,
            is_patient: is_wait || has_time,
            is_waiting: need.is_some(),
            is_oldest: self.need().is_none_or(|other| other.request > id),
            has_no_choice: self.rules.is_local,
        };
        let stage = match (applicant.apply(slots, sharing), need) {
            (Verdict::NotYet | Verdict::LacksSlots, Some(need)) => {
                Stage::LacksSlots(prepared, need)
            }
            (Verdict::NotYet, None) => Stage::Ready(prepared),
            (Verdict::LacksSlots, None) => {
                match is_wait {
                    true => cx.timers.set(Timer::LongWait(id), LONG_WAIT),
                    false => cx.timers.set(Timer::Slots(id), SLOT_TIME),
                }
                let need = slots.need(id, &prepared.demands, home, is_wait);
                Stage::LacksSlots(prepared, need)
            }
            (Verdict::Refused(reason), _) => {
                self.fail(cx, slots, id, Why::Refused(reason));
                return false;
            }
            (Verdict::Placed { placement, held, is_forced }, _) => {
                let checked = parent.map_or(Ok(()), |_| self.check_descriptors(&placement, load));
                self.spawns.entry(id).and_modify(|spawn| spawn.held = held);
                match &checked {
                    Ok(()) => self.launch(cx, slots, (id, prepared), &placement, is_forced),
                    Err(reason) => self.fail(cx, slots, id, Why::Refused(reason.clone())),
                }
                return checked.is_ok();
            }
        };
        self.spawns.entry(id).and_modify(|spawn| spawn.stage = stage);
        false
    }

    fn launch(
        &mut self,
        cx: &mut Context,
        slots: &Slots,
        (id, prepared): (SpawnId, Prepared),
        placed: &Placement,
        is_forced: bool,
    ) {
        let Some(spawn) = self.spawns.get_mut(&id) else { return };
        let (request, parent) = (&prepared.request, spawn.parent());
        if is_forced {
            let label = &spawn.label;
            cx.say(format!("{label} oversubscribes, as all that hold slots are waiting for more"));
        }
        let mut launch = slots.launch(request, placed, parent);
        launch.gpus.clone_from(&spawn.held.gpus);
        let policy = mapping::of_world(request, spawn.placement.clone());
        launch.needs_topology = policy.binds() || policy.reports;
        launch.continues = self.rules.on_failure_of(request) == OnFailure::Continue;
        if let (true, Some(proc)) = (self.rules.trace, parent) {
            let mut text = format!("placed {} on {}", spawn.label, launch.hosts.join(","));
            let ignored = BTreeSet::from_iter(request.commands.iter().flat_map(mapping::ignored));
            if !ignored.is_empty() {
                text += &format!(", ignoring {}", Vec::from_iter(ignored).join(" "));
            }
            cx.act(Action::Trace(Note { micros: None, proc, edge: Edge::Moment, text }));
        }
        let programs = launch.programs.clone();
        spawn.stage = Stage::Launching { spawn: prepared, programs, interrupted: false };
        cx.timers.cancel(Timer::Slots(id));
        cx.timers.cancel(Timer::LongWait(id));
        cx.timers.set(Timer::SlowLaunch(id), SLOW_LAUNCH);
        cx.command(Command::Start { spawn: id, launch: Box::new(launch) });
    }

    /// Whether enough descriptors are left for one more world, on these hosts.
    fn check_descriptors(&self, placed: &Placement, load: Load) -> Result<(), String> {
        let Descriptors { limit, spare, per_world } = self.rules.descriptors;
        let launches = self.spawns.values().map(|spawn| &spawn.held.hosts).chain([&placed.hosts]);
        let of_launch = |hosts: &Vec<usize>| per_world + BTreeSet::from_iter(hosts).len() as u64;
        let of_launches: u64 = launches.filter(|hosts| !hosts.is_empty()).map(of_launch).sum();
        if load.worlds * per_world + load.nodes + of_launches > spare {
            return Err(format!(
                "the limit of {limit} open files leaves no room for another world: raise `ulimit \
                 -Hn` where srun or `brood run` runs, or let some children end first"
            ));
        }
        Ok(())
    }

    /// Takes [`Timer::LongWait`].
    pub fn tell_of_wait(&self, cx: &mut Context, id: SpawnId) {
        let Some(Spawn { label, processes, .. }) = self.spawns.get(&id) else { return };
        let seconds = LONG_WAIT.as_secs();
        let line = format!(
            "{processes} of {label} have waited {seconds} s for free slots: see `brood ps`"
        );
        cx.say_about("a long wait".into(), line);
    }

    fn waiting(&self) -> impl Iterator<Item = (&Spawn, &Need)> {
        self.spawns.values().filter_map(|spawn| match &spawn.stage {
            Stage::LacksSlots(_, need) => Some((spawn, need)),
            _ => None,
        })
    }

    /// That of the oldest request which waits only for free slots.
    pub fn need(&self) -> Option<&Need> {
        self.waiting().find(|(spawn, _)| spawn.is_due).map(|(_, need)| need)
    }

    /// Whether any waits for as long as that takes.
    pub fn are_queued(&self) -> bool {
        self.waiting().any(|(_, need)| need.may_be_forced)
    }

    /// The worlds that cannot go on until slots are free.
    pub fn waiting_parents(&self) -> impl Iterator<Item = WorldId> {
        self.waiting().filter_map(|(spawn, _)| Some(spawn.parent()?.world))
    }
}

//! The symptoms that are not yet acted on. Each in turn gets its victims from [`policy`] and its
//! line from [`diagnosis`].

use super::context::{Context, Timer};
use super::job::Job;
use super::symptom::{Case, Symptom};
use super::worlds::Worlds;
use super::{diagnosis, policy};
use crate::model::{Proc, WorldId};
use std::collections::BTreeSet;

#[derive(Default)]
pub struct Failures {
    /// In the order in which they were seen.
    cases: Vec<Case>,
    last: u64,
}

/// What follows from one cause.
pub struct Decision {
    pub world: WorldId,
    pub cause: Symptom,
    /// Empty if everything may run on.
    pub victims: BTreeSet<WorldId>,
    pub lost: Option<Proc>,
    /// Absent if there is nothing that Slurm would not say.
    pub line: Option<String>,
    pub status: u8,
    /// Whether the world had run on for a while after the symptom.
    pub outlived: bool,
    /// Whether the symptom may be a reaction to a death that has yet to be reported.
    pub doubtful: bool,
}

impl Failures {
    /// What happens in a world that has been killed is only an effect of that.
    pub fn note(
        &mut self,
        cx: &mut Context,
        (worlds, job): (&Worlds, &mut Job),
        id: WorldId,
        symptom: Symptom,
    ) {
        let Some(world) = worlds.get(id) else { return };
        let known =
            self.cases.iter().any(|case| case.world == id && case.symptom.is_like(&symptom));
        if known || world.is_killed() || world.has_ended() {
            return;
        }
        if !worlds.is_plain(id) && !matches!(symptom, Symptom::Failed(_)) {
            job.ask(cx);
        }
        self.last += 1;
        if let Some(patience) = policy::patience(&symptom) {
            cx.timers.set(Timer::Patience(self.last), patience);
        }
        let connected = worlds.connected_to(id);
        let some_run = world.departures().ranks().len() < world.info().layout.size() as usize;
        let witnessed = connected.len() > 1 || some_run;
        self.cases.push(Case { number: self.last, world: id, symptom, connected, witnessed });
    }

    pub fn is_empty(&self) -> bool {
        self.cases.is_empty()
    }

    /// Whether a world's end must wait for a decision.
    pub fn involves(&self, id: WorldId) -> bool {
        self.cases.iter().any(|case| case.connected.contains(&id))
    }

    /// The next decision that is due. The caller kills its victims before it asks again.
    pub fn decide(&mut self, cx: &mut Context, worlds: &Worlds, job: &Job) -> Option<Decision> {
        self.close(cx, |case| worlds.get(case.world).is_none_or(|world| world.is_killed()));
        let decisive = self.cases.iter().find(|case| policy::is_decisive(case, worlds));
        let trigger = decisive.or_else(|| self.ripe(cx, worlds, job))?;
        let related = || {
            self.cases.iter().filter(|case| {
                trigger.connected.contains(&case.world) || case.connected.contains(&trigger.world)
            })
        };
        let cause = diagnosis::likeliest(related())?;
        let world = worlds.get(cause.world)?;

        // Slurm signals every step of an ending job itself.
        let mut victims = BTreeSet::new();
        if decisive.is_some() || job.ending().is_none() {
            victims.extend(policy::victims(trigger, &self.cases, worlds));
            victims.extend(policy::victims(cause, &self.cases, worlds));
        }

        let outlived =
            !cx.timers.is_set(Timer::Patience(cause.number)) && world.outcome().is_none();
        let mut line = diagnosis::describe(&cause.symptom, world, outlived);
        let companion = diagnosis::companion(cause, related());
        if let Some(other) = companion
            && let Some(its_world) = worlds.get(other.world)
        {
            line += &format!("; also, {}", diagnosis::describe(&other.symptom, its_world, true));
        }
        let left = matches!(cause.symptom, Symptom::Left { .. });
        let had_effects = cause.witnessed && world.protocol().is_some() && !left;
        let worth_saying = !victims.is_empty() || had_effects || job.ending().is_some();
        let decision = Decision {
            world: cause.world,
            cause: cause.symptom.clone(),
            lost: policy::lost_rank(cause),
            line: worth_saying.then_some(line),
            status: diagnosis::status(&cause.symptom, world),
            outlived,
            doubtful: companion.is_none() && diagnosis::could_be_reaction(&cause.symptom),
            victims,
        };
        let mut explained = BTreeSet::from([trigger.number, cause.number]);
        if worth_saying {
            explained.extend(related().map(|case| case.number));
        }
        self.close(cx, |case| explained.contains(&case.number));
        Some(decision)
    }

    /// The likeliest case, once the controller has had its say and patience is at an end.
    fn ripe(&self, cx: &Context, worlds: &Worlds, job: &Job) -> Option<&Case> {
        let case = diagnosis::likeliest(self.cases.iter()).filter(|_| !job.is_awaited(cx))?;
        let patient = cx.timers.is_set(Timer::Patience(case.number)) && job.ending().is_none();
        (!patient || !policy::is_worth_waiting(case, worlds)).then_some(case)
    }

    fn close(&mut self, cx: &mut Context, done: impl Fn(&Case) -> bool) {
        for case in self.cases.extract_if(.., |case| done(case)) {
            cx.timers.cancel(Timer::Patience(case.number));
        }
    }
}

//! The symptoms that are not yet acted on. Each in turn gets its victims from [`policy`] and its
//! line from [`diagnosis`].

use super::context::{Context, Timer};
use super::job::Job;
use super::symptom::{Case, Symptom};
use super::world::World;
use super::worlds::Worlds;
use super::{diagnosis, policy};
use crate::model::{Proc, WorldId};
use std::collections::BTreeSet;
use std::time::Duration;

/// How far apart ranks may die of one signal to their step.
const AT_ONCE: Duration = Duration::from_millis(100);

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
    /// The worlds that were connected, and must be told of the victims unless they are among them.
    pub connected: BTreeSet<WorldId>,
    /// Whether the wrapper of a lone program may run on, if its world is a victim.
    pub spares_wrapper: bool,
    /// Whether the other ranks have been told, and run on.
    pub survived: bool,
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
    pub fn note(
        &mut self,
        cx: &mut Context,
        (worlds, job): (&Worlds, &mut Job),
        id: WorldId,
        symptom: Symptom,
    ) {
        let Some(world) = worlds.get(id) else { return };
        // Where the others run on, each rank's death is a failure of its own.
        let is_like = |case: &Case| case.world == id && case.symptom.is_like(&symptom);
        let survived = policy::is_survived(&symptom, world);
        let known = !survived && self.cases.iter().any(is_like);
        if known || is_effect(&symptom, world) || world.has_ended() {
            return;
        }
        if !worlds.is_plain(id) && !matches!(symptom, Symptom::Failed(_)) {
            job.ask(cx);
        }
        self.last += 1;
        if let Some(patience) = policy::patience(&symptom, world) {
            cx.timers.set(Timer::Patience(self.last), patience);
        }
        let connected = worlds.connected_to(id);
        let some_run = world.departures().ranks().len() < world.info().layout.size() as usize;
        let witnessed = connected.len() > 1 || some_run;
        let rule = policy::rule(&symptom, world);
        self.cases.push(Case {
            number: self.last,
            world: id,
            rule,
            reach: policy::reach(rule, id, worlds),
            survived,
            seen: cx.now(),
            is_of_lone_program: world.runs_lone_program() && symptom.rank().is_some(),
            symptom,
            connected,
            witnessed,
        });
    }

    pub fn is_empty(&self) -> bool {
        self.cases.is_empty()
    }

    /// Whether a world's end must wait for a decision.
    pub fn involves(&self, id: WorldId) -> bool {
        self.cases.iter().any(|case| case.reach.contains(&id))
    }

    /// The next decision that is due. The caller kills its victims before it asks again.
    pub fn decide(&mut self, cx: &mut Context, worlds: &Worlds, job: &Job) -> Option<Decision> {
        self.close(cx, |case| {
            worlds.get(case.world).is_none_or(|world| is_effect(&case.symptom, world))
        });
        let decisive = self.cases.iter().find(|case| policy::is_decisive(case, worlds));
        // A death that was survived has its line before whatever the survivors then did.
        let is_earlier = |case: &&Case| {
            case.survived && decisive.is_some_and(|later| case.number < later.number)
        };
        let earlier = self.cases.iter().find(is_earlier);
        let trigger = earlier.or(decisive).or_else(|| self.ripe(cx, worlds, job))?;
        let related = || self.cases.iter().filter(|case| self.are_related(trigger, case, worlds));
        let cause = diagnosis::likeliest(related(), worlds)?;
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
        let survived = cause.survived;
        let status = diagnosis::status(&cause.symptom, world);
        let is_noticed = is_loss(cause)
            || policy::is_missed(cause, worlds)
            || cause.witnessed && status != 0 && world.protocol().is_some();
        let had_effects = had_effects || survived && is_noticed;
        let worth_saying = !victims.is_empty() || had_effects || job.ending().is_some();
        let is_of_root_step =
            |case: &Case| case.world == worlds.root() && case.symptom.rank().is_none();
        let decision = Decision {
            world: cause.world,
            cause: cause.symptom.clone(),
            lost: policy::lost_rank(cause),
            line: worth_saying.then_some(line),
            status,
            outlived,
            connected: &trigger.connected | &cause.connected,
            spares_wrapper: !is_of_root_step(trigger) && !is_of_root_step(cause),
            survived,
            doubtful: !survived
                && companion.is_none()
                && diagnosis::could_be_reaction(&cause.symptom),
            victims,
        };
        let mut explained = BTreeSet::from([trigger.number, cause.number]);
        if worth_saying {
            explained.extend(related().map(|case| case.number));
        }
        self.close(cx, |case| explained.contains(&case.number));
        Some(decision)
    }

    /// Whether two cases may have one cause. Deaths that a world survives do so only if their node
    /// was lost, or if the whole world has left or been killed at once.
    fn are_related(&self, trigger: &Case, other: &Case, worlds: &Worlds) -> bool {
        let Some(world) = worlds.get(trigger.world).filter(|_| trigger.survived) else {
            return trigger.reach.contains(&other.world) || other.reach.contains(&trigger.world);
        };
        if other.number == trigger.number {
            return true;
        }
        let is_over = trigger.is_over(worlds);
        let is_near = |case: &Case| {
            case.world == trigger.world
                && (is_over || case.symptom.node(world) == trigger.symptom.node(world))
        };
        let node_was_lost = || self.cases.iter().any(|case| is_near(case) && is_loss(case));
        let ended_together = is_over
            && other.symptom.is_like(&trigger.symptom)
            && !matches!(trigger.symptom, Symptom::Crashed { .. })
            && other.seen.abs_diff(trigger.seen) < AT_ONCE;
        is_near(other) && (ended_together || node_was_lost())
    }

    /// The likeliest case, once the controller has had its say and patience is at an end.
    fn ripe(&self, cx: &Context, worlds: &Worlds, job: &Job) -> Option<&Case> {
        let case =
            diagnosis::likeliest(self.cases.iter(), worlds).filter(|_| !job.is_awaited(cx))?;
        let patient = cx.timers.is_set(Timer::Patience(case.number)) && job.ending().is_none();
        (!patient || !policy::is_worth_waiting(case, worlds)).then_some(case)
    }

    fn close(&mut self, cx: &mut Context, done: impl Fn(&Case) -> bool) {
        for case in self.cases.extract_if(.., |case| done(case)) {
            cx.timers.cancel(Timer::Patience(case.number));
        }
    }
}

/// What happens in a world that has been killed is only an effect of that, and likewise a program's.
fn is_effect(symptom: &Symptom, world: &World) -> bool {
    world.is_killed() || world.program().is_killed && symptom.rank().is_some()
}

fn is_loss(case: &Case) -> bool {
    matches!(case.symptom, Symptom::NodeLost { .. })
}

//! The symptoms that are not yet acted on. When one is due, it gets its victims from [`policy`],
//! and goes into the log together with those that have the same cause.

use super::context::{Context, Post, Timer};
use super::job::Job;
use super::log::{Incident, Log, Sign};
use super::policy;
use super::report;
use super::roster::Loss;
use super::symptom::{self, Case, Symptom};
use super::world::World;
use super::worlds::Worlds;
use crate::model::{Exit, Proc, WorldId};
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

/// An order to kill worlds, of any hub.
pub struct Killing {
    pub victims: BTreeSet<WorldId>,
    /// The worlds that must be told of the victims, unless they are among them.
    pub audience: BTreeSet<WorldId>,
    /// The rank that PMIx clients hear of first.
    pub lost: Option<Proc>,
    /// Whether only the program ends, in a step whose one task has started that.
    pub spares_wrapper: bool,
    /// For other hubs.
    pub reason: String,
    pub status: u8,
}

impl Failures {
    pub fn note(
        &mut self,
        cx: &mut Context,
        (worlds, job, log): (&Worlds, &mut Job, &mut Log),
        case: Case,
    ) {
        let Some(world) = worlds.get(case.world).filter(|world| !world.has_ended()) else { return };
        if is_effect(&case.symptom, world) {
            return note_effect(cx, &case, worlds, log);
        }
        // Where the others run on, each rank's death is a failure of its own.
        let is_like = |open: &Case| open.world == case.world && open.symptom.is_like(&case.symptom);
        if !case.is_survived && self.cases.iter().any(is_like) {
            return;
        }
        // For the line. A plain step is left to Slurm, which says itself that the job has ended.
        let is_slurms = worlds.is_plain(case.world) && !world.description().fails_as_one;
        if !is_slurms && !matches!(case.symptom, Symptom::Failed(_) | Symptom::Unreachable { .. }) {
            job.ask(cx);
        }
        self.last += 1;
        let patience = policy::patience(&case, world);
        if !patience.is_zero() {
            cx.timers.set(Timer::Patience(self.last), patience);
        }
        self.cases.push(Case { number: self.last, ..case });
    }

    pub fn is_empty(&self) -> bool {
        self.cases.is_empty()
    }

    /// Whether a world's end must wait for a decision.
    pub fn involves(&self, id: WorldId) -> bool {
        self.cases.iter().any(|case| case.world == id || case.reach.contains(&id))
    }

    /// Decides the cases that are due, up to the first that kills.
    pub fn advance(&mut self, cx: &mut Context, worlds: &Worlds, job: &Job, log: &mut Log) {
        for case in self.close(cx, |case| {
            worlds.get(case.world).is_none_or(|world| is_effect(&case.symptom, world))
        }) {
            note_effect(cx, &case, worlds, log);
        }
        while !cx.has_posts()
            && let Some(due) = self.next_due(cx, worlds, job)
        {
            self.decide(cx, due, (worlds, job, log));
        }
    }

    /// The index of a case that is certain. Or else that of the first cause, once it has waited.
    fn next_due(&self, cx: &Context, worlds: &Worlds, job: &Job) -> Option<usize> {
        if let Some(certain) = self.cases.iter().position(|case| policy::is_certain(case, worlds)) {
            // A death that was survived has its line before whatever the survivors then did. The loss
            // of a server is no such thing, if it is why its world cannot go on.
            let comes_first = |case: &Case| match self.cases[certain].symptom {
                Symptom::Aborted { .. } => case.is_survived,
                Symptom::Failed(_) | Symptom::Unreachable { .. } => {
                    case.is_survived && case.symptom.loss().is_none()
                }
                _ => false,
            };
            return self.cases[..certain].iter().position(comes_first).or(Some(certain));
        }
        let first =
            symptom::first_cause(self.cases.iter().map(|c| (&c.symptom, c.is_over(worlds))))?;
        let case = &self.cases[first];
        let is_patient = cx.timers.is_set(Timer::Patience(case.number))
            || matches!(case.symptom, Symptom::Exited { .. }) && cx.timers.is_set(Timer::Signalled);
        let waits = is_patient && job.ending().is_none() && policy::is_worth_waiting(case, worlds)
            || job.is_awaited(cx) && policy::may_be_slurms(case, worlds);
        (!waits).then_some(first)
    }

    fn decide(
        &mut self,
        cx: &mut Context,
        due: usize,
        (worlds, job, log): (&Worlds, &Job, &mut Log),
    ) {
        let due = &self.cases[due];
        let mut related: Vec<_> =
            self.cases.iter().filter(|case| self.are_related(due, case, worlds)).collect();
        let first =
            symptom::first_cause(related.iter().map(|case| (&case.symptom, case.is_over(worlds))));
        let cause = first.map_or(due, |index| related[index]);
        let victims_of = |case| policy::victims(case, &self.cases, worlds, job.ending().is_some());
        let victims = &victims_of(due) | &victims_of(cause);

        // A symptom that calls for more than these victims is a failure of its own.
        related.retain(|case| victims_of(case).is_subset(&victims));
        let signs =
            related.iter().filter_map(|case| Some(sign(cx, case, worlds.get(case.world)?, worlds)));
        let incident = Incident {
            signs: signs.collect(),
            has_killed: !victims.is_empty(),
            has_killed_first_world: worlds.root_is_live_among(&victims),
            follows_failed_spawn: cause.follows_failed_spawn,
            other_death: None,
        };
        // If nothing came of it, the other symptoms are still to be judged.
        let mut closed = BTreeSet::from([due.number, cause.number]);
        if incident.has_killed || incident.cause().was_noticed {
            closed.extend(related.iter().map(|case| case.number));
        }
        let is_of_first_step =
            |case: &&Case| case.world == worlds.root() && case.symptom.rank().is_none();
        let killing = Killing {
            victims: victims.clone(),
            audience: &due.connected | &cause.connected,
            lost: cause.lost_rank(),
            spares_wrapper: !related.iter().any(is_of_first_step),
            reason: report::describe(&incident),
            status: report::status_of(&incident).max(1),
        };
        if worlds.get(cause.world).is_some_and(|world| cause.symptom.stops_start(world)) {
            // Whoever has asked for the world gets the reason, in place of the user.
            cx.post(Post::NotStarted(cause.world, killing));
        } else {
            log.add_incident(cx, incident, victims);
            if !killing.victims.is_empty() {
                cx.post(Post::Kill(killing));
            }
        }
        self.close(cx, |case| closed.contains(&case.number));
    }

    /// Whether two cases may have one cause. Deaths that a world survives do so only if their node
    /// was lost, or if the whole world has left or been killed at once.
    fn are_related(&self, due: &Case, other: &Case, worlds: &Worlds) -> bool {
        if other.number == due.number {
            return true;
        }
        let Some(world) = worlds.get(due.world).filter(|_| due.is_survived) else {
            return due.reach.contains(&other.world) || other.reach.contains(&due.world);
        };
        let is_over = due.is_over(worlds);
        let is_near = |case: &Case| {
            case.world == due.world
                && (is_over || case.symptom.node(world) == due.symptom.node(world))
        };
        let node_was_lost =
            || self.cases.iter().any(|case| is_near(case) && case.symptom.loss().is_some());
        let ended_together = is_over
            && other.symptom.is_like(&due.symptom)
            && !matches!(due.symptom, Symptom::Crashed { .. })
            && other.seen.abs_diff(due.seen) < AT_ONCE;
        is_near(other) && (ended_together || node_was_lost())
    }

    fn close(&mut self, cx: &mut Context, done: impl Fn(&Case) -> bool) -> Vec<Case> {
        let closed: Vec<_> = self.cases.extract_if(.., |case| done(case)).collect();
        closed.iter().for_each(|case| cx.timers.cancel(Timer::Patience(case.number)));
        closed
    }
}

/// What happens in a world that has been killed is only an effect of that, and likewise a program's.
fn is_effect(symptom: &Symptom, world: &World) -> bool {
    world.is_killed() || world.program().is_killed && symptom.rank().is_some()
}

/// An effect may still tell more of its cause, unless brood's own cancel has brought it about.
fn note_effect(cx: &Context, case: &Case, worlds: &Worlds, log: &mut Log) {
    if let Some(world) = worlds.get(case.world).filter(|world| !world.departures().is_cancelled()) {
        log.add_late_sign(sign(cx, case, world, worlds));
    }
}

/// All that the log needs to know of a case.
fn sign(cx: &Context, case: &Case, world: &World, worlds: &Worlds) -> Sign {
    let (symptom, speaks) = (&case.symptom, world.protocol().is_some());
    let node = symptom.node(world);
    let has_failed = symptom.exit().is_some_and(|exit| exit.status() != 0);
    let was_seen = case.is_witnessed && speaks;
    let was_noticed = match symptom {
        // The way in which a rank has acted on SIGTERM is its own.
        _ if world.is_warned() && symptom.exit().is_some_and(symptom::may_follow_term) => false,
        // No `srun` of the user's says so.
        _ if world.description().fails_as_one && symptom.exit() == Some(Exit::OutOfMemory) => true,
        Symptom::NodeLost { .. } if case.is_survived || world.is_warned() => true,
        Symptom::Left { .. } if !case.is_survived => false,
        Symptom::Left { .. } => was_seen && has_failed || policy::is_missed(case, worlds),
        _ => was_seen || case.is_survived && policy::is_missed(case, worlds),
    };
    let is_settling =
        symptom.loss() == Some(Loss::Server) && cx.timers.is_set(Timer::Patience(case.number));
    Sign {
        world: case.world,
        symptom: symptom.clone(),
        host: node.map(|node| world.host(node)).unwrap_or_default(),
        is_of_first_world: case.world == worlds.root(),
        is_orderly: node.is_some_and(|node| world.roster().is_orderly(node)),
        is_survived: case.is_survived,
        had_started: !world.is_unstarted(),
        was_noticed,
        launch_status: world.outcome().map(|end| end.exit.status()),
        was_outlived: !is_settling && world.outcome().is_none(),
    }
}

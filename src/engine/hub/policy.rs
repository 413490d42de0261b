//! Who ends because of a symptom, and when. What the user is told has no say in this.

use super::roster::Loss;
use super::symptom::{Case, Symptom};
use super::world::World;
use super::worlds::Worlds;
use crate::model::{Exit, LOCAL_JOB, OnFailure, WorldId};
use std::collections::BTreeSet;
use std::time::Duration;

/// Whom a symptom of a world kills.
#[derive(Clone, Copy, PartialEq)]
enum Whom {
    Nobody,
    /// The world alone.
    Itself,
    /// The world and its descendants.
    Offspring,
    /// The worlds that it is connected to, of any hub.
    Connected,
    /// Those, and its descendants that are no longer connected.
    Both,
}

#[derive(Clone, Copy, PartialEq)]
enum When {
    Always,
    /// If ranks of a connected world may be waiting for others.
    IfMissed,
    /// That, or if the world has descendants.
    IfMissedOrParent,
    /// If any of the world's own ranks still runs.
    IfOthersRun,
}

/// Who dies. [`victims`] adds two exceptions, and spares ranks that have been sent SIGTERM.
#[rustfmt::skip]
fn table(symptom: &Symptom, rule: OnFailure) -> (When, Whom) {
    use {Symptom::*, When::*, Whom::*};
    let [family, world, continues] = match symptom {
        //                           OnFailure=family               world                          continue
        Aborted { .. } | Failed(_) => [(Always, Connected),         (Always, Offspring),           (Always, Itself)],
        Unreachable { .. }         => [(Always, Connected),         (Always, Offspring),           (Always, Itself)],
        LaunchEnded(_)             => [(Always, Both),              (Always, Offspring),           (Always, Itself)],
        NodeLost { .. }            => [(Always, Both),              (Always, Offspring),           (Always, Nobody)],
        Killed { .. }              => [(IfMissedOrParent, Both),    (IfMissedOrParent, Offspring), (Always, Nobody)],
        Crashed { .. }             => [(IfMissed, Connected),       (IfMissedOrParent, Offspring), (Always, Nobody)],
        Missed { .. }              => [(Always, Connected),         (Always, Offspring),           (Always, Nobody)],
        Left { .. }                => [(IfMissed, Connected),       (IfMissed, Offspring),         (Always, Nobody)],
        Exited { .. }              => [(IfOthersRun, Connected),    (IfOthersRun, Offspring),      (Always, Nobody)],
    };
    match rule {
        OnFailure::Family => family,
        OnFailure::World => world,
        OnFailure::Continue => continues,
    }
}

/// How long a case waits before it kills, because the others may end well by themselves or Slurm
/// may be ending them.
pub fn patience(case: &Case, world: &World) -> Duration {
    let is_of_script = |rank| world.departures().is_interrupted(rank) && !case.is_of_lone_program;
    Duration::from_millis(match case.symptom {
        Symptom::Left { .. } | Symptom::Exited { .. } => 2000,
        // The programs of all tasks may fail together, and their scripts then go on.
        Symptom::Crashed { rank, .. } | Symptom::Killed { rank, .. } if is_of_script(rank) => 2000,
        // Slurm's SIGTERM reaches the steps of a job one after another.
        _ if world.is_warned() => 1000,
        // `scancel` kills the servers with the ranks.
        Symptom::NodeLost { loss: Loss::Server, .. } => 1000,
        Symptom::Killed { exit, .. } if exit.signal() != Some(libc::SIGKILL) => 1000,
        // Nobody is to be killed, and the whole step may be going.
        Symptom::Killed { .. } if case.is_survived => 1000,
        // A rank may have acted on Slurm's SIGTERM before its node server has had that.
        Symptom::Crashed { exit: Exit::Code(_), .. }
        | Symptom::Missed { exit: Exit::Code(_), .. }
            if world.id().job != LOCAL_JOB =>
        {
            100
        }
        _ => 0,
    })
}

/// Whether a case is beyond doubt, so that it waits for no earlier one.
pub fn is_certain(case: &Case, worlds: &Worlds) -> bool {
    match case.symptom {
        Symptom::Aborted { .. } => !worlds.get(case.world).is_some_and(World::is_warned),
        Symptom::Failed(_) | Symptom::Unreachable { .. } | Symptom::LaunchEnded(_) => true,
        Symptom::NodeLost { loss: Loss::Server, .. } => case.is_over(worlds),
        Symptom::NodeLost { .. } => true,
        _ => false,
    }
}

/// Whether a death may be Slurm's ending the job, so that the controller has a say first.
pub fn may_be_slurms(case: &Case, worlds: &Worlds) -> bool {
    let signal = case.symptom.exit().and_then(Exit::signal);
    signal == Some(libc::SIGTERM) || worlds.get(case.world).is_some_and(World::is_warned)
}

/// Whether more patience could change anything.
pub fn is_worth_waiting(case: &Case, worlds: &Worlds) -> bool {
    let Some(world) = worlds.get(case.world) else { return false };
    match case.symptom {
        Symptom::Left { .. } | Symptom::Crashed { .. } => is_missed(case, worlds),
        Symptom::Exited { .. } => world.has_running_ranks(),
        // Its wrapper has outlived it, so the step was not cancelled.
        Symptom::Killed { rank, .. }
            if case.is_of_lone_program && world.departures().is_interrupted(rank) =>
        {
            false
        }
        _ => !case.is_over(worlds),
    }
}

/// The world's `OnFailure`. But MPICH cannot be told that a child will never connect, and would wait
/// for it for ever.
pub fn rule(symptom: &Symptom, world: &World) -> OnFailure {
    let spawned = world.description();
    let is_silent = symptom.rank().is_some_and(|rank| world.departures().silent().contains(&rank));
    if is_silent && spawned.awaited && spawned.port.is_none() {
        return OnFailure::Family;
    }
    spawned.on_failure
}

/// Whether the world's other ranks are told at once, and run on.
pub fn is_survived(symptom: &Symptom, world: &World) -> bool {
    table(symptom, rule(symptom, world)).1 == Whom::Nobody && !symptom.stops_start(world)
}

/// The worlds whose symptoms may have the same cause as one of `id`.
pub fn reach(rule: OnFailure, id: WorldId, worlds: &Worlds) -> BTreeSet<WorldId> {
    match rule {
        OnFailure::Family => worlds.connected_to(id),
        OnFailure::World => worlds.offspring(id).into_iter().collect(),
        OnFailure::Continue => BTreeSet::from([id]),
    }
}

/// Whether ranks of a world that was connected may be waiting for others.
pub fn is_missed(case: &Case, worlds: &Worlds) -> bool {
    case.connected.iter().any(|&id| match worlds.get(id) {
        Some(world) => world.needs_others(),
        None => worlds.foreign_hub(id).is_some(),
    })
}

/// The worlds, of any hub, that must end. `others` are the other open cases.
pub fn victims(
    case: &Case,
    others: &[Case],
    worlds: &Worlds,
    job_is_ending: bool,
) -> BTreeSet<WorldId> {
    let Some(world) = worlds.get(case.world) else { return BTreeSet::new() };
    let offspring = worlds.offspring(case.world);
    let is_parent = offspring.len() > 1;
    let (when, mut whom) = table(&case.symptom, case.rule);
    let mut applies = match when {
        When::Always => true,
        When::IfMissed => is_missed(case, worlds),
        When::IfMissedOrParent => is_missed(case, worlds) || is_parent,
        When::IfOthersRun => world.has_running_ranks(),
    };
    // A world cannot do without what it has lost before it had started. And with the first step's only task, or its program,
    // goes the only one who could use its descendants.
    let is_only_task = case.world == worlds.root() && world.info().layout.size() == 1;
    let is_master = case.is_of_lone_program || is_only_task && case.rule == OnFailure::Continue;
    let came_too_early =
        case.symptom.stops_start(world) || whom == Whom::Nobody && !case.is_survived;
    if came_too_early || is_master && is_parent && case.symptom.is_death() {
        applies = true;
        whom = if case.rule == OnFailure::Family { Whom::Both } else { Whom::Offspring };
    }

    let mut victims = BTreeSet::new();
    match whom {
        _ if !applies => {}
        Whom::Nobody => {}
        Whom::Itself => victims.extend([case.world]),
        Whom::Offspring => victims.extend(offspring),
        Whom::Connected => victims.extend(connected(case, others, worlds)),
        Whom::Both => victims.extend(connected(case, others, worlds).chain(offspring)),
    }
    if !is_deliberate(case, worlds) {
        let is_spared = |id| job_is_ending || worlds.get(id).is_some_and(World::is_warned);
        victims.retain(|&id| !is_spared(id) || id == case.world && case.symptom.stops_start(world));
    }
    victims
}

/// A world that was connected and has finalized since runs on, unless it has only crashed.
fn connected(case: &Case, others: &[Case], worlds: &Worlds) -> impl Iterator<Item = WorldId> {
    let is_affected = |&id: &WorldId| {
        others.iter().any(|other| other.world == id)
            || worlds.get(id).is_none_or(World::needs_others)
    };
    case.connected.iter().copied().filter(is_affected).chain(worlds.connected_to(case.world))
}

/// Whether it is an abort that the program has chosen. An MPI library also aborts when a peer has
/// left or a spawn has failed, and that must not cut short the others' time to save their work.
fn is_deliberate(case: &Case, worlds: &Worlds) -> bool {
    matches!(case.symptom, Symptom::Aborted { .. })
        && !case.follows_failed_spawn
        && !worlds.any_left_early()
}

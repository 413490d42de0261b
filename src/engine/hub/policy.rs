//! Who ends because of a symptom, and when. What the user is told has no say in this.

use super::roster::Loss;
use super::symptom::{Case, Symptom};
use super::world::World;
use super::worlds::Worlds;
use crate::model::{Exit, OnFailure, Proc, WorldId};
use std::collections::BTreeSet;
use std::time::Duration;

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
    let ends_world =
        matches!(symptom, Symptom::Aborted { .. } | Symptom::Failed(_) | Symptom::LaunchEnded(_));
    rule(symptom, world) == OnFailure::Continue && !ends_world && !world.is_unstarted()
}

/// The worlds whose symptoms may have the same cause as one of `id`.
pub fn reach(rule: OnFailure, id: WorldId, worlds: &Worlds) -> BTreeSet<WorldId> {
    match rule {
        OnFailure::Family => worlds.connected_to(id),
        OnFailure::World => worlds.offspring(id).into_iter().collect(),
        OnFailure::Continue => BTreeSet::from([id]),
    }
}

/// Whether a case kills at once, however the job stands: an abort, a cancel, or a fault that is
/// certain. The others may be Slurm's way of ending the job, which gives ranks time to save their
/// work.
pub fn is_decisive(case: &Case, worlds: &Worlds) -> bool {
    match case.symptom {
        Symptom::Aborted { .. } | Symptom::Failed(_) | Symptom::LaunchEnded(_) => true,
        Symptom::NodeLost { loss: Loss::Server, .. } => case.is_over(worlds),
        Symptom::NodeLost { .. } => true,
        _ => false,
    }
}

/// How long to see whether a world ends by itself.
pub fn patience(symptom: &Symptom, world: &World) -> Option<Duration> {
    match symptom {
        // The programs of all tasks may fail together, and their scripts then go on.
        Symptom::Crashed { rank, .. }
            if world.departures().is_interrupted(*rank) && !world.runs_lone_program() =>
        {
            Some(Duration::from_secs(2))
        }
        Symptom::NodeLost { loss: Loss::Server, .. } | Symptom::Killed { .. } => {
            Some(Duration::from_secs(1))
        }
        Symptom::Left { .. } => Some(Duration::from_secs(2)),
        _ => None,
    }
}

/// Whether more patience could change anything.
pub fn is_worth_waiting(case: &Case, worlds: &Worlds) -> bool {
    match case.symptom {
        Symptom::Left { .. } | Symptom::Crashed { .. } => is_missed(case, worlds),
        // Its wrapper has outlived it, so the step was not cancelled.
        Symptom::Killed { rank, .. } if case.is_of_lone_program => {
            let is_spared = |world: &World| world.departures().is_interrupted(rank);
            !case.is_over(worlds) && !worlds.get(case.world).is_some_and(is_spared)
        }
        _ => !case.is_over(worlds),
    }
}

/// Whether ranks of a world that was connected may be waiting for others.
pub fn is_missed(case: &Case, worlds: &Worlds) -> bool {
    case.connected.iter().any(|&id| match worlds.get(id) {
        Some(world) => world.needs_others(),
        None => worlds.foreign_hub(id).is_some(),
    })
}

/// Who ends for a case.
#[derive(Clone, Copy, PartialEq)]
enum Toll {
    Nobody,
    /// The world ends, and so do those that the rule ties to it.
    World,
    /// Its descendants end too, even if they are no longer connected.
    WithDescendants,
}

fn toll(case: &Case, world: &World, worlds: &Worlds) -> Toll {
    let has_descendants = worlds.offspring(case.world).len() > 1;
    // Nobody is left to use the workers of the first step's only task.
    let is_only_task = case.world == worlds.root() && world.info().layout.size() == 1;
    let is_their_master = case.is_of_lone_program || case.survived && is_only_task;
    if world.is_unstarted() || is_their_master && has_descendants && has_died(&case.symptom) {
        return Toll::WithDescendants;
    }
    if case.survived {
        return Toll::Nobody;
    }
    let only_if = |is_needed: bool, toll: Toll| if is_needed { toll } else { Toll::Nobody };
    match (&case.symptom, case.rule) {
        (
            Symptom::Aborted { .. } | Symptom::Failed(_) | Symptom::LaunchEnded(_),
            OnFailure::Continue,
        ) => {
            if is_only_task {
                Toll::WithDescendants
            } else {
                Toll::World
            }
        }
        (Symptom::NodeLost { .. } | Symptom::LaunchEnded(_), _) => Toll::WithDescendants,
        (Symptom::Killed { .. }, _) | (Symptom::Crashed { .. }, OnFailure::World) => {
            only_if(is_missed(case, worlds) || has_descendants, Toll::WithDescendants)
        }
        (Symptom::Aborted { .. } | Symptom::Failed(_) | Symptom::Missed { .. }, _) => Toll::World,
        (Symptom::Crashed { .. } | Symptom::Left { .. }, _) => {
            only_if(is_missed(case, worlds), Toll::World)
        }
    }
}

/// The worlds, of any hub, that must end. `others` are the other open cases.
pub fn victims(case: &Case, others: &[Case], worlds: &Worlds) -> BTreeSet<WorldId> {
    let Some(world) = worlds.get(case.world) else { return BTreeSet::new() };
    let (toll, descendants) = (toll(case, world, worlds), worlds.offspring(case.world));
    match (case.rule, toll) {
        (_, Toll::Nobody) => return BTreeSet::new(),
        (OnFailure::Continue, Toll::World) => return BTreeSet::from([case.world]),
        (OnFailure::World | OnFailure::Continue, _) => return descendants.into_iter().collect(),
        (OnFailure::Family, _) => {}
    }
    // A world that was connected and has finalized since runs on, unless it has only crashed.
    let mut victims = case.connected.clone();
    victims.retain(|&id| {
        others.iter().any(|other| other.world == id)
            || worlds.get(id).is_none_or(World::needs_others)
    });
    victims.extend(worlds.connected_to(case.world));
    if toll == Toll::WithDescendants {
        victims.extend(descendants);
    }
    victims
}

/// False for a rank that is known to have exited with status 0, or to have been asked to.
fn has_died(symptom: &Symptom) -> bool {
    match symptom {
        Symptom::Left { exit, .. } => *exit == Exit::Unknown,
        _ => true,
    }
}

/// The rank whose loss PMIx clients are told of before they are killed.
pub fn lost_rank(case: &Case) -> Option<Proc> {
    match case.symptom {
        Symptom::Killed { rank, .. }
        | Symptom::Crashed { rank, .. }
        | Symptom::Left { rank, .. } => Some(Proc { world: case.world, rank }),
        _ => None,
    }
}

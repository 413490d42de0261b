//! Who ends because of a symptom, and when. What the user is told has no say in this.

use super::roster::Loss;
use super::symptom::{Case, Symptom};
use super::world::World;
use super::worlds::Worlds;
use crate::model::{Proc, WorldId};
use std::collections::BTreeSet;
use std::time::Duration;

/// Whether a case kills at once, however the job stands: an abort, a cancel, or a fault that is
/// certain. The others may be Slurm's way of ending the job, which gives ranks time to save their
/// work.
pub fn is_decisive(case: &Case, worlds: &Worlds) -> bool {
    match case.symptom {
        Symptom::Aborted { .. } | Symptom::Failed(_) | Symptom::LaunchEnded(_) => true,
        Symptom::NodeLost { loss: Loss::Server, .. } => is_over(case, worlds),
        Symptom::NodeLost { .. } => true,
        _ => false,
    }
}

/// How long to see whether a world ends by itself.
pub fn patience(symptom: &Symptom) -> Option<Duration> {
    match symptom {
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
        Symptom::Left { .. } => is_missed(case, worlds),
        _ => !is_over(case, worlds),
    }
}

fn is_over(case: &Case, worlds: &Worlds) -> bool {
    worlds.get(case.world).is_none_or(|world| world.outcome().is_some())
}

/// Whether ranks of a world that was connected may be waiting for others.
fn is_missed(case: &Case, worlds: &Worlds) -> bool {
    case.connected.iter().any(|&id| match worlds.get(id) {
        Some(world) => world.needs_others(),
        None => worlds.foreign_hub(id).is_some(),
    })
}

/// The worlds, of any hub, that must end. `others` are the other open cases.
pub fn victims(case: &Case, others: &[Case], worlds: &Worlds) -> BTreeSet<WorldId> {
    let descendants = worlds.subtree(case.world);
    let (fatal, takes_descendants) = match case.symptom {
        _ if worlds.get(case.world).is_some_and(World::is_unstarted) => (true, true),
        Symptom::NodeLost { .. } | Symptom::LaunchEnded(_) => (true, true),
        Symptom::Killed { .. } => (is_missed(case, worlds) || descendants.len() > 1, true),
        Symptom::Aborted { .. } | Symptom::Failed(_) | Symptom::Missed { .. } => (true, false),
        Symptom::Crashed { .. } | Symptom::Left { .. } => (is_missed(case, worlds), false),
    };
    if !fatal {
        return BTreeSet::new();
    }
    // A world that was connected and has finalized since runs on, unless it has only crashed.
    let mut victims = case.connected.clone();
    victims.retain(|&id| {
        others.iter().any(|other| other.world == id)
            || worlds.get(id).is_none_or(World::needs_others)
    });
    victims.extend(worlds.connected_to(case.world));
    if takes_descendants {
        victims.extend(descendants);
    }
    victims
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

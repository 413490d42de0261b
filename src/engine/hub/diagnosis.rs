//! From symptoms to their likeliest cause, its one line and its exit status.

use super::roster::Loss;
use super::symptom::{Case, Leaving, Symptom, Waiter};
use super::world::World;
use super::worlds::Worlds;
use crate::model::{Exit, shown};

/// The status of a process that SIGKILL ended.
pub const KILLED: u8 = 137;

/// The first symptom explains those after it, with two exceptions. A rank that merely left explains
/// least. And whatever takes a whole node or launch with it may show in a rank first.
pub fn likeliest<'a>(
    cases: impl Iterator<Item = &'a Case> + Clone,
    worlds: &Worlds,
) -> Option<&'a Case> {
    let sweep = |case: &Case| match case.symptom {
        Symptom::LaunchEnded(_) | Symptom::NodeLost { loss: Loss::Stepd | Loss::CutOff, .. } => 4,
        // One cancel takes all forked worlds. The first of them to be over tells its status.
        Symptom::NodeLost { .. } if case.is_over(worlds) => 3,
        Symptom::NodeLost { .. } => 2,
        Symptom::Killed { .. } => 1,
        _ => 0,
    };
    let mut telling = cases.clone().filter(|case| !matches!(case.symptom, Symptom::Left { .. }));
    let first = telling.next().or_else(|| cases.clone().next())?;
    if sweep(first) == 0 {
        return Some(first);
    }
    cases.min_by_key(|case| std::cmp::Reverse(sweep(case)))
}

/// The line for a symptom. `outlived` is whether the world has run on for a while since.
pub fn describe(symptom: &Symptom, world: &World, outlived: bool) -> String {
    let id = world.id();
    let who = symptom.rank().map(|rank| world.name_rank(rank)).unwrap_or_default();
    match symptom {
        Symptom::Aborted { code, message, .. } => {
            let code = code.map(|code| format!(" with code {code}")).unwrap_or_default();
            match message.trim_ascii() {
                b"" | b"abort" | b"N/A" => format!("{who} aborted{code}"),
                message => format!("{who} aborted{code}: {}", shown(message)),
            }
        }
        Symptom::Failed(reason) => reason.clone(),
        Symptom::LaunchEnded(end) if world.is_forked() && !end.complaints.is_empty() => {
            end.complaints.trim_end().replace('\n', "; ")
        }
        Symptom::LaunchEnded(end) if world.is_unstarted() => end.reason(),
        Symptom::LaunchEnded(end) => format!("the srun of step {id} {}", end.exit),
        // `scancel` kills the servers with the ranks, and then the step soon ends.
        Symptom::NodeLost { node, loss: Loss::Server } if !outlived => {
            let host = world.host(*node);
            format!("step {id} was cancelled, or its node server on {host} was killed")
        }
        Symptom::NodeLost { node, loss } => describe_loss(world, *node, *loss),
        Symptom::Killed { exit, .. } if exit.signal() == Some(libc::SIGINT) => {
            format!("step {id} was interrupted")
        }
        Symptom::Crashed { exit: Exit::Wrapped(_), .. } => {
            format!("{who} ended without finalizing")
        }
        Symptom::Killed { exit, .. } | Symptom::Crashed { exit, .. } => format!("{who} {exit}"),
        Symptom::Missed { exit, by: Waiter::Parent, .. } => {
            format!("{who} {exit} before MPI_Init, and its parent waits")
        }
        Symptom::Missed { exit, by: Waiter::Collective(kind), .. } => {
            format!("{who} {exit}, while others wait for it in a {kind}")
        }
        Symptom::Left { exit, when, .. } => match when {
            Leaving::BeforeInit => format!("{who} {exit}, while others wait for it to initialise"),
            Leaving::BeforeFinalize => format!("{who} {exit} without finalizing"),
            Leaving::OnSignal(signal) => format!("step {id} was sent signal {signal} on request"),
        },
    }
}

pub fn describe_loss(world: &World, node: u32, loss: Loss) -> String {
    let (id, host) = (world.id(), world.host(node));
    match loss {
        // Without the SPANK hooks, Slurm may kill a server before it has told of its last ranks.
        Loss::Server if !world.roster().is_orderly(node) => {
            format!("the node server of step {id} on {host} died, or its ranks there ended early")
        }
        Loss::Server => format!("the node server of step {id} on {host} died"),
        Loss::CutOff => format!(
            "node {host} of step {id} has not answered for a minute: it is down, or cut off from \
             srun's host"
        ),
        Loss::Stepd if world.is_forked() => format!("the keeper on {host} was killed"),
        Loss::Stepd => format!("slurmstepd of step {id} on {host} died"),
    }
}

/// Another case that is worth naming beside the cause: a rank that had left just before may be
/// why the others then failed.
pub fn companion<'a>(cause: &Case, mut cases: impl Iterator<Item = &'a Case>) -> Option<&'a Case> {
    let certain = match cause.symptom {
        Symptom::Aborted { .. } | Symptom::Failed(_) | Symptom::Missed { .. } => true,
        Symptom::Crashed { .. } | Symptom::Left { .. } => false,
        _ => return None,
    };
    cases.find(|other| {
        let another = (other.world, other.symptom.rank()) != (cause.world, cause.symptom.rank());
        match other.symptom {
            Symptom::Left { .. } => another,
            Symptom::Crashed { .. } => another && certain,
            _ => false,
        }
    })
}

/// Whether a program might do this by itself when a spawn has returned an error, or a peer has died.
pub fn could_be_reaction(symptom: &Symptom) -> bool {
    match symptom {
        Symptom::Aborted { .. } => true,
        Symptom::Crashed { exit, .. } | Symptom::Missed { exit, .. } => {
            matches!(exit, Exit::Code(1..) | Exit::Wrapped(1..))
        }
        _ => false,
    }
}

/// The exit status that a symptom stands for, which may be 0.
pub fn status(symptom: &Symptom, world: &World) -> u8 {
    match symptom {
        Symptom::Aborted { code, .. } => code.unwrap_or(1) as u8,
        Symptom::LaunchEnded(end) => end.exit.status(),
        Symptom::NodeLost { loss: Loss::Server, .. } => match world.outcome() {
            Some(end) if end.exit.status() != 0 => end.exit.status(),
            Some(_) => KILLED,
            None => 1,
        },
        Symptom::NodeLost { loss: Loss::Stepd, .. } if world.is_forked() => KILLED,
        Symptom::Failed(_) | Symptom::NodeLost { .. } => 1,
        Symptom::Killed { exit, .. }
        | Symptom::Crashed { exit, .. }
        | Symptom::Missed { exit, .. }
        | Symptom::Left { exit, .. } => exit.status(),
    }
}

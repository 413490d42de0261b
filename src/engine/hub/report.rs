//! The user's lines and the family's exit status, as functions of the log.

use super::log::{Entry, Incident, Sign};
use super::roster::Loss;
use super::symptom::{Leaving, Symptom, Waiter};
use crate::model::{Exit, LOCAL_JOB, Proc, WorldId, shown};
use std::collections::BTreeSet;

/// The status of a process that SIGKILL ended.
pub const KILLED: u8 = 137;

/// The most hosts that one line lists.
const LISTED_HOSTS: usize = 4;

/// What `srun` or `brood run` exits with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinalStatus {
    /// Whatever Slurm makes of the first step.
    Own,
    /// That, unless it is 0.
    Fallback(u8),
    Override(u8),
}

/// Only the first line on a topic is said.
pub struct Line {
    pub topic: String,
    pub text: String,
}

/// `ending` says why the job is ending, if it is. That is then the true cause.
pub fn line(entry: &Entry, ending: Option<String>) -> Option<Line> {
    let (topic, text) = match (entry, ending) {
        (Entry::Exit { .. } | Entry::FirstWorldEnded(_) | Entry::GraceEnded, _) => return None,
        (Entry::Killed { line, .. }, _) | (Entry::NotStarted { line, .. }, None) => {
            (None, line.clone()?)
        }
        (Entry::NotStarted { line, .. }, Some(ending)) => (None, line.as_ref().and(Some(ending))?),
        (Entry::Incident(incident), _) if is_reaction_to_spawn(incident) => return None,
        (Entry::Incident(incident), Some(ending)) if is_abort(incident) => {
            (Some(ending.clone()), format!("{ending}, and then {}", describe(incident)))
        }
        (Entry::Incident(_), Some(ending)) => (None, ending),
        (Entry::Incident(incident), None) if is_worth_saying(incident) => {
            (topic(incident.cause()), describe(incident))
        }
        (Entry::Incident(_), None) => return None,
    };
    Some(Line { topic: topic.unwrap_or_else(|| text.clone()), text })
}

/// Each world notices a silent node in its own time, and each node the cancelling of its step. A
/// rank's death shows again when it is waited for.
fn topic(cause: &Sign) -> Option<String> {
    match cause.symptom {
        Symptom::NodeLost { loss: Loss::CutOff, .. } | Symptom::Unreachable { .. } => {
            Some(format!("{} is out of reach", cause.host))
        }
        Symptom::NodeLost { loss: Loss::Server, .. } if !cause.was_outlived => {
            Some(format!("{} is cancelled", cause.world))
        }
        _ => Some(format!("{} {} {}", cause.world, cause.symptom.rank()?, cause.symptom.exit()?)),
    }
}

/// Otherwise it is a plain exit, of which `srun` tells.
fn is_worth_saying(incident: &Incident) -> bool {
    incident.has_killed || incident.cause().was_noticed
}

/// MPI's default error handler aborts a parent whose spawn has failed, and that has had its line.
fn is_reaction_to_spawn(incident: &Incident) -> bool {
    incident.follows_failed_spawn && incident.cause().symptom.could_be_reaction()
}

fn is_abort(incident: &Incident) -> bool {
    matches!(incident.cause().symptom, Symptom::Aborted { .. })
        && sigkill_before(incident).is_none()
}

/// No program reacts to an abort with SIGKILL, so such a death is the cause. Any other signal may
/// be the cause or an effect.
fn sigkill_before(incident: &Incident) -> Option<&(Proc, String, Exit)> {
    let is_sigkill = |(.., exit): &&(_, _, Exit)| exit.signal() == Some(libc::SIGKILL);
    incident.other_death.as_ref().filter(|_| companion(incident).is_none()).filter(is_sigkill)
}

pub fn describe(incident: &Incident) -> String {
    let death = |(proc, host, exit): &(Proc, String, Exit)| format!("{proc} on {host} {exit}");
    if let Some(earlier) = sigkill_before(incident) {
        return death(earlier);
    }
    let cause = incident.cause();
    let lost_keepers =
        incident.signs.iter().filter(|sign| sign.symptom.loss() == Some(Loss::Keeper));
    let hosts: BTreeSet<_> = lost_keepers.map(|sign| sign.host.as_str()).collect();
    if hosts.len() > 1 {
        let more = if hosts.len() > LISTED_HOSTS { " and others" } else { "" };
        let hosts = Vec::from_iter(hosts.into_iter().take(LISTED_HOSTS)).join(", ");
        return format!("the keepers on {hosts}{more} were killed, or their step was cancelled");
    }
    match companion(incident).map(describe_sign).or(incident.other_death.as_ref().map(death)) {
        Some(other) => format!("{}; also, {other}", describe_sign(cause)),
        None => describe_sign(cause),
    }
}

/// Another sign that is worth naming beside the cause: a rank that had left just before may be why
/// the others then failed.
fn companion(incident: &Incident) -> Option<&Sign> {
    let cause = incident.cause();
    let certain = match cause.symptom {
        Symptom::Aborted { .. } | Symptom::Failed(_) | Symptom::Missed { .. } => true,
        Symptom::Crashed { .. } | Symptom::Left { .. } => false,
        _ => return None,
    };
    incident.signs.iter().find(|other| {
        let another = (other.world, other.symptom.rank()) != (cause.world, cause.symptom.rank());
        match other.symptom {
            Symptom::Left { .. } => another,
            Symptom::Crashed { .. } => another && certain,
            _ => false,
        }
    })
}

fn describe_sign(sign: &Sign) -> String {
    let Sign { world: id, symptom, host, .. } = sign;
    let who = format!("{} on {host}", Proc { world: *id, rank: symptom.rank().unwrap_or(0) });
    match symptom {
        Symptom::Aborted { code, message, .. } => {
            let code = code.map(|code| format!(" with code {code}")).unwrap_or_default();
            match message.trim_ascii() {
                b"" | b"abort" | b"N/A" => format!("{who} aborted{code}"),
                message => format!("{who} aborted{code}: {}", shown(message)),
            }
        }
        Symptom::Failed(reason) | Symptom::Unreachable { reason, .. } => reason.clone(),
        Symptom::LaunchEnded(end) if !sign.had_started => end.reason(),
        Symptom::LaunchEnded(end) => format!("the srun of step {id} {}", end.exit),
        // `scancel` kills the servers with the ranks, and then the step soon ends.
        Symptom::NodeLost { loss: Loss::Server, .. } if !sign.was_outlived => {
            format!("step {id} was cancelled, or its node server on {host} was killed")
        }
        Symptom::NodeLost { loss, .. } => describe_loss(*id, host, *loss, sign.is_orderly),
        Symptom::Killed { exit, .. } if exit.signal() == Some(libc::SIGINT) => {
            format!("step {id} was interrupted")
        }
        Symptom::Crashed { exit: Exit::Wrapped(_), .. } => {
            format!("{who} ended without finalizing")
        }
        Symptom::Killed { exit, .. }
        | Symptom::Crashed { exit, .. }
        | Symptom::Exited { exit, .. } => {
            format!("{who} {exit}")
        }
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

pub fn describe_loss(id: WorldId, host: &str, loss: Loss, is_orderly: bool) -> String {
    match loss {
        // Without the SPANK hooks, Slurm may kill a server before it has told of its last ranks.
        Loss::Server if !is_orderly => {
            format!("the node server of step {id} on {host} died, or its ranks there ended early")
        }
        Loss::Server => format!("the node server of step {id} on {host} died"),
        Loss::CutOff => format!(
            "node {host} of step {id} has not answered for a minute: it is down, or cut off from \
             srun's host"
        ),
        Loss::Stepd => format!("slurmstepd of step {id} on {host} died"),
        Loss::Keeper if id.job == LOCAL_JOB => format!("the keeper on {host} was killed"),
        Loss::Keeper => format!("the keeper on {host} was killed, or its step was cancelled"),
    }
}

/// The exit status that an incident stands for, which may be 0.
pub fn status_of(incident: &Incident) -> u8 {
    let cause = incident.cause();
    match &cause.symptom {
        _ if sigkill_before(incident).is_some() => KILLED,
        Symptom::Aborted { code, .. } => code.unwrap_or(1) as u8,
        Symptom::LaunchEnded(end) => end.exit.status(),
        Symptom::NodeLost { loss: Loss::Server, .. } if !cause.was_outlived => {
            cause.launch_status.filter(|&status| status != 0).unwrap_or(KILLED)
        }
        Symptom::NodeLost { loss: Loss::Keeper, .. } => KILLED,
        symptom => symptom.exit().map_or(1, Exit::status),
    }
}

/// What the entries so far make of the exit status.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    /// The family's first status other than 0.
    first: Option<u8>,
    /// Whether anything but the first world's own exits has gone wrong. If not, the highest of
    /// those counts, as under `srun` alone.
    overrules: bool,
    /// Whether a rank of the first world may have failed before `first`, as only Slurm knows.
    is_unsure: bool,
    /// The first world's highest, where the launcher has told it and not Slurm.
    own: u8,
}

impl Tally {
    pub fn with(self, entry: &Entry, job_is_ending: bool) -> Self {
        match *entry {
            Entry::Exit { is_of_first_world: true, exit: Exit::Unknown } => self.unsure(),
            Entry::Exit { is_of_first_world, exit } => {
                self.count(exit.status(), !is_of_first_world)
            }
            Entry::FirstWorldEnded(own) => Self { own, ..self },
            Entry::Incident(ref incident) => self.with_incident(incident, job_is_ending),
            Entry::NotStarted { status, .. } => self.count(status, true),
            Entry::Killed { status, includes_first_world, .. } => {
                self.killed(status, includes_first_world)
            }
            Entry::GraceEnded => Self { first: None, ..self }.killed(KILLED, true),
        }
    }

    fn with_incident(mut self, incident: &Incident, job_is_ending: bool) -> Self {
        let (cause, status) = (incident.cause(), status_of(incident));
        let was_cancelled = cause.symptom.loss() == Some(Loss::Server) && !cause.was_outlived;
        if cause.is_of_first_world && was_cancelled {
            self = self.unsure();
        }
        if job_is_ending && !is_abort(incident) {
            self = self.count(if status > 1 { status } else { KILLED }, true);
        }
        if incident.has_killed {
            return self.killed(status.max(1), incident.has_killed_first_world);
        }
        // Slurm sees for itself how the first world's ranks exit, but not what else they have lost.
        let is_news = cause.symptom.exit().is_none() || cause.is_survived && cause.was_noticed;
        self.count(status, !cause.is_of_first_world || is_news)
    }

    fn count(self, status: u8, overrules: bool) -> Self {
        match status {
            0 => self,
            _ => Self {
                first: self.first.or(Some(status)),
                overrules: self.overrules || overrules,
                ..self
            },
        }
    }

    fn unsure(self) -> Self {
        Self { is_unsure: self.is_unsure || self.first.is_none(), ..self }
    }

    /// Slurm's status for a first world that was killed says nothing.
    fn killed(self, status: u8, includes_first_world: bool) -> Self {
        Self { is_unsure: self.is_unsure && !includes_first_world, ..self.count(status, true) }
    }

    /// For a hub that leaves before its family has ended.
    pub fn first_or_failure(self) -> u8 {
        self.first.unwrap_or(1)
    }

    pub fn status(self) -> FinalStatus {
        match self.first.filter(|_| self.overrules) {
            None if self.own != 0 => FinalStatus::Override(self.own),
            None => FinalStatus::Own,
            Some(status) if self.is_unsure => FinalStatus::Fallback(status),
            Some(status) => FinalStatus::Override(status),
        }
    }
}

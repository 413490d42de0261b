//! What has gone wrong, and the one line that says so.
//!
//! One cause has many symptoms: a cancelled step loses its ranks and its servers in any order, and
//! their peers crash in turn. So symptoms are collected as troubles, the controller is asked
//! whether the job itself is ending, and only the likeliest cause is reported.

use super::member::Member;
use super::{Action, Family, Verdict};
use crate::model::{Exit, Proc, Time, WorldId};
use crate::wire::link::{Down, Phase};
use libc::{SIGHUP, SIGINT, SIGKILL, SIGTERM};
use std::collections::BTreeSet;
use std::time::Duration;

/// How long the controller may take to say whether the job is ending.
const FATE_TIME: Duration = Duration::from_secs(1);

/// The status of a process that SIGKILL ended.
pub const KILLED: u8 = 137;

/// The signals that Slurm and users end a step with.
const ENDING_SIGNALS: [i32; 4] = [SIGHUP, SIGINT, SIGKILL, SIGTERM];

/// From the most sweeping to the mildest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// A node server vanished. The reason is just its host.
    Lost,
    /// A rank died of a signal that may have been meant for its whole step.
    Killed,
    /// The world cannot go on.
    Fatal,
    /// A rank failed, which matters if others need it.
    Crashed,
    /// A rank left early, which matters unless the others are about to.
    Left,
}

impl Cause {
    /// How long to see whether the step ends by itself.
    fn patience(self) -> Duration {
        match self {
            Self::Lost | Self::Killed => Duration::from_secs(1),
            Self::Fatal | Self::Crashed => Duration::ZERO,
            Self::Left => Duration::from_secs(2),
        }
    }
}

struct Trouble {
    world: WorldId,
    cause: Cause,
    reason: String,
    status: u8,
    rank: Option<u32>,
    /// The worlds that were connected to it then, itself included.
    victims: BTreeSet<WorldId>,
    /// Whether other ranks were running then, which may have crashed of it since.
    witnessed: bool,
    due: Time,
}

#[derive(Default)]
pub struct Failures {
    troubles: Vec<Trouble>,
    /// Until when the controller's answer is awaited.
    fate_by: Option<Time>,
    /// The end of `srun --wait`.
    pub wait_until: Option<Time>,
    /// The family's first non-zero status.
    pub status: Option<u8>,
    /// Whether anything but the first step's own exits has gone wrong.
    overruled: bool,
    /// Whether a rank of the first step may have failed before `status`, unseen.
    pub unsure: bool,
}

impl Failures {
    /// Whether a world's end must wait for a judgement.
    pub fn holds(&self, id: WorldId) -> bool {
        self.troubles.iter().any(|trouble| trouble.victims.contains(&id))
    }

    /// The first trouble explains those after it, unless it is a rank that merely left, or one that
    /// was killed along with its server.
    fn likeliest(&self) -> Option<usize> {
        let first = |wanted: fn(Cause) -> bool| self.troubles.iter().position(|t| wanted(t.cause));
        let index = first(|cause| cause != Cause::Left).or(first(|_| true))?;
        let killed = self.troubles[index].cause == Cause::Killed;
        Some(first(|cause| cause == Cause::Lost).filter(|_| killed).unwrap_or(index))
    }

    pub fn note_status(&mut self, status: u8, overrules: bool) {
        if status != 0 {
            self.status.get_or_insert(status);
            self.overruled |= overrules;
        }
    }

    pub fn verdict(&self) -> Verdict {
        match self.status.filter(|_| self.overruled) {
            None => Verdict::Own,
            Some(status) if self.unsure => Verdict::Fallback(status),
            Some(status) => Verdict::Override(status),
        }
    }
}

impl Family {
    /// Decides what the end of a rank means.
    pub(super) fn judge_exit(&mut self, proc: Proc, exit: Exit, phase: Phase) {
        let Proc { world: id, rank } = proc;
        let Some(member) = self.worlds.get(&id).filter(|member| !member.ending) else { return };
        let who = || member.name_rank(rank);
        let fatal_signal = if let Exit::Signal(signal) = exit { Some(signal.into()) } else { None };
        let killed = fatal_signal.is_some_and(|signal| ENDING_SIGNALS.contains(&signal));
        let commanded = member.signalled.filter(|signal| {
            fatal_signal == Some(*signal) || ENDING_SIGNALS.contains(signal) && !killed
        });
        let in_family = || member.parent.is_some() || self.subtree(id).len() > 1;
        let (cause, reason) = match (phase, commanded) {
            (Phase::Active, Some(signal)) => {
                (Cause::Left, format!("step {id} was sent signal {signal} on request"))
            }
            (_, None) if killed && (phase == Phase::Active || in_family()) => {
                let interrupted =
                    (fatal_signal == Some(SIGINT)).then(|| format!("step {id} was interrupted"));
                (Cause::Killed, interrupted.unwrap_or_else(|| format!("{} {exit}", who())))
            }
            (Phase::Active, _) if exit.status() != 0 => {
                (Cause::Crashed, format!("{} {exit}", who()))
            }
            (Phase::Active, _) => (Cause::Left, format!("{} {exit} without finalizing", who())),
            (Phase::Silent, _) if member.awaited => {
                (Cause::Fatal, format!("{} {exit} before MPI_Init, and its parent waits", who()))
            }
            _ => {
                let failures = &mut self.failures;
                failures.unsure |=
                    id == self.root && exit == Exit::Unknown && failures.status.is_none();
                // A world that fails to start has no status: its spawn returns the error.
                if member.spawn.is_none() && failures.troubles.is_empty() {
                    failures.note_status(exit.status(), id != self.root);
                }
                return;
            }
        };
        self.trouble(id, cause, reason, exit.status(), Some(rank));
    }

    /// Looks for ranks that wait for one that has ended. `watched` is whether the nodes knew
    /// already that they must report those.
    pub(super) fn check_world(&mut self, id: WorldId, watched: bool) {
        let Some(member) = self.worlds.get(&id).filter(|member| member.is_watched()) else {
            return;
        };
        let fenced = member.gone_epoch.filter(|&(epoch, _)| member.waiting_epoch >= Some(epoch));
        if let Some((_, rank)) = fenced {
            self.deserted(Proc { world: id, rank }, "wait for it in a fence", &[]);
        } else if let Some(rank) = member.gone_silent.filter(|_| member.is_needy()) {
            // libpmix hides a fence until all local ranks are in it, and MPICH may wait in shared
            // memory. So that others have started, and go on, must do as a sign.
            let (who, exit) = (member.name_rank(rank), member.gone[&rank]);
            let reason = format!("{who} {exit}, while others wait for it to initialise");
            self.trouble(id, Cause::Left, reason, exit.status(), Some(rank));
        }
        if !watched {
            self.broadcast(id, &Down::Watch);
        }
        self.check_open_collectives(id);
    }

    /// Ranks, of its own world or of `others`, need one that has ended.
    pub(super) fn deserted(&mut self, proc: Proc, need: &str, others: &[WorldId]) {
        let Some(member) = self.worlds.get(&proc.world) else { return };
        let exit = member.gone.get(&proc.rank).copied().unwrap_or(Exit::Unknown);
        let reason = format!("{} {exit}, while others {need}", member.name_rank(proc.rank));
        for &other in others {
            self.connect(proc.world, other, true);
        }
        self.trouble(proc.world, Cause::Fatal, reason, exit.status(), Some(proc.rank));
    }

    pub(super) fn trouble(
        &mut self,
        id: WorldId,
        cause: Cause,
        reason: String,
        status: u8,
        rank: Option<u32>,
    ) {
        let Some(member) = self.worlds.get(&id) else { return };
        let known = |other: &Trouble| other.world == id && other.cause == cause;
        if member.ending || self.failures.troubles.iter().any(known) {
            return;
        }
        let unanswered = member.spawn.is_some() || id == self.root && member.is_unstarted();
        if unanswered && cause != Cause::Left {
            let lost = || format!("its step was cancelled, or its node server on {reason} died");
            return self.not_started(id, if cause == Cause::Lost { lost() } else { reason });
        }
        if self.is_noteworthy(id) && self.failures.fate_by.is_none() {
            self.failures.fate_by = Some(self.now + FATE_TIME);
            self.actions.push_back(Action::AskFate);
        }
        let (victims, due) = (self.connected_to(id), self.now + cause.patience());
        let witnessed =
            victims.len() > 1 || member.gone.len() < member.world.layout.size() as usize;
        let trouble = Trouble { world: id, cause, reason, status, rank, victims, witnessed, due };
        self.failures.troubles.push(trouble);
    }

    /// A world cannot go on, through no one rank's fault.
    pub(super) fn fail_world(&mut self, id: WorldId, reason: String) {
        self.trouble(id, Cause::Fatal, reason, 1, None);
    }

    /// A world's node server on this host has vanished.
    pub(super) fn server_lost(&mut self, id: WorldId, host: String) {
        self.trouble(id, Cause::Lost, host, 1, None);
    }

    /// A lone step that speaks no protocol is left to Slurm to explain.
    fn is_noteworthy(&self, id: WorldId) -> bool {
        self.worlds.len() > 1
            || self.worlds.get(&id).is_some_and(|member| member.protocol.is_some())
    }

    /// Slurm signals every step of an ending job itself, and may grant them time to save their work.
    pub(super) fn fate(&mut self, reason: Option<String>) {
        self.failures.fate_by = None;
        let Some(reason) = reason else { return };
        let Some(first) = self.failures.troubles.drain(..).next() else { return };
        self.actions.push_back(Action::Say(format!("job {} {reason}", self.root.job)));
        self.failures.note_status(if first.status > 1 { first.status } else { KILLED }, true);
        for id in self.worlds.keys().copied().collect::<Vec<_>>() {
            self.worlds.entry(id).and_modify(|member| member.ending = true);
            self.cancel_spawns(id);
        }
    }

    pub(super) fn next_judgement(&self) -> Option<Time> {
        let likeliest = self.failures.likeliest();
        self.failures.fate_by.or(likeliest.map(|index| self.failures.troubles[index].due))
    }

    pub(super) fn judge(&mut self) {
        let (now, active) = (self.now, self.active_time());
        self.escalate();
        if self.failures.wait_until.take_if(|time| *time <= active).is_some() {
            let reason = "spawned steps outlasted srun --wait, and are terminated";
            self.end_family(reason.into(), KILLED);
        }
        self.failures.fate_by.take_if(|time| *time <= now);
        while self.failures.fate_by.is_none() {
            let worlds = &self.worlds;
            let troubles = &mut self.failures.troubles;
            troubles
                .retain(|trouble| worlds.get(&trouble.world).is_some_and(|world| !world.ending));
            let Some(index) = self.failures.likeliest() else { return };
            let trouble = &self.failures.troubles[index];
            let moot = trouble.cause == Cause::Left && !self.is_needed(trouble);
            let over = trouble.cause != Cause::Left && worlds[&trouble.world].is_over();
            if trouble.due > now && !moot && !over {
                return;
            }
            let trouble = self.failures.troubles.remove(index);
            self.sentence(trouble, over);
        }
    }

    fn is_needed(&self, trouble: &Trouble) -> bool {
        trouble.victims.iter().any(|id| match self.worlds.get(id) {
            Some(member) => member.is_needy(),
            None => self.mesh.worlds.contains_key(id),
        })
    }

    fn sentence(&mut self, trouble: Trouble, over: bool) {
        let needed = self.is_needed(&trouble);
        let Trouble {
            world: id, cause, mut reason, mut status, rank, mut victims, witnessed, ..
        } = trouble;
        let descendants = self.subtree(id);
        match cause {
            Cause::Lost if over && !self.is_noteworthy(id) => return,
            Cause::Lost if over => {
                reason =
                    format!("step {id} was cancelled, or its node server on {reason} was killed");
                status = Some(self.worlds[&id].status()).filter(|&own| own != 0).unwrap_or(KILLED);
                self.failures.unsure |= id == self.root && self.failures.status.is_none();
            }
            Cause::Lost => {
                reason =
                    format!("the node server of step {id} on {reason} died, or is unreachable");
            }
            Cause::Killed if needed || descendants.len() > 1 => {}
            Cause::Fatal => {}
            Cause::Crashed | Cause::Left if needed => {}
            _ => {
                let worth_saying =
                    cause != Cause::Left && witnessed && self.worlds[&id].protocol.is_some();
                self.actions.extend(worth_saying.then_some(Action::Say(reason)));
                self.failures
                    .troubles
                    .retain(|other| !worth_saying || !victims.contains(&other.world));
                return self.failures.note_status(status, id != self.root);
            }
        }
        // A world that has finalized since runs on, unless it only crashed.
        let troubled = |other: &WorldId| self.failures.troubles.iter().any(|t| t.world == *other);
        victims.retain(|other| {
            *other == id || troubled(other) || self.worlds.get(other).is_none_or(Member::is_needy)
        });
        if cause <= Cause::Killed {
            victims.extend(descendants);
        }
        // A rank that left just before is the likelier cause of what the others then did.
        let earlier = |other: &&Trouble| {
            other.cause >= Cause::Crashed && other.rank != rank && victims.contains(&other.world)
        };
        if let Some(other) =
            self.failures.troubles.iter().find(earlier).filter(|_| cause > Cause::Killed)
            && (other.cause == Cause::Left || cause == Cause::Fatal)
        {
            reason = format!("{reason}; also, {}", other.reason);
        }
        let lost = rank.filter(|_| cause != Cause::Fatal).map(|rank| Proc { world: id, rank });
        self.end_all(victims, Some(reason), status.max(1), lost);
    }
}

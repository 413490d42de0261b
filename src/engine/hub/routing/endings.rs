//! How worlds end: by a decision on a failure, on request, or by themselves.

use super::Hub;
use crate::engine::hub::Action;
use crate::engine::hub::context::Timer;
use crate::engine::hub::diagnosis::{self, KILLED};
use crate::engine::hub::failures::Decision;
use crate::engine::hub::inquests::Inquest;
use crate::engine::hub::roster::Loss;
use crate::engine::hub::spawns::Why;
use crate::engine::hub::symptom::Symptom;
use crate::model::{Proc, WorldId};
use crate::wire::link::Mesh;
use std::collections::BTreeSet;

/// The status of a shell that cannot run a program.
const NOT_STARTED: u8 = 127;

pub struct Killing<'a> {
    /// The rank that PMIx clients hear of first.
    pub lost: Option<Proc>,
    /// For other hubs.
    pub reason: &'a str,
    pub status: u8,
    /// Whether only the program ends, in a step whose one task has started that.
    pub spares_wrapper: bool,
}

impl Hub {
    /// Acts on the failures that are due, and closes the books of each world that is over.
    pub(super) fn end_worlds(&mut self) {
        for id in self.worlds.select(|world| world.outcome().is_some() && !world.is_killed()) {
            if !self.failures.involves(id) {
                self.review_outcome(id);
            }
        }
        while let Some(decision) = self.failures.decide(&mut self.cx, &self.worlds, &self.job) {
            self.carry_out(decision);
            self.take_spawn_outcomes();
        }
        self.inquests.review(&mut self.cx, &self.worlds, &mut self.account);
        for id in self.worlds.select(|world| world.outcome().is_some()) {
            if !self.failures.involves(id) {
                self.conclude(id);
            }
        }
        self.restart_worlds();
        self.worlds.prune(|id| self.spawns.parents().any(|parent| parent == id));
        self.watch_remains();
    }

    /// Finds what only a world's end shows: that it never started, or that it was cancelled while
    /// no rank was using its server.
    fn review_outcome(&mut self, id: WorldId) {
        let Some(world) = self.worlds.get(id) else { return };
        let Some(end) = world.outcome() else { return };
        if world.is_unstarted() {
            return self.note(id, Symptom::LaunchEnded(end.clone()));
        }
        let Some((node, loss)) = world.roster().losses().next() else { return };
        let suspicious = match world.description().spawn {
            Some(_) => end.exit.status() > 128,
            None => world.roster().is_orderly(node),
        };
        if suspicious && !self.worlds.is_plain(id) {
            self.note(id, Symptom::NodeLost { node, loss });
        } else if suspicious && !world.departures().any_failed() {
            self.account.say_unless_killed(diagnosis::describe_loss(world, node, loss));
        }
    }

    fn carry_out(&mut self, decision: Decision) {
        let Decision { world: id, cause, victims, lost, line, status, outlived, doubtful, .. } =
            decision;
        let Decision { connected, spares_wrapper, survived, .. } = decision;
        let Some(world) = self.worlds.get(id) else { return };
        let is_root = id == self.worlds.root();
        if world.is_unstarted() && !victims.is_empty() {
            let reason = line.unwrap_or_default();
            match world.description().spawn {
                Some(spawn) => {
                    self.spawns.fail(&mut self.cx, &mut self.slots, spawn, Why::Refused(reason));
                }
                None if world.is_forked() => {
                    let program = &world.description().program;
                    self.account.explain(format!("cannot start {program}: {reason}"), false);
                    self.account.note_status(NOT_STARTED, true);
                }
                None => {
                    self.cx.act(Action::Started(Err(reason)));
                    self.account.note_status(NOT_STARTED, true);
                }
            }
            return victims.into_iter().for_each(|victim| self.kill(victim, None));
        }

        let cancelled = matches!(cause, Symptom::NodeLost { loss: Loss::Server, .. }) && !outlived;
        if is_root && cancelled {
            self.account.note_unknown_status();
        }
        let gave_status = self.account.status().is_none();
        let aborted = matches!(cause, Symptom::Aborted { .. });
        if self.job.ending().is_some() && !aborted {
            self.account.note_status(if status > 1 { status } else { KILLED }, true);
        }
        if victims.is_empty() {
            self.account.note_status(status, !is_root || survived && line.is_some());
        } else {
            let reason = line.as_deref().unwrap_or_default();
            self.kill_all(
                &victims,
                Killing { lost, reason, status: status.max(1), spares_wrapper },
            );
            self.announce_victims(&victims, &connected);
        }
        let reaction =
            self.cx.timers.is_set(Timer::Reaction(id)) && diagnosis::could_be_reaction(&cause);
        let Some(line) = line.filter(|_| !reaction) else { return };
        match cause.rank().filter(|_| doubtful) {
            Some(rank) => {
                let first = Proc { world: id, rank };
                let inquest =
                    Inquest { first, line, stands: aborted, gave_status, worlds: victims };
                self.inquests.open(&mut self.cx, inquest);
            }
            None => self.account.explain(line, aborted),
        }
    }

    /// Kills worlds of any hub.
    pub(super) fn kill_all(&mut self, victims: &BTreeSet<WorldId>, killing: Killing) {
        let Killing { lost, reason, status, spares_wrapper } = killing;
        self.account.note_status(status, true);
        for &id in victims {
            if id == self.worlds.root() && self.worlds.get(id).is_some_and(|root| root.is_live()) {
                self.account.disregard_own_status();
            }
            match self.worlds.get_mut(id).filter(|world| spares_wrapper && world.has_wrapper()) {
                Some(world) => {
                    world.kill_program(&mut self.cx, lost);
                    self.spawns.cancel_all_of(&mut self.cx, &mut self.slots, id);
                }
                None => self.kill(id, lost),
            }
            if let Some(hub) = self.worlds.foreign_hub(id) {
                let failure = Mesh::Fail { world: id, reason: reason.into(), status };
                self.mesh.tell(&mut self.cx, hub, failure);
            }
        }
    }

    pub(super) fn kill_family(&mut self, reason: String, status: u8) {
        if self.kill_everything(&reason, status) {
            self.account.say(&mut self.cx, reason);
        }
    }

    /// False if nothing was left to kill.
    pub(super) fn kill_everything(&mut self, reason: &str, status: u8) -> bool {
        let live = self.worlds.select(|world| world.is_live());
        let connected = live.into_iter().flat_map(|id| self.worlds.connected_to(id));
        let victims: BTreeSet<_> = connected.chain(self.spawns.parents()).collect();
        if !victims.is_empty() {
            self.kill_all(&victims, Killing { lost: None, reason, status, spares_wrapper: false });
        }
        !victims.is_empty()
    }

    /// Kills a world of this hub, with the spawn that is making it and those that it has asked for.
    pub(super) fn kill(&mut self, id: WorldId, lost: Option<Proc>) {
        let Some(world) = self.worlds.get_mut(id) else { return };
        let (cx, slots) = (&mut self.cx, &mut self.slots);
        world.kill(cx, lost);
        if let Some(spawn) = world.description().spawn {
            self.spawns.fail(cx, slots, spawn, Why::Cancelled);
        }
        self.spawns.cancel_all_of(cx, slots, id);
    }

    fn conclude(&mut self, id: WorldId) {
        self.trust_hosts_of(id);
        let Some(world) = self.worlds.get_mut(id) else { return };
        let (cx, slots) = (&mut self.cx, &mut self.slots);
        let spawn = world.description().spawn;
        if let Some(end) = world.outcome().filter(|_| !world.is_killed() && !world.is_unstarted()) {
            match spawn {
                Some(_) => self.account.note_status(end.exit.status(), true),
                None => self.account.note_own_status(end.exit.status()),
            }
            let expected = world.signalled().is_some() || self.job.ending().is_some();
            if !expected && !end.complaints.is_empty() {
                cx.act(Action::Print { text: end.complaints.clone().into(), stdout: false });
            }
        }
        if let Some(spawn) = spawn {
            self.spawns.fail(cx, slots, spawn, Why::Cancelled);
            self.spawns.remove(slots, spawn);
        }
        world.end(cx, slots);
        self.disconnect(id);
        self.mesh.tell_all(&mut self.cx, &Mesh::Ended(id));
        self.retire(id);
        self.take_spawn_outcomes();
    }

    pub(super) fn disconnect(&mut self, id: WorldId) {
        for other in self.worlds.neighbours(id) {
            self.mesh.connect(&mut self.cx, &mut self.worlds, [id, other], false);
        }
    }

    /// Drops all that refers to a world, of any hub, that has ended.
    pub(super) fn retire(&mut self, id: WorldId) {
        let (cx, owner) = (&mut self.cx, self.worlds.foreign_hub(id));
        self.directory.forget(cx, id);
        self.collectives.abandon(cx, id, owner.unwrap_or(self.worlds.root()));
        self.mesh.forget(cx, id);
        self.worlds.retire(cx, id);
    }
}

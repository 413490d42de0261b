//! What the launcher reports, and what becomes of spawns.

use super::Hub;
use crate::engine::hub::Action;
use crate::engine::hub::context::{Requester, Timer};
use crate::engine::hub::spawns::{Outcome, Why};
use crate::engine::hub::symptom::Symptom;
use crate::engine::launch::{Command, FIRST_WORLD, LaunchEnd, Report};
use crate::model::{Exit, Failure, Proc, Reply, WorldId};
use std::time::Duration;

/// MPI's default error handler aborts a parent whose spawn has failed. An abort this soon after
/// gets no line of its own.
const REACTION_TIME: Duration = Duration::from_secs(3);

impl Hub {
    pub(super) fn launcher_reports(&mut self, report: Report) {
        let (cx, slots) = (&mut self.cx, &mut self.slots);
        match report {
            Report::Prepared { spawn, outcome } => self.spawns.prepared(cx, slots, spawn, outcome),
            Report::Gpus(pools) => {
                for (name, pool) in pools {
                    if let Some(host) = slots.find(&name) {
                        slots.ledger(host).gpu_pool = pool;
                    }
                }
            }
            Report::Resolved(host, address) => self.addresses.resolved(cx, host, address),
            Report::Created { spawn, world, layout } => {
                self.spawns.created(cx, slots, spawn, (world, layout));
            }
            // A world that has joined this hub says so through its nodes.
            Report::Started { .. } => {}
            Report::Stopped { spawn, stopped } => self.spawns.set_stopped(spawn, stopped),
            Report::Ended { spawn: FIRST_WORLD, end } => self.launch_ended(self.worlds.root(), end),
            Report::Ended { spawn, end } => {
                self.spawns.launch_ended(cx, (&mut self.job, slots), spawn, end);
            }
            Report::Note(note) => cx.act(Action::Trace(note)),
            Report::Job(answer) => self.job.answered(cx, slots, answer),
            Report::Hubs(hubs) => self.mesh.found(cx, hubs),
        }
    }

    pub(super) fn advance_spawns(&mut self) {
        let (worlds, orders, roll_calls) = (&self.worlds, &self.orders, &self.roll_calls);
        let home = |parent: Option<Proc>| {
            let Proc { world: id, rank } = parent.filter(|&parent| !roll_calls.hold(parent))?;
            let world = worlds.get(id).filter(|world| !world.is_paused())?;
            let node = world.info().layout.node_of(rank)?;
            (!orders.concern(worlds, id)).then(|| world.roster().host(node).unwrap_or(0))
        };
        self.spawns.advance(&mut self.cx, (&mut self.job, &mut self.slots), home);
        self.take_spawn_outcomes();

        // A launch that is stopped must go on once its world is over, or it would never end.
        for (spawn, _, world) in self.spawns.stopped().collect::<Vec<_>>() {
            let Some(world) = world.and_then(|id| self.worlds.get(id)) else { continue };
            let roster = world.roster();
            if world.is_killed() || roster.all_have_joined() && !roster.any_is_joined() {
                self.spawns.set_stopped(spawn, false);
                self.cx.command(Command::Wake { spawn });
            }
        }
    }

    /// Every rank of a spawned world runs its program.
    pub(super) fn world_started(&mut self, id: WorldId) {
        match self.worlds.get(id).and_then(|world| world.description().spawn) {
            Some(spawn) => self.spawns.started(&mut self.cx, spawn),
            None => self.cx.act(Action::Started(Ok(()))),
        }
    }

    pub(super) fn take_spawn_outcomes(&mut self) {
        while let Some(outcome) = self.spawns.next_outcome() {
            match outcome {
                Outcome::Created { world, layout, description } => {
                    self.add_world(world, layout, description);
                }
                Outcome::Started { requester, world, started } => {
                    let (cx, worlds) = (&mut self.cx, &mut self.worlds);
                    self.mesh.connect(cx, worlds, [requester.proc.world, world], true);
                    worlds.introduce(cx, requester.link, world);
                    cx.reply(requester, Reply::Spawned { world, started });
                }
                Outcome::Failed { requester, label, why, world } => {
                    self.spawn_failed(requester, &label, why);
                    for id in world.map(|id| self.worlds.subtree(id)).unwrap_or_default() {
                        self.kill(id, None);
                    }
                }
                Outcome::LaunchEnded { world: Some(id), end } => self.launch_ended(id, end),
                Outcome::LaunchEnded { world: None, .. } => {}
            }
        }
    }

    fn spawn_failed(&mut self, requester: Requester, label: &str, why: Why) {
        self.cx.reply(requester, Reply::Failed(Failure::NotSpawned));
        let reason = match why {
            Why::Cancelled => return,
            Why::Refused(reason) => reason,
            Why::LaunchEnded(end) => end.reason(),
            Why::Late(missing) => {
                let seconds = self.settings.spawn_timeout.as_secs_f64();
                format!("{missing} within {seconds} s (BROOD_SPAWN_TIMEOUT)")
            }
        };
        let label = if label.is_empty() { "a program" } else { label };
        self.account.explain(format!("cannot spawn {label}: {reason}"), false);
        if self.worlds.get(requester.proc.world).is_some_and(|parent| parent.is_live()) {
            self.cx.timers.set(Timer::Reaction(requester.proc.world), REACTION_TIME);
        }
    }

    fn launch_ended(&mut self, id: WorldId, end: LaunchEnd) {
        let Some(world) = self.worlds.get_mut(id) else { return };
        world.launch_ended(&mut self.cx, end.clone());
        if let Exit::Signal(_) = end.exit {
            self.note(id, Symptom::LaunchEnded(end));
        }
    }
}

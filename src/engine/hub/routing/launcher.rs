//! From a request to a world that runs: what the launcher reports, and what becomes of spawns.

use super::Hub;
use crate::engine::hub::Action;
use crate::engine::hub::context::{Requester, Timer};
use crate::engine::hub::log::Entry;
use crate::engine::hub::roster::Loss;
use crate::engine::hub::spawns::{Answer, Caller, Created, Why};
use crate::engine::hub::symptom::Symptom;
use crate::engine::hub::world::{Description, World};
use crate::engine::launch::{LaunchEnd, Report};
use crate::model::{Exit, Failure, Layout, Proc, Reply, SpawnRequest, WorldId, WorldInfo};
use crate::wire::link::Mesh;
use std::sync::Arc;
use std::time::Duration;

/// MPI's default error handler aborts a parent whose spawn has failed. An abort this soon after
/// gets no line of its own.
const REACTION_TIME: Duration = Duration::from_secs(3);

/// The status of a shell that cannot run a program.
const NOT_STARTED: u8 = 127;

impl Hub {
    pub(super) fn spawn(&mut self, requester: Requester, request: Box<SpawnRequest>) {
        let (cx, proc) = (&mut self.cx, requester.proc);
        let Some(parent) = self.worlds.get(proc.world).filter(|world| !world.is_doomed()) else {
            return cx.reply(requester, Reply::Failed(Failure::Shutdown));
        };
        if request.processes() > self.slots.free() {
            self.death_checks.begin(cx, &self.worlds, proc);
        }
        let placement = parent.bindings().for_children(&self.slots, proc.rank);
        self.spawns.submit(cx, Caller::Rank(requester), request, None, placement);
    }

    pub(super) fn review_spawns(&mut self) {
        if self.spawns.is_empty() {
            return;
        }
        let (worlds, orders, checks) = (&self.worlds, &self.orders, &self.death_checks);
        let home = |parent @ Proc { world: id, rank }| {
            let world =
                worlds.get(id).filter(|world| !world.is_paused() && !checks.hold(parent))?;
            let node = world.info().layout.node_of(rank)?;
            (!orders.concern(worlds, id)).then(|| world.roster().host(node).unwrap_or(0))
        };
        let others = (&mut self.sharing, worlds.load());
        self.spawns.advance(&mut self.cx, (&mut self.job, &mut self.slots), others, home);
    }

    pub(super) fn launcher_reports(&mut self, report: Report) {
        let (cx, slots) = (&mut self.cx, &mut self.slots);
        match report {
            Report::Prepared { spawn, outcome } => self.spawns.prepared(cx, slots, spawn, outcome),
            Report::Gpus(pools) => {
                for (name, pool) in pools {
                    if let Some(host) = slots.find(&name) {
                        slots.ledger(host).set_gpus(pool);
                    }
                }
            }
            Report::Resolved(host, address) => self.exchange.addresses.resolved(cx, host, address),
            Report::Created { spawn, world, layout } => {
                self.spawns.created(cx, slots, spawn, (world, layout));
            }
            // A world that has joined this hub says so through its nodes.
            Report::Started { .. } => {}
            Report::Failed { world, reason } => {
                Symptom::Failed(reason).post(cx, &self.worlds, world)
            }
            Report::KeeperLost { world, host, is_silent } => {
                self.keeper_left(world, &host, if is_silent { Loss::CutOff } else { Loss::Keeper });
            }
            Report::Signalled(signal) => self.signals.slurm_has_sent(cx, signal),
            Report::Stopped { spawn, stopped } => match self.worlds.launched_by(spawn) {
                Some(world) => world.launch_is_stopped = stopped,
                None => self.spawns.set_stopped(spawn, stopped),
            },
            Report::Ended { spawn, end } => match self.worlds.launched_by(spawn).map(|w| w.id()) {
                Some(id) => self.launch_ended(id, end),
                None => self.spawns.launch_ended(cx, (&mut self.job, slots), spawn, end),
            },
            Report::Note(note) => cx.act(Action::Trace(note)),
            Report::Job(answer) => self.job.answered(cx, slots, answer),
            Report::Pool(news) => self.sharing.hear(cx, slots, news),
            Report::Hubs(hubs) => self.exchange.mesh.found(cx, hubs),
        }
    }

    /// Takes in a first world that this process has launched by itself.
    pub(super) fn adopt(&mut self, layout: Layout, description: Description) {
        let answer = Answer { to: Caller::Program, label: String::new(), started: Vec::new() };
        self.add_world(Created {
            id: self.worlds.root(),
            launch: None,
            layout,
            answer: description.spawned.is_some().then_some(answer),
            description: Description { on_failure: self.settings.on_failure, ..description },
            launch_is_stopped: false,
        });
    }

    pub(super) fn add_world(&mut self, created: Created) {
        let info =
            Arc::new(WorldInfo { id: created.id, layout: created.layout.clone(), key: self.key });
        self.exchange.mesh.tell_all(&mut self.cx, &Mesh::World(info.clone()));
        self.worlds.add(World::new(info, created, &mut self.slots, self.cx.now()));
    }

    pub(super) fn world_started(&mut self, world: WorldId, Answer { to, started, .. }: Answer) {
        let (cx, worlds) = (&mut self.cx, &mut self.worlds);
        match to {
            Caller::Rank(requester) => {
                self.exchange.mesh.connect(cx, worlds, [requester.proc.world, world], true);
                worlds.introduce(cx, requester.link, world);
                cx.reply(requester, Reply::Spawned { world, started });
            }
            Caller::User(_) => {
                if let Some(world) = worlds.get(world) {
                    self.orders.locate(cx, world);
                }
            }
            Caller::Program => cx.act(Action::Started(Ok(()))),
        }
    }

    /// Any of its ranks that have come to run may have spawned already.
    pub(super) fn spawn_failed(
        &mut self,
        Answer { to, label, .. }: Answer,
        why: Why,
        world: Option<WorldId>,
    ) {
        let reason = match why {
            Why::Cancelled => None,
            Why::Refused(reason) => Some(reason),
            Why::LaunchEnded(end) => Some(end.reason()),
            Why::Late(missing) => {
                let seconds = self.settings.spawn_timeout.as_secs_f64();
                Some(format!("{missing} within {seconds} s (BROOD_SPAWN_TIMEOUT)"))
            }
        };
        let started = world.and_then(|id| self.worlds.get(id));
        let entry = match (to, reason) {
            (Caller::Rank(requester), reason) => {
                self.cx.reply(requester, Reply::Failed(Failure::NotSpawned));
                let parent = requester.proc.world;
                if reason.is_some() && self.worlds.get(parent).is_some_and(World::is_live) {
                    self.cx.timers.set(Timer::Reaction(parent), REACTION_TIME);
                }
                let label = if label.is_empty() { "a program" } else { &label };
                reason.map(|reason| (Some(format!("cannot spawn {label}: {reason}")), 0))
            }
            (_, None) => None,
            (Caller::User(_), Some(reason)) => Some(match started.map(World::description) {
                Some(world) => {
                    (Some(format!("cannot start {}: {reason}", world.program)), NOT_STARTED)
                }
                None => (Some(reason), 1),
            }),
            (Caller::Program, Some(reason)) => {
                self.cx.act(Action::Started(Err(reason)));
                Some((None, NOT_STARTED))
            }
        };
        entry
            .into_iter()
            .for_each(|(line, status)| self.log.add(Entry::NotStarted { line, status }));
        for id in world.map(|id| self.worlds.subtree(id)).unwrap_or_default() {
            self.kill(id, None);
        }
    }

    pub(super) fn launch_ended(&mut self, id: WorldId, end: LaunchEnd) {
        let Some(world) = self.worlds.get_mut(id) else { return };
        world.launch_ended(&mut self.cx, end.clone());
        if let Exit::Signal(_) = end.exit {
            Symptom::LaunchEnded(end).post(&mut self.cx, &self.worlds, id);
        }
    }
}

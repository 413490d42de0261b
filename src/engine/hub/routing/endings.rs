//! How worlds end: for a failure, on request, or by themselves.

use super::Hub;
use crate::engine::hub::Action;
use crate::engine::hub::context::{Post, Timer};
use crate::engine::hub::failures::Killing;
use crate::engine::hub::log::Entry;
use crate::engine::hub::roster::Loss;
use crate::engine::hub::signals::Verdict;
use crate::engine::hub::spawns::Why;
use crate::engine::hub::symptom::{Case, Symptom};
use crate::engine::hub::world::World;
use crate::model::{Exit, Proc, WorldId};
use crate::wire::link::Mesh;
use std::collections::BTreeSet;
use std::time::Duration;

/// How long a launch has to end by itself once only its lost nodes are left.
const REMAINS_TIME: Duration = Duration::from_secs(2);

impl Hub {
    /// Takes a symptom. If its world survives it, all are told at once, and only once.
    pub(super) fn note(&mut self, case: Case) {
        let (cx, id) = (&mut self.cx, case.world);
        let survives =
            |world: &&mut World| case.is_survived && !world.is_doomed() && !world.has_ended();
        if let Some(world) = self.worlds.get_mut(id).filter(survives) {
            match world.declare_dead(case.symptom.dead_ranks(world)) {
                Some(deaths) => cx.post(Post::Deaths(deaths, case.connected.clone())),
                // A keeper may be missed after its server, and is the better explanation.
                None if case.symptom.loss() == Some(Loss::Keeper) => {}
                None => return,
            }
            if let Symptom::NodeLost { node, .. } = case.symptom {
                world.do_without(cx, &mut self.slots, node);
            }
        }
        let is_dead = case.symptom.exit().is_some() && case.symptom.is_death();
        let dead = case.symptom.rank().filter(|_| is_dead).map(|rank| Proc { world: id, rank });
        self.failures.note(cx, (&self.worlds, &mut self.job, &mut self.log), case);
        // Its children would find no parent.
        if dead.is_some() {
            self.cancel_spawns(|parent| parent == dead);
        }
    }

    pub(super) fn review_failures(&mut self) {
        self.failures.advance(&mut self.cx, &self.worlds, &self.job, &mut self.log);
        if !self.cx.has_posts() {
            self.log.advance(&mut self.cx, &self.worlds, &self.job);
        }
    }

    /// Finds the worlds that are over, or may begin again.
    pub(super) fn review_worlds(&mut self) {
        self.worlds.prune(|id| self.spawns.parents().any(|parent| parent == id));
        let (cx, worlds) = (&mut self.cx, &self.worlds);
        for world in worlds.iter().filter(|world| !self.failures.involves(world.id())) {
            let id = world.id();
            if world.outcome().is_some() {
                cx.post(Post::Over(id));
            } else if world.can_restart() && !self.log.awaits(id) {
                cx.post(Post::Afresh(id));
            }
        }
        // To give up on the lost nodes of the first world may end the hub, so that comes last.
        for id in worlds.select(World::has_only_lost_nodes) {
            if id != worlds.root() || !worlds.are_several() {
                cx.timers.set_once(Timer::Remains(id), REMAINS_TIME);
            }
        }
        for id in worlds.select(World::is_held_up_by_launch) {
            if let Some(world) = self.worlds.get_mut(id) {
                world.hasten(cx)
            }
        }
    }

    pub(super) fn review_outcome(&mut self, id: WorldId) {
        let Some(world) = self.worlds.get(id) else { return };
        match Symptom::of_outcome(world) {
            // It is left to Slurm, which alone knows whether it has cancelled the step.
            Some(Symptom::NodeLost { node, loss }) if self.worlds.is_plain(id) => {
                let is_news = !world.departures().any_failed() && !self.cx.has_spoken();
                if is_news {
                    self.log.unless_killed = Some(world.describe_loss(node, loss));
                }
            }
            Some(symptom) => symptom.post(&mut self.cx, &self.worlds, id),
            None => {}
        }
    }

    /// Closes the books of a world that is over.
    pub(super) fn conclude(&mut self, id: WorldId) {
        self.worlds.remember_departures();
        let (cx, slots, is_root) = (&mut self.cx, &mut self.slots, id == self.worlds.root());
        let Some(world) = self.worlds.get_mut(id) else { return };
        if let Some(end) = world.outcome().filter(|_| !world.is_killed()) {
            let exit = Exit::Code(end.exit.status());
            self.log.add(match is_root {
                true => Entry::FirstWorldEnded(exit.status()),
                false => Entry::Exit { is_of_first_world: false, exit },
            });
            let is_expected = world.signalled().is_some() || self.job.ending().is_some();
            if !is_expected && !end.complaints.is_empty() {
                cx.act(Action::Print { text: end.complaints.clone().into(), stdout: false });
            }
            world.trust_hosts(slots);
        }
        world.end(cx, slots);
        self.exchange.disconnect(cx, &mut self.worlds, id);
        self.exchange.retire(cx, &mut self.worlds, id);
    }

    /// To all other worlds, it is as if the world had ended and begun again.
    pub(super) fn restart(&mut self, id: WorldId) {
        self.cancel_spawns_of(id);
        self.exchange.retire(&mut self.cx, &mut self.worlds, id);
        let Some(world) = self.worlds.get_mut(id) else { return };
        self.exchange.mesh.tell_all(&mut self.cx, &Mesh::World(world.info().clone()));
        world.restart(&mut self.cx);
    }

    pub(super) fn fail_start(&mut self, id: WorldId, Killing { victims, reason, .. }: Killing) {
        if let Some(world) = self.worlds.get_mut(id) {
            world.kill(&mut self.cx, None, Why::Refused(reason))
        }
        victims.into_iter().for_each(|victim| self.kill(victim, None));
    }

    /// A world of another hub, to which `id` is connected, has failed. The two end together only if
    /// both are set to.
    pub(super) fn fail_with_peer(&mut self, id: WorldId, reason: &str, status: u8) {
        let follows =
            |world: &World| world.needs_others() && world.ends_with_family() && !world.is_warned();
        if self.worlds.get(id).is_some_and(follows) {
            let reason = format!("step {id} ends with a step that it is connected to: {reason}");
            let victims = self.worlds.connected_to(id);
            let audience = victims.clone();
            self.order_kill(
                Killing { victims, audience, lost: None, spares_wrapper: true, reason, status },
                true,
            );
        }
    }

    pub(super) fn kill_family(&mut self, Verdict(reason, status): Verdict) {
        self.signals.hurry();
        let live = self.worlds.select(World::is_live);
        let connected = live.into_iter().flat_map(|id| self.worlds.connected_to(id));
        let spawning =
            self.spawns.parents().chain((!self.spawns.is_empty()).then(|| self.worlds.root()));
        let victims: BTreeSet<_> = connected.chain(spawning).collect();
        if !victims.is_empty() {
            let audience = BTreeSet::new();
            self.order_kill(
                Killing { victims, audience, lost: None, spares_wrapper: false, reason, status },
                true,
            );
        }
    }

    /// Kills for a reason other than a failure of this family's. The user is told if it `is_news`.
    pub(super) fn order_kill(&mut self, killing: Killing, is_news: bool) {
        self.log.add(Entry::Killed {
            line: is_news.then(|| killing.reason.clone()),
            status: killing.status,
            includes_first_world: self.worlds.root_is_live_among(&killing.victims),
        });
        self.kill_all(killing);
    }

    /// Kills worlds of any hub, and tells those of the audience that run on.
    pub(super) fn kill_all(&mut self, killing: Killing) {
        let Killing { victims, audience, lost, spares_wrapper, reason, status } = killing;
        for &id in &victims {
            match self.worlds.get_mut(id).filter(|world| spares_wrapper && world.has_wrapper()) {
                Some(world) => {
                    world.kill_program(&mut self.cx, lost);
                    self.cancel_spawns_of(id);
                }
                None => self.kill(id, lost),
            }
            if let Some(hub) = self.worlds.foreign_hub(id) {
                let failure = Mesh::Fail { world: id, reason: reason.clone(), status };
                self.exchange.mesh.tell(&mut self.cx, hub, failure);
            }
        }
        if audience.iter().any(|&id| self.worlds.get(id).is_none_or(World::needs_others)) {
            for world in victims.iter().filter_map(|&id| self.worlds.get(id)) {
                self.cx.post(Post::Deaths(world.untold_deaths(), audience.clone()));
            }
        }
    }

    /// Kills a world of this hub, with the spawns that it has asked for.
    pub(super) fn kill(&mut self, id: WorldId, lost: Option<Proc>) {
        if let Some(world) = self.worlds.get_mut(id) {
            world.kill(&mut self.cx, lost, Why::Cancelled)
        }
        self.cancel_spawns_of(id);
    }

    /// The first world's own counts as one of its.
    fn cancel_spawns_of(&mut self, id: WorldId) {
        self.cancel_spawns(|parent| parent.is_none_or(|proc| proc.world == id));
    }

    /// Cancels the spawns of some parents, and kills the children of theirs that have yet to start.
    fn cancel_spawns(&mut self, is_cancelled: impl Fn(Option<Proc>) -> bool) {
        self.spawns.cancel(&mut self.cx, &mut self.slots, &is_cancelled);
        let is_its = |world: &World| {
            let parent = world.description().spawned.as_ref().and_then(|spawned| spawned.parent);
            world.is_unstarted() && parent.is_some() && is_cancelled(parent)
        };
        self.worlds.select(is_its).into_iter().for_each(|child| self.kill(child, None));
    }
}

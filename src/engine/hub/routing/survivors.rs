//! What worlds that run on are told: of deaths, of each other's events, and when to start afresh.

use super::Hub;
use crate::engine::hub::context::Timer;
use crate::engine::hub::policy;
use crate::engine::hub::roster::Loss;
use crate::engine::hub::symptom::Symptom;
use crate::engine::hub::world::World;
use crate::model::{Exit, Notice, Proc, WorldId};
use crate::wire::link::{Deaths, Down, LinkId, Mesh, NodeId, Phase};
use std::collections::BTreeSet;
use std::time::Duration;

/// How long a launch has to end by itself once only its lost nodes are left.
const REMAINS_TIME: Duration = Duration::from_secs(2);

impl Hub {
    /// Takes a symptom. If its world survives it, all are told at once, and only once.
    pub(super) fn note(&mut self, id: WorldId, symptom: Symptom) {
        let survives = |world: &&mut World| {
            policy::is_survived(&symptom, world) && !world.is_doomed() && !world.has_ended()
        };
        let mut lost_node = None;
        if let Some(world) = self.worlds.get_mut(id).filter(survives) {
            let Some(deaths) = world.declare_dead(symptom.dead_ranks(world)) else { return };
            self.announce(&deaths, &self.worlds.connected_to(id));
            if let Symptom::NodeLost { node, .. } = symptom {
                lost_node = Some(NodeId { world: id, node });
            }
        }
        self.failures.note(&mut self.cx, (&self.worlds, &mut self.job), id, symptom);
        lost_node.into_iter().for_each(|node| self.do_without(node));
    }

    /// Counts the ranks of a lost node as ended, and keeps their substitutes off its host.
    fn do_without(&mut self, lost @ NodeId { world: id, node }: NodeId) {
        let Some(world) = self.worlds.get_mut(id) else { return };
        for rank in world.info().clone().layout.ranks_on(node) {
            if world.departures().task_runs(rank) {
                let ending = (Exit::Unknown, Phase::Active, 0);
                world.rank_ended(&mut self.cx, &mut self.slots, (node, rank), ending);
            }
        }
        world.roster().host(node).inspect(|&host| self.slots.set_doubted(host, true));
        self.node_is_through(lost, 0);
    }

    /// A step that Slurm has seen to its end had only lost its servers, as by `scancel`.
    pub(super) fn trust_hosts_of(&mut self, id: WorldId) {
        let is_over = |world: &&World| !world.is_killed() && !world.is_forked();
        let Some(roster) = self.worlds.get(id).filter(is_over).map(World::roster) else { return };
        for (node, _) in roster.losses().filter(|&(_, loss)| loss == Loss::Server) {
            roster.host(node).inspect(|&host| self.slots.set_doubted(host, false));
        }
    }

    /// Tells those of `audience` that run on of the worlds that have been killed.
    pub(super) fn announce_victims(
        &mut self,
        victims: &BTreeSet<WorldId>,
        audience: &BTreeSet<WorldId>,
    ) {
        let runs_on = |&id: &WorldId| self.worlds.get(id).is_none_or(World::needs_others);
        if !audience.iter().any(runs_on) {
            return;
        }
        for &id in victims {
            let Some(world) = self.worlds.get(id) else { continue };
            let untold = |rank: &u32| !world.departures().told().contains(rank);
            let deaths = world.deaths((0..world.info().layout.size()).filter(untold).collect());
            self.announce(&deaths, audience);
        }
    }

    /// Tells worlds of any hub. Every hub drops the names of the dead.
    pub(super) fn announce(&mut self, deaths: &Deaths, audience: &BTreeSet<WorldId>) {
        let audience: Vec<_> = audience.iter().copied().collect();
        self.hear_of(deaths, &audience);
        self.mesh.tell_all(&mut self.cx, &Mesh::Dead(deaths.clone(), audience));
    }

    /// Does this hub's share of [`Hub::announce`].
    pub(super) fn hear_of(&mut self, deaths: &Deaths, audience: &[WorldId]) {
        let listeners = audience.iter().filter_map(|&id| self.worlds.get(id));
        for world in listeners.filter(|world| !world.is_doomed()) {
            world.broadcast(&mut self.cx, &Down::Dead(deaths.clone()));
        }
        self.collectives.abandon_dead(&mut self.cx, deaths);

        let dead: BTreeSet<_> = deaths.ranks.iter().copied().collect();
        let is_dead = |proc: Proc| proc.world == deaths.world && dead.contains(&proc.rank);
        let is_concerned = |world: &&World| {
            let parent = world.description().spawned.as_ref().and_then(|spawned| spawned.parent);
            world.id() == deaths.world || parent.is_some_and(is_dead)
        };
        let concerned = self.worlds.iter().filter(is_concerned);
        let ports = concerned.filter_map(|world| world.description().port.clone()).collect();
        self.directory.bury(&mut self.cx, is_dead, ports);
    }

    /// Passes a rank's event on to this hub's nodes. libpmix has served the one at `origin`.
    pub(super) fn relay(&mut self, notice: &Notice, origin: Option<LinkId>) {
        let is_in_range =
            |world: &&World| !notice.is_for_own_world || world.id() == notice.source.world;
        let links = self.worlds.iter().filter(is_in_range).flat_map(|world| world.roster().links());
        for link in links.filter(|&link| Some(link) != origin) {
            self.cx.tell_node(link, Down::Notice(notice.clone()));
        }
    }

    /// A task's program has initialised. The names of the one before it go.
    pub(super) fn program_begins(&mut self, proc: Proc, number: u32, wrapped: bool) {
        let is_lone =
            |world: &&mut World| world.parent().is_none() && world.info().layout.size() == 1;
        if let Some(world) = self.worlds.get_mut(proc.world).filter(is_lone) {
            world.program_begins(number, wrapped);
        }
        if number > 1 {
            self.directory.unpublish(&mut self.cx, &self.mesh, proc, &[]);
        }
    }

    /// Lets the next programs of a world begin, once its failure has been dealt with. To all other
    /// worlds, it is as if it had ended and begun again.
    pub(super) fn restart_worlds(&mut self) {
        for id in self.worlds.select(World::can_restart) {
            if self.failures.involves(id) || self.inquests.concern(id) {
                continue;
            }
            self.spawns.cancel_all_of(&mut self.cx, &mut self.slots, id);
            self.take_spawn_outcomes();
            self.mesh.tell_all(&mut self.cx, &Mesh::Ended(id));
            self.retire(id);
            let Some(world) = self.worlds.get_mut(id) else { continue };
            self.mesh.tell_all(&mut self.cx, &Mesh::World(world.info().clone()));
            world.restart(&mut self.cx);
        }
    }

    /// Sets the time to give up on lost nodes. To give up on those of the first world may end the
    /// hub, so that comes last.
    pub(super) fn watch_remains(&mut self) {
        for id in self.worlds.select(World::has_only_lost_nodes) {
            if id != self.worlds.root() || !self.worlds.are_several() {
                self.cx.timers.set_once(Timer::Remains(id), REMAINS_TIME);
            }
        }
    }
}

//! What the hubs of the job's other steps report.

use super::Hub;
use super::endings::Killing;
use crate::engine::hub::diagnosis::KILLED;
use crate::model::WorldId;
use crate::wire::link::{Deaths, LinkId, Mesh};

impl Hub {
    pub(super) fn hub_reports(&mut self, link: LinkId, message: Mesh) {
        let cx = &mut self.cx;
        if let Mesh::Hello(hub) = message {
            if self.mesh.met(cx, link, hub) {
                self.brief(hub);
            }
            return;
        }
        let Some(hub) = self.mesh.hub_at(link) else { return };
        match message {
            Mesh::Hello(_) => {}
            Mesh::World(info) => self.worlds.add_foreign(info, hub),
            Mesh::Ended(id) if self.worlds.foreign_hub(id).is_some() => self.retire(id),
            Mesh::Ended(_) => {}
            Mesh::Publish(name, lifetime) => {
                self.directory.learn(cx, (&mut self.worlds, &self.mesh), name, lifetime);
            }
            Mesh::Withdraw(name) => self.directory.unlearn(&name),
            Mesh::Ping(token) => self.mesh.tell(cx, hub, Mesh::Pong(token)),
            Mesh::Pong(token) => self.mesh.ponged(LinkId(token)),
            Mesh::Part { what, hubs, part } => {
                let (worlds, entry) = (&mut self.worlds, (part, Vec::new()));
                let outcome = self.collectives.hub_arrived(cx, worlds, &what, (hub, hubs), entry);
                if let Err(obstacle) = outcome {
                    self.collective_is_stuck(&what, obstacle);
                }
            }
            Mesh::Connect { worlds, on } => self.worlds.set_connected(worlds, on),
            Mesh::Fail { world, reason, status } => self.fail_with_peer(world, &reason, status),
            Mesh::Dead(deaths, audience) => self.hear_of(&deaths, &audience),
            Mesh::Notice(notice) => self.relay(&notice, None),
        }
    }

    /// Tells a hub that has just been met of this one's worlds and names.
    fn brief(&mut self, hub: WorldId) {
        for world in self.worlds.iter().filter(|world| !world.has_ended()) {
            self.mesh.tell(&mut self.cx, hub, Mesh::World(world.info().clone()));
        }
        for (name, lifetime) in self.directory.names() {
            if self.worlds.get(name.publisher.world).is_some() {
                self.mesh.tell(&mut self.cx, hub, Mesh::Publish(name.clone(), *lifetime));
            }
        }
    }

    /// A world of another hub, to which `id` is connected, has failed. The two end together only if
    /// both are set to.
    fn fail_with_peer(&mut self, id: WorldId, reason: &str, status: u8) {
        if self.worlds.get(id).is_some_and(|world| world.needs_others() && world.ends_with_family())
        {
            let line = format!("step {id} ends with a step that it is connected to: {reason}");
            let killing = Killing { lost: None, reason: &line, status, spares_wrapper: true };
            let victims = self.worlds.connected_to(id);
            self.kill_all(&victims, killing);
            self.announce_victims(&victims, &victims);
            self.account.say(&mut self.cx, line);
        }
    }

    pub(super) fn hub_closed(&mut self, link: LinkId) {
        let Some(hub) = self.mesh.link_closed(link) else { return };
        for id in self.worlds.of_hub(hub) {
            let worlds = &self.worlds;
            let ranks = worlds.describe(id).map_or(0, |info| info.layout.size());
            let connected = worlds.select(|world| worlds.neighbours(world.id()).contains(&id));
            for &own in &connected {
                self.worlds.set_connected([own, id], false);
                self.fail_with_peer(own, &format!("the srun of step {id} is gone"), KILLED);
            }
            self.hear_of(&Deaths { world: id, ranks: (0..ranks).collect(), epoch: 0 }, &connected);
            self.retire(id);
        }
    }
}

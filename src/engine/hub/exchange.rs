//! What worlds exchange through the hub, whichever hub they belong to: names, addresses, the
//! collectives that no one tree can finish, events, and the news of deaths.

use super::Action;
use super::addresses::{self, Addresses};
use super::collectives::{Collectives, Obstacle};
use super::context::{Context, Post, Requester};
use super::directory::{Directory, Lookup};
use super::mesh::{Deferred, Mesh};
use super::report::KILLED;
use super::symptom::{Symptom, Waiter};
use super::world::World;
use super::worlds::Worlds;
use crate::engine::gather;
use crate::model::{Collective, Failure, Lifetime, Notice, Proc, Reply, Request, WorldId, limits};
use crate::wire::link::{self, Contribution, Deaths, Down, LinkId, NodeId};
use std::collections::BTreeSet;

pub struct Exchange {
    pub mesh: Mesh,
    pub directory: Directory,
    pub addresses: Addresses,
    collectives: Collectives,
}

impl Exchange {
    pub fn new(root: WorldId) -> Self {
        let (directory, addresses, collectives) = Default::default();
        Self { mesh: Mesh::new(root), directory, addresses, collectives }
    }

    /// Takes a rank's request that its node cannot answer.
    pub fn ask(
        &mut self,
        cx: &mut Context,
        worlds: &mut Worlds,
        requester: Requester,
        request: Request,
    ) {
        let needs_other_hubs = match &request {
            Request::Publish { lifetime: Lifetime::Step, .. }
            | Request::Lookup { wait_for: 0, .. } => self.mesh.may_have_others(),
            Request::Attach { world, connect: true } => {
                WorldId::from_namespace(world).is_some_and(|id| worlds.describe(id).is_none())
            }
            _ => false,
        };
        if needs_other_hubs {
            self.mesh.defer(Deferred::Ask(requester, request));
        } else {
            self.serve(cx, worlds, requester, request);
        }
    }

    /// A world that this hub does not know may belong to another.
    pub fn describe(&mut self, cx: &mut Context, worlds: &mut Worlds, link: LinkId, id: WorldId) {
        if worlds.describe(id).is_none() {
            self.mesh.defer(Deferred::Describe(link, id));
        } else {
            worlds.introduce(cx, link, id);
        }
    }

    /// Serves what has waited for the other hubs.
    pub fn advance(&mut self, cx: &mut Context, worlds: &mut Worlds) {
        loop {
            let ready = self.mesh.take_refreshed(cx);
            if ready.is_empty() {
                return;
            }
            for deferred in ready {
                match deferred {
                    Deferred::Ask(requester, request) => self.serve(cx, worlds, requester, request),
                    Deferred::Describe(link, id) => worlds.introduce(cx, link, id),
                    Deferred::Lookups(openers) => {
                        self.directory.searched(cx, (worlds, &self.mesh), &openers);
                    }
                }
            }
        }
    }

    /// Takes `Timer::Search`.
    pub fn search(&mut self, worlds: &Worlds) {
        self.mesh.defer(Deferred::Lookups(self.directory.unknown_openers(worlds)));
    }

    /// Answers from what this hub knows now.
    fn serve(
        &mut self,
        cx: &mut Context,
        worlds: &mut Worlds,
        requester: Requester,
        request: Request,
    ) {
        let proc = requester.proc;
        let Some(world) = worlds.get(proc.world).filter(|world| !world.has_ended()) else {
            return cx.reply(requester, Reply::Failed(Failure::Shutdown));
        };
        let reply = match request {
            Request::Lookup { keys, wait_for, timeout } => {
                let lookup =
                    Lookup { requester, wait_for: keys.len().min(wait_for as usize), keys };
                return self.directory.lookup(cx, (worlds, &self.mesh), lookup, timeout);
            }
            Request::Publish { names, lifetime } => {
                let outcome =
                    self.directory.publish(cx, (worlds, &self.mesh), proc, (names, lifetime));
                if outcome == Err(Failure::OverLimit) {
                    let most = limits::NAMES >> 20;
                    cx.say(format!(
                        "cannot publish a name, as the job's names would pass the limit of {most} \
                         MiB: unpublish some"
                    ));
                }
                outcome.map_or_else(Reply::Failed, |()| Reply::Done)
            }
            Request::Unpublish(keys) => self.directory.unpublish(cx, &self.mesh, proc, &keys),
            Request::Attach { world, connect } => {
                match WorldId::from_namespace(&world).filter(|&id| worlds.describe(id).is_some()) {
                    Some(other) => {
                        self.mesh.connect(cx, worlds, [proc.world, other], connect);
                        Reply::Done
                    }
                    None if connect => Reply::Failed(Failure::UnknownWorld),
                    None => Reply::Done,
                }
            }
            Request::Log { text, stdout } => {
                // Ranks that are being killed only echo the reason.
                if !world.is_doomed() {
                    cx.act(Action::Print { text, stdout });
                }
                Reply::Done
            }
            Request::Notify(notice) => {
                if !notice.is_for_own_world {
                    self.mesh.tell_all(cx, &link::Mesh::Notice(notice.clone()));
                }
                relay(cx, worlds, &notice, Some(requester.link));
                Reply::Done
            }
            _ => Reply::Failed(Failure::Unsupported),
        };
        cx.reply(requester, reply);
    }

    /// Tells `seeker` where a node of any hub listens, once that is known.
    pub fn locate(&mut self, cx: &mut Context, worlds: &mut Worlds, seeker: LinkId, node: NodeId) {
        let Some(world) = worlds.get_mut(node.world) else {
            return self.mesh.locate(cx, worlds, seeker, node);
        };
        if let Some(seen) = world.locate(cx, seeker, node) {
            self.addresses.tell(
                cx,
                world.host(node.node),
                addresses::Answer { seeker, node, seen },
            );
        }
    }

    pub fn gather(
        &mut self,
        cx: &mut Context,
        worlds: &mut Worlds,
        what: &Collective,
        part: (LinkId, Contribution),
    ) {
        if let Err(obstacle) = self.collectives.node_arrived(cx, (worlds, &self.mesh), what, part) {
            self.collective_is_stuck(cx, worlds, what, obstacle);
        }
    }

    /// Looks for the collectives that wait for a rank of this world that has ended.
    pub fn check_collectives(&mut self, cx: &mut Context, worlds: &mut Worlds, id: WorldId) {
        for (what, obstacle) in self.collectives.stuck_on(worlds, id) {
            self.collective_is_stuck(cx, worlds, &what, obstacle);
        }
    }

    /// The worlds in a collective that cannot finish count as connected.
    fn collective_is_stuck(
        &mut self,
        cx: &mut Context,
        worlds: &mut Worlds,
        what: &Collective,
        obstacle: Obstacle,
    ) {
        let mut own = what.members.keys().filter_map(|&id| worlds.get(id));
        let blamed = match obstacle {
            Obstacle::Ended(Proc { world: id, rank }) => {
                own.find(|world| world.id() == id).map(|world| {
                    // These worlds may not have been connected when its death was first told.
                    let told =
                        world.departures().told().contains(&rank).then(|| world.deaths(vec![rank]));
                    (id, Symptom::missed(world, rank, Waiter::Collective(what.kind.clone())), told)
                })
            }
            Obstacle::TooLarge => own.next().map(|world| {
                (world.id(), Symptom::Failed(gather::too_large(&what.kind, world.id())), None)
            }),
        };
        let Some((id, symptom, told)) = blamed else { return };
        for &other in what.members.keys() {
            self.mesh.connect(cx, worlds, [id, other], true);
        }
        match told {
            Some(deaths) => cx.post(Post::Deaths(deaths, what.members.keys().copied().collect())),
            None => symptom.post(cx, worlds, id),
        }
    }

    /// Tells worlds of any hub of some deaths. Every hub drops the names of the dead.
    pub fn announce(
        &mut self,
        cx: &mut Context,
        worlds: &Worlds,
        deaths: Deaths,
        audience: BTreeSet<WorldId>,
    ) {
        let audience = Vec::from_iter(audience);
        self.hear_of(cx, worlds, &deaths, &audience);
        self.mesh.tell_all(cx, &link::Mesh::Dead(deaths, audience));
    }

    /// Does this hub's share of [`Exchange::announce`].
    fn hear_of(
        &mut self,
        cx: &mut Context,
        worlds: &Worlds,
        deaths: &Deaths,
        audience: &[WorldId],
    ) {
        let listeners = audience.iter().filter_map(|&id| worlds.get(id));
        for world in listeners.filter(|world| !world.is_doomed()) {
            world.broadcast(cx, &Down::Dead(deaths.clone()));
        }
        self.collectives.abandon_dead(cx, deaths);

        let dead: BTreeSet<_> = deaths.ranks.iter().copied().collect();
        let is_dead = |proc: Proc| proc.world == deaths.world && dead.contains(&proc.rank);
        let is_concerned = |world: &&World| {
            let parent = world.description().spawned.as_ref().and_then(|spawned| spawned.parent);
            world.id() == deaths.world || parent.is_some_and(is_dead)
        };
        let concerned = worlds.iter().filter(is_concerned);
        let ports = concerned.filter_map(|world| world.description().port.clone()).collect();
        self.directory.note_deaths(cx, is_dead, ports);
    }

    pub fn disconnect(&mut self, cx: &mut Context, worlds: &mut Worlds, id: WorldId) {
        for other in worlds.neighbours(id) {
            self.mesh.connect(cx, worlds, [id, other], false);
        }
    }

    /// Drops all that refers to a world, of any hub, that has ended.
    pub fn retire(&mut self, cx: &mut Context, worlds: &mut Worlds, id: WorldId) {
        let owner = worlds.foreign_hub(id);
        if owner.is_none() {
            self.mesh.tell_all(cx, &link::Mesh::Ended(id));
        }
        self.directory.forget(cx, id);
        self.collectives.abandon(cx, id, owner.unwrap_or(worlds.root()));
        self.mesh.forget(cx, id);
        worlds.retire(cx, id);
        self.directory.seek_openers(cx, worlds);
    }

    /// Takes what another hub reports.
    pub fn hub_reports(
        &mut self,
        cx: &mut Context,
        worlds: &mut Worlds,
        link: LinkId,
        message: link::Mesh,
    ) {
        use link::Mesh::*;
        match (message, self.mesh.hub_at(link)) {
            (Hello(hub), _) => {
                if self.mesh.met(cx, link, hub) {
                    self.brief(cx, worlds, hub);
                }
            }
            (_, None) => {}
            (World(info), Some(hub)) => worlds.add_foreign(info, hub),
            (Ended(id), _) if worlds.foreign_hub(id).is_some() => self.retire(cx, worlds, id),
            (Ended(_), _) => {}
            (Publish(name, lifetime), _) => {
                self.directory.learn(cx, (worlds, &self.mesh), name, lifetime)
            }
            (Withdraw(name), _) => self.directory.unlearn(&name),
            (Ping(token), Some(hub)) => self.mesh.tell(cx, hub, Pong(token)),
            (Pong(token), _) => self.mesh.ponged(LinkId(token)),
            (Part { what, hubs, part }, Some(hub)) => {
                let entry = (part, Vec::new());
                if let Err(obstacle) =
                    self.collectives.hub_arrived(cx, worlds, &what, (hub, hubs), entry)
                {
                    self.collective_is_stuck(cx, worlds, &what, obstacle);
                }
            }
            (Connect { worlds: pair, on }, _) => worlds.set_connected(pair, on),
            (Fail { world, reason, status }, _) => cx.post(Post::PeerFailed(world, reason, status)),
            (Dead(deaths, audience), _) => self.hear_of(cx, worlds, &deaths, &audience),
            (Notice(notice), _) => relay(cx, worlds, &notice, None),
        }
    }

    /// Tells a hub that has just been met of this one's worlds and names.
    fn brief(&self, cx: &mut Context, worlds: &Worlds, hub: WorldId) {
        for world in worlds.iter().filter(|world| !world.has_ended()) {
            self.mesh.tell(cx, hub, link::Mesh::World(world.info().clone()));
        }
        for (name, lifetime) in self.directory.names() {
            if worlds.get(name.publisher.world).is_some() {
                self.mesh.tell(cx, hub, link::Mesh::Publish(name.clone(), *lifetime));
            }
        }
    }

    /// If the link was another hub's, its worlds are lost.
    pub fn link_closed(&mut self, cx: &mut Context, worlds: &mut Worlds, link: LinkId) {
        let Some(hub) = self.mesh.link_closed(link) else { return };
        for id in worlds.of_hub(hub) {
            let connected = worlds.select(|world| worlds.neighbours(world.id()).contains(&id));
            for &own in &connected {
                worlds.set_connected([own, id], false);
                cx.post(Post::PeerFailed(own, format!("the srun of step {id} is gone"), KILLED));
            }
            cx.post(Post::PeerLost(id, connected));
        }
    }

    /// Tells those of its `peers` that run on of a world whose hub is gone.
    pub fn lose(&mut self, cx: &mut Context, worlds: &mut Worlds, id: WorldId, peers: &[WorldId]) {
        let ranks = worlds.describe(id).map_or(0, |info| info.layout.size());
        self.hear_of(
            cx,
            worlds,
            &Deaths { world: id, ranks: (0..ranks).collect(), epoch: 0 },
            peers,
        );
        self.retire(cx, worlds, id);
    }
}

/// Passes a rank's event on to this hub's nodes. libpmix has served the one at `origin`.
fn relay(cx: &mut Context, worlds: &Worlds, notice: &Notice, origin: Option<LinkId>) {
    let is_in_range =
        |world: &&World| !notice.is_for_own_world || world.id() == notice.source.world;
    let links = worlds.iter().filter(is_in_range).flat_map(|world| world.roster().links());
    for link in links.filter(|&link| Some(link) != origin) {
        cx.tell_node(link, Down::Notice(notice.clone()));
    }
}

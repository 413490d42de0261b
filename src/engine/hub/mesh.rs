//! The hubs of the job's other steps, met only when a name or a world of theirs may be wanted.
//!
//! One search is enough for names: a hub that starts later makes its own, and finds this one. Two
//! hubs that have met tell each other of all their worlds and names from then on.

use super::failure::KILLED;
use super::{Action, Asker, Family};
use crate::model::{Key, Request, Time, WorldId, WorldInfo};
use crate::wire::link::{self, LinkId, Message, NodeId};
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

/// How long another hub, which may be stopped, can hold up an answer.
const PONG_TIME: Duration = Duration::from_secs(5);

/// How long a lookup within a family waits before other hubs are sought.
const SEARCH_DELAY: Duration = Duration::from_secs(2);

pub struct Mesh {
    /// Each link to another hub, with that hub once it has said hello. Two hubs that dial each
    /// other at once have two links.
    links: BTreeMap<LinkId, Option<WorldId>>,
    /// The one link that each hub is spoken to on, which keeps messages in order.
    hubs: BTreeMap<WorldId, LinkId>,
    pub worlds: BTreeMap<WorldId, Foreign>,
    /// Who waits to hear where a foreign node listens.
    seekers: Vec<(NodeId, LinkId)>,
    searched: bool,
    search_at: Option<Time>,
    refresh: Option<Refresh>,
    /// Requests that came too late for the refresh under way.
    next: Vec<Deferred>,
    last_link: LinkId,
}

pub struct Foreign {
    pub world: Arc<WorldInfo>,
    pub hub: WorldId,
    pub known_to: BTreeSet<LinkId>,
}

/// A search, if one is needed, and then a ping of every hub.
struct Refresh {
    requests: Vec<Deferred>,
    /// Absent during the search.
    pongs: Option<(BTreeSet<LinkId>, Time)>,
}

pub enum Deferred {
    Ask(Asker, Request),
    Describe(LinkId, WorldId),
    /// For the sake of lookups that wait.
    Nothing,
}

impl Default for Mesh {
    fn default() -> Self {
        Self {
            links: BTreeMap::new(),
            hubs: BTreeMap::new(),
            worlds: BTreeMap::new(),
            seekers: Vec::new(),
            searched: false,
            search_at: None,
            refresh: None,
            next: Vec::new(),
            last_link: LinkId::HUB,
        }
    }
}

impl Mesh {
    /// Whether there may be another hub.
    pub fn matters(&self) -> bool {
        !self.searched || !self.links.is_empty()
    }

    pub fn next_deadline(&self) -> Option<Time> {
        let pongs = self.refresh.as_ref().and_then(|refresh| Some(refresh.pongs.as_ref()?.1));
        pongs.into_iter().chain(self.search_at).min()
    }

    fn ponged(&mut self, link: LinkId) {
        if let Some(Refresh { pongs: Some((pongs, _)), .. }) = &mut self.refresh {
            pongs.remove(&link);
        }
    }
}

impl Family {
    /// Holds a request until all that the other hubs know now has arrived.
    pub(super) fn defer(&mut self, request: Deferred) {
        self.mesh.next.push(request);
    }

    pub(super) fn search_soon(&mut self, delayed: bool) {
        if !self.mesh.searched {
            let time = self.now + if delayed { SEARCH_DELAY } else { Duration::ZERO };
            self.mesh.search_at.get_or_insert(time);
        }
    }

    pub(super) fn expire_search(&mut self) {
        let now = self.now;
        self.mesh.search_at.take_if(|_| self.lookups.is_empty());
        if self.mesh.search_at.take_if(|time| *time <= now).is_some() {
            self.defer(Deferred::Nothing);
        }
        loop {
            let done = |refresh: &mut Refresh| {
                refresh.pongs.as_ref().is_some_and(|(pongs, time)| pongs.is_empty() || *time <= now)
            };
            for request in self.mesh.refresh.take_if(done).into_iter().flat_map(|r| r.requests) {
                match request {
                    Deferred::Ask(asker, request) => self.serve(asker, request),
                    Deferred::Describe(link, id) => self.introduce(link, id),
                    Deferred::Nothing => {}
                }
            }
            if self.mesh.refresh.is_some() || self.mesh.next.is_empty() {
                return;
            }
            self.begin_refresh();
        }
    }

    fn begin_refresh(&mut self) {
        let requests = std::mem::take(&mut self.mesh.next);
        // A world that is asked for by name may be of a hub that has never had cause to search.
        let seeks_world = |request: &Deferred| {
            matches!(request, Deferred::Describe(..) | Deferred::Ask(_, Request::Attach { .. }))
        };
        let search = !self.mesh.searched || requests.iter().any(seeks_world);
        self.mesh.refresh = Some(Refresh { requests, pongs: None });
        if search {
            let known = self.mesh.hubs.keys().copied().chain([self.root]).collect();
            self.actions.push_back(Action::Search { known });
        } else {
            self.found(Some(Vec::new()));
        }
    }

    pub(super) fn found(&mut self, hubs: Option<Vec<(SocketAddr, Key)>>) {
        self.mesh.searched |= hubs.is_some();
        for (address, key) in hubs.into_iter().flatten() {
            let link = self.mesh.last_link.advance();
            self.actions.push_back(Action::Dial { link, address, key });
            self.greet(link);
        }
        let links: BTreeSet<_> = self.mesh.links.keys().copied().collect();
        links.iter().for_each(|&link| self.send(link, Message::Mesh(link::Mesh::Ping(link.0))));
        if let Some(refresh) = &mut self.mesh.refresh {
            refresh.pongs = Some((links, self.now + PONG_TIME));
        }
    }

    fn greet(&mut self, link: LinkId) {
        self.mesh.links.insert(link, None);
        self.send(link, Message::Mesh(link::Mesh::Hello(self.root)));
    }

    fn met(&mut self, link: LinkId, hub: WorldId) {
        if !self.mesh.links.contains_key(&link) {
            self.greet(link);
        }
        self.mesh.links.insert(link, Some(hub));
        if *self.mesh.hubs.entry(hub).or_insert(link) != link {
            return;
        }
        let worlds = self.worlds.values().filter(|member| !member.concluded);
        let worlds = worlds.map(|member| link::Mesh::World(member.world.clone()));
        let own =
            self.names.iter().filter(|(name, _)| self.worlds.contains_key(&name.publisher.world));
        let names = own.map(|(name, lifetime)| link::Mesh::Publish(name.clone(), *lifetime));
        let news = worlds.chain(names).map(|news| Action::Send(link, Message::Mesh(news)));
        self.actions.extend(news);
    }

    pub(super) fn mesh_message(&mut self, link: LinkId, message: link::Mesh) {
        use link::Mesh::{Connect, Ended, Fail, Hello, Part, Ping, Pong, Publish, Withdraw, World};
        if let Hello(hub) = message {
            return self.met(link, hub);
        }
        let Some(&Some(hub)) = self.mesh.links.get(&link) else { return };
        match message {
            Hello(_) => {}
            World(world) => {
                let foreign = Foreign { world, hub, known_to: BTreeSet::new() };
                self.mesh.worlds.entry(foreign.world.id).or_insert(foreign);
            }
            Ended(id) => self.foreign_ended(id),
            Publish(name, lifetime) => {
                self.names.insert(name, lifetime);
                self.retry_lookups();
            }
            Withdraw(name) => self.names.remove(&name),
            Ping(token) => self.tell_hub(hub, Pong(token)),
            Pong(token) => self.mesh.ponged(LinkId(token)),
            Part { what, hubs, part } => self.hub_gathered(hub, &what, hubs, (part, Vec::new())),
            Connect { worlds, on } => self.record_connection(worlds, on),
            Fail { world, reason, status } => self.fail_with(world, &reason, status),
        }
    }

    fn fail_with(&mut self, id: WorldId, reason: &str, status: u8) {
        if self.worlds.get(&id).is_some_and(|member| member.is_needy()) {
            let reason = format!("step {id} ends with a step that it is connected to: {reason}");
            self.end_all(self.connected_to(id), Some(reason), status, None);
        }
    }

    fn foreign_ended(&mut self, id: WorldId) {
        let Some(foreign) = self.mesh.worlds.get_mut(&id) else { return };
        let known_to = std::mem::take(&mut foreign.known_to);
        self.retire(id, known_to);
        self.mesh.worlds.remove(&id);
        for (node, seeker) in self.mesh.seekers.extract_if(.., |(node, _)| node.world == id) {
            self.actions.push_back(Action::Send(seeker, Message::Located(node, None)));
        }
    }

    pub(super) fn peer_closed(&mut self, link: LinkId) {
        self.mesh.ponged(link);
        let Some(Some(hub)) = self.mesh.links.remove(&link) else { return };
        // Its last words may still be on its other link.
        if self.mesh.links.values().any(|other| *other == Some(hub)) {
            return;
        }
        self.mesh.hubs.remove(&hub);
        let lost = self.mesh.worlds.iter().filter(|(_, foreign)| foreign.hub == hub);
        for id in lost.map(|(&id, _)| id).collect::<Vec<_>>() {
            for own in self.worlds_where(|member| member.connected.contains(&id)) {
                self.record_connection([own, id], false);
                self.fail_with(own, &format!("the srun of step {id} is gone"), KILLED);
            }
            self.foreign_ended(id);
        }
    }

    pub(super) fn locate_at_peer(&mut self, seeker: LinkId, node: NodeId) {
        let hub = self.mesh.worlds.get(&node.world).and_then(|w| self.mesh.hubs.get(&w.hub));
        match hub.copied().filter(|_| self.nodes.contains_key(&seeker)) {
            Some(link) => {
                self.mesh.seekers.push((node, seeker));
                self.send(link, Message::Locate(node));
            }
            None => self.send(seeker, Message::Located(node, None)),
        }
    }

    pub(super) fn peer_located(&mut self, hub: IpAddr, node: NodeId, place: Option<SocketAddr>) {
        let place = place.map(|place| link::as_seen_from(hub, place));
        for (_, seeker) in self.mesh.seekers.extract_if(.., |(wanted, _)| *wanted == node) {
            self.actions.push_back(Action::Send(seeker, Message::Located(node, place)));
        }
    }

    pub(super) fn tell_hub(&mut self, hub: WorldId, message: link::Mesh) {
        if let Some(&link) = self.mesh.hubs.get(&hub) {
            self.send(link, Message::Mesh(message));
        }
    }

    /// Tells the hub of a world, if that is another hub.
    pub(super) fn tell_owner(&mut self, id: WorldId, message: impl FnOnce() -> link::Mesh) {
        if let Some(foreign) = self.mesh.worlds.get(&id) {
            self.tell_hub(foreign.hub, message());
        }
    }

    pub(super) fn tell_peers(&mut self, message: &link::Mesh) {
        let links = self.mesh.hubs.values();
        self.actions.extend(links.map(|&link| Action::Send(link, Message::Mesh(message.clone()))));
    }
}

//! The hubs of the job's other steps, met only when a name or a world of theirs may be wanted.
//!
//! One search is enough for names: a hub that starts later makes its own, and finds this one. Two
//! hubs that have met tell each other of all their worlds and names from then on.
//!
//! A hub of another of the user's jobs is met only when one of its worlds is sought. Each job keeps
//! its own names, and the two share only those by which Open MPI meets at a port.

use super::Action;
use super::context::{Context, Requester, Timer};
use super::worlds::Worlds;
use crate::engine::launch::{Command, Sought};
use crate::model::mpi::Opener;
use crate::model::{Key, Request, WorldId};
use crate::wire::link::{self, LinkId, Message, NodeId};
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

/// How long another hub, which may be stopped, can hold up an answer.
const PONG_TIME: Duration = Duration::from_secs(5);

pub struct Mesh {
    own: WorldId,
    /// Each link to another hub, with that hub once it has said hello. Two hubs that dial each
    /// other at once have two links.
    links: BTreeMap<LinkId, Option<WorldId>>,
    /// The one link that each hub is spoken to on, which keeps messages in order.
    hubs: BTreeMap<WorldId, LinkId>,
    /// Who waits to hear where a node of another hub listens.
    seekers: Vec<(NodeId, LinkId)>,
    searched: bool,
    /// Whether the last refresh has missed some hub.
    has_missed: bool,
    refresh: Option<Refresh>,
    /// Requests that came too late for the refresh under way.
    next: Vec<Deferred>,
    last_link: LinkId,
}

/// A search, if one is needed, and then a ping of every hub.
struct Refresh {
    requests: Vec<Deferred>,
    /// The links whose pong is awaited; absent during the search.
    pongs: Option<BTreeSet<LinkId>>,
}

/// What waits until all that the other hubs know now has arrived.
pub enum Deferred {
    Ask(Requester, Request),
    Describe(LinkId, WorldId),
    /// Lookups that wait, and are answered as names arrive. Some may wait at the ports of these.
    Lookups(Vec<Opener>),
}

impl Deferred {
    fn sought(&self) -> Vec<Sought> {
        match self {
            Self::Describe(_, world) => vec![Sought::World(*world)],
            Self::Ask(_, Request::Attach { world, .. }) => {
                WorldId::from_namespace(world).map(Sought::World).into_iter().collect()
            }
            Self::Ask(..) => Vec::new(),
            Self::Lookups(openers) => openers.iter().copied().map(Sought::Opener).collect(),
        }
    }
}

impl Mesh {
    pub fn new(own: WorldId) -> Self {
        Self {
            own,
            links: BTreeMap::new(),
            hubs: BTreeMap::new(),
            seekers: Vec::new(),
            searched: false,
            has_missed: false,
            refresh: None,
            next: Vec::new(),
            last_link: LinkId::HUB,
        }
    }

    pub fn has_searched(&self) -> bool {
        self.searched
    }

    pub fn has_missed_some(&self) -> bool {
        self.has_missed
    }

    pub fn may_have_others(&self) -> bool {
        !self.searched || !self.links.is_empty()
    }

    pub fn defer(&mut self, request: Deferred) {
        self.next.push(request);
    }

    /// The requests that have waited long enough. If there are none, begins a refresh for others.
    pub fn take_refreshed(&mut self, cx: &mut Context) -> Vec<Deferred> {
        if self.refresh.is_none() && !self.next.is_empty() {
            self.begin_refresh(cx);
        }
        let waited_out = !cx.timers.is_set(Timer::Pongs);
        let done = |refresh: &mut Refresh| {
            refresh.pongs.as_ref().is_some_and(|pongs| pongs.is_empty() || waited_out)
        };
        let Some(Refresh { requests, pongs }) = self.refresh.take_if(done) else {
            return Vec::new();
        };
        cx.timers.cancel(Timer::Pongs);
        self.has_missed |= pongs.is_some_and(|pongs| !pongs.is_empty());
        requests
    }

    fn begin_refresh(&mut self, cx: &mut Context) {
        let requests = std::mem::take(&mut self.next);
        // A world that is asked for by name may be of a hub that has never had cause to search.
        let sought = Vec::from_iter(requests.iter().flat_map(Deferred::sought));
        self.refresh = Some(Refresh { requests, pongs: None });
        if !self.searched || !sought.is_empty() {
            let known = self.hubs.keys().copied().chain([self.own]).collect();
            cx.command(Command::FindHubs { known, sought });
        } else {
            self.found(cx, Some(Vec::new()));
        }
    }

    pub fn found(&mut self, cx: &mut Context, hubs: Option<Vec<(SocketAddr, Key)>>) {
        self.searched |= hubs.is_some();
        self.has_missed = hubs.is_none();
        for (address, key) in hubs.into_iter().flatten() {
            let link = self.last_link.advance();
            cx.act(Action::Dial { link, address, key });
            self.greet(cx, link);
        }
        for &link in self.links.keys() {
            cx.send(link, Message::Mesh(link::Mesh::Ping(link.0)));
        }
        if let Some(refresh) = &mut self.refresh {
            refresh.pongs = Some(self.links.keys().copied().collect());
            cx.timers.set(Timer::Pongs, PONG_TIME);
        }
    }

    fn greet(&mut self, cx: &mut Context, link: LinkId) {
        self.links.insert(link, None);
        cx.send(link, Message::Mesh(link::Mesh::Hello(self.own)));
    }

    /// A hub has said hello. True if it is new, and must be told all that this one knows.
    pub fn met(&mut self, cx: &mut Context, link: LinkId, hub: WorldId) -> bool {
        if !self.links.contains_key(&link) {
            self.greet(cx, link);
        }
        self.links.insert(link, Some(hub));
        *self.hubs.entry(hub).or_insert(link) == link
    }

    pub fn hub_at(&self, link: LinkId) -> Option<WorldId> {
        *self.links.get(&link)?
    }

    pub fn ponged(&mut self, link: LinkId) {
        if let Some(Refresh { pongs: Some(pongs), .. }) = &mut self.refresh {
            pongs.remove(&link);
        }
    }

    /// Gives the hub that is gone, if this was its last link.
    pub fn link_closed(&mut self, link: LinkId) -> Option<WorldId> {
        self.ponged(link);
        let hub = self.links.remove(&link)??;
        // Its last words may still be on its other link.
        if self.links.values().any(|other| *other == Some(hub)) {
            return None;
        }
        self.hubs.remove(&hub);
        Some(hub)
    }

    /// Asks a node's own hub where it listens, for a node of this one.
    pub fn locate(&mut self, cx: &mut Context, worlds: &Worlds, seeker: LinkId, node: NodeId) {
        let link = worlds.foreign_hub(node.world).and_then(|hub| self.hubs.get(&hub));
        match link.filter(|_| worlds.node_at(seeker).is_some()) {
            Some(&link) => {
                self.seekers.push((node, seeker));
                cx.send(link, Message::Locate(node));
            }
            None => cx.send(seeker, Message::Located(node, None)),
        }
    }

    pub fn located(&mut self, cx: &mut Context, hub: IpAddr, node: NodeId, at: Option<SocketAddr>) {
        let address = at.map(|address| link::as_seen_from(hub, address));
        for (_, seeker) in self.seekers.extract_if(.., |(wanted, _)| *wanted == node) {
            cx.send(seeker, Message::Located(node, address));
        }
    }

    /// A world of another hub has ended.
    pub fn forget(&mut self, cx: &mut Context, id: WorldId) {
        for (node, seeker) in self.seekers.extract_if(.., |(node, _)| node.world == id) {
            cx.send(seeker, Message::Located(node, None));
        }
    }

    /// Makes two worlds, of any hubs, fail together or apart.
    pub fn connect(&self, cx: &mut Context, worlds: &mut Worlds, pair: [WorldId; 2], on: bool) {
        worlds.set_connected(pair, on);
        for hub in pair.into_iter().filter_map(|id| worlds.foreign_hub(id)) {
            self.tell(cx, hub, link::Mesh::Connect { worlds: pair, on });
        }
    }

    pub fn tell(&self, cx: &mut Context, hub: WorldId, message: link::Mesh) {
        if let Some(&link) = self.hubs.get(&hub).filter(|_| self.concerns(hub, &message)) {
            cx.send(link, Message::Mesh(message));
        }
    }

    pub fn tell_all(&self, cx: &mut Context, message: &link::Mesh) {
        self.hubs.keys().for_each(|&hub| self.tell(cx, hub, message.clone()));
    }

    fn concerns(&self, hub: WorldId, message: &link::Mesh) -> bool {
        match message {
            link::Mesh::Publish(name, _) | link::Mesh::Withdraw(name) => {
                hub.job == self.own.job || Opener::of_key(&name.key).is_some()
            }
            _ => true,
        }
    }
}

//! A node's share of fences, rings, connects and groups.
//!
//! A collective of the whole world climbs the tree, whose root finishes it or, if other worlds take
//! part, passes it to the hub. One of only some ranks goes straight to the hub, since a node on the
//! way might have ended. One that is all local never leaves the node.

use super::Service;
use crate::engine::gather::{self, Gatherer, Round};
use crate::engine::pending::Pending;
use crate::engine::tree::{self, Place};
use crate::model::{Collective, Failure, Group, Kind, Proc, Ranks, Reply, Segment, Time};
use crate::wire::link::{Contribution, LinkEnd, LinkId, Message, NodeId, Up, Wait, Welcome};
use bytes::Bytes;
use std::cmp::Ordering;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

/// How long the hub has to explain a broken tree, usually by a rank's end, before it is an error.
const EXPLANATION_TIME: Duration = Duration::from_secs(5);

pub struct Collectives<T> {
    place: Place,
    gathering: Gatherer<Source, Waiter>,
    /// Rounds that have gone up, oldest first.
    sent: BTreeMap<Collective, VecDeque<Round<Waiter>>>,
    /// An entry that times out leaves its part behind, so later rounds still pair off.
    tickets: Pending<T>,
    /// How many collectives of the whole world have finished here.
    epoch: u64,
    /// Whether the hub wants to hear of waiting ranks, and the last epoch that it heard of.
    watched: bool,
    reported: Option<u64>,
    /// When and how the link to the parent ended, with a round on its way up. There is no link to
    /// a parent that has left.
    broken: Option<(Time, Option<LinkEnd>)>,
    /// How many fresh starts the world has had, and the parts of nodes that have had the next.
    restarts: u32,
    early: Vec<(LinkId, Collective, u32, Contribution)>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Rank(u32),
    /// libpmix, for all local members.
    Server,
    Child(u32),
}

enum Waiter {
    /// `rank` is absent for [`Source::Server`].
    Local {
        rank: Option<u32>,
        ticket: u64,
        since: Time,
    },
    Child(LinkId),
}

impl<T> Collectives<T> {
    pub fn new(welcome: &Welcome) -> Self {
        Self {
            place: tree::place(welcome.node, welcome.world.layout.nodes(), welcome.settings.fanout),
            gathering: Gatherer::default(),
            sent: BTreeMap::new(),
            tickets: Pending::default(),
            epoch: 0,
            watched: false,
            reported: None,
            broken: None,
            restarts: 0,
            early: Vec::new(),
        }
    }

    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub fn waiting(&self) -> usize {
        self.tickets.len()
    }

    pub fn next_deadline(&self) -> Option<Time> {
        let explained = self.broken.as_ref().map(|(since, _)| *since + EXPLANATION_TIME);
        self.tickets.next_deadline().into_iter().chain(explained).min()
    }

    /// Each local entry that is not yet answered: its collective, part, rank and time.
    fn local(&self) -> impl Iterator<Item = (&Collective, &Contribution, Option<u32>, Time)> {
        let sent = self.sent.iter();
        let sent = sent.flat_map(|(what, rounds)| rounds.iter().flatten().map(move |e| (what, e)));
        self.gathering.waiting().chain(sent).filter_map(|(what, (part, waiter))| match *waiter {
            Waiter::Local { rank, ticket, since } => {
                self.tickets.get(ticket).map(|_| (what, part, rank, since))
            }
            Waiter::Child(_) => None,
        })
    }
}

impl<T> Service<T> {
    pub(super) fn barrier(&mut self, rank: u32, group: Group, tag: u32, ticket: T) {
        let ranks = match group {
            Group::World => Ranks::All,
            Group::Node => Ranks::Listed(self.ranks.keys().copied().collect()),
            Group::Ranks(ranks) => Ranks::Listed(ranks),
        };
        let what = Collective { kind: Kind::Barrier(tag), members: [(self.id(), ranks)].into() };
        self.enter(what, Some(rank), Contribution::default(), None, ticket);
    }

    pub(super) fn ring(&mut self, rank: u32, segment: &Segment, ticket: T) {
        let what = Collective::of_world(Kind::Ring, self.id());
        self.enter(what, Some(rank), gather::ring_part(segment), None, ticket);
    }

    pub(super) fn collect(
        &mut self,
        what: Collective,
        data: Bytes,
        time: Option<Duration>,
        ticket: T,
    ) {
        let lengths = Vec::from_iter((!data.is_empty()).then_some(data.len() as u32));
        let part = Contribution { data, lengths, context: 0, bounded: time.is_some() };
        self.enter(what, None, part, time, ticket);
    }

    fn enter(
        &mut self,
        mut what: Collective,
        rank: Option<u32>,
        part: Contribution,
        timeout: Option<Duration>,
        ticket: T,
    ) {
        let valid = what.members.iter_mut().all(|(id, ranks)| {
            self.worlds.get(id).is_some_and(|world| ranks.normalize(world.layout.size()))
        });
        if !valid {
            return self.reply(ticket, Reply::Failed(Failure::BadRank));
        }
        if self.dead.any_is_in(&what) {
            return self.reply(ticket, Reply::Failed(Failure::Unreachable));
        }
        let since = self.now;
        let ticket = self.collectives.tickets.push(ticket, timeout.map(|time| since + time));
        let source = rank.map_or(Source::Server, Source::Rank);
        self.arrive(what, source, part, Waiter::Local { rank, ticket, since });
        self.check_local_waits();
        self.check_readers();
    }

    pub(super) fn gathered(
        &mut self,
        link: LinkId,
        what: Collective,
        (node, restarts): (u32, u32),
        part: Contribution,
    ) {
        match restarts.cmp(&self.collectives.restarts) {
            Ordering::Greater => self.collectives.early.push((link, what, node, part)),
            Ordering::Equal if !self.dead.any_is_in(&what) => {
                self.arrive(what, Source::Child(node), part, Waiter::Child(link));
            }
            // The hub tells its sender too.
            _ => {}
        }
    }

    /// Fails those that a dead rank is a member of. One that it has seen through is being released.
    pub(super) fn abandon_collectives(&mut self) {
        let (world, dead) = (self.id(), &self.dead);
        let Collectives { gathering, sent, epoch, broken, .. } = &mut self.collectives;
        let is_released = |what: &Collective| what.spans(world) && dead.epoch > Some(*epoch);
        let mut waiters = gathering.abandon(|what, _| dead.any_is_in(what));
        sent.retain(|what, rounds| {
            let is_hopeless = dead.any_is_in(what) && !is_released(what);
            if is_hopeless {
                waiters
                    .extend(rounds.drain(..).flatten().map(|(_, waiter)| (what.clone(), waiter)));
            }
            !is_hopeless
        });
        if !sent.keys().any(|what| what.spans(world)) {
            *broken = None;
        }
        for (what, waiter) in waiters {
            if let Waiter::Local { .. } = waiter {
                self.answer(&what, waiter, Err(Failure::Unreachable));
            }
        }
    }

    pub(super) fn restart_collectives(&mut self) {
        let Collectives { mut tickets, watched, restarts, early, .. } =
            std::mem::replace(&mut self.collectives, Collectives::new(&self.welcome));
        (self.collectives.watched, self.collectives.restarts) = (watched, restarts + 1);
        for (_, ticket) in tickets.remove_where(|_| true) {
            self.reply(ticket, Reply::Failed(Failure::Shutdown));
        }
        for (link, what, node, part) in early {
            self.gathered(link, what, (node, restarts + 1), part);
        }
    }

    fn arrive(&mut self, what: Collective, source: Source, part: Contribution, waiter: Waiter) {
        let world = self.id();
        let Collectives { gathering, place, .. } = &mut self.collectives;
        let sources = || {
            let members = self.ranks.keys().filter(|&&rank| what.includes(Proc { world, rank }));
            let mut sources: Vec<_> = match what.kind {
                Kind::Barrier(_) | Kind::Ring => members.map(|&rank| Source::Rank(rank)).collect(),
                _ => members.take(1).map(|_| Source::Server).collect(),
            };
            if what.spans(world) {
                sources.extend(place.children.iter().map(|&node| Source::Child(node)));
            }
            sources
        };
        match gathering.arrive(&what, source, (part, waiter), sources) {
            Ok(None) => {}
            Ok(Some(round)) => self.pass_on(what, round),
            Err(outsider) => self.answer(&what, outsider, Err(Failure::BadRank)),
        }
    }

    fn pass_on(&mut self, what: Collective, mut round: Round<Waiter>) {
        let (world, node) = (self.id(), self.welcome.node);
        let spans = what.spans(world);
        if let Kind::Barrier(_) = what.kind {
            round[0].0.data = self.store.contribution(spans);
        }
        let Some(part) = gather::join(&what.kind, &mut round) else {
            return self.tell(Up::Fail(gather::too_large(&what.kind, world)));
        };
        let layout = &self.welcome.world.layout;
        let complete = matches!(what.kind, Kind::Barrier(_) | Kind::Ring | Kind::Fence)
            && what.members.len() == 1
            && if spans { node == 0 } else { what.members[&world].nodes(layout) == [node] };
        if complete {
            return self.finish(&what, round, Ok(gather::close(&what.kind, part)));
        }
        self.collectives.sent.entry(what.clone()).or_default().push_back(round);
        let message = Message::Gather { what, node, part, restarts: self.collectives.restarts };
        match self.tree_parent().filter(|_| spans) {
            Some(parent) => self.send_to(parent, message),
            None => self.send(LinkId::HUB, message),
        }
    }

    pub(super) fn released(&mut self, what: &Collective, outcome: Result<Contribution, Failure>) {
        let Some(rounds) = self.collectives.sent.get_mut(what) else { return };
        let round = rounds.pop_front().unwrap_or_default();
        if rounds.is_empty() {
            self.collectives.sent.remove(what);
        }
        self.finish(what, round, outcome);
    }

    /// Other nodes are answered first, as they have further to go.
    fn finish(
        &mut self,
        what: &Collective,
        round: Round<Waiter>,
        outcome: Result<Contribution, Failure>,
    ) {
        self.collectives.epoch += u64::from(what.spans(self.id()));
        let shares: Vec<_> = match outcome {
            Ok(result) => {
                if let Kind::Barrier(_) = what.kind {
                    self.store.merge(result.data.clone());
                }
                let shares = gather::split(&what.kind, round, &result).into_iter();
                shares.map(|(share, waiter)| (waiter, Ok(share))).collect()
            }
            Err(failure) => round.into_iter().map(|(_, waiter)| (waiter, Err(failure))).collect(),
        };
        let (children, local): (Vec<_>, Vec<_>) =
            shares.into_iter().partition(|(waiter, _)| matches!(waiter, Waiter::Child(_)));
        for (waiter, outcome) in children.into_iter().chain(local) {
            self.answer(what, waiter, outcome);
        }
        if self.dead.epoch.is_some() {
            self.abandon_collectives();
        }
        self.check_local_waits();
    }

    fn answer(
        &mut self,
        what: &Collective,
        waiter: Waiter,
        outcome: Result<Contribution, Failure>,
    ) {
        let ticket = match waiter {
            Waiter::Child(link) => {
                return self.send(link, Message::Release { what: what.clone(), outcome });
            }
            Waiter::Local { ticket, .. } => self.collectives.tickets.remove(ticket),
        };
        let reply = match (outcome, &what.kind) {
            (Err(failure), _) => Reply::Failed(failure),
            (Ok(_), Kind::Barrier(_)) => Reply::Done,
            (Ok(part), Kind::Ring) => Reply::Ring(gather::ring_segment(&part)),
            (Ok(Contribution { data, lengths, context, .. }), _) => {
                Reply::Collected { data, lengths, context }
            }
        };
        if let Some(ticket) = ticket {
            self.reply(ticket, reply);
        }
    }

    pub(super) fn expire_collectives(&mut self) {
        let now = self.now;
        while let Some((_, ticket)) = self.collectives.tickets.expire(now) {
            self.reply(ticket, Reply::Failed(Failure::Timeout));
        }
        let unexplained = |(since, _): &mut (Time, _)| *since + EXPLANATION_TIME <= now;
        if let Some((_, end)) = self.collectives.broken.take_if(unexplained) {
            let node = self.collectives.place.parent.unwrap_or_default();
            self.tell(Up::Unreachable { node, reason: self.describe_break(end) });
        }
    }

    fn describe_break(&self, end: Option<LinkEnd>) -> String {
        let layout = &self.welcome.world.layout;
        let here = format!("node {} of step {}", layout.name(self.welcome.node), self.id());
        let parent = layout.name(self.collectives.place.parent.unwrap_or_default());
        match end {
            Some(end @ (LinkEnd::Unreachable(_) | LinkEnd::Unanswered)) => format!(
                "{here} cannot reach node {parent} ({end}): let the nodes open TCP connections \
                 to each other"
            ),
            Some(end) => format!("{here} has lost its connection to node {parent}: {end}"),
            None => format!("{here} waits in a fence for node {parent}, whose ranks have ended"),
        }
    }

    fn tree_parent(&self) -> Option<NodeId> {
        self.collectives.place.parent.map(|node| NodeId { world: self.id(), node })
    }

    /// Connects to the parent ahead of the first fence.
    pub(super) fn open_tree(&mut self) {
        if let Some(parent) = self.tree_parent() {
            self.reach(parent);
        }
    }

    pub(super) fn tree_node_lost(&mut self, node: NodeId, end: Option<LinkEnd>) {
        let (world, now) = (self.id(), self.now);
        if self.tree_parent() == Some(node) && self.collectives.sent.keys().any(|w| w.spans(world))
        {
            self.collectives.broken.get_or_insert((now, end));
        }
    }

    pub(super) fn start_watching(&mut self) {
        self.collectives.watched = true;
        self.check_local_waits();
    }

    /// Reports a rank that waits, with no deadline, for one that has or may have ended.
    pub(super) fn check_local_waits(&mut self) {
        let Collectives { watched, reported, epoch, .. } = self.collectives;
        if !watched {
            return;
        }
        let world = self.id();
        let endless = || self.collectives.local().filter(|(_, part, ..)| !part.bounded);
        let deserter = endless().filter(|(what, ..)| !what.spans(world)).find_map(|(what, ..)| {
            let mut gone = self.ranks.iter().filter(|(_, state)| state.gone);
            let (rank, _) = gone.find(|&(&rank, _)| what.includes(Proc { world, rank }))?;
            let kind = what.kind.clone();
            Some(if self.continues() {
                Up::Missed { rank: *rank, kind }
            } else {
                Up::Fail(format!("rank {rank} of step {world} ended while others wait in a {kind}"))
            })
        });
        if reported != Some(epoch) && endless().any(|(what, ..)| what.spans(world)) {
            self.collectives.reported = Some(epoch);
            self.tell(Up::Waiting { epoch });
        }
        if let Some(news) = deserter {
            self.tell(news);
        }
    }

    pub(super) fn waits(&self) -> Vec<Wait> {
        let (world, now) = (self.id(), self.now);
        let mut waits: BTreeMap<&Collective, Wait> = BTreeMap::new();
        for (what, _, rank, since) in self.collectives.local() {
            let new = || Wait { what: what.clone(), arrived: Vec::new(), age: Duration::ZERO };
            let wait = waits.entry(what).or_insert_with(new);
            wait.age = wait.age.max(now - since);
            let members = self.ranks.keys().filter(|&&rank| what.includes(Proc { world, rank }));
            wait.arrived.extend(members.filter(|&&member| rank.is_none_or(|rank| rank == member)));
        }
        waits.into_values().collect()
    }
}

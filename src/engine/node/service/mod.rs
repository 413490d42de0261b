//! Answers the requests of a node's ranks, in any protocol.
//!
//! A request comes with a ticket `T`, which leaves in exactly one [`Action::Reply`] or
//! [`Action::Farewell`]. Keys and attributes are answered here, collectives travel the tree, data
//! of other nodes is fetched from them, and the rest is asked of the hub.

mod attributes;
mod collectives;
mod deaths;
mod peers;

use super::Action;
use crate::engine::dmdx::Tracker;
use crate::engine::gather;
use crate::engine::pending::Pending;
use crate::engine::store::Store;
use crate::model::{Exit, Failure, Kind, Proc, Reply, Request, Time, WorldId, WorldInfo, limits};
use crate::wire::link::{Down, Findings, LinkId, Message, NodeId, Phase, Up, Welcome};
use bytes::Bytes;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

pub struct Service<T> {
    welcome: Welcome,
    namespace: Bytes,
    ranks: BTreeMap<u32, RankState>,
    /// Whether the hub believes that a rank here is using a protocol, and that all are through.
    speaks: bool,
    settled: bool,
    /// The highest number that a program of the local tasks has had.
    program: u32,
    dead: deaths::Dead,
    store: Store,
    attributes: attributes::Attributes<T>,
    collectives: collectives::Collectives<T>,
    peers: peers::Peers,
    tracker: Tracker<NodeId, T>,
    /// Requests that were passed on: to another node, or else to the hub.
    asked: Pending<(Option<NodeId>, T)>,
    worlds: HashMap<WorldId, Arc<WorldInfo>>,
    /// Requests that name a world which the hub is yet to describe.
    parked: HashMap<WorldId, Vec<Parked<T>>>,
    /// On the clock that stands still while the job is suspended.
    now: Time,
    actions: VecDeque<Action<T>>,
}

struct RankState {
    phase: Phase,
    gone: bool,
    /// Whether only its program is gone, and not its task.
    interrupted: bool,
}

struct Parked<T> {
    rank: u32,
    request: Request,
    ticket: T,
}

impl<T> Service<T> {
    pub fn new(welcome: Welcome) -> Self {
        let world = &welcome.world;
        let ranks = world.layout.ranks_on(welcome.node);
        Self {
            namespace: world.id.namespace().into(),
            ranks: ranks
                .map(|rank| {
                    (rank, RankState { phase: Phase::Silent, gone: false, interrupted: false })
                })
                .collect(),
            speaks: false,
            settled: false,
            program: 1,
            dead: deaths::Dead::default(),
            store: deaths::new_store(&welcome),
            attributes: attributes::Attributes::default(),
            collectives: collectives::Collectives::new(&welcome),
            peers: peers::Peers::default(),
            tracker: Tracker::new(welcome.settings.modex_timeout),
            asked: Pending::default(),
            worlds: [(world.id, world.clone())].into(),
            parked: HashMap::new(),
            now: Time::ZERO,
            actions: VecDeque::new(),
            welcome,
        }
    }

    pub fn welcome(&self) -> &Welcome {
        &self.welcome
    }

    /// The other worlds that have been introduced and not forgotten.
    pub fn others(&self) -> impl Iterator<Item = &Arc<WorldInfo>> {
        self.worlds.values().filter(|world| world.id != self.id())
    }

    pub fn next_action(&mut self) -> Option<Action<T>> {
        self.actions.pop_front()
    }

    /// Sets the time for the events that follow, and expires what is due.
    pub fn tick(&mut self, now: Time) {
        self.now = now;
        let answer = self.tracker.expire(now);
        self.answer_fetch(answer);
        self.expire_collectives();
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.tracker.next_deadline().into_iter().chain(self.collectives.next_deadline()).min()
    }

    /// Takes a request of a local rank. One that libpmix makes for several names any of them.
    pub fn request(&mut self, rank: u32, request: Request, ticket: T) {
        if may_wait(&request) && self.waiting_requests() >= limits::WAITING_REQUESTS {
            return self.refuse_another(ticket);
        }
        if let Some(world) = self.undescribed(&request) {
            return self.park(world, Parked { rank, request, ticket });
        }
        let reply = match request {
            Request::Init(protocol) => {
                self.set_phase(rank, Phase::Active);
                self.settled = false;
                if !std::mem::replace(&mut self.speaks, true) {
                    self.tell(Up::Speaks(protocol));
                    self.open_tree();
                }
                Reply::Done
            }
            Request::Finalize => {
                self.set_phase(rank, Phase::Finalized);
                self.check_settled();
                return self.actions.push_back(Action::Farewell(ticket));
            }
            Request::Identify => Reply::Identity {
                proc: Proc { world: self.id(), rank },
                size: self.welcome.world.layout.size(),
                appnum: self.welcome.appnum(rank),
                universe: self.welcome.universe,
                parent: self.welcome.parent().map(|parent| parent.world),
            },
            Request::Abort { code, message } => {
                self.tell(Up::Abort { rank, code, message });
                Reply::Done
            }
            Request::Put { key, value } => {
                if self.store.unfenced_bytes() + key.len() + value.len() > limits::FENCE_DATA {
                    return self.tell(Up::Fail(gather::too_large(&Kind::Fence, self.id())));
                }
                self.store.put(&key, &value);
                self.wake_readers(&key, &value);
                Reply::Done
            }
            Request::Get { world, key } if world.is_empty() || world == self.namespace => {
                found(self.store.get(&key).or_else(|| self.job_attribute(&key)))
            }
            Request::Get { ref world, .. } => match WorldId::from_namespace(world) {
                Some(world) => {
                    return self.ask(Some(NodeId { world, node: 0 }), rank, request, ticket);
                }
                None => Reply::Failed(Failure::UnknownWorld),
            },
            Request::JobAttribute(key) => found(self.job_attribute(&key)),
            Request::PutNodeAttribute { key, value } => self.put_node_attribute(key, value),
            Request::GetNodeAttribute { key, wait } => {
                return self.get_node_attribute(rank, key, wait, ticket);
            }
            Request::Barrier { group, tag } => return self.barrier(rank, group, tag, ticket),
            Request::Ring(segment) => return self.ring(rank, &segment, ticket),
            Request::Collect { what, data, timeout } => {
                return self.collect(what, data, timeout, ticket);
            }
            Request::Fetch { proc, timeout } => return self.fetch(proc, timeout, ticket),
            Request::Publish { .. }
            | Request::Lookup { .. }
            | Request::Unpublish(_)
            | Request::Spawn(_)
            | Request::Attach { .. }
            | Request::Log { .. }
            | Request::Notify(_) => return self.ask(None, rank, request, ticket),
        };
        self.reply(ticket, reply);
    }

    /// Takes a message from the hub or from another node.
    pub fn message(&mut self, link: LinkId, message: Message) {
        match message {
            Message::Gather { what, node, part, restarts } => {
                self.gathered(link, what, (node, restarts), part)
            }
            Message::Program(number) => self.peers.note_program(link, number),
            Message::Release { what, outcome } => self.released(&what, outcome),
            Message::Modex(message) => self.modex(link, &message),
            Message::Located(node, address) => self.located(node, address),
            Message::Ask { sequence, request, .. } => {
                let value = match request {
                    Request::Get { world, key } if world == self.namespace => self.store.get(&key),
                    _ => None,
                };
                self.send(link, Message::Reply { sequence, reply: found(value) });
            }
            Message::Reply { sequence, reply } => {
                if let Some((_, ticket)) = self.asked.remove(sequence) {
                    self.reply(ticket, reply);
                }
            }
            Message::Down(Down::Described(id, world)) => self.described(id, world),
            Message::Down(Down::Forget(id)) => self.forget(id),
            Message::Down(Down::Watch) => self.start_watching(),
            Message::Down(Down::Dead(deaths)) => self.note_deaths(deaths),
            Message::Down(Down::Afresh { dead }) => self.start_afresh(dead),
            other => log::warn!("ignored a message that is not for a node: {other:?}"),
        }
    }

    /// A rank's process has ended, or will never speak again.
    pub fn gone(&mut self, rank: u32, exit: Exit) {
        let has_task = |state: &&mut RankState| !state.gone || state.interrupted;
        let Some(state) = self.ranks.get_mut(&rank).filter(has_task) else { return };
        // The end of a task whose program has been told of is no further failure.
        let phase = if state.interrupted { Phase::Finalized } else { state.phase };
        (state.gone, state.interrupted) = (true, false);
        self.tell(Up::Gone { rank, exit, phase, epoch: self.collectives.epoch() });
        self.review_departure();
    }

    fn review_departure(&mut self) {
        self.check_local_waits();
        self.check_readers();
        self.check_settled();
    }

    /// Absent for a rank that is gone.
    pub fn phase(&self, rank: u32) -> Option<Phase> {
        self.ranks.get(&rank).filter(|state| !state.gone).map(|state| state.phase)
    }

    /// The unfinished collectives, and the ranks that have not initialised.
    pub fn inspect(&self) -> Findings {
        let silent = self.ranks.iter().filter(|(_, state)| state.phase == Phase::Silent);
        let silent = silent.map(|(&rank, _)| rank).collect();
        Findings { waits: self.waits(), silent, ..Findings::default() }
    }

    /// Answers every fetch that is still open.
    pub fn shut_down(&mut self) {
        let answer = self.tracker.shut_down();
        self.answer_fetch(answer);
    }

    fn id(&self) -> WorldId {
        self.welcome.world.id
    }

    fn reply(&mut self, ticket: T, reply: Reply) {
        self.actions.push_back(Action::Reply(ticket, reply));
    }

    fn send(&mut self, link: LinkId, message: Message) {
        self.actions.push_back(Action::Send(link, message));
    }

    fn tell(&mut self, news: Up) {
        self.send(LinkId::HUB, Message::Up(news));
    }

    fn ask(&mut self, node: Option<NodeId>, rank: u32, request: Request, ticket: T) {
        let message =
            Message::Ask { sequence: self.asked.push((node, ticket), None), rank, request };
        match node {
            Some(node) => self.send_to(node, message),
            None => self.send(LinkId::HUB, message),
        }
    }

    fn waiting_requests(&self) -> usize {
        let parked: usize = self.parked.values().map(Vec::len).sum();
        parked + self.asked.len() + self.collectives.waiting() + self.attributes.waiting()
    }

    fn refuse_another(&mut self, ticket: T) {
        let line = format!(
            "the ranks of step {} on {} have {} requests waiting, which is the limit: more fail \
             until some are answered",
            self.id(),
            self.welcome.world.layout.name(self.welcome.node),
            limits::WAITING_REQUESTS
        );
        self.tell(Up::Warn { topic: "waiting requests".into(), line });
        self.reply(ticket, Reply::Failed(Failure::OverLimit));
    }

    fn set_phase(&mut self, rank: u32, phase: Phase) {
        if let Some(state) = self.ranks.get_mut(&rank) {
            state.phase = phase;
        }
    }

    fn check_settled(&mut self) {
        let through = |state: &RankState| state.gone || state.phase == Phase::Finalized;
        if !self.settled && self.ranks.values().all(through) {
            (self.settled, self.speaks) = (true, false);
            self.tell(Up::Settled { epoch: self.collectives.epoch() });
        }
    }

    /// A world that the request names and that is not known here.
    fn undescribed(&self, request: &Request) -> Option<WorldId> {
        let unknown = |id: &WorldId| !self.worlds.contains_key(id);
        match request {
            Request::Collect { what, .. } => what.members.keys().copied().find(unknown),
            Request::Fetch { proc, .. } => Some(proc.world).filter(unknown),
            Request::Get { world, .. } if *world != self.namespace => {
                WorldId::from_namespace(world).filter(unknown)
            }
            _ => None,
        }
    }

    fn park(&mut self, world: WorldId, parked: Parked<T>) {
        let waiting = self.parked.entry(world).or_default();
        waiting.push(parked);
        if waiting.len() == 1 {
            self.tell(Up::Describe(world));
        }
    }

    fn described(&mut self, id: WorldId, world: Option<Arc<WorldInfo>>) {
        let parked = self.parked.remove(&id).unwrap_or_default();
        let Some(world) = world else {
            for Parked { ticket, .. } in parked {
                self.reply(ticket, Reply::Failed(Failure::UnknownWorld));
            }
            return;
        };
        if self.worlds.insert(id, world.clone()).is_none() {
            self.actions.push_back(Action::Introduce(world));
        }
        for Parked { rank, request, ticket } in parked {
            match request {
                // It has died while it waited, and its node may have reported that all are through.
                Request::Collect { .. } if self.phase(rank).is_none() => {
                    self.reply(ticket, Reply::Failed(Failure::Unreachable));
                }
                request => self.request(rank, request, ticket),
            }
        }
    }

    fn forget(&mut self, id: WorldId) {
        if id != self.id() && self.worlds.remove(&id).is_some() {
            // libpmix drops its open gets of a world that it forgets, and must not be answered then.
            self.fail_fetches_from(id);
            self.dead.forget(id);
            self.actions.push_back(Action::Forget(id));
        }
    }
}

/// Whether a request counts towards [`limits::WAITING_REQUESTS`]. Fetches do not, as a rank may ask
/// for all its peers at once, and libpmix passes on one for each peer at most.
fn may_wait(request: &Request) -> bool {
    !matches!(
        request,
        Request::Init(_)
            | Request::Identify
            | Request::Finalize
            | Request::Abort { .. }
            | Request::Put { .. }
            | Request::JobAttribute(_)
            | Request::PutNodeAttribute { .. }
            | Request::Fetch { .. }
    )
}

fn found(value: Option<Bytes>) -> Reply {
    value.map_or(Reply::Failed(Failure::NotFound), Reply::Value)
}

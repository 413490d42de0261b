//! Real hubs and node agents on pretended links, in virtual time, with a stand-in for Slurm.
//!
//! Every message goes through the real codec. Links keep their order; with a seed, they are served
//! in a random order, and without one in lockstep, so that hops can be counted as rounds.
#![allow(dead_code, reason = "the tests and the scale benchmark each use a part")]

use slurm_brood::engine::hub::{Action, Charter, Event, Family, Origin, Verdict};
use slurm_brood::engine::node::{self as agent, Agent};
use slurm_brood::launch::prepare;
use slurm_brood::model::*;
use slurm_brood::wire::control::{Answer, Query};
use slurm_brood::wire::link::{Down, LinkId, Message, NodeId, Order, Up};
use slurm_brood::wire::{self, modex};
use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

pub const JOB: u32 = 7;
const FIRST_HUB_PORT: u16 = 60000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Actor {
    Hub(usize),
    Node(usize),
    Client,
}

type End = (Actor, LinkId);

pub struct Node {
    pub id: NodeId,
    agent: Option<Agent<Proc>>,
    early: Vec<(LinkId, Message)>,
    live: BTreeSet<u32>,
    closed: bool,
}

struct Step {
    hub: usize,
    spawn: Option<u64>,
    layout: Layout,
    first_node: usize,
    status: u8,
    ended: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub messages: u64,
    pub bytes: u64,
    pub links: u64,
}

#[derive(Default)]
pub struct Sim {
    pub settings: Settings,
    /// What the controller says of the job.
    pub fate: Option<String>,
    /// While set, child steps are not created.
    pub controller_stalls: bool,
    pub now: Time,
    pub replies: Vec<(Proc, Reply)>,
    pub answers: Vec<Answer>,
    pub said: Vec<String>,
    pub verdicts: BTreeMap<usize, Verdict>,
    pub orders: Vec<(NodeId, Order)>,
    /// The hosts of each child step.
    pub launches: Vec<Vec<String>>,
    /// What each actor has sent and received.
    pub traffic: HashMap<Actor, Traffic>,
    pub rounds: u32,
    random: Option<u64>,
    hubs: Vec<(WorldId, Family)>,
    nodes: Vec<Node>,
    steps: BTreeMap<WorldId, Step>,
    stalled: Vec<(usize, Action)>,
    links: BTreeMap<End, End>,
    last_link: u64,
    /// A message, or the closing of the link, with the hops that led to it.
    queue: VecDeque<(End, Option<Message>, u32)>,
    hops: u32,
}

pub fn step(step: u32) -> WorldId {
    WorldId { job: JOB, number: step }
}

pub fn proc(world: u32, rank: u32) -> Proc {
    Proc { world: step(world), rank }
}

pub fn hosts(count: u32) -> Vec<String> {
    (1..=count).map(|number| format!("n{number}")).collect()
}

/// `each` consecutive ranks on each of `nodes`.
pub fn block(nodes: u32, each: u32) -> Layout {
    Layout::new(&hosts(nodes), &(0..nodes * each).map(|rank| rank / each).collect::<Vec<_>>())
}

pub fn spawn_of(program: &'static str, processes: i64) -> Request {
    let commands = vec![Command { program: program.into(), processes, ..Command::default() }];
    let preput = vec![("PARENT_ROOT_PORT_NAME".into(), "port".into())];
    Request::Spawn(Box::new(SpawnRequest { commands, preput, ..SpawnRequest::default() }))
}

pub const BARRIER: Request = Request::Barrier { group: Group::World, tag: 0 };

impl Sim {
    pub fn shuffled(seed: u64) -> Self {
        Self { random: Some(seed | 1), ..Self::default() }
    }

    /// Starts a step with a hub of its own, in an allocation of four slots a node.
    pub fn srun(&mut self, layout: Layout) -> WorldId {
        let id = step(self.steps.len() as u32);
        let host = |name| Host { name, slots: 4, component: None };
        let hosts = hosts(layout.nodes().max(2)).into_iter().map(host).collect();
        let origin = Origin {
            id,
            layout: layout.clone(),
            charter: Charter { program: "parent".into(), apps: vec![(0, 0)], spawned: None },
            allocation: Allocation { hosts, most_per_host: 512 },
            settings: self.settings.clone(),
            key: Key([1; 32]),
            orderly: true,
        };
        self.hubs.push((id, Family::new(origin)));
        self.start_nodes(id, self.hubs.len() - 1, None, layout);
        self.settle();
        id
    }

    pub fn size(&self, world: WorldId) -> u32 {
        self.steps[&world].layout.size()
    }

    pub fn is_running(&self, world: WorldId) -> bool {
        !self.steps[&world].ended
    }

    /// Queues a request without letting anything happen yet.
    pub fn post(&mut self, proc: Proc, request: Request) {
        let index = self.node_of(proc);
        self.nodes[index].agent.as_mut().expect("welcomed").request(proc.rank, request, proc);
        self.drain_node(index);
    }

    /// Makes a request, and gives its reply if that needs no one else to act.
    pub fn ask(&mut self, proc: Proc, request: Request) -> Option<Reply> {
        self.post(proc, request);
        self.settle();
        self.reply(proc)
    }

    pub fn reply(&mut self, proc: Proc) -> Option<Reply> {
        let index = self.replies.iter().position(|(to, _)| *to == proc)?;
        Some(self.replies.remove(index).1)
    }

    /// Has every rank of a world make a request that simply succeeds.
    pub fn all(&mut self, world: WorldId, request: &Request) {
        let size = self.size(world);
        (0..size).for_each(|rank| self.post(Proc { world, rank }, request.clone()));
        self.settle();
        let done =
            self.replies.extract_if(.., |(to, reply)| to.world == world && *reply == Reply::Done);
        assert_eq!(done.count(), size as usize);
    }

    pub fn init(&mut self, world: WorldId) {
        self.all(world, &Request::Init(Protocol::Pmi1));
    }

    /// Spawns a world and initialises it.
    pub fn spawn(&mut self, parent: Proc, processes: i64) -> WorldId {
        let Some(Reply::Spawned { world, .. }) = self.ask(parent, spawn_of("child", processes))
        else {
            panic!("the spawn failed: {:?}", self.said);
        };
        self.init(world);
        world
    }

    pub fn exit(&mut self, proc: Proc, exit: Exit) {
        self.end_rank(self.node_of(proc), proc.rank, exit);
        self.settle();
    }

    /// Every rank finalizes and exits.
    pub fn finish(&mut self, world: WorldId, code: u8) {
        self.all(world, &Request::Finalize);
        (0..self.size(world)).for_each(|rank| self.exit(Proc { world, rank }, Exit::Code(code)));
    }

    /// The server of a rank's node vanishes, and its ranks run on.
    pub fn kill_server(&mut self, proc: Proc) {
        self.close_node(self.node_of(proc));
        self.settle();
    }

    /// As `scancel`: the ranks and the servers die together.
    pub fn cancel(&mut self, world: WorldId) {
        let Step { first_node, ref layout, .. } = self.steps[&world];
        for index in first_node..first_node + layout.nodes() as usize {
            self.nodes[index].live.clear();
            self.close_node(index);
        }
        self.steps.entry(world).and_modify(|step| step.status = 137);
        self.check_step(world);
    }

    pub fn freeze(&mut self, proc: Proc, frozen: bool) {
        let index = self.node_of(proc);
        self.nodes[index].agent.as_mut().expect("welcomed").freeze(frozen);
        self.drain_node(index);
        self.settle();
    }

    /// Asks the first hub, and gives the answer if it needs no one else to act.
    pub fn query(&mut self, query: Query) -> Option<Answer> {
        self.last_link += 2;
        let end = (Actor::Client, LinkId(self.last_link));
        self.connect(end, Actor::Hub(0));
        self.send(end, Message::Query(query));
        self.settle();
        self.answers.pop()
    }

    pub fn hub_event(&mut self, hub: usize, event: Event) {
        self.hubs[hub].1.advance(self.now, [event]);
        self.drain_hub(hub);
    }

    pub fn unstall(&mut self) {
        self.controller_stalls = false;
        std::mem::take(&mut self.stalled)
            .into_iter()
            .for_each(|(hub, action)| self.hub_action(hub, action));
        self.settle();
    }

    /// The earliest time at which anything wants to be woken.
    pub fn next_deadline(&self) -> Option<Time> {
        let hubs = self.hubs.iter().filter_map(|(_, hub)| hub.next_deadline());
        let open = self.nodes.iter().filter(|node| !node.closed);
        hubs.chain(open.filter_map(|node| node.agent.as_ref()?.next_deadline())).min()
    }

    /// Lets time pass, jumping from deadline to deadline.
    pub fn wait(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        for _ in 0..1000 {
            self.settle();
            self.now = self.next_deadline().unwrap_or(end).clamp(self.now, end);
            for index in 0..self.nodes.len() {
                self.nodes[index].agent.iter_mut().for_each(|agent| agent.tick(self.now));
                self.drain_node(index);
            }
            for hub in 0..self.hubs.len() {
                self.hubs[hub].1.advance(self.now, []);
                self.drain_hub(hub);
            }
            if self.now == end {
                return self.settle();
            }
        }
        panic!("a deadline keeps coming back");
    }

    /// Delivers messages until none is left.
    pub fn settle(&mut self) {
        for _ in 0..100_000_000 {
            let index =
                self.random.as_mut().filter(|_| !self.queue.is_empty()).map_or(0, |state| {
                    *state =
                        state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
                    let chosen = self.queue[(*state >> 33) as usize % self.queue.len()].0;
                    self.queue.iter().position(|(end, ..)| *end == chosen).unwrap()
                });
            let Some((end, message, hops)) = self.queue.remove(index) else { return self.hops = 0 };
            (self.hops, self.rounds) = (hops, self.rounds.max(hops));
            self.deliver(end, message);
        }
        panic!("messages never stop");
    }

    fn node_of(&self, proc: Proc) -> usize {
        let step = &self.steps[&proc.world];
        step.first_node + step.layout.node_of(proc.rank).expect("a rank of the world") as usize
    }

    fn start_nodes(&mut self, world: WorldId, hub: usize, spawn: Option<u64>, layout: Layout) {
        let first_node = self.nodes.len();
        for node in 0..layout.nodes() {
            let (index, live) = (self.nodes.len(), layout.ranks_on(node).collect::<BTreeSet<_>>());
            let proc = Proc { world, rank: *live.first().unwrap() };
            let id = NodeId { world, node };
            self.nodes.push(Node { id, agent: None, early: Vec::new(), live, closed: false });
            self.connect((Actor::Node(index), LinkId::HUB), Actor::Hub(hub));
            self.tell(index, Up::Join { proc, port: index as u16, hostname: layout.name(node) });
        }
        self.steps.insert(world, Step { hub, spawn, layout, first_node, status: 0, ended: false });
    }

    fn connect(&mut self, from: End, to: Actor) {
        self.last_link += 2;
        let accepted = (to, LinkId(self.last_link + 1));
        self.links.extend([(from, accepted), (accepted, from)]);
        [from.0, to]
            .into_iter()
            .for_each(|actor| self.traffic.entry(actor).or_default().links += 1);
    }

    fn dial(&mut self, from: End, address: SocketAddr) {
        match address.port() {
            port @ FIRST_HUB_PORT.. => {
                self.connect(from, Actor::Hub((port - FIRST_HUB_PORT).into()))
            }
            port if self.nodes[usize::from(port)].closed => {
                self.queue.push_back((from, None, self.hops))
            }
            port => self.connect(from, Actor::Node(port.into())),
        }
    }

    fn send(&mut self, from: End, mut message: Message) {
        let Some(&to) = self.links.get(&from) else { return };
        // A fence's result is shared instead of copied, or no machine could hold a large run.
        fn result(message: &mut Message) -> Option<&mut bytes::Bytes> {
            let Message::Release { outcome: Ok(part), .. } = message else { return None };
            Some(&mut part.data)
        }
        let shared = result(&mut message).map(std::mem::take).unwrap_or_default();
        let packed = wire::pack(&message);
        for actor in [from.0, to.0] {
            let traffic = self.traffic.entry(actor).or_default();
            traffic.messages += 1;
            traffic.bytes += (packed.len() + shared.len()) as u64;
        }
        let mut message = wire::unpack(&packed).expect("what was packed unpacks");
        result(&mut message).into_iter().for_each(|data| *data = shared.clone());
        self.queue.push_back((to, Some(message), self.hops + 1));
    }

    fn tell(&mut self, node: usize, news: Up) {
        self.send((Actor::Node(node), LinkId::HUB), Message::Up(news));
    }

    fn close(&mut self, actor: Actor) {
        let own = self.links.range((actor, LinkId(0))..=(actor, LinkId(u64::MAX)));
        for (from, to) in own.map(|(&from, &to)| (from, to)).collect::<Vec<_>>() {
            self.links.remove(&from);
            self.links.remove(&to);
            self.queue.push_back((to, None, self.hops));
        }
    }

    fn close_node(&mut self, index: usize) {
        self.nodes[index].closed = true;
        self.close(Actor::Node(index));
    }

    fn deliver(&mut self, (actor, link): End, message: Option<Message>) {
        match (actor, message) {
            (Actor::Client, Some(Message::Answer(answer))) => self.answers.push(answer),
            (Actor::Client, _) => {}
            (Actor::Hub(hub), None) => self.hub_event(hub, Event::Closed(link)),
            (Actor::Hub(hub), Some(message)) => {
                self.hub_event(hub, Event::Message(link, Ipv4Addr::LOCALHOST.into(), message));
            }
            (Actor::Node(index), _) if self.nodes[index].closed => {}
            (Actor::Node(index), Some(message)) => self.node_message(index, link, message),
            (Actor::Node(index), None) => {
                self.nodes[index].agent.iter_mut().for_each(|agent| agent.link_closed(link));
                self.drain_node(index);
            }
        }
    }

    fn node_message(&mut self, index: usize, link: LinkId, message: Message) {
        let node = &mut self.nodes[index];
        match (message, &mut node.agent) {
            (Message::Down(Down::Welcome(welcome)), _) => {
                let program =
                    welcome.spawned.as_ref().map(|spawned| spawned.programs[0].1.argv[0].clone());
                node.agent.insert(Agent::new(*welcome)).tick(self.now);
                let early = std::mem::take(&mut node.early);
                match program {
                    Some(name) if name == "missing" => {
                        self.tell(index, Up::NotStarted("no such program".into()))
                    }
                    Some(name) if name != "slow" => self.tell(index, Up::Started),
                    _ => {}
                }
                early
                    .into_iter()
                    .for_each(|(link, message)| self.node_message(index, link, message));
            }
            (Message::Down(Down::Kill { .. }), _) => {
                node.live
                    .clone()
                    .into_iter()
                    .for_each(|rank| self.end_rank(index, rank, Exit::Signal(9)));
            }
            (Message::Down(Down::Order { sequence, order }), Some(agent)) => {
                let (waits, silent) = agent.inspect();
                self.orders.push((node.id, order));
                self.tell(index, Up::Obeyed { sequence, waits, silent });
            }
            (message, Some(agent)) => agent.message(link, message),
            (message, None) => node.early.push((link, message)),
        }
        self.drain_node(index);
    }

    fn end_rank(&mut self, index: usize, rank: u32, exit: Exit) {
        let node = &mut self.nodes[index];
        node.live.remove(&rank);
        node.agent.iter_mut().for_each(|agent| agent.gone(rank, exit));
        let (world, last) = (node.id.world, node.live.is_empty());
        self.steps.entry(world).and_modify(|step| step.status = step.status.max(exit.status()));
        self.drain_node(index);
        if last {
            self.tell(index, Up::Done);
            self.close_node(index);
            self.check_step(world);
        }
    }

    fn check_step(&mut self, world: WorldId) {
        let step = self.steps.get_mut(&world).unwrap();
        let nodes = &self.nodes[step.first_node..][..step.layout.nodes() as usize];
        if !step.ended && nodes.iter().rev().all(|node| node.live.is_empty()) {
            step.ended = true;
            let (hub, exit) = (step.hub, Exit::Code(step.status));
            let child =
                step.spawn.map(|spawn| Event::SrunEnded { spawn, exit, complaints: String::new() });
            self.hub_event(hub, child.unwrap_or(Event::RootEnded { wait: None }));
        }
    }

    fn drain_node(&mut self, index: usize) {
        let actor = Actor::Node(index);
        while let Some(action) = self.nodes[index].agent.as_mut().and_then(Agent::next_action) {
            match action {
                agent::Action::Reply(proc, reply) => self.replies.push((proc, reply)),
                agent::Action::Farewell(proc) => self.replies.push((proc, Reply::Done)),
                agent::Action::Send(link, message) => self.send((actor, link), message),
                agent::Action::Dial { link, address, .. } => self.dial((actor, link), address),
                // Rank 0 never commits.
                agent::Action::Provide { rank: 0, .. } => {}
                agent::Action::Provide { link, sequence, rank } => {
                    let reply = modex::reply(sequence, Ok(format!("data of {rank}").as_bytes()));
                    self.send((actor, link), Message::Modex(reply));
                }
                agent::Action::Introduce(_) | agent::Action::Forget(_) => {}
            }
        }
    }

    fn drain_hub(&mut self, hub: usize) {
        while let Some(action) = self.hubs[hub].1.next_action() {
            self.hub_action(hub, action);
        }
    }

    fn hub_action(&mut self, hub: usize, action: Action) {
        let actor = Actor::Hub(hub);
        match action {
            Action::Send(link, message) => self.send((actor, link), message),
            Action::Dial { link, address, .. } => self.dial((actor, link), address),
            Action::Prepare { spawn, request, .. } => {
                let outcome =
                    prepare::demands(&request, &|_| None).map(|demands| (*request, demands));
                self.hub_event(hub, Event::Prepared { spawn, outcome });
            }
            Action::Launch { .. } if self.controller_stalls => self.stalled.push((hub, action)),
            Action::Launch { spawn, launch, .. } => {
                let names: Vec<_> =
                    launch.hosts.iter().cloned().collect::<BTreeSet<_>>().into_iter().collect();
                let nodes =
                    launch.hosts.iter().map(|host| names.binary_search(host).unwrap() as u32);
                let (layout, id) = (
                    Layout::new(&names, &nodes.collect::<Vec<_>>()),
                    step(self.steps.len() as u32),
                );
                self.launches.push(launch.hosts);
                self.start_nodes(id, hub, Some(spawn), layout.clone());
                self.hub_event(hub, Event::Created { spawn, step: id.number, layout });
            }
            Action::KillSrun { spawn } => {
                self.stalled.clear();
                self.hub_event(
                    hub,
                    Event::SrunEnded { spawn, exit: Exit::Signal(9), complaints: String::new() },
                );
            }
            Action::Cancel(world) => self.cancel(world),
            Action::Search { known } => {
                let others = (0..).zip(&self.hubs).filter(|(index, (root, _))| {
                    !known.contains(root) && !self.verdicts.contains_key(&usize::from(*index))
                });
                let place = |index: u16| {
                    ((Ipv4Addr::LOCALHOST, FIRST_HUB_PORT + index).into(), Key([1; 32]))
                };
                self.hub_event(
                    hub,
                    Event::Found(Some(others.map(|(index, _)| place(index)).collect())),
                );
            }
            Action::AskFate => self.hub_event(hub, Event::Fate(self.fate.clone())),
            Action::Say(line) => self.said.push(line),
            Action::Finish(verdict) => {
                self.verdicts.insert(hub, verdict);
                self.close(actor);
            }
            Action::Close(_) | Action::Print { .. } | Action::Trace(_) | Action::Started(_) => {}
            Action::Abandon(_) => panic!("the hub gave up on its step"),
        }
    }

    /// Checks that the user read exactly one line, and that it holds `part`.
    #[track_caller]
    pub fn said_once(&self, part: &str) {
        assert!(matches!(&self.said[..], [line] if line.contains(part)), "{:?}", self.said);
    }
}

//! The real engines of hubs, nodes, the fork launcher, its keepers and the pool in virtual time, with
//! stand-ins for the network (`net`), for the processes (`hosts`, `keepers`, `pool`) and for Slurm (`slurm`).
#![allow(dead_code, reason = "the tests and the scale benchmark each use a part")]

mod hosts;
mod keepers;
mod net;
mod pool;
mod slurm;

pub use net::Traffic;

use hosts::Server;
use keepers::Forking;
use net::{Delivery, Net};
use pool::Pooling;
use slurm::Slurm;
use slurm_brood::engine::hub::spawns::Descriptors;
use slurm_brood::engine::hub::{self, Action, Description, FinalStatus, First, Hub};
use slurm_brood::engine::launch::{PoolNews, Report};
use slurm_brood::engine::placement::Slots;
use slurm_brood::engine::{forks, keeper, node};
use slurm_brood::launch::prepare;
use slurm_brood::model::*;
use slurm_brood::wire::control::{Answer, Query};
use slurm_brood::wire::link::{LinkId, Message, NodeId};
use slurm_brood::wire::local::Origin;
use slurm_brood::wire::pool::{Entry, Gathering};
use std::collections::{BTreeMap, HashMap};
use std::net::Ipv4Addr;
use std::time::Duration;

pub const JOB: u32 = 7;
const KEY: Key = Key([1; 32]);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Actor {
    Hub(usize),
    Node(usize),
    /// The fork launcher's thread, which stops and ends with the first hub.
    Forks,
    Keeper(usize),
    /// The wrappers on the node of this index.
    Shell(usize),
    /// The pools are numbered from 1.
    Pool(usize),
    /// The thread that links the hub of this index to the pool.
    Member(usize),
    ForkServer(usize),
    /// The thread of a new pool that asks hubs to enter.
    Surveyor,
    Client,
}

/// How a family is started, and so how it spawns.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Start {
    /// `srun`.
    Steps,
    /// `srun` with `Launcher=fork`.
    Forks,
    /// `brood run`.
    Run,
    Singleton,
}

/// The rank that an answer is for.
pub struct Asker(Proc);

impl node::Asker for Asker {
    fn rank(&self) -> u32 {
        self.0.rank
    }
}

/// Something that is to happen at a set time.
type Appointment = Box<dyn FnOnce(&mut Sim)>;

#[derive(Default)]
pub struct Sim {
    pub settings: Settings,
    /// How many descriptors a hub has for spawned worlds.
    pub descriptors: Option<u64>,
    /// Whether only slurmstepd learns how a task ended.
    pub old_kernel: bool,
    /// Whether each task is a wrapper that starts its program.
    pub wrapped: bool,
    pub slurm: Slurm,
    pub forking: Forking,
    pub pooling: Pooling,
    pub now: Time,
    pub replies: Vec<(Proc, Reply)>,
    pub answers: Vec<Answer>,
    pub said: Vec<String>,
    pub verdicts: BTreeMap<usize, FinalStatus>,
    /// The signals that nodes have sent their ranks.
    pub signals: Vec<(NodeId, i32)>,
    /// What each actor has sent and received.
    pub traffic: HashMap<Actor, Traffic>,
    pub rounds: u32,
    net: Net,
    hubs: Vec<(WorldId, Hub)>,
    servers: Vec<Server>,
    layouts: HashMap<WorldId, Layout>,
    server_at: BTreeMap<NodeId, usize>,
    singleton_status: u8,
    /// Whether the first hub was killed.
    pub hub_is_dead: bool,
    /// The actors that are stopped: since when, and what waits for them.
    stopped: BTreeMap<Actor, (Time, Vec<(LinkId, Delivery)>)>,
    /// The time that each actor's clock has left out.
    time_stopped: HashMap<Actor, Duration>,
    agenda: Vec<(Time, Appointment)>,
}

pub fn step(step: u32) -> WorldId {
    WorldId::of_step(JOB, step)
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

fn first_world(start: Start, layout: &Layout) -> First {
    if start != Start::Run {
        let description = Description {
            program: "parent".into(),
            apps: [(0, 0)].into(),
            ..Description::default()
        };
        return First::Launched(layout.clone(), Box::new(description));
    }
    let hosts =
        layout.names().zip(layout.ranks_per_node()).map(|(name, count)| format!("{name}:{count}"));
    first_spawn(layout.size(), Some(Vec::from_iter(hosts).join(",")))
}

fn first_spawn(processes: u32, hosts: Option<String>) -> First {
    let info = Vec::from_iter(hosts.map(|list| ("hosts".into(), list.into())));
    let (program, processes) = ("parent".into(), processes.into());
    let command = Command { program, processes, info, ..Command::default() };
    let request = Box::new(SpawnRequest { commands: vec![command], ..SpawnRequest::default() });
    First::Spawn {
        demands: prepare::demands(&request, &|_| None).unwrap(),
        request,
        placement: Box::default(),
        home: 0,
    }
}

impl Sim {
    pub fn shuffled(seed: u64) -> Self {
        Self { net: Net::shuffled(seed), ..Self::default() }
    }

    /// Starts a step with a hub of its own, in an allocation of four slots a node.
    pub fn srun(&mut self, layout: Layout) -> WorldId {
        self.start(Start::Steps, layout)
    }

    pub fn start(&mut self, start: Start, layout: Layout) -> WorldId {
        let world = self.begin(start, layout);
        self.settle();
        world
    }

    /// The same, without letting anything happen yet.
    pub fn begin(&mut self, start: Start, layout: Layout) -> WorldId {
        self.allocate(layout.nodes().max(2));
        let index = self.hubs.len();
        let id = match start {
            Start::Steps | Start::Forks => self.create_step(index, None, layout.clone()),
            Start::Run | Start::Singleton => step(0),
        };
        self.forking.engine = match start {
            Start::Steps => self.forking.engine.take(),
            Start::Forks => Some(Default::default()),
            Start::Run | Start::Singleton => Some(forks::Forks::on_demand()),
        };
        if matches!(start, Start::Run | Start::Singleton) {
            // It has a hub only once the pool has given it an id.
            let wants_keepers = Some(Gathering { components: vec![None], all: true });
            self.introduce(index, Entry { wants_keepers, ..Entry::default() });
            self.enter_pool(index, true);
            self.settle();
            self.report(index, Report::Pool(PoolNews::Entered));
        } else {
            self.introduce(index, Entry { id: Some(id), ..Entry::default() });
            if self.pooling.engine.is_some() {
                self.enter_pool(index, false);
            }
        }
        self.add_hub(id, first_world(start, &layout));
        match start {
            Start::Steps | Start::Forks => self.start_servers(index, id, &layout, Origin::Stepd),
            Start::Singleton => self.start_servers(index, id, &layout, Origin::Singleton),
            Start::Run => self.run_hub(index, None),
        }
        id
    }

    /// Gives the job these many nodes of four slots.
    pub fn allocate(&mut self, nodes: u32) {
        let host = |name| Host { name, slots: 4, ..Host::default() };
        self.slurm.hosts = hosts(nodes).into_iter().map(host).collect();
    }

    /// Begins one more `brood run` in the job, perhaps from a rank of the world `caller`. Its worlds are
    /// steps, as only the first hub can fork.
    pub fn begin_run(&mut self, processes: u32, caller: Option<WorldId>) -> WorldId {
        let index = self.hubs.len();
        let (id, caller) = (step(1000 + index as u32), caller.map(|world| world.number));
        self.introduce(index, Entry { id: Some(id), caller, ..Entry::default() });
        self.add_hub(id, first_spawn(processes, None));
        self.run_hub(index, None);
        id
    }

    pub fn hub_of(&self, root: WorldId) -> usize {
        self.hubs.iter().position(|(id, _)| *id == root).expect("the first world of a family")
    }

    fn add_hub(&mut self, id: WorldId, first: First) {
        let limited = |spare| Descriptors { limit: spare, spare, per_world: 2 };
        let hub = Hub::new(hub::HubSetup {
            id,
            first,
            slots: Slots::new(Allocation { hosts: self.slurm.hosts.clone(), most_per_host: 512 }),
            descriptors: self.descriptors.map_or(Descriptors::UNLIMITED, limited),
            settings: self.settings.clone(),
            key: KEY,
        });
        self.hubs.push((id, hub));
    }

    /// Makes a request without letting anything else happen yet.
    pub fn post(&mut self, proc: Proc, request: Request) {
        if self.wrapped && matches!(request, Request::Init(_)) {
            self.begin_program(proc, self.server_of(proc));
        }
        self.tell_server(self.server_of(proc), node::Event::Request(Asker(proc), request));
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
        self.end_rank(proc, exit);
        self.settle();
    }

    /// Every rank finalizes and exits.
    pub fn finish(&mut self, world: WorldId, code: u8) {
        self.all(world, &Request::Finalize);
        (0..self.size(world)).for_each(|rank| self.exit(Proc { world, rank }, Exit::Code(code)));
    }

    /// Asks the first hub, and gives the answer if it needs no one else to act.
    pub fn query(&mut self, query: Query) -> Option<Answer> {
        self.begin_query(query);
        self.settle();
        self.answers.pop()
    }

    pub fn begin_query(&mut self, query: Query) {
        self.call_hub(0, Message::Query(query));
    }

    /// Tells the first hub of something that its process has met.
    pub fn tell_hub(&mut self, event: hub::Event) {
        self.deliver((Actor::Hub(0), net::LOCAL), Delivery::ToHub(event));
    }

    /// SIGKILL to the first `srun` or to `brood run`.
    pub fn kill_hub(&mut self) {
        self.hub_is_dead = true;
        self.end_hub(0, FinalStatus::Override(137));
    }

    /// The same to one that [`Sim::begin_run`] has begun.
    pub fn kill_run(&mut self, root: WorldId) {
        if !self.verdicts.contains_key(&self.hub_of(root)) {
            self.end_hub(self.hub_of(root), FinalStatus::Override(137));
        }
    }

    /// As SIGSTOP does: it takes no event, and its clock stands still.
    pub fn stop(&mut self, actor: Actor) {
        self.stopped.entry(actor).or_insert((self.now, Vec::new()));
        if actor == Actor::Hub(0) {
            self.stop(Actor::Forks);
        }
        if let Actor::Hub(hub) = actor {
            self.stop(Actor::Member(hub));
        }
    }

    pub fn resume(&mut self, actor: Actor) {
        if actor == Actor::Hub(0) {
            self.resume(Actor::Forks);
        }
        if let Actor::Hub(hub) = actor {
            self.resume(Actor::Member(hub));
        }
        let Some((since, held)) = self.stopped.remove(&actor) else { return };
        *self.time_stopped.entry(actor).or_default() += self.now - since;
        held.into_iter().for_each(|(link, delivery)| self.deliver((actor, link), delivery));
    }

    pub fn after(&mut self, seconds: u64, happening: impl FnOnce(&mut Self) + 'static) {
        self.agenda.push((self.now + Duration::from_secs(seconds), Box::new(happening)));
    }

    /// The earliest time at which an engine wants to be woken.
    pub fn next_deadline(&self) -> Option<Time> {
        self.deadlines().map(|(time, _)| time).min()
    }

    /// Lets time pass, jumping from deadline to deadline.
    pub fn wait(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        for _ in 0..10_000 {
            self.settle();
            if !self.jump(end) {
                self.now = end;
                return;
            }
        }
        panic!("a deadline keeps coming back");
    }

    /// Goes to the next deadline or appointment, unless there is none by `end`.
    pub fn jump(&mut self, end: Time) -> bool {
        let times = self.agenda.iter().map(|&(time, _)| time).chain(self.next_deadline());
        let Some(time) = times.min().filter(|&time| time <= end) else { return false };
        self.now = self.now.max(time);
        let due: Vec<_> = self.agenda.extract_if(.., |(at, _)| *at <= time).collect();
        due.into_iter().for_each(|(_, happening)| happening(self));
        let woken: Vec<_> = self.deadlines().filter(|&(at, _)| at <= time).collect();
        for (_, actor) in woken {
            match actor {
                Actor::Hub(hub) => self.run_hub(hub, None),
                Actor::Node(index) => self.run_server(index, None),
                Actor::Forks => self.run_forks(None),
                Actor::Keeper(index) => self.run_keeper(index, None),
                Actor::Pool(number) => self.run_pool(number, None),
                _ => {}
            }
        }
        true
    }

    /// Delivers messages until none is left.
    pub fn settle(&mut self) {
        let drained = (0..100_000_000).any(|_| !self.deliver_one());
        assert!(drained, "messages never stop");
    }

    /// Checks that the user read exactly one line, and that it holds `part`.
    #[track_caller]
    pub fn said_once(&self, part: &str) {
        assert!(matches!(&self.said[..], [line] if line.contains(part)), "{:?}", self.said);
    }

    /// The exit status of the first `srun`, once it has ended.
    pub fn status(&self) -> Option<u8> {
        let own = self.step_status(step(0));
        Some(match *self.verdicts.get(&0)? {
            FinalStatus::Fallback(status) if own == 0 => status,
            FinalStatus::Own | FinalStatus::Fallback(_) => own,
            FinalStatus::Override(status) => status,
        })
    }

    fn deadlines(&self) -> impl Iterator<Item = (Time, Actor)> {
        let hubs =
            self.hubs.iter().enumerate().filter(|(index, _)| !self.verdicts.contains_key(index));
        let hubs = hubs.map(|(index, (_, hub))| (hub.next_deadline(), Actor::Hub(index)));
        let servers = self.servers.iter().enumerate();
        let servers = servers.map(|(index, server)| (server.next_deadline(), Actor::Node(index)));
        let forks = self.forking.engine.iter().map(|forks| (forks.next_deadline(), Actor::Forks));
        let keepers = self.forking.keepers.iter().enumerate().map(|(index, keeper)| {
            (keeper.engine.as_ref().and_then(|engine| engine.next_deadline()), Actor::Keeper(index))
        });
        let running = hubs
            .chain(servers)
            .chain(forks)
            .chain(keepers)
            .chain([(self.pooling.next_deadline(), self.pooling.actor())])
            .filter(|(_, actor)| !self.stopped.contains_key(actor));
        running.filter_map(|(time, actor)| Some((time? + self.now - self.clock(actor), actor)))
    }

    fn clock(&self, actor: Actor) -> Time {
        self.now - self.time_stopped.get(&actor).copied().unwrap_or_default()
    }

    fn deliver(&mut self, (actor, link): net::End, delivery: Delivery) {
        if let Some((_, held)) = self.stopped.get_mut(&actor) {
            return held.push((link, delivery));
        }
        match (actor, delivery) {
            (Actor::Client, Delivery::Message(Message::Answer(answer))) => {
                self.answers.push(answer)
            }
            (Actor::Hub(hub), Delivery::Message(message)) => {
                let address = Ipv4Addr::LOCALHOST.into();
                self.run_hub(hub, Some(hub::Event::Message(link, address, message)));
            }
            (Actor::Hub(hub), Delivery::Closed(end)) => {
                self.run_hub(hub, Some(hub::Event::Closed(link, end)));
            }
            (Actor::Hub(hub), Delivery::ToHub(event)) => self.run_hub(hub, Some(event)),
            (Actor::Node(index), Delivery::Message(message)) => {
                self.run_server(index, Some(node::Event::Message(link, message)));
            }
            (Actor::Node(index), Delivery::Closed(end)) => {
                self.run_server(index, Some(node::Event::Closed(link, end)));
            }
            (Actor::Node(index), Delivery::ToNode(event)) => self.run_server(index, Some(event)),
            (Actor::Forks, Delivery::Message(Message::FromKeeper(news))) => {
                self.forks_hears(link, news)
            }
            (Actor::Forks, Delivery::Closed(end)) => {
                self.run_forks(Some(forks::Event::Closed(link, end)))
            }
            (Actor::Keeper(index), Delivery::Message(Message::ToKeeper(order))) => {
                self.run_keeper(index, Some(keeper::Event::Order(order)));
            }
            (Actor::Keeper(index), Delivery::Closed(_)) => {
                self.run_keeper(index, Some(keeper::Event::LauncherLost))
            }
            (Actor::Pool(_), Delivery::Message(news)) => self.pool_hears((actor, link), Some(news)),
            (Actor::Pool(_), Delivery::Closed(_)) => self.pool_hears((actor, link), None),
            (Actor::Member(hub), Delivery::Message(Message::FromPool(news))) => {
                self.member_hears(hub, Some(news));
            }
            (Actor::Member(hub), Delivery::Closed(_)) => self.member_hears(hub, None),
            (Actor::ForkServer(index), Delivery::Message(Message::FromPool(news))) => {
                self.fork_server_hears(index, Some(news));
            }
            (Actor::ForkServer(index), Delivery::Closed(_)) => self.fork_server_hears(index, None),
            (_, Delivery::Later(happening)) => happening(self),
            _ => {}
        }
    }

    fn run_hub(&mut self, hub: usize, event: Option<hub::Event>) {
        let (actor, now) = (Actor::Hub(hub), self.clock(Actor::Hub(hub)));
        if self.verdicts.contains_key(&hub) {
            return;
        }
        self.hubs[hub].1.advance(now, event);
        while let Some(action) = self.hubs[hub].1.next_action() {
            match action {
                Action::Send(link, message) => self.send((actor, link), message),
                Action::Dial { link, address, .. } => self.dial((actor, link), address),
                Action::Close(link) => self.close_link((actor, link)),
                Action::Launcher(command) => self.obey(hub, command),
                Action::Say(line) => self.said.push(line),
                Action::Publish(_) => {}
                Action::Stop(_) => self.stop(actor),
                Action::Abandon(status) => return self.end_hub(hub, FinalStatus::Override(status)),
                Action::Print { .. }
                | Action::Log(_)
                | Action::Trace(_)
                | Action::Started(_)
                | Action::Queued(_) => {}
            }
        }
        if let Some(summary) = self.hubs[hub].1.summary() {
            let killed = self.step_status(self.hubs[hub].0) == 137;
            self.said.extend(summary.unless_killed.filter(|_| !killed));
            self.end_hub(hub, summary.status);
        }
    }

    fn end_hub(&mut self, hub: usize, status: FinalStatus) {
        self.verdicts.insert(hub, status);
        self.close_all(Actor::Hub(hub));
        self.close_all(Actor::Member(hub));
        self.orphan_sruns(hub);
        // What an `srun` leaves of its step, its shepherd process has the controller kill.
        let id = self.hubs[hub].0;
        if self.is_step(id) && self.slurm.ending.is_none() {
            self.at_controller(move |sim| sim.cancel(id));
        }
        if hub == 0 {
            self.end_forks(!self.hub_is_dead);
        }
    }
}

//! What surrounds the engine of the job's pool: its members' links, and its fork servers. All callers
//! are on one host, so there is one pool at a time.

use super::net::{Delivery, End, LOCAL};
use super::{Actor, JOB, KEY, Sim};
use slurm_brood::engine::forks;
use slurm_brood::engine::launch::{LaunchEnd, PoolNews, Report};
use slurm_brood::engine::pool::{Action, Event, Home, Pool, PoolSetup};
use slurm_brood::model::{Exit, Time};
use slurm_brood::wire::control::Query;
use slurm_brood::wire::keeper::{Hello, Invitation};
use slurm_brood::wire::link::{LinkId, Message};
use slurm_brood::wire::pool::{Assignment, Entry, FromPool, OrderId, ServerHello, ToPool};
use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

const POOL: LinkId = LinkId(0);

#[derive(Default)]
pub struct Pooling {
    /// Absent before the first has started, and once it has left or died.
    pub engine: Option<Pool>,
    /// How many have been started.
    pub count: usize,
    members: BTreeMap<usize, Member>,
    servers: Vec<ForkServer>,
}

#[derive(Default)]
struct Member {
    entry: Entry,
    has_link: bool,
    is_welcome: bool,
    /// The starts whose keepers have yet to be reported as ended.
    starts: BTreeSet<u32>,
}

struct ForkServer {
    host: String,
    /// The pool that has started it, and that one's start.
    origin: (usize, u32),
    keepers: BTreeMap<usize, OrderId>,
    is_dismissed: bool,
    is_alive: bool,
}

impl Pooling {
    pub fn actor(&self) -> Actor {
        Actor::Pool(self.count)
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.engine.as_ref()?.next_deadline()
    }

    pub fn leftovers(&self) -> impl Iterator<Item = Actor> {
        let servers = (0..self.servers.len()).filter(|&index| self.servers[index].is_alive);
        servers.map(Actor::ForkServer).chain(self.engine.as_ref().map(|_| self.actor()))
    }

    /// Whether the first hub has its keepers forked.
    pub fn shares_keepers(&self) -> bool {
        self.members.get(&0).is_some_and(|member| member.entry.shared_step.is_some())
    }

    pub fn server_of(&self, keeper: usize) -> Option<usize> {
        self.servers.iter().position(|server| server.keepers.contains_key(&keeper))
    }
}

impl Sim {
    /// False if there is none.
    pub fn kill_pool(&mut self) -> bool {
        let was_alive = self.pooling.engine.take().is_some();
        self.close_all(self.pooling.actor());
        was_alive
    }

    /// Its keepers die with it.
    pub fn kill_fork_server(&mut self, index: usize) {
        let keepers = std::mem::take(&mut self.pooling.servers[index].keepers);
        self.end_fork_server(index, Exit::Signal(9));
        keepers.into_keys().for_each(|keeper| self.kill_keeper(keeper));
    }

    /// As `scancel` does to their step. The keepers are the caller's to kill.
    pub(super) fn cancel_fork_servers(&mut self) {
        for index in 0..self.pooling.servers.len() {
            if !self.net.is_cut(Actor::ForkServer(index), Actor::Forks) {
                self.end_fork_server(index, Exit::Signal(9));
            }
        }
    }

    pub(super) fn introduce(&mut self, hub: usize, entry: Entry) {
        self.pooling.members.insert(hub, Member { entry, ..Member::default() });
    }

    /// Starts a pool if there is none and the hub `needs` one.
    pub(super) fn enter_pool(&mut self, hub: usize, needs: bool) {
        let member = self.pooling.members.get_mut(&hub).unwrap();
        member.entry.is_active |= needs;
        if member.has_link || self.verdicts.contains_key(&hub) {
            return;
        }
        if self.pooling.engine.is_none() && !member.entry.is_active {
            return self.report(hub, Report::Pool(PoolNews::Lost));
        }
        member.has_link = true;
        let entry = Box::new(member.entry.clone());
        if self.pooling.engine.is_none() {
            let (home, origin) = (Home::Job, Default::default());
            let setup =
                PoolSetup { job: JOB, port: 0, key: KEY, home, follows_a_run: false, origin };
            (self.pooling.engine, self.pooling.count) =
                (Some(Pool::new(setup)), self.pooling.count + 1);
            self.time_stopped.insert(self.pooling.actor(), self.now);
        }
        self.connect((Actor::Member(hub), POOL), self.pooling.actor());
        self.send((Actor::Member(hub), POOL), Message::ToPool(ToPool::Enter(entry)));
    }

    pub(super) fn tell_pool(&mut self, hub: usize, news: ToPool) {
        if self.pooling.members[&hub].is_welcome {
            self.send((Actor::Member(hub), POOL), Message::ToPool(news));
        }
    }

    pub(super) fn order_keepers(&mut self, start: u32, hosts: Vec<String>) {
        let member = self.pooling.members.get_mut(&0).unwrap();
        member.starts.insert(start);
        if !member.is_welcome {
            return self.fail_starts(0);
        }
        let invitation =
            Invitation { port: 0, key: KEY, start, proctrack: None, is_from_pool: false };
        let assignment =
            Assignment { invitation, launcher: None, circumstances: Default::default() };
        self.tell_pool(
            0,
            ToPool::Fork { component: None, hosts, assignment: Box::new(assignment) },
        );
    }

    fn fail_starts(&mut self, hub: usize) {
        for start in std::mem::take(&mut self.pooling.members.get_mut(&hub).unwrap().starts) {
            let end =
                LaunchEnd { exit: Exit::Unknown, complaints: "the job's pool has died".into() };
            self.tell_forks(forks::Event::Exited { start, hosts: None, end });
        }
    }

    /// Nothing stands for the end of the link.
    pub(super) fn member_hears(&mut self, hub: usize, news: Option<FromPool>) {
        let member = self.pooling.members.get_mut(&hub).unwrap();
        match news {
            Some(FromPool::Welcome { keepers, .. }) => {
                member.is_welcome = true;
                member.entry.wants_keepers = None;
                if let Some(keepers) = keepers {
                    (member.entry.id, member.entry.shared_step) =
                        (Some(keepers.id), Some(keepers.step));
                }
                if hub < self.hubs.len() {
                    self.report(hub, Report::Pool(PoolNews::Entered));
                }
            }
            Some(FromPool::Turn(turn)) => self.report(hub, Report::Pool(PoolNews::Turn(turn))),
            Some(FromPool::KeepersEnded { start, hosts, complaints }) => {
                member.starts.retain(|&other| other != start || hosts.is_some());
                let end = LaunchEnd { exit: Exit::Unknown, complaints };
                self.tell_forks(forks::Event::Exited { start, hosts, end });
            }
            Some(_) => {}
            None => {
                member.has_link = false;
                if !std::mem::take(&mut member.is_welcome) {
                    return self.enter_pool(hub, false);
                }
                self.fail_starts(hub);
                self.report(hub, Report::Pool(PoolNews::Lost));
            }
        }
    }

    pub(super) fn run_pool(&mut self, number: usize, event: Option<Event>) {
        let (actor, now) = (Actor::Pool(number), self.clock(Actor::Pool(number)));
        let is_current = number == self.pooling.count;
        let Some(engine) = self.pooling.engine.as_mut().filter(|_| is_current) else { return };
        engine.advance(now, event);
        while let Some(action) = self.pooling.engine.as_mut().and_then(Pool::next_action) {
            match action {
                Action::Send(link, message) => self.send((actor, link), message),
                Action::Close(link) => self.close_link((actor, link)),
                Action::Survey => self.at_controller(move |sim| sim.survey(number)),
                Action::Launch { start, hosts, .. } => {
                    self.at_controller(move |sim| sim.start_fork_servers((number, start), hosts));
                }
                Action::Leave => _ = self.kill_pool(),
                Action::Dial(..) => unreachable!("no rival was shown"),
                Action::Withdraw(_) => {}
            }
        }
    }

    pub(super) fn pool_hears(&mut self, (actor, link): End, message: Option<Message>) {
        let Actor::Pool(number) = actor else { return };
        let heard = |message| Event::Message(link, Ipv4Addr::LOCALHOST.into(), message);
        self.run_pool(number, Some(message.map_or(Event::Closed(link), heard)));
    }

    fn post_to_pool(&mut self, number: usize, event: Event) {
        let tell = move |sim: &mut Self| sim.run_pool(number, Some(event));
        self.net.push((Actor::Pool(number), LOCAL), Delivery::Later(Box::new(tell)));
    }

    fn survey(&mut self, number: usize) {
        let live: Vec<_> =
            (0..self.hubs.len()).filter(|hub| !self.verdicts.contains_key(hub)).collect();
        for &hub in &live {
            let invitation = Message::Query(Query::EnterPool { port: 0, key: KEY });
            self.call_hub_as(Actor::Surveyor, hub, invitation);
        }
        let hubs = live.into_iter().map(|hub| self.hubs[hub].0).collect();
        self.post_to_pool(number, Event::Surveyed { rivals: Vec::new(), hubs });
    }

    fn start_fork_servers(
        &mut self,
        origin @ (pool, start): (usize, u32),
        hosts: Option<Vec<String>>,
    ) {
        if self.is_suspended() {
            return self.after(1, move |sim| sim.start_fork_servers(origin, hosts));
        }
        if pool != self.pooling.count || self.pooling.engine.is_none() {
            return;
        }
        let hosts = hosts.unwrap_or_else(|| self.host_names());
        for host in &hosts {
            let end = (Actor::ForkServer(self.pooling.servers.len()), POOL);
            let (host, keepers) = (host.clone(), BTreeMap::new());
            let keeper = Hello {
                start,
                host: host.clone(),
                step: Some((0, hosts.join(","))),
                ..Hello::default()
            };
            self.pooling.servers.push(ForkServer {
                host,
                origin,
                keepers,
                is_dismissed: false,
                is_alive: true,
            });
            self.connect(end, Actor::Pool(pool));
            let hello = Box::new(ServerHello { keeper, ..ServerHello::default() });
            self.send(end, Message::ToPool(ToPool::Hello(hello)));
        }
    }

    /// Nothing stands for the end of the link.
    pub(super) fn fork_server_hears(&mut self, index: usize, news: Option<FromPool>) {
        let server = &mut self.pooling.servers[index];
        match news {
            Some(FromPool::Fork(order, assignment)) if server.is_alive => {
                server.keepers.insert(self.forking.keepers.len(), order);
                let (host, all) = (server.host.clone(), self.host_names());
                self.start_keeper(assignment.invitation.start, host, &all);
            }
            Some(_) => {}
            None => server.is_dismissed = true,
        }
        self.check_fork_server(index);
    }

    pub(super) fn reap_keeper(&mut self, index: usize, keeper: usize, was_killed: bool) {
        let server = &mut self.pooling.servers[index];
        let order = server.keepers.remove(&keeper).unwrap();
        let complaint = was_killed.then(|| format!("the keeper on {} was killed", server.host));
        let news = ToPool::KeeperEnded(order, complaint.unwrap_or_default());
        self.send((Actor::ForkServer(index), POOL), Message::ToPool(news));
        self.check_fork_server(index);
    }

    fn check_fork_server(&mut self, index: usize) {
        let server = &self.pooling.servers[index];
        if server.is_dismissed && server.keepers.is_empty() {
            self.end_fork_server(index, Exit::Code(0));
        }
    }

    /// Its `srun` tells the pool of that.
    fn end_fork_server(&mut self, index: usize, exit: Exit) {
        if !std::mem::take(&mut self.pooling.servers[index].is_alive) {
            return;
        }
        self.close_all(Actor::ForkServer(index));
        let ForkServer { origin: origin @ (pool, start), ref host, .. } =
            self.pooling.servers[index];
        let is_last =
            self.pooling.servers.iter().all(|other| other.origin != origin || !other.is_alive);
        let (hosts, end) = ((!is_last).then(|| vec![host.clone()]), LaunchEnd::quiet(exit));
        self.after(1, move |sim| sim.post_to_pool(pool, Event::Exited { start, hosts, end }));
    }
}

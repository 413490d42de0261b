//! What surrounds the engines of the fork launcher and its keepers: the keepers' step, and their
//! pipes. Only the first hub forks.

use super::hosts::Parent;
use super::net::{Delivery, FIRST_HUB_PORT, LOCAL};
use super::{Actor, KEY, Sim, step};
use slurm_brood::engine::forks::{self, Forks, Wanted};
use slurm_brood::engine::hub;
use slurm_brood::engine::keeper::{
    Action, Event, Forked, Keeper, KeeperSetup, Pipe, PipeId, Remains,
};
use slurm_brood::engine::launch::{Launch, LaunchEnd, SpawnId};
use slurm_brood::engine::node;
use slurm_brood::model::output::{Buffering, Destination, Stream, Target};
use slurm_brood::model::*;
use slurm_brood::wire::keeper::{FromKeeper, Hello, Part, ToKeeper};
use slurm_brood::wire::link::{LinkId, Message};
use slurm_brood::wire::local::{HubContact, Origin};
use std::collections::BTreeMap;

const LAUNCHER: LinkId = LinkId(0);

#[derive(Default)]
pub struct Forking {
    /// Absent once the hub's process has ended.
    pub engine: Option<Forks>,
    pub keepers: Vec<Process>,
    worlds: u32,
    /// All that the launcher has written.
    pub output: Vec<u8>,
    /// Whether Slurm signals all processes of a step.
    pub slurm_signals_ranks: bool,
}

pub struct Process {
    host: String,
    start: u32,
    /// Absent once it has left or died.
    pub engine: Option<Keeper>,
    /// Each rank's one pipe, with what it holds.
    pipes: BTreeMap<PipeId, (Proc, Vec<u8>)>,
    last_pipe: usize,
    servers: BTreeMap<WorldId, usize>,
}

impl Sim {
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&self.forking.output).into()
    }

    /// A forked rank writes to its standard output.
    pub fn print(&mut self, proc: Proc, text: &str) {
        let Actor::Keeper(index) = self.parent(proc) else { return };
        let mut pipes = self.forking.keepers[index].pipes.values_mut();
        pipes
            .find(|(owner, _)| *owner == proc)
            .into_iter()
            .for_each(|(_, held)| held.extend(text.bytes()));
        self.wake_pipe(index, proc);
    }

    /// Its ranks die with it, but not what they have started.
    pub fn kill_keeper(&mut self, index: usize) {
        if self.forking.keepers[index].engine.take().is_none() {
            return;
        }
        self.close_all(Actor::Keeper(index));
        for server in self.forking.keepers[index].servers.clone().into_values() {
            self.tell_server(server, node::Event::StepdDied);
            self.kill_only_tasks(server);
        }
        self.keeper_exited(index, true);
    }

    /// As `scancel` does to the keepers' step.
    pub fn cancel_keepers(&mut self) {
        self.cancel_fork_servers();
        for index in 0..self.forking.keepers.len() {
            if self.forking.keepers[index].engine.is_some()
                && !self.net.is_cut(Actor::Keeper(index), Actor::Forks)
            {
                let servers = self.forking.keepers[index].servers.clone();
                self.kill_keeper(index);
                servers.into_values().for_each(|server| self.kill_node(server));
            }
        }
    }

    /// Slurm signals the keepers' step.
    pub(super) fn signal_keepers(&mut self, signal: i32) {
        for index in 0..self.forking.keepers.len() {
            self.tell_keeper(index, Event::Signalled(signal));
        }
    }

    /// The keeper, all its servers, and its fork server.
    pub(super) fn actors_of_keeper(&self, index: usize) -> Vec<Actor> {
        let servers =
            self.forking.keepers[index].servers.values().map(|&server| Actor::Node(server));
        let parent = self.pooling.server_of(index).map(Actor::ForkServer);
        servers.chain([Actor::Keeper(index)]).chain(parent).collect()
    }

    pub(super) fn fork(&mut self, spawn: SpawnId, launch: Launch) {
        let has_parent = launch.programs.parent.is_some();
        self.forking.worlds += u32::from(has_parent);
        let world = WorldId { fork: self.forking.worlds, ..step(0) };
        let (port, pmi, origin) = (FIRST_HUB_PORT, Pmi::Descriptor, Origin::Keeper);
        let part = Part {
            contact: HubContact {
                world,
                port,
                key: KEY,
                spawned: true,
                needs_topology: launch.needs_topology,
                pmi,
                origin,
            },
            layout: Layout::of_hosts(&launch.hosts),
            node: 0,
            has_parent,
            by_shell: false,
            commands: 0,
            environment: Vec::new(),
            output: Default::default(),
            grace: self.settings.grace,
        };
        self.tell_forks(forks::Event::Start(Box::new(Wanted {
            spawn,
            components: Default::default(),
            variables: Default::default(),
            part,
        })));
    }

    pub(super) fn tell_forks(&mut self, event: forks::Event) {
        let tell = move |sim: &mut Self| sim.run_forks(Some(event));
        self.net.push((Actor::Forks, LOCAL), Delivery::Later(Box::new(tell)));
    }

    pub(super) fn forks_hears(&mut self, link: LinkId, news: FromKeeper) {
        match news {
            FromKeeper::Output(_, text) => {
                self.forking.output.extend(&text);
                let written = ToKeeper::Written { length: text.len(), closed: None };
                self.send((Actor::Forks, link), Message::ToKeeper(written));
            }
            FromKeeper::Remark(line) | FromKeeper::LostOutput(line) => self.said.push(line),
            news => self.run_forks(Some(forks::Event::Message(link, news))),
        }
    }

    pub(super) fn run_forks(&mut self, event: Option<forks::Event>) {
        let now = self.clock(Actor::Forks);
        let Some(engine) = &mut self.forking.engine else { return };
        engine.advance(now, event);
        while let Some(action) = self.forking.engine.as_mut().and_then(Forks::next_action) {
            match action {
                forks::Action::Send(link, order) => {
                    self.send((Actor::Forks, link), Message::ToKeeper(order))
                }
                forks::Action::Launch { start, hosts, .. } if self.pooling.shares_keepers() => {
                    self.order_keepers(start, hosts.unwrap());
                }
                forks::Action::Launch { start, hosts, .. } => {
                    self.at_controller(move |sim| sim.start_keepers(start, hosts));
                }
                forks::Action::Report(report) => {
                    self.net.push(
                        (Actor::Hub(0), LOCAL),
                        Delivery::ToHub(hub::Event::Launcher(report)),
                    );
                }
                forks::Action::Withdraw(_)
                | forks::Action::Gathered(_)
                | forks::Action::FeedInput(..) => {}
            }
        }
    }

    /// The hub's process leaves. Unless it was killed, it sweeps the nodes that have lost a keeper.
    pub(super) fn end_forks(&mut self, sweeps: bool) {
        let Some(engine) = self.forking.engine.take() else { return };
        self.close_all(Actor::Forks);
        let unswept = engine.unswept();
        for keeper in 0..self.forking.keepers.len() {
            let Process { host, servers, .. } = &self.forking.keepers[keeper];
            let is_visited = sweeps && unswept.hosts.values().any(|hosts| hosts.contains(host));
            let swept =
                servers.iter().filter(|(world, _)| is_visited && unswept.worlds.contains(world));
            for server in swept.map(|(_, &server)| server).collect::<Vec<_>>() {
                self.kill_tasks(server, Exit::Signal(9));
            }
        }
    }

    fn start_keepers(&mut self, start: u32, hosts: Option<Vec<String>>) {
        if self.is_suspended() {
            return self.after(1, move |sim| sim.start_keepers(start, hosts));
        }
        let hosts = hosts.unwrap_or_else(|| self.host_names());
        if self.forking.engine.is_some() {
            hosts.iter().for_each(|host| self.start_keeper(start, host.clone(), &hosts));
        }
    }

    /// In a step on these `hosts`.
    pub(super) fn start_keeper(&mut self, start: u32, host: String, hosts: &[String]) {
        let actor = Actor::Keeper(self.forking.keepers.len());
        let slurm_signals_ranks = self.forking.slurm_signals_ranks;
        let engine = Some(Keeper::new(KeeperSetup {
            host: host.clone(),
            in_step: true,
            slurm_signals_ranks,
        }));
        let (pipes, last_pipe, servers) = Default::default();
        self.forking.keepers.push(Process {
            host: host.clone(),
            start,
            engine,
            pipes,
            last_pipe,
            servers,
        });
        self.time_stopped.insert(actor, self.now);
        if self.forking.engine.is_none() {
            return self.tell_keeper(self.forking.keepers.len() - 1, Event::LauncherLost);
        }
        self.connect((actor, LAUNCHER), Actor::Forks);
        let hello = Hello { start, host, step: Some((0, hosts.join(","))), ..Hello::default() };
        self.send((actor, LAUNCHER), Message::FromKeeper(FromKeeper::Hello(hello)));
    }

    /// Its fork server or its `srun` tells of that.
    fn keeper_exited(&mut self, index: usize, was_killed: bool) {
        if self.pooling.shares_keepers() {
            let server = self.pooling.server_of(index);
            return server
                .into_iter()
                .for_each(|server| self.reap_keeper(server, index, was_killed));
        }
        let Process { start, ref host, .. } = self.forking.keepers[index];
        let is_last =
            self.forking.keepers.iter().all(|other| other.start != start || other.engine.is_none());
        let (hosts, end) =
            ((!is_last).then(|| vec![host.clone()]), LaunchEnd::quiet(Exit::Code(137)));
        self.after(1, move |sim| sim.tell_forks(forks::Event::Exited { start, hosts, end }));
    }

    pub(super) fn tell_keeper(&mut self, index: usize, event: Event) {
        let tell = move |sim: &mut Self| sim.run_keeper(index, Some(event));
        self.net.push((Actor::Keeper(index), LOCAL), Delivery::Later(Box::new(tell)));
    }

    /// The keeper reaps a rank, and tells its server.
    pub(super) fn reap(&mut self, index: usize, proc: Proc, exit: Exit) {
        let reap = move |sim: &mut Self| {
            if sim.forking.keepers[index].engine.is_some() {
                sim.tell_server(sim.server_of(proc), node::Event::Reaped(Some(proc.rank), exit));
                sim.run_keeper(index, Some(Event::RankEnded(proc, exit)));
            }
        };
        self.net.push((Actor::Keeper(index), LOCAL), Delivery::Later(Box::new(reap)));
    }

    /// A rank has written, or one of those who hold its pipe has ended.
    pub(super) fn wake_pipe(&mut self, index: usize, proc: Proc) {
        let mut pipes = self.forking.keepers[index].pipes.iter();
        if let Some((&id, _)) = pipes.find(|(_, (owner, _))| *owner == proc) {
            self.tell_keeper(index, Event::Readable(id));
        }
    }

    pub(super) fn run_keeper(&mut self, index: usize, event: Option<Event>) {
        let now = self.clock(Actor::Keeper(index));
        let Some(engine) = &mut self.forking.keepers[index].engine else { return };
        engine.set_time(now);
        event.into_iter().for_each(|event| engine.handle(event));
        engine.expire();
        while let Some(engine) = &mut self.forking.keepers[index].engine {
            let answers = if let Some(action) = engine.next_action() {
                self.keeper_does(index, action)
            } else if let Some(pipe) = engine.next_read() {
                self.read(index, pipe, false)
            } else if engine.has_finished() {
                self.forking.keepers[index].engine = None;
                return self.keeper_exited(index, false);
            } else {
                return;
            };
            if let Some(engine) = &mut self.forking.keepers[index].engine {
                answers.into_iter().for_each(|event| engine.handle(event));
            }
        }
    }

    fn read(&mut self, index: usize, id: PipeId, cuts: bool) -> Vec<Event> {
        let Some((proc, held)) = self.forking.keepers[index].pipes.get_mut(&id) else {
            return Vec::new();
        };
        let (proc, held) = (*proc, std::mem::take(held));
        let mut events = Vec::from_iter((!held.is_empty()).then(|| Event::Read(id, held.into())));
        if cuts || !self.has_process(proc) {
            self.forking.keepers[index].pipes.remove(&id);
            events.push(Event::PipeEnded(id));
        }
        events
    }

    /// Gives the events that answer an action.
    fn keeper_does(&mut self, index: usize, action: Action) -> Vec<Event> {
        let server = |sim: &Self, world| sim.forking.keepers[index].servers[&world];
        match action {
            Action::Send(news) => {
                self.send((Actor::Keeper(index), LAUNCHER), Message::FromKeeper(news))
            }
            Action::Fork(part) => {
                return vec![Event::Forked(part.contact.world, self.fork_part(index, &part))];
            }
            Action::WarnServer(world) => self.tell_server(server(self, world), node::Event::Warned),
            Action::SignalServer(world, libc::SIGKILL) => {
                self.end_server(server(self, world), Exit::Signal(9))
            }
            Action::SignalServer(world, signal) => {
                self.tell_server(server(self, world), node::Event::Frozen(signal == libc::SIGTSTP));
            }
            Action::SignalRanks(world, signal) => self.signal_tasks(server(self, world), signal),
            Action::KillRanks(world) => self.kill_tasks(server(self, world), Exit::Signal(9)),
            Action::Examine(world) => {
                let mut pipes = self.forking.keepers[index].pipes.values();
                let is_held = pipes.any(|&(proc, _)| proc.world == world && self.has_process(proc));
                return vec![Event::Examined(
                    world,
                    if is_held { Remains::Holder } else { Remains::Nothing },
                )];
            }
            Action::Sweep(world) => self.tell_keeper(index, Event::Swept(world)),
            Action::Cut(pipe) => return self.read(index, pipe, true),
            Action::StartSpareServer
            | Action::Forget(_)
            | Action::WriteFile { .. }
            | Action::Input(_) => {}
        }
        Vec::new()
    }

    fn fork_part(&mut self, index: usize, Part { contact, layout, node, .. }: &Part) -> Forked {
        let server = self.start_server(0, Parent::Keeper(index), *contact, (layout, *node));
        if self.net.is_cut(Actor::Keeper(index), Actor::Forks) {
            self.cut(Actor::Node(server), Actor::Node(server));
        }
        let keeper = &mut self.forking.keepers[index];
        keeper.servers.insert(contact.world, server);
        let ranks: Vec<_> = layout.ranks_on(*node).collect();
        let open = |&rank: &u32| {
            keeper.last_pipe += 1;
            let id = PipeId(keeper.last_pipe);
            keeper.pipes.insert(id, (Proc { world: contact.world, rank }, Vec::new()));
            Pipe {
                id,
                rank,
                stream: Stream::Stdout,
                to: vec![Destination::Launcher(Target::Standard(Stream::Stdout))],
                label: Default::default(),
                ends_last_line: false,
                buffering: Buffering::Held,
                is_terminal: false,
                reads_input: false,
            }
        };
        Forked { pipes: ranks.iter().map(open).collect(), ranks, has_server: true, refusal: None }
    }
}

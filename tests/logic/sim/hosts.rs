//! What surrounds a node's engine: its tasks, their parent and its libpmix.

use super::net::{Delivery, FIRST_HUB_PORT, LOCAL};
use super::{Actor, Asker, KEY, Sim};
use slurm_brood::engine::node::{Action, Event, Examination, Node, NodeSetup, Survey};
use slurm_brood::engine::{hub, keeper};
use slurm_brood::model::stacks::{Merged, RankSet, Stack};
use slurm_brood::model::*;
use slurm_brood::wire::link::{Message, NodeId, Up};
use slurm_brood::wire::local::{HubContact, Origin};
use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

/// How long slurmstepd waits for the server after the last task, before it kills it.
const SERVER_SECONDS: u64 = 5;

pub struct Server {
    id: NodeId,
    hub: usize,
    spawned: bool,
    /// Absent once it has left or died.
    engine: Option<Node<Asker>>,
    tasks: BTreeMap<u32, Task>,
    /// The ranks whose programs run behind a wrapper, which they may outlive.
    programs: BTreeSet<u32>,
    /// Whether a signal has stopped the tasks.
    halted: bool,
    parent: Parent,
}

/// Who reaps a node's tasks.
#[derive(Clone, Copy, PartialEq)]
pub enum Parent {
    Stepd,
    DeadStepd,
    Keeper(usize),
    /// The shell of a singleton.
    User,
}

#[derive(Clone, Copy, PartialEq)]
enum Task {
    /// In the plugin's hook.
    Held,
    Trampoline,
    Running,
    Ended,
}

impl Server {
    pub fn is_alive(&self) -> bool {
        self.engine.is_some()
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.engine.as_ref()?.next_deadline()
    }

    fn is_empty(&self) -> bool {
        self.programs.is_empty() && self.tasks_in(is_live).is_empty()
    }

    fn tasks_in(&self, wanted: impl Fn(Task) -> bool) -> Vec<Proc> {
        let ranks = self.tasks.iter().filter(|&(_, &task)| wanted(task));
        ranks.map(|(&rank, _)| Proc { world: self.id.world, rank }).collect()
    }
}

impl Sim {
    pub(super) fn start_servers(
        &mut self,
        hub: usize,
        world: WorldId,
        layout: &Layout,
        origin: Origin,
    ) {
        let (port, spawned) = (FIRST_HUB_PORT + hub as u16, self.is_spawned(world));
        let contact = HubContact {
            world,
            port,
            key: KEY,
            spawned,
            needs_topology: false,
            pmi: Pmi::Descriptor,
            origin,
        };
        let parent = if origin == Origin::Stepd { Parent::Stepd } else { Parent::User };
        (0..layout.nodes())
            .for_each(|node| _ = self.start_server(hub, parent, contact, (layout, node)));
    }

    /// Gives its index.
    pub(super) fn start_server(
        &mut self,
        hub: usize,
        parent: Parent,
        contact: HubContact,
        (layout, node): (&Layout, u32),
    ) -> usize {
        let (index, ranks) = (self.servers.len(), layout.ranks_on(node).collect::<Vec<_>>());
        let engine = Node::new(NodeSetup {
            contact,
            hub: Ipv4Addr::LOCALHOST.into(),
            hostname: layout.name(node),
            port: index as u16,
            rank: ranks[0],
            tasks: ranks.len() as u32,
            orderly: parent != Parent::User,
            attributes: Vec::new(),
            cpus: Vec::new(),
            gpus: Default::default(),
        });
        let id = NodeId { world: contact.world, node };
        self.time_stopped.insert(Actor::Node(index), self.now);
        self.layouts.entry(id.world).or_insert_with(|| layout.clone());
        self.server_at.insert(id, index);
        self.servers.push(Server {
            id,
            hub,
            spawned: contact.spawned,
            engine: Some(engine),
            tasks: ranks.iter().map(|&rank| (rank, Task::Held)).collect(),
            programs: BTreeSet::new(),
            halted: false,
            parent,
        });
        self.soon(index, move |sim| {
            for rank in ranks {
                sim.run_server(index, Some(Event::Task(rank, Default::default())));
            }
        });
        index
    }

    pub fn size(&self, world: WorldId) -> u32 {
        self.layouts[&world].size()
    }

    /// Whether its node has been started.
    pub fn exists(&self, proc: Proc) -> bool {
        self.node_of(proc).is_some_and(|node| self.server_at.contains_key(&node))
    }

    fn node_of(&self, Proc { world, rank }: Proc) -> Option<NodeId> {
        Some(NodeId { world, node: self.layouts.get(&world)?.node_of(rank)? })
    }

    pub(super) fn server_of(&self, proc: Proc) -> usize {
        self.server_at[&self.node_of(proc).expect("a rank of a world")]
    }

    /// The ranks that run their program, and are not stopped.
    pub fn running_ranks(&self) -> Vec<Proc> {
        let ranks_of = |server: &Server| match self.is_wrapped(server) {
            true => {
                server.programs.iter().map(|&rank| Proc { world: server.id.world, rank }).collect()
            }
            false => server.tasks_in(|task| task == Task::Running),
        };
        self.servers.iter().filter(|server| !server.halted).flat_map(ranks_of).collect()
    }

    fn is_wrapped(&self, server: &Server) -> bool {
        self.wrapped && server.parent != Parent::User
    }

    /// The actors with anything left of them, on nodes which the hubs can reach.
    pub fn leftovers(&self) -> Vec<Actor> {
        let is_busy = |server: &Server| server.is_alive() || !server.is_empty();
        let servers = (0..self.servers.len()).filter(|&index| is_busy(&self.servers[index]));
        let keepers = (0..self.forking.keepers.len())
            .filter(|&index| self.forking.keepers[index].engine.is_some());
        let all = servers
            .map(Actor::Node)
            .chain(keepers.map(Actor::Keeper))
            .chain(self.pooling.leftovers());
        all.filter(|&actor| !self.net.is_cut(actor, Actor::Hub(0))).collect()
    }

    /// Whether a rank's task or its program runs.
    pub(super) fn has_process(&self, proc: Proc) -> bool {
        let server = &self.servers[self.server_of(proc)];
        is_live(server.tasks[&proc.rank]) || server.programs.contains(&proc.rank)
    }

    /// A rank's keeper, or else its server.
    pub fn parent(&self, proc: Proc) -> Actor {
        match self.servers[self.server_of(proc)].parent {
            Parent::Keeper(index) => Actor::Keeper(index),
            _ => self.server(proc),
        }
    }

    pub fn server(&self, proc: Proc) -> Actor {
        Actor::Node(self.server_of(proc))
    }

    pub fn has_server(&self, proc: Proc) -> bool {
        self.servers[self.server_of(proc)].is_alive()
    }

    /// A rank says its first word.
    pub(super) fn begin_program(&mut self, Proc { rank, .. }: Proc, index: usize) {
        let wrapped = self.is_wrapped(&self.servers[index]);
        self.tell_server(index, Event::Begins { rank, wrapped, is_watched: true });
    }

    /// A rank's program ends. A wrapper then exits with its status.
    pub fn end_rank(&mut self, proc: Proc, exit: Exit) {
        let index = self.server_of(proc);
        if !self.end_program(proc, exit) {
            return self.end_task(proc, exit);
        }
        let follow = move |sim: &mut Self| sim.end_task(proc, Exit::Code(exit.status()));
        self.net.push((Actor::Shell(index), LOCAL), Delivery::Later(Box::new(follow)));
    }

    /// False unless it ran behind a wrapper.
    fn end_program(&mut self, proc: Proc, exit: Exit) -> bool {
        let index = self.server_of(proc);
        if !self.servers[index].programs.remove(&proc.rank) {
            return false;
        }
        self.tell_server(index, Event::ProgramEnded(proc.rank, Some(exit)));
        if let Parent::Keeper(keeper) = self.servers[index].parent {
            self.wake_pipe(keeper, proc);
        }
        true
    }

    fn end_task(&mut self, proc: Proc, exit: Exit) {
        let index = self.server_of(proc);
        let server = &mut self.servers[index];
        if server.tasks.insert(proc.rank, Task::Ended) == Some(Task::Ended) {
            return;
        }
        let (parent, last) = (server.parent, server.tasks_in(is_live).is_empty());
        self.tell_server(index, Event::Died(proc.rank, Some(exit).filter(|_| !self.old_kernel)));
        match parent {
            Parent::Stepd => {
                self.note_exit(proc.world, exit);
                self.tell_server(index, Event::Reaped(Some(proc.rank), exit));
                if last && self.servers[index].is_alive() {
                    self.after(SERVER_SECONDS, move |sim| sim.end_server(index, Exit::Signal(9)));
                }
                self.report_to_srun(index);
            }
            Parent::Keeper(keeper) => {
                self.reap(keeper, proc, exit);
                self.wake_pipe(keeper, proc);
            }
            Parent::User => self.singleton_status = exit.status(),
            Parent::DeadStepd => {}
        }
    }

    /// The server of a rank's node vanishes. Ranks that run their program run on.
    pub fn kill_server(&mut self, proc: Proc) {
        let index = self.server_of(proc);
        self.end_server(index, Exit::Signal(9));
        for task in self.servers[index].tasks_in(|task| task == Task::Held) {
            let reason = format!("the node server of step {} died as it started", task.world);
            let news = Up::Unserved { world: task.world, reason, remarks: String::new() };
            let end = self.call_hub(self.servers[index].hub, Message::Up(news));
            let exit = move |sim: &mut Self| sim.end_task(task, Exit::Code(1));
            self.net.push(end, Delivery::Later(Box::new(exit)));
        }
        for task in self.servers[index].tasks_in(|task| task == Task::Trampoline) {
            self.end_task(task, Exit::Code(127));
        }
    }

    /// Kills a rank's slurmstepd or keeper. False if it has none.
    pub fn kill_parent(&mut self, proc: Proc) -> bool {
        let index = self.server_of(proc);
        match self.servers[index].parent {
            Parent::Stepd if !self.servers[index].is_alive() && self.servers[index].is_empty() => {
                return false;
            }
            Parent::Stepd => {
                self.servers[index].parent = Parent::DeadStepd;
                self.soon(index, move |sim| sim.run_server(index, Some(Event::StepdDied)));
            }
            Parent::Keeper(keeper) if self.forking.keepers[keeper].engine.is_some() => {
                self.kill_keeper(keeper)
            }
            _ => return false,
        }
        true
    }

    /// Nothing gets through to a rank's server any more, nor to its keeper and that one's other servers.
    pub fn cut_off(&mut self, proc: Proc) {
        let actors = match self.parent(proc) {
            Actor::Keeper(index) => self.actors_of_keeper(index),
            server => vec![server],
        };
        actors.into_iter().for_each(|actor| self.cut(actor, actor));
    }

    /// As `scancel --signal` does to all steps of the job.
    pub fn signal_job(&mut self, signal: i32) {
        self.signal_keepers(signal);
        for index in 0..self.servers.len() {
            let parent = self.servers[index].parent;
            if parent == Parent::Stepd && signal == libc::SIGTERM {
                self.tell_server(index, Event::Warned);
            }
            if parent == Parent::Stepd || self.forking.slurm_signals_ranks {
                self.signal_tasks(index, signal);
            }
        }
    }

    pub(super) fn signal_tasks(&mut self, index: usize, signal: i32) {
        self.signals.push((self.servers[index].id, signal));
    }

    /// Only the signal that comes before a suspension, or with a resume.
    pub fn freeze(&mut self, proc: Proc, frozen: bool) {
        self.tell_server(self.server_of(proc), Event::Frozen(frozen));
    }

    /// Slurm stops or continues every process of the job.
    pub(super) fn suspend_nodes(&mut self, suspended: bool) {
        for index in 0..self.servers.len() {
            self.servers[index].halted = suspended;
            self.resume(Actor::Node(index));
            self.run_server(index, Some(Event::Frozen(suspended)));
            if suspended {
                self.stop(Actor::Node(index));
            }
        }
        let shells = (0..self.servers.len()).map(Actor::Shell);
        for actor in shells.chain((0..self.forking.keepers.len()).map(Actor::Keeper)) {
            if suspended { self.stop(actor) } else { self.resume(actor) }
        }
    }

    /// slurmstepd kills the tasks and the server together.
    pub(super) fn cancel_node(&mut self, index: usize) {
        if self.servers[index].parent == Parent::Stepd && !self.is_cut_off(index) {
            self.kill_node(index);
        }
    }

    pub(super) fn kill_node(&mut self, index: usize) {
        self.end_server(index, Exit::Signal(9));
        self.kill_tasks(index, Exit::Signal(9));
    }

    pub(super) fn tell_server(&mut self, index: usize, event: Event<Asker>) {
        self.deliver((Actor::Node(index), LOCAL), Delivery::ToNode(event));
    }

    pub(super) fn run_server(&mut self, index: usize, event: Option<Event<Asker>>) {
        let now = self.clock(Actor::Node(index));
        let Some(engine) = &mut self.servers[index].engine else { return };
        engine.set_time(now);
        event.into_iter().for_each(|event| engine.handle(event));
        engine.expire();
        while let Some(action) = self.servers[index].engine.as_mut().and_then(Node::next_action) {
            self.carry_out(index, action);
        }
    }

    fn carry_out(&mut self, index: usize, action: Action<Asker>) {
        let (actor, server) = (Actor::Node(index), &mut self.servers[index]);
        let id = server.id;
        match action {
            Action::Reply(Asker(proc), reply) => self.replies.push((proc, reply)),
            Action::Farewell(Asker(proc)) => self.replies.push((proc, Reply::Done)),
            Action::Send(link, message) => self.send((actor, link), message),
            Action::Dial { link, address, .. } => self.dial((actor, link), address),
            // What a node that is cut off writes does not reach srun.
            Action::Complain(line) => {
                let heard = !self.is_cut_off(index) && self.verdicts.is_empty();
                self.said.extend(heard.then_some(line));
            }
            Action::Release(rank) if server.tasks[&rank] != Task::Held => {}
            Action::Release(rank) if server.spawned => {
                server.tasks.insert(rank, Task::Trampoline);
                self.soon(index, move |sim| sim.run_server(index, Some(Event::Trampoline(rank))));
            }
            Action::Release(rank) => self.run_program(index, rank),
            Action::GiveProgram(rank, program) => {
                self.soon(index, move |sim| sim.exec(Proc { world: id.world, rank }, &program));
            }
            // Rank 0 never commits.
            Action::Provide(0) => {}
            Action::Provide(rank) => {
                self.tell_server(
                    index,
                    Event::Provided(rank, Ok(format!("data of {rank}").into())),
                );
            }
            Action::Signal(signal) | Action::SignalAll(signal) => {
                server.halted &= signal != libc::SIGCONT;
                self.signals.push((id, signal));
            }
            Action::Halt => server.halted = true,
            Action::Kill => self.soon(index, move |sim| sim.kill_tasks(index, Exit::KilledByBrood)),
            Action::Survey => {
                server.halted = true;
                self.tell_server(
                    index,
                    Event::Surveyed(Survey { running: false, catching: false }),
                );
            }
            Action::Examine(sequence) => {
                self.tell_server(index, Event::Examined(sequence, Examination::default()));
            }
            Action::ReadStacks { sequence, .. } => {
                let mut stacks = Merged::default();
                for &rank in server.tasks.keys() {
                    stacks.add(Stack::of_note("runs"), &RankSet::of(rank));
                }
                self.tell_server(index, Event::StacksRead(sequence, stacks));
            }
            Action::FindDying(number) => {
                let dying = server.tasks_in(|task| task == Task::Ended).into_iter();
                let dying = dying.map(|task| task.rank).collect();
                self.tell_server(index, Event::Dying(number, dying));
            }
            Action::Probe(rank) => self.tell_server(index, Event::Alive(rank)),
            Action::Leave => self.end_server(index, Exit::Code(0)),
            Action::KillProgram(rank) => {
                let proc = Proc { world: id.world, rank };
                self.soon(index, move |sim| sim.end_rank(proc, Exit::KilledByBrood));
            }
            Action::Trace(_)
            | Action::Ignore(_)
            | Action::ServePmix
            | Action::Introduce(_)
            | Action::Forget(_)
            | Action::ReportLost(_)
            | Action::ProbeProgram(_)
            | Action::Admit(_)
            | Action::Reset
            | Action::Exclude(_)
            | Action::Raise(_)
            | Action::ReleaseStepd => {}
        }
    }

    /// The program `missing` cannot be run, and `slow` takes for ever to start.
    fn exec(&mut self, proc: Proc, program: &Program) {
        let index = self.server_of(proc);
        match &program.argv[0][..] {
            _ if self.servers[index].tasks[&proc.rank] != Task::Trampoline => {}
            b"slow" => {}
            b"missing" => {
                self.tell_server(index, Event::Execed(proc.rank, Err("no such program".into())));
                self.end_task(proc, Exit::Code(127));
            }
            _ => {
                self.run_program(index, proc.rank);
                self.tell_server(index, Event::Execed(proc.rank, Ok(())));
            }
        }
    }

    fn run_program(&mut self, index: usize, rank: u32) {
        self.servers[index].tasks.insert(rank, Task::Running);
        if self.is_wrapped(&self.servers[index]) {
            self.servers[index].programs.insert(rank);
        }
    }

    /// With all that they have started.
    pub(super) fn kill_tasks(&mut self, index: usize, exit: Exit) {
        for proc in self.servers[index].tasks_in(|_| true) {
            self.end_program(proc, exit);
            self.end_task(proc, exit);
        }
    }

    pub(super) fn kill_only_tasks(&mut self, index: usize) {
        for task in self.servers[index].tasks_in(is_live) {
            self.end_task(task, Exit::Signal(9));
        }
    }

    pub(super) fn end_server(&mut self, index: usize, exit: Exit) {
        if self.servers[index].engine.take().is_none() {
            return;
        }
        self.close_all(Actor::Node(index));
        self.resume(Actor::Node(index));
        let Server { id, parent, hub, .. } = self.servers[index];
        match parent {
            Parent::Stepd | Parent::DeadStepd => self.report_to_srun(index),
            Parent::Keeper(keeper) => {
                self.tell_keeper(keeper, keeper::Event::ServerEnded(id.world, exit))
            }
            // The process that holds the hub is the server's parent, and ends what that has not.
            Parent::User => {
                let end = move |sim: &mut Self| {
                    if !sim.verdicts.contains_key(&hub) {
                        sim.kill_tasks(index, Exit::Signal(9));
                        sim.run_hub(hub, Some(hub::Event::RootEnded { wait: None }));
                    }
                };
                self.net.push((Actor::Hub(hub), LOCAL), Delivery::Later(Box::new(end)));
            }
        }
    }

    fn report_to_srun(&mut self, index: usize) {
        let server = &self.servers[index];
        let empty = !server.is_alive() && server.tasks_in(is_live).is_empty();
        if empty && server.parent == Parent::Stepd && !self.is_cut_off(index) {
            self.node_is_done(server.id);
        }
    }

    fn is_cut_off(&self, index: usize) -> bool {
        self.net.is_cut(Actor::Node(index), Actor::Hub(self.servers[index].hub))
    }

    fn soon(&mut self, index: usize, happening: impl FnOnce(&mut Self) + 'static) {
        self.net.push((Actor::Node(index), LOCAL), Delivery::Later(Box::new(happening)));
    }
}

fn is_live(task: Task) -> bool {
    task != Task::Ended
}

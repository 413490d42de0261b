//! What surrounds a node's engine: its tasks, its slurmstepd and its libpmix.

use super::net::{Delivery, FIRST_HUB_PORT, LOCAL};
use super::{Actor, Asker, KEY, Sim};
use slurm_brood::engine::node::{Action, Event, Examination, Node, Setup, Survey};
use slurm_brood::model::Pmi;
use slurm_brood::model::stacks::{Merged, RankSet, Stack};
use slurm_brood::model::*;
use slurm_brood::wire::link::{Message, NodeId, Up};
use slurm_brood::wire::local::{HubContact, Origin};
use std::collections::BTreeMap;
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
    /// Whether a signal has stopped the tasks.
    halted: bool,
    stepd_lives: bool,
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

    fn tasks_in(&self, wanted: impl Fn(Task) -> bool) -> Vec<Proc> {
        let ranks = self.tasks.iter().filter(|&(_, &task)| wanted(task));
        ranks.map(|(&rank, _)| Proc { world: self.id.world, rank }).collect()
    }
}

impl Sim {
    pub(super) fn start_servers(&mut self, world: WorldId) {
        let (hub, spawned, layout) = self.place_step(world, self.servers.len());
        for node in 0..layout.nodes() {
            let (index, ranks) = (self.servers.len(), layout.ranks_on(node).collect::<Vec<_>>());
            let engine = Node::new(Setup {
                contact: HubContact {
                    world,
                    port: FIRST_HUB_PORT + hub as u16,
                    key: KEY,
                    spawned,
                    pmi: Pmi::Descriptor,
                    origin: Origin::Stepd,
                },
                hub: Ipv4Addr::LOCALHOST.into(),
                hostname: layout.name(node),
                port: index as u16,
                rank: ranks[0],
                tasks: ranks.len() as u32,
                orderly: true,
                attributes: Vec::new(),
                cpus: Vec::new(),
                gpus: Default::default(),
            });
            self.time_stopped.insert(Actor::Node(index), self.now);
            self.servers.push(Server {
                id: NodeId { world, node },
                hub,
                spawned,
                engine: Some(engine),
                tasks: ranks.iter().map(|&rank| (rank, Task::Held)).collect(),
                halted: false,
                stepd_lives: true,
            });
            self.soon(index, move |sim| {
                ranks.into_iter().for_each(|rank| {
                    sim.run_server(index, Some(Event::Task(rank, Default::default())))
                });
            });
        }
    }

    /// The ranks that run their program, and are not stopped.
    pub fn running_ranks(&self) -> Vec<Proc> {
        let going = self.servers.iter().filter(|server| !server.halted);
        going.flat_map(|server| server.tasks_in(|task| task == Task::Running)).collect()
    }

    /// The tasks and servers that are left on nodes which the hubs can reach.
    pub fn leftovers(&self) -> Vec<NodeId> {
        let reachable = |&(index, _): &(usize, _)| !self.is_cut_off(index);
        let servers = self.servers.iter().enumerate().filter(reachable).map(|(_, server)| server);
        let busy = |server: &&Server| server.is_alive() || !server.tasks_in(is_live).is_empty();
        servers.filter(busy).map(|server| server.id).collect()
    }

    pub fn server(&self, proc: Proc) -> Actor {
        Actor::Node(self.server_of(proc))
    }

    pub fn has_server(&self, proc: Proc) -> bool {
        self.servers[self.server_of(proc)].is_alive()
    }

    pub fn end_task(&mut self, proc: Proc, exit: Exit) {
        let index = self.server_of(proc);
        let server = &mut self.servers[index];
        if server.tasks.insert(proc.rank, Task::Ended) == Some(Task::Ended) {
            return;
        }
        let (reaped, last) = (server.stepd_lives, server.tasks_in(is_live).is_empty());
        self.tell_server(index, Event::Died(proc.rank, Some(exit).filter(|_| !self.old_kernel)));
        if reaped {
            self.note_exit(proc.world, exit);
            self.tell_server(index, Event::Reaped(Some(proc.rank), exit));
        }
        if reaped && last && self.servers[index].is_alive() {
            self.after(SERVER_SECONDS, move |sim| sim.end_server(index));
        }
        self.report_to_srun(index);
    }

    /// The server of a rank's node vanishes. Ranks that run their program run on.
    pub fn kill_server(&mut self, proc: Proc) {
        let index = self.server_of(proc);
        self.end_server(index);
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

    pub fn kill_stepd(&mut self, proc: Proc) {
        let index = self.server_of(proc);
        self.servers[index].stepd_lives = false;
        self.soon(index, move |sim| sim.run_server(index, Some(Event::StepdDied)));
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
    }

    /// slurmstepd kills the tasks and the server together.
    pub(super) fn cancel_node(&mut self, index: usize) {
        if self.servers[index].stepd_lives && !self.is_cut_off(index) {
            self.end_server(index);
            self.kill_tasks(index, Exit::Signal(9));
        }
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
            Action::Release(rank) => _ = server.tasks.insert(rank, Task::Running),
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
            Action::Leave => self.end_server(index),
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
            | Action::KillProgram(_)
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
                self.servers[index].tasks.insert(proc.rank, Task::Running);
                self.tell_server(index, Event::Execed(proc.rank, Ok(())));
            }
        }
    }

    fn kill_tasks(&mut self, index: usize, exit: Exit) {
        for task in self.servers[index].tasks_in(is_live) {
            self.end_task(task, exit);
        }
    }

    fn end_server(&mut self, index: usize) {
        if self.servers[index].engine.take().is_some() {
            self.close_all(Actor::Node(index));
            self.resume(Actor::Node(index));
            self.report_to_srun(index);
        }
    }

    fn report_to_srun(&mut self, index: usize) {
        let server = &self.servers[index];
        let empty = !server.is_alive() && server.tasks_in(is_live).is_empty();
        if empty && server.stepd_lives && !self.is_cut_off(index) {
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

//! The node server, `brood node`: one for each node and world, running as the job's user.
//!
//! One loop carries bytes between the ranks, libpmix, the links and the [`Node`], which decides
//! what they mean. It ends when its last rank has.
#![forbid(unsafe_code)]

mod actions;
mod door;
mod launch;
mod libpmix;
mod logger;
mod memory;
mod oom;
mod pmix;
mod pmix_host;
mod port;
mod processes;
mod program;
mod rank;
mod stacks;
pub mod start;
pub mod strays;
pub mod sweep;
pub mod task;
pub mod trampoline;

use crate::engine::node::{Asker, Event, Node, NodeSetup};
use crate::model::gpu_variables::StepGpus;
use crate::model::{Reply, Request, Time, WorldId};
use crate::net::session::Role;
use crate::net::{LinkEvent, Links, ports};
use crate::os::cpus::Topology;
use crate::os::events::{Clock, Mailbox, watch};
use crate::os::signal::SignalFd;
use crate::os::{self, cgroup, own};
use crate::wire::link::{Down, LinkId, Message, Up};
use crate::wire::local::TaskCall;
use crate::wire::pmi::Form;
use crossbeam_channel::Receiver;
use door::{Door, Task};
use mio::{Events, Poll, Token};
use rank::Rank;
use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;

use std::time::Duration;
use sweep::CleanupList;

/// How long the last messages may take to leave.
const FAREWELL_TIME: Duration = Duration::from_secs(5);

const DOOR: Token = Token(Links::FREE_TOKENS);
const SIGNALS: Token = Token(Links::FREE_TOKENS + 1);
const POSTED: Token = Token(Links::FREE_TOKENS + 2);
const GATE: Token = Token(Links::FREE_TOKENS + 3);
/// Each rank has five, from here up.
const RANKS: usize = Links::FREE_TOKENS + 4;

/// Whom an answer is for.
struct Caller {
    rank: u32,
    route: Route,
}

enum Route {
    /// `serial` is that of the program which has asked.
    Pmi {
        slot: usize,
        serial: u32,
        form: Form,
    },
    Pmix(crate::pmix::Completion),
}

impl Asker for Caller {
    fn rank(&self) -> u32 {
        self.rank
    }
}

struct Server {
    node: Node<Caller>,
    world: WorldId,
    poll: Poll,
    clock: Clock,
    now: Time,
    leave_by: Option<Time>,
    signals: SignalFd,
    net: Links,
    log: Receiver<logger::Entry>,
    stacks: (Mailbox<stacks::Read>, Receiver<stacks::Read>),

    /// slurmstepd's pid, whether it tells of the tasks that it reaps, and whether it may go on.
    stepd: i32,
    orderly: bool,
    stepd_may_go: bool,

    /// In the order that they came. A rank's index here is its slot.
    ranks: Vec<Rank>,
    topology: Topology,
    /// The slots that have more to read, and those that have answers to write.
    unread: BTreeSet<usize>,
    unwritten: Vec<usize>,
    farewells: Vec<Caller>,
    /// The sockets of ranks that broke the protocol, until they are killed.
    ignored: Vec<socket2::Socket>,
    has_killed: bool,
    oom_kills: oom::OomKills,
    /// Whether PMI-1 clients are offered group barriers.
    groups: Option<bool>,
    pmix: pmix_host::Host,
    cleanup: CleanupList,
}

/// Serves a step, given the descriptors of [`crate::wire::local::SERVER_FDS`].
pub fn run([door, list_in, list_out]: [OwnedFd; 3]) -> io::Result<()> {
    own::spread_out();
    own::prefer_short_turns();
    let mut door = Door::new(door);
    let (first, earlier) = door.first_task()?;
    let cleanup = CleanupList::new(list_in, list_out, first.call.contact.world);
    let mut server = match cleanup.and_then(|cleanup| Server::new(&first.call, cleanup)) {
        Ok(server) => server,
        Err(error) => {
            let reason = describe_failure(first.call.contact.world, &explain(&error));
            door::refuse(&first.socket, &reason);
            door.turn_away(first.call.local_size.saturating_sub(1), &reason);
            return Err(error);
        }
    };
    if let Some(started) = door.libpmix.take() {
        server.pmix.state = pmix_host::LibraryState::Ahead(started.map(Box::new));
    }
    let callers = [door::Caller::Task(first)].into_iter().chain(earlier).collect();
    let outcome =
        os::guard(Err(io::Error::other("it panicked")), || server.serve(&mut door, callers));
    if let Err(error) = &outcome {
        server.collapse(error);
    }
    server.cleanup.execute();
    door.take_leave();
    outcome
}

fn describe_failure(world: WorldId, why: &str) -> String {
    format!("the node server of step {world} on {} has failed: {why}", os::hostname())
}

fn explain(error: &io::Error) -> String {
    if error.raw_os_error() == Some(libc::EMFILE) {
        return "it is out of descriptors, and needs up to six for each rank: raise the node's \
                hard limit (`ulimit -Hn`)"
            .into();
    }
    os::describe_shortage(error)
}

impl Server {
    fn new(first: &TaskCall, cleanup: CleanupList) -> io::Result<Self> {
        let poll = Poll::new()?;
        let (mailbox, log) = Mailbox::new(poll.registry(), POSTED)?;
        let signals = SignalFd::new(&[libc::SIGTSTP, libc::SIGCONT, libc::SIGTERM])?;
        watch(poll.registry(), &signals, SIGNALS)?;
        let mut net = Links::new(poll.registry(), first.contact.key, Role::Node)?;
        net.listen(ports::listen(0)?)?;
        let pmix = pmix_host::Host::new(poll.registry(), &mailbox)?;
        let stacks = mailbox.another();
        logger::install(mailbox);
        let reserved = std::env::var("SLURM_STEP_RESV_PORTS").ok();
        let attributes = reserved.map(|ports| ("mpi_reserved_ports".into(), ports.into()));
        if first.contact.origin.runs_already() {
            cleanup.cover_singleton(first.pid);
        }
        let mut topology = Topology::default();
        let node = Node::new(NodeSetup {
            contact: first.contact,
            hub: first.hub,
            hostname: os::hostname(),
            port: net.port(),
            rank: first.rank,
            tasks: first.local_size,
            orderly: first.orderly,
            attributes: attributes.into_iter().collect(),
            cpus: if first.contact.needs_topology { topology.pool(first.pid) } else { Vec::new() },
            gpus: StepGpus::read(|name| std::env::var(name).ok()),
        });
        Ok(Self {
            node,
            world: first.contact.world,
            poll,
            clock: Clock::default(),
            now: Time::ZERO,
            leave_by: None,
            signals,
            net,
            log,
            stacks,
            stepd: rustix::process::Pid::as_raw(rustix::process::getppid()),
            orderly: first.orderly,
            stepd_may_go: false,
            ranks: Vec::new(),
            topology,
            unread: BTreeSet::new(),
            unwritten: Vec::new(),
            farewells: Vec::new(),
            ignored: Vec::new(),
            has_killed: false,
            oom_kills: oom::OomKills::after(match first.contact.origin.is_a_step() {
                true => 0,
                false => cgroup::oom_kills().unwrap_or(0),
            }),
            groups: None,
            pmix,
            cleanup,
        })
    }

    fn serve(&mut self, door: &mut Door, callers: Vec<door::Caller>) -> io::Result<()> {
        watch(self.poll.registry(), &*door, DOOR)?;
        callers.into_iter().try_for_each(|caller| self.receive(caller))?;
        let mut events = Events::with_capacity(1024);
        while !self.send_all(door) {
            let busy = (!self.unread.is_empty()).then_some(self.now);
            let deadlines =
                [self.node.next_deadline(), self.net.next_deadline(), self.leave_by, busy];
            let deadline = deadlines.into_iter().flatten().min();
            self.now = self.clock.wait(&mut self.poll, &mut events, deadline)?;
            self.net.tick(self.now);
            self.node.set_time(self.now);
            for slot in std::mem::take(&mut self.unread) {
                self.read_rank(slot, true);
            }
            events.iter().try_for_each(|event| self.ready(event, door))?;
            self.take_news();
            self.take_upcalls();
            self.take_log();
            self.take_stacks();
            self.node.expire();
        }
        Ok(())
    }

    /// Ends a turn of the loop, and says whether it was the last.
    fn send_all(&mut self, door: &mut Door) -> bool {
        self.act();
        let flushed = self.net.flush();
        if flushed {
            for caller in std::mem::take(&mut self.farewells) {
                self.answer(caller, Reply::Done);
            }
        }
        self.write_answers();
        if std::mem::take(&mut self.stepd_may_go) && self.leave_by.is_none() {
            door.release_stepd();
        }
        self.leave_by.is_some_and(|time| flushed || time <= self.now)
    }

    fn ready(&mut self, event: &mio::event::Event, door: &mut Door) -> io::Result<()> {
        match event.token() {
            DOOR => self.answer_door(door)?,
            SIGNALS => {
                while let Some(signal) = self.signals.take() {
                    match signal.number {
                        libc::SIGTERM if signal.is_from_parent() => self.handle(Event::Warned),
                        libc::SIGTERM => {}
                        number => self.handle(Event::Frozen(number == libc::SIGTSTP)),
                    }
                }
            }
            POSTED => {}
            GATE => self.open_gate()?,
            Token(token @ RANKS..) => self.rank_ready(token - RANKS, event)?,
            _ => self.net.ready(event),
        }
        Ok(())
    }

    fn answer_door(&mut self, door: &mut Door) -> io::Result<()> {
        while let Some(caller) = door.next()? {
            let last = matches!(caller, door::Caller::Nobody);
            self.receive(caller)?;
            if last {
                break;
            }
        }
        Ok(())
    }

    fn receive(&mut self, caller: door::Caller) -> io::Result<()> {
        match caller {
            door::Caller::Task(task) => self.add_task(task)?,
            door::Caller::Reaped { pid, exit } => self.task_reaped(pid, exit),
            door::Caller::Warned => self.handle(Event::Warned),
            door::Caller::Nobody => {
                // Without the SPANK hooks, slurmstepd does not wait for the server.
                if !self.orderly {
                    (0..self.ranks.len()).for_each(|slot| self.probe(slot));
                }
                self.handle(Event::StepdDied);
            }
        }
        Ok(())
    }

    fn add_task(&mut self, task: Task) -> io::Result<()> {
        let (rank, binding) = (task.call.rank, self.topology.binding(task.call.pid));
        let (cpus, slot) = (binding.cpus.clone(), self.ranks.len());
        self.ranks.push(Rank::new(task, cpus, slot, self.poll.registry())?);
        self.handle(Event::Task(rank, binding));
        Ok(())
    }

    fn take_news(&mut self) {
        for news in self.net.take_news() {
            match news {
                LinkEvent::Message(link, _, message) => {
                    if let Message::Down(Down::Welcome(_)) = message {
                        self.ranks.iter_mut().for_each(Rank::forget_stderr);
                    }
                    self.handle(Event::Message(link, message));
                }
                LinkEvent::Closed(link, end) => self.handle(Event::Closed(link, end)),
                LinkEvent::KeyRequest(link, _) => self.net.turn_away(link, None),
                // The hub says why.
                LinkEvent::OtherVersion(..) => {
                    let kill = Message::Down(Down::Kill { lost: None });
                    self.handle(Event::Message(LinkId::HUB, kill));
                }
            }
        }
    }

    fn take_log(&mut self) {
        while let Ok(entry) = self.log.try_recv() {
            self.handle(match entry {
                logger::Entry::Line(line) => Event::Log(line),
                logger::Entry::Panic(why) => Event::Failed(describe_failure(self.world, &why)),
            });
        }
    }

    /// Passes a rank's request on, with what only this host knows.
    fn request(&mut self, caller: Caller, mut request: Request) {
        let is_of_program =
            matches!(request, Request::Init(_) | Request::Finalize | Request::Spawn(_));
        if is_of_program && let Some(slot) = self.slot(caller.rank) {
            let rank = &mut self.ranks[slot];
            match &mut request {
                Request::Spawn(spawn) => rank.add_context(spawn),
                request => rank.speaker.is_active = *request != Request::Finalize,
            }
        }
        self.handle(Event::Request(caller, request));
    }

    fn handle(&mut self, event: Event<Caller>) {
        self.node.handle(event);
        self.act();
    }

    fn slot(&self, rank: u32) -> Option<usize> {
        self.ranks.iter().position(|state| state.rank == rank)
    }

    /// Says why the loop has ended, and does not leave the ranks waiting for it.
    fn collapse(&mut self, error: &io::Error) {
        let panic = self.log.try_iter().find_map(|entry| match entry {
            logger::Entry::Panic(why) => Some(why),
            logger::Entry::Line(_) => None,
        });
        let reason = describe_failure(self.world, &panic.unwrap_or_else(|| explain(error)));
        // Killing needs descriptors, whose lack may be what has gone wrong.
        self.ranks.iter_mut().skip(1).for_each(Rank::forget_stderr);
        if self.node.welcome().is_some() {
            self.net.send(LinkId::HUB, &Message::Up(Up::Fail(reason)));
            self.net.flush();
        } else {
            self.ranks.iter().any(|rank| rank.complain(&reason));
        }
        processes::kill(&self.ranks);
    }
}

//! The node server, `brood node`: one for each node and step, running as the job's user.
//!
//! One loop carries bytes between the ranks, libpmix, the links and the [`Agent`], which decides
//! what they mean. It ends when its last rank has.
#![forbid(unsafe_code)]

mod control;
mod launch;
mod logger;
mod pmix;
mod rank;
pub mod sweep;
mod tasks;
mod trace;
pub mod trampoline;

use crate::engine::node::{Action, Agent};
use crate::model::{Proc, Reply, Request, Time};
use crate::net::session::Role;
use crate::net::{LinkEvent, Links, ports};
use crate::os::events::{Clock, watch};
use crate::os::process::Process;
use crate::os::signal::SignalFd;
use crate::os::{self, fd, own};
use crate::wire::link::{self, Down, LinkId, Message, Up};
use crate::wire::local::SERVER_FDS;
use crate::wire::pmi::Form;
use mio::event::Event;
use mio::{Events, Poll, Token};
use rank::Rank;
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// How long the last messages may take to leave.
const FAREWELL_TIME: Duration = Duration::from_secs(5);

const DOOR: Token = Token(Links::FREE_TOKENS);
const SIGNALS: Token = Token(Links::FREE_TOKENS + 1);
const UPCALLS: Token = Token(Links::FREE_TOKENS + 2);
const GATE: Token = Token(Links::FREE_TOKENS + 3);
const STEPD: Token = Token(Links::FREE_TOKENS + 4);
/// Each rank has three, from here up.
const RANKS: usize = Links::FREE_TOKENS + 5;

/// Whom an answer is for.
struct Ticket {
    rank: u32,
    route: Route,
}

enum Route {
    Pmi { slot: usize, form: Form },
    Pmix(crate::pmix::Completion),
}

/// How things stand with the hub.
enum Hub {
    /// Not yet welcomed. What other nodes send meanwhile waits here.
    Awaited(Vec<(LinkId, Message)>),
    Present,
    /// Unreachable or gone, for this reason. Ranks that need no server run on.
    Absent(String),
}

struct Server {
    poll: Poll,
    clock: Clock,
    now: Time,
    signals: SignalFd,
    step: tasks::Step,
    net: Links,
    hub: Hub,
    agent: Option<Agent<Ticket>>,
    ranks: Vec<Rank>,
    /// The ranks that have answers to write.
    unwritten: Vec<usize>,
    farewells: Vec<Ticket>,
    /// The sockets of ranks that broke the protocol, until they are killed.
    rejected: Vec<UnixStream>,
    /// Whether PMI-1 clients are offered group barriers.
    groups: Option<bool>,
    pmix: pmix::Host,
    will: sweep::Will,
    log: crossbeam_channel::Receiver<String>,
    control: control::Control,
    _stepd: Option<Process>,
}

/// Serves the step whose descriptors this process was started with.
pub fn run() -> io::Result<()> {
    let [door, will_in, will_out] = SERVER_FDS.map(fd::inherited);
    let refusal = |_| io::Error::other("`brood node` is started by the plugin, not by hand");
    let (door, will) = (door.map_err(refusal)?, sweep::Will::new(will_in?, will_out?));
    own::spread_out();
    own::prefer_short_turns();
    let mut server = Server::new(door, will)?;
    // Ranks must not be left waiting for a server that has crashed.
    let outcome = os::guard(Err(io::Error::other("the node server panicked")), || server.serve());
    if outcome.is_err() {
        server.kill_ranks();
    }
    server.will.execute();
    outcome
}

impl Server {
    fn new(door: OwnedFd, will: sweep::Will) -> io::Result<Self> {
        let poll = Poll::new()?;
        let (step, first) = tasks::Step::open(door)?;
        let signals = SignalFd::new(&[libc::SIGTSTP, libc::SIGCONT])?;
        let parent = rustix::process::getppid();
        let stepd = parent.and_then(|pid| Process::open(pid.as_raw_nonzero().get()).ok());
        let pmix = pmix::Host::new(poll.registry())?;
        let mut net = Links::new(poll.registry(), ports::listen(0)?, step.ticket.key, Role::Node)?;

        let proc = Proc { world: step.ticket.world, rank: first.rank };
        let join = Up::Join { proc, port: net.port(), hostname: os::hostname() };
        net.dial(LinkId::HUB, SocketAddr::new(step.hub, step.ticket.port), &step.ticket.key);
        net.send(LinkId::HUB, &Message::Up(join));
        net.flush();

        watch(poll.registry(), &step.door, DOOR)?;
        watch(poll.registry(), &signals, SIGNALS)?;
        stepd.as_ref().map(|stepd| watch(poll.registry(), &stepd.fd, STEPD)).transpose()?;
        let mut server = Self {
            poll,
            clock: Clock::default(),
            now: Time::ZERO,
            signals,
            step,
            net,
            hub: Hub::Awaited(Vec::new()),
            agent: None,
            ranks: Vec::new(),
            unwritten: Vec::new(),
            farewells: Vec::new(),
            rejected: Vec::new(),
            groups: None,
            pmix,
            will,
            log: logger::install(),
            control: control::Control::default(),
            _stepd: stepd,
        };
        server.add_task(first)?;
        Ok(server)
    }

    fn serve(&mut self) -> io::Result<()> {
        let mut events = Events::with_capacity(1024);
        let mut leave_by = None;
        loop {
            let deadline = self.next_deadline().into_iter().chain(leave_by).min();
            self.clock.wait(&mut self.poll, &mut events, deadline)?;
            self.now = self.clock.now();
            self.net.tick(self.now);
            self.agent.iter_mut().for_each(|agent| agent.tick(self.now));
            for event in &events {
                self.ready(event)?;
                self.act();
            }
            self.take_news();
            self.take_upcalls();
            self.advance_ranks();
            self.advance_control();
            self.forward_log();
            self.act();
            if leave_by.is_none() && self.is_through() {
                self.agent.iter_mut().for_each(Agent::shut_down);
                self.tell(Up::Done);
                leave_by = Some(self.now + FAREWELL_TIME);
            }
            let flushed = self.net.flush();
            if flushed {
                for ticket in std::mem::take(&mut self.farewells) {
                    self.answer(ticket, Reply::Done);
                }
            }
            self.write_answers();
            if leave_by.is_some_and(|time| flushed || time <= self.now) {
                return Ok(());
            }
            self.release_stepd();
        }
    }

    fn next_deadline(&self) -> Option<Time> {
        let agent = self.agent.as_ref().and_then(Agent::next_deadline);
        let deadlines =
            [self.net.next_deadline(), self.control.next_deadline(), self.task_deadline()];
        deadlines.into_iter().chain([agent, self.next_rank_deadline()]).flatten().min()
    }

    fn ready(&mut self, event: &Event) -> io::Result<()> {
        match event.token() {
            DOOR => self.answer_door()?,
            SIGNALS => self.take_signals(),
            UPCALLS => {}
            GATE => self.open_gate(),
            STEPD => {
                self.step.give_up();
                let (step, host) = (self.step.ticket.world, os::hostname());
                self.fail(format!("slurmstepd of step {step} on {host} died"));
                self.kill_ranks();
            }
            Token(token @ RANKS..) => self.rank_ready(token - RANKS, event),
            _ => self.net.ready(event),
        }
        Ok(())
    }

    fn take_news(&mut self) {
        for news in self.net.take_news() {
            match news {
                LinkEvent::Message(link, _, message) => self.message(link, message),
                LinkEvent::Closed(LinkId::HUB, why) => self.hub_lost(&why),
                LinkEvent::Closed(link, _) => {
                    self.agent.iter_mut().for_each(|agent| agent.link_closed(link))
                }
                LinkEvent::KeyRequest(link, _) => self.net.turn_away(link, None),
                // The hub says why.
                LinkEvent::OtherVersion(..) => self.kill_ranks(),
            }
        }
    }

    fn message(&mut self, link: LinkId, message: Message) {
        match (message, &mut self.agent, &mut self.hub) {
            (Message::Down(Down::Kill { lost }), ..) => self.kill(lost),
            (Message::Down(Down::Order { sequence, order }), ..) => self.obey(sequence, order),
            (Message::Down(Down::Welcome(welcome)), None, Hub::Awaited(early)) => {
                let early = std::mem::take(early);
                let agent = self.agent.insert(Agent::new(*welcome));
                agent.tick(self.now);
                if let Ok(ports) = std::env::var("SLURM_STEP_RESV_PORTS") {
                    agent.set_job_attribute("mpi_reserved_ports".into(), ports.into());
                }
                self.hub = Hub::Present;
                self.ranks.iter_mut().for_each(Rank::forget_stderr);
                early.into_iter().for_each(|(link, message)| self.message(link, message));
                self.resume_ranks();
            }
            (Message::Located(node, place), Some(agent), _) => {
                let place = place.map(|place| link::as_seen_from(self.step.hub, place));
                agent.message(link, Message::Located(node, place));
            }
            (message, Some(agent), _) => agent.message(link, message),
            (message, None, Hub::Awaited(early)) => early.push((link, message)),
            (_, None, _) => {}
        }
    }

    fn hub_lost(&mut self, why: &str) {
        let (hub, ticket) = (self.step.hub, self.step.ticket);
        let reason = format!(
            "{} cannot reach the srun of step {} at {hub} port {} ({why}): let the nodes connect \
             to srun's host, within SrunPortRange",
            os::hostname(),
            ticket.world,
            ticket.port
        );
        self.hub = Hub::Absent(reason);
        if ticket.spawned || self.pmix.is_loaded() || self.ranks.iter().any(Rank::has_spoken) {
            self.refuse_ranks();
        }
        self.resume_ranks();
    }

    /// A rank needs the hub, and there is none.
    fn refuse_ranks(&mut self) {
        if let (Hub::Absent(reason), false) = (&self.hub, self.control.is_killing()) {
            self.ranks.iter().any(|rank| rank.complain(reason));
            self.kill_ranks();
        }
    }

    /// Passes a rank's request on, with what only this host knows.
    fn request(&mut self, ticket: Ticket, mut request: Request) {
        self.trace_request(ticket.rank, &request);
        if let Request::Spawn(spawn) = &mut request
            && let Some(rank) = self.ranks.iter().find(|rank| rank.rank == ticket.rank)
        {
            rank.add_context(spawn);
        }
        match (&mut self.agent, &self.hub) {
            (Some(agent), Hub::Present) => agent.request(ticket.rank, request, ticket),
            _ => self.refuse_ranks(),
        }
    }

    fn act(&mut self) {
        while let Some(action) = self.agent.as_mut().and_then(Agent::next_action) {
            match action {
                Action::Reply(ticket, reply) => self.answer(ticket, reply),
                Action::Farewell(ticket) => self.farewells.push(ticket),
                Action::Send(link, message) => self.net.send(link, &message),
                Action::Dial { link, address, key } => self.net.dial(link, address, &key),
                Action::Provide { link, sequence, rank } => self.pmix.provide(link, sequence, rank),
                Action::Introduce(world) => {
                    if let Err(reason) = self.pmix.introduce(&world) {
                        self.fail(reason);
                    }
                }
                Action::Forget(world) => self.pmix.forget(world),
            }
        }
    }

    fn answer(&mut self, ticket: Ticket, reply: Reply) {
        self.trace_reply(ticket.rank, &reply);
        match ticket.route {
            Route::Pmi { slot, form } => self.queue_answer(slot, &form, &reply),
            Route::Pmix(ticket) => {
                // Other nodes first: libpmix's thread may take the CPU for its share of a fence.
                self.net.flush();
                ticket.answer(reply);
            }
        }
    }

    fn tell(&mut self, news: Up) {
        self.act();
        self.net.send(LinkId::HUB, &Message::Up(news));
    }

    fn fail(&mut self, reason: String) {
        self.tell(Up::Fail(reason));
    }

    fn is_through(&self) -> bool {
        let settled = !matches!(self.hub, Hub::Awaited(_)) || self.control.is_killing();
        settled && self.step.is_complete(self.ranks.len()) && self.ranks.iter().all(Rank::has_ended)
    }
}

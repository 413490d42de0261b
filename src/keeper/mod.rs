//! The keeper, `brood keeper`: one on each node of a family that forks, running as the job's user. It
//! is a task of the family's own step, or the child of a pool's fork server.
//!
//! Its loop carries events and actions between the launcher, the processes and the [`Keeper`], which
//! decides what they mean. It waits for nothing but a fork: files are another thread's. It ends when
//! its link to the launcher has, and all its worlds.

mod actions;
mod assignment;
mod environment;
mod fork_server;
mod input;
mod pipes;
mod processes;
mod rank;
mod servers;
mod streams;

use crate::engine::keeper::{Event, Keeper, KeeperSetup, PipeId};
use crate::model::gpu_variables::StepGpus;
use crate::net::session::Role;
use crate::net::{LinkEvent, Links};
use crate::os::events::{Clock, Mailbox, watch};
use crate::os::signal::{self, SignalFd};
use crate::os::worker::Worker;
use crate::os::{self, own, process, procfs};
use crate::slurm::proctrack;
use crate::wire::keeper::{FromKeeper, Hello, INVITATION_VARIABLE, Invitation};
use crate::wire::link::{LinkEnd, LinkId, Message, VERSION};
use crossbeam_channel::Receiver;
use input::Input;
use mio::{Events, Poll, Token};
use pipes::Pipes;
use processes::Processes;
use rank::Surroundings;
use servers::Servers;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

const LAUNCHER: LinkId = LinkId(0);

const SIGNALS: Token = Token(Links::FREE_TOKENS);
const INPUT: Token = Token(Links::FREE_TOKENS + 1);
const POSTED: Token = Token(Links::FREE_TOKENS + 2);
/// Any node server's door has room again, or a memo.
const DOORS: Token = Token(Links::FREE_TOKENS + 3);
/// Each pipe has one, from here up.
const PIPES: usize = Links::FREE_TOKENS + 4;

/// Reads of pipes in one turn of the loop.
const READS_PER_TURN: usize = 64;

struct Driver {
    keeper: Keeper,
    poll: Poll,
    net: Links,
    signals: SignalFd,
    /// As for [`keep`].
    stepd: Option<i32>,
    surroundings: Surroundings,
    servers: Servers,
    processes: Processes,
    pipes: Pipes,
    input: Input,
    files: Worker,
    mailbox: Mailbox<Event>,
    inbox: Receiver<Event>,
    /// Why the link to the launcher has ended, once it has.
    end: Option<LinkEnd>,
}

/// Serves the launcher that has started it.
pub fn run() -> Result<(), String> {
    let invitation = std::env::var(INVITATION_VARIABLE).ok();
    let invitation = invitation.and_then(|text| Invitation::from_text(&text));
    let invitation = invitation.ok_or("`brood keeper` is started by a launcher, not by hand")?;
    if !invitation.is_from_pool {
        return keep(&invitation, None);
    }
    let (pool, hello) = introduce(&invitation, true);
    fork_server::run(&invitation, pool, hello)
}

/// Where the launcher is, and what to tell it first.
fn introduce(invitation: &Invitation, with_topology: bool) -> (SocketAddr, Hello) {
    let in_step = |name: &str| std::env::var(name).ok().filter(|_| invitation.in_step());
    let host = in_step("SLURMD_NODENAME").unwrap_or_else(os::hostname);
    environment::keep_to_callers_cpus(&host);
    let hub = in_step("SLURM_LAUNCH_NODE_IPADDR").and_then(|text| text.parse::<IpAddr>().ok());
    let hub = hub.map_or(Ipv4Addr::LOCALHOST.into(), |address| address.to_canonical());
    let number = |name: &str| in_step(name)?.parse().ok();
    let hello = Hello {
        start: invitation.start,
        host: host.clone(),
        step: number("SLURM_STEP_ID").zip(in_step("SLURM_STEP_NODELIST")),
        cpus: number("SLURM_CPUS_ON_NODE").unwrap_or(1),
        gpus: StepGpus::read(in_step).indices,
        topology: if with_topology { os::cpus::Topology::default().pool(0) } else { vec![] },
    };
    (SocketAddr::new(hub, invitation.port), hello)
}

/// `stepd` is the pid of slurmstepd, unless that is this process's parent.
fn keep(invitation: &Invitation, stepd: Option<i32>) -> Result<(), String> {
    // A fork server has told the topology already.
    let (launcher, hello) = introduce(invitation, invitation.in_step() && stepd.is_none());
    let host = hello.host.clone();
    let end = Driver::new(invitation, launcher, hello)
        .and_then(|driver| Driver { stepd, ..driver }.serve());
    kill_descendants();
    match end {
        Ok(LinkEnd::Closed(_)) => Ok(()),
        Ok(end) => Err(unreachable_launcher(&host, launcher, &end)),
        Err(error) => Err(explain(&error, &host)),
    }
}

fn unreachable_launcher(host: &str, launcher: SocketAddr, end: &LinkEnd) -> String {
    format!(
        "{host} cannot reach the launcher at {} port {} ({end}): let the nodes connect to its \
         host, within SrunPortRange",
        launcher.ip(),
        launcher.port()
    )
}

fn other_version(theirs: &str) -> io::Error {
    io::Error::other(format!(
        "it is version {VERSION} and its launcher {theirs}: install one version of brood on all hosts"
    ))
}

/// Whatever has left its world's process group, as a daemon does, has come to the keeper.
fn kill_descendants() {
    let own = std::process::id() as i32;
    while process::reap().is_some() {}
    if process::has_children() {
        let others = |stat: &procfs::Stat| stat.pid != own;
        process::kill_all(|| procfs::tree(&[own], &[]).into_iter().filter(others).collect());
    }
}

impl Driver {
    fn new(invitation: &Invitation, launcher: SocketAddr, hello: Hello) -> io::Result<Self> {
        signal::set_all_blocked(true);
        signal::reset_actions();
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let surroundings = Surroundings::read(launcher.ip(), invitation.in_step())?;
        own::allow_all_descriptors();
        own::prefer_short_turns();

        let poll = Poll::new()?;
        let signals = SignalFd::new(&Vec::from_iter(1..=libc::SIGRTMAX()))?;
        watch(poll.registry(), &signals, SIGNALS)?;
        let (mailbox, inbox) = Mailbox::new(poll.registry(), POSTED)?;
        let host = hello.host.clone();
        let mut net = Links::new(poll.registry(), invitation.key, Role::Node)?;
        // Only there can much output do without the cipher.
        net.dial(LAUNCHER, os::peer::on_loopback(launcher).unwrap_or(launcher), &invitation.key);
        net.send(LAUNCHER, &Message::FromKeeper(FromKeeper::Hello(hello)));
        net.flush();
        let slurm_signals_ranks = invitation.proctrack.is_some_and(proctrack::signals_descendants);
        Ok(Self {
            keeper: Keeper::new(KeeperSetup {
                host,
                in_step: invitation.in_step(),
                slurm_signals_ranks,
            }),
            servers: Servers::new(&surroundings),
            processes: Processes::default(),
            pipes: Pipes::new(poll.registry())?,
            input: Input::default(),
            files: Worker::new("brood files", usize::MAX),
            end: None,
            stepd: None,
            mailbox,
            inbox,
            poll,
            net,
            signals,
            surroundings,
        })
    }

    fn serve(&mut self) -> io::Result<LinkEnd> {
        let (mut clock, mut events) = (Clock::default(), Events::with_capacity(1024));
        loop {
            let deadlines = [self.net.next_deadline(), self.keeper.next_deadline()];
            let deadline = deadlines.into_iter().flatten().min();
            let now = clock.wait(&mut self.poll, &mut events, deadline)?;
            self.net.tick(now);
            self.keeper.set_time(now);
            for event in &events {
                match event.token() {
                    SIGNALS => self.take_signals(),
                    INPUT | POSTED => {}
                    DOORS => self.attend_doors(event.is_readable() && !event.is_read_closed()),
                    Token(token @ PIPES..) => self.handle(Event::Readable(PipeId(token))),
                    _ => self.net.ready(event),
                }
            }
            self.take_news()?;
            while let Ok(event) = self.inbox.try_recv() {
                self.handle(event);
            }
            self.move_streams();
            self.keeper.expire();
            self.act();
            self.net.flush();
            if let Some(end) = self.end.take_if(|_| self.keeper.has_finished()) {
                self.servers.dismiss();
                return Ok(end);
            }
        }
    }

    fn handle(&mut self, event: Event) {
        self.keeper.handle(event);
        self.act();
    }

    fn attend_doors(&mut self, has_memo: bool) {
        if has_memo {
            for (kind, precedent) in self.processes.read_doors() {
                self.servers.learn(kind, precedent);
            }
        }
        self.processes.tell_servers();
    }

    /// Only slurmstepd's signals are meant for the ranks. Those of others, as by `pkill brood`, go
    /// to the launcher too, which acts on them.
    fn take_signals(&mut self) {
        while let Some(signal) = self.signals.take() {
            let is_from_stepd = self.stepd.is_some() && signal.sender == self.stepd;
            if self.surroundings.in_step && (signal.is_from_parent() || is_from_stepd) {
                self.handle(Event::Signalled(signal.number));
            }
        }
        while let Some((pid, status)) = process::reap() {
            self.servers.reaped(pid);
            let event = self.processes.reaped(pid, status);
            self.handle(event);
        }
    }

    fn take_news(&mut self) -> io::Result<()> {
        for news in self.net.take_news() {
            match news {
                LinkEvent::Message(_, _, Message::ToKeeper(order)) => {
                    self.handle(Event::Order(order));
                }
                LinkEvent::Closed(_, end) => {
                    self.end = Some(end);
                    self.handle(Event::LauncherLost);
                }
                LinkEvent::OtherVersion(_, theirs) => return Err(other_version(&theirs)),
                _ => {}
            }
        }
        Ok(())
    }

    fn move_streams(&mut self) {
        if let Some(news) = self.input.write() {
            self.net.send(LAUNCHER, &Message::FromKeeper(news));
        }
        self.keeper.set_date(os::date);
        for _ in 0..READS_PER_TURN {
            let Some(pipe) = self.keeper.next_read() else { break };
            if let Some(event) = self.pipes.read(pipe) {
                self.handle(event);
            }
        }
    }
}

fn explain(error: &io::Error, host: &str) -> String {
    match error.raw_os_error() {
        Some(libc::EMFILE) => format!(
            "the keeper on {host} is at its limit of {} open files, and needs two for each rank \
             and each world: raise `ulimit -Hn` there, or let some children end first",
            own::descriptor_limit().unwrap_or_default()
        ),
        Some(libc::EAGAIN) => format!(
            "the keeper on {host} may start no more processes: raise `ulimit -u` there, or let \
             some children end first"
        ),
        _ => format!("the keeper on {host} has failed: {}", os::describe_shortage(error)),
    }
}

//! The keeper, `brood keeper`: one on each node of a family that forks, running as the job's user.
//!
//! It is to forked ranks what slurmstepd is to the tasks of a step. It starts a node server and the
//! ranks for its part of each world, reaps them, relays their output, and kills what they leave.
//! It has one thread, which lets it fork, and it ends when its link to the launcher does.

mod environment;
mod input;
mod parts;
mod rank;
mod servers;
mod streams;

use crate::model::Time;
use crate::model::gpu_variables::StepGpus;
use crate::net::session::Role;
use crate::net::{LinkEvent, Links};
use crate::os::events::{Clock, watch};
use crate::os::signal::{self, SignalFd};
use crate::os::{self, own, process, procfs};
use crate::wire::keeper::{FromKeeper, Hello, INVITATION_VARIABLE, Invitation, ToKeeper};
use crate::wire::link::{LinkEnd, LinkId, Message, VERSION};
use input::Input;
use mio::{Events, Poll, Token};
use parts::Parts;
use rank::Surroundings;
use servers::Servers;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use streams::Streams;

const LAUNCHER: LinkId = LinkId(0);

const SIGNALS: Token = Token(Links::FREE_TOKENS);
const INPUT: Token = Token(Links::FREE_TOKENS + 1);
/// Any node server's door has room again.
const DOORS: Token = Token(Links::FREE_TOKENS + 2);
/// Each output stream has one, from here up.
const STREAMS: usize = Links::FREE_TOKENS + 3;

struct Keeper {
    poll: Poll,
    net: Links,
    signals: SignalFd,
    surroundings: Surroundings,
    servers: Servers,
    parts: Parts,
    streams: Streams,
    input: Input,
    /// Why the link to the launcher has ended, once it has.
    end: Option<LinkEnd>,
}

/// Serves the launcher that has started it.
pub fn run() -> Result<(), String> {
    let invitation = std::env::var(INVITATION_VARIABLE).ok();
    let invitation = invitation.and_then(|text| Invitation::from_text(&text));
    let invitation = invitation.ok_or("`brood keeper` is started by a launcher, not by hand")?;
    let in_step = |name: &str| std::env::var(name).ok().filter(|_| invitation.in_step);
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
    };

    let launcher = SocketAddr::new(hub, invitation.port);
    let end = Keeper::new(&invitation, launcher, hello).and_then(|mut keeper| keeper.serve());
    kill_descendants();
    match end {
        Ok(LinkEnd::Closed(_)) => Ok(()),
        Ok(end) => Err(format!(
            "{host} cannot reach the launcher at {hub} port {} ({end}): let the nodes connect to \
             its host, within SrunPortRange",
            invitation.port
        )),
        Err(error) => Err(format!("the keeper on {host} has failed: {}", os::describe(&error))),
    }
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

impl Keeper {
    fn new(invitation: &Invitation, launcher: SocketAddr, hello: Hello) -> io::Result<Self> {
        // Slurm signals the ranks itself.
        signal::set_all_blocked(true);
        signal::reset_actions();
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let surroundings = Surroundings::read(launcher.ip(), invitation.in_step)?;
        own::allow_all_descriptors();
        own::prefer_short_turns();

        let poll = Poll::new()?;
        let signals = SignalFd::new(&[libc::SIGCHLD])?;
        watch(poll.registry(), &signals, SIGNALS)?;
        let mut net = Links::new(poll.registry(), invitation.key, Role::Node)?;
        net.dial(LAUNCHER, launcher, &invitation.key);
        net.send(LAUNCHER, &Message::FromKeeper(FromKeeper::Hello(hello)));
        net.flush();
        Ok(Self {
            servers: Servers::new(&surroundings),
            parts: Parts::default(),
            streams: Streams::new(poll.registry())?,
            input: Input::default(),
            end: None,
            poll,
            net,
            signals,
            surroundings,
        })
    }

    fn serve(&mut self) -> io::Result<LinkEnd> {
        let (mut clock, mut events) = (Clock::default(), Events::with_capacity(1024));
        loop {
            let deadlines = [
                self.net.next_deadline(),
                self.servers.next_deadline(),
                self.parts.next_deadline(),
                self.streams.next_deadline(),
            ];
            let deadline = deadlines.into_iter().flatten().min();
            let now = clock.wait(&mut self.poll, &mut events, deadline)?;
            self.net.tick(now);
            for event in &events {
                match event.token() {
                    SIGNALS => self.reap(now),
                    INPUT => {}
                    DOORS => self.parts.tell_servers(),
                    Token(token @ STREAMS..) => self.streams.ready(token),
                    _ => self.net.ready(event),
                }
            }
            self.take_news(now)?;
            self.report(now);
            if self.parts.is_empty()
                && let Some(end) = self.end.take()
            {
                self.servers.dismiss();
                return Ok(end);
            }
            self.servers.tick(now);
        }
    }

    fn reap(&mut self, now: Time) {
        while self.signals.take().is_some() {}
        while let Some((pid, status)) = process::reap() {
            self.servers.reaped(pid);
            if let Some(world) = self.parts.reaped(pid, status, now) {
                self.streams.finish(world);
                self.servers.hurry(now);
            }
        }
    }

    fn take_news(&mut self, now: Time) -> io::Result<()> {
        for news in self.net.take_news() {
            match news {
                LinkEvent::Message(_, _, Message::ToKeeper(order)) => self.obey(order, now),
                LinkEvent::Closed(_, end) => {
                    self.end = Some(end);
                    self.parts.kill_all(now);
                    self.streams.abandon();
                }
                LinkEvent::OtherVersion(_, theirs) => {
                    return Err(io::Error::other(format!(
                        "it is version {VERSION} and its launcher {theirs}: install one version of \
                         brood on all hosts"
                    )));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn obey(&mut self, order: ToKeeper, now: Time) {
        match order {
            ToKeeper::Start(part) => {
                if let Err(error) = self.start(&part, now) {
                    let (world, host) = (part.contact.world, part.layout.name(part.node));
                    self.send(FromKeeper::Refused(world, explain(&error, &host)));
                    self.parts.abort(world, now);
                    self.streams.finish(world);
                }
            }
            ToKeeper::Kill(world) => {
                self.parts.kill(world, now);
                self.streams.hurry(world);
            }
            ToKeeper::Written { length, closed } => self.streams.written(length, closed),
            ToKeeper::Input(text) => self.input.give(text),
        }
    }

    /// Ends a turn of the loop.
    fn report(&mut self, now: Time) {
        if self.input.write() {
            self.send(FromKeeper::InputTaken);
        }
        for (target, text) in self.streams.read(now) {
            self.send(FromKeeper::Output(target, text));
        }
        for (world, failed) in self.parts.take_ended(now, |world| self.streams.has_any(world)) {
            self.send(FromKeeper::Ended(world, failed));
        }
        self.net.flush();
    }

    fn send(&mut self, news: FromKeeper) {
        self.net.send(LAUNCHER, &Message::FromKeeper(news));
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
        _ => format!("the keeper on {host} has failed: {}", os::describe(error)),
    }
}

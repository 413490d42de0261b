//! The fork server: the task of a pool's step on each node. It forks an ordinary keeper for each run
//! that has ranks there, so that a run costs neither a step nor an exec.
//!
//! It has one thread, and so may fork. It ends when its link to the pool has, or Slurm has sent it
//! SIGTERM, and its keepers have ended too. They need no pool.
#![allow(unsafe_code)]

use super::{assignment, kill_descendants, unreachable_launcher};
use crate::model::gpu_variables::VENDORS;
use crate::model::{Exit, Time};
use crate::net::session::Role;
use crate::net::{LinkEvent, Links};
use crate::os::events::{Clock, watch};
use crate::os::signal::{self, SignalFd};
use crate::os::{self, fd, own, process, procfs, rlimits, start};
use crate::slurm::proctrack;
use crate::wire::keeper::{Hello, Invitation};
use crate::wire::link::{LinkEnd, LinkId, Message};
use crate::wire::pool::{Assignment, Circumstances, FromPool, OrderId, ServerHello, ToPool};
use mio::{Events, Poll, Token};
use rustix::process::Signal;
use std::collections::HashMap;
use std::io::{self, PipeReader, Read};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;

const POOL: LinkId = LinkId(0);
const SIGNALS: Token = Token(Links::FREE_TOKENS);

/// How long the node servers of a keeper that was killed have to report that, and to clean up.
const ORPHAN_TIME: Duration = Duration::from_secs(2);

/// How much of what a keeper says is passed on.
const COMPLAINT: usize = 4096;

struct Server {
    host: String,
    poll: Poll,
    net: Links,
    signals: SignalFd,
    /// Whether Slurm signals all processes of the step.
    slurm_signals_keepers: bool,
    /// What the step's `srun` was run with, and what has become of that on this node.
    origin: Circumstances,
    own: Circumstances,
    /// By pid, each with its standard error.
    keepers: HashMap<i32, (OrderId, PipeReader)>,
    sweep_at: Option<Time>,
    is_warned: bool,
    end: Option<LinkEnd>,
}

pub fn run(invitation: &Invitation, pool: SocketAddr, hello: Hello) -> Result<(), String> {
    let host = hello.host.clone();
    let end = Server::new(invitation, pool, hello).and_then(|mut server| server.serve());
    kill_descendants();
    match end {
        Ok(None | Some(LinkEnd::Closed(_))) => Ok(()),
        Ok(Some(end)) => Err(unreachable_launcher(&host, pool, &end)),
        Err(error) => Err(super::explain(&error, &host)),
    }
}

impl Server {
    fn new(invitation: &Invitation, pool: SocketAddr, keeper: Hello) -> io::Result<Self> {
        signal::set_all_blocked(true);
        signal::reset_actions();
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let own = Circumstances {
            environment: own::environment(),
            limits: rlimits::soft(),
            ..Circumstances::default()
        };
        // These were the first caller's.
        rlimits::set_soft(own.limits.iter().map(|_| None));

        let poll = Poll::new()?;
        let signals = SignalFd::new(&Vec::from_iter(1..=libc::SIGRTMAX()))?;
        watch(poll.registry(), &signals, SIGNALS)?;
        let names = VENDORS.into_iter().chain(["SLURM_STEP_GPUS"]);
        let gpu_variables = names.filter_map(|name| Some((name.into(), std::env::var(name).ok()?)));
        let host = keeper.host.clone();
        let hello = ServerHello { keeper, gpu_variables: gpu_variables.collect() };
        let mut net = Links::new(poll.registry(), invitation.key, Role::Node)?;
        net.dial(POOL, pool, &invitation.key);
        net.send(POOL, &Message::ToPool(ToPool::Hello(Box::new(hello))));
        Ok(Self {
            slurm_signals_keepers: invitation.proctrack.is_some_and(proctrack::signals_descendants),
            origin: Circumstances::default(),
            keepers: HashMap::new(),
            sweep_at: None,
            is_warned: false,
            end: None,
            host,
            poll,
            net,
            signals,
            own,
        })
    }

    /// Gives why the link has ended, if it has.
    fn serve(&mut self) -> io::Result<Option<LinkEnd>> {
        let (mut clock, mut events) = (Clock::default(), Events::with_capacity(64));
        loop {
            self.net.flush();
            let is_dismissed = self.end.is_some() || self.is_warned;
            let has_orphans = || self.sweep_at.is_some() && process::has_children();
            if is_dismissed && self.keepers.is_empty() && !has_orphans() {
                return Ok(self.end.take());
            }
            let deadline = self.net.next_deadline().into_iter().chain(self.sweep_at).min();
            let now = clock.wait(&mut self.poll, &mut events, deadline)?;
            self.net.tick(now);
            for event in &events {
                match event.token() {
                    SIGNALS => self.take_signals(now),
                    _ => self.net.ready(event),
                }
            }
            for news in self.net.take_news() {
                match news {
                    LinkEvent::Message(_, _, Message::FromPool(FromPool::Origin(origin))) => {
                        self.origin = *origin;
                    }
                    LinkEvent::Message(_, _, Message::FromPool(FromPool::Fork(id, assignment))) => {
                        if let Err(error) = self.fork(id, &assignment) {
                            self.report(id, super::explain(&error, &self.host));
                        }
                    }
                    LinkEvent::Closed(_, end) => self.end = Some(end),
                    LinkEvent::OtherVersion(_, theirs) => {
                        return Err(super::other_version(&theirs));
                    }
                    _ => {}
                }
            }
            if self.sweep_at.take_if(|time| *time <= now).is_some() {
                self.kill_orphans();
            }
        }
    }

    fn fork(&mut self, id: OrderId, assignment: &Assignment) -> io::Result<()> {
        let (complaints, stderr) = io::pipe()?;
        rustix::fs::fcntl_setfl(&complaints, rustix::fs::OFlags::NONBLOCK)?;
        let (server, stepd) = (rustix::process::getpid(), std::os::unix::process::parent_id());
        let become_keeper = || {
            // Under `proctrack/pgid` it would otherwise get Slurm's signals twice.
            rustix::process::setpgid(None, None)?;
            rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
            if rustix::process::getppid() != Some(server) {
                own::exit_now(1);
            }
            fd::redirect(2, &stderr)?;
            // SAFETY: a process that was just forked has one thread.
            unsafe { assignment::take_on(assignment, &self.origin, &self.own) };
            io::Result::Ok(())
        };
        let keep = || {
            let outcome = become_keeper().map_err(|error| super::explain(&error, &self.host));
            let outcome =
                outcome.and_then(|()| super::keep(&assignment.invitation, Some(stepd as i32)));
            u8::from(outcome.inspect_err(|why| os::say(why)).is_err())
        };
        // SAFETY: there is no other thread, and a keeper uses no descriptor of the server's.
        let pid = unsafe { start::fork(&[stderr.as_raw_fd()], keep) }?;
        self.keepers.insert(pid, (id, complaints));
        Ok(())
    }

    fn report(&mut self, id: OrderId, complaint: String) {
        self.net.send(POOL, &Message::ToPool(ToPool::KeeperEnded(id, complaint)));
    }

    fn take_signals(&mut self, now: Time) {
        while let Some(signal) = self.signals.take() {
            if signal.is_from_parent() {
                self.is_warned |= signal.number == libc::SIGTERM;
                let keepers = self.keepers.keys().filter(|_| !self.slurm_signals_keepers);
                keepers.for_each(|&pid| process::signal(pid, signal.number));
            }
        }
        while let Some((pid, status)) = process::reap() {
            let Some((id, mut complaints)) = self.keepers.remove(&pid) else { continue };
            let mut said = [0; COMPLAINT];
            let length = complaints.read(&mut said).unwrap_or(0);
            let complaint = match Exit::from_wait_status(status) {
                Exit::Code(0) => String::new(),
                Exit::Code(_) if length > 0 => {
                    String::from_utf8_lossy(&said[..length]).trim_start_matches("brood: ").into()
                }
                exit => {
                    self.sweep_at = Some(now + ORPHAN_TIME);
                    format!("the keeper on {} {exit}", self.host)
                }
            };
            self.report(id, complaint);
        }
    }

    /// The step goes on, so Slurm does not end what a keeper that was killed has left.
    fn kill_orphans(&self) {
        let own = std::process::id() as i32;
        process::kill_all(|| {
            let is_orphan =
                |stat: &procfs::Stat| stat.parent == own && !self.keepers.contains_key(&stat.pid);
            let orphans = procfs::tree(&[own], &[]).into_iter().filter(is_orphan);
            procfs::tree(&orphans.map(|stat| stat.pid).collect::<Vec<_>>(), &[])
        });
    }
}

//! One local rank: its process and its PMI socket.

use super::launch::Launch;
use super::tasks::Task;
use super::{Hub, RANKS, Route, Server, Ticket};
use crate::engine::node::Agent;
use crate::model::{Exit, Failure, Proc, Reply, Request, Time, limits};
use crate::os::events::{unwatch, watch};
use crate::os::process::Process;
use crate::os::{self, fd, procfs};
use crate::wire::link::{Phase, Up};
use crate::wire::local::TRAMPOLINE;
use crate::wire::pmi::{Decoder, Form};
use bytes::BytesMut;
use mio::event::Event;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rustix::net::{RecvFlags, SendFlags, sockopt};
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// How long a process may outlive its connection before it counts as gone. Usually it is exiting,
/// and its status explains more.
const HANG_UP_TIME: Duration = Duration::from_secs(1);

/// Answers that a rank may leave unread.
const BACKLOG: usize = 16 * limits::PMI_MESSAGE;

const SOCKET: usize = 0;
const PROCESS: usize = 1;
pub const EXEC: usize = 2;

pub struct Rank {
    pub rank: u32,
    pub process: Process,
    socket: Option<UnixStream>,
    /// Kept only until the hub can take messages for the user.
    stderr: Option<OwnedFd>,
    /// The process that first spoke PMI, which may be a wrapper's child; 0 if it is unknown.
    pub speaker: Option<i32>,
    decoder: Decoder,
    input: BytesMut,
    output: Vec<u8>,
    /// Whether the loop is woken when the socket takes more.
    congested: bool,
    pub launch: Launch,
    exit: Option<Exit>,
    /// What is wrong unless something happens by then, on the clock of deadlines.
    overdue: Option<(Time, Overdue)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Overdue {
    Message,
    Exit,
}

pub fn token(slot: usize, part: usize) -> Token {
    Token(RANKS + 3 * slot + part)
}

impl Rank {
    /// Watches a task, and then lets it run.
    pub fn new(task: Task, slot: usize, registry: &Registry, pmix_port: u16) -> io::Result<Self> {
        let Task { rank, socket, process, stderr } = task;
        sockopt::set_socket_passcred(&socket, true)?;
        let _ = fd::send_value(&socket, &Ok::<_, String>(pmix_port));
        socket.set_nonblocking(true)?;
        watch(registry, &socket, token(slot, SOCKET))?;
        watch(registry, &process.fd, token(slot, PROCESS))?;
        Ok(Self {
            rank,
            process,
            socket: Some(socket),
            stderr,
            speaker: None,
            decoder: Decoder::default(),
            input: BytesMut::new(),
            output: Vec::new(),
            congested: false,
            launch: Launch::Awaited,
            exit: None,
            overdue: None,
        })
    }

    pub fn has_ended(&self) -> bool {
        self.exit.is_some()
    }

    pub fn has_spoken(&self) -> bool {
        self.speaker.is_some()
    }

    /// While the server holds it, `srun` cannot see the end of the rank's output.
    pub fn forget_stderr(&mut self) {
        self.stderr = None;
    }

    /// Tells the user through the rank's own standard error, if that is at hand.
    pub fn complain(&self, reason: &str) -> bool {
        let line = format!("brood: {reason}\n");
        self.stderr
            .as_ref()
            .is_some_and(|stderr| rustix::io::write(stderr, line.as_bytes()).is_ok())
    }

    /// Reads once. Until the rank has spoken, what comes with the bytes matters too.
    fn receive(&mut self, buffer: &mut [u8]) -> io::Result<(usize, Option<OwnedFd>)> {
        let mut socket = self.socket.as_ref().ok_or(ErrorKind::WouldBlock)?;
        if self.speaker.is_some() {
            return Ok((socket.read(buffer)?, None));
        }
        let fd::Received { length, mut fds, sender } =
            fd::receive_with(socket, buffer, RecvFlags::empty())?;
        if buffer[..length] == [TRAMPOLINE] && !fds.is_empty() {
            return Ok((length, fds.pop()));
        }
        if length > 0 {
            self.speaker = Some(sender.map_or(0, |sender| sender.pid.as_raw_nonzero().get()));
            sockopt::set_socket_passcred(socket, false)?;
        }
        Ok((length, None))
    }

    /// Only MPICH and its kin are known to accept a version above the one that they asked for.
    fn takes_group_barriers(&self) -> bool {
        self.speaker.is_some_and(|pid| procfs::Mapped::find(pid, "libmpi").is_some())
    }
}

impl Server {
    pub(super) fn rank_ready(&mut self, index: usize, event: &Event) {
        let slot = index / 3;
        match index % 3 {
            SOCKET => {
                self.unwritten.extend(event.is_writable().then_some(slot));
                self.read_rank(slot, event.is_read_closed());
            }
            PROCESS if !self.ranks[slot].has_ended() => {
                let rank = &mut self.ranks[slot];
                (rank.exit, rank.stderr) = (Some(rank.process.exit()), None);
                self.report_exit(slot);
            }
            EXEC => self.read_launch(slot),
            _ => {}
        }
    }

    /// Catches up with what the ranks did while the hub was awaited.
    pub(super) fn resume_ranks(&mut self) {
        for slot in 0..self.ranks.len() {
            self.read_rank(slot, true);
            self.report_exit(slot);
        }
        self.open_gate();
    }

    /// A rank's last words count before its end.
    fn report_exit(&mut self, slot: usize) {
        let Some(exit) = self.ranks[slot].exit.filter(|_| self.agent.is_some()) else { return };
        self.read_rank(slot, true);
        self.read_launch(slot);
        self.take_upcalls();
        if self.step.ticket.spawned && matches!(self.ranks[slot].launch, Launch::Awaited) {
            let reason = format!("{} {exit} before it could run the program", self.name(slot));
            self.launch_failed(slot, reason);
        }
        self.close_rank(slot);
        let rank = &mut self.ranks[slot];
        rank.overdue = None;
        self.agent.iter_mut().for_each(|agent| agent.gone(rank.rank, exit));
    }

    /// A short read has emptied the socket, unless its end is known to follow.
    fn read_rank(&mut self, slot: usize, to_end: bool) {
        let mut buffer = [0; 4096];
        while !matches!(self.hub, Hub::Awaited(_)) {
            let plain = self.ranks[slot].has_spoken();
            match self.ranks[slot].receive(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Ok((0, _)) | Err(_) => return self.close_rank(slot),
                Ok((_, Some(socket))) => self.launch(slot, socket.into()),
                Ok((length, None)) => {
                    self.ranks[slot].input.extend_from_slice(&buffer[..length]);
                    self.decode(slot);
                    if plain && !to_end && length < buffer.len() {
                        return;
                    }
                }
            }
        }
    }

    fn decode(&mut self, slot: usize) {
        loop {
            let state = &mut self.ranks[slot];
            let (rank, mut incoming) = match state.decoder.next(&mut state.input) {
                Ok(Some(incoming)) => (state.rank, incoming),
                Ok(None) => break,
                Err(why) => {
                    return self.reject(slot, &format!("sent a malformed PMI message: {why}"));
                }
            };
            if let Ok(Request::Init(_)) = incoming.request
                && self.greet(slot)
            {
                incoming.form.offer_groups();
            }
            // MPICH 5 does not wait to be killed, and would go on with the program.
            if let Ok(Request::Abort { .. }) = incoming.request {
                os::process::signal(self.ranks[slot].speaker.unwrap_or(0), libc::SIGSTOP);
            }
            let ticket = Ticket { rank, route: Route::Pmi { slot, form: incoming.form } };
            match incoming.request {
                Ok(request) => self.request(ticket, request),
                Err(command) => {
                    let text =
                        format!("{} sent the unknown PMI command `{command}`", self.name(slot));
                    self.tell(Up::Warn(text));
                    self.answer(ticket, Reply::Failed(Failure::Unsupported));
                }
            }
            // Answers must leave in the order of the requests.
            self.act();
        }
        let (now, rank) = (self.active_time(), &mut self.ranks[slot]);
        let unfinished = rank.decoder.unfinished(&rank.input);
        rank.overdue = unfinished.then_some((now + limits::MESSAGE_TIME, Overdue::Message));
    }

    /// Prepares for the node's first PMI client, and says whether to offer group barriers. All ranks
    /// must agree on those, so the first decides.
    fn greet(&mut self, slot: usize) -> bool {
        *self.groups.get_or_insert_with(|| {
            self.will.cover(self.step.ticket.world);
            self.ranks[slot].takes_group_barriers()
        })
    }

    /// Fails the step. The socket stays open and unread: closing it would crash some clients first.
    fn reject(&mut self, slot: usize, offence: &str) {
        let rank = &mut self.ranks[slot];
        (rank.input, rank.output) = Default::default();
        (rank.decoder, rank.overdue) = (Decoder::default(), None);
        if let Some(socket) = rank.socket.take() {
            unwatch(self.poll.registry(), &socket);
            self.rejected.push(socket);
        }
        let reason = format!("{} {offence}", self.name(slot));
        self.fail(reason);
        self.refuse_ranks();
    }

    fn close_rank(&mut self, slot: usize) {
        let rank = &mut self.ranks[slot];
        if rank.decoder.unfinished(&rank.input) && !self.control.is_killing() {
            return self.reject(slot, "closed its socket after a truncated PMI message");
        }
        if rank.socket.take().is_some() && rank.has_spoken() {
            self.hung_up(slot);
        }
    }

    /// A rank's connection has closed, while its task may live on.
    pub(super) fn hung_up(&mut self, slot: usize) {
        let (now, rank) = (self.active_time(), &mut self.ranks[slot]);
        rank.overdue = Some((now + HANG_UP_TIME, Overdue::Exit)).filter(|_| !rank.has_ended());
    }

    fn active_time(&self) -> Time {
        self.agent.as_ref().map_or(self.now, Agent::active_time)
    }

    pub(super) fn next_rank_deadline(&self) -> Option<Time> {
        let earliest = self.ranks.iter().filter_map(|rank| Some(rank.overdue?.0)).min()?;
        let running = self.agent.as_ref().is_none_or(|agent| !agent.is_paused());
        running.then(|| self.now + earliest.saturating_sub(self.active_time()))
    }

    pub(super) fn advance_ranks(&mut self) {
        let now = self.active_time();
        for slot in 0..self.ranks.len() {
            let rank = &mut self.ranks[slot];
            match (rank.overdue.take_if(|(time, _)| *time <= now), &mut self.agent) {
                (Some((_, Overdue::Message)), _) => {
                    let seconds = limits::MESSAGE_TIME.as_secs();
                    self.reject(
                        slot,
                        &format!("sent a truncated PMI message, and no more for {seconds} s"),
                    );
                }
                (Some((_, Overdue::Exit)), Some(agent))
                    if agent.phase(rank.rank) == Some(Phase::Active) =>
                {
                    agent.gone(rank.rank, Exit::Unknown);
                }
                _ => {}
            }
        }
    }

    pub(super) fn queue_answer(&mut self, slot: usize, form: &Form, reply: &Reply) {
        let rank = &mut self.ranks[slot];
        if rank.output.len() > BACKLOG {
            return self.reject(slot, "sends PMI requests without reading the answers");
        }
        if rank.socket.is_some() {
            self.unwritten.extend(rank.output.is_empty().then_some(slot));
            form.encode(reply, &mut rank.output);
        }
    }

    pub(super) fn write_answers(&mut self) {
        for slot in self.unwritten.drain(..) {
            let rank = &mut self.ranks[slot];
            let Some(socket) = rank.socket.as_ref().filter(|_| !rank.output.is_empty()) else {
                continue;
            };
            match rustix::net::send(socket, &rank.output, SendFlags::NOSIGNAL) {
                Ok(length) => drop(rank.output.drain(..length)),
                Err(rustix::io::Errno::AGAIN) => {}
                Err(_) => rank.output.clear(),
            }
            // Otherwise every read of the rank's would wake the loop.
            if rank.congested == rank.output.is_empty() {
                rank.congested = !rank.congested;
                let both = Interest::READABLE | Interest::WRITABLE;
                let interest = if rank.congested { both } else { Interest::READABLE };
                let source = &mut SourceFd(&socket.as_raw_fd());
                let _ = self.poll.registry().reregister(source, token(slot, SOCKET), interest);
            }
        }
    }

    pub(super) fn name(&self, slot: usize) -> String {
        let proc = Proc { world: self.step.ticket.world, rank: self.ranks[slot].rank };
        format!("{proc} on {}", os::hostname())
    }
}

//! One local rank: its process and its PMI socket.

use super::door::Task;
use super::launch::Trampoline;
use super::program::Speaker;
use super::{Caller, RANKS, Route, Server};
use crate::engine::node::Event;
use crate::model::{Reply, Request, limits};
use crate::os::events::{unwatch, watch};
use crate::os::process::Process;
use crate::os::{self, fd, procfs};
use crate::wire::local::{Origin, TRAMPOLINE};
use crate::wire::pmi::{Decoder, Form};
use bytes::BytesMut;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rustix::event::PollFlags;
use rustix::net::{RecvFlags, SendFlags, sockopt};
use socket2::Socket;
use std::io::{self, ErrorKind, Read};
use std::net::TcpListener;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

/// How many reads a rank gets before the loop turns to its other work. That is more than its
/// socket holds, so one turn takes in all the last words of a rank that has ended.
const READS_PER_TURN: usize = 256;

/// Answers that a rank may leave unread.
const BACKLOG: usize = 16 * limits::PMI_MESSAGE;

const SOCKET: usize = 0;
const PROCESS: usize = 1;
pub const EXEC: usize = 2;
pub const PORT: usize = 3;
pub const PROGRAM: usize = 4;
const PARTS: usize = 5;

pub struct Rank {
    pub rank: u32,
    pub process: Process,
    pub origin: Origin,
    /// The process group that its task began in.
    pub group: i32,
    /// The CPUs that its task began on, if it was bound.
    pub cpus: Vec<u32>,
    socket: Option<Socket>,
    /// That of its `PMI_PORT`.
    pub listener: Option<TcpListener>,
    /// Kept only until the hub can take messages for the user.
    stderr: Option<OwnedFd>,
    pub speaker: Speaker,
    /// Whether any program has spoken PMI on the socket, and whether the kernel says who sends there.
    has_spoken: bool,
    names_senders: bool,
    decoder: Decoder,
    input: BytesMut,
    output: Vec<u8>,
    /// Whether the loop is woken when the socket takes more.
    congested: bool,
    /// Whether the engine knows it to be inside a message.
    mid_message: bool,
    pub trampoline: Option<Trampoline>,
    pub ended: bool,
    /// Whether it was already dying when the server first killed.
    pub died_unaided: bool,
}

enum Received {
    /// How many, and their sender if it can change.
    Bytes(usize, Option<i32>),
    /// Absent if the kernel has dropped its socket, for want of a descriptor.
    Trampoline(Option<Trampoline>),
}

pub fn token(slot: usize, part: usize) -> Token {
    Token(RANKS + PARTS * slot + part)
}

impl Rank {
    pub fn new(task: Task, cpus: Vec<u32>, slot: usize, registry: &Registry) -> io::Result<Self> {
        let Task { call, socket, stderr, listener } = task;
        let (socket, origin) = (Socket::from(socket), call.contact.origin);
        let process = Process::open(call.pid);
        let names_senders = !origin.runs_already();
        let mut speaker = Speaker::default();
        speaker.pid = (!names_senders).then_some(call.pid);
        if names_senders {
            sockopt::set_socket_passcred(&socket, true)?;
        }
        listener.as_ref().map(|port| watch(registry, port, token(slot, PORT))).transpose()?;
        socket.set_nonblocking(true)?;
        watch(registry, &socket, token(slot, SOCKET))?;
        process.pidfd().map(|fd| watch(registry, fd, token(slot, PROCESS))).transpose()?;
        Ok(Self {
            rank: call.rank,
            process,
            origin,
            group: call.group,
            socket: Some(socket),
            listener,
            stderr,
            cpus,
            speaker,
            has_spoken: !names_senders,
            names_senders,
            decoder: Decoder::default(),
            input: BytesMut::new(),
            output: Vec::new(),
            congested: false,
            mid_message: false,
            trampoline: None,
            ended: false,
            died_unaided: false,
        })
    }

    /// Lets the task go on to its program.
    pub fn release(&self, release: super::task::Release) {
        let answer = Ok::<_, String>(release);
        let waiting = self.socket.as_ref().filter(|_| !self.origin.runs_already());
        waiting.map(|socket| fd::send_value(socket, &answer));
    }

    /// Whether a program has spoken PMI, and still can.
    pub fn is_connected(&self) -> bool {
        self.has_spoken && self.socket.is_some()
    }

    /// Listens on another socket from now on, which only one program has.
    pub fn connect(
        &mut self,
        socket: Socket,
        (registry, slot): (&Registry, usize),
    ) -> io::Result<()> {
        self.ignore(registry);
        socket.set_nonblocking(true)?;
        watch(registry, &socket, token(slot, SOCKET))?;
        (self.socket, self.congested) = (Some(socket), false);
        (self.has_spoken, self.names_senders) = (true, false);
        Ok(())
    }

    /// Stops reading the rank, and gives its socket.
    pub fn ignore(&mut self, registry: &Registry) -> Option<Socket> {
        self.forget_conversation();
        self.socket.take().inspect(|socket| unwatch(registry, socket))
    }

    pub fn forget_conversation(&mut self) {
        (self.input, self.output, self.decoder) = Default::default();
    }

    /// While the server holds it, `srun` cannot see the end of the rank's output.
    pub fn forget_stderr(&mut self) {
        self.stderr = None;
    }

    /// Tells the user through the rank's own standard error, if that is at hand.
    pub fn complain(&self, reason: &str) -> bool {
        let line = format!("brood: {reason}\n");
        let has_room =
            |fd: &&OwnedFd| fd::wait(fd, PollFlags::OUT, Some(Duration::ZERO)).unwrap_or(false);
        let stderr = self.stderr.as_ref().filter(has_room);
        stderr.is_some_and(|stderr| rustix::io::write(stderr, line.as_bytes()).is_ok())
    }

    /// Reads once. The kernel never joins the bytes of two senders.
    fn receive(&mut self, buffer: &mut [u8]) -> io::Result<Received> {
        let mut socket = self.socket.as_ref().ok_or(ErrorKind::WouldBlock)?;
        if !self.names_senders {
            return Ok(Received::Bytes(socket.read(buffer)?, None));
        }
        let fd::Received { length, fds, sender } =
            fd::receive_with(socket, buffer, RecvFlags::empty())?;
        let mut fds = fds.into_iter();
        if buffer[..length] == [TRAMPOLINE] && !self.has_spoken {
            let trampoline = fds.next().map(|socket| Trampoline::new(socket.into(), fds.next()));
            return Ok(Received::Trampoline(trampoline));
        }
        self.has_spoken |= length > 0;
        Ok(Received::Bytes(
            length,
            Some(sender.map_or(0, |sender| sender.pid.as_raw_nonzero().get())),
        ))
    }

    /// Only MPICH and its kin are known to accept a version above the one that they asked for.
    fn takes_group_barriers(&self) -> bool {
        self.speaker.pid.is_some_and(|pid| procfs::Mapped::find(pid, "libmpi").is_some())
    }
}

impl Server {
    pub(super) fn rank_ready(&mut self, index: usize, event: &mio::event::Event) -> io::Result<()> {
        let slot = index / PARTS;
        match index % PARTS {
            SOCKET => {
                self.unwritten.extend(event.is_writable().then_some(slot));
                self.read_rank(slot, event.is_read_closed());
            }
            PROCESS => self.task_died(slot),
            PORT => self.answer_port(slot)?,
            PROGRAM => self.probe_program(slot),
            _ => self.read_launch(slot),
        }
        Ok(())
    }

    /// A short read has emptied the socket, unless its end or another sender may follow.
    pub(super) fn read_rank(&mut self, slot: usize, to_end: bool) {
        let mut buffer = [0; 4096];
        for _ in 0..READS_PER_TURN {
            let rank = &mut self.ranks[slot];
            let plain = rank.has_spoken && rank.speaker.pid == Some(rank.process.pid);
            match rank.receive(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Ok(Received::Bytes(0, _)) | Err(_) => return self.close_rank(slot),
                Ok(Received::Trampoline(None)) => {
                    let why = super::explain(&rustix::io::Errno::MFILE.into());
                    self.handle(Event::Failed(super::describe_failure(self.world, &why)));
                }
                Ok(Received::Trampoline(Some(trampoline))) => {
                    rank.trampoline = Some(trampoline);
                    self.handle(Event::Trampoline(self.ranks[slot].rank));
                }
                Ok(Received::Bytes(length, sender)) => {
                    sender.inspect(|&pid| self.hear_from(slot, pid));
                    self.ranks[slot].input.extend_from_slice(&buffer[..length]);
                    self.decode(slot);
                    if plain && !to_end && length < buffer.len() {
                        return;
                    }
                }
            }
        }
        self.unread.insert(slot);
    }

    fn decode(&mut self, slot: usize) {
        let rank = self.ranks[slot].rank;
        loop {
            let state = &mut self.ranks[slot];
            let mut incoming = match state.decoder.next(&mut state.input) {
                Ok(Some(incoming)) => incoming,
                Ok(None) => break,
                Err(why) => {
                    return self.reject(slot, format!("sent a malformed PMI message: {why}"));
                }
            };
            if let Ok(Request::Init(_)) = incoming.request
                && self.greet(slot)
            {
                incoming.form.offer_groups();
            }
            // MPICH 5 does not wait to be killed, and would go on with the program.
            if let Ok(Request::Abort { .. }) = incoming.request {
                os::process::signal(self.ranks[slot].speaker.pid.unwrap_or(0), libc::SIGSTOP);
            }
            let (serial, form) = (self.ranks[slot].speaker.serial, incoming.form);
            let caller = Caller { rank, route: Route::Pmi { slot, serial, form } };
            match incoming.request {
                Ok(request) => self.request(caller, request),
                Err(command) => self.handle(Event::UnknownCommand(caller, command.to_string())),
            }
        }
        let state = &mut self.ranks[slot];
        let mid_message = state.decoder.unfinished(&state.input);
        if std::mem::replace(&mut state.mid_message, mid_message) || mid_message {
            self.handle(Event::Progress { rank, mid_message });
        }
    }

    /// Prepares for the node's first PMI client, and says whether to offer group barriers. All ranks
    /// must agree on those, so the first decides.
    fn greet(&mut self, slot: usize) -> bool {
        if let Err(reason) = self.cleanup.cover(self.ranks[slot].speaker.pid) {
            self.handle(Event::Failed(reason));
        }
        *self.groups.get_or_insert_with(|| self.ranks[slot].takes_group_barriers())
    }

    pub(super) fn ignore_rank(&mut self, slot: usize) {
        self.ranks[slot].listener = None;
        self.ignored.extend(self.ranks[slot].ignore(self.poll.registry()));
    }

    fn reject(&mut self, slot: usize, offence: String) {
        self.ignore_rank(slot);
        self.node.handle(Event::Offence(self.ranks[slot].rank, offence));
    }

    pub(super) fn close_rank(&mut self, slot: usize) {
        let rank = &mut self.ranks[slot];
        if rank.decoder.unfinished(&rank.input) {
            return self.reject(slot, "closed its socket after a truncated PMI message".into());
        }
        // Without a pidfd, this may be the only sign of a task's end.
        if rank.socket.take().is_some() && (rank.has_spoken || rank.process.pidfd().is_none()) {
            self.node.handle(Event::HungUp(rank.rank));
            if !rank.ended && rank.process.pidfd().is_none() && rank.process.has_ended() {
                self.task_died(slot);
            }
        }
    }

    pub(super) fn queue_answer(&mut self, slot: usize, form: &Form, reply: &Reply) {
        let rank = &mut self.ranks[slot];
        if rank.output.len() > BACKLOG {
            return self.reject(slot, "sends PMI requests without reading the answers".into());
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
                let number = socket.as_raw_fd();
                let source = &mut SourceFd(&number);
                let _ = self.poll.registry().reregister(source, token(slot, SOCKET), interest);
            }
        }
    }
}

//! A node's two parts in a spawn: saying what the parent's surroundings are, and giving each child's
//! trampoline its command.

use super::Server;
use super::rank::{EXEC, Rank, token};
use crate::engine::node::Event;
use crate::launch::environment::is_heritable;
use crate::model::placement::Shape;
use crate::model::variables::SERVER_ENVIRONMENT;
use crate::model::{Program, SpawnRequest};
use crate::os::cpus;
use crate::os::events::watch;
use crate::os::procfs;
use crate::wire::frame;
use crate::wire::link::{LinkId, Message, Up};
use bytes::{Buf, Bytes};
use mio::Interest;
use mio::unix::SourceFd;
use rustix::net::SendFlags;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

/// The socket of a task that waits for its program: see [`crate::wire::local::TRAMPOLINE`].
pub struct Trampoline {
    socket: UnixStream,
    /// The pipe of the shell that starts it in a container.
    report: Option<File>,
    /// What is left to send, once the program is known.
    unsent: Option<Bytes>,
    complaint: Vec<u8>,
}

impl Trampoline {
    pub fn new(socket: UnixStream, report: Option<OwnedFd>) -> Self {
        Self { socket, report: report.map(File::from), unsent: None, complaint: Vec::new() }
    }

    /// Sends and reads what it can, and gives the outcome once there is one, after any remark.
    fn advance(&mut self) -> Option<(String, Result<(), String>)> {
        let unsent = self.unsent.as_mut()?;
        while !unsent.is_empty() {
            match rustix::net::send(&self.socket, unsent, SendFlags::NOSIGNAL) {
                Ok(length) => unsent.advance(length),
                // If the task has died, its end says more.
                Err(_) => return None,
            }
        }
        let finished = match &mut self.report {
            Some(pipe) => {
                let _ = pipe.read_to_end(&mut self.complaint);
                self.complaint.pop_if(|byte| *byte == b'\n').is_some()
            }
            None => {
                let read = self.socket.read_to_end(&mut self.complaint);
                !read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
            }
        };
        let said = String::from_utf8_lossy(&self.complaint);
        let (remark, complaint) = said.split_once('\0').unwrap_or(("", &said));
        let outcome = if complaint.is_empty() { Ok(()) } else { Err(complaint.into()) };
        finished.then(|| (remark.into(), outcome))
    }
}

impl Rank {
    /// Adds the rank's environment and directory to its spawn. A process that hides them gets
    /// those that the node's first task started with.
    pub fn add_context(&self, spawn: &mut SpawnRequest) {
        let pids = || self.speaker.pid.into_iter().chain([self.process.pid]);
        let environment =
            pids().find_map(|pid| procfs::entries(pid, "environ").filter(|all| !all.is_empty()));
        let own = || Some(procfs::entries("self", "environ")?.split_off(SERVER_ENVIRONMENT.len()));
        spawn.environment = environment.or_else(own).unwrap_or_default();
        spawn.environment.retain(|entry| is_heritable(entry));
        let directory = pids().find_map(procfs::directory).or_else(|| procfs::directory("self"));
        spawn.directory = directory.unwrap_or_default();
        spawn.contained = pids().any(procfs::has_other_root);
        if spawn.commands.iter().any(|command| command.info("map_by").is_some()) {
            spawn.shape = Shape::of(&cpus::Topology::default().within_cgroup());
        }
        // Open MPI always names a directory. The parent's own need not exist on every node.
        for command in &mut spawn.commands {
            if command.info("wdir") == Some(&spawn.directory) {
                command.info.retain(|(key, _)| key != "wdir");
            }
        }
    }
}

impl Server {
    pub(super) fn give_program(&mut self, slot: usize, program: &Program) -> io::Result<()> {
        let Some(trampoline) = &mut self.ranks[slot].trampoline else { return Ok(()) };
        let mut message = Vec::new();
        frame::put_value(&mut message, program, u32::MAX as usize);
        trampoline.unsent = Some(message.into());
        trampoline.socket.set_nonblocking(true)?;
        let number = trampoline.socket.as_raw_fd();
        let source = &mut SourceFd(&number);
        let both = Interest::READABLE | Interest::WRITABLE;
        self.poll.registry().register(source, token(slot, EXEC), both)?;
        if let Some(pipe) = &trampoline.report {
            rustix::io::ioctl_fionbio(pipe, true)?;
            watch(self.poll.registry(), pipe, token(slot, EXEC))?;
        }
        self.read_launch(slot);
        Ok(())
    }

    pub(super) fn read_launch(&mut self, slot: usize) {
        let rank = &mut self.ranks[slot];
        if let Some((line, outcome)) = rank.trampoline.as_mut().and_then(Trampoline::advance) {
            rank.trampoline = None;
            if !line.is_empty() {
                let remark = Up::Warn { topic: "trampoline".into(), line };
                self.net.send(LinkId::HUB, &Message::Up(remark));
            }
            self.node.handle(Event::Execed(rank.rank, outcome));
        }
    }
}

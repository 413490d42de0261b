//! A node's two parts in a spawn: saying what the parent's surroundings are, and giving each child's
//! trampoline its command.

use super::Server;
use super::rank::{EXEC, Rank, token};
use crate::launch::step::plan;
use crate::model::SpawnRequest;
use crate::model::variables::SERVER_ENVIRONMENT;
use crate::os::events::watch;
use crate::os::{fd, procfs};
use crate::wire::link::Up;
use std::io::{ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// How long a trampoline may take to read its command.
const TRAMPOLINE_TIME: Duration = Duration::from_secs(10);

pub enum Launch {
    Awaited,
    /// The trampoline has its command. It closes this by exec, or first writes why it cannot.
    Execing(UnixStream, Vec<u8>),
    Done,
    Failed,
}

impl Rank {
    /// Adds the rank's environment and directory to its spawn. A process that hides them gets
    /// those that the node's first task started with.
    pub fn add_context(&self, spawn: &mut SpawnRequest) {
        let pids = || self.speaker.into_iter().chain([self.process.pid]);
        let environment =
            pids().find_map(|pid| procfs::entries(pid, "environ").filter(|all| !all.is_empty()));
        let own = || Some(procfs::entries("self", "environ")?.split_off(SERVER_ENVIRONMENT.len()));
        spawn.environment = environment.or_else(own).unwrap_or_default();
        spawn.environment.retain(|entry| plan::is_heritable(entry));
        let directory = pids().find_map(procfs::directory).or_else(|| procfs::directory("self"));
        spawn.directory = directory.unwrap_or_default();
        // Open MPI always names a directory. The parent's own need not exist on every node.
        for command in &mut spawn.commands {
            if command.info("wdir") == Some(&spawn.directory) {
                command.info.retain(|(key, _)| key != "wdir");
            }
        }
    }
}

impl Server {
    /// Gives a trampoline its command.
    pub(super) fn launch(&mut self, slot: usize, socket: UnixStream) {
        let (Some(agent), Launch::Awaited) = (&self.agent, &self.ranks[slot].launch) else {
            return;
        };
        let welcome = agent.welcome();
        let appnum = welcome.appnum(self.ranks[slot].rank) as usize;
        let Some((_, program)) = welcome.spawned.as_ref().and_then(|r| r.programs.get(appnum))
        else {
            return;
        };
        let sent = socket.set_write_timeout(Some(TRAMPOLINE_TIME)).and_then(|()| {
            fd::send_value(&socket, program)?;
            socket.set_nonblocking(true)?;
            watch(self.poll.registry(), &socket, token(slot, EXEC))
        });
        match sent {
            Ok(()) => self.ranks[slot].launch = Launch::Execing(socket, Vec::new()),
            Err(error) => {
                self.launch_failed(slot, format!("{} took no command: {error}", self.name(slot)))
            }
        }
    }

    pub(super) fn read_launch(&mut self, slot: usize) {
        let Launch::Execing(socket, text) = &mut self.ranks[slot].launch else { return };
        if socket.read_to_end(text).is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            return;
        }
        if !text.is_empty() {
            let reason = String::from_utf8_lossy(text).into_owned();
            return self.launch_failed(slot, reason);
        }
        self.ranks[slot].launch = Launch::Done;
        let all_here = self.step.is_complete(self.ranks.len());
        if all_here && self.ranks.iter().all(|rank| matches!(rank.launch, Launch::Done)) {
            self.tell(Up::Started);
        }
    }

    pub(super) fn launch_failed(&mut self, slot: usize, reason: String) {
        self.ranks[slot].launch = Launch::Failed;
        self.tell(Up::NotStarted(reason));
    }
}

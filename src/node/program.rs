//! Which process is the rank: the task itself, or each program that it starts in turn.

use super::Server;
use super::rank::{PROGRAM, token};
use crate::engine::node::Event;
use crate::model::Exit;
use crate::os::events::watch;
use crate::os::process::{self, Process};
use crate::os::procfs;

/// The process that has last spoken for a rank.
#[derive(Default)]
pub struct Speaker {
    /// Absent until one has; 0 if it is unknown, as from outside this PID namespace.
    pub pid: Option<i32>,
    /// Present while it runs, unless it is the task itself.
    pub wrapped: Option<Process>,
    /// Counts the task's programs, so that none gets an answer that is meant for another.
    pub serial: u32,
    /// Whether it has initialised, and not finalized.
    pub is_active: bool,
    /// Whether the engine lets it begin.
    pub is_admitted: bool,
    /// Whether the server has killed it, and spared its task.
    is_killed: bool,
}

impl Server {
    /// A process speaks for a rank. While the rank's program is in use, any other is its helper.
    pub(super) fn hear_from(&mut self, slot: usize, pid: i32) {
        if self.ranks[slot].speaker.pid == Some(pid) {
            return;
        }
        if self.ranks[slot].speaker.wrapped.as_ref().is_some_and(Process::has_ended) {
            self.close_program(slot);
        }
        let state = &mut self.ranks[slot];
        if state.speaker.is_active {
            return;
        }
        let wrapped = (pid != 0 && pid != state.process.pid).then(|| Process::open(pid));
        let pidfd = wrapped.as_ref().and_then(Process::pidfd);
        let is_watched =
            pidfd.is_some_and(|fd| watch(self.poll.registry(), fd, token(slot, PROGRAM)).is_ok());
        let event = Event::Begins { rank: state.rank, wrapped: wrapped.is_some(), is_watched };
        let serial = state.speaker.serial + 1;
        state.speaker = Speaker { pid: Some(pid), wrapped, serial, ..Speaker::default() };
        state.forget_conversation();
        self.handle(event);
    }

    /// Tells the engine if a wrapped program has ended, after all that it has said.
    pub(super) fn probe_program(&mut self, slot: usize) {
        let has_ended = |server: &Self| {
            server.ranks[slot].speaker.wrapped.as_ref().is_some_and(Process::has_ended)
        };
        if has_ended(self) {
            self.read_rank(slot, true);
        }
        // That may have brought the first words of the next.
        if has_ended(self) {
            self.close_program(slot);
        }
    }

    fn close_program(&mut self, slot: usize) {
        self.take_upcalls();
        let state = &mut self.ranks[slot];
        let Some(process) = state.speaker.wrapped.take() else { return };
        let exit = match process.zombie_exit().or_else(|| process.recorded_exit()) {
            _ if state.speaker.is_killed => Some(Exit::KilledByBrood),
            exit => exit,
        };
        state.speaker = Speaker { serial: state.speaker.serial + 1, ..Speaker::default() };
        state.forget_conversation();
        let rank = state.rank;
        self.pmix.hang_up(rank);
        let exit = exit.map(|exit| self.explain(Some(slot), exit));
        self.handle(Event::ProgramEnded(rank, exit));
    }

    pub(super) fn kill_program(&mut self, slot: usize) {
        let speaker = &mut self.ranks[slot].speaker;
        if let Some(program) = speaker.wrapped.as_ref().filter(|program| !program.has_ended()) {
            process::kill_all(|| procfs::tree(&[program.pid], &[]));
            speaker.is_killed = true;
        }
    }

    /// The rank's task, or the descendant of it, that has a socket open; else 0.
    pub(super) fn holder(&self, slot: usize, inode: u64) -> i32 {
        let task = self.ranks[slot].process.pid;
        let holds = |pid: &i32| procfs::has_socket(*pid, inode);
        Some(task)
            .filter(holds)
            .or_else(|| procfs::with_descendants([task]).into_iter().skip(1).find(holds))
            .unwrap_or(0)
    }
}

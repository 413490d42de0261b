//! Finding, signalling and killing the processes of the local ranks, and learning how they ended.

use super::{Server, rank::Rank};
use crate::engine::node::{Event, Survey};
use crate::model::Exit;
use crate::os::{cgroup, cpus, process, procfs};
use crate::wire::link::Task;
use libc::{SIGKILL, SIGSTOP, SIGTSTP};

/// The ranks and their subprocesses. The first task leads the process group of them all, and its
/// number is not reused while that group has a member.
pub fn all(ranks: &[Rank]) -> Vec<procfs::Stat> {
    let live = ranks.iter().filter(|rank| !rank.ended && !rank.process.has_ended());
    let live: Vec<_> = live.map(|rank| rank.process.pid).collect();
    let groups = live.iter().filter_map(|&pid| procfs::stat(pid)).map(|stat| stat.group);
    let led = |group: &i32| ranks.iter().any(|rank| rank.process.pid == *group);
    let groups = match ranks.first().map(|rank| rank.origin) {
        // A singleton's group is the user's own pipeline.
        Some(origin) if origin.runs_already() => Vec::new(),
        // A keeper's death kills its ranks at once, and only their group then leads to the rest.
        Some(origin) if origin.has_keeper() => {
            ranks.iter().filter(|rank| !rank.ended).map(|r| r.group).collect()
        }
        _ => groups.filter(led).collect(),
    };
    procfs::tree(&live, &groups)
}

pub fn describe(ranks: &[Rank]) -> Vec<Task> {
    let describe = |rank: &Rank| {
        let pid = rank.process.pid;
        let file = std::fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
        let executable = file.into_os_string().into_encoded_bytes().into();
        Task { rank: rank.rank, pid, cpus: cpus::allowed(pid), executable }
    };
    ranks.iter().filter(|rank| !rank.ended).map(describe).collect()
}

pub fn dying(ranks: &[Rank]) -> Vec<u32> {
    let dying = ranks.iter().filter(|rank| rank.ended || is_dying(rank.process.pid));
    dying.map(|rank| rank.rank).collect()
}

/// Of a process that exits without a status, only the main thread may have left.
fn is_dying(pid: i32) -> bool {
    procfs::stat(pid).is_none_or(|stat| stat.is_exiting() && stat.exit_status != 0)
}

pub fn signal_all(ranks: &[Rank], signal: i32) {
    all(ranks).iter().for_each(|stat| process::signal(stat.pid, signal));
}

pub fn halt(ranks: &[Rank]) {
    let running = all(ranks).into_iter().filter(|stat| !stat.is_halted());
    running.for_each(|stat| process::signal(stat.pid, SIGSTOP));
}

pub fn survey(ranks: &[Rank]) -> Survey {
    let mut running = all(ranks);
    running.retain(|stat| !stat.is_halted());
    let catching = running.iter().any(|stat| stat.catches(SIGTSTP));
    Survey { running: !running.is_empty(), catching }
}

pub fn kill(ranks: &[Rank]) {
    process::kill_all(|| all(ranks));
    ranks.iter().for_each(|rank| rank.process.signal(SIGKILL));
}

impl Server {
    pub(super) fn kill_ranks(&mut self) {
        if !std::mem::replace(&mut self.has_killed, true) {
            for rank in &mut self.ranks {
                let pid = rank.speaker.wrapped.as_ref().unwrap_or(&rank.process).pid;
                rank.died_unaided = is_dying(pid);
            }
        }
        kill(&self.ranks);
    }

    /// Takes the kernel's word that a task has ended.
    pub(super) fn task_died(&mut self, slot: usize) {
        if self.ranks[slot].ended {
            return;
        }
        let process = &self.ranks[slot].process;
        // Where slurmstepd will tell, a status that may be false is not worth having.
        let zombie = process.zombie_exit().filter(|&exit| exit != Exit::Code(0) || !self.orderly);
        let exit = process.recorded_exit().or(zombie).map(|exit| self.explain(Some(slot), exit));
        self.hear_last_words(slot);
        if exit.is_some_and(|exit| exit.signal() == Some(SIGKILL)) && self.stepd_is_dying() {
            self.handle(Event::StepdDied);
        }
        self.handle(Event::Died(self.ranks[slot].rank, exit));
    }

    pub(super) fn task_reaped(&mut self, pid: i32, exit: Exit) {
        let slot = self.ranks.iter().position(|rank| rank.process.pid == pid);
        slot.inspect(|&slot| self.hear_last_words(slot));
        let exit = self.explain(slot, exit);
        self.handle(Event::Reaped(slot.map(|slot| self.ranks[slot].rank), exit));
    }

    pub(super) fn probe(&mut self, slot: usize) {
        self.probe_program(slot);
        if self.ranks[slot].process.has_ended() {
            self.task_died(slot);
        } else {
            self.handle(Event::Alive(self.ranks[slot].rank));
        }
    }

    /// What a rank said counts before its end.
    fn hear_last_words(&mut self, slot: usize) {
        if !std::mem::replace(&mut self.ranks[slot].ended, true) {
            self.read_rank(slot, true);
            self.read_launch(slot);
            self.probe_program(slot);
            self.take_upcalls();
            self.close_rank(slot);
            self.ranks[slot].forget_stderr();
            self.ranks[slot].listener = None;
        }
    }

    /// Tells who sent a SIGKILL, where that can be known.
    pub(super) fn explain(&mut self, slot: Option<usize>, exit: Exit) -> Exit {
        if exit.signal() != Some(SIGKILL) {
            exit
        } else if self.has_killed && !slot.is_some_and(|slot| self.ranks[slot].died_unaided) {
            Exit::KilledByBrood
        } else if cgroup::oom_kills().is_some_and(|count| self.oom_kills.explain(slot, count)) {
            Exit::OutOfMemory
        } else {
            exit
        }
    }

    fn stepd_is_dying(&self) -> bool {
        procfs::stat(self.stepd).is_none_or(|stat| stat.is_exiting())
    }

    pub(super) fn stepd_is_stopped(&self) -> bool {
        procfs::stat(self.stepd).is_some_and(|stat| stat.is_halted())
    }
}

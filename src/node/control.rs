//! Signalling, suspending and killing the local ranks.

use super::Server;
use crate::model::{Proc, Time};
use crate::os::{process, procfs};
use crate::wire::link::{Order, Up};
use libc::{SIGCONT, SIGKILL, SIGSTOP, SIGTSTP};
use std::collections::HashSet;
use std::time::Duration;

/// Only a parent is told that a process has stopped, so a suspension has to look.
const LOOK_INTERVAL: Duration = Duration::from_millis(10);

/// How long a process in the kernel, as on a hung file system, is waited for to stop. It will
/// before it runs again.
const STOP_TIME: Duration = Duration::from_secs(5);

/// How long PMIx clients have to act on the news of a lost peer.
const EVENT_TIME: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Control {
    killing: bool,
    kill_at: Option<Time>,
    suspension: Option<Suspension>,
}

struct Suspension {
    sequence: u64,
    grace_ends: Time,
    look_at: Time,
}

impl Control {
    pub fn is_killing(&self) -> bool {
        self.killing
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.kill_at.into_iter().chain(self.suspension.as_ref().map(|s| s.look_at)).min()
    }
}

impl Server {
    /// The ranks and their subprocesses. The first task leads the process group of them all, and
    /// its number is not reused while that group has a member.
    pub(super) fn processes(&self) -> Vec<procfs::Stat> {
        let live = self.ranks.iter().filter(|rank| !rank.has_ended());
        let live: Vec<_> = live.map(|rank| rank.process.pid).collect();
        let groups = live.iter().filter_map(|&pid| procfs::stat(pid)).map(|stat| stat.group);
        let led = |group: &i32| self.ranks.iter().any(|rank| rank.process.pid == *group);
        procfs::tree(&live, &groups.filter(led).collect::<Vec<_>>())
    }

    /// Slurm sends SIGTSTP some time before it stops a step, and SIGCONT when it resumes it.
    pub(super) fn take_signals(&mut self) {
        while let Some(signal) = self.signals.take() {
            self.agent.iter_mut().for_each(|agent| agent.freeze(signal == SIGTSTP));
        }
    }

    pub(super) fn kill(&mut self, lost: Option<Proc>) {
        match lost.filter(|&lost| !self.control.killing && self.pmix.report_lost(lost)) {
            Some(_) => self.control.kill_at = Some(self.now + EVENT_TIME),
            None => self.kill_ranks(),
        }
    }

    /// Stops them all first, so that none forks away, or sees another die and complains.
    pub(super) fn kill_ranks(&mut self) {
        self.control.killing = true;
        let mut stopped = HashSet::new();
        for _ in 0..8 {
            let before = stopped.len();
            for stat in self.processes().iter().filter(|stat| stopped.insert(stat.pid)) {
                process::signal(stat.pid, SIGSTOP);
            }
            if stopped.len() == before {
                break;
            }
        }
        stopped.into_iter().for_each(|pid| process::signal(pid, SIGKILL));
        self.ranks.iter().for_each(|rank| rank.process.signal(SIGKILL));
    }

    pub(super) fn obey(&mut self, sequence: u64, order: Order) {
        let Some(agent) = &self.agent else { return self.confirm(sequence) };
        match order {
            Order::Inspect => {
                let (waits, silent) = agent.inspect();
                return self.tell(Up::Obeyed { sequence, waits, silent });
            }
            Order::Signal(signal) => self.ranks.iter().for_each(|rank| rank.process.signal(signal)),
            Order::Resume => {
                self.control.suspension = None;
                self.processes().iter().for_each(|stat| process::signal(stat.pid, SIGCONT));
            }
            Order::Suspend => {
                self.processes().iter().for_each(|stat| process::signal(stat.pid, SIGTSTP));
                let grace_ends = self.now + agent.welcome().settings.suspend_grace;
                self.control.suspension =
                    Some(Suspension { sequence, grace_ends, look_at: self.now });
                return;
            }
        }
        self.confirm(sequence);
    }

    fn confirm(&mut self, sequence: u64) {
        self.tell(Up::Obeyed { sequence, waits: Vec::new(), silent: Vec::new() });
    }

    pub(super) fn advance_control(&mut self) {
        let now = self.now;
        if self.control.kill_at.take_if(|time| *time <= now).is_some() {
            self.kill_ranks();
        }
        let Some(mut suspension) = self.control.suspension.take_if(|s| s.look_at <= now) else {
            return;
        };
        let mut running = self.processes();
        running.retain(|stat| !stat.is_halted());
        // The grace period is for those that have a handler; it ends once they have all stopped.
        if now >= suspension.grace_ends || !running.iter().any(|stat| stat.catches(SIGTSTP)) {
            running.iter().for_each(|stat| process::signal(stat.pid, SIGSTOP));
        }
        if running.is_empty() || now >= suspension.grace_ends + STOP_TIME {
            return self.confirm(suspension.sequence);
        }
        suspension.look_at = now + LOOK_INTERVAL;
        self.control.suspension = Some(suspension);
    }
}

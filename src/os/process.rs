//! Following and signalling other processes.

use super::procfs;
use crate::model::Exit;
use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, WaitId, WaitIdOptions, WaitOptions};
use std::os::fd::{AsRawFd, OwnedFd};

/// A handle on a process that no later process can be mistaken for.
pub struct Process {
    pub pid: i32,
    identity: Identity,
}

enum Identity {
    Pidfd(OwnedFd),
    /// Before Linux 5.3: when it started, unless it had already gone.
    Started(Option<u64>),
}

impl Process {
    pub fn open(pid: i32) -> Self {
        let open = |id| rustix::process::pidfd_open(id, PidfdFlags::empty()).ok();
        let identity = match Pid::from_raw(pid.max(0)).and_then(open) {
            Some(fd) => Identity::Pidfd(fd),
            None => Identity::Started(procfs::stat(pid).map(|stat| stat.started)),
        };
        Self { pid, identity }
    }

    /// Becomes readable when the process has ended, on kernels that have such a thing.
    pub fn pidfd(&self) -> Option<&OwnedFd> {
        if let Identity::Pidfd(fd) = &self.identity { Some(fd) } else { None }
    }

    /// Does nothing to a process that has ended.
    pub fn signal(&self, number: i32) {
        match &self.identity {
            // SAFETY: the call takes a descriptor, a number, no siginfo and no flags.
            Identity::Pidfd(fd) => unsafe {
                libc::syscall(libc::SYS_pidfd_send_signal, fd.as_raw_fd(), number, 0, 0);
            },
            Identity::Started(_) if self.has_ended() => {}
            Identity::Started(_) => signal(self.pid, number),
        }
    }

    pub fn has_ended(&self) -> bool {
        match &self.identity {
            Identity::Pidfd(fd) => {
                super::fd::readable(fd, Some(std::time::Duration::ZERO)).unwrap_or(false)
            }
            Identity::Started(time) => procfs::stat(self.pid)
                .is_none_or(|stat| Some(stat.started) != *time || stat.is_dead()),
        }
    }

    /// How it ended, if it has been reaped and the kernel is Linux 6.15 or later.
    pub fn recorded_exit(&self) -> Option<Exit> {
        self.reaped_status().map(Exit::from_wait_status)
    }

    /// How it ended, if it has not been reaped yet. This reads as success for a process that may
    /// not be looked into, such as a setuid one.
    pub fn zombie_exit(&self) -> Option<Exit> {
        let zombie = procfs::stat(self.pid).filter(procfs::Stat::is_dead)?;
        Some(Exit::from_wait_status(zombie.exit_status))
    }

    fn reaped_status(&self) -> Option<i32> {
        /// The first version of the kernel's `struct pidfd_info`.
        #[repr(C)]
        #[derive(Default)]
        struct Info {
            mask: u64,
            cgroup: u64,
            ids: [u32; 11],
            exit_code: i32,
        }
        const PIDFD_GET_INFO: libc::Ioctl = libc::_IOWR::<Info>(0xff, 11);
        const PIDFD_INFO_EXIT: u64 = 1 << 3;
        let mut info = Info { mask: PIDFD_INFO_EXIT, ..Info::default() };
        let fd = self.pidfd()?.as_raw_fd();
        // SAFETY: the request number states the size of `info`, which is all that is written.
        let known = unsafe { libc::ioctl(fd, PIDFD_GET_INFO, &raw mut info) } == 0;
        (known && info.mask & PIDFD_INFO_EXIT != 0).then_some(info.exit_code)
    }
}

/// Sends a signal to a process that was just seen in `/proc`.
pub fn signal(pid: i32, signal: i32) {
    if pid > 1 {
        // SAFETY: kill has no memory effects, and a positive pid names one process.
        unsafe { libc::kill(pid, signal) };
    }
}

/// Reaps a child that has ended, if there is one, and gives its pid and its status for `wait`.
pub fn reap() -> Option<(i32, i32)> {
    let mut changes = std::iter::from_fn(|| rustix::process::wait(WaitOptions::NOHANG).ok()?);
    // The kernel also tells of each thread that is held for `brood stacks`.
    let (pid, status) = changes.find(|(_, status)| !status.stopped())?;
    Some((pid.as_raw_nonzero().get(), status.as_raw()))
}

/// Whether any child of this process, ended or not, is in a process group.
pub fn has_child_in_group(group: i32) -> bool {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let has_child = |group| rustix::process::waitid(WaitId::Pgid(Some(group)), options).is_ok();
    Pid::from_raw(group).is_some_and(has_child)
}

/// Whether this process has any child, ended or not.
pub fn has_children() -> bool {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    rustix::process::waitid(WaitId::All, options).is_ok()
}

/// Kills the processes that `find` gives. It stops them all first, so that none forks away, or sees
/// another die and complains.
pub fn kill_all(find: impl Fn() -> Vec<procfs::Stat>) {
    let mut stopped = std::collections::HashSet::new();
    for _ in 0..8 {
        let before = stopped.len();
        for stat in find().iter().filter(|stat| stopped.insert(stat.pid)) {
            // Slurm may kill this process at any moment, and without cgroups it spares a task that
            // has not yet started its program. Such a one would stay stopped for good.
            signal(stat.pid, if stat.is_slurmstepd { libc::SIGKILL } else { libc::SIGSTOP });
        }
        if stopped.len() == before {
            break;
        }
    }
    stopped.into_iter().for_each(|pid| signal(pid, libc::SIGKILL));
}

/// Waits until a child that has begun to exit is through with that, and does not reap it.
pub fn await_exiting_child(pid: Pid) {
    if procfs::stat(pid.as_raw_nonzero().get()).is_some_and(|stat| stat.is_exiting()) {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        let _ = retry_on_intr(|| rustix::process::waitid(WaitId::Pid(pid), options));
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    Stopped,
    Continued,
    Ended,
}

/// Waits until a child stops, goes on or ends, and does not reap it.
pub fn next_change(pid: i32) -> Change {
    let Some(pid) = Pid::from_raw(pid) else { return Change::Ended };
    let wait = |options| retry_on_intr(|| rustix::process::waitid(WaitId::Pid(pid), options));
    let pauses = WaitIdOptions::STOPPED | WaitIdOptions::CONTINUED;
    loop {
        match wait(pauses | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT) {
            Ok(Some(status)) if status.stopped() || status.continued() => {}
            _ => return Change::Ended,
        }
        // This takes the news off, which may have changed meanwhile.
        if let Ok(Some(status)) = wait(pauses | WaitIdOptions::NOHANG) {
            return if status.stopped() { Change::Stopped } else { Change::Continued };
        }
    }
}

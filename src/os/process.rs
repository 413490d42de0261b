//! Following and signalling other processes.

use super::{fd, procfs};
use crate::model::Exit;
use rustix::process::{Pid, PidfdFlags};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

/// A handle on a process that no later process can be mistaken for.
pub struct Process {
    pub pid: i32,
    pub fd: OwnedFd,
}

impl Process {
    pub fn open(pid: i32) -> io::Result<Self> {
        let id = Pid::from_raw(pid.max(0)).ok_or(io::ErrorKind::NotFound)?;
        Ok(Self { pid, fd: rustix::process::pidfd_open(id, PidfdFlags::empty())? })
    }

    /// Does nothing to a process that has ended.
    pub fn signal(&self, signal: i32) {
        // SAFETY: the call takes a descriptor, a number, no siginfo and no flags.
        unsafe { libc::syscall(libc::SYS_pidfd_send_signal, self.fd.as_raw_fd(), signal, 0, 0) };
    }

    /// Waits for its end, without reaping it.
    pub fn ends_within(&self, time: Option<Duration>) -> bool {
        fd::readable(&self.fd, time).unwrap_or(false)
    }

    /// How it ended, which the kernel tells others than its parent from Linux 6.15, and before that
    /// only until it is reaped.
    pub fn exit(&self) -> Exit {
        let zombie = procfs::stat(self.pid).filter(|stat| stat.state == 'Z');
        let status = self.reaped_status().or(zombie.map(|stat| stat.exit_status));
        status.map_or(Exit::Unknown, Exit::from_wait_status)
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
        // SAFETY: the request number states the size of `info`, which is all that is written.
        let known = unsafe { libc::ioctl(self.fd.as_raw_fd(), PIDFD_GET_INFO, &raw mut info) } == 0;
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

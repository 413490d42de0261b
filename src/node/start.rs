//! Starting a node server as one's own child, as a keeper does.

use super::sweep;
use crate::model::variables::{SERVER_ENVIRONMENT, suits_server};
use crate::os::{fd, start};
use bytes::Bytes;
use rustix::process::{Pid, WaitOptions};
use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// A server that waits for its first task, or has it. It takes the closing of `door` for its
/// parent's death.
pub struct ServerProcess {
    pub pid: i32,
    pub door: OwnedFd,
    cleanup: OwnedFd,
}

impl ServerProcess {
    /// `environment` is that of its ranks, as `NAME=value`.
    pub fn start(executable: &Path, environment: &[Bytes]) -> io::Result<Self> {
        let ((door, servers_door), (list, cleanup)) = (fd::packet_pair()?, fd::packet_pair()?);
        let program = CString::new(executable.as_os_str().as_bytes())?;
        let inherited = environment.iter().filter(|entry| suits_server(entry));
        let inherited: Vec<_> = inherited.flat_map(|entry| CString::new(&entry[..])).collect();
        let inherited = inherited.iter().map(CString::as_c_str);
        let variables: Vec<&CStr> = SERVER_ENVIRONMENT.into_iter().chain(inherited).collect();
        let fds = [servers_door.as_fd(), list.as_fd(), cleanup.as_fd()];
        let pid = start::child(&[&program, c"node"], &variables, &fds)?;
        Ok(Self { pid, door, cleanup })
    }

    /// Waits for the server's end, and reaps it.
    pub fn wait(&self) {
        let (pid, options) = (Pid::from_raw(self.pid), WaitOptions::empty());
        let _ = rustix::io::retry_on_intr(|| rustix::process::waitpid(pid, options));
    }

    /// Removes the files that the server has left, which it does only if it was killed.
    pub fn sweep(&self) {
        sweep::execute(&self.cleanup);
    }
}

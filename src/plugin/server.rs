//! In each task, as the user: starting the node server if no other task has, and connecting to it.

use super::stepd::{ORDERLY, SOCKETS, Sockets};
use crate::model::variables::{SERVER_ENVIRONMENT, suits_server};
use crate::node::task::{self, Connection};
use crate::os::{self, fd, start};
use crate::slurm::environment::Environment;
use crate::slurm::{ffi, installation};
use crate::wire;
use crate::wire::link::VERSION;
use crate::wire::local::{Call, HubContact, TaskCall};
use rustix::net::{RecvFlags, SendFlags};
use std::ffi::CString;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::Ordering;

pub fn connect(
    task: &ffi::shim_task,
    contact: HubContact,
    hub: IpAddr,
    environment: &Environment,
) -> Result<Connection, String> {
    let server = installation::executable()?;
    let sockets = SOCKETS.get().ok_or("slurmstepd could not make the node server's sockets")?;
    let door = fd::receive_with(&sockets.handover, &mut [0], RecvFlags::empty());
    if let Some(door) = door.ok().and_then(|mut received| received.fds.pop()) {
        start_server(&server, door, sockets, environment)?;
    }
    let call = TaskCall {
        version: VERSION.into(),
        contact,
        hub,
        rank: task.rank,
        local_size: task.local_size,
        pid: std::process::id() as i32,
        group: rustix::process::getpgrp().as_raw_nonzero().get(),
        orderly: ORDERLY.load(Ordering::Relaxed),
    };
    task::connect(sockets.door.as_fd(), call, &server)
}

pub fn excuse_spare_task() {
    let call = wire::pack(&Call::Spare { pid: std::process::id() as i32 });
    SOCKETS.get().map(|sockets| fd::send_with(&sockets.door, &call, &[], SendFlags::empty()));
}

fn start_server(
    path: &Path,
    door: OwnedFd,
    sockets: &Sockets,
    environment: &Environment,
) -> Result<(), String> {
    let failed = |error| format!("cannot run {} on {}: {error}", path.display(), os::hostname());
    let program = CString::new(path.as_os_str().as_bytes()).map_err(|e| failed(e.to_string()))?;
    let inherited = environment.entries().filter(|entry| suits_server(entry.to_bytes()));
    let variables: Vec<_> = SERVER_ENVIRONMENT.into_iter().chain(inherited).collect();
    let introduced = fd::send_with(&sockets.owner.0, b"u", &[], SendFlags::DONTWAIT);
    introduced.map_err(|error| failed(os::describe(&error)))?;
    let fds = [door.as_fd(), sockets.handover.as_fd(), sockets.cleanup.as_fd()];
    start::sibling(&[&program, c"node"], &variables, &fds)
        .map_err(|error| failed(os::describe(&error)))
}

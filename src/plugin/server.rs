//! In each task, as the user: starting the node server if no other task has, and connecting to it.

use super::stepd::{SOCKETS, Sockets};
use crate::model::{Proc, limits, variables};
use crate::net::BlockingLink;
use crate::net::session::Role;
use crate::os::process::Process;
use crate::os::{self, fd, start};
use crate::slurm::environment::Environment;
use crate::slurm::{ffi, installation};
use crate::wire;
use crate::wire::link::{Message, Up, VERSION};
use crate::wire::local::{Call, HubContact};
use rustix::net::{RecvFlags, SendFlags};
use std::ffi::CString;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// How long the server may take to start, as from a slow file system.
const SERVER_TIME: Duration = Duration::from_secs(120);

/// Gives the task's end of its PMI socket, and the server's PMIx port.
pub fn connect(
    task: &ffi::shim_task,
    contact: HubContact,
    hub: IpAddr,
    environment: &Environment,
) -> Result<(OwnedFd, u16), String> {
    let sockets = SOCKETS.get().ok_or("slurmstepd could not make the node server's sockets")?;
    let door = fd::receive_with(&sockets.handover, &mut [0], RecvFlags::empty());
    if let Some(door) = door.ok().and_then(|mut received| received.fds.pop()) {
        start_server(door, sockets, environment)?;
    }
    let call = || {
        let ((socket, theirs), me) =
            (UnixStream::pair()?, Process::open(std::process::id() as i32)?);
        let (version, rank, local_size) = (VERSION.into(), task.rank, task.local_size);
        let call = wire::pack(&Call::Task { version, contact, hub, rank, local_size, pid: me.pid });
        fd::send_with(
            &sockets.door,
            &call,
            &[theirs.as_fd(), me.fd.as_fd(), io::stderr().as_fd()],
            SendFlags::empty(),
        )?;
        drop(theirs);
        socket.set_read_timeout(Some(SERVER_TIME))?;
        let answer: Result<u16, String> = fd::receive_value(&socket, limits::GREETING)?;
        socket.set_read_timeout(None)?;
        io::Result::Ok(answer.map(|port| (socket.into(), port)))
    };
    call().unwrap_or_else(|error| {
        let (path, host) = (installation::executable()?, os::hostname());
        Err(format!(
            "the node server {} on {host} does not answer: {}",
            path.display(),
            os::describe(&error)
        ))
    })
}

fn start_server(door: OwnedFd, sockets: &Sockets, environment: &Environment) -> Result<(), String> {
    let path = installation::executable()?;
    let failed = |error| format!("cannot run {} on {}: {error}", path.display(), os::hostname());
    let program = CString::new(path.clone().into_os_string().into_vec())
        .map_err(|e| failed(e.to_string()))?;
    // What is preloaded for the ranks, or tells their libpmix of another server, is not for ours.
    let foreign = [
        "LD_PRELOAD=",
        "PMIX_NAMESPACE=",
        "PMIX_RANK=",
        "PMIX_SERVER_",
        "PMIX_HOSTNAME=",
        "PMIX_MCA_ptl",
    ];
    let inherited = environment.entries().filter(|entry| {
        !foreign.iter().any(|prefix| entry.to_bytes().starts_with(prefix.as_bytes()))
    });
    let variables: Vec<_> = variables::SERVER_ENVIRONMENT.into_iter().chain(inherited).collect();
    let introduced = fd::send_with(&sockets.owner.0, b"u", &[], SendFlags::DONTWAIT);
    introduced.map_err(|error| failed(os::describe(&error)))?;
    let fds = [door.as_fd(), sockets.handover.as_fd(), sockets.will.as_fd()];
    start::sibling(&[&program, c"node"], &variables, &fds)
        .map_err(|error| failed(os::describe(&error)))
}

pub fn tell_hub(proc: Proc, contact: HubContact, hub: IpAddr, reason: &str) -> io::Result<()> {
    let mut line = BlockingLink::open(
        (hub, contact.port).into(),
        &contact.key,
        Role::Node,
        limits::GREETING_TIME,
    )?;
    line.send(&Message::Up(Up::Unserved { world: proc.world, reason: reason.into() }))
}

//! In each task, as the user: starting the node server if no other task has, and connecting to it.

use super::stepd::{ORDERLY, SOCKETS, Sockets};
use crate::model::{limits, variables};
use crate::net::BlockingLink;
use crate::net::session::Role;
use crate::os::{self, fd, start};
use crate::slurm::environment::Environment;
use crate::slurm::{ffi, installation};
use crate::wire;
use crate::wire::link::{Message, Up, VERSION};
use crate::wire::local::{Call, HubContact, TaskCall};
use rustix::net::{RecvFlags, SendFlags};
use std::ffi::CString;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering;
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
        let (socket, theirs) = UnixStream::pair()?;
        let call = wire::pack(&Call::Task(TaskCall {
            version: VERSION.into(),
            contact,
            hub,
            rank: task.rank,
            local_size: task.local_size,
            pid: std::process::id() as i32,
            orderly: ORDERLY.load(Ordering::Relaxed),
        }));
        let stderr = io::stderr();
        fd::send_with(&sockets.door, &call, &[theirs.as_fd(), stderr.as_fd()], SendFlags::empty())?;
        drop(theirs);
        // In short waits, so that a suspension uses up only one of them.
        let answered = |_| fd::readable(&socket, Some(Duration::from_secs(1))).unwrap_or(true);
        if !(0..SERVER_TIME.as_secs()).any(answered) {
            return Err(io::ErrorKind::TimedOut.into());
        }
        let answer: Result<u16, String> = fd::receive_value(&socket, limits::GREETING)?;
        io::Result::Ok(answer.map(|port| (socket.into(), port)))
    };
    call().unwrap_or_else(|error| {
        let (path, host) = (installation::executable()?, os::hostname());
        let (path, step) = (path.display(), contact.world);
        Err(match error.kind() {
            io::ErrorKind::UnexpectedEof
            | io::ErrorKind::BrokenPipe
            | io::ErrorKind::ConnectionReset => {
                format!("the node server of step {step} on {host} died as it started: it is {path}")
            }
            _ => format!(
                "the node server {path} on {host} does not answer: {}",
                os::describe(&error)
            ),
        })
    })
}

pub fn excuse_spare_task() {
    let call = wire::pack(&Call::Spare { pid: std::process::id() as i32 });
    SOCKETS.get().map(|sockets| fd::send_with(&sockets.door, &call, &[], SendFlags::empty()));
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
    let fds = [door.as_fd(), sockets.handover.as_fd(), sockets.cleanup.as_fd()];
    // SAFETY: this runs in a task that slurmstepd has forked, so it has one thread.
    unsafe { start::sibling(&[&program, c"node"], &variables, &fds) }
        .map_err(|error| failed(os::describe(&error)))
}

pub fn tell_hub(contact: HubContact, hub: IpAddr, reason: &str, remarks: &str) -> io::Result<()> {
    let mut line = BlockingLink::open(
        (hub, contact.port).into(),
        &contact.key,
        Role::Node,
        limits::GREETING_TIME,
    )?;
    let (world, reason, remarks) = (contact.world, reason.into(), remarks.into());
    line.send(&Message::Up(Up::Unserved { world, reason, remarks }))?;
    // The hub closes the link once it has the reason, which so comes before this task's end.
    let _ = line.receive(Some(limits::GREETING_TIME));
    Ok(())
}

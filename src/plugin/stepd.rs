//! In slurmstepd, as root. Nothing here parses what a user sent, or touches a path that a user can
//! influence: it makes four socket pairs, waits on two, and may start a sweep as the user.
#![forbid(unsafe_code)]

use super::unattended::hold;
use crate::os::{self, fd, process, start};
use crate::slurm::{self, installation};
use crate::wire::{self, local::Call};
use once_cell::sync::OnceCell;
use rustix::net::{RecvFlags, SendFlags, UCred, sockopt};
use rustix::process::Pid;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// How long the node server may keep slurmstepd waiting after each task.
const SERVER_TIME: Duration = Duration::from_secs(5);

const SWEEP_TIME: Duration = Duration::from_secs(10);

/// Without cgroups, each signal to a step also goes to slurmstepd's other children, and a cancelled
/// step is sent several. So a sweep may be killed, and is then started again.
const SWEEP_TRIES: u32 = 10;

/// Inherited by the tasks, until they exec.
pub(super) struct Sockets {
    /// To the node server.
    pub door: OwnedFd,
    /// The other end of `door` is queued here, for the first task to take and start the server
    /// with. The server later lists here what must be removed.
    pub handover: OwnedFd,
    /// The other end of `handover`.
    pub cleanup: OwnedFd,
    /// The task that starts the server sends on the first, so that the kernel names the user on the
    /// second. No program of the user's ever holds these, so none can have a setuid one write there.
    pub owner: (OwnedFd, OwnedFd),
    /// slurmstepd's end, and that of the hub of an unattended step.
    pub hub: (OwnedFd, OwnedFd),
    /// slurmstepd's own. Under `contain_spank` a hook runs in a child of it.
    pid: i32,
}

pub(super) static SOCKETS: OnceCell<Sockets> = OnceCell::new();

/// Whether the SPANK hooks run in this slurmstepd, so that [`report_exit`] will be called.
pub(super) static ORDERLY: AtomicBool = AtomicBool::new(false);

/// Whether the server has once kept slurmstepd waiting for the whole time. It is not waited for again.
static STUCK: AtomicBool = AtomicBool::new(false);

pub(super) fn prepare() {
    slurm::log::init();
    let make = || {
        let ((door, servers_end), (cleanup, handover)) = (fd::packet_pair()?, fd::packet_pair()?);
        fd::send_with(&cleanup, b"d", &[servers_end.as_fd()], SendFlags::DONTWAIT)?;
        let (owner, hub) = (fd::packet_pair()?, fd::packet_pair()?);
        sockopt::set_socket_passcred(&owner.1, true)?;
        sockopt::set_socket_passcred(&hub.0, true)?;
        io::Result::Ok(Sockets {
            door,
            handover,
            cleanup,
            owner,
            hub,
            pid: std::process::id() as i32,
        })
    };
    if let Err(error) = SOCKETS.get_or_try_init(make) {
        log::error!("cannot make the node server's sockets: {error}");
    }
}

/// For the SPANK hook after each task. Tells the node server how the task ended, which older
/// kernels tell only its parent, and waits until the hub has been told too.
pub fn report_exit(pid: i32, wait_status: i32) {
    let Some(sockets) = SOCKETS.get() else { return };
    let report = || {
        let (ours, theirs) = fd::packet_pair()?;
        sockopt::set_socket_passcred(&ours, true)?;
        let call = wire::pack(&Call::Reaped { pid, wait_status });
        fd::send_with(&sockets.door, &call, &[theirs.as_fd()], SendFlags::DONTWAIT)?;
        drop(theirs);
        let never_started = fd::readable(&sockets.handover, Some(Duration::ZERO))?;
        if never_started || STUCK.load(Ordering::Relaxed) {
            return Ok(());
        }
        await_server(&ours)
    };
    if let Err(error) = report() {
        log::debug!("cannot tell the node server of a task's end: {error}");
    }
    if let Err(error) = hold::await_hub(&sockets.hub.0, sockets.pid) {
        log::error!("cannot wait for the step's hub: {error}");
    }
}

/// After the last task, the server says that it is leaving. It must be gone before Slurm looks, as
/// `proctrack/cgroup` sleeps for a second if it has anything left to kill.
fn await_server(socket: &OwnedFd) -> io::Result<()> {
    if !fd::readable(socket, Some(SERVER_TIME))? {
        STUCK.store(true, Ordering::Relaxed);
        return Ok(());
    }
    if let Some(server) = fd::receive_with(socket, &mut [0], RecvFlags::empty())?.sender
        && fd::readable(socket, Some(SERVER_TIME))?
    {
        process::await_exiting_child(server.pid);
    }
    Ok(())
}

/// Has the user remove what a server that was killed has listed. None of it is read here.
pub(super) fn clean_up() {
    let Some(Sockets { cleanup, owner, .. }) = SOCKETS.get() else { return };
    let received = fd::receive_with(&owner.1, &mut [0], RecvFlags::empty());
    let Some(user) = received.ok().and_then(|got| got.sender) else { return };
    let deadline = Instant::now() + SWEEP_TIME;
    for _ in 0..SWEEP_TRIES {
        if !fd::readable(cleanup, Some(Duration::ZERO)).unwrap_or(false) {
            return;
        }
        if let Err(error) = sweep(cleanup, user, deadline) {
            return log::error!("cannot remove the step's files: {error}");
        }
    }
    log::error!("cannot remove the step's files: brood sweep keeps ending early");
}

/// Runs `brood sweep` to its end, which may come before it is done.
fn sweep(list: &OwnedFd, user: UCred, deadline: Instant) -> io::Result<()> {
    let mut command = Command::new(installation::executable().map_err(io::Error::other)?);
    command.arg("sweep").env_clear().current_dir("/").stdin(list.try_clone()?);
    command.stdout(Stdio::piped()).stderr(Stdio::null());
    if os::uid() == 0 {
        command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
    }
    let mut child = start::isolate(&mut command, Vec::new()).spawn()?;
    // It writes nothing, so the pipe becomes readable as it exits.
    let output = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
    if !fd::readable(output, Some(deadline.saturating_duration_since(Instant::now())))? {
        child.kill()?;
        return Err(io::ErrorKind::TimedOut.into());
    }
    process::await_exiting_child(Pid::from_child(&child));
    child.try_wait().map(drop)
}

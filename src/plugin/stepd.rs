//! In slurmstepd, as root. Nothing here parses what a user sent, or touches a path that a user can
//! influence: it makes three socket pairs, waits on one, and may start a sweep as the user.
#![forbid(unsafe_code)]

use crate::os::process::Process;
use crate::os::{self, fd, start};
use crate::slurm::{self, installation};
use crate::wire::{self, local::Call};
use once_cell::sync::OnceCell;
use rustix::net::{RecvFlags, SendFlags, sockopt};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

/// How long the node server may keep slurmstepd waiting after each task.
const SERVER_TIME: Duration = Duration::from_secs(1);

const SWEEP_TIME: Duration = Duration::from_secs(10);

/// Inherited by the tasks, until they exec.
pub(super) struct Sockets {
    /// To the node server.
    pub door: OwnedFd,
    /// The other end of `door` is queued here, for the first task to take and start the server
    /// with. What the server later sends here is its will.
    pub handover: OwnedFd,
    /// The other end of `handover`.
    pub will: OwnedFd,
    /// The task that starts the server sends on the first, so that the kernel names the user on the
    /// second. No program of the user's ever holds these, so none can have a setuid one write there.
    pub owner: (OwnedFd, OwnedFd),
}

pub(super) static SOCKETS: OnceCell<Sockets> = OnceCell::new();

pub(super) fn prepare() {
    slurm::log::init();
    let make = || {
        let ((door, servers_end), (will, handover)) = (fd::packet_pair()?, fd::packet_pair()?);
        fd::send_with(&will, b"d", &[servers_end.as_fd()], SendFlags::DONTWAIT)?;
        let owner = fd::packet_pair()?;
        sockopt::set_socket_passcred(&owner.1, true)?;
        io::Result::Ok(Sockets { door, handover, will, owner })
    };
    if let Err(error) = SOCKETS.get_or_try_init(make) {
        log::error!("cannot make the node server's sockets: {error}");
    }
}

/// For the SPANK hook after each task. After the last, it lets the server say goodbye and exit,
/// since `proctrack/cgroup` sleeps for a second if it has anything left to kill.
pub fn await_server() {
    let Some(sockets) = SOCKETS.get() else { return };
    let never_started = fd::readable(&sockets.handover, Some(Duration::ZERO));
    if never_started.unwrap_or(true) {
        return;
    }
    let Ok((reader, writer)) = io::pipe() else { return };
    if fd::send_with(
        &sockets.door,
        &wire::pack(&Call::Reaped),
        &[writer.as_fd()],
        SendFlags::DONTWAIT,
    )
    .is_ok()
    {
        drop(writer);
        let _ = fd::readable(reader, Some(SERVER_TIME));
    }
}

/// Has the user execute the will of a server that was killed. None of it is read here.
pub(super) fn clean_up() {
    let Some(Sockets { will, owner, .. }) = SOCKETS.get() else { return };
    let unexecuted = fd::readable(will, Some(Duration::ZERO)).unwrap_or(false);
    let sender =
        fd::receive_with(&owner.1, &mut [0], RecvFlags::empty()).ok().and_then(|got| got.sender);
    let Some(sender) = sender.filter(|_| unexecuted) else { return };
    let sweep = || {
        let mut command = Command::new(installation::executable().map_err(io::Error::other)?);
        command.arg("sweep").env_clear().current_dir("/").stdin(will.try_clone()?);
        command.stdout(Stdio::null()).stderr(Stdio::null());
        if os::uid() == 0 {
            command.uid(sender.uid.as_raw()).gid(sender.gid.as_raw());
        }
        let mut child = start::isolate(&mut command, Vec::new()).spawn()?;
        let sweeper = Process::open(child.id() as i32)?;
        if !sweeper.ends_within(Some(SWEEP_TIME)) {
            sweeper.signal(libc::SIGKILL);
        }
        child.try_wait()
    };
    if let Err(error) = sweep() {
        log::error!("cannot remove the step's files: {error}");
    }
}

//! Keeping an unattended step alive for as long as its hub is.
//!
//! Slurm kills all that is left of a step once a node's last task has ended. The hub must outlast
//! the other nodes' tasks and its children, so slurmstepd waits for it in the hook after that task.
#![forbid(unsafe_code)]

use crate::hub::unattended::Attendance;
use crate::os::process::{self, Process};
use crate::os::{fd, procfs};
use rustix::net::{RecvFlags, SendFlags};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

/// How often slurmstepd looks whether a hub that has not answered is still there.
const LOOK_INTERVAL: Duration = Duration::from_millis(250);

/// In slurmstepd, as root, after each task. It returns at once unless there is a hub, and reads
/// only the kernel's word on which process that is.
pub fn await_hub(socket: &OwnedFd, stepd: i32) -> io::Result<()> {
    let greeting = fd::receive_with(socket, &mut [0], RecvFlags::PEEK);
    let Some(sender) = greeting.ok().and_then(|greeting| greeting.sender) else { return Ok(()) };
    let hub = Process::open(sender.pid.as_raw_nonzero().get());
    // Slurm can kill a process of the step, so that no user can keep it waiting after the job.
    let is_of_step = || procfs::stat(hub.pid).is_some_and(|stat| stat.parent == stepd);
    if !is_of_step() || hub.has_ended() {
        return Ok(());
    }
    let (ours, theirs) = fd::packet_pair()?;
    fd::send_with(socket, b"r", &[theirs.as_fd()], SendFlags::DONTWAIT)?;
    drop(theirs);
    while !fd::readable(&ours, Some(LOOK_INTERVAL))? && !hub.has_ended() {}
    process::await_exiting_child(sender.pid);
    Ok(())
}

/// In the hub: has slurmstepd tell it of each task's end from now on.
pub fn greet(socket: &OwnedFd) -> io::Result<()> {
    fd::send_with(socket, b"h", &[], SendFlags::DONTWAIT)
}

/// In the hub: lets slurmstepd go on after each of the node's `tasks` but the last. What it then
/// waits on closes only with the hub's exit.
pub fn keep_stepd(socket: &OwnedFd, tasks: u32, attendance: &Attendance) {
    for left in (0..tasks).rev() {
        let _ = fd::readable(socket, None);
        match fd::receive_with(socket, &mut [0], RecvFlags::empty()) {
            Ok(reaped) if reaped.length > 0 && left > 0 => {}
            Ok(last) if last.length > 0 => std::mem::forget(last.fds),
            // slurmstepd has died.
            _ => break,
        }
    }
    attendance.local_tasks_ended();
}

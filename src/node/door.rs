//! The socket on which a world's tasks announce themselves, and their parent tells of their ends.

use super::libpmix::Libpmix;
use crate::model::{Exit, Pmi};
use crate::net::{locate, ports};
use crate::os::{self, fd};
use crate::wire;
use crate::wire::link::VERSION;
use crate::wire::local::{Call, DATAGRAM, HubContact, Memo, PORTS_VARIABLE, SERVER_FDS, TaskCall};
use rustix::net::{RecvFlags, SendFlags};
use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

/// How long a server that cannot work waits for each further task, to tell it why.
const NEXT_TASK_TIME: Duration = Duration::from_secs(1);

/// How long the hub of an unattended step may take to start. The tasks wait somewhat longer.
const HUB_TIME: Duration = Duration::from_secs(100);

pub struct Door {
    socket: OwnedFd,
    /// What slurmstepd waits on.
    waits: Vec<OwnedFd>,
    spare: Option<i32>,
    /// If the keeper has had it started ahead of need.
    pub libpmix: Option<Result<Libpmix, String>>,
}

pub struct Task {
    pub call: TaskCall,
    pub socket: OwnedFd,
    pub stderr: Option<OwnedFd>,
    pub listener: Option<TcpListener>,
}

pub enum Caller {
    Task(Task),
    Reaped {
        pid: i32,
        exit: Exit,
    },
    /// Slurm has sent the step SIGTERM.
    Warned,
    /// slurmstepd has ended.
    Nobody,
}

impl Door {
    pub fn new(socket: OwnedFd) -> Self {
        Self { socket, waits: Vec::new(), spare: None, libpmix: None }
    }

    /// Waits for the first task, which says what step this is. Gives it with any earlier callers.
    /// A keeper starts its servers long before their worlds.
    pub fn first_task(&mut self) -> io::Result<(Task, Vec<Caller>)> {
        let mut earlier = Vec::new();
        while fd::readable(&self.socket, None)? {
            match self.next()? {
                Some(Caller::Task(mut task)) => {
                    find_hub(&mut task.call);
                    return Ok((task, earlier));
                }
                Some(Caller::Nobody) => break,
                None => {}
                Some(other) => earlier.push(other),
            }
        }
        Err(io::Error::other("no task has come that can be served"))
    }

    /// Absent when no one is waiting who can be served.
    pub fn next(&mut self) -> io::Result<Option<Caller>> {
        let mut buffer = [0; DATAGRAM];
        loop {
            let fd::Received { length, fds, .. } =
                match fd::receive_with(&self.socket, &mut buffer, RecvFlags::empty()) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                    Ok(received) if received.length == 0 => return Ok(Some(Caller::Nobody)),
                    received => received?,
                };
            let (call, mut fds) = (wire::unpack(&buffer[..length]), fds.into_iter());
            match call {
                Ok(Call::Spare { pid }) => {
                    self.spare = Some(pid);
                    continue;
                }
                Ok(Call::StartPmix(choice)) => {
                    self.libpmix = Some(Libpmix::start_ahead(choice, fds.next()));
                    continue;
                }
                Ok(Call::Warned) => return Ok(Some(Caller::Warned)),
                Ok(Call::Reaped { pid, .. }) if self.spare == Some(pid) => continue,
                Ok(Call::Reaped { pid, wait_status }) => {
                    self.waits.extend(fds);
                    return Ok(Some(Caller::Reaped {
                        pid,
                        exit: Exit::from_wait_status(wait_status),
                    }));
                }
                _ => {}
            }
            // The kernel drops what there is no room for.
            let socket = fds.next().ok_or(rustix::io::Errno::MFILE)?;
            match call {
                Ok(Call::Task(call)) if call.version == VERSION => {
                    let (stderr, listener) = (fds.next(), fds.next().map(TcpListener::from));
                    if call.contact.pmi != Pmi::Descriptor && listener.is_none() {
                        return Err(rustix::io::Errno::MFILE.into());
                    }
                    return Ok(Some(Caller::Task(Task { call, socket, stderr, listener })));
                }
                _ => refuse(
                    &socket,
                    &format!(
                        "bin/brood on {} is version {VERSION} and the plugin another: install one \
                         version",
                        os::hostname()
                    ),
                ),
            }
        }
    }

    /// Tells up to `count` more tasks why they cannot be served.
    pub fn turn_away(&mut self, count: u32, reason: &str) {
        for _ in 0..count {
            let _ = fd::readable(&self.socket, Some(NEXT_TASK_TIME));
            let Ok(Some(Caller::Task(task))) = self.next() else { return };
            refuse(&task.socket, reason);
        }
    }

    pub fn release_stepd(&mut self) {
        self.waits.clear();
    }

    /// Lets slurmstepd know which process to wait for. What it waits on closes only with the exit.
    pub fn take_leave(self) {
        for wait in self.waits {
            let _ = fd::send_with(&wait, b"x", &[], SendFlags::DONTWAIT);
            std::mem::forget(wait);
        }
    }
}

impl AsFd for Door {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Fills in the port of an unattended step's hub. If there is none, the ranks do without.
fn find_hub(TaskCall { contact, hub, .. }: &mut TaskCall) {
    let ports = std::env::var(PORTS_VARIABLE).ok().and_then(|text| ports::parse_range(&text));
    if let (HubContact::UNKNOWN_PORT, Some(ports)) = (contact.port, ports) {
        let found = locate::hub_port((*hub, ports), (contact.world, contact.key), HUB_TIME);
        contact.port = found.unwrap_or(contact.port);
    }
}

/// Any thread may call this.
pub fn tell_keeper(memo: &Memo, attachment: Option<BorrowedFd>) -> io::Result<()> {
    let [door, ..] = SERVER_FDS;
    fd::send_with(
        fd::duplicate(door)?,
        &wire::pack(memo),
        attachment.as_slice(),
        SendFlags::DONTWAIT,
    )
}

/// The task passes the reason on to the hub.
pub fn refuse(socket: &OwnedFd, reason: &str) {
    let _ = fd::send_value(socket, &Err::<u16, _>(reason));
}

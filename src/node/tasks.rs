//! The socket on which the step's tasks announce themselves, and slurmstepd waits for the server.

use super::Server;
use super::rank::Rank;
use crate::model::Time;
use crate::os::process::Process;
use crate::os::{self, fd};
use crate::wire;
use crate::wire::link::VERSION;
use crate::wire::local::{Call, HubContact};
use rustix::net::RecvFlags;
use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// slurmstepd releases a node's tasks together, so one that is this late has failed in Slurm.
const TASK_TIME: Duration = Duration::from_secs(60);

pub struct Step {
    pub door: OwnedFd,
    pub ticket: HubContact,
    pub hub: IpAddr,
    /// How many tasks are to come in all, unless the rest have been given up.
    expected: Option<usize>,
    /// How many tasks slurmstepd has reaped, and what it waits on.
    reaped: usize,
    waits: Vec<OwnedFd>,
}

pub struct Task {
    pub rank: u32,
    pub socket: UnixStream,
    pub process: Process,
    pub stderr: Option<OwnedFd>,
}

enum Caller {
    Task(Task, HubContact, IpAddr, u32),
    Stepd(Vec<OwnedFd>),
    /// A task that has been told why it cannot be served.
    Refused,
}

/// Absent when no one is at the door.
fn receive(door: &OwnedFd) -> io::Result<Option<Caller>> {
    let mut buffer = [0; 1024];
    let fd::Received { length, fds, .. } =
        match fd::receive_with(door, &mut buffer, RecvFlags::empty()) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            Ok(received) if received.length == 0 => return Ok(None),
            received => received?,
        };
    let call = wire::unpack(&buffer[..length]);
    if let Ok(Call::Reaped) = call {
        return Ok(Some(Caller::Stepd(fds)));
    }
    let mut fds = fds.into_iter();
    let (Some(socket), Some(pidfd)) = (fds.next(), fds.next()) else {
        return Err(io::Error::other("the node server is out of descriptors"));
    };
    Ok(Some(match call {
        Ok(Call::Task { version, contact: ticket, hub, rank, local_size, pid })
            if version == VERSION =>
        {
            let process = Process { pid, fd: pidfd };
            let task = Task { rank, socket: socket.into(), process, stderr: fds.next() };
            Caller::Task(task, ticket, hub, local_size)
        }
        _ => {
            let why = format!(
                "bin/brood on {} is version {VERSION} and the plugin another: install one version",
                os::hostname()
            );
            let _ = fd::send_value(socket, &Err::<u16, _>(why));
            Caller::Refused
        }
    }))
}

impl Step {
    /// Waits for the first task, which says what step this is.
    pub fn open(door: OwnedFd) -> io::Result<(Self, Task)> {
        let mut reaped = 0;
        while fd::readable(&door, Some(TASK_TIME))? {
            match receive(&door)? {
                Some(Caller::Task(task, ticket, hub, size)) => {
                    let (expected, waits) = (Some(size as usize), Vec::new());
                    return Ok((Self { door, ticket, hub, expected, reaped, waits }, task));
                }
                Some(Caller::Stepd(_)) => reaped += 1,
                Some(Caller::Refused) | None => break,
            }
        }
        Err(io::Error::other("no task has come that can be served"))
    }

    pub fn is_complete(&self, tasks: usize) -> bool {
        self.expected.is_none_or(|expected| tasks >= expected)
    }

    /// Stops waiting for more tasks.
    pub fn give_up(&mut self) {
        self.expected = None;
    }
}

impl Server {
    pub(super) fn answer_door(&mut self) -> io::Result<()> {
        while let Some(caller) = receive(&self.step.door)? {
            match caller {
                Caller::Task(task, ..) => self.add_task(task)?,
                Caller::Stepd(fds) => {
                    self.step.reaped += 1;
                    self.step.waits.extend(fds);
                }
                Caller::Refused => {}
            }
        }
        Ok(())
    }

    pub(super) fn add_task(&mut self, task: Task) -> io::Result<()> {
        let mut rank =
            Rank::new(task, self.ranks.len(), self.poll.registry(), self.pmix.gate.port())?;
        if self.agent.is_some() {
            rank.forget_stderr();
        }
        self.ranks.push(rank);
        if self.control.is_killing() {
            self.kill_ranks();
        }
        Ok(())
    }

    pub(super) fn task_deadline(&self) -> Option<Time> {
        (!self.step.is_complete(self.ranks.len())).then_some(TASK_TIME)
    }

    /// Lets slurmstepd go on, once every task that it has reaped is known to have ended here.
    pub(super) fn release_stepd(&mut self) {
        if self.task_deadline().is_some_and(|time| time <= self.now) {
            self.step.give_up();
            let (step, host) = (self.step.ticket.world, os::hostname());
            self.fail(format!("Slurm did not start every task of step {step} on {host}"));
            self.net.flush();
        }
        if !self.step.waits.is_empty() {
            let ended = self.ranks.iter().filter(|rank| rank.has_ended()).count();
            if ended >= self.step.reaped
                && (ended < self.ranks.len() || !self.step.is_complete(ended))
            {
                self.step.waits.clear();
            }
        }
    }
}

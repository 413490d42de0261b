//! The processes of each world on this node, from their start until all have been reaped.
//!
//! A part's ranks share a process group, which the first leads. What is left in it is killed when
//! the last rank ends, as Slurm does with a step.
#![forbid(unsafe_code)]

use crate::model::{Exit, Time, WorldId};
use crate::node::start::ServerProcess;
use crate::os::{fd, process, procfs};
use crate::wire::{self, local::Call};
use rustix::net::SendFlags;
use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::io::ErrorKind;
use std::time::Duration;

/// How long a server may outlast its ranks.
const SERVER_TIME: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Parts {
    parts: HashMap<WorldId, Part>,
    /// The world of each process that is not yet reaped.
    worlds: HashMap<i32, WorldId>,
    /// The parts that have no rank left, or are being killed, and when their servers must be gone.
    ending: BTreeMap<WorldId, Option<Time>>,
    /// The parts whose servers have yet to be told of a rank's end.
    congested: BTreeSet<WorldId>,
}

#[derive(Default)]
struct Part {
    server: Option<ServerProcess>,
    server_runs: bool,
    /// Each rank that is not yet reaped, by its pid.
    ranks: HashMap<i32, u32>,
    group: Option<i32>,
    failed: Vec<(u32, Exit)>,
    untold: VecDeque<Call>,
}

impl Parts {
    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    pub fn add(&mut self, world: WorldId, server: ServerProcess) {
        self.worlds.insert(server.pid, world);
        let part = Part { server: Some(server), server_runs: true, ..Part::default() };
        self.parts.insert(world, part);
    }

    pub fn add_rank(&mut self, world: WorldId, rank: u32, pid: i32) {
        // The kernel has used the number again, so the group that once had it is empty.
        for other in self.parts.values_mut() {
            other.group.take_if(|group| *group == pid);
        }
        let part = self.parts.entry(world).or_default();
        part.ranks.insert(pid, rank);
        part.group.get_or_insert(pid);
        self.worlds.insert(pid, world);
    }

    /// Gives the world, if this was its last rank.
    pub fn reaped(&mut self, pid: i32, wait_status: i32, now: Time) -> Option<WorldId> {
        let world = self.worlds.remove(&pid)?;
        let part = self.parts.get_mut(&world)?;
        let Some(rank) = part.ranks.remove(&pid) else {
            part.server_runs = false;
            return None;
        };
        if wait_status != 0 {
            part.failed.push((rank, Exit::from_wait_status(wait_status)));
        }
        let is_last = part.ranks.is_empty();
        if is_last {
            part.group.inspect(|&group| process::kill_own_group(group));
            self.ending.insert(world, Some(now + SERVER_TIME));
        }
        part.untold.push_back(Call::Reaped { pid, wait_status });
        self.congested.insert(world);
        self.tell_servers();
        is_last.then_some(world)
    }

    /// Tells of as many ends as the doors take.
    pub fn tell_servers(&mut self) {
        self.congested.retain(|world| self.parts.get_mut(world).is_some_and(|part| !part.tell()));
    }

    /// Kills the ranks. Their server then ends by itself, and removes its files.
    pub fn kill(&mut self, world: WorldId, now: Time) {
        let Some(part) = self.parts.get(&world) else { return };
        let ranks: Vec<_> = part.ranks.keys().copied().collect();
        if !ranks.is_empty() {
            process::kill_all(|| procfs::tree(&ranks, part.group.as_slice()));
        }
        self.ending.entry(world).or_insert(Some(now + SERVER_TIME));
    }

    pub fn kill_all(&mut self, now: Time) {
        let ranks: Vec<_> = self.parts.values().flat_map(|p| p.ranks.keys().copied()).collect();
        if !ranks.is_empty() {
            process::kill_all(|| procfs::tree(&ranks, &[]));
        }
        self.ending.extend(self.parts.keys().map(|&world| (world, Some(now + SERVER_TIME))));
    }

    /// Ends a part that could not be started in full. Its server would wait for the other ranks.
    pub fn abort(&mut self, world: WorldId, now: Time) {
        self.parts.entry(world).or_default().kill_server();
        self.kill(world, now);
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.ending.values().flatten().min().copied()
    }

    /// Takes the parts that are over, each with its ranks that failed.
    pub fn take_ended(
        &mut self,
        now: Time,
        has_output: impl Fn(WorldId) -> bool,
    ) -> Vec<(WorldId, Vec<(u32, Exit)>)> {
        let mut ended = Vec::new();
        self.ending.retain(|&world, deadline| {
            let Some(part) = self.parts.get_mut(&world) else { return false };
            if deadline.take_if(|deadline| *deadline <= now).is_some() {
                part.kill_server();
            }
            if part.server_runs || !part.ranks.is_empty() || has_output(world) {
                return true;
            }
            part.server.as_ref().inspect(|server| server.sweep());
            ended.extend(self.parts.remove(&world).map(|part| (world, part.failed)));
            false
        });
        ended
    }
}

impl Part {
    /// False if the door is full.
    fn tell(&mut self) -> bool {
        while let (Some(call), Some(server)) = (self.untold.front(), &self.server) {
            let sent = fd::send_with(&server.door, &wire::pack(call), &[], SendFlags::DONTWAIT);
            if sent.is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
                return false;
            }
            self.untold.pop_front();
        }
        true
    }

    fn kill_server(&self) {
        if let Some(server) = self.server.as_ref().filter(|_| self.server_runs) {
            process::signal(server.pid, libc::SIGKILL);
        }
    }
}

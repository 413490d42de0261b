//! The processes of each world on this node: who they are, and how to reach them.
//!
//! A part's ranks share a process group, which the first leads. What they leave behind comes to the
//! keeper as its children, and is known by that group.
#![forbid(unsafe_code)]

use super::servers::{Kind, Precedent};
use crate::engine::keeper::Event;
use crate::model::{Exit, Proc, WorldId};
use crate::node::start::ServerProcess;
use crate::os::{fd, process, procfs};
use crate::stacks::ancestor;
use crate::wire;
use crate::wire::local::{Call, DATAGRAM, Memo};
use rustix::net::{RecvFlags, SendFlags};
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::io::ErrorKind;

#[derive(Default)]
pub struct Processes {
    parts: HashMap<WorldId, PartProcesses>,
    /// The world of each rank and server that is not yet reaped.
    worlds: HashMap<i32, WorldId>,
    /// The parts whose servers have yet to be told something.
    congested: BTreeSet<WorldId>,
}

#[derive(Default)]
struct PartProcesses {
    server: Option<ServerProcess>,
    kind: Kind,
    /// Each rank that is not yet reaped, by its pid.
    ranks: HashMap<i32, u32>,
    group: Option<i32>,
    untold: VecDeque<Call>,
    /// The CPU time of what the ranks have left, when that was last looked at.
    ticks: Option<u64>,
}

impl Processes {
    pub fn add_server(&mut self, world: WorldId, server: ServerProcess, kind: Kind) {
        self.worlds.insert(server.pid, world);
        let part = self.parts.entry(world).or_default();
        (part.server, part.kind) = (Some(server), kind);
    }

    pub fn add_rank(&mut self, Proc { world, rank }: Proc, pid: i32) {
        // The kernel has used the number again, so the group that once had it is empty.
        for other in self.parts.values_mut() {
            other.group.take_if(|group| *group == pid);
        }
        let part = self.parts.entry(world).or_default();
        part.ranks.insert(pid, rank);
        part.group.get_or_insert(pid);
        self.worlds.insert(pid, world);
    }

    /// Says who has ended. The server of a rank is told at once.
    pub fn reaped(&mut self, pid: i32, wait_status: i32) -> Event {
        let Some(world) = self.worlds.remove(&pid) else { return Event::OrphanEnded };
        let exit = Exit::from_wait_status(wait_status);
        let Some(rank) = self.parts.get_mut(&world).and_then(|part| part.ranks.remove(&pid)) else {
            return Event::ServerEnded(world, exit);
        };
        self.tell_server(world, Call::Reaped { pid, wait_status });
        Event::RankEnded(Proc { world, rank }, exit)
    }

    pub fn tell_server(&mut self, world: WorldId, call: Call) {
        if let Some(part) = self.parts.get_mut(&world) {
            part.untold.push_back(call);
            self.congested.insert(world);
            self.tell_servers();
        }
    }

    /// Reads the servers' memos. Gives how they have started libpmix.
    pub fn read_doors(&self) -> Vec<(Kind, Precedent)> {
        let (mut precedents, mut buffer) = (Vec::new(), [0; DATAGRAM]);
        for (server, kind) in
            self.parts.values().filter_map(|of| Some((of.server.as_ref()?, of.kind)))
        {
            while let Ok(mut received) =
                fd::receive_with(&server.door, &mut buffer, RecvFlags::empty())
                && let Ok(memo) = wire::unpack(&buffer[..received.length])
            {
                match (memo, received.fds.pop()) {
                    (Memo::ServeReader, socket) => socket.into_iter().for_each(ancestor::serve),
                    (Memo::StartedPmix(choice), file) => precedents.push((kind, (choice, file))),
                }
            }
        }
        precedents
    }

    /// Tells as much as the doors take.
    pub fn tell_servers(&mut self) {
        self.congested.retain(|world| self.parts.get_mut(world).is_some_and(|part| !part.tell()));
    }

    pub fn signal_server(&self, world: WorldId, signal: i32) {
        let server = self.parts.get(&world).and_then(|part| part.server.as_ref());
        if let Some(server) = server.filter(|server| self.worlds.get(&server.pid) == Some(&world)) {
            process::signal(server.pid, signal);
        }
    }

    pub fn signal_ranks(&self, world: WorldId, signal: i32) {
        if let Some(part) = self.parts.get(&world) {
            part.ranks.keys().for_each(|&pid| process::signal(pid, signal));
        }
    }

    pub fn kill_ranks(&self, world: WorldId) {
        if let Some(part) = self.parts.get(&world) {
            process::kill_all(|| part.processes());
        }
    }

    /// What the ranks have left running, and whether that has been at work since the last look.
    pub fn remains(&mut self, world: WorldId) -> (Vec<procfs::Stat>, bool) {
        let Some(part) = self.parts.get_mut(&world) else { return (Vec::new(), false) };
        let remains = part.processes();
        let ticks = remains.iter().map(|stat| stat.ticks).sum();
        let has_computed = part.ticks.replace(ticks) != Some(ticks);
        let is_busy = has_computed || remains.iter().any(|stat| matches!(stat.state, 'R' | 'D'));
        (remains, is_busy)
    }

    /// Gives up a server that has ended, to be swept.
    pub fn take_server(&mut self, world: WorldId) -> Option<ServerProcess> {
        self.parts.get_mut(&world)?.server.take()
    }

    pub fn forget(&mut self, world: WorldId) {
        self.parts.remove(&world);
    }
}

impl PartProcesses {
    /// The ranks, and all that they have started.
    fn processes(&self) -> Vec<procfs::Stat> {
        // A group that has none of the keeper's children may be another's by now.
        let group = self.group.filter(|&group| process::has_child_in_group(group));
        let ranks: Vec<_> = self.ranks.keys().copied().collect();
        procfs::tree(&ranks, group.as_slice())
    }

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
}

//! A family as `brood ps` shows it: its worlds, what each waits for, and what is wrong with it.

use super::directory::Directory;
use super::roster::Loss;
use super::spawns::Spawns;
use super::world::World;
use super::worlds::Worlds;
use crate::engine::placement::Slots;
use crate::model::{Collective, Host, Lifetime, Proc, Protocol, Time, WorldId, shown};
use crate::wire::control::{HostStatus, RankStatus, Status, StepStatus, WaitStatus};
use crate::wire::link::{Findings, NodeId, Task};
use bytes::Bytes;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// What the nodes say that their ranks are doing.
#[derive(Default)]
pub struct Inspection {
    /// Who has entered each unfinished collective, and how long ago the first did.
    waits: BTreeMap<Collective, (BTreeSet<Proc>, Duration)>,
    /// The ranks that have not initialised, of each world that has any.
    silent: BTreeMap<WorldId, BTreeSet<u32>>,
    problems: Vec<(WorldId, String)>,
    unanswered: Vec<NodeId>,
    tasks: BTreeMap<WorldId, BTreeMap<u32, Task>>,
}

/// A rank as a parallel debugger knows it.
#[derive(Debug, PartialEq)]
pub struct Process {
    pub host: String,
    /// Empty, with a pid of 0, if the rank has ended already.
    pub executable: Bytes,
    pub pid: i32,
}

impl Inspection {
    pub fn add(&mut self, world: WorldId, findings: Findings) {
        let Findings { waits, silent, problems, tasks, .. } = findings;
        self.tasks
            .entry(world)
            .or_default()
            .extend(tasks.into_iter().map(|task| (task.rank, task)));
        for wait in waits {
            let (arrived, age) = self.waits.entry(wait.what).or_default();
            arrived.extend(wait.arrived.into_iter().map(|rank| Proc { world, rank }));
            *age = wait.age.max(*age);
        }
        if !silent.is_empty() {
            self.silent.entry(world).or_default().extend(silent);
        }
        self.problems.extend(problems.into_iter().map(|problem| (world, problem)));
    }

    pub fn add_unanswered(&mut self, nodes: impl Iterator<Item = NodeId>) {
        self.unanswered.extend(nodes);
    }

    pub fn into_status(
        self,
        now: Time,
        (worlds, spawns): (&Worlds, &Spawns),
        (slots, directory): (&Slots, &Directory),
    ) -> Status {
        let step = |world: &World| StepStatus {
            id: world.id(),
            parent: world.parent(),
            program: world.description().program.clone(),
            ranks: world.info().layout.size(),
            nodes: world.info().layout.names().collect(),
            protocol: world.protocol(),
            state: world.state(),
            age: now - world.born(),
            waits: self.waits_of(worlds, world, now),
            problems: self.problems_of(spawns, world),
            processes: self.processes_of(world),
        };
        let host = |(host, load): (&Host, u32)| HostStatus {
            name: host.name.clone(),
            slots: host.slots,
            cpus_per_slot: host.needs.cpus,
            load: load * slots.find(&host.name).map_or(1, |index| slots.width(index)),
        };
        let lasting = directory.names().filter(|(_, lifetime)| *lifetime == Lifetime::Step);
        let names = lasting.map(|(name, _)| (shown(&name.key), name.publisher.world));
        Status {
            steps: worlds.iter().map(step).collect(),
            hosts: slots.iter().map(host).collect(),
            spawns: spawns.status(now),
            names: names.filter(|&(_, world)| worlds.get(world).is_some()).collect(),
        }
    }

    /// Each rank of a world in turn.
    pub fn table_of(&self, world: &World) -> Vec<Process> {
        let (layout, tasks) = (&world.info().layout, self.tasks.get(&world.id()));
        let process = |rank| {
            let task = tasks.and_then(|tasks| tasks.get(&rank));
            Process {
                host: world.host(layout.node_of(rank).unwrap_or_default()),
                executable: task.map(|task| task.executable.clone()).unwrap_or_default(),
                pid: task.map_or(0, |task| task.pid),
            }
        };
        (0..layout.size()).map(process).collect()
    }

    fn processes_of(&self, world: &World) -> Vec<RankStatus> {
        let tasks = self.tasks.get(&world.id()).into_iter().flat_map(BTreeMap::values);
        let status = |&Task { rank, pid, ref cpus, .. }: &Task| {
            let node = world.host(world.info().layout.node_of(rank)?);
            Some(RankStatus {
                rank,
                pid,
                node,
                cpus: cpus.clone(),
                gpus: world.bindings().of(rank).gpus,
            })
        };
        tasks.filter_map(status).collect()
    }

    fn problems_of(&self, spawns: &Spawns, world: &World) -> Vec<String> {
        let id = world.id();
        let reported = self.problems.iter().filter(|(of, _)| *of == id);
        let mut problems: Vec<_> = reported.map(|(_, problem)| problem.clone()).collect();
        for (node, loss) in world.roster().losses() {
            if loss != Loss::Server || world.roster().is_orderly(node) {
                problems.push(world.describe_loss(node, loss));
            }
        }
        for NodeId { node, .. } in self.unanswered.iter().filter(|node| node.world == id) {
            problems.push(format!(
                "the node server of step {id} on {} does not answer: it is stopped, or its node \
                 is cut off",
                world.host(*node)
            ));
        }
        if world.launch_is_stopped {
            problems.push(format!("the srun of step {id} is stopped"));
        }
        for _ in spawns.stopped().filter(|&parent| parent == id) {
            problems.push(format!("the srun of a spawn of step {id} is stopped"));
        }
        problems
    }

    fn waits_of(&self, worlds: &Worlds, world: &World, now: Time) -> Vec<WaitStatus> {
        let mut waits = Vec::new();
        for (what, (arrived, age)) in &self.waits {
            if !arrived.iter().any(|proc| proc.world == world.id()) {
                continue;
            }
            let members = what.members.keys().filter_map(|&id| worlds.get(id));
            let missing = members.map(|member| (member.id(), self.missing(member, what, arrived)));
            let missing: Vec<_> = missing.filter(|(_, ranks)| !ranks.is_empty()).collect();
            if !missing.is_empty() {
                waits.push(WaitStatus { what: what.kind.to_string(), missing, age: *age });
            }
        }
        if let Some(silent) = self.silent.get(&world.id())
            && waits.is_empty()
            && world.needs_others()
        {
            let missing = vec![(world.id(), silent.iter().copied().collect())];
            waits.push(WaitStatus { what: "start-up".into(), missing, age: now - world.born() });
        }
        waits
    }

    /// The ranks of a world that a collective waits for.
    fn missing(&self, world: &World, what: &Collective, arrived: &BTreeSet<Proc>) -> Vec<u32> {
        let absent = |&rank: &u32| {
            let proc = Proc { world: world.id(), rank };
            what.includes(proc) && !arrived.contains(&proc)
        };
        let mut ranks: Vec<_> = (0..world.info().layout.size()).filter(absent).collect();
        // libpmix hides a node's ranks until all have entered. Those that have not even initialised
        // are then the ones to look at.
        if let Some(silent) = self.silent.get(&world.id())
            && world.protocol() == Some(Protocol::Pmix)
        {
            ranks.retain(|rank| silent.contains(rank));
        }
        ranks
    }
}

//! A family as `brood ps` shows it, with what each of its steps waits for.

use super::Family;
use super::member::Member;
use crate::model::{Collective, Lifetime, Proc, WorldId, shown};
use crate::wire::control::{State, Status, StepStatus, WaitStatus};
use crate::wire::link::Wait;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// What the nodes say that their ranks are doing.
#[derive(Default)]
pub struct Inspection {
    /// Who has entered each unfinished collective, and how long ago the first did.
    waits: BTreeMap<Collective, (BTreeSet<Proc>, Duration)>,
    /// The ranks that have not initialised, of each world that has any.
    silent: BTreeMap<WorldId, BTreeSet<u32>>,
}

impl Inspection {
    pub fn add(&mut self, world: WorldId, waits: Vec<Wait>, silent: Vec<u32>) {
        for wait in waits {
            let (arrived, age) = self.waits.entry(wait.what).or_default();
            arrived.extend(wait.arrived.into_iter().map(|rank| Proc { world, rank }));
            *age = wait.age.max(*age);
        }
        if !silent.is_empty() {
            self.silent.entry(world).or_default().extend(silent);
        }
    }
}

impl Family {
    pub(super) fn status(&self, inspection: &Inspection) -> Status {
        let step = |member: &Member| StepStatus {
            id: member.world.id,
            parent: member.parent,
            program: member.program.clone(),
            ranks: member.world.layout.size(),
            nodes: member.world.layout.names().collect(),
            protocol: member.protocol,
            state: state(member),
            age: self.now - member.born,
            waits: self.waits(member, inspection),
        };
        let lasting = self.names.iter().filter(|(_, lifetime)| *lifetime == Lifetime::Step);
        let names = lasting.map(|(name, _)| (shown(&name.key), name.publisher.world));
        Status {
            steps: self.worlds.values().map(step).collect(),
            hosts: self
                .slots
                .iter()
                .map(|(host, load)| (host.name.clone(), host.slots, load))
                .collect(),
            spawns: self.spawns.status(self.now),
            names: names.filter(|(_, world)| self.worlds.contains_key(world)).collect(),
        }
    }

    fn waits(&self, member: &Member, inspection: &Inspection) -> Vec<WaitStatus> {
        let id = member.world.id;
        let silent = inspection.silent.get(&id);
        let entered = inspection.waits.iter();
        let entered =
            entered.filter(|(_, (arrived, _))| arrived.iter().any(|proc| proc.world == id));
        let waits = entered.filter_map(|(what, (arrived, age))| {
            let own = what.members.keys().filter_map(|id| self.worlds.get(id));
            let missing = own.map(|other| {
                let world = other.world.id;
                let procs = (0..other.world.layout.size()).map(|rank| Proc { world, rank });
                let missing = procs.filter(|proc| what.includes(*proc) && !arrived.contains(proc));
                let mut ranks: Vec<_> = missing.map(|proc| proc.rank).collect();
                // libpmix hides a node's ranks until all have entered; those that have not even
                // initialised are then the ones to look at.
                let silent = inspection.silent.get(&world);
                if let Some(silent) = silent.filter(|_| other.is_pmix()) {
                    ranks.retain(|rank| silent.contains(rank));
                }
                (world, ranks)
            });
            let missing: Vec<_> = missing.filter(|(_, ranks)| !ranks.is_empty()).collect();
            (!missing.is_empty()).then(|| WaitStatus {
                what: what.kind.to_string(),
                missing,
                age: *age,
            })
        });
        let mut waits: Vec<_> = waits.collect();
        if let Some(silent) = silent.filter(|_| waits.is_empty() && member.is_needy()) {
            let missing = vec![(id, silent.iter().copied().collect())];
            waits.push(WaitStatus {
                what: "start-up".into(),
                missing,
                age: self.now - member.born,
            });
        }
        waits
    }
}

fn state(member: &Member) -> State {
    match member {
        _ if !member.is_running() => State::Ended,
        Member { ending: true, .. } => State::Ending,
        Member { frozen: true, .. } => State::Frozen,
        Member { suspended: true, .. } => State::Suspended,
        _ if member.is_starting() => State::Starting,
        _ => State::Running,
    }
}

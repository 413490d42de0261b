//! A spawn, from the request to the one answer.
//!
//! It is prepared, placed, launched as a step by a child `srun`, and answered when every rank has
//! exec'd its program, or at the first error or its deadline.

use super::{Action, Asker, Charter, Family, Launch};
use crate::engine::pending::Pending;
use crate::engine::placement::Demand;
use crate::model::{Exit, Failure, Layout, Programs, Reply, SpawnRequest, Time, Trace, WorldId};
use crate::wire::control::SpawnStatus;
use crate::wire::link::{Edge, Note};
use std::collections::BTreeMap;
use std::time::Duration;

/// How long the `srun` of a cancelled spawn may take to get its step. Killed sooner, it could
/// leave a step that never runs and never ends.
const CREATION_GRACE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Spawns {
    pending: Pending<Spawn>,
    /// Every child `srun` that runs, by the number of its spawn.
    sruns: BTreeMap<u64, Srun>,
}

struct Spawn {
    asker: Asker,
    programs: String,
    processes: u32,
    since: Time,
    state: State,
}

enum State {
    Preparing,
    /// Held while the parent is suspended, or about to be signalled.
    Ready(Box<SpawnRequest>, Vec<Demand>),
    /// With how many processes each command got, and how many it asked for.
    Launched(Vec<(u32, u32)>),
}

enum Srun {
    Creating(Box<Blueprint>),
    Running(WorldId),
}

/// A world that has no step yet.
struct Blueprint {
    name: String,
    spawned: Programs,
    awaited: bool,
    /// The slots that are kept for it.
    hosts: Vec<usize>,
    kill_at: Option<Time>,
}

impl Spawns {
    pub fn is_idle(&self) -> bool {
        self.pending.is_empty() && self.sruns.is_empty()
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.pending.next_deadline()
    }

    pub fn next_kill(&self) -> Option<Time> {
        self.blueprints().filter_map(|blueprint| blueprint.kill_at).min()
    }

    fn blueprints(&self) -> impl Iterator<Item = &Blueprint> {
        self.sruns.values().filter_map(|srun| match srun {
            Srun::Creating(blueprint) => Some(&**blueprint),
            Srun::Running(_) => None,
        })
    }

    /// The parent of each world that has been launched and has no step yet.
    pub fn creating(&self) -> impl Iterator<Item = WorldId> {
        self.blueprints().filter_map(|blueprint| Some(blueprint.spawned.parent?.world))
    }

    /// The parent of each spawn that may yet make a world.
    pub fn parents(&self) -> impl Iterator<Item = WorldId> {
        self.pending.iter().map(|(_, spawn)| spawn.asker.proc.world).chain(self.creating())
    }

    pub fn any_of(&self, parent: WorldId) -> bool {
        self.parents().any(|id| id == parent)
    }

    /// The number of the `srun` that runs a world.
    pub fn srun_of(&self, id: WorldId) -> Option<u64> {
        let runs = |srun: &Srun| matches!(srun, Srun::Running(world) if *world == id);
        self.sruns.iter().find(|(_, srun)| runs(srun)).map(|(&number, _)| number)
    }

    pub fn status(&self, now: Time) -> Vec<SpawnStatus> {
        let status = |(_, spawn): (_, &Spawn)| SpawnStatus {
            parent: spawn.asker.proc.world,
            program: spawn.programs.clone(),
            processes: spawn.processes,
            age: now - spawn.since,
        };
        self.pending.iter().map(status).collect()
    }
}

/// Why a child `srun` ended before its ranks ran.
pub(super) fn srun_failure(exit: Exit, complaints: &str) -> String {
    let lines = complaints.lines().map(|line| line.trim_start_matches("srun: "));
    let errors: Vec<_> = lines.map(|line| line.trim_start_matches("error: ")).take(3).collect();
    if errors.is_empty() { format!("srun {exit}") } else { errors.join("; ") }
}

impl Family {
    pub(super) fn spawn(&mut self, asker: Asker, request: Box<SpawnRequest>) {
        if self.worlds.get(&asker.proc.world).is_none_or(|parent| parent.ending) {
            return self.reply(asker, Reply::Failed(Failure::Shutdown));
        }
        let sizes = request.commands.iter().map(|c| u32::try_from(c.processes).unwrap_or(0));
        let spawn = Spawn {
            asker,
            programs: request.programs(),
            processes: sizes.fold(0, u32::saturating_add),
            since: self.now,
            state: State::Preparing,
        };
        let deadline = self.active_time() + self.settings.spawn_timeout;
        let spawn = self.spawns.pending.push(spawn, Some(deadline));
        self.actions.push_back(Action::Prepare { spawn, parent: asker.proc, request });
    }

    pub(super) fn prepared(
        &mut self,
        number: u64,
        outcome: Result<(SpawnRequest, Vec<Demand>), String>,
    ) {
        match (outcome, self.spawns.pending.get_mut(number)) {
            (Ok((request, demands)), Some(spawn)) => {
                spawn.state = State::Ready(request.into(), demands)
            }
            (Err(reason), _) => self.fail_spawn(number, Some(&reason)),
            (Ok(_), None) => {}
        }
    }

    pub(super) fn launch_ready(&mut self) {
        let ready = self.spawns.pending.iter().filter(|(_, spawn)| {
            matches!(spawn.state, State::Ready(..)) && !self.holds_spawns_of(spawn.asker.proc.world)
        });
        for number in ready.map(|(number, _)| number).collect::<Vec<_>>() {
            if let Err(reason) = self.launch(number) {
                self.fail_spawn(number, Some(&reason));
            }
        }
    }

    fn launch(&mut self, number: u64) -> Result<(), String> {
        let Some(spawn) = self.spawns.pending.get_mut(number) else { return Ok(()) };
        let State::Ready(request, demands) = std::mem::replace(&mut spawn.state, State::Preparing)
        else {
            return Ok(());
        };
        let parent = spawn.asker.proc;
        let home = self.worlds.get(&parent.world).and_then(|member| {
            member.nodes[member.world.layout.node_of(parent.rank)? as usize].host
        });
        let placed = self.slots.place(&demands, home.unwrap_or(0), self.settings.oversubscribe)?;
        let counts: Vec<_> = placed.iter().map(|hosts| hosts.len() as u32).collect();
        let asked = request.commands.iter().map(|command| command.processes as u32);
        spawn.state = State::Launched(counts.iter().copied().zip(asked).collect());

        let hosts = placed.concat();
        hosts.iter().for_each(|&host| self.slots.take(host, 1));
        let spawned = Programs::new(&request, &counts, Some(parent));
        let launch = Launch {
            name: request.name(),
            counts,
            hosts: hosts.iter().map(|&host| self.slots.host(host).name.clone()).collect(),
            component: self.slots.host(hosts[0]).component,
            environment: request.environment.clone(),
        };
        if self.settings.trace != Trace::Off {
            let text = format!("placed {} on {}", spawn.programs, launch.hosts.join(","));
            let note = Note { micros: None, proc: parent, edge: Edge::Moment, text };
            self.actions.push_back(Action::Trace(note));
        }
        let (name, awaited) = (launch.name.clone(), request.parent_waits());
        let blueprint = Blueprint { name, spawned, awaited, hosts, kill_at: None };
        self.spawns.sruns.insert(number, Srun::Creating(blueprint.into()));
        self.actions.push_back(Action::Launch { spawn: number, parent, launch });
        Ok(())
    }

    pub(super) fn created(&mut self, number: u64, step: u32, layout: Layout) {
        let id = WorldId { job: self.root.job, number: step };
        let Some(Srun::Creating(blueprint)) = self.spawns.sruns.insert(number, Srun::Running(id))
        else {
            return;
        };
        let Blueprint { name, spawned, awaited, hosts, .. } = *blueprint;
        hosts.iter().for_each(|&host| self.slots.give_back(host, 1));
        let wanted = self.spawns.pending.get(number).is_some();
        let charter = Charter { program: name, apps: spawned.apps(), spawned: Some(spawned) };
        let member = self.add_world(id, layout, charter);
        (member.spawn, member.awaited) = (wanted.then_some(number), awaited);
        if !wanted {
            self.end_world(id, None);
        }
    }

    pub(super) fn srun_ended(&mut self, number: u64, exit: Exit, complaints: String) {
        match self.spawns.sruns.remove(&number) {
            Some(Srun::Running(id)) => self.step_ended(id, exit, complaints),
            Some(Srun::Creating(blueprint)) => {
                blueprint.hosts.iter().for_each(|&host| self.slots.give_back(host, 1));
                self.fail_spawn(number, Some(&srun_failure(exit, &complaints)));
            }
            None => {}
        }
    }

    /// Every rank of a world runs its program.
    pub(super) fn started(&mut self, id: WorldId) {
        let Some(member) = self.worlds.get_mut(&id).filter(|member| !member.ending) else { return };
        if id == self.root {
            return self.actions.push_back(Action::Started(Ok(())));
        }
        let spawn = member.spawn.take().and_then(|number| self.spawns.pending.remove(number));
        if let Some(Spawn { asker, state: State::Launched(started), .. }) = spawn {
            self.connect(asker.proc.world, id, true);
            self.introduce(asker.link, id);
            self.reply(asker, Reply::Spawned { world: id, started });
        }
    }

    /// A spawned world will never run whole.
    pub(super) fn not_started(&mut self, id: WorldId, reason: String) {
        match self.worlds.get(&id).and_then(|member| member.spawn) {
            Some(number) => self.fail_spawn(number, Some(&reason)),
            None => {
                self.actions.push_back(Action::Started(Err(reason)));
                self.failures.note_status(127, true);
                self.end_world(id, None);
            }
        }
    }

    /// Cancels the spawns of a world that is ending, and the one that is making it.
    pub(super) fn cancel_spawns(&mut self, id: WorldId) {
        let own = self.spawns.pending.iter().filter(|(_, spawn)| spawn.asker.proc.world == id);
        let making = self.worlds.get(&id).and_then(|member| member.spawn);
        for number in own.map(|(number, _)| number).chain(making).collect::<Vec<_>>() {
            self.fail_spawn(number, None);
        }
    }

    fn fail_spawn(&mut self, number: u64, reason: Option<&str>) {
        if let Some(spawn) = self.spawns.pending.remove(number) {
            self.undo_spawn(number, &spawn, reason);
        }
    }

    fn undo_spawn(&mut self, number: u64, spawn: &Spawn, reason: Option<&str>) {
        if let Some(reason) = reason {
            let what = if spawn.programs.is_empty() { "a program" } else { &spawn.programs };
            self.actions.push_back(Action::Say(format!("cannot spawn {what}: {reason}")));
        }
        self.reply(spawn.asker, Reply::Failed(Failure::NotSpawned));
        match self.spawns.sruns.get_mut(&number) {
            Some(Srun::Creating(blueprint)) => blueprint.kill_at = Some(self.now + CREATION_GRACE),
            Some(&mut Srun::Running(id)) => self.end_world(id, None),
            None => {}
        }
    }

    pub(super) fn expire_spawns(&mut self) {
        while let Some((number, spawn)) = self.spawns.pending.expire(self.active_time()) {
            let stage = match self.spawns.sruns.get(&number) {
                None => "it was not ready to launch",
                Some(Srun::Creating(_)) => "Slurm's controller did not create its step",
                Some(Srun::Running(_)) => "its processes did not start",
            };
            let seconds = self.settings.spawn_timeout.as_secs_f64();
            let reason = format!("{stage} within {seconds} s (BROOD_SPAWN_TIMEOUT)");
            self.undo_spawn(number, &spawn, Some(&reason));
        }
        for (&spawn, srun) in &mut self.spawns.sruns {
            if let Srun::Creating(blueprint) = srun
                && blueprint.kill_at.take_if(|time| *time <= self.now).is_some()
            {
                self.actions.push_back(Action::KillSrun { spawn });
            }
        }
    }
}

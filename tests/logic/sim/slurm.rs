//! Stands in for the controller, for each `srun`, and so for the launcher.

use super::net::{Delivery, FIRST_HUB_PORT, LOCAL};
use super::{Actor, KEY, Sim, step};
use slurm_brood::engine::forks;
use slurm_brood::engine::hub::Event;
use slurm_brood::engine::launch::{Command, JobState, LaunchEnd, Report, SpawnId, Stop};
use slurm_brood::launch::prepare;
use slurm_brood::model::*;
use slurm_brood::wire::link::NodeId;
use slurm_brood::wire::local::Origin;
use slurm_brood::wire::pool::ToPool;
use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

/// How long an `srun` that has found its job suspended sleeps before it tries again.
const RETRY_SECONDS: u64 = 130;

/// How long an `srun` whose step is cancelled waits for the nodes.
const ABORT_SECONDS: u64 = 32;

#[derive(Default)]
pub struct Slurm {
    /// The nodes that the job has.
    pub hosts: Vec<Host>,
    /// Why the job is ending.
    pub ending: Option<String>,
    /// While set, child steps are not created.
    pub stalls: bool,
    /// While set, no question is answered, and no step is cancelled.
    pub is_down: bool,
    /// The hosts of each child step.
    pub launches: Vec<Vec<String>>,
    suspended: bool,
    steps: BTreeMap<WorldId, Step>,
    /// The child sruns that have no step yet, each with its hosts.
    pending: BTreeMap<Srun, Vec<String>>,
    /// Those whose control socket has closed.
    dismissed: BTreeSet<Srun>,
}

/// A hub, and one of its spawns.
type Srun = (usize, SpawnId);

struct Step {
    hub: usize,
    spawn: Option<SpawnId>,
    layout: Layout,
    /// The nodes that have told `srun` of all their tasks' ends.
    done: BTreeSet<u32>,
    status: u8,
    srun: SrunState,
}

#[derive(Clone, Copy, PartialEq)]
enum SrunState {
    Running,
    Stopped,
    Ended,
}

impl Sim {
    pub fn is_step(&self, world: WorldId) -> bool {
        self.slurm.steps.contains_key(&world)
    }

    pub(super) fn is_spawned(&self, world: WorldId) -> bool {
        self.slurm.steps.get(&world).is_some_and(|step| step.spawn.is_some())
    }

    pub(super) fn host_names(&self) -> Vec<String> {
        self.slurm.hosts.iter().map(|host| host.name.clone()).collect()
    }

    /// How many ranks of steps each node has that have not ended.
    pub fn load(&self) -> BTreeMap<String, u32> {
        let mut load = BTreeMap::new();
        for (&world, Step { layout, .. }) in &self.slurm.steps {
            for rank in (0..layout.size()).filter(|&rank| self.has_process(Proc { world, rank })) {
                *load.entry(layout.name(layout.node_of(rank).unwrap())).or_default() += 1;
            }
        }
        load
    }

    pub fn is_running(&self, world: WorldId) -> bool {
        self.slurm.steps[&world].srun != SrunState::Ended
    }

    /// How many child sruns there are.
    pub fn child_sruns(&self) -> usize {
        let children = self.slurm.steps.values().filter(|step| step.spawn.is_some());
        children.filter(|step| step.srun != SrunState::Ended).count() + self.slurm.pending.len()
    }

    /// As `scancel` does: to its step, or else to the keepers'.
    pub fn cancel(&mut self, world: WorldId) {
        let Some(step) = self.slurm.steps.get(&world) else { return self.cancel_keepers() };
        for node in 0..step.layout.nodes() {
            self.cancel_node(self.server_at[&NodeId { world, node }]);
        }
    }

    /// The same by the user. The controller tells the step's `srun`, which then waits only so long.
    pub fn scancel(&mut self, world: WorldId) {
        self.cancel(world);
        if self.is_step(world) && !self.is_spawned(world) {
            self.after(ABORT_SECONDS, move |sim| sim.end_srun(world, Exit::Code(137)));
        }
    }

    pub fn unstall(&mut self) {
        self.slurm.stalls = false;
        for srun in self.slurm.pending.keys().copied().collect::<Vec<_>>() {
            self.try_to_create(srun);
        }
        self.settle();
    }

    /// As `scontrol suspend` and `resume` do.
    pub fn suspend_job(&mut self, suspended: bool) {
        self.slurm.suspended = suspended;
        self.suspend_nodes(suspended);
    }

    pub fn kill_srun(&mut self, world: WorldId) {
        self.end_srun(world, Exit::Signal(9));
    }

    pub fn stop_srun(&mut self, world: WorldId, stopped: bool) {
        let step = self.slurm.steps.get_mut(&world).unwrap();
        let state = if stopped { SrunState::Stopped } else { SrunState::Running };
        if let Some(spawn) = step.spawn.filter(|_| ![state, SrunState::Ended].contains(&step.srun))
        {
            step.srun = state;
            let hub = step.hub;
            self.report(hub, Report::Stopped { spawn, stopped });
            self.check_step(world);
        }
    }

    pub(super) fn create_step(
        &mut self,
        hub: usize,
        spawn: Option<SpawnId>,
        layout: Layout,
    ) -> WorldId {
        // A run's first world has the id of its hub.
        let root = self.hubs.get(hub).map(|&(id, _)| id).filter(|&id| !self.is_step(id));
        let (id, done) = (root.unwrap_or(step(self.slurm.steps.len() as u32)), BTreeSet::new());
        let srun = SrunState::Running;
        let step = Step { hub, spawn, layout, done, status: 0, srun };
        self.slurm.steps.insert(id, step);
        id
    }

    pub(super) fn is_suspended(&self) -> bool {
        self.slurm.suspended
    }

    pub(super) fn step_status(&self, world: WorldId) -> u8 {
        self.slurm.steps.get(&world).map_or(self.singleton_status, |step| step.status)
    }

    pub(super) fn note_exit(&mut self, world: WorldId, exit: Exit) {
        self.slurm
            .steps
            .entry(world)
            .and_modify(|step| step.status = step.status.max(exit.status()));
    }

    pub(super) fn node_is_done(&mut self, NodeId { world, node }: NodeId) {
        self.slurm.steps.entry(world).and_modify(|step| _ = step.done.insert(node));
        self.check_step(world);
    }

    /// The hub's `srun` has exited, which its children notice.
    pub(super) fn orphan_sruns(&mut self, hub: usize) {
        let own = self.slurm.steps.values().filter(|step| step.hub == hub);
        for spawn in own.filter_map(|step| step.spawn).collect::<Vec<_>>() {
            self.stop_launch((hub, spawn), Stop::Terminate);
        }
    }

    pub(super) fn obey(&mut self, hub: usize, command: Command) {
        let forks = hub == 0 && self.forking.engine.is_some();
        match command {
            Command::Start { spawn, launch } if forks => self.fork(spawn, *launch),
            Command::Stop { spawn, how } if forks => {
                self.tell_forks(forks::Event::Stop(spawn, how))
            }
            Command::Hasten { spawn } if forks => self.tell_forks(forks::Event::Hasten(spawn)),
            Command::Cancel(world) if !self.is_step(world) => {
                self.tell_forks(forks::Event::Cancel(world))
            }
            Command::Prepare { spawn, request, .. } => {
                let demands = prepare::demands(&request, &|_| None);
                self.report(
                    hub,
                    Report::Prepared { spawn, outcome: demands.map(|d| (*request, d)) },
                );
            }
            Command::Start { spawn, launch } => {
                self.slurm.dismissed.remove(&(hub, spawn));
                self.slurm.pending.insert((hub, spawn), launch.hosts);
                self.at_controller(move |sim| sim.try_to_create((hub, spawn)));
            }
            Command::Stop { spawn, how } => self.stop_launch((hub, spawn), how),
            Command::Hasten { spawn } => {
                self.step_of((hub, spawn)).into_iter().for_each(|id| self.stop_srun(id, false));
            }
            Command::Cancel(_) | Command::CheckJob if self.slurm.is_down => {}
            Command::Cancel(world) => self.at_controller(move |sim| sim.cancel(world)),
            Command::CheckJob => {
                let state = match &self.slurm.ending {
                    Some(why) => JobState::Ending(why.clone()),
                    None if self.slurm.suspended => JobState::Suspended,
                    None => JobState::Running(self.slurm.hosts.clone()),
                };
                self.report(hub, Report::Job(Ok(state)));
            }
            Command::EnterPool(invitation) => self.enter_pool(hub, invitation.is_none()),
            Command::TellPool(update) => self.tell_pool(hub, ToPool::Update(update)),
            Command::Resolve(host) => self.report(hub, Report::Resolved(host, None)),
            Command::FindHubs { known, .. } => {
                let others = (0..self.hubs.len()).filter(|index| {
                    !known.contains(&self.hubs[*index].0) && !self.verdicts.contains_key(index)
                });
                let place =
                    |index| ((Ipv4Addr::LOCALHOST, FIRST_HUB_PORT + index as u16).into(), KEY);
                self.report(hub, Report::Hubs(Some(others.map(place).collect())));
            }
        }
    }

    fn try_to_create(&mut self, srun @ (hub, spawn): Srun) {
        if self.slurm.suspended && self.slurm.pending.contains_key(&srun) {
            return self.after(RETRY_SECONDS, move |sim| sim.try_to_create(srun));
        }
        if self.slurm.stalls {
            return;
        }
        let Some(hosts) = self.slurm.pending.remove(&srun) else { return };
        let gone = |name: &String| self.slurm.hosts.iter().all(|host| host.name != *name);
        if self.slurm.dismissed.contains(&srun) || hosts.iter().any(gone) {
            let complaints = "Requested node configuration is not available".into();
            let end = LaunchEnd { exit: Exit::Code(1), complaints };
            return self.report(hub, Report::Ended { spawn, end });
        }
        let names: Vec<_> = hosts.iter().cloned().collect::<BTreeSet<_>>().into_iter().collect();
        let nodes: Vec<_> =
            hosts.iter().map(|host| names.binary_search(host).unwrap() as u32).collect();
        let layout = Layout::new(&names, &nodes);
        let world = self.create_step(hub, Some(spawn), layout.clone());
        self.slurm.launches.push(hosts);
        self.report(hub, Report::Created { spawn, world, layout: layout.clone() });
        self.start_servers(hub, world, &layout, Origin::Stepd);
    }

    fn stop_launch(&mut self, srun @ (hub, spawn): Srun, how: Stop) {
        self.slurm.dismissed.insert(srun);
        match (self.step_of(srun), how) {
            (Some(world), Stop::Kill) => self.kill_srun(world),
            (Some(world), _) => {
                self.stop_srun(world, false);
                // The controller signals no step of a job that is ending.
                if self.slurm.ending.is_none() {
                    self.cancel(world);
                }
                // It gives up on the nodes that do not answer.
                self.after(ABORT_SECONDS, move |sim| sim.end_srun(world, Exit::Code(137)));
            }
            (None, Stop::Ask) => {}
            (None, _) => {
                if self.slurm.pending.remove(&srun).is_some() {
                    self.report(hub, Report::Ended { spawn, end: LaunchEnd::quiet(Exit::Code(1)) });
                }
            }
        }
    }

    fn step_of(&self, (hub, spawn): Srun) -> Option<WorldId> {
        let mut live = self.slurm.steps.iter().filter(|(_, step)| step.srun != SrunState::Ended);
        live.find(|(_, step)| (step.hub, step.spawn) == (hub, Some(spawn))).map(|(&id, _)| id)
    }

    fn check_step(&mut self, world: WorldId) {
        let step = &self.slurm.steps[&world];
        if step.srun == SrunState::Running && step.done.len() == step.layout.nodes() as usize {
            self.end_srun(world, Exit::Code(step.status));
        }
    }

    fn end_srun(&mut self, world: WorldId, exit: Exit) {
        let step = self.slurm.steps.get_mut(&world).unwrap();
        if std::mem::replace(&mut step.srun, SrunState::Ended) != SrunState::Ended {
            let child =
                |spawn| Event::Launcher(Report::Ended { spawn, end: LaunchEnd::quiet(exit) });
            let event = step.spawn.map_or(Event::RootEnded { wait: None }, child);
            self.net.push((Actor::Hub(step.hub), LOCAL), Delivery::ToHub(event));
        }
    }

    pub(super) fn report(&mut self, hub: usize, report: Report) {
        self.net.push((Actor::Hub(hub), LOCAL), Delivery::ToHub(Event::Launcher(report)));
    }

    pub(super) fn at_controller(&mut self, happening: impl FnOnce(&mut Self) + 'static) {
        self.net.push((Actor::Client, LOCAL), Delivery::Later(Box::new(happening)));
    }
}

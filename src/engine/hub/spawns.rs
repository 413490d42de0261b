//! The queue of spawns, from each request to its one answer, and on to the end of its launch.
//!
//! ```text
//! Queued ─▶ Preparing ─▶ Ready ─▶ Launching ─▶ Starting ─▶ Running
//!                          ▲         │
//!                          └─────────┴─ Restarting or Checking, if the job has changed meanwhile
//! ```
//!
//! A spawn that fails while its launch has no world goes to Stopping. The hub and the C API both
//! drive this queue; `R` is whatever they need to answer a request.

use super::Action;
use super::context::{Context, Timer};
use super::job::Job;
use super::world::Description;
use crate::engine::binding::Width;
use crate::engine::launch::{Command, LaunchEnd, SpawnId, Stop};
use crate::engine::mapping;
use crate::engine::placement::{Demand, Held, Placement, Slots};
use crate::model::{Layout, OnFailure, Proc, Programs, SpawnRequest, Time, WorldId, limits};
use crate::wire::control::SpawnStatus;
use crate::wire::link::{Edge, Note};
use crate::wire::local::Origin;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

/// A launch that takes this long to get its world may be waiting for a suspended job.
const SLOW_LAUNCH: Duration = Duration::from_secs(1);

/// How long a spawn that may not oversubscribe waits for slots. A parent can learn of a rank's end
/// from its sockets, before that rank's node has reported it.
const SLOT_TIME: Duration = Duration::from_secs(2);

/// How long a launch that has failed waits to hear whether the job has changed.
const CHECK_TIME: Duration = Duration::from_secs(5);

/// How long a launch has to end when it is asked to, and then when it is terminated. One that is
/// killed between getting its step and starting it leaves a step that never ends.
const ASK_TIME: Duration = Duration::from_secs(2);
const TERMINATE_TIME: Duration = Duration::from_secs(8);

pub struct Spawns<R> {
    rules: Rules,
    spawns: BTreeMap<SpawnId, Spawn<R>>,
    last: SpawnId,
    outcomes: VecDeque<Outcome<R>>,
}

pub struct Rules {
    /// Absent for no limit.
    pub timeout: Option<Duration>,
    pub oversubscribe: bool,
    pub trace: bool,
    pub on_failure: OnFailure,
    pub descriptors: Descriptors,
}

impl Rules {
    fn on_failure_of(&self, request: &SpawnRequest) -> OnFailure {
        request.on_failure().ok().flatten().unwrap_or(self.on_failure)
    }
}

/// The limit on this process's open files, and how many of them spawned worlds may take.
#[derive(Clone, Copy)]
pub struct Descriptors {
    pub limit: u64,
    pub spare: u64,
    /// What a world takes, beside one for each of its nodes.
    pub per_world: u64,
}

impl Descriptors {
    pub const UNLIMITED: Self = Self { limit: u64::MAX, spare: u64::MAX, per_world: 0 };
}

struct Spawn<R> {
    /// Absent once it has been answered.
    requester: Option<R>,
    parent: Option<Proc>,
    /// The programs, for messages.
    label: String,
    processes: u32,
    since: Time,
    stage: Stage,
    /// How its parent is bound.
    width: Option<Width>,
    held: Held,
    descriptors: u64,
    /// Whether a signal has stopped its launch.
    stopped: bool,
    /// Whether it has found too few slots free, and so begun to wait for them.
    lacked_slots: bool,
}

enum Stage {
    Queued(Box<SpawnRequest>),
    /// The site's policy sees it, and its host files are read.
    Preparing,
    /// It waits for its turn, for slots, or for its parent to be resumed.
    Ready(Order),
    Launching {
        order: Order,
        programs: Programs,
        slow: bool,
        /// Whether the job has been suspended since the launch began.
        interrupted: bool,
    },
    /// Its launch is being stopped, to be made again.
    Restarting(Order, Stop),
    /// Its launch has failed, or cannot be made, perhaps because the job has changed.
    Checking(Order, Option<LaunchEnd>),
    /// With how many processes each command got, and how many it asked for.
    Starting(WorldId, Vec<(u32, u32)>),
    Running(WorldId),
    Stopping(Stop),
}

/// A request that has been prepared.
struct Order {
    request: Box<SpawnRequest>,
    demands: Vec<Demand>,
}

/// What the driver of the queue must act on.
pub enum Outcome<R> {
    Created {
        world: WorldId,
        layout: Layout,
        description: Description,
    },
    Started {
        requester: R,
        world: WorldId,
        started: Vec<(u32, u32)>,
    },
    /// If it has a `world`, that must be ended.
    Failed {
        requester: R,
        label: String,
        why: Why,
        world: Option<WorldId>,
    },
    LaunchEnded {
        world: Option<WorldId>,
        end: LaunchEnd,
    },
}

/// Why a spawn has failed.
pub enum Why {
    Refused(String),
    LaunchEnded(LaunchEnd),
    /// With what had not happened by the deadline.
    Late(&'static str),
    /// For a reason that the user is told apart.
    Cancelled,
}

impl<R> Spawns<R> {
    pub fn new(rules: Rules) -> Self {
        Self { rules, spawns: BTreeMap::new(), last: 0, outcomes: VecDeque::new() }
    }

    pub fn next_outcome(&mut self) -> Option<Outcome<R>> {
        self.outcomes.pop_front()
    }

    /// Enqueues a request, with its `demands` if it has been prepared already.
    pub fn submit(
        &mut self,
        cx: &mut Context,
        (requester, parent): (R, Option<Proc>),
        request: Box<SpawnRequest>,
        demands: Option<Vec<Demand>>,
        width: Option<Width>,
    ) -> SpawnId {
        self.last += 1;
        let spawn = Spawn {
            requester: Some(requester),
            parent,
            label: request.programs(),
            processes: request.processes(),
            since: cx.now(),
            stage: match demands {
                Some(demands) => Stage::Ready(Order { request, demands }),
                None => Stage::Queued(request),
            },
            width,
            held: Held::default(),
            descriptors: 0,
            stopped: false,
            lacked_slots: false,
        };
        self.spawns.insert(self.last, spawn);
        if let Some(timeout) = self.rules.timeout {
            cx.timers.set(Timer::Spawn(self.last), timeout);
        }
        self.last
    }

    /// Moves on every spawn that can. `home` gives the host of a spawn's parent, or nothing if its
    /// spawns are to be held.
    pub fn advance(
        &mut self,
        cx: &mut Context,
        (job, slots): (&mut Job, &mut Slots),
        home: impl Fn(Option<Proc>) -> Option<usize>,
    ) {
        let count = |wanted: fn(&Stage) -> bool| {
            self.spawns.values().filter(|spawn| wanted(&spawn.stage)).count()
        };
        let mut preparing = count(|stage| matches!(stage, Stage::Preparing));
        let mut launching = count(|s| matches!(s, Stage::Launching { .. } | Stage::Starting(..)));
        let unanswered = self.spawns.iter().filter(|(_, spawn)| spawn.requester.is_some());
        for id in unanswered.map(|(&id, _)| id).collect::<Vec<_>>() {
            if !job.is_being_asked() {
                self.finish_check(cx, (job, slots), id);
            }
            let Some(spawn) = self.spawns.get_mut(&id) else { continue };
            spawn.stage = match spawn.take_stage() {
                Stage::Queued(request) if preparing < limits::SPAWNS_AT_ONCE => {
                    preparing += 1;
                    cx.command(Command::Prepare { spawn: id, parent: spawn.parent, request });
                    Stage::Preparing
                }
                Stage::Ready(order) if !slots.are_known() => {
                    job.ask(cx);
                    Stage::Checking(order, None)
                }
                Stage::Ready(order) if launching < limits::SPAWNS_AT_ONCE => {
                    match home(spawn.parent).filter(|_| !job.is_suspended()) {
                        Some(home) => {
                            launching += usize::from(self.launch(cx, slots, id, order, home));
                            continue;
                        }
                        None => Stage::Ready(order),
                    }
                }
                // In a suspended job `srun` sleeps for a minute or more before it tries again.
                Stage::Launching { order, slow: true, interrupted, .. }
                    if interrupted || job.is_suspended() =>
                {
                    Stage::Restarting(order, stop(cx, id, Stop::Terminate))
                }
                stage => stage,
            };
        }
    }

    /// Whether it could be launched.
    fn launch(
        &mut self,
        cx: &mut Context,
        slots: &mut Slots,
        id: SpawnId,
        order: Order,
        home: usize,
    ) -> bool {
        let placed = slots.place(&order.demands, home, self.rules.oversubscribe);
        let lacks_slots = placed.is_err() && slots.place(&order.demands, home, true).is_ok();
        if let Some(spawn) = self.spawns.get_mut(&id).filter(|_| lacks_slots) {
            if !std::mem::replace(&mut spawn.lacked_slots, true) {
                cx.timers.set(Timer::Stage(id), SLOT_TIME);
            }
            if cx.timers.is_set(Timer::Stage(id)) {
                spawn.stage = Stage::Ready(order);
                return false;
            }
        }
        let admitted = placed.and_then(|placed| Ok((self.descriptors_for(&placed)?, placed)));
        let (descriptors, placed) = match admitted {
            Ok(admitted) => admitted,
            Err(reason) => {
                self.fail(cx, slots, id, Why::Refused(reason));
                return false;
            }
        };
        let Some(spawn) = self.spawns.get_mut(&id) else { return false };
        let mut launch = slots.launch(&order.request, &placed, spawn.parent);
        (spawn.held, spawn.descriptors) = (slots.hold(&placed), descriptors);
        launch.gpus.clone_from(&spawn.held.gpus);
        launch.continues = self.rules.on_failure_of(&order.request) == OnFailure::Continue;
        if let (true, Some(proc)) = (self.rules.trace, spawn.parent) {
            let mut text = format!("placed {} on {}", spawn.label, launch.hosts.join(","));
            let ignored =
                BTreeSet::from_iter(order.request.commands.iter().flat_map(mapping::ignored));
            if !ignored.is_empty() {
                text += &format!(", ignoring {}", Vec::from_iter(ignored).join(" "));
            }
            cx.act(Action::Trace(Note { micros: None, proc, edge: Edge::Moment, text }));
        }
        let programs = launch.programs.clone();
        spawn.stage = Stage::Launching { order, programs, slow: false, interrupted: false };
        cx.timers.set(Timer::Stage(id), SLOW_LAUNCH);
        cx.command(Command::Start { spawn: id, launch: Box::new(launch) });
        true
    }

    /// The descriptors that a world on these hosts takes, if that many are left.
    fn descriptors_for(&self, placed: &Placement) -> Result<u64, String> {
        let nodes: BTreeSet<_> = placed.hosts.iter().collect();
        let Descriptors { limit, spare, per_world } = self.rules.descriptors;
        let needed = per_world + nodes.len() as u64;
        let used: u64 = self.spawns.values().map(|spawn| spawn.descriptors).sum();

        if used + needed > spare {
            return Err(format!(
                "the limit of {limit} open files leaves no room for another world: raise `ulimit \
                 -Hn` where srun or `brood run` runs, or let some children end first"
            ));
        }
        Ok(needed)
    }

    /// Tries a spawn again if the job has changed under it, and otherwise fails it.
    fn finish_check(&mut self, cx: &mut Context, (job, slots): (&Job, &mut Slots), id: SpawnId) {
        let Some(spawn) = self.spawns.get_mut(&id) else { return };
        let (order, end) = match spawn.take_stage() {
            Stage::Checking(order, end) => (order, end),
            stage => return spawn.stage = stage,
        };
        cx.timers.cancel(Timer::Stage(id));
        let changed =
            job.is_suspended() || spawn.held.hosts.iter().any(|&host| slots.has_left(host));
        spawn.release(slots);
        let why = match end {
            Some(end) if !changed => Why::LaunchEnded(end),
            None if !slots.are_known() && job.is_suspended() => {
                return spawn.stage = Stage::Checking(order, None);
            }
            None if !slots.are_known() => {
                let error = job.error().or(job.ending()).unwrap_or_default();
                Why::Refused(format!("the job's nodes cannot be read: {error}"))
            }
            _ => return spawn.stage = Stage::Ready(order),
        };
        self.fail(cx, slots, id, why);
    }

    pub fn prepared(
        &mut self,
        cx: &mut Context,
        slots: &mut Slots,
        id: SpawnId,
        outcome: Result<(SpawnRequest, Vec<Demand>), String>,
    ) {
        match (self.spawns.get_mut(&id), outcome) {
            (Some(spawn), Ok((request, demands))) => {
                spawn.stage = Stage::Ready(Order { request: Box::new(request), demands });
            }
            (_, Err(reason)) => self.fail(cx, slots, id, Why::Refused(reason)),
            (None, Ok(_)) => {}
        }
    }

    /// The world of a launch that is being stopped is never taken in, and runs no program.
    pub fn created(
        &mut self,
        cx: &mut Context,
        slots: &mut Slots,
        id: SpawnId,
        (world, layout): (WorldId, Layout),
    ) {
        let Some(spawn) = self.spawns.get_mut(&id) else { return };
        let (request, programs) = match spawn.take_stage() {
            Stage::Launching { order, programs, .. } => (order.request, programs),
            stage => return spawn.stage = stage,
        };
        cx.timers.cancel(Timer::Stage(id));
        let held = std::mem::take(&mut spawn.held);
        slots.release(&held);
        let counts = programs.programs.iter().map(|&(count, _)| count);
        let asked = request.commands.iter().map(|command| command.processes as u32);
        spawn.stage = Stage::Starting(world, counts.zip(asked).collect());
        let description = Description {
            program: request.name(),
            apps: programs.apps().into(),
            spawned: Some(Arc::new(programs)),
            origin: if world.fork > 0 { Origin::Keeper } else { Origin::Stepd },
            spawn: Some(id),
            awaited: request.parent_waits(),
            port: request.port(),
            on_failure: self.rules.on_failure_of(&request),
            // A world is bound in one way, which the first command to name one decides.
            width: request.commands.iter().find_map(mapping::width).unwrap_or(spawn.width),
            gpus: held.gpus,
        };
        self.outcomes.push_back(Outcome::Created { world, layout, description });
    }

    /// Every rank of the spawn's world runs its program.
    pub fn started(&mut self, cx: &mut Context, id: SpawnId) {
        let Some(spawn) = self.spawns.get_mut(&id) else { return };
        if let Stage::Starting(world, started) = &mut spawn.stage
            && let Some(requester) = spawn.requester.take()
        {
            let (world, started) = (*world, std::mem::take(started));
            spawn.stage = Stage::Running(world);
            cx.timers.cancel(Timer::Spawn(id));
            self.outcomes.push_back(Outcome::Started { requester, world, started });
        }
    }

    /// A spawn whose world is still starting stays unanswered, as that world's last messages may be
    /// on their way.
    pub fn launch_ended(
        &mut self,
        cx: &mut Context,
        (job, slots): (&mut Job, &mut Slots),
        id: SpawnId,
        end: LaunchEnd,
    ) {
        let Some(spawn) = self.spawns.get_mut(&id) else { return };
        cx.timers.cancel(Timer::Stage(id));
        let world = spawn.world();
        match spawn.take_stage() {
            Stage::Launching { order, .. } => {
                spawn.stage = Stage::Checking(order, Some(end.clone()));
                cx.timers.set(Timer::Stage(id), CHECK_TIME);
                job.ask(cx);
            }
            Stage::Restarting(order, _) => {
                spawn.release(slots);
                spawn.stage = Stage::Ready(order);
            }
            stage if world.is_some() => spawn.stage = stage,
            _ => self.remove(slots, id),
        }
        self.outcomes.push_back(Outcome::LaunchEnded { world, end });
    }

    /// Forgets a spawn that has been answered, and whose launch has ended.
    pub fn remove(&mut self, slots: &mut Slots, id: SpawnId) {
        if let Some(mut spawn) = self.spawns.remove(&id) {
            spawn.release(slots);
        }
    }

    /// Answers a spawn with a failure, unless it has been answered.
    pub fn fail(&mut self, cx: &mut Context, slots: &mut Slots, id: SpawnId, why: Why) {
        let Some(spawn) = self.spawns.get_mut(&id) else { return };
        let Some(requester) = spawn.requester.take() else { return };
        cx.timers.cancel(Timer::Spawn(id));
        let (label, world) = (spawn.label.clone(), spawn.world());
        match (spawn.take_stage(), world) {
            (_, Some(world)) => spawn.stage = Stage::Running(world),
            (Stage::Launching { .. }, _) => spawn.stage = Stage::Stopping(stop(cx, id, Stop::Ask)),
            (Stage::Restarting(_, how), _) => spawn.stage = Stage::Stopping(how),
            _ => {
                cx.timers.cancel(Timer::Stage(id));
                self.remove(slots, id);
            }
        }
        self.outcomes.push_back(Outcome::Failed { requester, label, why, world });
    }

    /// Cancels the spawns of a world that is ending.
    pub fn cancel_all_of(&mut self, cx: &mut Context, slots: &mut Slots, parent: WorldId) {
        let own = self.spawns.iter().filter(|(_, spawn)| spawn.parent_world() == Some(parent));
        for id in own.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.fail(cx, slots, id, Why::Cancelled);
        }
    }

    /// Ends the launch of a world that is not this hub's to kill.
    pub fn stop(&mut self, cx: &mut Context, id: SpawnId) {
        if let Some(spawn) = self.spawns.get_mut(&id)
            && let Stage::Running(_) = spawn.stage
        {
            spawn.stage = Stage::Stopping(stop(cx, id, Stop::Ask));
        }
    }

    /// A node has seen the job suspended or resumed.
    pub fn note_suspension(&mut self) {
        for spawn in self.spawns.values_mut() {
            if let Stage::Launching { interrupted, .. } = &mut spawn.stage {
                *interrupted = true;
            }
        }
    }

    pub fn set_stopped(&mut self, id: SpawnId, stopped: bool) {
        if let Some(spawn) = self.spawns.get_mut(&id) {
            spawn.stopped = stopped;
        }
    }

    /// Takes [`Timer::Spawn`].
    pub fn expire(&mut self, cx: &mut Context, slots: &mut Slots, id: SpawnId) {
        let Some(spawn) = self.spawns.get(&id) else { return };
        let missing = match spawn.stage {
            _ if spawn.stopped => "its srun was stopped, and did not go on",
            Stage::Queued(_) | Stage::Preparing | Stage::Ready(_) => "it was not ready to launch",
            Stage::Starting(..) => "its processes did not start",
            _ => "Slurm's controller did not create its step",
        };
        self.fail(cx, slots, id, Why::Late(missing));
    }

    /// Takes [`Timer::Stage`].
    pub fn stage_is_overdue(
        &mut self,
        cx: &mut Context,
        (job, slots): (&mut Job, &mut Slots),
        id: SpawnId,
    ) {
        match self.spawns.get_mut(&id).map(|spawn| &mut spawn.stage) {
            Some(Stage::Launching { slow, .. }) => {
                *slow = true;
                job.ask(cx);
            }
            Some(Stage::Checking(..)) => self.finish_check(cx, (job, slots), id),
            Some(Stage::Stopping(how) | Stage::Restarting(_, how)) => {
                *how = stop(cx, id, if *how == Stop::Ask { Stop::Terminate } else { Stop::Kill });
            }
            _ => {}
        }
    }

    pub fn is_empty(&self) -> bool {
        self.spawns.is_empty()
    }

    /// The parent of each spawn that has no world, but may have a process.
    pub fn parents(&self) -> impl Iterator<Item = WorldId> {
        self.spawns.values().filter(|spawn| spawn.world().is_none()).filter_map(Spawn::parent_world)
    }

    /// The parent of each spawn whose world may be created at any moment.
    pub fn launching_parents(&self) -> impl Iterator<Item = WorldId> {
        let launching = self.spawns.values().filter(|s| matches!(s.stage, Stage::Launching { .. }));
        launching.filter_map(Spawn::parent_world)
    }

    /// The spawns whose launch a signal has stopped, each with its parent and its world.
    pub fn stopped(&self) -> impl Iterator<Item = (SpawnId, Option<WorldId>, Option<WorldId>)> {
        let stopped = self.spawns.iter().filter(|(_, spawn)| spawn.stopped);
        stopped.map(|(&id, spawn)| (id, spawn.parent_world(), spawn.world()))
    }

    /// The spawns that are not yet answered.
    pub fn status(&self, now: Time) -> Vec<SpawnStatus> {
        let status = |spawn: &Spawn<R>| {
            Some(SpawnStatus {
                parent: spawn.parent_world()?,
                program: spawn.label.clone(),
                processes: spawn.processes,
                age: now - spawn.since,
            })
        };
        self.spawns.values().filter(|spawn| spawn.requester.is_some()).filter_map(status).collect()
    }
}

impl<R> Spawn<R> {
    /// The caller puts a stage back, or removes the spawn.
    fn take_stage(&mut self) -> Stage {
        std::mem::replace(&mut self.stage, Stage::Preparing)
    }

    fn world(&self) -> Option<WorldId> {
        match self.stage {
            Stage::Starting(world, _) | Stage::Running(world) => Some(world),
            _ => None,
        }
    }

    fn parent_world(&self) -> Option<WorldId> {
        self.parent.map(|parent| parent.world)
    }

    /// Gives back what its launch held.
    fn release(&mut self, slots: &mut Slots) {
        slots.release(&std::mem::take(&mut self.held));
        (self.descriptors, self.stopped) = (0, false);
    }
}

/// Stops a launch in one way, and sets the time for the next.
fn stop(cx: &mut Context, spawn: SpawnId, how: Stop) -> Stop {
    cx.command(Command::Stop { spawn, how });
    match how {
        Stop::Ask => cx.timers.set(Timer::Stage(spawn), ASK_TIME),
        Stop::Terminate => cx.timers.set(Timer::Stage(spawn), TERMINATE_TIME),
        Stop::Kill => {}
    }
    how
}

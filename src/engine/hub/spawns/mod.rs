//! The queue of spawns. A spawn ends when its world exists, or has failed to.
//!
//! ```text
//! Queued ─▶ Preparing ─▶ Ready ─▶ (LacksSlots) ─▶ Launching ─▶ its world
//!                          ▲                          │
//!                          └──────────────────────────┴─ Restarting or Checking, if the job has changed
//! ```
//!
//! A spawn that fails while it is being launched goes to Stopping. The hub and the C API both drive
//! this queue.

mod placing;

use super::context::{Context, Post, Requester, Timer};
use super::job::Job;
use super::sharing::Sharing;
use super::world::Description;
use crate::engine::launch::{Command, LaunchEnd, SpawnId, Stop};
use crate::engine::mapping;
use crate::engine::placement::{Demand, Held, Slots};
use crate::model::placement::Policy;
use crate::model::{
    Layout, OnFailure, Oversubscribe, Proc, Programs, SpawnRequest, Time, WorldId, limits,
};
use crate::wire::control::SpawnStatus;
use crate::wire::pool::Need;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

/// A launch that takes this long to get its world may be waiting for a suspended job.
const SLOW_LAUNCH: Duration = Duration::from_secs(1);

/// How long a launch that has failed waits to hear whether the job has changed.
const CHECK_TIME: Duration = Duration::from_secs(5);

/// How long a launch has to end when it is asked to, and then when it is terminated. One that is
/// killed between getting its step and starting it leaves a step that never ends.
const ASK_TIME: Duration = Duration::from_secs(2);
const TERMINATE_TIME: Duration = Duration::from_secs(8);

pub struct Spawns {
    rules: Rules,
    spawns: BTreeMap<SpawnId, Spawn>,
    last: SpawnId,
}

pub struct Rules {
    /// For the spawns of ranks.
    pub timeout: Duration,
    pub oversubscribe: Oversubscribe,
    /// Whether the family runs outside any job.
    pub is_local: bool,
    pub trace: bool,
    pub on_failure: OnFailure,
    pub descriptors: Descriptors,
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

/// The worlds that earlier spawns have made, as far as they limit the next.
#[derive(Clone, Copy, Default)]
pub struct Load {
    /// Those that have not ended, and their nodes.
    pub worlds: u64,
    pub nodes: u64,
    pub starting: usize,
}

/// Who has asked for a world.
#[derive(Clone, Copy)]
pub enum Caller {
    Rank(Requester),
    /// `brood run`, for a family's first. With the index of the host that it runs on.
    User(usize),
    /// A program, through the C API.
    Program,
}

/// The one answer that a spawn is owed. Its world takes that over.
pub struct Answer {
    pub to: Caller,
    /// The programs, for messages.
    pub label: String,
    /// How many processes each command got, and how many it asked for.
    pub started: Vec<(u32, u32)>,
}

/// Why a spawn has failed.
#[derive(Clone)]
pub enum Why {
    Refused(String),
    LaunchEnded(LaunchEnd),
    /// With what had not happened by the deadline.
    Late(&'static str),
    /// For a reason that the user is told apart.
    Cancelled,
}

impl Why {
    pub const STOPPED: Self = Self::Late("its srun was stopped, and did not go on");
}

/// A world that has just come to be.
pub struct Created {
    pub id: WorldId,
    /// Absent if this process has launched it by itself.
    pub launch: Option<SpawnId>,
    pub layout: Layout,
    pub description: Description,
    /// Absent if it runs its program already.
    pub answer: Option<Answer>,
    pub launch_is_stopped: bool,
}

struct Spawn {
    caller: Caller,
    label: String,
    processes: u32,
    since: Time,
    stage: Stage,
    /// How it is bound, unless its info keys say.
    placement: Policy,
    held: Held,
    /// Whether a signal has stopped its launch.
    is_stopped: bool,
    /// Whether it could be launched if it had slots.
    is_due: bool,
}

enum Stage {
    Queued(Box<SpawnRequest>),
    /// The site's policy sees it, and its host files are read.
    Preparing,
    /// It waits for its turn, or for its parent to be resumed.
    Ready(Prepared),
    LacksSlots(Prepared, Need),
    Launching {
        spawn: Prepared,
        programs: Programs,
        /// Whether the job has been suspended since the launch began.
        interrupted: bool,
    },
    /// Its launch is being stopped, to be made again.
    Restarting(Prepared, Stop),
    /// Its launch has failed, or cannot be made, perhaps because the job has changed.
    Checking(Prepared, Option<LaunchEnd>),
    /// It has been answered.
    Stopping(Stop),
}

struct Prepared {
    request: Box<SpawnRequest>,
    demands: Vec<Demand>,
}

impl Spawns {
    pub fn new(rules: Rules) -> Self {
        Self { rules, spawns: BTreeMap::new(), last: 0 }
    }

    /// Enqueues a request, with its `demands` if it has been prepared already.
    pub fn submit(
        &mut self,
        cx: &mut Context,
        caller: Caller,
        request: Box<SpawnRequest>,
        demands: Option<Vec<Demand>>,
        placement: Policy,
    ) -> SpawnId {
        self.last += 1;
        let spawn = Spawn {
            caller,
            label: request.programs(),
            processes: request.processes(),
            since: cx.now(),
            stage: match demands {
                Some(demands) => Stage::Ready(Prepared { request, demands }),
                None => Stage::Queued(request),
            },
            placement,
            held: Held::default(),
            is_stopped: false,
            is_due: false,
        };
        if spawn.parent().is_some() {
            cx.timers.set(Timer::Spawn(self.last), self.rules.timeout);
        }
        self.spawns.insert(self.last, spawn);
        self.last
    }

    /// Moves on every spawn that can. `home` gives the host of a spawn's parent, or nothing if its
    /// spawns are to be held.
    pub fn advance(
        &mut self,
        cx: &mut Context,
        (job, slots): (&mut Job, &mut Slots),
        (sharing, load): (&mut Sharing, Load),
        home: impl Fn(Proc) -> Option<usize>,
    ) {
        let count = |wanted: fn(&Stage) -> bool| {
            self.spawns.values().filter(|spawn| wanted(&spawn.stage)).count()
        };
        let mut preparing = count(|stage| matches!(stage, Stage::Preparing));
        let mut launching = load.starting + count(|stage| matches!(stage, Stage::Launching { .. }));
        for id in self.spawns.keys().copied().collect::<Vec<_>>() {
            if !job.is_being_asked() {
                self.finish_check(cx, (job, slots), id);
            }
            let Some(spawn) = self.spawns.get_mut(&id) else { continue };
            let has_turn = launching < limits::SPAWNS_AT_ONCE && !job.is_suspended();
            let home = match spawn.caller {
                _ if !has_turn => None,
                Caller::Rank(requester) => home(requester.proc),
                Caller::User(host) => Some(host),
                Caller::Program => Some(0),
            };
            spawn.is_due = home.is_some();
            spawn.stage = match (spawn.take_stage(), home) {
                (Stage::Queued(request), _) if preparing < limits::SPAWNS_AT_ONCE => {
                    preparing += 1;
                    cx.command(Command::Prepare { spawn: id, parent: spawn.parent(), request });
                    Stage::Preparing
                }
                (Stage::Ready(prepared), _) if !slots.are_known() => {
                    job.ask(cx);
                    Stage::Checking(prepared, None)
                }
                (Stage::Ready(prepared), Some(home)) => {
                    let parts = (&mut *slots, &mut *sharing);
                    launching +=
                        usize::from(self.place(cx, parts, (id, prepared, None), home, load));
                    continue;
                }
                (Stage::LacksSlots(prepared, need), Some(home)) => {
                    let (parts, request) =
                        ((&mut *slots, &mut *sharing), (id, prepared, Some(need)));
                    launching += usize::from(self.place(cx, parts, request, home, load));
                    continue;
                }
                // In a suspended job `srun` sleeps for a minute or more before it tries again.
                (Stage::Launching { spawn, interrupted, .. }, _)
                    if !cx.timers.is_set(Timer::SlowLaunch(id))
                        && (interrupted || job.is_suspended()) =>
                {
                    Stage::Restarting(spawn, stop(cx, id, Stop::Terminate))
                }
                (stage, _) => stage,
            };
        }
    }

    /// Tries a spawn again if the job has changed under it, and otherwise fails it. Also takes
    /// [`Timer::Recheck`].
    pub fn finish_check(
        &mut self,
        cx: &mut Context,
        (job, slots): (&Job, &mut Slots),
        id: SpawnId,
    ) {
        let Some(spawn) = self.spawns.get_mut(&id) else { return };
        let (prepared, end) = match spawn.take_stage() {
            Stage::Checking(prepared, end) => (prepared, end),
            stage => return spawn.stage = stage,
        };
        cx.timers.cancel(Timer::Recheck(id));
        let changed =
            job.is_suspended() || spawn.held.hosts.iter().any(|&host| slots.has_left(host));
        spawn.release(slots);
        let why = match end {
            Some(end) if !changed => Why::LaunchEnded(end),
            None if !slots.are_known() && job.is_suspended() => {
                return spawn.stage = Stage::Checking(prepared, None);
            }
            None if !slots.are_known() => {
                let error = job.error().or(job.ending()).unwrap_or_default();
                Why::Refused(format!("the job's nodes cannot be read: {error}"))
            }
            _ => return spawn.stage = Stage::Ready(prepared),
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
                spawn.stage = Stage::Ready(Prepared { request: Box::new(request), demands });
            }
            (_, Err(reason)) => self.fail(cx, slots, id, Why::Refused(reason)),
            (None, Ok(_)) => {}
        }
    }

    /// Ends a spawn with its world. That of a launch which is being stopped is never taken in, and
    /// runs no program.
    pub fn created(
        &mut self,
        cx: &mut Context,
        slots: &mut Slots,
        launch: SpawnId,
        (id, layout): (WorldId, Layout),
    ) {
        let Some(spawn) = self.spawns.get_mut(&launch) else { return };
        let (request, programs) = match spawn.take_stage() {
            Stage::Launching { spawn, programs, .. } => (spawn.request, programs),
            stage => return spawn.stage = stage,
        };
        let counts = programs.programs.iter().map(|&(count, _)| count);
        let asked = request.commands.iter().map(|command| command.processes as u32);
        let answer = Answer { started: counts.zip(asked).collect(), ..spawn.answer() };
        let description = Description {
            program: request.name(),
            apps: programs.apps().into(),
            spawned: Some(Arc::new(programs)),
            awaited: request.parent_waits(),
            fails_as_one: matches!(spawn.caller, Caller::User(_)),
            port: request.port(),
            on_failure: self.rules.on_failure_of(&request),
            placement: mapping::of_world(&request, std::mem::take(&mut spawn.placement)),
            gpus: spawn.held.gpus.clone(),
        };
        let launch_is_stopped = spawn.is_stopped;
        cx.timers.hand_over(Timer::Spawn(launch), Timer::Start(id));
        self.remove(cx, slots, launch);
        let (launch, answer) = (Some(launch), Some(answer));
        let created = Created { id, launch, layout, description, answer, launch_is_stopped };
        cx.post(Post::Created(Box::new(created)));
    }

    pub fn launch_ended(
        &mut self,
        cx: &mut Context,
        (job, slots): (&mut Job, &mut Slots),
        id: SpawnId,
        end: LaunchEnd,
    ) {
        let Some(spawn) = self.spawns.get_mut(&id) else { return };
        cx.timers.cancel(Timer::SlowLaunch(id));
        cx.timers.cancel(Timer::Stop(id));
        spawn.is_stopped = false;
        match spawn.take_stage() {
            Stage::Launching { spawn: prepared, .. } => {
                spawn.stage = Stage::Checking(prepared, Some(end));
                cx.timers.set(Timer::Recheck(id), CHECK_TIME);
                job.ask(cx);
            }
            Stage::Restarting(prepared, _) => {
                spawn.release(slots);
                spawn.stage = Stage::Ready(prepared);
            }
            _ => self.remove(cx, slots, id),
        }
    }

    fn remove(&mut self, cx: &mut Context, slots: &mut Slots, id: SpawnId) {
        self.spawns.remove(&id).into_iter().for_each(|mut spawn| spawn.release(slots));
        for timer in [Timer::Slots, Timer::LongWait, Timer::SlowLaunch, Timer::Recheck] {
            cx.timers.cancel(timer(id));
        }
    }

    /// Answers a spawn with a failure, unless it has been answered.
    pub fn fail(&mut self, cx: &mut Context, slots: &mut Slots, id: SpawnId, why: Why) {
        let Some(spawn) = self.spawns.get_mut(&id).filter(|spawn| spawn.is_open()) else { return };
        cx.timers.cancel(Timer::Spawn(id));
        cx.post(Post::SpawnFailed(spawn.answer(), why, None));
        match spawn.take_stage() {
            Stage::Launching { .. } => spawn.stage = Stage::Stopping(stop(cx, id, Stop::Ask)),
            Stage::Restarting(_, how) => spawn.stage = Stage::Stopping(how),
            _ => self.remove(cx, slots, id),
        }
    }

    /// Cancels the spawns of some parents.
    pub fn cancel(
        &mut self,
        cx: &mut Context,
        slots: &mut Slots,
        is_cancelled: impl Fn(Option<Proc>) -> bool,
    ) {
        let own = self.spawns.iter().filter(|(_, spawn)| is_cancelled(spawn.parent()));
        for id in own.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.fail(cx, slots, id, Why::Cancelled);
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

    pub fn set_stopped(&mut self, id: SpawnId, is_stopped: bool) {
        self.spawns.entry(id).and_modify(|spawn| spawn.is_stopped = is_stopped);
    }

    /// Takes [`Timer::Spawn`].
    pub fn expire(&mut self, cx: &mut Context, slots: &mut Slots, id: SpawnId) {
        let Some(spawn) = self.spawns.get(&id) else { return };
        let why = match spawn.stage {
            _ if spawn.is_stopped => Why::STOPPED,
            // A pool that starts asks the controller for the job's steps.
            Stage::Ready(_) if spawn.is_due => {
                Why::Late("Slurm's controller or the job's pool did not answer")
            }
            Stage::Queued(_) | Stage::Preparing | Stage::Ready(_) | Stage::LacksSlots(..) => {
                Why::Late("it was not ready to launch")
            }
            _ => Why::Late("Slurm's controller did not create its step"),
        };
        self.fail(cx, slots, id, why);
    }

    /// Takes [`Timer::Stop`].
    pub fn stop_harder(&mut self, cx: &mut Context, id: SpawnId) {
        if let Some(Stage::Stopping(how) | Stage::Restarting(_, how)) =
            self.spawns.get_mut(&id).map(|spawn| &mut spawn.stage)
        {
            *how = stop(cx, id, how.harder());
        }
    }

    pub fn is_empty(&self) -> bool {
        self.spawns.is_empty()
    }

    /// The parent of each spawn.
    pub fn parents(&self) -> impl Iterator<Item = WorldId> {
        self.spawns.values().filter_map(|spawn| Some(spawn.parent()?.world))
    }

    /// The parent, if it has one, of each spawn whose world may be created at any moment.
    pub fn launching(&self) -> impl Iterator<Item = Option<WorldId>> {
        let launching = self.spawns.values().filter(|s| matches!(s.stage, Stage::Launching { .. }));
        launching.map(|spawn| Some(spawn.parent()?.world))
    }

    /// The parent of each spawn whose launch a signal has stopped.
    pub fn stopped(&self) -> impl Iterator<Item = WorldId> {
        let stopped = self.spawns.values().filter(|spawn| spawn.is_stopped);
        stopped.filter_map(|spawn| Some(spawn.parent()?.world))
    }

    /// The spawns that are not yet answered.
    pub fn status(&self, now: Time) -> Vec<SpawnStatus> {
        let status = |spawn: &Spawn| {
            Some(SpawnStatus {
                parent: spawn.parent()?.world,
                program: spawn.label.clone(),
                processes: spawn.processes,
                age: now - spawn.since,
            })
        };
        self.spawns.values().filter(|spawn| spawn.is_open()).filter_map(status).collect()
    }
}

impl Rules {
    fn on_failure_of(&self, request: &SpawnRequest) -> OnFailure {
        request.on_failure().ok().flatten().unwrap_or(self.on_failure)
    }
}

impl Spawn {
    /// The caller puts a stage back, or removes the spawn.
    fn take_stage(&mut self) -> Stage {
        std::mem::replace(&mut self.stage, Stage::Preparing)
    }

    fn parent(&self) -> Option<Proc> {
        if let Caller::Rank(requester) = self.caller { Some(requester.proc) } else { None }
    }

    fn is_open(&self) -> bool {
        !matches!(self.stage, Stage::Stopping(_))
    }

    fn answer(&self) -> Answer {
        Answer { to: self.caller, label: self.label.clone(), started: Vec::new() }
    }

    /// Gives back what its launch held.
    fn release(&mut self, slots: &mut Slots) {
        slots.release(&std::mem::take(&mut self.held));
    }
}

/// Stops a launch in one way, and sets [`Timer::Stop`] for the next.
pub fn stop(cx: &mut Context, spawn: SpawnId, how: Stop) -> Stop {
    cx.command(Command::Stop { spawn, how });
    cx.timers.cancel(Timer::SlowLaunch(spawn));
    match how {
        Stop::Ask => cx.timers.set(Timer::Stop(spawn), ASK_TIME),
        Stop::Terminate => cx.timers.set(Timer::Stop(spawn), TERMINATE_TIME),
        Stop::Kill => {}
    }
    how
}

//! Drives the hub's spawn queue and the step launcher from the caller's own thread.
//!
//! Each child has a queue to itself, so calls on different threads share only a bell.
#![forbid(unsafe_code)]

use super::arguments::Deadline;
use crate::engine::hub::Sharing;
use crate::engine::hub::spawns::{self, Caller, Descriptors, Load, Rules, Spawns, Why};
use crate::engine::hub::{Action, Context, Job, Post, Timer};
use crate::engine::launch::{Command, LaunchEnd, Report, SpawnId, Stop};
use crate::engine::placement::{Demand, Slots};
use crate::launch::Launcher;
use crate::launch::step::StepLauncher;
use crate::launch::step::plan::Template;
use crate::model::Oversubscribe;
use crate::model::{Exit, OnFailure, SpawnRequest, WorldId};
use crossbeam_channel::Receiver;
use std::ffi::c_int;
use std::slice;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// The milliseconds that an `srun` whose ranks did not start has to end by itself.
const PATIENCE: c_int = 2_000;

/// Counts the reports of all children. To wait on a channel instead would leave memory on the
/// caller's thread, which leak checkers report.
static REPORTS: Mutex<u64> = Mutex::new(0);
static BELL: Condvar = Condvar::new();

fn reports_so_far() -> MutexGuard<'static, u64> {
    REPORTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A world, with how many processes each command got and how many it asked for.
type Started = (WorldId, Vec<(u32, u32)>);

pub struct Child {
    id: SpawnId,
    spawns: Spawns,
    cx: Context,
    job: Job,
    slots: Slots,
    launcher: StepLauncher,
    reports: Receiver<Report>,
    epoch: Instant,
    /// Its world, from when that exists until it has started.
    world: Option<Started>,
    /// Whether it has had a world, and the last way in which that was stopped.
    is_created: bool,
    stopped: Option<Stop>,
    answer: Option<Result<Started, Why>>,
    end: Option<LaunchEnd>,
}

impl Child {
    pub fn new(template: Template, request: SpawnRequest, demands: Vec<Demand>) -> Self {
        let descriptors = Descriptors::UNLIMITED;
        let rules = Rules {
            timeout: Duration::MAX,
            oversubscribe: Oversubscribe::Yes,
            is_local: false,
            trace: false,
            on_failure: OnFailure::Family,
            descriptors,
        };
        let (mut spawns, mut cx) = (Spawns::new(rules), Context::default());
        let (sender, reports) = crossbeam_channel::unbounded();
        let report = move |report| {
            let _ = sender.send(report);
            *reports_so_far() += 1;
            BELL.notify_all();
        };
        Self {
            slots: Slots::of_named(&demands),
            id: spawns.submit(
                &mut cx,
                Caller::Program,
                request.into(),
                Some(demands),
                Default::default(),
            ),
            spawns,
            cx,
            job: Job::default(),
            launcher: StepLauncher::new(Ok(template), None, Arc::new(report)),
            reports,
            epoch: Instant::now(),
            world: None,
            is_created: false,
            stopped: None,
            answer: None,
            end: None,
        }
    }

    /// Returns once every rank runs its program. After a failure, `srun` has ended.
    pub fn start(&mut self, deadline: Deadline) -> Result<Started, (Why, LaunchEnd)> {
        drive(slice::from_mut(self), deadline, |child| child.answer.is_some());
        let (why, patience) = match self.answer.take() {
            Some(Ok(started)) => return Ok(started),
            Some(Err(why)) => (why, PATIENCE),
            None => (Why::Late(""), 0),
        };
        self.fail(Why::Cancelled);
        let end = wait_for(slice::from_mut(self), Deadline::after(patience)).ends.remove(0);
        Err((why, end))
    }

    /// Does all that can be done without waiting.
    fn turn(&mut self) {
        self.cx.timers.set_now(self.epoch.elapsed());
        while let Ok(report) = self.reports.try_recv() {
            self.take(report);
        }
        while let Some(timer) = self.cx.timers.expire() {
            let cx = &mut self.cx;
            match (timer, self.stopped) {
                (Timer::Stop(id), Some(how)) => {
                    self.stopped = Some(spawns::stop(cx, id, how.harder()))
                }
                (Timer::Stop(id), None) => self.spawns.stop_harder(cx, id),
                _ => {}
            }
        }
        let parts = (&mut self.job, &mut self.slots);
        self.spawns
            .advance(&mut self.cx, parts, (&mut Sharing::alone(), Load::default()), |_| None);
        self.take_posts();
        while let Some(action) = self.cx.next_action() {
            // The controller is not asked about the job, as the process may not have Slurm's library.
            match action {
                Action::Launcher(Command::Start { spawn, launch }) => {
                    self.launcher.start(spawn, *launch)
                }
                Action::Launcher(Command::Stop { spawn, how }) => self.launcher.stop(spawn, how),
                _ => {}
            }
        }
    }

    fn take_posts(&mut self) {
        while let Some(post) = self.cx.next_post() {
            match post {
                Post::Created(created) => {
                    self.is_created = true;
                    self.world = created.answer.map(|answer| (created.id, answer.started));
                }
                Post::SpawnFailed(_, why, _) => self.answer = Some(Err(why)),
                _ => {}
            }
        }
    }

    fn take(&mut self, report: Report) {
        match report {
            Report::Created { spawn, world, layout } => {
                self.spawns.created(&mut self.cx, &mut self.slots, spawn, (world, layout));
            }
            Report::Started { outcome: Ok(()), .. } => self.answer = self.world.take().map(Ok),
            Report::Started { outcome: Err(why), .. } => self.fail(Why::Refused(why)),
            Report::Ended { spawn, end } => {
                self.fail(Why::LaunchEnded(end.clone()));
                let parts = (&mut self.job, &mut self.slots);
                self.spawns.launch_ended(&mut self.cx, parts, spawn, end.clone());
                self.end = Some(end);
                self.launcher.join();
            }
            _ => {}
        }
        self.take_posts();
    }

    /// Does nothing once the spawn has been answered.
    fn fail(&mut self, why: Why) {
        match self.world.take() {
            Some(_) => self.answer = Some(Err(why)),
            None => self.spawns.fail(&mut self.cx, &mut self.slots, self.id, why),
        }
    }

    /// Ends a launch that has made its world.
    fn stop(&mut self) {
        if self.is_created && self.stopped.is_none() {
            self.stopped = Some(spawns::stop(&mut self.cx, self.id, Stop::Ask));
        }
    }

    fn has_ended(&self) -> bool {
        self.end.is_some() || !self.is_created && self.spawns.is_empty()
    }

    fn time_to_next_timer(&self) -> Option<Duration> {
        self.cx.timers.next_deadline().map(|due| due.saturating_sub(self.epoch.elapsed()))
    }
}

/// Returns once all children are `done`, or at the deadline.
fn drive(children: &mut [Child], deadline: Deadline, done: fn(&Child) -> bool) {
    loop {
        let seen = *reports_so_far();
        children.iter_mut().for_each(Child::turn);
        let busy: Vec<_> = children.iter().filter(|child| !done(child)).collect();
        if busy.is_empty() || deadline.left() == Some(Duration::ZERO) {
            return;
        }
        let timers = busy.iter().filter_map(|child| child.time_to_next_timer());
        let time = timers.chain(deadline.left()).min().unwrap_or(Duration::MAX);
        drop(BELL.wait_timeout_while(reports_so_far(), time, |count| *count == seen));
    }
}

pub struct Ended {
    pub ends: Vec<LaunchEnd>,
    /// How many were still running at the deadline.
    pub terminated: usize,
}

/// Waits until the deadline, terminates those that still run, and reaps all.
pub fn wait_for(children: &mut [Child], deadline: Deadline) -> Ended {
    drive(children, deadline, Child::has_ended);
    let running = children.iter_mut().filter(|child| !child.has_ended());
    let terminated = running.map(Child::stop).count();
    drive(children, Deadline::after(-1), Child::has_ended);
    let end = |child: &mut Child| child.end.clone().unwrap_or(LaunchEnd::quiet(Exit::Unknown));
    Ended { ends: children.iter_mut().map(end).collect(), terminated }
}

//! Drives the hub's spawn queue and the step launcher from the caller's own thread.
//!
//! Each child has a queue to itself, so calls on different threads share only a bell.
#![forbid(unsafe_code)]

use super::arguments::Deadline;
use crate::engine::hub::spawns::{Descriptors, Outcome, Rules, Spawns, Why};
use crate::engine::hub::{Action, Context, Job, Timer};
use crate::engine::launch::{LaunchEnd, Report, SpawnId};
use crate::engine::placement::{Demand, Slots};
use crate::launch::Launcher;
use crate::launch::step::StepLauncher;
use crate::launch::step::plan::Template;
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
    spawns: Spawns<()>,
    cx: Context,
    job: Job,
    slots: Slots,
    launcher: StepLauncher,
    reports: Receiver<Report>,
    epoch: Instant,
    answer: Option<Result<Started, Why>>,
    end: Option<LaunchEnd>,
}

impl Child {
    pub fn new(template: Template, request: SpawnRequest, demands: Vec<Demand>) -> Self {
        let descriptors = Descriptors::UNLIMITED;
        let rules = Rules {
            timeout: None,
            oversubscribe: true,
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
            id: spawns.submit(&mut cx, ((), None), request.into(), Some(demands), None),
            spawns,
            cx,
            job: Job::default(),
            launcher: StepLauncher::new(Ok(template), None, Arc::new(report)),
            reports,
            epoch: Instant::now(),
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
            if let Timer::Stage(id) = timer {
                self.spawns.stage_is_overdue(&mut self.cx, (&mut self.job, &mut self.slots), id);
            }
        }
        self.spawns.advance(&mut self.cx, (&mut self.job, &mut self.slots), |_| Some(0));
        while let Some(outcome) = self.spawns.next_outcome() {
            match outcome {
                Outcome::Created { .. } => {}
                Outcome::Started { world, started, .. } => self.answer = Some(Ok((world, started))),
                Outcome::Failed { why, .. } => self.answer = Some(Err(why)),
                Outcome::LaunchEnded { end, .. } => {
                    self.fail(Why::LaunchEnded(end.clone()));
                    self.end = Some(end);
                    self.launcher.join();
                }
            }
        }
        while let Some(action) = self.cx.next_action() {
            if let Action::Launcher(command) = action {
                self.launcher.obey(command);
            }
        }
    }

    fn take(&mut self, report: Report) {
        let (cx, slots) = (&mut self.cx, &mut self.slots);
        match report {
            Report::Created { spawn, world, layout } => {
                self.spawns.created(cx, slots, spawn, (world, layout));
            }
            Report::Started { spawn, outcome: Ok(()) } => self.spawns.started(cx, spawn),
            Report::Started { outcome: Err(why), .. } => self.fail(Why::Refused(why)),
            Report::Ended { spawn, end } => {
                self.spawns.launch_ended(cx, (&mut self.job, slots), spawn, end);
            }
            Report::Job(answer) => self.job.answered(cx, slots, answer),
            _ => {}
        }
    }

    /// Does nothing once the spawn has been answered.
    fn fail(&mut self, why: Why) {
        self.spawns.fail(&mut self.cx, &mut self.slots, self.id, why);
    }

    fn has_ended(&self) -> bool {
        self.end.is_some() || self.spawns.is_empty()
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
    let terminated = running.map(|child| child.spawns.stop(&mut child.cx, child.id)).count();
    drive(children, Deadline::after(-1), Child::has_ended);
    let end = |child: &mut Child| child.end.clone().unwrap_or(LaunchEnd::quiet(Exit::Unknown));
    Ended { ends: children.iter_mut().map(end).collect(), terminated }
}

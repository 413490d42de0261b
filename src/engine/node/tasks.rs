//! The node's tasks: which have come, which run their program, and which have ended.

use super::Action;
use super::context::{Context, Timer};
use crate::model::Exit;
use std::collections::BTreeMap;
use std::time::Duration;

/// slurmstepd starts a node's tasks together, so one that is this late has failed in Slurm.
const TASK_TIME: Duration = Duration::from_secs(60);

/// Tasks are held until the hub knows of their server, so that it would see that die. But a job
/// that needs no hub must not wait long for one that is out of reach.
const HOLD_TIME: Duration = Duration::from_millis(500);

/// How long slurmstepd has to say how a task ended. It runs the task's epilog first.
const STATUS_TIME: Duration = Duration::from_secs(30);

pub struct Tasks {
    tasks: BTreeMap<u32, Task>,
    /// How many have yet to come.
    missing: u32,
    /// How many slurmstepd has yet to reap, if it tells of that.
    unreaped: Option<u32>,
    /// How the last of those ended that were reaped without having come.
    unannounced: Option<Exit>,
    /// The ranks that wait for [`Action::Release`], until all may go.
    held: Option<Vec<u32>>,
}

struct Task {
    life: Life,
    launch: Launch,
}

#[derive(Clone, Copy, PartialEq)]
enum Life {
    Running,
    /// Dead, of a cause that slurmstepd will tell.
    Unexplained,
    Ended,
}

/// How far a spawned task has come with its program.
#[derive(Clone, Copy, PartialEq)]
pub enum Launch {
    Awaited,
    Execing,
    Done,
    Failed,
}

impl Tasks {
    pub fn new<T>(cx: &mut Context<T>, count: u32, orderly: bool) -> Self {
        cx.timers.set(Timer::Tasks, TASK_TIME);
        cx.timers.set(Timer::Release, HOLD_TIME);
        Self {
            tasks: BTreeMap::new(),
            missing: count,
            unreaped: orderly.then_some(count),
            unannounced: None,
            held: Some(Vec::new()),
        }
    }

    pub fn arrive<T>(&mut self, cx: &mut Context<T>, rank: u32) {
        self.tasks.insert(rank, Task { life: Life::Running, launch: Launch::Awaited });
        self.count_one(cx);
        match &mut self.held {
            Some(held) => held.push(rank),
            None => cx.act(Action::Release(rank)),
        }
    }

    pub fn release<T>(&mut self, cx: &mut Context<T>) {
        cx.timers.cancel(Timer::Release);
        for rank in self.held.take().unwrap_or_default() {
            cx.act(Action::Release(rank));
        }
    }

    /// Stops waiting for more tasks.
    pub fn give_up<T>(&mut self, cx: &mut Context<T>) {
        self.missing = 0;
        cx.timers.cancel(Timer::Tasks);
    }

    pub fn all_have_come(&self) -> bool {
        self.missing == 0
    }

    pub fn has_come(&self, rank: u32) -> bool {
        self.tasks.contains_key(&rank)
    }

    pub fn is_running(&self, rank: u32) -> bool {
        self.tasks.get(&rank).is_some_and(|task| task.life == Life::Running)
    }

    /// Whether it has ended, and that has been reported.
    pub fn has_ended(&self, rank: u32) -> bool {
        self.tasks.get(&rank).is_some_and(|task| task.life == Life::Ended)
    }

    /// Gives the exit to report, unless that has been done or must wait for slurmstepd.
    pub fn died<T>(&mut self, cx: &mut Context<T>, rank: u32, exit: Option<Exit>) -> Option<Exit> {
        let task = self.tasks.get_mut(&rank).filter(|task| task.life != Life::Ended)?;
        cx.timers.cancel(Timer::Message(rank));
        cx.timers.cancel(Timer::HangUp(rank));
        if exit.is_none() && self.unreaped.is_some() {
            task.life = Life::Unexplained;
            cx.timers.set_once(Timer::Status(rank), STATUS_TIME);
            return None;
        }
        task.life = Life::Ended;
        cx.timers.cancel(Timer::Status(rank));
        Some(exit.unwrap_or(Exit::Unknown))
    }

    pub fn count_reaped(&mut self) {
        self.unreaped = self.unreaped.map(|count| count.saturating_sub(1));
    }

    /// Takes a task that ended before it could come.
    pub fn never_came<T>(&mut self, cx: &mut Context<T>, exit: Exit) {
        self.unannounced = Some(exit);
        self.count_one(cx);
    }

    /// Once no task is missing, gives an exit for the ranks whose tasks never came.
    pub fn unannounced(&self) -> Option<Exit> {
        self.unannounced.filter(|_| self.missing == 0)
    }

    pub fn all_are_reaped(&self) -> bool {
        self.unreaped == Some(0)
    }

    pub fn all_have_ended(&self) -> bool {
        self.missing == 0
            && self.unreaped.is_none_or(|count| count == 0)
            && self.tasks.values().all(|task| task.life == Life::Ended)
    }

    pub fn launch(&self, rank: u32) -> Launch {
        self.tasks.get(&rank).map_or(Launch::Awaited, |task| task.launch)
    }

    pub fn set_launch(&mut self, rank: u32, launch: Launch) {
        self.tasks.entry(rank).and_modify(|task| task.launch = launch);
    }

    pub fn all_run_their_program(&self) -> bool {
        self.missing == 0
            && self.unannounced.is_none()
            && self.tasks.values().all(|task| task.launch == Launch::Done)
    }

    fn count_one<T>(&mut self, cx: &mut Context<T>) {
        self.missing = self.missing.saturating_sub(1);
        if self.missing == 0 {
            cx.timers.cancel(Timer::Tasks);
        }
    }
}

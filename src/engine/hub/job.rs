//! How the job stands. The controller is asked only when something has gone wrong or takes long.

use super::context::{Context, Timer};
use crate::engine::launch::{Command, JobState};
use crate::engine::placement::Slots;
use std::time::Duration;

/// How long anything waits for the controller's answer.
const ANSWER_TIME: Duration = Duration::from_secs(1);

/// The nodes tell of a resume. In case none does, a suspended job is asked about this often.
const SUSPENDED_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Job {
    phase: Phase,
    question: Question,
    /// Why the last question got no answer.
    error: Option<String>,
}

#[derive(Default, PartialEq)]
enum Phase {
    #[default]
    Running,
    Suspended,
    Ending(String),
}

#[derive(Default, PartialEq)]
enum Question {
    #[default]
    None,
    Open,
    /// Something has happened since it was asked, so another follows its answer.
    Outdated,
}

impl Job {
    /// An end is not asked about again. The user must be told of it at once, since Slurm kills an
    /// `srun` along with its batch script.
    pub fn ask(&mut self, cx: &mut Context) {
        if self.ending().is_some() {
            return;
        }
        if self.question == Question::None {
            self.question = Question::Open;
            cx.timers.set(Timer::JobAnswer, ANSWER_TIME);
            cx.command(Command::CheckJob);
        } else {
            self.question = Question::Outdated;
        }
    }

    pub fn answered(
        &mut self,
        cx: &mut Context,
        slots: &mut Slots,
        answer: Result<JobState, String>,
    ) {
        self.error = None;
        match answer {
            Ok(JobState::Running(hosts)) => {
                self.phase = Phase::Running;
                slots.follow(hosts);
            }
            Ok(JobState::Suspended) => self.phase = Phase::Suspended,
            Ok(JobState::Ending(why)) => self.phase = Phase::Ending(why),
            Err(why) => self.error = Some(why),
        }
        if std::mem::take(&mut self.question) == Question::Outdated && self.ending().is_none() {
            self.question = Question::Open;
            cx.command(Command::CheckJob);
        } else {
            cx.timers.cancel(Timer::JobAnswer);
        }
        if self.is_suspended() {
            cx.timers.set(Timer::JobCheck, SUSPENDED_INTERVAL);
        } else {
            cx.timers.cancel(Timer::JobCheck);
        }
    }

    /// A node has been continued.
    pub fn may_have_resumed(&mut self, cx: &mut Context) {
        if self.is_suspended() || self.is_being_asked() {
            self.ask(cx);
        }
    }

    pub fn is_being_asked(&self) -> bool {
        self.question != Question::None
    }

    /// Whether an answer is due soon enough to be worth waiting for.
    pub fn is_awaited(&self, cx: &Context) -> bool {
        cx.timers.is_set(Timer::JobAnswer)
    }

    pub fn is_suspended(&self) -> bool {
        self.phase == Phase::Suspended
    }

    /// Why it is ending, if it is known to be.
    pub fn ending(&self) -> Option<&str> {
        match &self.phase {
            Phase::Ending(why) => Some(why),
            _ => None,
        }
    }

    pub fn error(&self) -> Option<&str> {
        self.error.as_deref()
    }
}

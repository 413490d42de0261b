//! What the user is told of a family: its `brood:` lines, and the status of its `srun`.

use super::Action;
use super::context::Context;
use super::job::Job;
use crate::model::limits;
use std::collections::VecDeque;

/// What `srun` exits with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinalStatus {
    /// Whatever Slurm makes of the first step.
    Own,
    /// That, unless it is 0.
    Fallback(u8),
    Override(u8),
}

/// How a family has ended.
#[derive(Clone, Debug, PartialEq)]
pub struct Summary {
    pub status: FinalStatus,
    /// A line for the user, unless the first step turns out to have been killed.
    pub unless_killed: Option<String>,
}

#[derive(Default)]
pub struct Account {
    /// The topics of the latest lines, which are not said again.
    topics: VecDeque<String>,
    /// Lines that wait to hear whether the job itself is ending, and whether each is worth saying
    /// even then.
    unsaid: Vec<(String, bool)>,
    unless_killed: Option<String>,
    /// The family's first non-zero status.
    status: Option<u8>,
    /// Whether anything but the first world's own exits has gone wrong.
    overruled: bool,
    /// Whether a rank of the first world may have failed before `status`, unseen.
    unsure: bool,
    /// The first world's status, where the launcher has told it and not Slurm.
    own: u8,
}

impl Account {
    pub fn say(&mut self, cx: &mut Context, line: String) {
        self.say_about(cx, line.clone(), line);
    }

    /// Says a line, unless one on the same topic has been said.
    pub fn say_about(&mut self, cx: &mut Context, topic: String, line: String) {
        if self.topics.contains(&topic) {
            return;
        }
        if self.topics.len() == limits::REMEMBERED_COMPLAINTS {
            self.topics.pop_front();
        }
        self.topics.push_back(topic);
        cx.act(Action::Say(line));
    }

    /// Says why something has failed, or else that the job is ending, which is then the true cause.
    /// A line that `stands` is added to that.
    pub fn explain(&mut self, line: String, stands: bool) {
        self.unsaid.push((line, stands));
    }

    pub fn flush(&mut self, cx: &mut Context, job: &Job, number: u32) {
        if job.is_awaited(cx) {
            return;
        }
        for (line, stands) in std::mem::take(&mut self.unsaid) {
            let Some(why) = job.ending() else {
                self.say(cx, line);
                continue;
            };
            let topic = format!("job {number} {why}");
            let line = if stands { format!("{topic}, and then {line}") } else { topic.clone() };
            self.say_about(cx, topic, line);
        }
    }

    pub fn is_flushed(&self) -> bool {
        self.unsaid.is_empty()
    }

    pub fn say_unless_killed(&mut self, line: String) {
        if self.topics.is_empty() {
            self.unless_killed = Some(line);
        }
    }

    /// `overrules` is false for what Slurm sees for itself: a plain exit in the first world.
    pub fn note_status(&mut self, status: u8, overrules: bool) {
        if status != 0 {
            self.status.get_or_insert(status);
            self.overruled |= overrules;
        }
    }

    pub fn note_own_status(&mut self, status: u8) {
        self.own = status;
    }

    /// What was taken for the first failure has turned out to be a reaction to this one.
    pub fn correct_status(&mut self, status: u8) {
        self.status = Some(status);
    }

    /// A rank of the first world has ended with a status that only Slurm knows.
    pub fn note_unknown_status(&mut self) {
        self.unsure |= self.status.is_none();
    }

    /// The first world is being killed, so Slurm's status for it will say nothing.
    pub fn disregard_own_status(&mut self) {
        self.unsure = false;
    }

    pub fn status(&self) -> Option<u8> {
        self.status
    }

    pub fn summary(&self) -> Summary {
        let status = match self.status.filter(|_| self.overruled) {
            None if self.own != 0 => FinalStatus::Override(self.own),
            None => FinalStatus::Own,
            Some(status) if self.unsure => FinalStatus::Fallback(status),
            Some(status) => FinalStatus::Override(status),
        };
        Summary { status, unless_killed: self.unless_killed.clone() }
    }
}

//! Suspending and killing the local ranks, and stopping the clock while Slurm suspends them.

use super::context::{Context, Timer};
use super::{Action, Survey};
use crate::model::{Proc, Time};
use crate::wire::link::{Findings, Up};
use libc::{SIGCONT, SIGTSTP};
use std::time::Duration;

/// Only a parent is told that a process has stopped, so a suspension has to look.
const LOOK_INTERVAL: Duration = Duration::from_millis(10);

/// How long a process in the kernel, as on a hung file system, is waited for to stop. It will
/// before it runs again.
const STOP_TIME: Duration = Duration::from_secs(5);

/// How long PMIx clients have to act on the news of a lost peer.
pub const EVENT_TIME: Duration = Duration::from_millis(500);

/// Slurm stops a step two seconds after SIGTSTP. A server that is still running this long after
/// was only sent the signal, as by `scancel`.
const FREEZE_TIME: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Control {
    killing: bool,
    suspension: Option<Suspension>,
    /// Deadlines stand still while the hub says so, and while Slurm has suspended the step.
    held: bool,
    frozen: bool,
}

struct Suspension {
    sequence: u64,
    grace_ends: Time,
}

impl Control {
    pub fn is_killing(&self) -> bool {
        self.killing
    }

    pub fn kill<T>(&mut self, cx: &mut Context<T>) {
        self.killing = true;
        cx.timers.cancel(Timer::Kill);
        cx.act(Action::Kill);
    }

    /// Kills once PMIx clients have had time to hear who was lost.
    pub fn kill_after_notice<T>(&mut self, cx: &mut Context<T>, lost: Proc) {
        if !self.killing && !cx.timers.is_set(Timer::Kill) {
            cx.act(Action::ReportLost(lost));
            cx.timers.set(Timer::Kill, EVENT_TIME);
        }
    }

    pub fn suspend<T>(&mut self, cx: &mut Context<T>, sequence: u64, grace: Duration) {
        self.end_suspension(cx);
        let grace_ends = cx.timers.now().saturating_add(grace);
        self.suspension = Some(Suspension { sequence, grace_ends });
        cx.act(Action::SignalAll(SIGTSTP));
        cx.act(Action::Survey);
    }

    pub fn surveyed<T>(&mut self, cx: &mut Context<T>, survey: &Survey) {
        let Some(Suspension { grace_ends, .. }) = self.suspension else { return };
        let now = cx.timers.now();
        if !survey.running || now >= grace_ends.saturating_add(STOP_TIME) {
            return self.end_suspension(cx);
        }
        // The grace period is for those that have a handler; it ends once they have all stopped.
        if now >= grace_ends || !survey.catching {
            cx.act(Action::Halt);
        }
        cx.timers.set(Timer::Look, LOOK_INTERVAL);
    }

    pub fn resume<T>(&mut self, cx: &mut Context<T>, sequence: u64) {
        self.end_suspension(cx);
        cx.act(Action::SignalAll(SIGCONT));
        confirm(cx, sequence);
    }

    pub fn hold<T>(&mut self, cx: &mut Context<T>, held: bool) {
        self.held = held;
        cx.timers.set_paused(self.held || self.frozen);
    }

    /// The hub hears of every SIGCONT, as a step that began during a suspension saw no SIGTSTP.
    pub fn freeze<T>(&mut self, cx: &mut Context<T>, frozen: bool) {
        self.frozen = frozen;
        cx.timers.set_paused(self.held || self.frozen);
        if frozen {
            cx.timers.set(Timer::Thaw, FREEZE_TIME);
        } else {
            cx.timers.cancel(Timer::Thaw);
        }
        cx.tell(Up::Frozen(frozen));
    }

    fn end_suspension<T>(&mut self, cx: &mut Context<T>) {
        cx.timers.cancel(Timer::Look);
        if let Some(suspension) = self.suspension.take() {
            confirm(cx, suspension.sequence);
        }
    }
}

pub fn confirm<T>(cx: &mut Context<T>, sequence: u64) {
    cx.tell(Up::Obeyed { sequence, findings: Findings::default() });
}

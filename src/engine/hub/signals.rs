//! The signals that the hub's own process gets, and those that Slurm sends the ranks meanwhile.
//!
//! Slurm may signal the launcher and the ranks together, and a batch script may pass its own SIGTERM
//! on. So a signal that may be Slurm's is held for a moment, and dropped if the ranks have had it.

use super::Action;
use super::context::{Context, Timer};
use super::job::Job;
use super::report::KILLED;
use super::world::World;
use super::worlds::Worlds;
use crate::model::{LOCAL_JOB, WorldId};
use crate::wire::control::State;
use crate::wire::link::Order;
use libc::{SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP};
use std::time::Duration;

/// A second SIGINT this soon after the first is not passed on, but kills.
const INTERRUPT_TIME: Duration = Duration::from_secs(1);

/// How long after the launcher, and how long before it, the ranks may get the same signal of Slurm's.
const HOLD_TIME: Duration = Duration::from_millis(500);
const ECHO_TIME: Duration = Duration::from_secs(1);

/// How long a family that was killed on request waits for the reader of its last output.
const OUTPUT_TIME: Duration = Duration::from_secs(2);

/// A signal that the hub's process has had.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Signal {
    pub number: i32,
    pub source: Source,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    /// slurmstepd has sent it to `brood run`.
    Slurm,
    /// Anyone else has.
    Other,
    /// It came to an `srun` whose own step has ended, and is to end what that has spawned.
    Srun,
}

/// The family must be killed now, for this reason and with this status.
pub struct Verdict(pub String, pub u8);

pub struct Signals {
    /// The time between the launcher's SIGTERM and SIGKILL.
    grace: Duration,
    held: Vec<Signal>,
    /// The SIGTERM or SIGHUP that has been passed on.
    ending: Option<i32>,
    /// Those for worlds whose ranks do not all run yet.
    undelivered: Vec<(WorldId, i32)>,
    /// The worlds that Ctrl-Z has suspended.
    suspended: Vec<WorldId>,
    /// Whether the family has been killed on request.
    is_hurried: bool,
}

impl Signals {
    pub fn new(grace: Duration) -> Self {
        Self {
            grace,
            held: Vec::new(),
            ending: None,
            undelivered: Vec::new(),
            suspended: Vec::new(),
            is_hurried: false,
        }
    }

    pub fn hurry(&mut self) {
        self.is_hurried = true;
    }

    /// How long the last output may wait for its reader. Absent for as long as there is one.
    pub fn output_time(&self, cx: &Context) -> Option<Duration> {
        if self.is_hurried { Some(OUTPUT_TIME) } else { cx.timers.left(Timer::Grace) }
    }

    pub fn take(
        &mut self,
        cx: &mut Context,
        (worlds, job): (&mut Worlds, &mut Job),
        signal: Signal,
    ) -> Option<Verdict> {
        let Signal { number, source } = signal;
        let may_be_slurms =
            source == Source::Slurm || is_ending(number) && worlds.root().job != LOCAL_JOB;
        // Slurm cannot signal ranks that have yet to be started.
        if !may_be_slurms || is_ending(number) && worlds.iter().len() == 0 {
            return self.obey(cx, worlds, signal);
        }
        if is_ending(number) {
            job.ask(cx);
        }
        if !cx.timers.is_set(Timer::Echo(as_slurm_sends(number)))
            && !cx.timers.is_set(Timer::Held(number))
        {
            cx.timers.set(Timer::Held(number), HOLD_TIME);
            self.held.push(signal);
        }
        None
    }

    /// Slurm has sent some of the ranks a signal.
    pub fn slurm_has_sent(&mut self, cx: &mut Context, number: i32) {
        cx.timers.set(Timer::Echo(number), ECHO_TIME);
        if !matches!(number, SIGTSTP | SIGCONT) {
            cx.timers.set(Timer::Signalled, self.grace);
        }
        for held in self.held.extract_if(.., |held| as_slurm_sends(held.number) == number) {
            cx.timers.cancel(Timer::Held(held.number));
        }
    }

    /// Takes [`Timer::Held`].
    pub fn release(
        &mut self,
        cx: &mut Context,
        (worlds, job): (&mut Worlds, &Job),
        number: i32,
    ) -> Option<Verdict> {
        let signal = self.held.extract_if(.., |held| held.number == number).next()?;
        // Slurm's own is then on its way.
        if is_ending(number) && job.ending().is_some() {
            return None;
        }
        self.obey(cx, worlds, signal)
    }

    fn obey(
        &mut self,
        cx: &mut Context,
        worlds: &mut Worlds,
        Signal { number, source }: Signal,
    ) -> Option<Verdict> {
        let root = worlds.root();
        let may_interrupt = worlds.get(root).is_some_and(|root| root.state() == State::Running)
            && !cx.timers.is_set(Timer::Interrupt);
        let killed = || {
            Verdict(format!("the launcher got signal {number}, so all ranks are killed"), KILLED)
        };
        match number {
            _ if source == Source::Srun => {
                let reason =
                    format!("srun got signal {number}, so its spawned steps are terminated");
                return Some(Verdict(reason, 128 + number as u8));
            }
            // Many senders repeat themselves, and a rank's handler may take only one.
            SIGTERM | SIGHUP if self.ending.is_some() => return None,
            SIGTERM | SIGHUP if worlds.iter().len() == 0 => return Some(killed()),
            SIGTERM | SIGHUP => {
                self.ending = Some(number);
                // After Slurm's `--signal=B:TERM`, it is for Slurm to say how long the ranks have.
                if source != Source::Slurm {
                    cx.timers.set(Timer::Grace, self.grace);
                }
                for id in worlds.select(World::is_live) {
                    worlds.get_mut(id).map(World::warn);
                    self.undelivered.push((id, number));
                }
            }
            SIGQUIT => return Some(killed()),
            SIGINT if !may_interrupt => return Some(killed()),
            _ => {
                if number == SIGINT {
                    cx.timers.set(Timer::Interrupt, INTERRUPT_TIME);
                }
                cx.timers.set(Timer::Signalled, self.grace);
                self.undelivered.push((root, number));
            }
        }
        None
    }

    /// Passes signals on to the worlds that are ready for them.
    pub fn advance(&mut self, cx: &mut Context, worlds: &mut Worlds) {
        let is_ready = |(id, _): &mut (WorldId, i32)| match worlds.get(*id) {
            Some(world) => world.state() != State::Starting,
            None => worlds.iter().len() > 0,
        };
        for (id, number) in self.undelivered.extract_if(.., is_ready).collect::<Vec<_>>() {
            let Some(world) = worlds.get_mut(id) else { continue };
            world.order(cx, Order::Forward(number));
            // Ranks that stand still could not save their work.
            if is_ending(number) && world.state() == State::Suspended {
                world.set_suspended(false);
                world.order(cx, Order::Resume);
            }
        }
    }

    /// Takes [`Timer::Grace`]. Gives the line for the user, unless Slurm has taken over.
    pub fn end_grace(&self, worlds: &Worlds, job: &Job) -> Option<String> {
        let is_ours = job.ending().is_none() && worlds.iter().any(World::is_live);
        let (signal, seconds) = (self.ending.filter(|_| is_ours)?, self.grace.as_secs_f64());
        Some(format!(
            "the ranks had not ended {seconds} s after signal {signal}, and are killed: raise \
             BROOD_KILL_WAIT if they need longer"
        ))
    }

    /// Ctrl-Z. The nodes go on with it while this process stands still.
    pub fn suspend(&mut self, cx: &mut Context, worlds: &mut Worlds, stop_with: i32) {
        for id in worlds.select(|world| world.is_live() && !world.is_paused()) {
            let Some(world) = worlds.get_mut(id) else { continue };
            world.set_suspended(true);
            world.order(cx, Order::Suspend);
            self.suspended.push(id);
        }
        cx.act(Action::Stop(stop_with));
    }

    pub fn resume(&mut self, cx: &mut Context, worlds: &mut Worlds) {
        for id in std::mem::take(&mut self.suspended) {
            let Some(world) = worlds.get_mut(id) else { continue };
            world.set_suspended(false);
            world.order(cx, Order::Resume);
        }
    }
}

fn is_ending(signal: i32) -> bool {
    matches!(signal, SIGTERM | SIGHUP)
}

/// When a job ends, `salloc` hangs up on its command while the ranks get SIGTERM.
fn as_slurm_sends(signal: i32) -> i32 {
    if is_ending(signal) { SIGTERM } else { signal }
}

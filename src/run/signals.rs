//! The signals that `brood run` gets, and its `--timeout`, from its first moment to its last.
//!
//! A thread takes both. While there is a hub, that decides what they mean. Before, nothing has
//! started that could be lost, and after, only output is left to write: then they end the run.

use crate::engine::hub::{Event, KILLED, Signal, Source, TIMED_OUT};
use crate::hub::Remote;
use crate::os::signal::{self, Received, SignalFd};
use crate::os::{self, fd, own, process, procfs};
use libc::{SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGSTOP, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2};
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// How long after `--timeout` the run ends, whatever has become of its nodes and its output.
const TIMEOUT_MARGIN: Duration = Duration::from_secs(30);

/// The least by which waiting for slots puts `--timeout` off at a time.
const LEAST_DELAY: Duration = Duration::from_millis(100);

/// How long a run whose ranks have ended may go on after a signal, to write their last output.
const LAST_OUTPUT_TIME: Duration = Duration::from_secs(2);

/// How long a last line may wait for room on standard error.
const LAST_LINE_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub struct Watch(Arc<Mutex<Stage>>);

#[derive(Default)]
pub struct Stage {
    hub: Option<Remote>,
    /// The signals for the ranks that have come before the hub.
    early: Vec<Signal>,
}

enum Alarm {
    /// With when it is due if the run never waits for slots.
    Timeout(Instant),
    Exit {
        status: u8,
        line: String,
    },
}

impl Watch {
    /// Must come before any other thread.
    pub fn start(timeout: Option<Duration>) -> Result<Self, String> {
        let mut signals = vec![SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2];
        // As under `nohup`.
        signals.extend([SIGHUP, SIGTSTP].into_iter().filter(|&number| !signal::is_ignored(number)));
        signal::block(&signals);
        signal::block(&[SIGCONT]);
        let watch = Self::default();
        let start = || {
            let (own, signals) = (watch.clone(), SignalFd::new(&signals)?);
            let alarm =
                timeout.map(|time| Instant::now() + time).map(|due| (due, Alarm::Timeout(due)));
            signal::spawn_thread("brood signals", move || own.serve(&signals, alarm))
        };
        start().map_err(|error: io::Error| super::cannot_start(&error))?;
        Ok(watch)
    }

    /// No signal is acted on while this is held, as a hub is being started.
    pub fn stage(&self) -> MutexGuard<'_, Stage> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self, signals: &SignalFd, mut alarm: Option<(Instant, Alarm)>) {
        loop {
            let left =
                alarm.as_ref().map(|(time, _)| time.saturating_duration_since(Instant::now()));
            let _ = fd::readable(signals, left);
            let mut stage = self.stage();
            while let Some(received) = signals.take() {
                let next = stage.take(received);
                alarm = alarm.into_iter().chain(next).min_by_key(|&(time, _)| time);
            }
            match alarm.take_if(|(time, _)| *time <= Instant::now()) {
                Some((_, Alarm::Timeout(due))) => alarm = Some(stage.time_out(due)),
                Some((_, Alarm::Exit { status, line })) => exit(status, &line),
                None => {}
            }
        }
    }
}

impl Stage {
    pub fn hand_to(&mut self, hub: Remote) {
        self.early.drain(..).for_each(|signal| _ = hub.post(Event::Signalled(signal)));
        self.hub = Some(hub);
    }

    /// False if there is no hub yet, or none any more.
    fn post(&self, event: Event) -> bool {
        self.hub.as_ref().is_some_and(|hub| hub.post(event))
    }

    fn take(&mut self, Received { number, sender, uid }: Received) -> Option<(Instant, Alarm)> {
        // Where /proc hides other users' processes, root's word must do.
        let is_stepd =
            |pid| procfs::stat(pid).map_or(uid == 0 && os::uid() != 0, |stat| stat.is_slurmstepd);
        let is_slurms = sender.is_some_and(is_stepd);
        let signal =
            Signal { number, source: if is_slurms { Source::Slurm } else { Source::Other } };
        if number == SIGTSTP {
            // The terminal's is dropped where no shell would ever continue this process.
            let stop_with = if sender.is_none() { SIGTSTP } else { SIGSTOP };
            // Slurm suspends the ranks itself.
            if is_slurms || !self.post(Event::Suspend(stop_with)) {
                signal::stop_self(SIGTSTP);
            }
            return None;
        }
        if self.post(Event::Signalled(signal)) {
            return None;
        }
        if matches!(number, SIGUSR1 | SIGUSR2) {
            self.early.push(signal);
            return None;
        }
        let (time, when) = match self.hub {
            Some(_) => (LAST_OUTPUT_TIME, "before all output was written"),
            None => (Duration::ZERO, "before any rank was started"),
        };
        let line = format!("the launcher got signal {number} {when}");
        Some((Instant::now() + time, Alarm::Exit { status: 128 + number as u8, line }))
    }

    fn time_out(&self, due: Instant) -> (Instant, Alarm) {
        let put_off = due + self.hub.as_ref().map_or(Duration::ZERO, Remote::queue_time);
        if put_off > Instant::now() {
            return (put_off.max(Instant::now() + LEAST_DELAY), Alarm::Timeout(due));
        }
        let time = match self.hub {
            Some(_) if self.post(Event::TimedOut) => TIMEOUT_MARGIN,
            Some(_) => LAST_OUTPUT_TIME,
            None => Duration::ZERO,
        };
        (Instant::now() + time, Alarm::Exit { status: KILLED, line: TIMED_OUT.into() })
    }
}

/// Keepers end when their links do. An `srun` that waits for its step must be told.
fn exit(status: u8, line: &str) -> ! {
    let own = std::process::id() as i32;
    for child in procfs::tree(&[own], &[]).iter().filter(|stat| stat.parent == own) {
        process::signal(child.pid, SIGTERM);
    }
    os::say_within(line, LAST_LINE_TIME);
    own::exit_now(status)
}

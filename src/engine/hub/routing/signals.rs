//! The signals that `brood run` gets. It treats them as `srun --disable-status` does.

use super::Hub;
use crate::engine::hub::context::Timer;
use crate::engine::hub::diagnosis::KILLED;
use crate::wire::control::State;
use crate::wire::link::{Down, Order};
use libc::{SIGALRM, SIGINT, SIGUSR1, SIGUSR2};
use std::time::Duration;

/// A second SIGINT this soon after the first is not passed on, but kills.
const INTERRUPT_TIME: Duration = Duration::from_secs(1);

impl Hub {
    pub(super) fn signalled(&mut self, signal: i32) {
        let root = self.worlds.get(self.worlds.root());
        let may_interrupt = root.is_some_and(|root| root.state() == State::Running)
            && !self.cx.timers.is_set(Timer::Interrupt);
        match signal {
            SIGUSR1 | SIGUSR2 => {}
            SIGINT if may_interrupt => self.cx.timers.set(Timer::Interrupt, INTERRUPT_TIME),
            SIGALRM => return self.kill_family("the time of --timeout is up".into(), KILLED),
            _ => {
                let reason = format!("the launcher got signal {signal}, so all ranks are killed");
                // Slurm sends SIGTERM when it ends the job, which is then the true cause.
                if self.kill_everything(&reason, KILLED) {
                    self.job.ask(&mut self.cx);
                    self.account.explain(reason, false);
                }
                return;
            }
        }
        // No order has this number, so the nodes' answers are dropped.
        let order = Down::Order { sequence: 0, order: Order::Forward(signal) };
        root.inspect(|root| root.broadcast(&mut self.cx, &order));
    }
}

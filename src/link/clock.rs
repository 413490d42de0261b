//! Waiting for events, on a monotonic clock that leaves out the time this process was stopped.

use crate::model::Time;
use mio::{Events, Poll};
use std::io;
use std::time::{Duration, Instant};

pub struct Clock {
    start: Instant,
    stopped: Duration,
}

impl Default for Clock {
    fn default() -> Self {
        Self { start: Instant::now(), stopped: Duration::ZERO }
    }
}

impl Clock {
    pub fn now(&self) -> Time {
        self.start.elapsed().saturating_sub(self.stopped)
    }

    /// Waits for events, or until `deadline`.
    ///
    /// With all signals blocked, `epoll_wait` is interrupted only when the process has been
    /// stopped or frozen. It is not known for how long, so none of that wait counts.
    pub fn wait(
        &mut self,
        poll: &mut Poll,
        events: &mut Events,
        deadline: Option<Time>,
    ) -> io::Result<()> {
        let before = self.now();
        match poll.poll(events, deadline.map(|deadline| deadline.saturating_sub(before))) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {
                self.stopped += self.now() - before;
                Ok(())
            }
            outcome => outcome,
        }
    }
}

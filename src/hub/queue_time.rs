//! How long a family has waited for slots. That time counts against no timeout.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// The waits that are over, and when the present one has begun.
#[derive(Clone, Default)]
pub struct QueueTime(Arc<Mutex<(Duration, Option<Instant>)>>);

impl QueueTime {
    pub fn set_running(&self, is_running: bool) {
        let total = self.read();
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) =
            (total, is_running.then(Instant::now));
    }

    pub fn read(&self) -> Duration {
        let (earlier, since) = *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        earlier + since.map_or(Duration::ZERO, |since| since.elapsed())
    }
}

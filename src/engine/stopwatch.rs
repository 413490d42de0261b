//! The clock that deadlines run on, which stands still while a step is suspended.

use crate::model::Time;

#[derive(Default)]
pub struct Stopwatch {
    /// All the time spent in earlier pauses.
    lost: Time,
    paused_at: Option<Time>,
}

impl Stopwatch {
    pub fn set_paused(&mut self, paused: bool, now: Time) {
        match (self.paused_at, paused) {
            (None, true) => self.paused_at = Some(now),
            (Some(since), false) => (self.lost, self.paused_at) = (self.lost + (now - since), None),
            _ => {}
        }
    }

    pub fn is_paused(&self) -> bool {
        self.paused_at.is_some()
    }

    pub fn read(&self, now: Time) -> Time {
        self.paused_at.unwrap_or(now) - self.lost
    }

    /// When it will read the earliest of `readings`; never, while it is paused.
    pub fn reaches(&self, readings: impl IntoIterator<Item = Option<Time>>) -> Option<Time> {
        let earliest = readings.into_iter().flatten().min().filter(|_| !self.is_paused())?;
        Some(earliest.saturating_add(self.lost))
    }
}

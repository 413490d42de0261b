//! All the deadlines of one engine, in one table.
//!
//! There are two clocks. The active one stands still while the job is suspended, and is for the
//! deadlines that users' work runs against. The other is for what must happen regardless.

use crate::model::Time;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// The name of a deadline.
pub trait Key: Copy + Ord {
    /// Whether it runs on the active clock.
    fn pauses(&self) -> bool;
}

pub struct Timers<K> {
    now: Time,
    paused_at: Option<Time>,
    /// All the time spent in earlier pauses.
    paused_for: Duration,
    due: BTreeMap<K, Time>,
    steady: BTreeSet<(Time, K)>,
    pausing: BTreeSet<(Time, K)>,
}

impl<K> Default for Timers<K> {
    fn default() -> Self {
        Self {
            now: Time::ZERO,
            paused_at: None,
            paused_for: Duration::ZERO,
            due: BTreeMap::new(),
            steady: BTreeSet::new(),
            pausing: BTreeSet::new(),
        }
    }
}

impl<K: Key> Timers<K> {
    pub fn set_now(&mut self, now: Time) {
        self.now = now;
    }

    pub fn now(&self) -> Time {
        self.now
    }

    /// What the active clock reads.
    pub fn active_time(&self) -> Time {
        self.paused_at.unwrap_or(self.now) - self.paused_for
    }

    pub fn is_paused(&self) -> bool {
        self.paused_at.is_some()
    }

    pub fn set_paused(&mut self, paused: bool) {
        if paused {
            self.paused_at.get_or_insert(self.now);
        } else if let Some(since) = self.paused_at.take() {
            self.paused_for += self.now - since;
        }
    }

    /// Starts a timer, or starts it again.
    pub fn set(&mut self, key: K, after: Duration) {
        self.cancel(key);
        let start = if key.pauses() { self.active_time() } else { self.now };
        let due = start.saturating_add(after);
        self.due.insert(key, due);
        self.queue(key).insert((due, key));
    }

    /// Starts a timer unless it is running.
    pub fn set_once(&mut self, key: K, after: Duration) {
        if !self.is_set(key) {
            self.set(key, after);
        }
    }

    /// Gives one timer's deadline to another on the same clock, if it has one.
    pub fn hand_over(&mut self, from: K, to: K) {
        if let Some(left) = self.left(from) {
            self.cancel(from);
            self.set(to, left);
        }
    }

    /// How long a timer has yet to run.
    pub fn left(&self, key: K) -> Option<Duration> {
        let now = if key.pauses() { self.active_time() } else { self.now };
        self.due.get(&key).map(|due| due.saturating_sub(now))
    }

    pub fn is_set(&self, key: K) -> bool {
        self.due.contains_key(&key)
    }

    pub fn cancel(&mut self, key: K) {
        if let Some(due) = self.due.remove(&key) {
            self.queue(key).remove(&(due, key));
        }
    }

    /// Takes out one timer that has run out.
    pub fn expire(&mut self) -> Option<K> {
        let steady = self.steady.first().filter(|(due, _)| *due <= self.now);
        let pausing = self.pausing.first().filter(|(due, _)| *due <= self.active_time());
        let &(_, key) = steady.or(pausing)?;
        self.cancel(key);
        Some(key)
    }

    pub fn next_deadline(&self) -> Option<Time> {
        let steady = self.steady.first().map(|&(due, _)| due);
        let pausing = self.pausing.first().and_then(|&(due, _)| self.when_active_reads(due));
        steady.into_iter().chain(pausing).min()
    }

    /// When the active clock will show `reading`. Never, while it is paused.
    pub fn when_active_reads(&self, reading: Time) -> Option<Time> {
        (!self.is_paused()).then(|| reading.saturating_add(self.paused_for))
    }

    fn queue(&mut self, key: K) -> &mut BTreeSet<(Time, K)> {
        if key.pauses() { &mut self.pausing } else { &mut self.steady }
    }
}

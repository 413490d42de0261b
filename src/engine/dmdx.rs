//! The direct-modex tracker: who waits for which rank's data, and until when.
//!
//! The caller resolves a rank to its node `N`, carries the messages and reads the clock. Each
//! waiter `W` comes back out exactly once: from [`Tracker::process`], [`Tracker::send_failed`],
//! [`Tracker::node_lost`], [`Tracker::expire`] or [`Tracker::shut_down`]. Waiters for one rank
//! share a fetch but keep their own deadlines. Every step costs O(log n) for each waiter.

use super::pending::Pending;
use crate::model::{Failure, Time};
use crate::wire::modex::{self, Message, Target};
use bytes::Bytes;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub struct Tracker<N, W> {
    default_timeout: Duration,
    /// Each with the number of its fetch.
    waiters: Pending<(u64, W)>,
    fetches: Pending<Fetch<N>>,
    by_target: BTreeMap<Target, u64>,
    by_node: BTreeSet<(N, u64)>,
    /// The number of a fetch, and of one of its waiters.
    by_fetch: BTreeSet<(u64, u64)>,
}

struct Fetch<N> {
    target: Target,
    node: N,
}

/// A request that the caller must send to the target's node.
#[derive(Debug)]
pub struct Outgoing {
    pub sequence: u64,
    pub message: Bytes,
}

/// Waiters that must now be told the outcome.
#[derive(Debug, PartialEq)]
pub struct Answer<W> {
    pub waiters: Vec<W>,
    pub outcome: Result<Bytes, Failure>,
}

/// What a message from another node means.
#[derive(Debug, PartialEq)]
pub enum Processed<W> {
    /// It asks for a local rank's data: send [`modex::reply`] back, once.
    Serve {
        sequence: u64,
        target: Result<Target, Failure>,
    },
    Answered(Answer<W>),
    /// It was late, unknown or unreadable, and has been logged.
    Dropped,
}

impl<N: Copy + Ord, W> Tracker<N, W> {
    pub fn new(default_timeout: Duration) -> Self {
        Self {
            default_timeout,
            waiters: Pending::default(),
            fetches: Pending::default(),
            by_target: BTreeMap::new(),
            by_node: BTreeSet::new(),
            by_fetch: BTreeSet::new(),
        }
    }

    /// Tracks a waiter. Gives a request to send, unless one for that rank is under way.
    pub fn get(
        &mut self,
        target: Target,
        node: N,
        waiter: W,
        now: Time,
        timeout: Option<Duration>,
    ) -> Option<Outgoing> {
        let mut outgoing = None;
        let sequence = *self.by_target.entry(target).or_insert_with_key(|target| {
            let sequence = self.fetches.push(Fetch { target: target.clone(), node }, None);
            self.by_node.insert((node, sequence));
            outgoing = Some(Outgoing { sequence, message: modex::request(sequence, target) });
            sequence
        });
        let deadline = now.saturating_add(timeout.unwrap_or(self.default_timeout));
        self.by_fetch.insert((sequence, self.waiters.push((sequence, waiter), Some(deadline))));
        outgoing
    }

    pub fn process(&mut self, message: &[u8]) -> Processed<W> {
        match modex::decode(message) {
            Ok(Message::Request { sequence, target }) => {
                return Processed::Serve { sequence, target: target.or(Err(Failure::Malformed)) };
            }
            Ok(Message::Reply { sequence, outcome }) => match self.finish(sequence) {
                waiters if waiters.is_empty() => {
                    log::info!("dropped direct-modex reply {sequence}, which is late or unknown");
                }
                waiters => return Processed::Answered(Answer { waiters, outcome }),
            },
            Err(why) => log::warn!("dropped a message: {why}"),
        }
        Processed::Dropped
    }

    pub fn send_failed(&mut self, sequence: u64) -> Answer<W> {
        Answer { waiters: self.finish(sequence), outcome: Err(Failure::Unreachable) }
    }

    pub fn node_lost(&mut self, node: N) -> Answer<W> {
        let fetches = self.by_node.range((node, 0)..=(node, u64::MAX));
        let fetches: Vec<_> = fetches.map(|&(_, sequence)| sequence).collect();
        let waiters = fetches.into_iter().flat_map(|sequence| self.finish(sequence)).collect();
        Answer { waiters, outcome: Err(Failure::Unreachable) }
    }

    /// The timeout sweep.
    pub fn expire(&mut self, now: Time) -> Answer<W> {
        let mut waiters = Vec::new();
        while let Some((number, (sequence, waiter))) = self.waiters.expire(now) {
            waiters.push(waiter);
            self.by_fetch.remove(&(sequence, number));
            if self.first_waiter(sequence).is_none() {
                self.finish(sequence);
            }
        }
        Answer { waiters, outcome: Err(Failure::Timeout) }
    }

    pub fn shut_down(&mut self) -> Answer<W> {
        Answer { outcome: Err(Failure::Shutdown), ..self.expire(Time::MAX) }
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.waiters.next_deadline()
    }

    /// The number of waiters.
    pub fn len(&self) -> usize {
        self.waiters.len()
    }

    pub fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    fn first_waiter(&self, sequence: u64) -> Option<u64> {
        self.by_fetch.range((sequence, 0)..=(sequence, u64::MAX)).next().map(|&(_, number)| number)
    }

    fn finish(&mut self, sequence: u64) -> Vec<W> {
        if let Some(fetch) = self.fetches.remove(sequence) {
            self.by_target.remove(&fetch.target);
            self.by_node.remove(&(fetch.node, sequence));
        }
        let mut waiters = Vec::new();
        while let Some(number) = self.first_waiter(sequence) {
            self.by_fetch.remove(&(sequence, number));
            waiters.extend(self.waiters.remove(number).map(|(_, waiter)| waiter));
        }
        waiters
    }
}

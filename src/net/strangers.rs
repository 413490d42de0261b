//! The accepted connections that have yet to prove who they are, and which of them must go first.

use crate::model::{Time, limits};
use crate::wire::link::LinkId;
use rustix::process::{Resource, getrlimit};
use std::collections::{BTreeMap, BTreeSet};

/// Links are numbered as they come, so the first of each set is the oldest.
pub struct Strangers {
    /// Those that have not greeted, with their deadlines.
    mute: BTreeMap<LinkId, Time>,
    most_mute: usize,
    /// Those whose greeting needs the key. They have no deadline, as they may be suspended.
    greeted: BTreeSet<LinkId>,
}

/// How many mute strangers a loop keeps: few enough to leave it most of its descriptors.
pub fn allowance() -> usize {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (descriptors / 8).clamp(1, limits::STRANGERS as u64) as usize
}

impl Default for Strangers {
    fn default() -> Self {
        Self { mute: BTreeMap::new(), most_mute: allowance(), greeted: BTreeSet::new() }
    }
}

impl Strangers {
    pub fn add(&mut self, link: LinkId, now: Time) {
        self.mute.insert(link, now + limits::GREETING_TIME);
    }

    pub fn note_greeting(&mut self, link: LinkId) {
        if self.mute.remove(&link).is_some() {
            self.greeted.insert(link);
        }
    }

    pub fn remove(&mut self, link: LinkId) {
        self.mute.remove(&link);
        self.greeted.remove(&link);
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.mute.values().next().copied()
    }

    /// One that is late, or one too many.
    pub fn unwanted(&self, now: Time) -> Option<LinkId> {
        let crowded = self.mute.len() > self.most_mute;
        let mute = self.mute.first_key_value().filter(|&(_, &due)| crowded || due <= now);
        let greeted =
            self.greeted.first().filter(|_| self.greeted.len() > limits::GREETED_STRANGERS);
        mute.map(|(link, _)| link).or(greeted).copied()
    }

    /// The one to close when descriptors have run out.
    pub fn least_wanted(&self) -> Option<LinkId> {
        self.mute.keys().next().copied()
    }
}

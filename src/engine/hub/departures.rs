//! The ranks of one world that have ended, and the signs that others wait for them.

use crate::model::Exit;
use crate::wire::link::Phase;
use std::collections::BTreeMap;

/// An epoch counts the collectives of the whole world that a node has seen through.
#[derive(Default)]
pub struct Departures {
    exits: BTreeMap<u32, Exit>,
    /// The first rank that ended without having initialised.
    first_silent: Option<u32>,
    /// The ranks that died between their init and their finalize, of a signal that was not brood's.
    deaths_by_signal: Vec<(u32, Exit)>,
    /// The least epoch at which a rank ended, with that rank.
    earliest: Option<(u64, u32)>,
    /// The greatest epoch after which a rank waits in a collective.
    waiting: Option<u64>,
}

impl Departures {
    pub fn add(&mut self, rank: u32, exit: Exit, phase: Phase, epoch: u64) {
        self.exits.insert(rank, exit);
        if phase == Phase::Silent {
            self.first_silent.get_or_insert(rank);
        }
        if phase == Phase::Active && exit.signal().is_some() && exit != Exit::KilledByBrood {
            self.deaths_by_signal.push((rank, exit));
        }
        if self.earliest.is_none_or(|(least, _)| epoch < least) {
            self.earliest = Some((epoch, rank));
        }
    }

    pub fn note_waiting(&mut self, epoch: u64) {
        self.waiting = self.waiting.max(Some(epoch));
    }

    pub fn exit(&self, rank: u32) -> Option<Exit> {
        self.exits.get(&rank).copied()
    }

    pub fn ranks(&self) -> impl ExactSizeIterator<Item = u32> {
        self.exits.keys().copied()
    }

    pub fn any_failed(&self) -> bool {
        self.exits.values().any(|exit| exit.status() != 0)
    }

    pub fn deaths_by_signal(&self) -> &[(u32, Exit)] {
        &self.deaths_by_signal
    }

    /// A rank that has ended before a fence in which others wait.
    pub fn missed_in_fence(&self) -> Option<u32> {
        let (epoch, rank) = self.earliest?;
        (self.waiting >= Some(epoch)).then_some(rank)
    }

    pub fn first_silent(&self) -> Option<u32> {
        self.first_silent
    }
}

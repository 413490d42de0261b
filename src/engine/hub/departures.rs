//! The ranks of one world that have ended, and the signs that others wait for them.

use crate::model::Exit;
use crate::wire::link::Phase;
use std::collections::{BTreeMap, BTreeSet};

/// An epoch counts the collectives of the whole world that a node has seen through.
#[derive(Default)]
pub struct Departures {
    /// Each with the epoch at which it ended.
    exits: BTreeMap<u32, (Exit, u64)>,
    /// The ranks that ended without having initialised, in that order.
    silent: Vec<u32>,
    /// The ranks that died between their init and their finalize, of a signal that was not brood's.
    deaths_by_signal: Vec<(u32, Exit)>,
    /// Whether the launcher is killing the ranks, which their node servers cannot know.
    is_cancelled: bool,
    /// The ranks that have aborted, and whether any other has ended without finalizing.
    aborted: BTreeSet<u32>,
    any_left_early: bool,
    /// The least epoch at which a rank ended, with that rank.
    earliest: Option<(u64, u32)>,
    /// The greatest epoch after which a rank waits in a collective.
    waiting: Option<u64>,
    /// The ranks of which only the program has ended. Their tasks may run another.
    interrupted: BTreeSet<u32>,
    /// The ranks that the survivors have been told of.
    told: BTreeSet<u32>,
    /// Whether the tasks' next programs wait for a fresh start.
    troubled: bool,
}

impl Departures {
    /// A task has ended. If its program has before, that end is the one that counts.
    pub fn add(&mut self, rank: u32, exit: Exit, phase: Phase, epoch: u64) {
        if self.interrupted.remove(&rank) {
            return;
        }
        self.exits.insert(rank, (exit, epoch));
        self.any_left_early |= phase == Phase::Active && !self.aborted.contains(&rank);
        if phase == Phase::Silent {
            self.silent.push(rank);
        }
        let is_ours = exit == Exit::KilledByBrood || self.is_cancelled;
        if phase == Phase::Active && exit.signal().is_some() && !is_ours {
            self.deaths_by_signal.push((rank, exit));
        }
        if self.earliest.is_none_or(|(least, _)| epoch < least) {
            self.earliest = Some((epoch, rank));
        }
    }

    pub fn interrupt(&mut self, rank: u32, exit: Exit, epoch: u64) {
        self.add(rank, exit, Phase::Active, epoch);
        self.interrupted.insert(rank);
        self.troubled = true;
    }

    /// Whether a rank's task has not ended, though its program may have.
    pub fn task_runs(&self, rank: u32) -> bool {
        self.exit(rank).is_none() || self.is_interrupted(rank)
    }

    pub fn is_interrupted(&self, rank: u32) -> bool {
        self.interrupted.contains(&rank)
    }

    /// Notes that the survivors are told of these ranks, and gives those that are news.
    pub fn tell(&mut self, mut ranks: Vec<u32>) -> Vec<u32> {
        ranks.retain(|&rank| self.told.insert(rank));
        self.troubled |= !ranks.is_empty();
        ranks
    }

    pub fn told(&self) -> &BTreeSet<u32> {
        &self.told
    }

    pub fn is_troubled(&self) -> bool {
        self.troubled
    }

    /// Keeps only the tasks that have ended. Epochs count from 0 again.
    pub fn restart(&mut self) {
        let Self { mut exits, silent, interrupted, mut told, .. } = std::mem::take(self);
        exits.retain(|rank, _| !interrupted.contains(rank));
        exits.values_mut().for_each(|(_, epoch)| *epoch = 0);
        told.retain(|rank| exits.contains_key(rank));
        let earliest = exits.keys().next().map(|&rank| (0, rank));
        *self = Self { exits, silent, earliest, told, ..Self::default() };
    }

    pub fn note_cancel(&mut self) {
        self.is_cancelled = true;
    }

    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled
    }

    pub fn note_abort(&mut self, rank: u32) {
        self.aborted.insert(rank);
    }

    pub fn any_left_early(&self) -> bool {
        self.any_left_early
    }

    pub fn note_waiting(&mut self, epoch: u64) {
        self.waiting = self.waiting.max(Some(epoch));
    }

    pub fn exit(&self, rank: u32) -> Option<Exit> {
        self.exits.get(&rank).map(|&(exit, _)| exit)
    }

    /// The epoch that all of these ranks have reached, as far as that is known.
    pub fn epoch_of(&self, ranks: &[u32]) -> u64 {
        let epoch = |rank| self.exits.get(rank).map_or(0, |&(_, epoch)| epoch);
        ranks.iter().map(epoch).min().unwrap_or(0)
    }

    pub fn ranks(&self) -> impl ExactSizeIterator<Item = u32> {
        self.exits.keys().copied()
    }

    pub fn any_failed(&self) -> bool {
        self.exits.values().any(|(exit, _)| exit.status() != 0)
    }

    pub fn deaths_by_signal(&self) -> &[(u32, Exit)] {
        &self.deaths_by_signal
    }

    /// A rank that has ended before a fence in which others wait.
    pub fn missed_in_fence(&self) -> Option<u32> {
        let (epoch, rank) = self.earliest?;
        (self.waiting >= Some(epoch)).then_some(rank)
    }

    pub fn silent(&self) -> &[u32] {
        &self.silent
    }
}

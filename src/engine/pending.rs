//! Requests that await an answer, by sequence number and by deadline.
//!
//! Inserting, removing and expiring one each cost O(log n). A value comes out exactly once.

use crate::model::Time;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

pub struct Pending<T> {
    entries: BTreeMap<u64, (T, Option<Time>)>,
    deadlines: BTreeSet<(Time, u64)>,
    last: u64,
}

impl<T> Default for Pending<T> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), deadlines: BTreeSet::new(), last: 0 }
    }
}

impl<T> Pending<T> {
    /// Enqueues under the next sequence number, which starts at 1.
    pub fn push(&mut self, mut value: T, deadline: Option<Time>) -> u64 {
        loop {
            self.last += 1;
            match self.insert(self.last, value, deadline) {
                Ok(()) => return self.last,
                Err(refused) => value = refused,
            }
        }
    }

    /// Enqueues under the caller's number, or hands the value back if that is taken.
    pub fn insert(&mut self, sequence: u64, value: T, deadline: Option<Time>) -> Result<(), T> {
        let Entry::Vacant(entry) = self.entries.entry(sequence) else {
            return Err(value);
        };
        entry.insert((value, deadline));
        self.deadlines.extend(deadline.map(|deadline| (deadline, sequence)));
        Ok(())
    }

    pub fn remove(&mut self, sequence: u64) -> Option<T> {
        let (value, deadline) = self.entries.remove(&sequence)?;
        if let Some(deadline) = deadline {
            self.deadlines.remove(&(deadline, sequence));
        }
        Some(value)
    }

    /// Removes all that `wanted` picks, in O(n).
    pub fn remove_where(&mut self, mut wanted: impl FnMut(&T) -> bool) -> Vec<(u64, T)> {
        let picked: Vec<_> = self.iter().filter(|(_, v)| wanted(v)).map(|(n, _)| n).collect();
        picked.into_iter().filter_map(|number| Some((number, self.remove(number)?))).collect()
    }

    /// Removes the entry with the earliest deadline, if that has come.
    pub fn expire(&mut self, now: Time) -> Option<(u64, T)> {
        let &(_, sequence) = self.deadlines.first().filter(|(deadline, _)| *deadline <= now)?;
        Some((sequence, self.remove(sequence)?))
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    pub fn get(&self, sequence: u64) -> Option<&T> {
        self.entries.get(&sequence).map(|(value, _)| value)
    }

    pub fn get_mut(&mut self, sequence: u64) -> Option<&mut T> {
        self.entries.get_mut(&sequence).map(|(value, _)| value)
    }

    /// In the order of their numbers.
    pub fn iter(&self) -> impl Iterator<Item = (u64, &T)> {
        self.entries.iter().map(|(&sequence, (value, _))| (sequence, value))
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.entries.values_mut().map(|(value, _)| value)
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }
}

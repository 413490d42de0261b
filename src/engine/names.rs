//! The names that a job's ranks have published.

use crate::model::{Lifetime, Name};
use bytes::Bytes;
use std::collections::BTreeMap;

/// A key has one lasting value, or a queue of values to be read once: Open MPI clients that
/// connect to one port at the same time all publish under the same key.
#[derive(Default)]
pub struct Names(BTreeMap<Bytes, Vec<(Name, Lifetime)>>);

impl Names {
    /// Whether `key` may be published now.
    pub fn is_free(&self, key: &Bytes, lifetime: Lifetime) -> bool {
        let both_once = |&(_, other): &(Name, _)| lifetime == other && other == Lifetime::FirstRead;
        self.0.get(key).is_none_or(|entries| entries.iter().all(both_once))
    }

    pub fn insert(&mut self, name: Name, lifetime: Lifetime) {
        self.0.entry(name.key.clone()).or_default().push((name, lifetime));
    }

    /// The oldest value of each of `keys` that has one.
    pub fn find(&self, keys: &[Bytes]) -> Vec<(Name, Lifetime)> {
        keys.iter().filter_map(|key| self.0.get(key)?.first().cloned()).collect()
    }

    pub fn remove(&mut self, name: &Name) {
        let Some(entries) = self.0.get_mut(&name.key) else { return };
        if let Some(at) = entries.iter().position(|(other, _)| other == name) {
            entries.remove(at);
        }
        if entries.is_empty() {
            self.0.remove(&name.key);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &(Name, Lifetime)> {
        self.0.values().flatten()
    }

    /// Removes all that `wanted` picks.
    pub fn remove_where(&mut self, wanted: impl Fn(&Name) -> bool) -> Vec<Name> {
        let picked: Vec<_> = self.iter().map(|(n, _)| n).filter(|n| wanted(n)).cloned().collect();
        picked.iter().for_each(|name| self.remove(name));
        picked
    }
}

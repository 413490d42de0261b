//! The names that a job's ranks have published.

use crate::model::{Lifetime, Name, WorldId, limits};
use bytes::Bytes;
use std::collections::BTreeMap;

/// A key has one lasting value, or a queue of values to be read once: Open MPI clients that
/// connect to one port at the same time all publish under the same key.
#[derive(Default)]
pub struct Names {
    entries: BTreeMap<Bytes, Vec<(Name, Lifetime)>>,
    bytes: usize,
}

/// About what a name takes in memory.
fn size(name: &Name) -> usize {
    name.key.len() + name.value.bytes().len() + 256
}

impl Names {
    /// Whether `key` may be published now.
    pub fn is_free(&self, key: &Bytes, lifetime: Lifetime) -> bool {
        let both_once = |&(_, other): &(Name, _)| lifetime == other && other == Lifetime::FirstRead;
        self.entries.get(key).is_none_or(|entries| entries.iter().all(both_once))
    }

    pub fn has_room_for(&self, names: &[Name]) -> bool {
        self.bytes + names.iter().map(size).sum::<usize>() <= limits::NAMES
    }

    pub fn insert(&mut self, name: Name, lifetime: Lifetime) {
        self.bytes += size(&name);
        self.entries.entry(name.key.clone()).or_default().push((name, lifetime));
    }

    /// The values of a key, oldest first.
    pub fn under(&self, key: &[u8]) -> &[(Name, Lifetime)] {
        self.entries.get(key).map_or(&[], Vec::as_slice)
    }

    pub fn remove(&mut self, name: &Name) {
        let Some(entries) = self.entries.get_mut(&name.key) else { return };
        if let Some(at) = entries.iter().position(|(other, _)| other == name) {
            entries.remove(at);
            self.bytes -= size(name);
        }
        if entries.is_empty() {
            self.entries.remove(&name.key);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &(Name, Lifetime)> {
        self.entries.values().flatten()
    }

    /// Removes what a world has published under these keys.
    pub fn remove_keys(&mut self, keys: &[Bytes], world: WorldId) -> Vec<Name> {
        let entries = keys.iter().filter_map(|key| self.entries.get(key)).flatten();
        let own = entries.map(|(name, _)| name).filter(|name| name.publisher.world == world);
        let picked: Vec<_> = own.cloned().collect();
        picked.iter().for_each(|name| self.remove(name));
        picked
    }

    /// Removes all that `wanted` picks.
    pub fn remove_where(&mut self, wanted: impl Fn(&Name) -> bool) -> Vec<Name> {
        let picked: Vec<_> = self.iter().map(|(n, _)| n).filter(|n| wanted(n)).cloned().collect();
        picked.iter().for_each(|name| self.remove(name));
        picked
    }
}

//! A node's copy of its world's PMI keys.
//!
//! A fence's data is kept as it arrived and indexed at the next read, so a fence costs no more
//! than moving its bytes. A key that is put again takes its last value.

use crate::wire::frame;
use bytes::{Buf, Bytes};
use std::collections::HashMap;

#[derive(Default)]
pub struct Store {
    index: HashMap<Bytes, Bytes>,
    /// Frames of key and value in turn, oldest first.
    unindexed: Vec<Bytes>,
    /// The local puts since the last fence of the whole world, in the same form.
    fresh: Vec<u8>,
    /// How much of `fresh` is in the index or in `unindexed`.
    fresh_seen: usize,
}

impl Store {
    pub fn put(&mut self, key: &[u8], value: &[u8]) {
        frame::put(&mut self.fresh, key);
        frame::put(&mut self.fresh, value);
    }

    /// Sets a key that every node has already.
    pub fn preset(&mut self, key: Bytes, value: Bytes) {
        self.index.insert(key, value);
    }

    /// This node's data for a fence. After a fence of only some ranks, the others still need it.
    pub fn contribution(&mut self, whole_world: bool) -> Bytes {
        self.note_fresh();
        if !whole_world {
            return Bytes::copy_from_slice(&self.fresh);
        }
        self.fresh_seen = 0;
        std::mem::take(&mut self.fresh).into()
    }

    /// Takes in the result of a fence.
    pub fn merge(&mut self, data: Bytes) {
        if !data.is_empty() {
            self.unindexed.push(data);
        }
    }

    pub fn get(&mut self, key: &[u8]) -> Option<Bytes> {
        self.note_fresh();
        for mut data in self.unindexed.drain(..) {
            while let (Some(key), Some(value)) = (next(&mut data), next(&mut data)) {
                self.index.insert(key, value);
            }
        }
        self.index.get(key).cloned()
    }

    fn note_fresh(&mut self) {
        let unseen = Bytes::copy_from_slice(&self.fresh[self.fresh_seen..]);
        self.fresh_seen = self.fresh.len();
        self.merge(unseen);
    }
}

fn next(data: &mut Bytes) -> Option<Bytes> {
    let length = data.try_get_u32().ok()? as usize;
    (length <= data.len()).then(|| data.split_to(length))
}

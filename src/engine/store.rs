//! A node's copy of its world's PMI keys.
//!
//! A fence's data is kept as it arrived and indexed at the next read, so a fence costs no more
//! than moving its bytes. A key that is put again takes its last value, and the old values are
//! dropped whenever they may have come to outweigh the live ones.

use crate::wire::frame;
use bytes::{Buf, Bytes};
use std::collections::HashMap;

/// Below this many bytes, old values are not worth looking for.
const SLACK: usize = 8 << 20;

#[derive(Default)]
pub struct Store {
    index: HashMap<Bytes, Bytes>,
    /// Frames of key and value in turn, oldest first.
    unindexed: Vec<Bytes>,
    /// The bytes of all buffers that those two may refer to, and how many were live at last count.
    held: usize,
    live: usize,
    /// The local puts since the last fence of the whole world, as frames.
    fresh: Vec<u8>,
    /// How much of `fresh` is in the index or in `unindexed`, and how much was live at last count.
    fresh_seen: usize,
    fresh_live: usize,
}

impl Store {
    pub fn put(&mut self, key: &[u8], value: &[u8]) {
        if self.fresh.len() > 2 * self.fresh_live + SLACK {
            self.compact_fresh();
        }
        frame::put(&mut self.fresh, key);
        frame::put(&mut self.fresh, value);
    }

    /// Sets a key that every node has already.
    pub fn preset(&mut self, key: Bytes, value: Bytes) {
        self.index.insert(key, value);
    }

    /// The size of what the next fence would carry from this node.
    pub fn unfenced_bytes(&self) -> usize {
        self.fresh.len()
    }

    /// About how much memory the keys take.
    pub fn bytes(&self) -> usize {
        self.held + self.fresh.len()
    }

    /// This node's data for a fence. After a fence of only some ranks, the others still need it.
    pub fn contribution(&mut self, whole_world: bool) -> Bytes {
        self.note_fresh();
        if !whole_world {
            return Bytes::copy_from_slice(&self.fresh);
        }
        (self.fresh_seen, self.fresh_live) = (0, 0);
        std::mem::take(&mut self.fresh).into()
    }

    /// Takes in the result of a fence.
    pub fn merge(&mut self, data: Bytes) {
        if data.is_empty() {
            return;
        }
        if self.held > 2 * self.live + SLACK {
            self.compact();
        }
        self.held += data.len() + size_of::<Bytes>();
        self.unindexed.push(data);
    }

    pub fn get(&mut self, key: &[u8]) -> Option<Bytes> {
        self.note_fresh();
        self.index_all();
        self.index.get(key).cloned()
    }

    fn index_all(&mut self) {
        self.index.extend(self.unindexed.drain(..).flat_map(pairs));
    }

    fn note_fresh(&mut self) {
        let unseen = Bytes::copy_from_slice(&self.fresh[self.fresh_seen..]);
        self.fresh_seen = self.fresh.len();
        self.merge(unseen);
    }

    /// Copies the live values to a buffer of their own, which lets the others go.
    fn compact(&mut self) {
        self.index_all();
        let live = Bytes::from(frames(self.index.drain()));
        (self.held, self.live) = (live.len(), live.len());
        self.unindexed.push(live);
    }

    fn compact_fresh(&mut self) {
        self.note_fresh();
        let live: HashMap<_, _> = pairs(std::mem::take(&mut self.fresh).into()).collect();
        self.fresh = frames(live.into_iter());
        (self.fresh_seen, self.fresh_live) = (self.fresh.len(), self.fresh.len());
    }
}

fn frames(pairs: impl Iterator<Item = (Bytes, Bytes)>) -> Vec<u8> {
    let mut frames = Vec::new();
    for (key, value) in pairs {
        frame::put(&mut frames, &key);
        frame::put(&mut frames, &value);
    }
    frames
}

fn pairs(mut data: Bytes) -> impl Iterator<Item = (Bytes, Bytes)> {
    let mut next = move || {
        let length = data.try_get_u32().ok()? as usize;
        (length <= data.len()).then(|| data.split_to(length))
    };
    std::iter::from_fn(move || Some((next()?, next()?)))
}

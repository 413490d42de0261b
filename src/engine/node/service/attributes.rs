//! PMI's job attributes, and the node attributes of PMI-2, which a rank may wait for.

use super::{Service, found};
use crate::model::{Failure, Reply, limits, ranges, shown};
use crate::wire::link::Up;
use bytes::Bytes;
use std::collections::HashMap;

pub struct Attributes<T> {
    of_job: HashMap<Bytes, Bytes>,
    of_node: HashMap<Bytes, Bytes>,
    /// The rank that waits, the key, and the ticket.
    readers: Vec<(u32, Bytes, T)>,
}

impl<T> Default for Attributes<T> {
    fn default() -> Self {
        Self { of_job: HashMap::new(), of_node: HashMap::new(), readers: Vec::new() }
    }
}

impl<T> Attributes<T> {
    pub fn waiting(&self) -> usize {
        self.readers.len()
    }

    pub fn clear(&mut self) {
        self.of_node.clear();
    }

    pub fn take_readers(&mut self) -> Vec<T> {
        self.readers.drain(..).map(|(_, _, ticket)| ticket).collect()
    }
}

impl<T> Service<T> {
    pub fn set_job_attribute(&mut self, key: Bytes, value: Bytes) {
        self.attributes.of_job.insert(key, value);
    }

    /// A mapping that is too long is "not found", upon which MPICH compares host names.
    pub(super) fn job_attribute(&mut self, key: &[u8]) -> Option<Bytes> {
        if let Some(value) = self.attributes.of_job.get(key) {
            return Some(value.clone());
        }
        let text = match key {
            b"PMI_process_mapping" => {
                self.welcome.world.layout.process_mapping(limits::PROCESS_MAPPING)?
            }
            b"PMI_dead_processes" => {
                return Some(ranges(&Vec::from_iter(self.dead.of(self.id()))).into());
            }
            b"universeSize" => self.welcome.universe.to_string(),
            _ => return None,
        };
        let value = Bytes::from(text);
        self.set_job_attribute(Bytes::copy_from_slice(key), value.clone());
        Some(value)
    }

    pub(super) fn put_node_attribute(&mut self, key: Bytes, value: Bytes) -> Reply {
        self.wake_readers(&key, &value);
        self.attributes.of_node.insert(key, value);
        Reply::Done
    }

    /// MPICH writes the header of a long node attribute as a key, so keys count too.
    pub(super) fn get_node_attribute(&mut self, rank: u32, key: Bytes, wait: bool, ticket: T) {
        match self.attributes.of_node.get(&key).cloned().or_else(|| self.store.get(&key)) {
            None if wait => {
                self.attributes.readers.push((rank, key, ticket));
                self.check_readers();
            }
            value => self.reply(ticket, found(value)),
        }
    }

    pub(super) fn wake_readers(&mut self, key: &Bytes, value: &Bytes) {
        let woken = self.attributes.readers.extract_if(.., |(_, wanted, _)| wanted == key);
        for (_, _, ticket) in woken.collect::<Vec<_>>() {
            self.reply(ticket, Reply::Value(value.clone()));
        }
    }

    /// Fails the world, or only the requests, if ranks wait for an attribute and the only others
    /// that could put it have ended or wait in a fence.
    pub(super) fn check_readers(&mut self) {
        let Some((_, key, _)) = self.attributes.readers.first() else { return };
        let Some((gone, _)) = self.ranks.iter().find(|(_, state)| state.gone) else { return };
        let readers = self.attributes.readers.iter().map(|&(rank, ..)| rank);
        let blocked: Vec<_> =
            self.waits().into_iter().flat_map(|w| w.arrived).chain(readers).collect();
        if !self.ranks.iter().all(|(rank, state)| state.gone || blocked.contains(rank)) {
            return;
        }
        if self.continues() {
            for ticket in self.attributes.take_readers() {
                self.reply(ticket, Reply::Failed(Failure::Unreachable));
            }
        } else {
            let (step, key) = (self.id(), shown(key));
            self.tell(Up::Fail(format!(
                "rank {gone} of step {step} ended while others wait for the node attribute {key}"
            )));
        }
    }
}

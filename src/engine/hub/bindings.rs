//! The cores, GPUs and node ranks that the ranks of one world hold, each until it ends.

use crate::engine::binding::CoreRequest;
use crate::engine::placement::Slots;
use crate::model::placement::Policy;
use crate::model::{Binding, Cpu, GpuRule, Share};
use std::collections::BTreeMap;

/// By rank, each with its host.
#[derive(Default)]
pub struct Bindings {
    held: BTreeMap<u32, (usize, Binding)>,
    node_ranks: BTreeMap<u32, (usize, u32)>,
    /// The GPUs of the ranks that see all of the job's, and so hold none.
    seen: BTreeMap<u32, Vec<u32>>,
}

impl Bindings {
    /// Notes what a rank has, beside what it has already.
    pub fn add(&mut self, slots: &mut Slots, (host, rank): (usize, u32), mut more: Binding) {
        if slots.host(host).needs.gpus == GpuRule::Shared(Share::All) && !more.gpus.is_empty() {
            self.seen.insert(rank, std::mem::take(&mut more.gpus));
        }
        if more == Binding::default() {
            return;
        }
        slots.ledger(host).take(&more);
        self.merge(host, rank, more);
    }

    /// Chooses the cores of a host's ranks out of `pool`, the job's CPUs there.
    pub fn choose_cores(
        &mut self,
        slots: &mut Slots,
        (host, ranks): (usize, &[u32]),
        pool: &[Cpu],
        policy: &Policy,
    ) -> Result<(), String> {
        let description = slots.host(host).clone();
        let request = CoreRequest {
            policy: policy.on_host(&description.name, ranks),
            gpus: ranks.iter().map(|&rank| self.of(rank).gpus).collect(),
        };
        let chosen = slots.ledger(host).take_cores(pool, &description, &request)?;
        ranks.iter().zip(chosen).for_each(|(&rank, cores)| self.merge(host, rank, cores));
        Ok(())
    }

    /// Gives each of a host's ranks its node rank.
    pub fn number(&mut self, slots: &mut Slots, host: usize, ranks: &[u32]) -> Vec<u32> {
        let numbers = slots.ledger(host).take_node_ranks(ranks.len());
        self.node_ranks.extend(ranks.iter().zip(&numbers).map(|(&rank, &n)| (rank, (host, n))));
        numbers
    }

    fn merge(&mut self, host: usize, rank: u32, more: Binding) {
        let (_, binding) = self.held.entry(rank).or_insert((host, Binding::default()));
        binding.cpus.extend(more.cpus);
        binding.cores += more.cores;
        binding.busy += more.busy;
        binding.gpus.extend(more.gpus);
    }

    pub fn release(&mut self, slots: &mut Slots, rank: u32) {
        self.seen.remove(&rank);
        if let Some((host, number)) = self.node_ranks.remove(&rank) {
            slots.ledger(host).give_back_node_rank(number);
        }
        if let Some((host, binding)) = self.held.remove(&rank) {
            slots.ledger(host).give_back(&binding);
        }
    }

    pub fn release_all(&mut self, slots: &mut Slots) {
        self.seen.clear();
        for (host, number) in std::mem::take(&mut self.node_ranks).into_values() {
            slots.ledger(host).give_back_node_rank(number);
        }
        for (host, binding) in std::mem::take(&mut self.held).into_values() {
            slots.ledger(host).give_back(&binding);
        }
    }

    pub fn of(&self, rank: u32) -> Binding {
        let mut binding = self.held.get(&rank).map(|(_, own)| own.clone()).unwrap_or_default();
        binding.gpus.extend(self.seen.get(&rank).into_iter().flatten());
        binding
    }

    /// How a rank's children are to be bound.
    pub fn for_children(&self, slots: &Slots, rank: u32) -> Policy {
        let like = |(host, binding): &(usize, Binding)| Policy::like(binding, slots.host(*host));
        self.held.get(&rank).map(like).unwrap_or_default()
    }
}

//! The other families of the job, as far as they take room: what this one tells them, and how it
//! sees them while it chooses.

use super::{Demand, Slots};
use crate::engine::mapping::Mapping;
use crate::model::placement::Parts;
use crate::model::{GpuRule, Share};
use crate::wire::pool::{Holding, Holdings, Need, Room};

impl Slots {
    /// The user has named the GPUs that ranks may have. A run then holds those, though each of its
    /// ranks sees all of them.
    pub fn note_named_gpus(&mut self) {
        self.has_named_gpus = true;
    }

    /// The user has asked for several cores for each rank, as with `PE=4`.
    pub fn note_parts_of_each(&mut self, each: Option<Parts>) {
        self.each = each;
    }

    /// How many of a host's slots one rank keeps from other families.
    pub fn width(&self, host: usize) -> u32 {
        let ranks = self.capacity(host, &Mapping { each: self.each, ..Mapping::default() });
        (self.host(host).slots / ranks.max(1)).max(1)
    }

    fn cpus_per_rank(&self, host: usize) -> u32 {
        self.width(host) * self.host(host).needs.cpus
    }

    /// What the family holds on each host where that may have changed, or on `all`.
    pub fn take_changes(&mut self, all: bool) -> Holdings {
        let mut hosts = Vec::from_iter(std::mem::take(&mut self.changed));
        hosts.extend((0..self.load.len()).filter(|&host| all && self.load[host] > 0));
        hosts.into_iter().map(|host| (self.host(host).name.clone(), self.holding(host))).collect()
    }

    pub fn total_load(&self) -> u32 {
        self.load.iter().sum()
    }

    fn holding(&self, host: usize) -> Holding {
        let cpus = self.load[host] * self.cpus_per_rank(host);
        let (threads, mut gpus) = self.ledgers.get(&host).map(|it| it.loads()).unwrap_or_default();
        if self.sees_all_gpus(host) {
            gpus = self.named_gpus(host).iter().filter(|_| cpus > 0).map(|&gpu| (gpu, 1)).collect();
        }
        Holding { cpus, threads, gpus }
    }

    fn sees_all_gpus(&self, host: usize) -> bool {
        self.host(host).needs.gpus == GpuRule::Shared(Share::All)
    }

    fn named_gpus(&self, host: usize) -> &[u32] {
        let ledger = self.ledgers.get(&host).filter(|_| self.has_named_gpus);
        ledger.map_or(&[], |ledger| &ledger.gpu_pool)
    }

    /// Runs `body` as if the family also held what these `others` do.
    pub fn beside<'a, T>(
        &mut self,
        others: impl IntoIterator<Item = (&'a String, &'a Holding)>,
        body: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let mut added = Vec::new();
        for (name, held) in others {
            let Some(host) = self.find(name) else { continue };
            let described = self.host(host);
            let ranks = held.cpus.div_ceil(described.needs.cpus.max(1));
            let lacks_gpus = self.load[host] == 0
                && self.sees_all_gpus(host)
                && self.named_gpus(host).iter().any(|gpu| held.gpus.contains_key(gpu));
            let free = described.slots.saturating_sub(ranks) / self.width(host);
            let slots = ranks.max(described.slots - if lacks_gpus { 0 } else { free });
            self.neighbours.remove(&host);
            self.shift(host, slots, held, 1);
            added.push((host, ranks, slots, held));
        }
        let outcome = body(self);
        for (host, ranks, slots, held) in added {
            self.shift(host, slots, held, -1);
            self.neighbours.insert(host, ranks);
        }
        outcome
    }

    /// Forgets what [`Slots::beside`] has seen, as that is out of date.
    pub fn forget_neighbours(&mut self) {
        self.neighbours.clear();
    }

    fn shift(&mut self, host: usize, slots: u32, held: &Holding, sign: i32) {
        self.load[host] = self.load[host].saturating_add_signed(sign * slots as i32);
        if !held.threads.is_empty() || !held.gpus.is_empty() {
            self.ledgers.entry(host).or_default().shift((&held.threads, &held.gpus), sign.into());
        }
    }

    /// Whether a request would fit without oversubscribing if nothing else ran, or why not.
    pub fn check_size(&self, demands: &[Demand], home: usize) -> Result<(), String> {
        let idle = Self {
            allocation: self.allocation.clone(),
            load: vec![0; self.load.len()],
            ledgers: self.ledgers.iter().map(|(&host, ledger)| (host, ledger.idle())).collect(),
            by_name: self.by_name.clone(),
            left: self.left.clone(),
            ..Self::new(Default::default())
        };
        idle.place(demands, home, false).map(drop).map_err(|why| {
            match idle.place(demands, home, true) {
                Ok(_) => format!("even with the whole job free, {why}"),
                Err(other) => other,
            }
        })
    }

    /// The least that must be free for a request.
    pub fn need(&self, request: u64, demands: &[Demand], home: usize, may_be_forced: bool) -> Need {
        let named =
            demands.iter().map(|demand| self.resolve(&demand.hosts, home).unwrap_or_default());
        let named: Vec<_> = named.collect();
        let is_candidate = |&host: &usize| {
            named.iter().any(|hosts| hosts.is_empty() || hosts.iter().any(|&(one, _)| one == host))
        };
        let hosts: Vec<_> = self.present().filter(is_candidate).collect();
        let room = |&host: &usize| {
            let gpus = self.ledgers.get(&host).map(|ledger| ledger.gpu_pool.clone());
            let described = self.host(host);
            let cpus = described.slots * described.needs.cpus;
            Room { host: described.name.clone(), cpus, gpus: gpus.unwrap_or_default() }
        };
        let processes: u32 = demands.iter().map(|demand| demand.sizes[0]).sum();
        let is_first = demands.iter().any(|demand| demand.is_first);
        let cpus = hosts.iter().map(|&host| self.cpus_per_rank(host)).min().unwrap_or(1);
        let gpus = hosts.iter().filter_map(|host| {
            self.ledgers.get(host)?.gpus_for(&self.host(*host).needs.gpus, is_first, processes)
        });
        Need {
            request,
            processes,
            cpus: processes.saturating_mul(cpus),
            gpus: gpus.min().unwrap_or(0),
            among: hosts.iter().map(room).collect(),
            may_be_forced,
        }
    }
}

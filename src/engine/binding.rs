//! Who holds the cores and GPUs of one host. A rank gets those that the fewest ranks have.

use super::cores;
use crate::model::placement::Policy;
use crate::model::{Binding, Cpu, GpuPool, GpuRule, Host, Share};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// The load of one rank on a CPU or GPU that it keeps busy. Most numbers of cores divide it.
pub(super) const WHOLE: u32 = 720_720 << 4;

/// How many ranks have each CPU and each GPU of one host, and their node ranks.
#[derive(Default)]
pub struct Ledger {
    cpus: Loads,
    gpus: Loads,
    node_ranks: BTreeSet<u32>,
    /// The job's GPUs that ranks may have, if the launcher has said.
    pub gpu_pool: Vec<u32>,
    /// As in [`GpuPool`].
    pub gpu_types: Vec<(Vec<u32>, u32)>,
    /// The job's CPUs, if a keeper has said.
    pub topology: Vec<Cpu>,
}

/// What the ranks of one world on one host ask of its CPUs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CoreRequest {
    /// From [`Policy::on_host`].
    pub policy: Policy,
    /// The GPUs of each rank, which it holds already.
    pub gpus: Vec<Vec<u32>>,
}

#[derive(Clone, Default)]
pub(super) struct Loads(BTreeMap<u32, u64>);

impl Loads {
    pub fn of(&self, index: u32) -> u64 {
        self.0.get(&index).copied().unwrap_or(0)
    }

    pub fn mean(&self, cpus: &[Cpu]) -> usize {
        cpus.iter().map(|cpu| self.of(cpu.id) as usize).sum::<usize>() / cpus.len().max(1)
    }

    pub fn add(&mut self, indices: &[u32], change: i64) {
        for &index in indices {
            self.0.insert(index, self.of(index).saturating_add_signed(change));
        }
    }
}

/// How a rule divides a host's GPUs: each run of `ranks` ranks has `count` of them.
#[derive(Clone, Copy)]
struct Lease {
    count: usize,
    ranks: usize,
}

impl Lease {
    /// Absent unless the rule gives each rank some. Only a run's first world shares them in runs.
    fn of(rule: &GpuRule, is_first: bool) -> Option<Self> {
        let (count, ranks) = match *rule {
            GpuRule::Shared(Share::All | Share::PerNode(_)) => return None,
            GpuRule::Shared(Share::PerTask(count)) => (count, 1),
            GpuRule::Each { count, tasks } => (count, if is_first { tasks } else { 1 }),
            GpuRule::Listed(ref lists) => (lists.first().map_or(1, Vec::len) as u32, 1),
            GpuRule::Closest => (1, 1),
        };
        Some(Self { count: count.max(1) as usize, ranks: ranks.max(1) as usize })
    }
}

impl Ledger {
    pub fn set_gpus(&mut self, pool: GpuPool) {
        (self.gpu_pool, self.gpu_types) = (pool.all, pool.types);
    }

    /// Where `count` GPUs come from, and how many from each. They are of the types that the job has
    /// asked for, in its proportions, unless the count cannot have those.
    fn quotas(&self, count: usize) -> Vec<(&[u32], usize)> {
        let sum: usize = self.gpu_types.iter().map(|&(_, part)| part as usize).sum();
        if sum == 0 || !count.is_multiple_of(sum) {
            return vec![(&self.gpu_pool, count)];
        }
        self.gpu_types
            .iter()
            .map(|(gpus, part)| (&gpus[..], count / sum * *part as usize))
            .collect()
    }

    pub fn take(&mut self, binding: &Binding) {
        self.change(binding, 1);
    }

    pub fn give_back(&mut self, binding: &Binding) {
        self.change(binding, -1);
    }

    fn change(&mut self, binding: &Binding, sign: i64) {
        let weight = Binding::weight(binding.busy, binding.cores, WHOLE);
        self.cpus.add(&binding.cpus, sign * i64::from(weight));
        self.gpus.add(&binding.gpus, sign);
    }

    /// The load on each CPU and on each GPU that has any.
    pub fn loads(&self) -> (BTreeMap<u32, u64>, BTreeMap<u32, u64>) {
        let nonzero = |loads: &Loads| loads.0.clone().into_iter().filter(|of| of.1 > 0).collect();
        (nonzero(&self.cpus), nonzero(&self.gpus))
    }

    /// Adds such loads, or with a `sign` of -1 takes them away.
    pub fn shift(&mut self, (cpus, gpus): (&BTreeMap<u32, u64>, &BTreeMap<u32, u64>), sign: i64) {
        for (own, loads) in [(&mut self.cpus, cpus), (&mut self.gpus, gpus)] {
            loads.iter().for_each(|(&index, &load)| own.add(&[index], sign * load as i64));
        }
    }

    /// The same host with nothing taken.
    pub fn idle(&self) -> Self {
        let (gpu_pool, gpu_types) = (self.gpu_pool.clone(), self.gpu_types.clone());
        Self { gpu_pool, gpu_types, topology: self.topology.clone(), ..Self::default() }
    }

    /// The fewest GPUs that so many ranks need to themselves on such hosts. Absent if it has none.
    pub fn gpus_for(&self, rule: &GpuRule, is_first: bool, processes: u32) -> Option<u32> {
        // A list may give several ranks the same GPU.
        let lease = Lease::of(rule, is_first).filter(|_| !matches!(rule, GpuRule::Listed(_)));
        let Lease { count, ranks } = lease.unwrap_or(Lease { count: 0, ranks: 1 });
        let each = count.min(self.gpu_pool.len()) as u32;
        (!self.gpu_pool.is_empty()).then(|| processes.div_ceil(ranks as u32).saturating_mul(each))
    }

    /// Takes the lowest node ranks that are free.
    pub fn take_node_ranks(&mut self, count: usize) -> Vec<u32> {
        (0..).filter(|&number| self.node_ranks.insert(number)).take(count).collect()
    }

    pub fn give_back_node_rank(&mut self, number: u32) {
        self.node_ranks.remove(&number);
    }

    /// Takes CPUs for each rank out of `pool`, the job's on `host`. The bindings have no GPUs. A
    /// refusal is a whole sentence, and takes nothing.
    pub fn take_cores(
        &mut self,
        pool: &[Cpu],
        host: &Host,
        request: &CoreRequest,
    ) -> Result<Vec<Binding>, String> {
        let bindings = cores::choose((pool, host, &self.cpus), &request.policy, &request.gpus)
            .map_err(|why| format!("cannot bind the ranks on {}: {why}", host.name))?;
        bindings.iter().for_each(|binding| self.take(binding));
        Ok(bindings)
    }

    /// How many more ranks can have GPUs that no other has. Absent if the rule gives them none.
    pub fn gpu_room(&self, rule: &GpuRule, is_first: bool) -> Option<u32> {
        let Lease { count, ranks } = Lease::of(rule, is_first)?;
        let is_free = |gpu: &&u32| self.gpus.of(**gpu) == 0;
        let room = match rule {
            // A list may give several ranks the same GPU, and the user has meant that.
            GpuRule::Listed(_) if is_first => {
                let is_all_free =
                    |task| rule.apply(task, &self.gpu_pool).iter().all(|g| is_free(&g));
                let tasks = if let GpuRule::Listed(lists) = rule { lists.len() } else { 0 };
                (0..tasks).find(|&task| !is_all_free(task)).unwrap_or(u32::MAX as usize)
            }
            _ => {
                let leases = |(gpus, count): (&[u32], usize)| {
                    gpus.iter().filter(is_free).count() / count.min(gpus.len()).max(1)
                };
                self.quotas(count).into_iter().map(leases).min().unwrap_or(0) * ranks
            }
        };
        Some(room.try_into().unwrap_or(u32::MAX))
    }

    /// How many ranks would hold each GPU with so many more, on average and in 2^20ths.
    pub fn gpu_load(&self, rule: &GpuRule, is_first: bool, more: u32) -> u64 {
        let Some(Lease { count, .. }) = Lease::of(rule, is_first) else { return 0 };
        let held: u64 = self.gpu_pool.iter().map(|&gpu| self.gpus.of(gpu)).sum();
        let held = held + u64::from(more) * count.min(self.gpu_pool.len()) as u64;
        (held << 20) / self.gpu_pool.len().max(1) as u64
    }

    /// Takes GPUs for each of a world's `ranks` on this host. The first world of a run has them as
    /// the tasks of a step would. Ranks that see all hold none.
    pub fn take_gpus(&mut self, rule: &GpuRule, ranks: usize, is_first: bool) -> Vec<Vec<u32>> {
        let Lease { count, ranks: run } = match *rule {
            GpuRule::Listed(_) if is_first => {
                let taken: Vec<_> = (0..ranks).map(|at| rule.apply(at, &self.gpu_pool)).collect();
                taken.iter().for_each(|gpus| self.gpus.add(gpus, 1));
                return taken;
            }
            GpuRule::Shared(Share::PerNode(count)) => Lease { count: count as usize, ranks },
            GpuRule::Shared(Share::PerTask(count)) => {
                Lease { count: count as usize * ranks, ranks }
            }
            _ => match Lease::of(rule, is_first) {
                Some(lease) => lease,
                None => return vec![Vec::new(); ranks],
            },
        };
        let mut taken = Vec::new();
        while taken.len() < ranks {
            let (mut gpus, run) = (Vec::<u32>::new(), run.min(ranks - taken.len()));
            for (of_type, count) in self.quotas(count) {
                let mut others = Vec::from_iter(of_type.iter().filter(|gpu| !gpus.contains(*gpu)));
                others.sort_by_key(|&&gpu| self.gpus.of(gpu));
                gpus.extend(others.into_iter().take(count));
            }
            gpus.sort_unstable();
            self.gpus.add(&gpus, run as i64);
            taken.extend(std::iter::repeat_n(gpus, run));
        }
        taken
    }
}

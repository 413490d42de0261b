//! Which cores and GPUs of one host a spawned rank gets: those that the fewest ranks have.

use crate::model::{Binding, Cpu, GpuRule, Host, Share};
use std::collections::{BTreeMap, BTreeSet};

/// How much of a node each rank of a world is bound to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Width {
    /// As much as its parent.
    Like(Parent),
    /// As many of these as make up the CPUs of a task.
    Cores,
    Threads,
    Socket,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Parent {
    cores: u32,
    cpus: u32,
    /// [`Host::cpus`] where it runs.
    of_job: u32,
}

impl Width {
    /// Absent for a parent that is not bound.
    pub fn of(parent: &Binding, host: &Host) -> Option<Self> {
        let (cores, cpus) = (parent.cores.max(1), parent.cpus.len() as u32);
        (cpus > 0).then_some(Self::Like(Parent { cores, cpus, of_job: host.cpus }))
    }
}

impl Parent {
    /// Whether it has all that the job has where it runs, which is no binding at all. `pool` and
    /// `host` show how many threads Slurm counts as one CPU.
    fn is_whole(self, pool: &[Cpu], host: &Host) -> bool {
        self.cpus as usize * host.cpus as usize >= self.of_job as usize * pool.len()
    }
}

/// How many of the family's ranks have each CPU and each GPU of one host, and their node ranks.
#[derive(Default)]
pub struct Ledger {
    cpus: Loads,
    gpus: Loads,
    node_ranks: BTreeSet<u32>,
    /// The job's GPUs that children may have, if the launcher has said.
    pub gpu_pool: Vec<u32>,
}

#[derive(Default)]
struct Loads(BTreeMap<u32, u32>);

impl Loads {
    fn of(&self, index: u32) -> u32 {
        self.0.get(&index).copied().unwrap_or(0)
    }

    fn add(&mut self, indices: &[u32], change: i32) {
        for &index in indices {
            self.0.insert(index, self.of(index).saturating_add_signed(change));
        }
    }
}

/// One core of the job's, with its threads from the least loaded.
struct Core {
    load: u32,
    socket: u32,
    threads: Vec<u32>,
}

impl Ledger {
    pub fn take(&mut self, binding: &Binding) {
        self.cpus.add(&binding.cpus, 1);
        self.gpus.add(&binding.gpus, 1);
    }

    pub fn give_back(&mut self, binding: &Binding) {
        self.cpus.add(&binding.cpus, -1);
        self.gpus.add(&binding.gpus, -1);
    }

    /// Takes the lowest node ranks that are free.
    pub fn take_node_ranks(&mut self, count: usize) -> Vec<u32> {
        (0..).filter(|&number| self.node_ranks.insert(number)).take(count).collect()
    }

    pub fn give_back_node_rank(&mut self, number: u32) {
        self.node_ranks.remove(&number);
    }

    /// Takes cores for one rank out of `pool`, the job's CPUs on `host`.
    pub fn take_cores(&mut self, pool: &[Cpu], host: &Host, width: Width) -> Binding {
        if pool.is_empty() || matches!(width, Width::Like(parent) if parent.is_whole(pool, host)) {
            return Binding::default();
        }
        let cores = self.cores(pool);
        let here = (pool.len() / cores.len()) as u32;
        // How many cores, how many threads of each, and how many threads in all.
        let (count, threads, most) = match width {
            Width::Like(parent) => {
                // This host's cores may have fewer threads than the parent's.
                let threads = parent.cpus.div_ceil(parent.cores).min(here);
                let needed = host.needs.cpus.min(parent.cpus).div_ceil(threads);
                (parent.cores.max(needed), threads, parent.cpus)
            }
            Width::Cores => (host.needs.cpus.div_ceil(here), here, u32::MAX),
            Width::Threads => (host.needs.cpus.div_ceil(here), here, host.needs.cpus),
            Width::Socket => (0, here, u32::MAX),
        };
        let chosen = match width {
            Width::Socket => cores.iter().filter(|core| core.socket == cores[0].socket).collect(),
            _ => choose_cores(&cores, count as usize),
        };
        let turns = (0..threads as usize).flat_map(|turn| chosen.iter().map(move |&c| (c, turn)));
        let cpus = turns.filter_map(|(core, turn)| core.threads.get(turn).copied());
        let mut cpus: Vec<_> = cpus.take(most as usize).collect();
        cpus.sort_unstable();
        self.cpus.add(&cpus, 1);
        Binding { cpus, cores: chosen.len() as u32, gpus: Vec::new() }
    }

    /// The cores of a pool, from the least loaded.
    fn cores(&self, pool: &[Cpu]) -> Vec<Core> {
        let mut cores = BTreeMap::new();
        for cpu in pool {
            let new = Core { load: 0, socket: cpu.socket, threads: Vec::new() };
            let core = cores.entry(cpu.core).or_insert(new);
            core.load += self.cpus.of(cpu.id);
            core.threads.push(cpu.id);
        }
        let mut cores: Vec<_> = cores.into_values().collect();
        cores.iter_mut().for_each(|core| core.threads.sort_by_key(|&id| self.cpus.of(id)));
        cores.sort_by_key(|core| core.load);
        cores
    }

    /// Takes GPUs for each of a spawn's `ranks` on this host.
    pub fn take_gpus(&mut self, rule: &GpuRule, ranks: usize) -> Vec<Vec<u32>> {
        // How many GPUs go to each run of how many ranks.
        let (count, run) = match *rule {
            GpuRule::Shared(Share::All) => (u32::MAX, ranks),
            GpuRule::Shared(Share::PerNode(count)) => (count, ranks),
            GpuRule::Shared(Share::PerTask(count)) => (count.saturating_mul(ranks as u32), ranks),
            GpuRule::Each { count, .. } => (count, 1),
            GpuRule::Listed(ref lists) => (lists.first().map_or(1, Vec::len) as u32, 1),
            GpuRule::Closest => (1, 1),
        };
        let mut taken = Vec::new();
        while taken.len() < ranks {
            let mut gpus = self.gpu_pool.clone();
            gpus.sort_by_key(|&gpu| self.gpus.of(gpu));
            gpus.truncate(count as usize);
            gpus.sort_unstable();
            self.gpus.add(&gpus, run as i32);
            taken.extend(std::iter::repeat_n(gpus, run));
        }
        taken
    }
}

/// The `count` least loaded of `cores`. If one socket has as good a set, it is that of the least
/// loaded such socket.
fn choose_cores(cores: &[Core], count: usize) -> Vec<&Core> {
    let load = |cores: &[&Core]| cores.iter().map(|core| core.load).sum::<u32>();
    let anywhere: Vec<_> = cores.iter().take(count).collect();
    let mut sockets: BTreeMap<u32, Vec<&Core>> = BTreeMap::new();
    for core in cores {
        sockets.entry(core.socket).or_default().push(core);
    }
    let as_good = |socket: &&Vec<&Core>| socket.get(..count).map(load) == Some(load(&anywhere));
    let socket = sockets.values().filter(as_good).min_by_key(|socket| load(socket));
    socket.map_or_else(|| anywhere.clone(), |socket| socket[..count].to_vec())
}

//! The CPUs that a process may run on, and the cores, caches and sockets that they belong to.

use crate::model::{Binding, Cpu};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use std::collections::{BTreeSet, HashMap};
use std::io;

/// Empty if the process has ended.
pub fn allowed(pid: i32) -> Vec<u32> {
    let Ok(set) = sched_getaffinity(Pid::from_raw(pid)) else { return Vec::new() };
    (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).map(|cpu| cpu as u32).collect()
}

/// Binds this process. With no CPUs, it is left as it is.
pub fn bind(cpus: &[u32]) -> io::Result<()> {
    if cpus.is_empty() {
        return Ok(());
    }
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu as usize));
    Ok(sched_setaffinity(None, &set)?)
}

/// How many CPUs this thread could bind itself to.
pub fn count_within_cgroup() -> usize {
    let own = allowed(0);
    // The kernel keeps a mask within the cgroup.
    let _ = bind(&Vec::from_iter(0..CpuSet::MAX_CPU as u32));
    let count = allowed(0).len();
    let _ = bind(&own);
    count
}

/// A kind of part of a host, which some of its CPUs share.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Level {
    Socket,
    /// A NUMA node.
    Memory,
    Cache(u32),
    Core,
    Thread,
}

/// This host's CPUs. Each file of the kernel's is read once at most, and only when it is needed.
#[derive(Default)]
pub struct Topology {
    online: Option<usize>,
    /// The part that a CPU belongs to at a level, if the kernel says.
    known: HashMap<(Level, u32), Option<u32>>,
}

impl Topology {
    /// The CPUs that a process may run on.
    pub fn pool(&mut self, pid: i32) -> Vec<Cpu> {
        let describe = |id| Cpu {
            id,
            core: self.part(Level::Core, id).unwrap_or(id),
            socket: self.part(Level::Socket, id).unwrap_or(id),
        };
        allowed(pid).into_iter().map(describe).collect()
    }

    pub fn binding(&mut self, pid: i32) -> Binding {
        let cpus = allowed(pid);
        if cpus.len() == *self.online.get_or_insert_with(|| read_list("cpu/online").len()) {
            return Binding::default();
        }
        let core = |&id: &u32| self.part(Level::Core, id).unwrap_or(id);
        let cores = cpus.iter().map(core).collect::<BTreeSet<_>>().len() as u32;
        Binding { cpus, cores, gpus: Vec::new() }
    }

    /// The parts that some CPUs lie on, ascending. A NUMA node goes by its own number, and any
    /// other part by its first CPU.
    pub fn parts(&mut self, level: Level, cpus: &[u32]) -> Vec<u32> {
        let parts: BTreeSet<_> = cpus.iter().filter_map(|&cpu| self.part(level, cpu)).collect();
        parts.into_iter().collect()
    }

    fn part(&mut self, level: Level, cpu: u32) -> Option<u32> {
        if !self.known.contains_key(&(level, cpu))
            && let Some((part, members)) = read_part(level, cpu)
        {
            self.known.extend(members.into_iter().map(|member| ((level, member), Some(part))));
        }
        *self.known.entry((level, cpu)).or_default()
    }
}

/// The part that a CPU belongs to, and all its CPUs.
fn read_part(level: Level, cpu: u32) -> Option<(u32, Vec<u32>)> {
    let own = |file: &str| read_list(&format!("cpu/cpu{cpu}/{file}"));
    let members = match level {
        Level::Thread => vec![cpu],
        Level::Core => own("topology/thread_siblings_list"),
        Level::Socket => own("topology/core_siblings_list"),
        // The kernel lists a level's data cache before its instruction cache.
        Level::Cache(depth) => {
            let depths = (0..).map_while(|index| own(&format!("cache/index{index}/level")).pop());
            let (index, _) = depths.enumerate().find(|&(_, found)| found == depth)?;
            own(&format!("cache/index{index}/shared_cpu_list"))
        }
        Level::Memory => {
            let nodes = read_list("node/online");
            // A kernel without NUMA has all its memory in one.
            if nodes.is_empty() {
                return Some((0, read_list("cpu/online")));
            }
            let with_cpus = |node| (node, read_list(&format!("node/node{node}/cpulist")));
            return nodes.into_iter().map(with_cpus).find(|(_, cpus)| cpus.contains(&cpu));
        }
    };
    Some((*members.first()?, members))
}

fn read_list(file: &str) -> Vec<u32> {
    let text = std::fs::read_to_string(format!("/sys/devices/system/{file}"));
    crate::model::parse_ranges(text.unwrap_or_default().trim()).unwrap_or_default()
}

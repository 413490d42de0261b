//! The CPUs that a process may run on, and the cores and sockets that they belong to.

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

/// This host's CPUs. Each file of the kernel's is read once at most, and only when it is needed.
#[derive(Default)]
pub struct Topology {
    online: Option<usize>,
    cores: HashMap<u32, u32>,
    sockets: HashMap<u32, u32>,
}

impl Topology {
    /// The CPUs that a process may run on.
    pub fn pool(&mut self, pid: i32) -> Vec<Cpu> {
        let describe = |id| Cpu {
            id,
            core: first_sibling(&mut self.cores, id, "thread_siblings_list"),
            socket: first_sibling(&mut self.sockets, id, "core_siblings_list"),
        };
        allowed(pid).into_iter().map(describe).collect()
    }

    pub fn binding(&mut self, pid: i32) -> Binding {
        let cpus = allowed(pid);
        if cpus.len() == *self.online.get_or_insert_with(|| read_list("online").len()) {
            return Binding::default();
        }
        let core = |&id: &u32| first_sibling(&mut self.cores, id, "thread_siblings_list");
        let cores = cpus.iter().map(core).collect::<BTreeSet<_>>().len() as u32;
        Binding { cpus, cores, gpus: Vec::new() }
    }
}

fn first_sibling(known: &mut HashMap<u32, u32>, cpu: u32, file: &str) -> u32 {
    if !known.contains_key(&cpu) {
        let siblings = read_list(&format!("cpu{cpu}/topology/{file}"));
        known.extend(siblings.iter().map(|&sibling| (sibling, siblings[0])));
    }
    *known.entry(cpu).or_insert(cpu)
}

fn read_list(file: &str) -> Vec<u32> {
    let text = std::fs::read_to_string(format!("/sys/devices/system/cpu/{file}"));
    crate::model::parse_ranges(text.unwrap_or_default().trim()).unwrap_or_default()
}

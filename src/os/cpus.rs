//! The CPUs that a process may run on, and the parts of the host that they lie in.

use crate::model::placement::Level;
use crate::model::{Binding, Cpu};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use std::collections::{BTreeSet, HashMap};
use std::io;
use std::path::PathBuf;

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

/// The CPUs that this thread could bind itself to.
fn within_cgroup() -> Vec<u32> {
    let own = allowed(0);
    // The kernel keeps a mask within the cgroup.
    let _ = bind(&Vec::from_iter(0..CpuSet::MAX_CPU as u32));
    let all = allowed(0);
    let _ = bind(&own);
    all
}

pub fn count_within_cgroup() -> usize {
    within_cgroup().len()
}

/// The kernel's drivers of GPUs. Slurm's GPUs are taken to be those of the first that has any.
const GPU_DRIVERS: [&str; 4] = ["nvidia", "amdgpu", "xe", "i915"];

/// This host's CPUs. Each file of the kernel's is read once at most, and only when it is needed.
pub struct Topology {
    sys: PathBuf,
    online: Option<usize>,
    /// The part that a CPU belongs to at a level, if the kernel says.
    known: HashMap<(Level, u32), Option<u32>>,
}

impl Default for Topology {
    fn default() -> Self {
        Self::under("/sys".into())
    }
}

impl Topology {
    pub fn under(sys: PathBuf) -> Self {
        Self { sys, online: None, known: HashMap::new() }
    }

    /// The CPUs that a process may run on.
    pub fn pool(&mut self, pid: i32) -> Vec<Cpu> {
        self.describe(&allowed(pid))
    }

    pub fn within_cgroup(&mut self) -> Vec<Cpu> {
        self.describe(&within_cgroup())
    }

    /// A cache that the kernel does not tell of is taken for the core's, or an L3 for the package's.
    pub fn describe(&mut self, ids: &[u32]) -> Vec<Cpu> {
        // Most hosts have these for each core, which spares reading several files for each. One
        // with two kinds of core has the one kind first and the other last.
        let is_shared = [Level::L1, Level::L2].map(|level| {
            let members = |level, id| self.read_part(level, id).map(|(_, members)| members);
            let differs =
                |&id| members(level, id).is_some_and(|of| Some(of) != members(Level::Core, id));
            ids.first().into_iter().chain(ids.last()).any(differs)
        });
        let near = self.near_gpus();
        let describe = |&id: &u32| {
            let core = self.part(Level::Core, id).unwrap_or(id);
            let package = self.part(Level::Package, id).unwrap_or(id);
            let [l1, l2] = [(Level::L1, is_shared[0]), (Level::L2, is_shared[1])]
                .map(|(level, is_shared)| is_shared.then(|| self.part(level, id)).flatten());
            let l3 = self.part(Level::L3, id).unwrap_or(package);
            let bits = (0..u64::BITS).zip(&near).filter(|(_, cpus)| cpus.contains(&id));
            let gpus = bits.map(|(gpu, _)| 1 << gpu).sum();
            let numa = self.part(Level::Numa, id).unwrap_or(0);
            Cpu {
                id,
                core,
                caches: [l1.unwrap_or(core), l2.unwrap_or(core), l3],
                numa,
                package,
                gpus,
            }
        };
        ids.iter().map(describe).collect()
    }

    /// The CPUs near each GPU. Slurm numbers GPUs in the order of their addresses on the PCI bus.
    fn near_gpus(&self) -> Vec<Vec<u32>> {
        let devices = |driver| {
            let entries = std::fs::read_dir(self.sys.join("bus/pci/drivers").join(driver)).ok()?;
            let is_device = |path: &PathBuf| {
                path.file_name().is_some_and(|name| name.as_encoded_bytes().contains(&b':'))
            };
            let devices: BTreeSet<_> =
                entries.flatten().map(|it| it.path()).filter(is_device).collect();
            (!devices.is_empty()).then_some(devices)
        };
        let devices = GPU_DRIVERS.into_iter().find_map(devices).unwrap_or_default();
        devices.into_iter().map(|device| read_list(device.join("local_cpulist"))).collect()
    }

    pub fn binding(&mut self, pid: i32) -> Binding {
        let cpus = allowed(pid);
        let online = self.online.unwrap_or_else(|| self.list("cpu/online").len());
        if cpus.len() == *self.online.insert(online) {
            return Binding::default();
        }
        let core = |&id: &u32| self.part(Level::Core, id).unwrap_or(id);
        let cores = cpus.iter().map(core).collect::<BTreeSet<_>>().len() as u32;
        Binding { cpus, cores, ..Binding::default() }
    }

    /// The parts that some CPUs lie on, ascending. A NUMA node goes by its own number, and any
    /// other part by its first CPU.
    pub fn parts(&mut self, level: Level, cpus: &[u32]) -> Vec<u32> {
        let parts: BTreeSet<_> = cpus.iter().filter_map(|&cpu| self.part(level, cpu)).collect();
        parts.into_iter().collect()
    }

    fn part(&mut self, level: Level, cpu: u32) -> Option<u32> {
        if !self.known.contains_key(&(level, cpu))
            && let Some((part, members)) = self.read_part(level, cpu)
        {
            self.known.extend(members.into_iter().map(|member| ((level, member), Some(part))));
        }
        *self.known.entry((level, cpu)).or_default()
    }

    /// The part that a CPU belongs to, and all its CPUs.
    fn read_part(&self, level: Level, cpu: u32) -> Option<(u32, Vec<u32>)> {
        let own = |file: &str| self.list(&format!("cpu/cpu{cpu}/{file}"));
        // The kernel lists a level's data cache before its instruction cache.
        let cache = |depth| {
            let depths = (0..).map_while(|index| own(&format!("cache/index{index}/level")).pop());
            let (index, _) = depths.enumerate().find(|&(_, found)| found == depth)?;
            Some(own(&format!("cache/index{index}/shared_cpu_list")))
        };
        let members = match level {
            Level::Thread => vec![cpu],
            Level::Core => own("topology/thread_siblings_list"),
            Level::L1 => cache(1)?,
            Level::L2 => cache(2)?,
            Level::L3 => cache(3)?,
            Level::Numa => {
                let nodes = self.list("node/online");
                // A kernel without NUMA has all its memory in one.
                if nodes.is_empty() {
                    return Some((0, self.list("cpu/online")));
                }
                let with_cpus = |node| (node, self.list(&format!("node/node{node}/cpulist")));
                return nodes.into_iter().map(with_cpus).find(|(_, cpus)| cpus.contains(&cpu));
            }
            Level::Package => own("topology/core_siblings_list"),
            Level::Node => self.list("cpu/online"),
        };
        Some((*members.first()?, members))
    }

    fn list(&self, file: &str) -> Vec<u32> {
        read_list(self.sys.join("devices/system").join(file))
    }
}

fn read_list(file: PathBuf) -> Vec<u32> {
    let text = std::fs::read_to_string(file);
    crate::model::parse_ranges(text.unwrap_or_default().trim()).unwrap_or_default()
}

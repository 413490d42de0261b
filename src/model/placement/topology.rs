//! What a host is made of.

use crate::model::{Binding, lines, ranges, shown};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::fmt;

/// A kind of part of a host, which some of its CPUs share. From the smallest, on most hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Level {
    Thread,
    Core,
    L1,
    L2,
    L3,
    Numa,
    Package,
    Node,
}

/// A hardware thread, by the kernel's number. Its NUMA node goes by that one's own number, and any
/// other part that it lies in by the part's first thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cpu {
    pub id: u32,
    pub core: u32,
    pub caches: [u32; 3],
    pub numa: u32,
    pub package: u32,
    /// A bit for each GPU that is near it, by Slurm's index.
    pub gpus: u64,
}

/// How many parts of each level a host has.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape([u32; Level::ALL.len()]);

impl Level {
    pub const ALL: [Self; 8] = {
        use Level::*;
        [Thread, Core, L1, L2, L3, Numa, Package, Node]
    };
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Thread => "hardware thread",
            Self::Core => "core",
            Self::L1 => "L1 cache",
            Self::L2 => "L2 cache",
            Self::L3 => "L3 cache",
            Self::Numa => "NUMA node",
            Self::Package => "package",
            Self::Node => "node",
        })
    }
}

impl Cpu {
    pub fn part(&self, level: Level) -> u32 {
        match level {
            Level::Thread => self.id,
            Level::Core => self.core,
            Level::L1 => self.caches[0],
            Level::L2 => self.caches[1],
            Level::L3 => self.caches[2],
            Level::Numa => self.numa,
            Level::Package => self.package,
            Level::Node => 0,
        }
    }

    /// Sorts neighbours together, as hwloc's logical numbers do.
    pub fn position(&self) -> [u32; 7] {
        let [l1, l2, l3] = self.caches;
        [self.package, self.numa, l3, l2, l1, self.core, self.id]
    }
}

impl Shape {
    /// Absent if there are no CPUs.
    pub fn of(cpus: &[Cpu]) -> Option<Self> {
        (!cpus.is_empty()).then(|| Self(Level::ALL.map(|level| parts(cpus, level).len() as u32)))
    }

    pub fn count(self, level: Level) -> u32 {
        self.0[level as usize].max(1)
    }
}

/// Some CPUs by the parts that they lie in, with neighbours together.
pub fn parts(cpus: &[Cpu], level: Level) -> Vec<Vec<Cpu>> {
    let mut cpus = cpus.to_vec();
    cpus.sort_by_key(Cpu::position);
    let (mut places, mut parts) = (HashMap::new(), Vec::<Vec<Cpu>>::new());
    for cpu in cpus {
        let place = *places.entry(cpu.part(level)).or_insert(parts.len());
        parts.resize_with(parts.len().max(place + 1), Vec::new);
        parts[place].push(cpu);
    }
    parts
}

/// A line for each of a host's ranks, which says what it has of `pool`, the job's CPUs there.
pub fn describe(host: &str, pool: &[Cpu], ranks: &[u32], bindings: &[Binding]) -> Vec<String> {
    let levels = [Level::Package, Level::Numa, Level::Core].map(|at| (at, parts(pool, at)));
    let listed = |name: &dyn fmt::Display, numbers: &[u32]| {
        format!("{name}{} {}", if numbers.len() == 1 { "" } else { "s" }, ranges(numbers))
    };
    let line = |(rank, Binding { cpus, gpus, .. }): (&u32, &Binding)| {
        let place = |(level, parts): &(Level, Vec<Vec<Cpu>>)| {
            let own =
                (0..).zip(parts).filter(|(_, part)| part.iter().any(|c| cpus.contains(&c.id)));
            listed(level, &own.map(|(place, _)| place).collect::<Vec<_>>())
        };
        let mut line = format!("rank {rank} on {host} is ");
        if cpus.is_empty() {
            line += "not bound";
        } else {
            let places = levels.each_ref().map(place).join(", ");
            line += &format!("bound to {} ({places})", listed(&"CPU", cpus));
        }
        if !gpus.is_empty() {
            line += &format!(", and has {}", listed(&"GPU", gpus));
        }
        line
    };
    ranks.iter().zip(bindings).map(line).collect()
}

/// Reads what `lscpu --parse` prints.
pub fn read_lscpu(text: &str) -> Result<Vec<Cpu>, String> {
    let (mut names, mut rows) = (Vec::new(), Vec::new());
    for line in lines(text).map(str::trim).filter(|line| !line.is_empty()) {
        let cells = line.trim_start_matches('#').split([',', ':']).map(str::trim);
        match line.starts_with('#') {
            true if cells.clone().any(|name| name == "CPU") => names = cells.collect(),
            true => {}
            false => rows.push((line, cells.collect::<Vec<_>>())),
        }
    }
    let mut firsts = HashMap::new();
    let mut cpus = Vec::new();
    for (line, cells) in rows {
        let cell = |name: &str| {
            cells.get(names.iter().position(|known| *known == name)?)?.parse::<u16>().ok()
        };
        let needed = |name: &str| {
            cell(name).ok_or_else(|| format!("`{}` has no {name}", shown(line.as_bytes())))
        };
        let (id, package) = (needed("CPU")?.into(), needed("Socket")?);
        // Some hosts count cores anew in each package.
        let mut first = |name, number| *firsts.entry((name, package, number)).or_insert(id);
        let (core, package) = (first("Core", needed("Core")?), first("Socket", package));
        let caches = [("L1d", core), ("L2", core), ("L3", package)]
            .map(|(name, otherwise)| cell(name).map_or(otherwise, |number| first(name, number)));
        let numa = cell("Node").unwrap_or(0).into();
        cpus.push(Cpu { id, core, caches, numa, package, gpus: 0 });
    }
    if cpus.is_empty() { Err("it lists no CPU".into()) } else { Ok(cpus) }
}

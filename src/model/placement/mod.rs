//! One language for where ranks go and what they are bound to. The options of `brood run`, those of
//! each `mpiexec`, and a spawn's info keys are spellings of it.
//!
//! A [`Policy`] is carried out in two steps. `engine::placement` gives each rank a host, and
//! `engine::cores` gives each host's ranks their CPUs.

pub mod intel;
mod rank_file;
mod topology;
mod words;

pub use topology::{Cpu, Level, Shape, describe, parts, read_lscpu};
pub use words::{Spelling, Words};

use super::{Binding, Host};
use serde::{Deserialize, Serialize};

/// The default fills each host's slots in turn, and binds nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub map: Option<MapBy>,
    /// Whether the parts that ranks go round are those of all hosts, and not of one after another.
    pub spans: bool,
    /// Absent to number ranks in the order in which they are mapped.
    pub rank: Option<RankBy>,
    pub bind: Option<BindTo>,
    /// Whether only the mapping has asked for that. A host with more ranks than CPUs then binds none.
    pub is_implied: bool,
    /// What each rank needs to itself, by Open MPI's `PE`.
    pub each: Option<Parts>,
    /// Whether a rank's cores lie in one package if any has enough that are free.
    pub keeps_to_package: bool,
    /// The only CPUs of a host to use, and the kernel's numbers of some to leave out.
    pub within: Option<CpuList>,
    pub without: Vec<u32>,
    /// Whether to use only the first thread of each core.
    pub one_thread: bool,
    /// The lines of a rank file, by rank.
    pub pins: Vec<Pin>,
    /// Hosts that have a policy of their own for CPUs.
    pub on_hosts: Vec<(String, Policy)>,
    /// Overrides the setting.
    pub oversubscribe: Option<bool>,
    /// Whether each rank's CPUs are shown as it starts.
    pub reports: bool,
}

/// Some neighbouring parts of a host, such as two cores.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Parts {
    pub level: Level,
    pub count: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum MapBy {
    /// Each host is filled before the next, and its CPUs are taken in order.
    Slot,
    /// One rank on each host in turn.
    Node,
    /// One rank for each entry of the host list.
    Sequence,
    /// Each host is filled before the next, and its ranks go round these.
    Parts(Parts),
    /// So many ranks on each part of this level.
    Per(u32, Level),
    /// Each host's CPUs are cut into as many shares as it has ranks.
    Shares,
    /// A host's packages get as many ranks each, and so do their NUMA nodes where that comes out even.
    Bunches,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum RankBy {
    /// Host after host, and on each as they were mapped.
    Slot,
    /// Host after host, and on each in the order of their CPUs.
    Fill,
    /// Likewise, but a rank that has the same CPUs as another waits for the next round.
    Rounds,
    /// Round the hosts, and on each as they were mapped or in the order of their CPUs.
    Node { fills: bool },
    /// Round the parts of one host after another, or of all hosts if it `spans`.
    Part { level: Level, spans: bool },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum BindTo {
    Nothing,
    Parts(Parts),
    /// As many cores or threads as make up the CPUs of a task.
    Task(Level),
    /// All that the rank is mapped to.
    Mapped,
    /// One thread, in the order of the kernel's numbers.
    Numbered,
    /// All that is near one of its GPUs.
    Gpu,
    /// A host's ranks have these in turn. Any further ones begin again, or else are not bound.
    Listed {
        lists: Vec<CpuList>,
        repeats: bool,
    },
    /// As much as its parent.
    Like(Parent),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CpuList {
    /// By the kernel's numbers.
    Numbers(Vec<u32>),
    Counted(Vec<Counted>),
}

/// Parts by their places among those that the job has on a host, or in one of its packages.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Counted {
    pub package: Option<u32>,
    pub level: Level,
    pub places: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pin {
    /// A name, or `+n2` for the job's third host.
    pub host: String,
    pub cpus: CpuList,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Parent {
    pub cores: u32,
    pub cpus: u32,
    /// [`Host::cpus`] where it runs.
    pub of_job: u32,
}

impl Parts {
    pub fn one(level: Level) -> Self {
        Self { level, count: 1 }
    }
}

impl Policy {
    /// For the children of a rank that has this binding.
    pub fn like(parent: &Binding, host: &Host) -> Self {
        let (cores, cpus) = (parent.cores.max(1), parent.cpus.len() as u32);
        let parent = Parent { cores, cpus, of_job: host.cpus };
        Self { bind: (cpus > 0).then_some(BindTo::Like(parent)), ..Self::default() }
    }

    /// Whether it gives any rank CPUs of its own.
    pub fn binds(&self) -> bool {
        self.bind.as_ref().is_some_and(|bind| *bind != BindTo::Nothing)
            || !self.pins.is_empty()
            || self.on_hosts.iter().any(|(_, policy)| policy.binds())
    }

    /// Whether the ranks' hosts depend on what those are made of.
    pub fn needs_shapes(&self) -> bool {
        matches!(self.map, Some(MapBy::Per(_, level)) if level != Level::Node)
            || matches!(self.rank, Some(RankBy::Part { spans: true, .. }))
            || self.spans
            || self.each.is_some()
    }

    /// What holds for some ranks on one host. It has no pins, and nothing of other hosts.
    pub fn on_host(&self, name: &str, ranks: &[u32]) -> Self {
        let own = self.on_hosts.iter().find(|(host, _)| host == name);
        let whole = own.map_or(self, |(_, policy)| policy);
        let pins = ranks.iter().filter_map(|&rank| whole.pins.get(rank as usize));
        let lists: Vec<_> = pins.map(|pin| pin.cpus.clone()).collect();
        let listed = (!lists.is_empty()).then_some(BindTo::Listed { lists, repeats: false });
        Self {
            bind: listed.or_else(|| whole.bind.clone()),
            within: whole.within.clone(),
            without: whole.without.clone(),
            pins: Vec::new(),
            on_hosts: Vec::new(),
            reports: self.reports,
            ..*whole
        }
    }
}

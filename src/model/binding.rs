//! The cores and GPUs that ranks are bound to.

use serde::{Deserialize, Serialize};

/// What one rank has of its node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Binding {
    /// Empty if it is not bound.
    pub cpus: Vec<u32>,
    /// How many cores those lie on.
    pub cores: u32,
    /// How many of those it is taken to keep busy, if it roams over a larger part; 0 for all.
    pub busy: u32,
    /// By Slurm's indices on the node.
    pub gpus: Vec<u32>,
}

impl Binding {
    /// Its part of `whole` on each of its CPUs.
    pub fn weight(busy: u32, cores: u32, whole: u32) -> u32 {
        if busy == 0 || busy >= cores { whole } else { whole / cores * busy }
    }
}

/// What the options of a step ask for each of its tasks.
#[derive(Clone, Debug, PartialEq)]
pub struct TaskNeeds {
    pub cpus: u32,
    pub gpus: GpuRule,
    /// Whether that rule holds for the only task of a node, which otherwise has all of the step's.
    pub binds_lone_task: bool,
}

impl Default for TaskNeeds {
    fn default() -> Self {
        Self { cpus: 1, gpus: GpuRule::Shared(Share::All), binds_lone_task: true }
    }
}

/// How a step's GPUs on a node are divided among its tasks there.
#[derive(Clone, Debug, PartialEq)]
pub enum GpuRule {
    /// Every task has all of the step's.
    Shared(Share),
    /// Each run of `tasks` tasks has the next `count`.
    Each { count: u32, tasks: u32 },
    /// The tasks have these in turn.
    Listed(Vec<Vec<u32>>),
    /// Each has those nearest to its cores, which only Slurm knows.
    Closest,
}

/// The job's GPUs on one host that ranks may have.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GpuPool {
    /// By Slurm's indices.
    pub all: Vec<u32>,
    /// If the job has asked for several types: those of each, and how many of them it has asked for.
    pub types: Vec<(Vec<u32>, u32)>,
}

/// How many of the job's GPUs on a node a step takes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Share {
    All,
    PerNode(u32),
    PerTask(u32),
}

impl GpuRule {
    /// What Slurm gives the task of this number on a node, out of the step's GPUs there.
    pub fn apply(&self, task: usize, of_step: &[u32]) -> Vec<u32> {
        match self {
            Self::Shared(_) | Self::Closest => of_step.to_vec(),
            Self::Each { count, tasks } => {
                let first = task / *tasks as usize * *count as usize;
                let own = of_step.iter().cycle().skip(first % of_step.len().max(1));
                own.take(of_step.len().min(*count as usize)).copied().collect()
            }
            Self::Listed(lists) => {
                let own = lists.iter().cycle().nth(task).cloned().unwrap_or_default();
                if lists.iter().flatten().all(|gpu| of_step.contains(gpu)) {
                    return own;
                }
                // Where Slurm confines steps to their devices, the list counts only the step's.
                own.iter().filter_map(|&place| of_step.get(place as usize)).copied().collect()
            }
        }
    }
}

//! The GPUs of child steps, in Slurm's terms.
//!
//! Slurm gives an overlapping step the job's first GPUs. So a child step takes all that the job has
//! on its nodes, and each rank's variables name those that the hub has chosen. Where Slurm confines
//! tasks to their devices, `--gpu-bind` has it confine each to just those.

use crate::engine::launch::Launch;
use crate::launch::SrunOptions;
use crate::model::gpu_variables::OPEN_GPUS;
pub use crate::model::gres::without_gpus;
use crate::model::gres::{self, read_binding};
use crate::model::{GpuPool, GpuRule, Share, split_pair, variable};
use crate::os::procfs;
use crate::slurm::options::ClientOptions;
use crate::slurm::{self, controller};
use bytes::Bytes;
use std::collections::{BTreeMap, HashMap, HashSet};

/// Slurm reads a mask into an `int`.
const MASK_BITS: u32 = 31;

/// Whether Slurm heeds `--gpu-bind` on a node with one task.
pub const BINDS_LONE_TASKS: bool = slurm::is_at_least(25, 11);

/// What the options of a parent's `srun` say of GPUs.
#[derive(Clone)]
pub struct Request {
    pub types: gres::Asked,
    pub rule: GpuRule,
    /// Whether only the controller can say if the job has asked for a total. Slurm gives that to
    /// every step that names no GPUs, and then refuses a step on fewer nodes.
    unsure: bool,
}

impl Request {
    /// For a parent on so many nodes. Absent if its children can do with the same options: when it
    /// names no GPUs, and so has all of the job's, or asks for none.
    pub fn of(parent: &ClientOptions, nodes: u32) -> Option<Self> {
        let text = |name| parent.get(name)?.to_str();
        let of_job = procfs::entries("self", "environ").unwrap_or_default();
        let in_job = variable(&of_job, "SLURM_JOB_ID").is_some();
        let from_outside = !in_job && parent.get("jobid").is_some();
        if text("gres").is_some_and(|gres| gres.contains("none")) {
            return None;
        }
        let per_task = gres::asked(text("gpus-per-task"), text("tres-per-task"));
        let mut per_node = gres::asked(None, text("gres"));
        if per_node.is_empty() {
            per_node = gres::asked(text("gpus-per-node"), None);
        }
        let mut in_all = gres::asked(text("gpus"), None);
        let names_none = per_task.is_empty() && per_node.is_empty() && in_all.is_empty();

        let is_jobs_total = |(name, value): (Bytes, Bytes)| {
            (name == "SLURM_GPUS" || name.starts_with(b"SLURM_GPUS_HET_GROUP_"))
                && Some(&value[..]) == text("gpus").map(str::as_bytes)
        };
        let narrows =
            from_outside || in_job && !of_job.iter().filter_map(split_pair).any(is_jobs_total);
        let (share, types) = if !per_task.is_empty() {
            (Share::PerTask(gres::total(&per_task)), per_task)
        } else if !per_node.is_empty() {
            (Share::PerNode(gres::total(&per_node)), per_node)
        } else if !in_all.is_empty() && narrows {
            in_all.iter_mut().for_each(|(_, count)| *count = (*count / nodes).max(1));
            (Share::PerNode(gres::total(&in_all)), in_all)
        } else {
            // A total of several types may leave a node with only some of them.
            (Share::All, if in_all.len() == 1 { in_all } else { vec![(String::new(), 1)] })
        };

        let bind = text("gpu-bind").or_else(|| parent.of_binding("gpu"));
        let tasks = text("ntasks-per-gpu").and_then(|tasks| tasks.parse().ok());
        let rule = match (bind.map(|text| read_binding(text, share)), tasks, share) {
            (Some(rule), ..) => rule,
            (None, Some(tasks @ 1..), _) => GpuRule::Each { count: 1, tasks },
            (None, _, Share::PerTask(count)) => GpuRule::Each { count, tasks: 1 },
            (None, ..) => GpuRule::Shared(share),
        };
        let unsure = names_none && rule == GpuRule::Shared(Share::All);
        (!unsure || from_outside).then_some(Self { types, rule, unsure })
    }

    /// The GPUs that children may have on one host, out of the job's `list` there.
    pub fn pool(&self, list: &str, job_has_total: bool) -> Option<GpuPool> {
        (!self.unsure || job_has_total).then(|| gres::pool(list, &self.types))
    }
}

/// The GPUs that children may have.
pub struct Pools {
    pub of_host: HashMap<String, GpuPool>,
    /// The hosts that have some while another of their component has none. The keepers' step covers
    /// both, and so has none.
    pub beyond_keepers: HashSet<String>,
    /// Whether Slurm confines tasks to their devices. It then numbers a step's GPUs from 0.
    confined: bool,
}

/// How one child step gets its GPUs.
#[derive(Default)]
pub struct Grant {
    pub srun: SrunOptions,
    /// A variable for its tasks.
    pub variable: Option<String>,
    /// The hosts that need a [spare task](crate::wire::local::RANKS_VARIABLE).
    pub spares: Vec<String>,
}

impl Pools {
    /// From the hosts of each component of the job.
    pub fn new(components: Vec<HashMap<String, GpuPool>>) -> Result<Self, slurm::Error> {
        let has_some = |pool: &GpuPool| !pool.all.is_empty();
        let mixed = components.iter().filter(|hosts| !hosts.values().all(has_some)).flatten();
        let beyond_keepers =
            mixed.filter(|(_, pool)| has_some(pool)).map(|(host, _)| host.clone()).collect();
        let of_host: HashMap<_, _> = components.into_iter().flatten().collect();
        let confined = of_host.values().any(has_some) && controller::confines_devices()?;
        Ok(Self { of_host, beyond_keepers, confined })
    }

    /// Absent if the job has no GPUs of the kind that children could be given.
    pub fn grant(&self, request: &Request, launch: &Launch) -> Option<Result<Grant, String>> {
        self.of_host.values().find(|pool| !pool.all.is_empty())?;
        let mut by_name: BTreeMap<_, Tasks> = BTreeMap::new();
        for (host, gpus) in launch.hosts.iter().zip(&launch.gpus) {
            let pool = &self.of_host.get(host)?.all;
            // A rank that holds none sees all.
            let own = if gpus.is_empty() { pool } else { gpus };
            by_name.entry(host).or_insert(Tasks { pool, chosen: Vec::new() }).chosen.push(own);
        }
        let (names, hosts): (Vec<_>, Vec<_>) = by_name.into_iter().unzip();
        let mut grant = Grant::default();
        let first = |has_gpus| hosts.iter().position(|host| host.pool.is_empty() != has_gpus);
        match (first(true), first(false)) {
            (Some(with), Some(without)) => {
                return Some(Err(format!(
                    "the job has GPUs on host {} and none on {}, and no step can have them on \
                     only some of its nodes: spawn on each apart",
                    names[with], names[without]
                )));
            }
            (None, _) => {
                grant.srun.arguments.push("--gres=none".into());
                return Some(Ok(grant));
            }
            _ => grant.srun.take_all_gpus(&request.types),
        }

        if self.confined
            && let Some(masks) = masks(&hosts, slurm::is_at_least(24, 11))
        {
            let list =
                |show: fn(&u32) -> String| masks.iter().map(show).collect::<Vec<_>>().join(",");
            let bind = format!("--gpu-bind=mask_gpu:{}", list(|mask| format!("{mask:#x}")));
            grant.srun.arguments.push(bind.into());
            grant.variable = Some(format!("{OPEN_GPUS}={}", list(u32::to_string)));
            let lone = names.into_iter().zip(&hosts).filter(|(_, host)| host.chosen.len() == 1);
            let unbound = lone.filter(|(_, host)| !BINDS_LONE_TASKS && host.pool.len() > 1);
            grant.spares = unbound.map(|(name, _)| name.clone()).collect();
        }
        Some(Ok(grant))
    }
}

/// The job's GPUs on one host, and those of each of a child's tasks there.
struct Tasks<'a> {
    pool: &'a Vec<u32>,
    chosen: Vec<&'a Vec<u32>>,
}

/// The mask of each task of a node, with a bit for each of the step's GPUs. One list serves all
/// nodes, so a task may also be able to open what its like has on another node. Absent if Slurm
/// would refuse the list, or if it would confine nothing.
fn masks(hosts: &[Tasks], counts_within_step: bool) -> Option<Vec<u32>> {
    let bit = |number: u32| (number < MASK_BITS).then(|| 1_u32 << number);
    let mut masks = vec![0; hosts.iter().map(|host| host.chosen.len()).max()?];
    for Tasks { pool, chosen } in hosts {
        for (mask, gpus) in masks.iter_mut().zip(chosen) {
            for (place, _) in (0..).zip(*pool).filter(|(_, gpu)| gpus.contains(gpu)) {
                *mask |= bit(place)?;
            }
        }
    }
    // Earlier releases complain unless a mask also has a GPU of the step's by its number on the
    // node. The last one's bit is then beyond the step's count, so it opens nothing more.
    for Tasks { pool, chosen } in hosts.iter().filter(|_| !counts_within_step) {
        let of_node = pool.iter().try_fold(0, |all, &gpu| Some(all | bit(gpu)?))?;
        let lacking = masks.iter_mut().take(chosen.len()).filter(|mask| **mask & of_node == 0);
        lacking.for_each(|mask| *mask |= 1 << of_node.ilog2());
    }
    let is_valid = |host: &Tasks| {
        let mut own = masks.iter().take(host.chosen.len());
        own.all(|mask| mask.checked_ilog2().as_ref() <= host.pool.last())
    };
    let narrows = |host: &Tasks| host.chosen.iter().any(|gpus| gpus.len() < host.pool.len());
    (hosts.iter().all(is_valid) && hosts.iter().any(narrows)).then_some(masks)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::gres::indices;

    #[test]
    fn gpus_are_found_by_type_among_other_resources() {
        let list = "gpu:a100:2(IDX:0,3),nic:7(CNT:7),gpu:v100:2(IDX:1-2)";
        assert_eq!(indices(list, ""), [0, 1, 2, 3]);
        assert_eq!(indices(list, "a100:"), [0, 3]);
        assert_eq!([indices(list, "h100:"), indices("", "")], [[0; 0]; 2]);
        assert_eq!(without_gpus("gres:gpu:a100:2,gres/gpu,nic:1,gpus:3"), "nic:1,gpus:3");
    }

    #[test]
    fn a_listed_binding_counts_the_gpus_of_the_node_or_else_of_the_step() {
        let of_tasks = |text, step: &[u32]| {
            [0, 1, 2].map(|task| read_binding(text, Share::All).apply(task, step))
        };
        assert_eq!(of_tasks("verbose,map_gpu:3*2,2", &[2, 3]), [[3], [3], [2]]);
        assert_eq!(of_tasks("mask_gpu:0x3,12", &[4, 5, 6, 7]), [[4, 5], [6, 7], [4, 5]]);
        assert_eq!(of_tasks("single:2", &[1, 3]), [[1], [1], [3]]);
    }

    #[test]
    fn a_mask_that_a_smaller_node_would_refuse_is_not_given() {
        let (large, small, last, first) = (vec![0, 1, 2, 3], vec![0, 1], vec![3], vec![0]);
        let masks = |other| {
            let hosts = [(&large, &last), (other, &first)];
            masks(&hosts.map(|(pool, gpus)| Tasks { pool, chosen: vec![gpus] }), true)
        };
        assert_eq!([masks(&large), masks(&small)], [Some(vec![0b1001]), None]);
    }
}

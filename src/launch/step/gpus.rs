//! The GPUs of child steps, in Slurm's terms.
//!
//! Slurm gives an overlapping step the job's first GPUs. So a child step takes all that the job has
//! on its nodes, and each rank's variables name those that the hub has chosen. Where Slurm confines
//! tasks to their devices, `--gpu-bind` has it confine each to just those.

use crate::engine::launch::Launch;
use crate::launch::SrunOptions;
use crate::model::gpu_variables::OPEN_GPUS;
pub use crate::model::gres::without_gpus;
use crate::model::gres::{gpu_items, indices, kind_and_count, read_binding};
use crate::model::{GpuRule, Share, split_pair, variable};
use crate::os::procfs;
use crate::slurm::options::Options;
use crate::slurm::{self, controller};
use bytes::Bytes;
use std::collections::{BTreeMap, HashMap};

/// Slurm reads a mask into an `int`.
const MASK_BITS: u32 = 31;

/// Whether Slurm heeds `--gpu-bind` on a node with one task.
pub const BINDS_LONE_TASKS: bool = slurm::is_at_least(25, 11);

/// What the options of a parent's `srun` say of GPUs.
#[derive(Clone)]
pub struct Request {
    /// The type of GPU with its colon, or nothing.
    pub kind: String,
    pub rule: GpuRule,
    /// Whether only the controller can say if the job has asked for a total. Slurm gives that to
    /// every step that names no GPUs, and then refuses a step on fewer nodes.
    unsure: bool,
}

impl Request {
    /// For a parent on so many nodes. Absent if its children can do with the same options: when it
    /// names no GPUs, and so has all of the job's, or names several types.
    pub fn of(parent: &Options, nodes: u32) -> Option<Self> {
        let text = |name| parent.get(name)?.to_str();
        let of_job = procfs::entries("self", "environ").unwrap_or_default();
        let in_job = variable(&of_job, "SLURM_JOB_ID").is_some();
        let from_outside = !in_job && parent.get("jobid").is_some();
        let listed = |option| gpu_items(text(option).unwrap_or_default()).collect::<Vec<_>>();
        let (in_gres, in_tres) = (listed("gres"), listed("tres-per-task"));
        if text("gres").is_some_and(|gres| gres.contains("none")) || in_gres.len() > 1 {
            return None;
        }

        let per_task = text("gpus-per-task").or(in_tres.first().copied());
        let per_node = in_gres.first().copied().or(text("gpus-per-node"));
        let asked = per_task.or(per_node).or(text("gpus"));
        let (kind, count) = kind_and_count(asked.filter(|text| !text.contains(',')).unwrap_or(""));
        let is_jobs_total = |(name, value): (Bytes, Bytes)| {
            (name == "SLURM_GPUS" || name.starts_with(b"SLURM_GPUS_HET_GROUP_"))
                && Some(&value[..]) == asked.map(str::as_bytes)
        };
        let narrows =
            from_outside || in_job && !of_job.iter().filter_map(split_pair).any(is_jobs_total);
        let share = match asked {
            Some(text) if text.contains(',') && per_task.or(per_node).is_some() => return None,
            Some(_) if per_task.is_some() => Share::PerTask(count),
            Some(_) if per_node.is_some() => Share::PerNode(count),
            Some(total) if narrows && !total.contains(',') => {
                Share::PerNode((count / nodes).max(1))
            }
            _ => Share::All,
        };

        let bind = text("gpu-bind").or_else(|| parent.of_binding("gpu"));
        let tasks = text("ntasks-per-gpu").and_then(|tasks| tasks.parse().ok());
        let rule = match (bind.map(|text| read_binding(text, share)), tasks, share) {
            (Some(rule), ..) => rule,
            (None, Some(tasks @ 1..), _) => GpuRule::Each { count: 1, tasks },
            (None, _, Share::PerTask(count)) => GpuRule::Each { count, tasks: 1 },
            (None, ..) => GpuRule::Shared(share),
        };
        let unsure = asked.is_none() && rule == GpuRule::Shared(Share::All);
        (!unsure || from_outside).then_some(Self { kind, rule, unsure })
    }

    /// The GPUs that children may have on one host, out of the job's `list` there.
    pub fn pool(&self, list: &str, job_has_total: bool) -> Option<Vec<u32>> {
        (!self.unsure || job_has_total).then(|| indices(list, &self.kind))
    }
}

/// The GPUs that children may have.
pub struct Pools {
    pub of_host: HashMap<String, Vec<u32>>,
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
    pub fn new(of_host: HashMap<String, Vec<u32>>) -> Result<Self, slurm::Error> {
        let any = of_host.values().any(|pool| !pool.is_empty());
        Ok(Self { confined: any && controller::confines_devices()?, of_host })
    }

    /// Absent if the job has no GPUs of the kind that children could be given.
    pub fn grant(&self, request: &Request, launch: &Launch) -> Option<Grant> {
        self.of_host.values().find(|pool| !pool.is_empty())?;
        let mut by_name: BTreeMap<_, Tasks> = BTreeMap::new();
        for (host, gpus) in launch.hosts.iter().zip(&launch.gpus) {
            let pool = self.of_host.get(host)?;
            // A rank that holds none sees all.
            let own = if gpus.is_empty() { pool } else { gpus };
            by_name.entry(host).or_insert(Tasks { pool, chosen: Vec::new() }).chosen.push(own);
        }
        let (names, hosts): (Vec<_>, Vec<_>) = by_name.into_iter().unzip();
        let mut grant = Grant::default();
        // A step cannot have GPUs on only some of its nodes.
        if hosts.iter().any(|host| host.pool.is_empty()) {
            grant.srun.arguments.push("--gres=none".into());
            return Some(grant);
        }
        grant.srun.take_all_gpus(&request.kind);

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
        Some(grant)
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

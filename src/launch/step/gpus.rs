//! The GPUs of children whose parent has `--gpus`, by its own option or by its job's.
//!
//! That is a total, which suits no step on other nodes. Slurm gives it to every step that names no
//! GPUs, and then refuses the step. So children ask for a number on each node: as many as the job
//! has on all of theirs.

use crate::model::{split_pair, variable};
use crate::os::procfs;
use crate::slurm::controller;
use crate::slurm::options::Options;
use bytes::Bytes;
use once_cell::sync::OnceCell;
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};

#[derive(Default)]
pub struct GpuShare {
    job: u32,
    /// The type of GPU with its colon, or nothing.
    kind: String,
    /// Each node's share of the parent's total, if that narrows what the job has.
    most: Option<u32>,
    /// Whether only the controller can say if there is a total.
    unsure: bool,
    /// What the job has of that type on each host.
    of_host: OnceCell<HashMap<String, u32>>,
}

impl GpuShare {
    /// For a parent on so many nodes. Absent unless a total may be all that it asks for.
    pub fn of(parent: &Options, job: u32, nodes: u32) -> Option<Self> {
        let others = ["gres", "gpus-per-task", "gpus-per-node"].map(|name| parent.get(name));
        if others.iter().any(Option::is_some)
            || parent.of_resource("tres-per-task", "gpu").is_some()
        {
            return None;
        }
        let of_job = procfs::entries("self", "environ").unwrap_or_default();
        let in_job = variable(&of_job, "SLURM_JOB_ID").is_some();
        let from_outside = !in_job && parent.get("jobid").is_some();
        let Some(total) = parent.get("gpus").and_then(OsStr::to_str) else {
            return from_outside.then(|| Self { job, unsure: true, ..Self::default() });
        };
        let is_whole = |(name, value): (Bytes, Bytes)| {
            (name == "SLURM_GPUS" || name.starts_with(b"SLURM_GPUS_HET_GROUP_")) && value == total
        };
        let narrows = from_outside || in_job && !of_job.iter().filter_map(split_pair).any(is_whole);
        // Of several types, children take any.
        let single = if total.contains(',') { "" } else { total };
        let (kind, count) = single.split_at(single.rfind(':').map_or(0, |at| at + 1));
        let most = count.parse::<u32>().ok().filter(|_| narrows).map(|all| (all / nodes).max(1));
        Some(Self { job, kind: kind.into(), most, ..Self::default() })
    }

    /// Asks the controller, the first time only. So a step that never spawns does not.
    pub fn learn(&self) -> Result<(), String> {
        let ask = || {
            let mut parts = controller::generic_resources(self.job)?;
            parts.retain(|part| !self.unsure || part.totals.contains("gpu"));
            let hosts = parts.into_iter().flat_map(|part| part.of_hosts);
            Ok(hosts.map(|(host, list)| (host, count(&list, &self.kind))).collect())
        };
        let failed = |why: controller::Error| format!("cannot look up the job's GPUs: {why}");
        self.of_host.get_or_try_init(ask).map(drop).map_err(failed)
    }

    /// For a child on these hosts, after [`GpuShare::learn`].
    pub fn argument(&self, hosts: &[String]) -> Option<OsString> {
        let of_host = self.of_host.get()?;
        // Before 23.02, Slurm holds the step's number against the job's other nodes too.
        let counts: Vec<_> = match crate::slurm::is_at_least(23, 2) {
            true => hosts.iter().filter_map(|host| of_host.get(host)).collect(),
            false => of_host.values().collect(),
        };
        let least = counts.into_iter().chain(&self.most).min()?;
        Some(format!("--gpus-per-node={}{least}", self.kind).into())
    }
}

/// The GPUs of a type in a list such as `gpu:a100:2(IDX:0,3),nic:1(CNT:1)`.
fn count(list: &str, kind: &str) -> u32 {
    let items = list.split(')').filter_map(|item| item.trim_start_matches(',').split('(').next());
    let wanted = items.filter_map(|item| item.strip_prefix("gpu:")?.strip_prefix(kind));
    wanted.filter_map(|item| item.rsplit(':').next()?.parse::<u32>().ok()).sum()
}

#[test]
fn gpus_are_counted_by_type_among_other_resources() {
    let list = "gpu:a100:2(IDX:0,3),nic:7(CNT:7),gpu:v100:1(IDX:4)";
    assert_eq!(["", "a100:", "h100:"].map(|kind| count(list, kind)), [3, 2, 0]);
    assert_eq!([count("gpu:4(IDX:0-3)", ""), count("", "")], [4, 0]);
}

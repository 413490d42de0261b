//! The job's nodes and task slots, from `srun`'s environment where that can be trusted, so that a
//! launch asks the controller nothing.

use crate::engine::placement::Slots;
use crate::model::{Allocation, Host, Layout, TaskNeeds, variable};
use crate::os::{self, procfs};
use crate::slurm::{conf, controller, expand_hosts};

/// Expands Slurm's `4(x2),1`.
fn counts(text: &str) -> Option<Vec<u32>> {
    let mut counts = Vec::new();
    for group in text.split(',') {
        let (count, times) = group.trim_end_matches(')').split_once("(x").unwrap_or((group, "1"));
        let times: u32 = times.parse().ok().filter(|&times| times < 1 << 24)?;
        counts.extend(std::iter::repeat_n(count.parse::<u32>().ok()?, times as usize));
    }
    Some(counts)
}

/// `srun --no-alloc` makes up a job id from here up.
const FIRST_UNALLOCATED_JOB: u32 = 0xffff_0000;

/// The job's slots. If they cannot be read, the step's own stand for them until they can.
pub fn discover(job: u32, layout: &Layout, needs: impl Fn(&str) -> TaskNeeds) -> Slots {
    let most_per_host = conf().map_or(512, |conf| conf.max_tasks_per_node.into());
    match first_hosts(job, needs) {
        Ok(hosts) => return Slots::new(Allocation { hosts, most_per_host }),
        Err(_) if job >= FIRST_UNALLOCATED_JOB => {}
        Err(why) => os::say(&format!(
            "cannot read the nodes of job {job} ({why}), so MPI_UNIVERSE_SIZE counts only this step"
        )),
    }
    let slots = |node| layout.ranks_on(node).count() as u32;
    let host = |node| Host { name: layout.name(node), slots: slots(node), ..Host::default() };
    Slots::guessed(Allocation { hosts: (0..layout.nodes()).map(host).collect(), most_per_host })
}

/// The hosts that the job has now, by the controller's word.
pub fn current_hosts(
    job: u32,
    needs: impl Fn(&str) -> TaskNeeds,
) -> Result<Vec<Host>, controller::Error> {
    let mut hosts = Vec::new();
    for component in components() {
        for (name, cpus) in nodes_of(job, component)? {
            let needs = needs(&name);
            hosts.push(Host { slots: cpus / needs.cpus, name, component, cpus, needs });
        }
    }
    Ok(hosts)
}

fn components() -> Vec<Option<u32>> {
    let count = std::env::var("SLURM_HET_SIZE").ok().and_then(|size| size.parse::<u32>().ok());
    count.map_or(vec![None], |count| (0..count).map(Some).collect())
}

/// The components of a heterogeneous job have consecutive ids.
fn nodes_of(job: u32, component: Option<u32>) -> Result<Vec<(String, u32)>, controller::Error> {
    controller::nodes(job + component.unwrap_or(0))
}

/// A slot is room for one task of a host's `cpus_per_task`. A job that asked for fewer tasks than
/// that, as one on whole nodes may, has as many slots as it asked for.
fn first_hosts(
    job: u32,
    needs: impl Fn(&str) -> TaskNeeds,
) -> Result<Vec<Host>, controller::Error> {
    // srun overwrites the job's variables with its step's, so the job's are read as they were.
    let original = procfs::entries("self", "environ").unwrap_or_default();
    let inherited = |name: &str| Some(String::from_utf8_lossy(variable(&original, name)?));
    let in_job = inherited("SLURM_JOB_ID").is_some_and(|id| id == job.to_string());
    let in_step =
        inherited("SLURM_STEP_ID").and_then(|id| id.parse::<i32>().ok()).is_some_and(|id| id >= 0);

    let mut hosts = Vec::new();
    for component in components() {
        let suffix = component.map(|index| format!("_HET_GROUP_{index}")).unwrap_or_default();
        let of_job = |name: &str| inherited(&format!("{name}{suffix}")).filter(|_| in_job);
        let listed = || {
            let names = expand_hosts(&of_job("SLURM_JOB_NODELIST")?)?;
            let cpus = counts(&of_job("SLURM_JOB_CPUS_PER_NODE")?)?;
            (names.len() == cpus.len()).then(|| names.into_iter().zip(cpus).collect())
        };
        let nodes: Vec<_> = listed().map_or_else(|| nodes_of(job, component), Ok)?;
        let tasks = of_job("SLURM_TASKS_PER_NODE").and_then(|text| counts(&text));
        let tasks =
            tasks.filter(|tasks| !in_step && tasks.len() == nodes.len()).unwrap_or_default();
        for (index, (name, cpus)) in nodes.into_iter().enumerate() {
            let needs = needs(&name);
            let slots = (cpus / needs.cpus).min(tasks.get(index).copied().unwrap_or(u32::MAX));
            hosts.push(Host { name, slots, component, cpus, needs });
        }
    }
    Ok(hosts)
}

#[test]
fn slurms_repeat_counts_are_expanded() {
    assert_eq!(counts("4(x2),1"), Some(vec![4, 4, 1]));
    assert_eq!(counts("4(x"), None);
}

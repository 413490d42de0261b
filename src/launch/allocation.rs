//! The job's nodes and task slots, from this process's environment where that can be trusted, so that a
//! launch asks the controller nothing.

use super::caller;
use crate::model::{Host, TaskNeeds, gres, node_names, variable};
use crate::os::procfs;
use crate::slurm::Error;

/// The name and the number of CPUs of each node of a component.
type Nodes = Result<Vec<(String, u32)>, Error>;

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

/// The hosts that the job has now, by the controller's word.
pub fn current_hosts(
    nodes_of: impl Fn(Option<u32>) -> Nodes,
    needs: impl Fn(&str) -> TaskNeeds,
) -> Result<Vec<Host>, Error> {
    let mut hosts = Vec::new();
    for component in components() {
        for (name, cpus) in nodes_of(component)? {
            let needs = needs(&name);
            hosts.push(Host { slots: cpus / needs.cpus, name, component, cpus, needs });
        }
    }
    Ok(hosts)
}

pub fn components() -> Vec<Option<u32>> {
    let count = std::env::var("SLURM_HET_SIZE").ok().and_then(|size| size.parse::<u32>().ok());
    count.map_or(vec![None], |count| (0..count).map(Some).collect())
}

/// What one of the job's variables is called for a component.
pub fn variable_name(name: &str, component: Option<u32>) -> String {
    component.map_or_else(|| name.into(), |index| format!("{name}_HET_GROUP_{index}"))
}

/// One of the job's, or of a component of a heterogeneous one.
pub fn job_variable(name: &str, component: Option<u32>) -> Option<String> {
    caller::variable(&variable_name(name, component))
}

/// The GPUs that a component has asked for each task. For the same option, Slurm 22.05 sets the
/// first of these variables and 24.11 the second.
pub fn gpus_per_task(component: Option<u32>) -> gres::Asked {
    let [gpus, tres] =
        ["SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK"].map(|name| job_variable(name, component));
    gres::asked(gpus.as_deref(), tres.as_deref())
}

/// Absent unless a job's variables tell of all its nodes. In a step that was started from outside the
/// job, Slurm 24.11 lists only the step's.
pub fn listed_nodes<T: AsRef<str>>(
    of_job: impl Fn(&str) -> Option<T>,
) -> Option<Vec<(String, u32)>> {
    let names = node_names(of_job("SLURM_JOB_NODELIST")?.as_ref())?;
    let cpus = counts(of_job("SLURM_JOB_CPUS_PER_NODE")?.as_ref())?;
    (names.len() == cpus.len()).then(|| names.into_iter().zip(cpus).collect())
}

/// A slot is room for one task of a host's `cpus_per_task`. A job that asked for fewer tasks than
/// that, as one on whole nodes may, has as many slots as it asked for.
pub fn first_hosts(
    job: u32,
    nodes_of: impl Fn(Option<u32>) -> Nodes,
    needs: impl Fn(Option<u32>, &str) -> TaskNeeds,
) -> Result<Vec<Host>, Error> {
    // srun overwrites the job's variables with its step's, so the job's are read as they were.
    let original = procfs::entries("self", "environ").unwrap_or_default();
    let inherited = |name: &str| Some(String::from_utf8_lossy(variable(&original, name)?));
    let in_job = inherited("SLURM_JOB_ID").is_some_and(|id| id == job.to_string());
    let in_step = caller::step_in(|name| inherited(name).map(String::from)).is_some();

    let mut hosts = Vec::new();
    for component in components() {
        let of_job = |name: &str| inherited(&variable_name(name, component)).filter(|_| in_job);
        let nodes = listed_nodes(of_job).map_or_else(|| nodes_of(component), Ok)?;
        let tasks = of_job("SLURM_TASKS_PER_NODE").and_then(|text| counts(&text));
        let tasks =
            tasks.filter(|tasks| !in_step && tasks.len() == nodes.len()).unwrap_or_default();
        for (index, (name, cpus)) in nodes.into_iter().enumerate() {
            let needs = needs(component, &name);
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

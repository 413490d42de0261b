//! What the process that asks for keepers has of its job, and what their `srun` needs of that.

use super::environment::{CHOSEN_CPUS, suits_keepers};
use super::fork::Srun;
use super::{SrunOptions, allocation};
use crate::model::gpu_variables::{CHOSEN_GPUS, callers_choice};
use crate::model::{Proctrack, WorldId, gres, join_pair, ranges};
use crate::os::{self, cpus, own, procfs, rlimits};
use crate::slurm::commands;
use crate::wire::pool::Circumstances;
use std::sync::Arc;

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The step that these variables are of. The batch and the interactive step count as none.
pub fn step_in(variable: impl Fn(&str) -> Option<String>) -> Option<u32> {
    step_or_run_in(variable).map(WorldId::step_of_run)
}

fn step_or_run_in(variable: impl Fn(&str) -> Option<String>) -> Option<u32> {
    variable("SLURM_STEP_ID")?.parse::<i32>().ok()?.try_into().ok()
}

/// Within a step, Slurm's variables tell of that and not of the job.
pub fn is_in_step() -> bool {
    step_in(variable).is_some()
}

/// The number of the world of this job that has this process as a rank, or as the child of one.
pub fn enclosing_world(job: u32) -> Option<u32> {
    let world =
        variable("PMIX_NAMESPACE").and_then(|name| WorldId::from_namespace(name.as_bytes()));
    world
        .filter(|world| world.job == job)
        .map(|world| world.number)
        .or_else(|| step_or_run_in(variable))
}

/// This host as the job names it.
pub fn host() -> String {
    variable("SLURMD_NODENAME").unwrap_or_else(os::hostname)
}

/// The CPUs and GPUs that the caller has kept of those that Slurm gave it, as variables for keepers.
pub fn choices() -> Vec<(&'static str, String)> {
    let gpus = callers_choice(|name| std::env::var(name).ok());
    let both = [(CHOSEN_CPUS, chosen_cpus()), (CHOSEN_GPUS, gpus)];
    both.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

/// What an `srun` of keepers would pass on of this process, with these `choices`.
pub fn circumstances(choices: &[(&str, String)]) -> Circumstances {
    let mut environment = own::environment();
    environment.retain(|entry| suits_keepers(entry));
    environment.extend(choices.iter().map(|(name, of)| join_pair(name.as_bytes(), of.as_bytes())));
    let directory = procfs::directory("self").unwrap_or_default();
    Circumstances { environment, directory, umask: rlimits::umask(), limits: rlimits::soft() }
}

/// For a step that has all the job's GPUs, and keeps to these `choices`.
pub fn srun(job: u32, proctrack: Proctrack, choices: Vec<(&'static str, String)>) -> Srun {
    let options = move |component| {
        let mut options = all_gpus(component)?;
        options.environment.extend(choices.iter().map(|(name, value)| (name.into(), value.into())));
        Ok(options)
    };
    let (path, environment) = ("srun".into(), std::env::vars_os().collect());
    Srun { path, job, proctrack, name: None, environment, options: Arc::new(options) }
}

/// What the keepers' step in a component of the job needs, to have all its GPUs there.
fn all_gpus(component: Option<u32>) -> Result<SrunOptions, String> {
    let mut options = SrunOptions::default();
    if !may_have_gpus(component) {
        return Ok(options);
    }
    let job = allocation::job_variable("SLURM_JOB_ID", component).unwrap_or_default();
    let resources = commands::generic_resources(&job)
        .map_err(|why| format!("cannot look up the GPUs of job {job}: {why}"))?;
    // A step cannot have GPUs on only some of its nodes.
    let has_gpus = |(_, list): &(String, String)| !gres::indices(list, "").is_empty();
    if !resources.held.is_empty() && resources.held.iter().all(has_gpus) {
        options.take_all_gpus(&allocation::gpus_per_task(component));
        // A step that names any generic resource gets no others unasked.
        let others =
            gres::without_gpus(&resources.per_node).replace("gres:", "").replace("gres/", "");
        options.arguments.extend((!others.is_empty()).then(|| format!("--gres={others}").into()));
    }
    Ok(options)
}

/// Only the controller knows for sure, as neither `--gres` nor `--exclusive` leaves a variable. But
/// asking it slows a launch down, and the site may have none. A batch script is told of its node's.
fn may_have_gpus(component: Option<u32>) -> bool {
    let is_batch = variable("ENVIRONMENT").is_some_and(|kind| kind == "BATCH") && !is_in_step();
    if is_batch && component.is_none() {
        return variable("SLURM_JOB_GPUS").is_some();
    }
    let conf = variable("SLURM_CONF").and_then(|path| os::read_text_file(path.as_ref()).ok());
    let conf = conf.map(|text| String::from_utf8_lossy(&text).to_lowercase());
    conf.is_none_or(|text| text.contains("gpu") || text.contains("include"))
}

/// The caller's host and CPUs, if those are fewer than its cgroup and its task's binding allow.
fn chosen_cpus() -> Option<String> {
    let own = cpus::allowed(0);
    let most = match variable("SLURM_CPU_BIND_LIST").filter(|_| variable("SLURM_STEP_ID").is_some())
    {
        Some(list) if variable("SLURM_CPU_BIND_TYPE")?.starts_with("mask") => {
            let task = variable("SLURM_LOCALID")?.parse().ok()?;
            let mask = list.split(',').cycle().nth(task)?.chars();
            mask.filter_map(|digit| digit.to_digit(16)).map(u32::count_ones).sum::<u32>() as usize
        }
        Some(_) => return None,
        None => cpus::count_within_cgroup(),
    };
    (own.len() < most).then(|| format!("{}:{}", host(), ranges(&own)))
}

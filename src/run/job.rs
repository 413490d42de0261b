//! What the caller's job has asked for, and what the caller has kept of that.

use crate::launch::environment::CHOSEN_CPUS;
use crate::launch::{SrunOptions, allocation};
use crate::model::gpu_variables::{CHOSEN_GPUS, callers_choice};
use crate::model::{GpuRule, Share, gres, ranges};
use crate::os::{self, cpus};
use crate::slurm::commands;

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// In a heterogeneous job, that of the first component.
pub fn job_variable(name: &str) -> Option<String> {
    variable(&allocation::variable_name(name, first_component()))
}

pub fn first_component() -> Option<u32> {
    allocation::components().first().copied().flatten()
}

/// A number that the job has been asked with.
pub fn job_count(name: &str) -> Option<u32> {
    job_variable(name)?.parse().ok().filter(|&count| count > 0)
}

/// Within a step, Slurm's variables tell of that and not of the job.
pub fn is_in_step() -> bool {
    variable("SLURM_STEP_ID").is_some_and(|step| step.parse::<i32>().is_ok())
}

/// This host as the job names it.
pub fn host() -> String {
    variable("SLURMD_NODENAME").unwrap_or_else(os::hostname)
}

/// How the job's options divide a node's GPUs among its tasks, unless each has all.
pub fn gpu_rule() -> Option<GpuRule> {
    let of_gpus = |list: String| {
        let mut items = list.split('+').map(gres::without_prefix);
        items.find_map(|item| Some(item.strip_prefix("gpu:")?.to_owned()))
    };
    let binding =
        job_variable("SLURM_GPU_BIND").or_else(|| of_gpus(job_variable("SLURM_TRES_BIND")?));
    let (gpus, tres) = (job_variable("SLURM_GPUS_PER_TASK"), job_variable("SLURM_TRES_PER_TASK"));
    let per_task = gres::gpus_per_task(gpus.as_deref(), tres.as_deref());
    let rule = binding.map(|text| gres::read_binding(&text, Share::All));
    let rule =
        rule.or(job_count("SLURM_NTASKS_PER_GPU").map(|tasks| GpuRule::Each { count: 1, tasks }));
    let rule = rule.or(per_task.map(|count| GpuRule::Each { count, tasks: 1 }));
    // Ranks are not bound to cores that some GPUs would be closest to.
    rule.filter(|rule| !matches!(rule, GpuRule::Shared(_) | GpuRule::Closest))
}

/// What the keepers' step in a component of the job needs, to have all its GPUs there and to keep
/// to the caller's choices.
pub fn for_keepers(component: Option<u32>) -> Result<SrunOptions, String> {
    let mut options = SrunOptions::default();
    options.environment.extend(chosen_cpus().map(|cpus| (CHOSEN_CPUS.into(), cpus.into())));
    let gpus = callers_choice(|name| std::env::var(name).ok());
    options.environment.extend(gpus.map(|gpus| (CHOSEN_GPUS.into(), gpus.into())));

    if !may_have_gpus(component) {
        return Ok(options);
    }
    let job = variable(&allocation::variable_name("SLURM_JOB_ID", component)).unwrap_or_default();
    let resources = commands::generic_resources(&job)
        .map_err(|why| format!("cannot look up the GPUs of job {job}: {why}"))?;
    // A step cannot have GPUs on only some of its nodes.
    let has_gpus = |list: &String| !gres::indices(list, "").is_empty();
    if !resources.held.is_empty() && resources.held.iter().all(has_gpus) {
        options.take_all_gpus("");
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

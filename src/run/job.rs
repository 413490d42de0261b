//! What the caller's job has asked for.

use crate::launch::allocation;
pub use crate::launch::caller::{host, is_in_step, variable};
use crate::model::{GpuRule, Share, gres, shown};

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

/// What `mpiexec` has in place of `--gpus-per-task`.
pub fn gpus_per_task() -> Result<Option<u32>, String> {
    let Some(text) = variable("BROOD_GPUS_PER_TASK") else { return Ok(None) };
    let count = text.trim().parse().ok().filter(|&count| count > 0).map(Some);
    let text = shown(text.as_bytes());
    count
        .ok_or(format!("BROOD_GPUS_PER_TASK={text} is not valid: give a whole number of 1 or more"))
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

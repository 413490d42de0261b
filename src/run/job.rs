//! What the caller's job has asked for.

use crate::engine::placement::Slots;
use crate::launch::allocation::{self, job_variable};
pub use crate::launch::caller::{host, is_in_step, variable};
use crate::model::{GpuRule, Share, gres, node_names, shown};
use crate::slurm::commands;

/// A number that the job has been asked with.
pub fn job_count(name: &str, component: Option<u32>) -> Option<u32> {
    job_variable(name, component)?.parse().ok().filter(|&count| count > 0)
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
pub fn gpu_rule(component: Option<u32>) -> Option<GpuRule> {
    let of_gpus = |list: String| {
        let mut items = list.split('+').map(gres::without_prefix);
        items.find_map(|item| Some(item.strip_prefix("gpu:")?.to_owned()))
    };
    let own = |name| job_variable(name, component);
    let binding = own("SLURM_GPU_BIND").or_else(|| of_gpus(own("SLURM_TRES_BIND")?));
    let per_task = Some(gres::total(&allocation::gpus_per_task(component))).filter(|&n| n > 0);
    let per_gpu = job_count("SLURM_NTASKS_PER_GPU", component);
    let rule = binding.map(|text| gres::read_binding(&text, Share::All));
    let rule = rule.or(per_gpu.map(|tasks| GpuRule::Each { count: 1, tasks }));
    let rule = rule.or(per_task.map(|count| GpuRule::Each { count, tasks: 1 }));
    // Ranks are not bound to cores that some GPUs would be closest to.
    rule.filter(|rule| !matches!(rule, GpuRule::Shared(_) | GpuRule::Closest))
}

/// If each task of a component is to have GPUs of several types, tells `slots` which are of which.
/// Only the controller knows.
pub fn learn_gpu_types(component: Option<u32>, slots: &mut Slots) -> Result<(), String> {
    let asked = allocation::gpus_per_task(component);
    if asked.len() < 2 {
        return Ok(());
    }
    let job = job_variable("SLURM_JOB_ID", component).unwrap_or_default();
    let resources = commands::generic_resources(&job)
        .map_err(|why| format!("cannot look up the GPUs of job {job}: {why}"))?;
    for (nodes, list) in resources.held {
        for name in node_names(&nodes).into_iter().flatten() {
            let Some(host) = slots.find(&name) else { continue };
            let (ledger, pool) = (slots.ledger(host), gres::pool(&list, &asked));
            // A caller that has named only some of them has made its own choice.
            if pool.all == ledger.gpu_pool {
                ledger.set_gpus(pool);
            }
        }
    }
    Ok(())
}

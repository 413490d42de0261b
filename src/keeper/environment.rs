//! The variables of forked ranks. Those of Slurm describe their own world, as if it were a step.
#![forbid(unsafe_code)]

use super::rank::Surroundings;
use crate::launch::environment::{CHOSEN_CPUS, TASKS_PER_NODE, is_heritable};
use crate::model::gpu_variables::{CHOSEN_GPUS, HIP, StepGpus, VENDORS};
use crate::model::{Variables, parse_ranges, split_pair, variable};
use crate::os::cpus;
use crate::wire::keeper::Part;
use bytes::Bytes;

/// What is true of the keeper's task, and of no rank.
const OF_KEEPER: [&str; 8] = [
    "SLURM_CPUS_PER_TASK",
    "SLURM_GPUS_PER_SOCKET",
    "SLURM_MEM_PER_NODE",
    "SLURM_MPI_TYPE",
    "SLURM_OOM_KILL_STEP",
    TASKS_PER_NODE,
    CHOSEN_CPUS,
    CHOSEN_GPUS,
];

/// Binds the keeper, and so all its ranks, to the CPUs that the caller has chosen on this host.
pub fn keep_to_callers_cpus(host: &str) {
    let choice = std::env::var(CHOSEN_CPUS).unwrap_or_default();
    let chosen = choice.strip_prefix(host).and_then(|rest| parse_ranges(rest.strip_prefix(':')?));
    if let Some(mut chosen) = chosen {
        let allowed = cpus::allowed(0);
        chosen.retain(|cpu| allowed.contains(cpu));
        let _ = cpus::bind(&chosen);
    }
}

/// What all the ranks of a part have.
pub fn of_part(part: &Part, surroundings: &Surroundings) -> Variables {
    let mut variables: Variables = part.environment.iter().filter_map(split_pair).collect();
    if !surroundings.in_step {
        return variables;
    }
    let own = |name: &str| {
        Some(String::from_utf8_lossy(variable(&surroundings.environment, name)?).into())
    };
    let (has_gpus, gpus) = (own("SLURM_STEP_GPUS").is_some(), StepGpus::read(own));
    for entry in &surroundings.environment {
        let Some((name, value)) = split_pair(entry) else { continue };
        let is_among = |names: &[&str]| names.iter().any(|other| name == other);
        let of_step = !is_heritable(entry) || has_gpus && is_among(&VENDORS);
        let taken = match name.starts_with(b"SLURM") {
            true => (of_step || !variables.contains_key(&name)) && !is_among(&OF_KEEPER),
            // The first world also has what the site's prolog and plugins have set for the step.
            false => of_step || !part.has_parent,
        };
        if taken {
            variables.insert(name, value);
        }
    }
    // The caller's counts the caller's GPUs. If it was a choice, the keeper has taken that.
    if has_gpus && !part.has_parent {
        variables.remove(HIP.as_bytes());
    }
    let of_gpus = gpus.variables(0, &gpus.indices);
    variables.extend(of_gpus.iter().chain(&gpus.verbatim).filter_map(split_pair));

    let layout = &part.layout;
    if let Some(count) = variables.get_mut(TASKS_PER_NODE.as_bytes()) {
        *count = layout.ranks_per_node().into_iter().max().unwrap_or(0).to_string().into();
    }
    let ranks: Vec<_> = layout.ranks_on(part.node).map(|rank| rank.to_string()).collect();
    let world = part.contact.world;
    let step = world.is_of_later_run().then(|| world.number.to_string());
    let step = step.or_else(|| own("SLURM_STEP_ID")).unwrap_or_default();
    let of_world = [
        (&["SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"][..], layout.size().to_string()),
        (&["SLURM_NNODES", "SLURM_STEP_NUM_NODES"], layout.nodes().to_string()),
        (&["SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE"], runs(&layout.ranks_per_node())),
        (&["SLURM_STEP_NODELIST"], layout.node_list()),
        // Programs name their files by it, so runs that share a step must differ in it.
        (&["SLURM_STEP_ID", "SLURM_STEPID"], step),
        (&["SLURM_NODEID"], part.node.to_string()),
        (&["SLURM_GTIDS"], ranks.join(",")),
    ];
    for (names, value) in of_world {
        variables.extend(names.iter().map(|&name| (name.into(), value.clone().into())));
    }
    variables
}

/// What one rank has besides, in its own process. It is the `index`th on its node.
pub fn of_rank(
    rank: u32,
    index: u32,
    surroundings: &Surroundings,
) -> impl Iterator<Item = (Bytes, Bytes)> {
    let mut numbers = Vec::new();
    if surroundings.in_step {
        let pid = std::process::id();
        numbers.extend([("SLURM_PROCID", rank), ("SLURM_LOCALID", index), ("SLURM_TASK_PID", pid)]);
    }
    numbers.into_iter().map(|(name, number)| (name.into(), number.to_string().into()))
}

/// As Slurm writes counts: `4(x2),1`.
fn runs(counts: &[u32]) -> String {
    let runs = counts.chunk_by(|a, b| a == b).map(|run| match run.len() {
        1 => run[0].to_string(),
        times => format!("{}(x{times})", run[0]),
    });
    runs.collect::<Vec<_>>().join(",")
}

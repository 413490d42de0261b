//! Which variables pass from a parent to its children, and to an `srun` that brood runs.

use crate::model::Layout;
use crate::wire::local::CHILD_VARIABLE;
use bytes::Bytes;

fn starts_with_any(name: &[u8], prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
}

/// Most of Slurm's variables are options of `srun`, and the parent's would break the child. These
/// only find the cluster, or fill in output file names.
pub fn suits_srun(name: &[u8]) -> bool {
    let kept = [
        "SLURM_CONF",
        "SLURM_JWT",
        "SLURM_SACK_",
        "SLURM_WORKING_CLUSTER",
        "SLURM_STEPMGR",
        "SLURM_ARRAY_",
    ];
    starts_with_any(name, &kept) || !starts_with_any(name, &["SLURM", "SRUN", CHILD_VARIABLE])
}

/// The keepers must not be put into the parent's container either.
pub fn suits_keepers(name: &[u8]) -> bool {
    suits_srun(name) && !name.starts_with(b"_SLURM_SPANK_OPTION_")
}

/// The variables that are true of one step, one task or one node only. A name ends with its `=`,
/// and any other entry is the start of several.
#[rustfmt::skip]
const OF_STEP: &[&str] = &[
    // Which step it is, and how large.
    "SLURM_STEP_", "SLURM_STEPID=", "SLURM_NTASKS=", "SLURM_NPROCS=", "SLURM_NNODES=",
    "SLURM_TASKS_PER_NODE=", "SLURM_CPUS_PER_TASK=", "SLURM_DISTRIBUTION=", "SLURM_DIST_PLANESIZE=",
    "SLURM_ARBITRARY_NODELIST=",
    // Its node and its task.
    "SLURMD_", "SLURM_NODEID=", "SLURM_GTIDS=", "SLURM_TOPOLOGY_ADDR", "SLURM_CPUS_ON_NODE=",
    "SLURM_GPUS_ON_NODE=", "SLURM_SHARDS_ON_NODE=", "SLURM_PROCID=", "SLURM_LOCALID=",
    "SLURM_TASK_PID=", "SLURM_CPU_BIND", "SLURM_MEM_BIND", "SLURM_SCRIPT_CONTEXT=",
    // Its `srun`, and what that tells slurmstepd and the plugins.
    "SLURM_SRUN_COMM_", "SLURM_LAUNCH_NODE_IPADDR=", "SLURM_PTY_", "SRUN_DEBUG=", "SLURM_RLIMIT_",
    "SLURM_UMASK=", "SLURM_PRIO_PROCESS=", "SLURM_MPI_TYPE=", "SLURM_PMI", "SLURM_CONTAINER",
    "_SLURM_SPANK_OPTION_", "SLURM_BROOD_", CHILD_VARIABLE,
    // Its network.
    "SLINGSHOT_VNIS=", "SLINGSHOT_SVC_IDS=", "SLINGSHOT_DEVICES=", "SLINGSHOT_TCS=",
];

/// Whether a world gets this `NAME=value` of its parent or its caller.
pub fn is_heritable(entry: &[u8]) -> bool {
    !starts_with_any(entry, OF_STEP)
}

/// Only a job or a step that has asked so has this. A world then has its own number there.
pub const TASKS_PER_NODE: &str = "SLURM_NTASKS_PER_NODE";

/// The variables that a step on these hosts, one for each rank, inherits.
pub fn for_step(environment: &[Bytes], hosts: &[String]) -> Vec<Bytes> {
    let name = format!("{TASKS_PER_NODE}=");
    let most = || Layout::of_hosts(hosts).ranks_per_node().into_iter().max();
    let correct = |entry: &Bytes| match entry.starts_with(name.as_bytes()) {
        true => most().map(|most| format!("{name}{most}").into()),
        false => Some(entry.clone()),
    };
    environment.iter().filter(|entry| is_heritable(entry)).filter_map(correct).collect()
}

/// Tells keepers that the caller of `brood run` has bound itself, as `HOST:CPUS`.
pub const CHOSEN_CPUS: &str = "SLURM_BROOD_CHOSEN_CPUS";

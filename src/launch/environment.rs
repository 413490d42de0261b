//! Which variables pass from a parent to its children, and to an `srun` that brood runs.

use crate::wire::local::CHILD_VARIABLE;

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

/// Whether a child gets this `NAME=value` of its parent: all but what is true of one step only.
pub fn is_heritable(entry: &[u8]) -> bool {
    let of_job = [
        "SLURM_JOB_",
        "SLURM_ARRAY_",
        "SLURM_SUBMIT_",
        "SLURM_CLUSTER_NAME=",
        "SLURM_CONF",
        "SLURM_STEPMGR=",
    ];
    let of_step = ["SLURM", "SRUN", "_SLURM_SPANK_OPTION_", CHILD_VARIABLE];
    let of_slingshot =
        ["SLINGSHOT_VNIS=", "SLINGSHOT_SVC_IDS=", "SLINGSHOT_DEVICES=", "SLINGSHOT_TCS="];
    starts_with_any(entry, &of_job)
        || !starts_with_any(entry, &of_step) && !starts_with_any(entry, &of_slingshot)
}

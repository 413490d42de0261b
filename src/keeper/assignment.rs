//! Making a forked keeper what it would be had its own run started the step.
//!
//! The step was started with the circumstances of the pool's first caller. What Slurm, the site's
//! prolog and its plugins have made of those is done again to the run's.
#![allow(unsafe_code)]

use crate::launch::environment::is_heritable;
use crate::model::gpu_variables::VENDORS;
use crate::model::{Variables, split_pair};
use crate::os::{own, path, rlimits};
use crate::wire::pool::{Assignment, Circumstances};
use bytes::Bytes;

/// `origin` is what the step's `srun` had, and `step` what its task has.
///
/// # Safety
/// No other thread may be using the environment.
pub unsafe fn take_on(assignment: &Assignment, origin: &Circumstances, step: &Circumstances) {
    let run = &assignment.circumstances;
    let mut variables = environment(&run.environment, &origin.environment, &step.environment);
    if let Some(address) = assignment.launcher {
        variables.insert("SLURM_LAUNCH_NODE_IPADDR".into(), address.to_string().into());
    }
    // SAFETY: the caller's promise.
    unsafe { own::replace_environment(&variables) };
    // Where the directory is missing, the ranks say so.
    let _ = std::env::set_current_dir(path(&run.directory));
    rlimits::set_umask(run.umask);
    // A site may keep a limit from being passed on, as many do with that on locked memory.
    let limits = run.limits.iter().zip(&origin.limits).zip(&step.limits);
    rlimits::set_soft(limits.map(|((run, origin), step)| if run == origin { *step } else { *run }));
}

fn environment(run: &[Bytes], origin: &[Bytes], step: &[Bytes]) -> Variables {
    let [mut variables, origin]: [Variables; 2] =
        [run, origin].map(|entries| entries.iter().filter_map(split_pair).collect());
    let has_gpus = step.iter().any(|entry| entry.starts_with(b"SLURM_STEP_GPUS="));
    for entry in step {
        let Some((name, value)) = split_pair(entry) else { continue };
        let is_slurms = !is_heritable(entry) || has_gpus && VENDORS.iter().any(|of| name == of);
        let value = match (origin.get(&name), variables.get(&name)) {
            _ if is_slurms => value,
            (Some(before), _) if *before == value => continue,
            (Some(before), Some(own)) => extended(before, &value, own).unwrap_or(value),
            _ => value,
        };
        variables.insert(name, value);
    }
    variables
}

/// If a list such as `PATH` has been added to at one end, the run's own list with the same addition.
fn extended(before: &[u8], after: &[u8], own: &[u8]) -> Option<Bytes> {
    let prefix = after.strip_suffix(before).filter(|added| added.ends_with(b":"));
    let suffix = after.strip_prefix(before).filter(|added| added.starts_with(b":"));
    let joined = prefix.map(|added| [added, own].concat());
    joined.or(suffix.map(|added| [own, added].concat())).map(Bytes::from)
}

#[test]
fn a_run_has_its_own_variables_and_what_the_prolog_has_done() {
    let list = |text: &'static str| text.split(' ').map(Bytes::from).collect::<Vec<_>>();
    let origin = list("SECRET=first PATH=/first TMPDIR=/tmp CUDA_VISIBLE_DEVICES=0");
    let step = list(
        "SECRET=first PATH=/site:/first TMPDIR=/scratch SITE=1 SLURM_STEP_GPUS=0 CUDA_VISIBLE_DEVICES=0",
    );
    let run = list("OWN=1 PATH=/own TMPDIR=/mine");
    let expected = list(
        "OWN=1 PATH=/site:/own TMPDIR=/scratch SITE=1 SLURM_STEP_GPUS=0 CUDA_VISIBLE_DEVICES=0",
    );
    let expected: Variables = expected.iter().filter_map(split_pair).collect();
    assert_eq!(environment(&run, &origin, &step), expected);
}

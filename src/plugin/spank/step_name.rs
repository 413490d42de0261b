//! A step's id as scripts get it: `12.0`, `12_3.0`, `12+1.0` or `12.batch`.

use crate::slurm::ffi;

/// The most components that Slurm allows a heterogeneous job.
const COMPONENTS: u32 = 128;

/// `array` is the array's job and the index in it. SPANK says nothing of heterogeneous jobs, so
/// those are recognised by `variable`, which reads a number from the user's environment.
pub fn job(job: u32, array: Option<(u32, u32)>, variable: impl Fn(&str) -> Option<u32>) -> String {
    if let Some((array, index)) = array {
        return format!("{array}_{index}");
    }
    // An srun that made the job itself uses the older word.
    let named = |word, offset| variable(&format!("SLURM_JOB_ID_{word}_GROUP_{offset}"));
    let component = |offset| named("HET", offset).or_else(|| named("PACK", offset));
    let found = component(0).and_then(|leader| {
        Some((leader, (0..COMPONENTS).map_while(component).position(|id| id == job)?))
    });
    found.map_or(job.to_string(), |(leader, offset)| format!("{leader}+{offset}"))
}

pub fn step(job: &str, step: u32) -> String {
    match i64::from(step) {
        ffi::SLURM_BATCH_SCRIPT => format!("{job}.batch"),
        ffi::SLURM_EXTERN_CONT => format!("{job}.extern"),
        ffi::SLURM_INTERACTIVE_STEP => format!("{job}.interactive"),
        _ => format!("{job}.{step}"),
    }
}

//! Talking to Slurm: through its ABI in a build with the plugin, and through its commands in any.
//!
//! Nothing links to Slurm. Its functions are looked up in the process when they are first needed,
//! so the library also loads where there is no Slurm.
#![allow(unsafe_code)]

pub mod commands;
pub mod proctrack;
mod records;
mod site;

#[cfg(feature = "plugin")]
mod abi;

#[cfg(feature = "plugin")]
pub use abi::*;
pub use records::{Error, JobRecord, StepId, StepRecord};
pub use site::Site;

/// The site of the libslurm that this process has, or else of the commands on its `PATH`.
pub fn site() -> Result<Site, String> {
    #[cfg(feature = "plugin")]
    if let Some(site) = abi::loaded_site() {
        return Ok(site);
    }
    commands::site()
}

/// The records that an id stands for: a job, the tasks of an array, or the components of a
/// heterogeneous job. A non-zero `sluid` is used in place of `job`.
pub fn jobs(job: u32, sluid: u64) -> Result<Vec<JobRecord>, Error> {
    #[cfg(feature = "plugin")]
    if conf().is_some() {
        return controller::jobs(job, sluid);
    }
    if sluid != 0 {
        return Err(Error::Other("this build of brood takes only job ids".into()));
    }
    Ok(commands::jobs_with_nodes(job)?.into_iter().map(|(record, _)| record).collect())
}

/// The steps of one job. `task` is its index, if it is in an array.
pub fn steps(job: u32, task: Option<u32>) -> Result<Vec<StepRecord>, Error> {
    #[cfg(feature = "plugin")]
    if conf().is_some() {
        return Ok(controller::steps(job)?.into_iter().filter(|step| step.id.job == job).collect());
    }
    commands::steps(job, task)
}

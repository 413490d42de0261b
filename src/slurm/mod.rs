//! Slurm's ABI.
//!
//! Nothing links to Slurm. Its functions are looked up in the process when they are first needed,
//! so the library also loads where there is no Slurm.
#![allow(unsafe_code)]

mod conf;
pub mod controller;
pub mod environment;
pub mod ffi;
mod hostlist;
pub mod installation;
mod library;
pub mod log;
pub mod options;
pub mod spank;
pub mod step;
mod version;

pub use conf::{
    chosen_cluster, cluster, conf, conf_path, freezes_suspended_jobs, has_task_plugin,
    name_and_admin, node_address, settings,
};
pub use hostlist::{can_expand_hosts, expand_hosts};
pub use library::load;
pub use step::StepId;
pub use version::running_version;

/// The release that this build serves, as `24.11`.
pub const RELEASE: &str = env!("BROOD_SLURM_RELEASE");

/// Whether that is this release or a later one.
pub const fn is_at_least(year: i32, month: i32) -> bool {
    ffi::SLURM_VERSION_NUMBER >= year << 16 | month << 8
}

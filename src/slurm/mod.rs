//! Slurm's ABI and its `srun`.
//!
//! Nothing links to Slurm. Its functions are looked up in the process when they are first needed,
//! so the library also loads where there is no Slurm.
#![allow(unsafe_code)]

pub mod allocation;
pub mod child;
mod conf;
pub mod controller;
pub mod environment;
pub mod ffi;
mod gpus;
mod hostlist;
pub mod inheritance;
pub mod installation;
mod library;
pub mod log;
pub mod options;
pub mod plan;
pub mod spank;
pub mod step;

pub use conf::{cluster, conf_path, realm, settings};
pub use hostlist::{can_expand_hosts, expand_hosts};
pub use library::load;

/// The release whose headers this was built with, as `24.11.5`.
pub const RELEASE: &str = env!("BROOD_SLURM_RELEASE");

/// Whether that is this release or a later one.
const fn is_at_least(year: i32, month: i32) -> bool {
    ffi::SLURM_VERSION_NUMBER >= year << 16 | month << 8
}

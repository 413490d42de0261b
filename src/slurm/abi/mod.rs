//! Slurm's ABI, which is that of one release.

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
    chosen_cluster, conf, conf_path, has_task_plugin, loaded_site, name_and_admin, node_address,
    tracks_only_process_groups,
};
pub use hostlist::{can_expand_hosts, expand_hosts};
pub use library::load;
pub use version::running_version;

/// The release that this build serves, as `24.11`.
pub const RELEASE: &str = env!("BROOD_SLURM_RELEASE");

/// Whether that is this release or a later one.
pub const fn is_at_least(year: i32, month: i32) -> bool {
    ffi::SLURM_VERSION_NUMBER >= year << 16 | month << 8
}

//! A site's Lua script: reading it, and calling its functions within limits.
//!
//! The text is read once. Each call loads it into a fresh Lua state, on a thread or in a child
//! process, and what the script wants changed comes back as plain values. `plugin::spank`
//! decides when each hook runs and what its result does.

mod call;
mod fault;
mod library;
mod options;
pub mod sandbox;
mod source;
mod spawn;
pub mod stand_in;
mod state;
mod task;
#[cfg(test)]
mod tests;

pub use call::{Call, Hook, Outcome, Subject};
pub use library::{Level, Site};
pub use options::{HookOptions, Limits};
pub use source::Trust;
pub use task::{Changes, Task};

use crate::slurm;
use bytes::Bytes;
use std::path::PathBuf;

/// A script and all that its calls share.
#[derive(Clone)]
pub struct Script {
    pub path: PathBuf,
    pub text: Bytes,
    pub limits: Limits,
    /// Applies to the modules that the script requires.
    pub trust: Trust,
    pub site: Site,
}

impl Script {
    /// Absent if there is no such file.
    pub fn read(
        path: PathBuf,
        limits: Limits,
        trust: Trust,
        site: impl FnOnce() -> Site,
    ) -> Result<Option<Self>, String> {
        let text = source::read(&path, trust)?;
        Ok(text.map(|text| Self { path, text, limits, trust, site: site() }))
    }

    /// The script of a line in plugstack.conf, held to root's rules if `for_root`.
    pub fn configured(options: &HookOptions, for_root: bool) -> Result<Option<Self>, String> {
        let (cluster, slurm_user) = slurm::name_and_admin().unzip();
        let trust = if for_root { Trust::Admins(slurm_user.unwrap_or(0)) } else { Trust::Anyone };
        let site = || Site { cluster, codes: slurm::spank::codes() };
        Self::read(options.path(), options.limits, trust, site)
    }
}

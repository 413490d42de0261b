//! A site's Lua script: reading it, and calling its functions within limits.
//!
//! The text is read once. Each call loads it into a fresh Lua state, on a thread or in a child
//! process, and what the script wants changed comes back as plain values. Nothing here calls
//! Slurm: `plugin::spank` decides when each hook runs and what its result does.
#![forbid(unsafe_code)]

mod call;
mod fault;
mod library;
mod options;
mod source;
mod spawn;
mod task;
#[cfg(test)]
mod tests;

pub use call::{Call, Hook, Outcome, Subject};
pub use library::{Level, Site};
pub use options::{Limits, Options};
pub use source::{Trust, read};
pub use task::{Changes, Task};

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

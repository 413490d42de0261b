//! `brood cluster`.

use crate::cluster::{self, Options};
use std::process::ExitCode;

/// The status of a cluster that could not be set up, as `timeout` and `env` have it.
const FAILED: u8 = 125;

pub fn run(options: &Options) -> ExitCode {
    ExitCode::from(cluster::run(options).unwrap_or_else(|message| {
        crate::os::say(&message);
        FAILED
    }))
}

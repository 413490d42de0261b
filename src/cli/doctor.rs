//! `brood doctor`.

use crate::doctor::{self, Srun};
use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

/// Check the installation, then run a real fence and spawn without any MPI
///
/// Inside a job it uses all of the job's nodes. Outside, it asks for one or two nodes for a few
/// seconds. Each finding comes with its fix. Exits with 0 if no check fails; warnings do not count.
#[derive(clap::Args)]
pub struct Options {
    /// How long each step may wait for nodes, and how long it may then run
    #[arg(short, long, value_name = "SECONDS", default_value_t = 30,
          value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,

    /// Options for srun, such as a partition, an account or the nodes to check
    #[arg(last = true, value_name = "SRUN_OPTION")]
    srun: Vec<OsString>,
}

pub fn run(options: Options) -> ExitCode {
    let patience = Duration::from_secs(options.timeout.into());
    let healthy = doctor::examine(&Srun { patience, options: options.srun });
    if healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

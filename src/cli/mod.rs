//! The command line of the `brood` executable.

mod cluster;

use clap::{Parser, Subcommand};
use std::process::ExitCode;

/// Control families of Slurm steps that were started with `srun --mpi=brood`
#[derive(Parser)]
#[command(name = "brood", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Cluster(crate::cluster::Options),
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    match Cli::try_parse() {
        Ok(cli) => match cli.command {
            Command::Cluster(options) => cluster::run(&options),
        },
        Err(error) => error.exit(),
    }
}

//! The command line of the `brood` executable.

#[cfg(feature = "plugin")]
mod cluster;
mod control;
mod doctor;
#[cfg(feature = "plugin")]
mod hooks;
mod manual;
mod mpiexec;
mod ps;
mod run;
mod stacks;
mod streams;
mod wait;

use crate::client::Target;
use crate::model::WorldId;
use crate::node;
use crate::os::{self, fd, signal};
use crate::wire::control::Verb;
use crate::wire::local::SERVER_FDS;
use clap::{CommandFactory, Parser, Subcommand};
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

/// Run MPI programs that spawn, with or without Slurm, and control their families
#[derive(Parser)]
#[command(name = "brood", version, long_version = LONG_VERSION)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[cfg(not(feature = "plugin"))]
const LONG_VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " for any Slurm, without the plugin");
#[cfg(feature = "plugin")]
const LONG_VERSION: &str =
    concat!(env!("CARGO_PKG_VERSION"), " for Slurm ", env!("BROOD_SLURM_VERSION"));

#[derive(Subcommand)]
enum Command {
    Run(Box<run::Options>),
    /// The same with the options of mpiexec; see `brood mpiexec --help`
    #[command(disable_help_flag = true)]
    Mpiexec {
        #[arg(value_name = "ARGUMENT", allow_hyphen_values = true, trailing_var_arg = true)]
        words: Vec<OsString>,
    },
    Ps(ps::Options),
    Stacks(stacks::Options),
    /// Send a signal to every rank of a step and of its descendants
    Signal {
        /// A name such as USR1, or a number
        #[arg(value_name = "SIG", value_parser = signal::parse)]
        signal: i32,
        #[command(flatten)]
        step: StepArgument,
    },
    /// Stop a step and its descendants: SIGTSTP, a grace period, then SIGSTOP
    Suspend(StepArgument),
    /// Continue a suspended step and its descendants
    Resume(StepArgument),
    /// Kill a step and its descendants, suspended or not
    Terminate(StepArgument),
    Wait(wait::Options),
    Doctor(doctor::Options),
    #[cfg(feature = "plugin")]
    Hooks(hooks::Options),
    #[cfg(feature = "plugin")]
    Cluster(crate::cluster::Options),
    /// The node server, which the plugin starts
    #[command(hide = true)]
    Node,
    /// Reads the stacks of a node's ranks for their server
    #[command(hide = true)]
    ReadStacks,
    #[cfg(feature = "plugin")]
    /// The hub of an asynchronous step, which the plugin starts
    #[command(hide = true)]
    Hub,
    /// Forks a family's ranks on one node
    #[command(hide = true)]
    Keeper,
    /// Serves all the runs of a job
    #[command(hide = true)]
    Pool,
    /// Serves an MPICH program that was started without a launcher
    #[command(hide = true)]
    Adopt {
        port: u16,
        pid: i32,
    },
    /// What a spawned task starts as
    #[command(hide = true)]
    Exec,
    /// Remove the files of a node server that was killed
    #[command(hide = true)]
    Sweep {
        /// Without any, the list is on standard input
        namespaces: Vec<String>,
    },
    /// A task of one of the doctor's steps
    #[command(hide = true)]
    Probe {
        what: crate::doctor::probe::Probe,
    },
    /// Write the man pages and shell completions under a `share` directory
    #[command(hide = true)]
    Manual {
        share: PathBuf,
    },
}

#[derive(clap::Args)]
struct StepArgument {
    /// The step, as `brood ps` shows it
    #[arg(value_name = "JOB.STEP", value_parser = control::parse_step)]
    target: Target,
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    // If the caller ignores it, the kernel keeps no status of any child.
    os::signal::reset_action(libc::SIGCHLD);
    let mut arguments = std::env::args_os();
    let name = arguments.next().unwrap_or_default();
    #[cfg(feature = "plugin")]
    if Path::new(&name).ends_with(crate::hooks::stand_in::NAME) {
        return crate::hooks::stand_in::run();
    }
    if Path::new(&name).ends_with("swait") {
        return wait::run(&wait::Options::parse());
    }
    if let Some(own) = mpiexec::NAMES.iter().find(|own| Path::new(&name).ends_with(own)) {
        return mpiexec::run(own, arguments);
    }
    // These are on the launch path, where building the parser would be felt.
    let command = match (arguments.next(), arguments.next()) {
        (Some(word), None) if word == "node" => Command::Node,
        (Some(word), None) if word == "exec" => Command::Exec,
        (Some(word), None) if word == "keeper" => Command::Keeper,
        (Some(word), None) if word == "pool" => Command::Pool,
        (Some(word), None) if word == "read-stacks" => Command::ReadStacks,
        // The parser would drop a `--`.
        (Some(word), first) if mpiexec::NAMES.iter().any(|own| word == *own) => {
            return mpiexec::run(&word.to_string_lossy(), first.into_iter().chain(arguments));
        }
        _ => Cli::parse().command,
    };
    match command {
        Command::Run(options) => run::run(*options),
        Command::Mpiexec { words } => mpiexec::run("mpiexec", words.into_iter()),
        Command::Keeper => report(crate::keeper::run()),
        Command::Pool => report(serve_pool()),
        Command::Adopt { port, pid } => run::exit_code(crate::run::singleton::adopt(port, pid)),
        Command::Ps(options) => report(ps::run(&options)),
        Command::Stacks(options) => report(stacks::run(&options)),
        Command::ReadStacks => report(read_stacks()),
        Command::Signal { signal, step } => {
            report(control::run(&step.target, Verb::Signal(signal)))
        }
        Command::Suspend(step) => report(control::run(&step.target, Verb::Suspend)),
        Command::Resume(step) => report(control::run(&step.target, Verb::Resume)),
        Command::Terminate(step) => report(control::run(&step.target, Verb::Terminate)),
        Command::Wait(options) => wait::run(&options),
        Command::Doctor(options) => doctor::run(options),
        Command::Probe { what } => report(crate::doctor::probe::run(what)),
        Command::Manual { share } => report(manual::run(&Cli::command(), &share)),
        #[cfg(feature = "plugin")]
        Command::Hooks(options) => report(hooks::run(&options)),
        #[cfg(feature = "plugin")]
        Command::Cluster(options) => cluster::run(&options),
        #[cfg(feature = "plugin")]
        Command::Hub => report(crate::plugin::unattended::hub::run()),
        Command::Node => report(serve_node()),
        Command::Exec => {
            report(node::trampoline::run());
            ExitCode::from(127)
        }
        Command::Sweep { namespaces } => {
            if namespaces.is_empty() {
                node::sweep::execute(std::io::stdin());
            }
            let worlds =
                namespaces.iter().filter_map(|name| WorldId::from_namespace(name.as_bytes()));
            let worlds: Vec<_> = worlds.collect();
            if !worlds.is_empty() {
                node::strays::kill(&worlds);
            }
            worlds.into_iter().for_each(node::sweep::without_list);
            ExitCode::SUCCESS
        }
    }
}

#[allow(unsafe_code)]
fn serve_node() -> io::Result<()> {
    // SAFETY: the process has opened nothing yet, so these can only be what it was started with.
    let [door, list_in, list_out] = SERVER_FDS.map(|number| unsafe { fd::inherited(number) });
    let refusal = |_| io::Error::other("`brood node` is started by the plugin, not by hand");
    node::run([door.map_err(refusal)?, list_in.map_err(refusal)?, list_out.map_err(refusal)?])
}

#[allow(unsafe_code)]
fn serve_pool() -> io::Result<()> {
    // SAFETY: the process has opened nothing yet, so these can only be what it was started with.
    let [socket, charter] = [3, 4].map(|number| unsafe { fd::inherited(number) });
    let refusal = |_| io::Error::other("`brood pool` starts by itself, with a job's first run");
    let mut packed = Vec::new();
    io::Read::read_to_end(&mut std::fs::File::from(charter.map_err(refusal)?), &mut packed)?;
    crate::pool::run(socket.map_err(refusal)?.into(), crate::wire::unpack(&packed)?)
}

#[allow(unsafe_code)]
fn read_stacks() -> io::Result<()> {
    // SAFETY: the process has opened nothing yet, so these can only be what it was started with.
    let [server, keeper] = [3, 4].map(|number| unsafe { fd::inherited(number) });
    let refusal =
        |_| io::Error::other("`brood read-stacks` is started by a node server: use `brood stacks`");
    crate::stacks::run(server.map_err(refusal)?.into(), keeper.ok())
}

fn report(outcome: Result<(), impl std::fmt::Display>) -> ExitCode {
    outcome
        .inspect_err(|why| os::say(&why.to_string()))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

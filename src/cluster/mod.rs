//! A throw-away cluster of real munge and Slurm daemons, in private namespaces.
//!
//! The user's process makes the namespaces and runs the same command line again inside them. That
//! copy is process 1: it sets up the hosts, starts the daemons, runs the command and reaps orphans.
//! It dies with the user's process, and when it ends the kernel kills everything else. All state is
//! on a tmpfs that only the cluster sees. So there is no clean-up code, and no way to miss it.
//!
//! The namespaces keep clusters apart from each other and from the machine's own Slurm. They are
//! not a sandbox: jobs see the machine's files with the user's rights.
#![forbid(unsafe_code)]

mod config;
mod daemons;
mod hosts;
mod mounts;
mod namespaces;
mod network;
mod options;
mod software;

pub use options::Options;

use crate::model::Exit;
use crate::os;
use rustix::process::{Pid, WaitOptions};
use software::Software;
use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

type Result<T> = std::result::Result<T, String>;

/// Where the cluster keeps everything.
const HOME: &str = "/run/brood-cluster";

/// The host of the command and of the controller.
const HEAD: &str = "head";

/// Tells process 1 the id of the user's process.
const PARENT: &str = "BROOD_CLUSTER_PARENT";

/// The status at the time limit, as `timeout` has it.
const TIMED_OUT: i32 = 124;

/// Runs the command on a new cluster, or on a host of this one, and returns its exit status.
pub fn run(options: &Options) -> Result<u8> {
    if let Some(host) = &options.on {
        hosts::enter(host)?;
        namespaces::keep_privileges_from_programs()?;
        return Ok(not_run(options, &command(options).exec()));
    }
    let software = Software::find(options)?;
    match env::var(PARENT) {
        Ok(parent) if std::process::id() == 1 => {
            namespaces::die_with(&parent)?;
            init(options, &software)
        }
        _ => {
            namespaces::isolate()?;
            let status = Command::new(&software.brood)
                .args(env::args_os().skip(1))
                .env(PARENT, std::process::id().to_string())
                .status();
            Ok(Exit::from_wait_status(status.or_cannot("start the cluster")?.into_raw()).status())
        }
    }
}

/// The life of process 1.
fn init(options: &Options, software: &Software) -> Result<u8> {
    if let Some(seconds) = options.time_limit {
        thread::spawn(move || {
            thread::sleep(Duration::from_secs(seconds.into()));
            os::say(&format!("the cluster reached its time limit of {seconds} s"));
            std::process::exit(TIMED_OUT);
        });
    }
    let files = config::files(options, software)?;
    let needed = mounts::needed_paths(options, software);
    mounts::head(options, &needed)?;
    config::write(options, &files)?;
    hosts::create(options, &needed)?;
    network::connect(options, software)?;
    daemons::start(options, software)?;

    if !options.separate_hosts {
        namespaces::keep_privileges_from_programs()?;
    }
    let mut command = command(options);
    set_environment(&mut command, options, software);
    let child = match command.spawn() {
        Ok(child) => Pid::from_child(&child),
        Err(error) => return Ok(not_run(options, &error)),
    };
    loop {
        match rustix::process::wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid == child => {
                return Ok(Exit::from_wait_status(status.as_raw()).status());
            }
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => return Err(error).or_cannot("wait for the command"),
        }
    }
}

fn command(options: &Options) -> Command {
    let mut command = Command::new(&options.command[0]);
    command.args(&options.command[1..]);
    command
}

fn set_environment(command: &mut Command, options: &Options, software: &Software) {
    // Inside a job of a real cluster, that job's variables would address the wrong controller.
    if env::var_os("SLURM_JOB_ID").is_some() {
        let names = env::vars_os().map(|(name, _)| name);
        for name in names.filter(|name| name.as_encoded_bytes().starts_with(b"SLURM")) {
            command.env_remove(name);
        }
    }
    command.env_remove(PARENT).env("SLURM_CONF", config::path()).env("PATH", &software.path);

    // Open MPI ignores loopback unless told, and spins on cores that all nodes share here.
    let interface = if options.separate_hosts { network::INTERFACE } else { "lo" };
    let defaults = [
        ("OMPI_MCA_btl_tcp_if_include", interface),
        ("OMPI_MCA_oob_tcp_if_include", interface),
        ("OMPI_MCA_pml", "ob1"),
        ("OMPI_MCA_btl", "self,tcp"),
        ("OMPI_MCA_mpi_yield_when_idle", "1"),
    ];
    command.envs(defaults.into_iter().filter(|(name, _)| env::var_os(name).is_none()));
}

/// Reports a command that could not be run, and returns the status that a shell would.
fn not_run(options: &Options, error: &io::Error) -> u8 {
    os::say(&format!("cannot run {}: {}", options.command[0].display(), os::describe(error)));
    if error.kind() == ErrorKind::NotFound { 127 } else { 126 }
}

trait OrCannot<T> {
    /// Words an error as "cannot `action`: cause".
    fn or_cannot(self, action: impl Display) -> Result<T>;
}

impl<T, E: Display> OrCannot<T> for std::result::Result<T, E> {
    fn or_cannot(self, action: impl Display) -> Result<T> {
        self.map_err(|error| format!("cannot {action}: {error}"))
    }
}

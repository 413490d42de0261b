//! Making worlds, and asking about the job. This is all that stands between the hub's engine and Slurm.
#![forbid(unsafe_code)]

pub mod allocation;
pub mod by_commands;
#[cfg(feature = "plugin")]
pub mod by_library;
pub mod caller;
pub mod environment;
pub mod fork;
pub mod job;
mod other_hubs;
pub mod pool;
pub mod prepare;
mod questions;
pub mod script;
#[cfg(feature = "plugin")]
pub mod step;

use crate::engine::launch::{Command, Launch, Report, Sought, SpawnId, Stop};
use crate::model::{Grace, Key, Pmi, Proc, SpawnRequest, WorldId, gres};
use crate::net::rendezvous::Cluster;
use crate::os::worker::Worker;
use crate::os::{self, signal};
use crate::wire::pool::ToPool;
use std::ffi::OsString;
use std::sync::Arc;
use std::thread::JoinHandle;

/// Where a launcher posts its reports, from any thread.
pub type Reporter = Arc<dyn Fn(Report) + Send + Sync>;

/// The site's say in every spawn: it may change the request, or refuse it with a reason.
pub type Policy = Arc<dyn Fn(&mut SpawnRequest, Proc) -> Result<(), String> + Send + Sync>;

/// The family that children join.
#[derive(Clone)]
pub struct Family {
    pub root: WorldId,
    pub port: u16,
    pub key: Key,
    pub cluster: Cluster,
    pub policy: Option<Policy>,
    pub wrapper: Vec<String>,
    pub pmi: Pmi,
    pub trace: bool,
    pub grace: Grace,
}

/// More for an `srun` that a launcher runs.
#[derive(Default)]
pub struct SrunOptions {
    pub arguments: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
}

impl SrunOptions {
    /// Asks for all the job's GPUs on each node. Of the types that are `asked` for, if any are.
    ///
    /// Only a request by the socket does so where the nodes have different numbers. srun warns of
    /// it unless it is a variable, as it would be in a job that has asked so.
    pub fn take_all_gpus(&mut self, asked: &gres::Asked) {
        let kinds: Vec<_> = asked.iter().map(|(kind, _)| format!("{kind}1")).collect();
        let value = if kinds.is_empty() { "1".into() } else { kinds.join(",") };
        self.environment.push(("SLURM_GPUS_PER_SOCKET".into(), value.into()));
        self.arguments.push("--sockets-per-node=1".into());
    }
}

/// Makes worlds. No method blocks, but for [`Launcher::finish`]. What takes time is answered later,
/// with a [`Report`].
pub trait Launcher {
    /// Starts the process that makes a world. [`Report::Ended`] follows, whatever happens.
    fn start(&mut self, spawn: SpawnId, launch: Launch);

    fn stop(&mut self, spawn: SpawnId, how: Stop);

    /// Its world is ending, and nothing must hold that up: neither a signal that has stopped the
    /// process, nor output that nobody reads.
    fn hasten(&mut self, spawn: SpawnId);

    /// Has a world killed without the help of its nodes or its process.
    fn cancel(&mut self, world: WorldId);

    /// The family has ended. Gives what has yet to write its output, if anything.
    fn finish(self: Box<Self>) -> Option<Worker> {
        None
    }
}

/// Answers questions about the job. No method blocks: each is answered with a [`Report`].
pub trait Allocation {
    /// Shows a request to the site's policy and reads its host files, for [`Report::Prepared`].
    fn prepare(&mut self, spawn: SpawnId, parent: Option<Proc>, request: SpawnRequest);

    /// Asks how the job stands, for [`Report::Job`].
    fn check_job(&mut self);

    /// Looks for the job's other hubs, and for those of the `sought`, for [`Report::Hubs`].
    fn find_hubs(&mut self, known: Vec<WorldId>, sought: Vec<Sought>);

    /// Looks up the address by which the cluster reaches a host, for [`Report::Resolved`].
    fn resolve(&mut self, host: String);
}

/// All that a hub has of Slurm, and of the job's other runs.
pub struct Backend {
    pub launcher: Box<dyn Launcher + Send>,
    pub allocation: Box<dyn Allocation + Send>,
    pub pool: pool::Membership,
}

impl Backend {
    pub fn obey(&mut self, command: Command) {
        let Self { launcher, allocation, pool } = self;
        match command {
            Command::Start { spawn, launch } => launcher.start(spawn, *launch),
            Command::Stop { spawn, how } => launcher.stop(spawn, how),
            Command::Hasten { spawn } => launcher.hasten(spawn),
            Command::Cancel(world) => launcher.cancel(world),
            Command::Prepare { spawn, parent, request } => {
                allocation.prepare(spawn, parent, *request);
            }
            Command::CheckJob => allocation.check_job(),
            Command::FindHubs { known, sought } => allocation.find_hubs(known, sought),
            Command::Resolve(host) => allocation.resolve(host),
            Command::EnterPool(invitation) => pool.enter(invitation),
            Command::TellPool(update) => pool.send(ToPool::Update(update)),
        }
    }
}

/// Reports what `work` gives. If it has no thread or panics, reports what `failed` makes of that.
fn delegate(
    reporter: &Reporter,
    failed: impl Fn(String) -> Report + Copy + Send + 'static,
    work: impl FnOnce() -> Report + Send + 'static,
) -> Option<JoinHandle<()>> {
    let report = reporter.clone();
    let run = move || {
        let outcome = os::guard(None, || Some(work()));
        report(outcome.unwrap_or_else(|| failed("internal error".into())));
    };
    let refused = |error: &std::io::Error| reporter(failed(no_thread(error)));
    signal::spawn_thread("brood worker", run).inspect_err(refused).ok()
}

fn no_thread(error: &std::io::Error) -> String {
    format!("cannot start a thread: {}; see `ulimit -u`", os::describe(error))
}

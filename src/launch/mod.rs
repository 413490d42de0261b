//! Making worlds. This is all that stands between the hub's engine and Slurm.
#![forbid(unsafe_code)]

pub mod prepare;
pub mod script;
pub mod step;

use crate::engine::launch::{Command, Launch, Report, SpawnId, Stop};
use crate::model::{Proc, SpawnRequest, WorldId};
use std::sync::Arc;

/// Where a launcher posts its reports, from any thread.
pub type Reporter = Arc<dyn Fn(Report) + Send + Sync>;

/// The site's say in every spawn: it may change the request, or refuse it with a reason.
pub type Policy = Arc<dyn Fn(&mut SpawnRequest, Proc) -> Result<(), String> + Send + Sync>;

/// No method blocks. What takes time is answered later, with a [`Report`].
pub trait Launcher {
    /// Shows a request to the site's policy and reads its host files, for [`Report::Prepared`].
    fn prepare(&mut self, spawn: SpawnId, parent: Option<Proc>, request: SpawnRequest);

    /// Starts the process that makes a world. [`Report::Ended`] follows, whatever happens.
    fn start(&mut self, spawn: SpawnId, launch: Launch);

    fn stop(&mut self, spawn: SpawnId, how: Stop);

    /// Continues that process, if a signal has stopped it.
    fn wake(&mut self, spawn: SpawnId);

    /// Has a world killed without the help of its nodes or its process.
    fn cancel(&mut self, world: WorldId);

    /// Asks how the job stands, for [`Report::Job`].
    fn check_job(&mut self);

    /// Looks for the job's other hubs, for [`Report::Hubs`].
    fn find_hubs(&mut self, known: Vec<WorldId>);

    /// Looks up the address by which the cluster reaches a host, for [`Report::Resolved`].
    fn resolve(&mut self, host: String);

    fn obey(&mut self, command: Command) {
        match command {
            Command::Prepare { spawn, parent, request } => self.prepare(spawn, parent, *request),
            Command::Start { spawn, launch } => self.start(spawn, *launch),
            Command::Stop { spawn, how } => self.stop(spawn, how),
            Command::Wake { spawn } => self.wake(spawn),
            Command::Cancel(world) => self.cancel(world),
            Command::CheckJob => self.check_job(),
            Command::FindHubs { known } => self.find_hubs(known),
            Command::Resolve(host) => self.resolve(host),
        }
    }
}

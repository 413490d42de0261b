//! The fork launcher: a keeper on each node forks the ranks of every world, so that a family is one
//! step however often it spawns.

mod driver;
mod input;
mod relay;
mod start;
mod starts;

pub use driver::{ForkSetup, Handle};
pub use start::Srun;
pub use starts::Starts;

use super::environment::is_heritable;
use super::{Family, Launcher, Reporter};
use crate::engine::forks::{Event, Wanted};
use crate::engine::launch::{Launch, LaunchEnd, Report, SpawnId, Stop};
use crate::model::output::OutputRules;
use crate::model::{Exit, Layout, WorldId};
use crate::os::{self, worker::Worker};
use crate::wire::keeper::Part;
use crate::wire::local::{HubContact, Origin};
use bytes::Bytes;
use std::collections::BTreeMap;

/// What a forked world takes over from the command that began its family.
#[derive(Clone, Default)]
pub struct Inherited {
    pub output: OutputRules,
    /// As `NAME=value`, for its ranks in each component of the job.
    pub variables: BTreeMap<Option<u32>, Vec<Bytes>>,
    /// Whether only a step of its own can put it where its parent runs, as in a container.
    pub needs_step: bool,
}

/// Keepers are started at the first spawn, unless they run already.
pub enum Keepers {
    Later(Result<ForkSetup, String>),
    Running(Handle),
}

pub struct ForkLauncher {
    /// Under `srun`: for the first world, and for those that need a step.
    steps: Option<Box<dyn Launcher + Send>>,
    family: Family,
    inherit: Box<dyn Fn(&Launch) -> Inherited + Send>,
    keepers: Keepers,
    forks: u32,
    report: Reporter,
}

impl ForkLauncher {
    pub fn new(
        steps: Option<Box<dyn Launcher + Send>>,
        (family, keepers): (Family, Keepers),
        inherit: impl Fn(&Launch) -> Inherited + Send + 'static,
        report: Reporter,
    ) -> Self {
        if let Keepers::Running(handle) = &keepers {
            handle.report_to(report.clone());
        }
        Self { steps, family, inherit: Box::new(inherit), keepers, forks: 0, report }
    }

    fn start_keepers(&mut self) -> Result<&Handle, String> {
        if let Keepers::Later(setup) = &self.keepers {
            let failed =
                |error| format!("cannot start the keepers: {}", os::describe_shortage(&error));
            let handle = Handle::start(setup.clone()?).map_err(failed)?;
            handle.report_to(self.report.clone());
            self.keepers = Keepers::Running(handle);
        }
        self.running().ok_or_else(|| "the keepers have ended".into())
    }

    fn running(&self) -> Option<&Handle> {
        if let Keepers::Running(handle) = &self.keepers { Some(handle) } else { None }
    }
}

impl Launcher for ForkLauncher {
    fn start(&mut self, spawn: SpawnId, launch: Launch) {
        let Inherited { output, variables, needs_step } = (self.inherit)(&launch);
        if needs_step && let Some(steps) = &mut self.steps {
            return steps.start(spawn, launch);
        }
        let Family { root, port, key, pmi, grace, .. } = self.family;
        self.forks += u32::from(launch.programs.parent.is_some());
        let world = WorldId { fork: self.forks, ..root };
        let heritable = launch.environment.into_iter().filter(|entry| is_heritable(entry));
        let part = Part {
            contact: HubContact {
                world,
                port,
                key,
                spawned: true,
                needs_topology: launch.needs_topology,
                pmi,
                origin: Origin::Keeper,
            },
            layout: Layout::of_hosts(&launch.hosts),
            node: 0,
            has_parent: launch.programs.parent.is_some(),
            by_shell: launch.programs.need_shell(),
            commands: launch.programs.digest(),
            environment: heritable.collect(),
            output,
            grace,
        };
        let readers =
            if part.has_parent { Ok(()) } else { part.output.input.check(part.layout.size()) };
        let wanted = Box::new(Wanted { spawn, components: launch.components, variables, part });
        match readers.and_then(|()| self.start_keepers()) {
            Ok(keepers) => keepers.post(Event::Start(wanted)),
            Err(complaints) => {
                let end = LaunchEnd { exit: Exit::Unknown, complaints };
                (self.report)(Report::Ended { spawn, end });
            }
        }
    }

    fn stop(&mut self, spawn: SpawnId, how: Stop) {
        self.running().inspect(|keepers| keepers.post(Event::Stop(spawn, how)));
        if let Some(steps) = &mut self.steps {
            steps.stop(spawn, how);
        }
    }

    fn cancel(&mut self, world: WorldId) {
        self.running().inspect(|keepers| keepers.post(Event::Cancel(world)));
        if world.fork == 0
            && let Some(steps) = &mut self.steps
        {
            steps.cancel(world);
        }
    }

    fn finish(self: Box<Self>) -> Option<Worker> {
        if let Keepers::Running(handle) = self.keepers { handle.finish() } else { None }
    }

    fn hasten(&mut self, spawn: SpawnId) {
        self.running().inspect(|keepers| keepers.post(Event::Hasten(spawn)));
        if let Some(steps) = &mut self.steps {
            steps.hasten(spawn);
        }
    }
}

//! The step launcher: each world is a Slurm step, which a child `srun` makes.
//!
//! Whatever could block, such as the controller, a file or a fork, gets a thread of its own.

mod gpus;
pub mod inheritance;

pub mod plan;
mod srun;

use super::{Family, Launcher, Reporter, delegate};
use crate::engine::launch::{Launch, LaunchEnd, Report, SpawnId, Stop};
use crate::model::{Exit, WorldId};
use crate::os::signal;
use crate::slurm::{self, controller};
use crate::wire::local::Role;
use plan::Template;
use std::collections::HashMap;
use std::sync::Arc;
use std::thread::JoinHandle;

pub struct StepLauncher {
    /// How to launch children, or why that is impossible.
    template: Result<Arc<Template>, String>,
    /// Without one, each child begins its own.
    family: Option<Family>,
    report: Reporter,
    children: HashMap<SpawnId, (Arc<srun::Child>, JoinHandle<()>)>,
    spare_root: Option<Box<dyn Fn() + Send>>,
}

impl StepLauncher {
    pub fn new(
        template: Result<Template, String>,
        family: Option<Family>,
        report: Reporter,
    ) -> Self {
        Self {
            template: template.map(Arc::new),
            family,
            report,
            children: HashMap::new(),
            spare_root: None,
        }
    }

    /// For a hub that runs within its family's first step, and so would be cancelled with that.
    pub fn instead_of_cancelling_root(&mut self, call: impl Fn() + Send + 'static) {
        self.spare_root = Some(Box::new(call));
    }

    /// Waits for the threads of children whose end has been reported.
    pub fn join(&mut self) {
        self.children.drain().for_each(|(_, (_, thread))| _ = thread.join());
    }
}

impl Launcher for StepLauncher {
    fn start(&mut self, spawn: SpawnId, launch: Launch) {
        let failed = move |complaints| Report::Ended {
            spawn,
            end: LaunchEnd { exit: Exit::Unknown, complaints },
        };
        let template = match self.template.clone() {
            Ok(template) => template,
            Err(reason) => return (self.report)(failed(reason)),
        };
        let role = match &self.family {
            Some(Family { root, port, key, pmi, .. }) => Role::Join {
                job: root.job,
                port: *port,
                key: *key,
                pmi: *pmi,
                needs_topology: launch.needs_topology,
            },
            None => Role::Lead(launch.programs.clone()),
        };
        let errand = srun::Errand {
            spawn,
            role,
            traced: launch
                .programs
                .parent
                .filter(|_| self.family.as_ref().is_some_and(|f| f.trace)),
            launch,
            template,
            report: self.report.clone(),
        };
        let child = Arc::new(srun::Child::default());
        let watched = child.clone();
        let run =
            move || watched.run(errand).map_or_else(failed, |end| Report::Ended { spawn, end });
        self.children.retain(|_, (_, thread)| !thread.is_finished());
        if let Some(thread) = delegate(&self.report, failed, run) {
            self.children.insert(spawn, (child, thread));
        }
    }

    fn stop(&mut self, spawn: SpawnId, how: Stop) {
        self.children.get(&spawn).inspect(|(child, _)| child.stop(how));
    }

    fn hasten(&mut self, spawn: SpawnId) {
        self.children.get(&spawn).inspect(|(child, _)| child.wake());
    }

    fn cancel(&mut self, world: WorldId) {
        let is_root = self.family.as_ref().is_some_and(|family| family.root == world);
        if let Some(call) = self.spare_root.as_ref().filter(|_| is_root) {
            return call();
        }
        let cancel = move || {
            if let Err(why) = controller::cancel(slurm::StepId::of(world)) {
                log::info!("cannot cancel step {world}: {why}");
            }
        };
        let _ = signal::spawn_thread("brood worker", cancel);
    }
}

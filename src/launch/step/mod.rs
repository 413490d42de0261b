//! The step launcher: each world is a Slurm step, which a child `srun` makes.
//!
//! Whatever could block, such as the controller, a file or a fork, gets a thread of its own.

mod gpus;
pub mod inheritance;

pub mod plan;
mod srun;

use super::{Family, Launcher, Reporter, allocation, delegate, job, prepare};
use crate::engine::launch::{JobState, Launch, LaunchEnd, Report, SpawnId, Stop};
use crate::model::{Exit, Proc, SpawnRequest, WorldId};

use crate::os::signal;
use crate::os::worker::Worker;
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
    resolver: Worker,
    children: HashMap<SpawnId, (Arc<srun::Child>, JoinHandle<()>)>,
    spare_root: Option<Box<dyn Fn() + Send>>,
}

impl StepLauncher {
    pub fn new(
        template: Result<Template, String>,
        family: Option<Family>,
        report: Reporter,
    ) -> Self {
        let resolver = Worker::new("brood resolver", usize::MAX);
        Self {
            template: template.map(Arc::new),
            family,
            report,
            resolver,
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

    fn inheritance(&self) -> Option<Arc<inheritance::Inheritance>> {
        self.template.as_ref().ok()?.inheritance.clone()
    }
}

impl Launcher for StepLauncher {
    fn prepare(&mut self, spawn: SpawnId, parent: Option<Proc>, mut request: SpawnRequest) {
        let policy = self.family.as_ref().and_then(|family| family.policy.clone());
        let (inheritance, report) = (self.inheritance(), self.report.clone());
        let wrapper = self.family.as_ref().map(|family| family.wrapper.clone()).unwrap_or_default();
        let prepare = move || {
            prepare::wrap(&mut request, &wrapper);
            policy.zip(parent).map_or(Ok(()), |(policy, parent)| policy(&mut request, parent))?;
            let demands = prepare::demands(&request, &slurm::expand_hosts)?;
            let tell = |pools| report(Report::Gpus(pools));
            inheritance.map_or(Ok(()), |inheritance| inheritance.learn(tell))?;
            Ok((request, demands))
        };
        let failed = move |reason| Report::Prepared { spawn, outcome: Err(reason) };
        delegate(&self.report, failed, move || Report::Prepared { spawn, outcome: prepare() });
    }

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
            Some(Family { root, port, key, pmi, .. }) => {
                Role::Join { job: root.job, port: *port, key: *key, pmi: *pmi }
            }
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

    /// Outside a family the process may not have Slurm's library, so nothing is asked.
    fn check_job(&mut self) {
        let Some(id) = self.family.as_ref().map(|family| family.root.job) else {
            return (self.report)(Report::Job(Err("the controller was not asked".into())));
        };
        let inheritance = self.inheritance();
        let check = move || -> Result<_, slurm::Error> {
            let records = controller::jobs(id, 0)?;
            let record = records.iter().find(|job| job.id == id);
            let record = record.ok_or(slurm::Error::UnknownJob)?;
            let needs =
                |host: &str| inheritance.as_ref().map(|from| from.needs(host)).unwrap_or_default();
            Ok(match record.ending {
                Some(why) => JobState::Ending(why.into()),
                None if record.suspended => JobState::Suspended,
                None => JobState::Running(allocation::current_hosts(nodes_of(id), needs)?),
            })
        };
        let answer = move || Report::Job(check().map_err(|error| error.to_string()));
        delegate(&self.report, |why| Report::Job(Err(why)), answer);
    }

    fn resolve(&mut self, host: String) {
        let (report, name) = (self.report.clone(), host.clone());
        let resolve = move || report(Report::Resolved(name.clone(), slurm::node_address(&name)));
        if !self.resolver.submit(1, resolve) {
            (self.report)(Report::Resolved(host, None));
        }
    }

    fn find_hubs(&mut self, known: Vec<WorldId>) {
        match &self.family {
            Some(family) => job::find_hubs(family, known, &self.report),
            None => (self.report)(Report::Hubs(None)),
        }
    }
}

/// Asks the controller for the nodes of a job, whose components have consecutive ids.
pub fn nodes_of(job: u32) -> impl Fn(Option<u32>) -> Result<Vec<(String, u32)>, slurm::Error> {
    move |component| controller::nodes(job + component.unwrap_or(0))
}

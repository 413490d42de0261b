//! The job as Slurm's library shows it, for a hub of the plugin's.

use super::step::inheritance::Inheritance;
use super::{Allocation, Family, Reporter, allocation, other_hubs, prepare, questions};
use crate::engine::launch::{Report, Sought, SpawnId};
use crate::model::{Proc, SpawnRequest, WorldId};
use crate::os::worker::Worker;
use crate::slurm::{self, controller};
use std::sync::Arc;

pub struct ByLibrary {
    family: Family,
    /// Absent if no child can be launched.
    inheritance: Option<Arc<Inheritance>>,
    report: Reporter,
    resolver: Worker,
}

impl ByLibrary {
    pub fn new(family: Family, inheritance: Option<Arc<Inheritance>>, report: Reporter) -> Self {
        Self { family, inheritance, report, resolver: Worker::new("brood resolver", usize::MAX) }
    }
}

impl Allocation for ByLibrary {
    fn prepare(&mut self, spawn: SpawnId, parent: Option<Proc>, request: SpawnRequest) {
        let policy = self.family.policy.clone();
        let (inheritance, report) = (self.inheritance.clone(), self.report.clone());
        questions::prepare((&self.family, &self.report), (spawn, request), move |request| {
            policy.zip(parent).map_or(Ok(()), |(policy, parent)| policy(request, parent))?;
            let demands = prepare::demands(request, &slurm::expand_hosts)?;
            let tell = |pools| report(Report::Gpus(pools));
            inheritance.map_or(Ok(()), |inheritance| inheritance.learn(tell))?;
            Ok(demands)
        });
    }

    fn check_job(&mut self) {
        let (id, inheritance) = (self.family.root.job, self.inheritance.clone());
        questions::check_job(&self.report, move || {
            let needs =
                |host: &str| inheritance.as_ref().map(|from| from.needs(host)).unwrap_or_default();
            let hosts = || allocation::current_hosts(nodes_of(id), needs);
            questions::job_state(controller::jobs(id, 0)?.iter().find(|job| job.id == id), hosts)
        });
    }

    fn resolve(&mut self, host: String) {
        let (report, name) = (self.report.clone(), host.clone());
        let resolve = move || report(Report::Resolved(name.clone(), slurm::node_address(&name)));
        if !self.resolver.submit(1, resolve) {
            (self.report)(Report::Resolved(host, None));
        }
    }

    fn find_hubs(&mut self, known: Vec<WorldId>, sought: Vec<Sought>) {
        other_hubs::find(&self.family, (known, sought), &self.report);
    }
}

/// Asks the controller for the nodes of a job, whose components have consecutive ids.
pub fn nodes_of(job: u32) -> impl Fn(Option<u32>) -> Result<Vec<(String, u32)>, slurm::Error> {
    move |component| controller::nodes(job + component.unwrap_or(0))
}

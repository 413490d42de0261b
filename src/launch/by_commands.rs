//! The job as Slurm's commands show it, where there is no plugin. Outside a job this needs not even
//! those.

use super::{Allocation, Family, Reporter, other_hubs, prepare, questions};
use crate::engine::launch::{JobState, Report, Sought, SpawnId};
use crate::model::{Host, LOCAL_JOB, Proc, SpawnRequest, WorldId, expand_range, node_names};
use crate::slurm::{Error, commands};
use std::collections::HashSet;
use std::sync::Arc;

pub struct ByCommands {
    pub family: Family,
    /// The job's hosts as they were at the start. A job may lose some, and gains none.
    pub hosts: Arc<[Host]>,
    pub report: Reporter,
}

impl Allocation for ByCommands {
    fn prepare(&mut self, spawn: SpawnId, _: Option<Proc>, request: SpawnRequest) {
        let demands = |request: &mut SpawnRequest| prepare::demands(request, &expand_range);
        questions::prepare((&self.family, &self.report), (spawn, request), demands);
    }

    fn check_job(&mut self) {
        let (id, hosts) = (self.family.root.job, self.hosts.clone());
        if id == LOCAL_JOB {
            return (self.report)(Report::Job(Ok(JobState::Running(hosts.to_vec()))));
        }
        questions::check_job(&self.report, move || state_of(id, &hosts));
    }

    fn find_hubs(&mut self, known: Vec<WorldId>, sought: Vec<Sought>) {
        other_hubs::find(&self.family, (known, sought), &self.report);
    }

    /// A command for each node would hold up the first fence, so nodes reach each other at the
    /// addresses that the hub sees.
    fn resolve(&mut self, host: String) {
        (self.report)(Report::Resolved(host, None));
    }
}

fn state_of(id: u32, hosts: &[Host]) -> Result<JobState, Error> {
    let mut records = commands::jobs_with_nodes(id)?;
    records.retain(|(job, _)| job.leader == id);
    let names = records.iter().filter_map(|(_, nodes)| node_names(nodes));
    let names: HashSet<_> = names.flatten().collect();
    let left = hosts.iter().filter(|host| names.contains(&host.name));
    let record = records.iter().map(|(job, _)| job).find(|job| job.id == id);
    questions::job_state(record, || Ok(left.cloned().collect()))
}

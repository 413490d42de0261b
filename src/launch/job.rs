//! Finding a job's steps through the controller, and their hubs through the rendezvous.

use super::{Reporter, delegate};
use crate::engine::launch::Report;
use crate::model::{LOCAL_JOB, WorldId};
use crate::net::rendezvous::{Cluster, Found, Search};
use crate::os;
use crate::slurm::{self, Error, JobRecord, Site, StepId, StepRecord};
use std::collections::BTreeMap;
use std::net::ToSocketAddrs;

/// Marks a child step's command line, which Slurm records, with the step whose hub it belongs to.
pub const FAMILY_MARK: &str = "--comment=brood-family:";

/// One job, or one task of an array, or all components of a heterogeneous job.
#[derive(Clone, Debug)]
pub struct Job {
    pub record: JobRecord,
    components: Vec<u32>,
}

impl Job {
    pub fn by_id(id: u32) -> Result<Self, Error> {
        if id == LOCAL_JOB {
            let record = JobRecord { owner: os::uid(), ..JobRecord::default() };
            return Ok(Self { record, components: Vec::new() });
        }
        let mut records = slurm::jobs(id, 0)?;
        if let Some(leader) =
            records.iter().find(|job| job.id == id).map(|job| job.leader).filter(|&l| l != id)
        {
            records = slurm::jobs(leader, 0)?;
        }
        Self::among(&records, |job| job.id == id).ok_or(Error::UnknownJob)
    }

    pub fn among(records: &[JobRecord], wanted: impl Fn(&JobRecord) -> bool) -> Option<Self> {
        let record = records.iter().find(|job| wanted(job))?.clone();
        let components = records.iter().filter(|job| job.leader == record.leader).map(|job| job.id);
        Some(Self { components: components.collect(), record })
    }

    /// The id that its steps go by.
    pub fn leader(&self) -> u32 {
        self.record.leader
    }

    /// Its running steps in order, a heterogeneous one once.
    pub fn steps(&self) -> Result<Vec<StepRecord>, Error> {
        if self.leader() == LOCAL_JOB {
            return Ok(local_families());
        }
        let mut steps = BTreeMap::new();
        for &component in &self.components {
            for mut step in slurm::steps(component, self.record.task)? {
                step.id.job = self.leader();
                steps.entry(step.id).or_insert(step);
            }
        }
        Ok(steps.into_values().collect())
    }
}

/// This user's families that run on this host, outside any job.
fn local_families() -> Vec<StepRecord> {
    let family = |step| StepRecord {
        id: StepId { job: LOCAL_JOB, step },
        name: String::new(),
        owner: os::uid(),
        tasks: 0,
        nodes: String::new(),
        seconds: 0,
        srun_host: String::new(),
        command_line: String::new(),
    };
    Site::local().cluster.hubs_on_this_host(LOCAL_JOB).into_iter().map(family).collect()
}

/// Steps that would share a hub. Only looking for that tells whether brood launched them.
pub struct Family {
    pub root: StepId,
    pub steps: Vec<StepRecord>,
}

pub fn families(steps: &[StepRecord]) -> Vec<Family> {
    let mut families: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for step in steps {
        families.entry(family_of(step.id, &step.command_line)).or_default().push(step.clone());
    }
    families.into_iter().map(|(root, steps)| Family { root, steps }).collect()
}

impl Family {
    pub fn find(&self, cluster: &Cluster) -> Found {
        let StepRecord { owner, srun_host, .. } = &self.steps[0];
        Search { cluster, root: self.root.world(), owner: *owner }.find(|| {
            if self.root.job == LOCAL_JOB {
                return Ok(Vec::new());
            }
            let addresses = (srun_host.as_str(), 0).to_socket_addrs().map_err(|_| {
                format!(
                    "cannot resolve {srun_host}, where the srun of step {} runs: run this there",
                    self.root
                )
            })?;
            Ok(addresses.map(|address| address.ip()).collect())
        })
    }
}

/// The first step of the family that a step belongs to, if it is one of brood's.
fn family_of(step: StepId, command_line: &str) -> StepId {
    let mark = command_line.split(' ').find_map(|word| word.strip_prefix(FAMILY_MARK));
    StepId { step: mark.and_then(|number| number.parse().ok()).unwrap_or(step.step), ..step }
}

/// Looks for the hubs of a job's other families, for [`Report::Hubs`].
pub(super) fn find_hubs(own: &super::Family, known: Vec<WorldId>, report: &Reporter) {
    let (cluster, id) = (own.cluster.clone(), own.root.job);
    let search = move || {
        let mut others = families(&Job::by_id(id).and_then(|job| job.steps()).ok()?);
        others.retain(|family| !known.contains(&family.root.world()));
        let find = |family: &Family| {
            family.find(&cluster).inspect_err(|why| log::info!("{why}")).ok().flatten()
        };
        Some(others.iter().filter_map(find).collect())
    };
    delegate(report, |_| Report::Hubs(None), move || Report::Hubs(search()));
}

//! Finding a job's steps through the controller, and their hubs through the rendezvous.

use crate::model::{LOCAL_JOB, node_names};
use crate::net::rendezvous::{Cluster, Found, Search};
use crate::os;
use crate::slurm::{self, Error, JobRecord, Site, StepId, StepRecord};
use std::collections::BTreeMap;
use std::net::{IpAddr, ToSocketAddrs};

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
pub struct FamilySteps {
    pub root: StepId,
    pub steps: Vec<StepRecord>,
}

pub fn families(steps: &[StepRecord]) -> Vec<FamilySteps> {
    let mut families: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for step in steps {
        families.entry(family_of(step.id, &step.command_line)).or_default().push(step.clone());
    }
    families.into_iter().map(|(root, steps)| FamilySteps { root, steps }).collect()
}

impl FamilySteps {
    pub fn find(&self, cluster: &Cluster) -> Found {
        let first = &self.steps[0];
        let search = Search { cluster, root: self.root.world(), owner: first.owner };
        if self.root.job == LOCAL_JOB {
            return search.find(|| Ok(Vec::new()));
        }
        let at_srun = || search.find(|| self.resolve(&first.srun_host));
        // A step has no nodes while it waits for resources.
        let in_step = || match node_names(&first.nodes).into_iter().flatten().next() {
            Some(node) => search.find(|| self.resolve_node(&node)),
            None => Ok(None),
        };
        match first.command_line.as_str() {
            // Slurm's commands do not show it.
            "" => or_try(at_srun(), in_step),
            line if may_be_asynchronous(line) => or_try(in_step(), at_srun),
            _ => at_srun(),
        }
    }

    fn resolve_node(&self, name: &str) -> Result<Vec<IpAddr>, String> {
        #[cfg(feature = "plugin")]
        if let Some(address) = slurm::node_address(name) {
            return Ok(vec![address]);
        }
        self.resolve(name)
    }

    fn resolve(&self, host: &str) -> Result<Vec<IpAddr>, String> {
        let addresses = (host, 0).to_socket_addrs().map_err(|_| {
            let root = self.root;
            format!("cannot resolve {host}, where the srun of step {root} runs: run this there")
        })?;
        Ok(addresses.map(|address| address.ip()).collect())
    }
}

/// What goes wrong in the less likely place says nothing.
fn or_try(likely: Found, elsewhere: impl FnOnce() -> Found) -> Found {
    if matches!(likely, Ok(Some(_))) {
        return likely;
    }
    elsewhere().ok().flatten().map_or(likely, |found| Ok(Some(found)))
}

/// The hub of such a step is on its first node. Slurm's record tells only by the command line, on
/// which the word may be cut short, or be an argument of the program.
fn may_be_asynchronous(command_line: &str) -> bool {
    command_line.split(' ').any(|word| word.len() >= "--as".len() && "--async".starts_with(word))
}

/// The first step of the family that a step belongs to, if it is one of brood's.
fn family_of(step: StepId, command_line: &str) -> StepId {
    let mark = command_line.split(' ').find_map(|word| word.strip_prefix(FAMILY_MARK));
    StepId { step: mark.and_then(|number| number.parse().ok()).unwrap_or(step.step), ..step }
}

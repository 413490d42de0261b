//! Finding a job's steps through the controller, and their hubs through the rendezvous.

use super::pool::census;
use crate::model::{LOCAL_JOB, WorldId, node_names};
use crate::net::rendezvous::{Cluster, Found, Search};
use crate::os;
use crate::slurm::{self, Error, JobRecord, Site, StepId, StepRecord};
use crate::wire::pool::{Census, Waiter};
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

    /// [`Job::steps`], with the runs of its pool in place of the steps that they share.
    pub fn steps_and_runs(&self, cluster: &Cluster) -> Result<Vec<StepRecord>, Error> {
        self.census(cluster).map(|(steps, _)| steps)
    }

    /// The same, and the pool's queue.
    pub fn census(&self, cluster: &Cluster) -> Result<(Vec<StepRecord>, Vec<Waiter>), Error> {
        let (mut steps, job, owner) = (self.steps()?, self.leader(), self.record.owner);
        let mut keepers = families(&steps);
        keepers.retain(FamilySteps::may_be_keepers);
        let Census { steps: shared, runs, queue } =
            census::take(cluster, (job, owner), &keepers).unwrap_or_default();
        steps.retain(|step| !shared.contains(&step.id.step));
        steps.extend(runs.into_iter().map(|run| StepRecord {
            name: run.program,
            seconds: run.age.as_secs(),
            srun_host: run.host,
            ..unlisted(run.id, owner)
        }));
        steps.sort_by_key(|step| step.id);
        Ok((steps, queue))
    }
}

/// Stands for a family that the controller does not know. No real step is without tasks.
fn unlisted(id: WorldId, owner: u32) -> StepRecord {
    StepRecord {
        id: StepId::of(id),
        name: String::new(),
        owner,
        tasks: 0,
        nodes: String::new(),
        seconds: 0,
        srun_host: String::new(),
        command_line: String::new(),
    }
}

/// This user's families that run on this host, outside any job.
fn local_families() -> Vec<StepRecord> {
    let family = |number| unlisted(WorldId::of_step(LOCAL_JOB, number), os::uid());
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
    pub fn on_this_host(root: WorldId) -> Self {
        Self { root: StepId::of(root), steps: vec![unlisted(root, os::uid())] }
    }

    pub fn owner(&self) -> u32 {
        self.steps[0].owner
    }

    /// Slurm's commands do not show a step's command line.
    fn may_be_keepers(&self) -> bool {
        let line = &self.steps[0].command_line;
        line.is_empty() || line.ends_with(" keeper")
    }

    /// The host of its `srun`, and its first node if its hub may be there.
    pub fn places(&self) -> (String, Option<String>) {
        let first = &self.steps[0];
        // Slurm's commands do not show it.
        let may_be_in_step =
            first.command_line.is_empty() || may_be_asynchronous(&first.command_line);
        // A step has no nodes while it waits for resources.
        let node = may_be_in_step.then(|| node_names(&first.nodes)?.into_iter().next());
        (first.srun_host.clone(), node.flatten())
    }

    pub fn find(&self, cluster: &Cluster) -> Found {
        let search = Search { cluster, root: self.root.world(), owner: self.owner() };
        self.look(|addresses| search.find(addresses))
    }

    /// Searches each of its [places](Self::places), given a way to their addresses.
    pub fn look(
        &self,
        search: impl Fn(&dyn Fn() -> Result<Vec<IpAddr>, String>) -> Found,
    ) -> Found {
        let (host, node) = self.places();
        let at_srun =
            || search(&|| if host.is_empty() { Ok(Vec::new()) } else { self.resolve(&host) });
        let Some(node) = node else { return at_srun() };
        let in_step = || search(&|| self.resolve_node(&node));
        match self.steps[0].command_line.is_empty() {
            true => or_try(at_srun(), in_step),
            false => or_try(in_step(), at_srun),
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

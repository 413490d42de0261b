//! Finding a job's steps through the controller, and their hubs through the rendezvous.

use super::plan;
use crate::net::rendezvous::{Cluster, Found, Search};
use crate::slurm::StepId;
use crate::slurm::controller::{self, Error, StepRecord};
use std::collections::BTreeMap;
use std::net::ToSocketAddrs;

/// One job, or one task of an array, or all components of a heterogeneous job.
#[derive(Clone, Debug)]
pub struct Job {
    pub record: controller::JobRecord,
    components: Vec<u32>,
}

impl Job {
    pub fn by_id(id: u32) -> Result<Self, Error> {
        let mut records = controller::jobs(id, 0)?;
        if let Some(leader) =
            records.iter().find(|job| job.id == id).map(|job| job.leader).filter(|&l| l != id)
        {
            records = controller::jobs(leader, 0)?;
        }
        Self::among(&records, |job| job.id == id).ok_or(Error::UnknownJob)
    }

    pub fn among(
        records: &[controller::JobRecord],
        wanted: impl Fn(&controller::JobRecord) -> bool,
    ) -> Option<Self> {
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
        let mut steps = BTreeMap::new();
        for &component in &self.components {
            for mut step in
                controller::steps(component)?.into_iter().filter(|step| step.id.job == component)
            {
                step.id.job = self.leader();
                steps.entry(step.id).or_insert(step);
            }
        }
        Ok(steps.into_values().collect())
    }
}

/// Steps that would share a hub. Only looking for that tells whether brood launched them.
pub struct Family {
    pub root: StepId,
    pub steps: Vec<StepRecord>,
}

pub fn families(steps: &[StepRecord]) -> Vec<Family> {
    let mut families: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for step in steps {
        families
            .entry(plan::family_of(step.id, &step.command_line))
            .or_default()
            .push(step.clone());
    }
    families.into_iter().map(|(root, steps)| Family { root, steps }).collect()
}

impl Family {
    pub fn find(&self, cluster: &Cluster) -> Found {
        let StepRecord { owner, srun_host, .. } = &self.steps[0];
        Search { cluster, root: self.root.world(), owner: *owner }.find(|| {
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

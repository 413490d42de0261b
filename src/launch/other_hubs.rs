//! Looking for the hubs that a hub may need: all of its own job's, and of the user's other jobs
//! only those of the worlds that are sought.

use super::job::{FamilySteps, Job, families};
use super::{Family, Reporter, delegate};
use crate::engine::launch::{Report, Sought};
use crate::model::{Key, LOCAL_JOB, WorldId, limits};
use crate::net::rendezvous::Cluster;
use crate::os;
use crate::slurm::{Error, commands};
use std::net::SocketAddr;

struct Search {
    cluster: Cluster,
    known: Vec<WorldId>,
    /// Those whose hub is yet to be found.
    sought: Vec<Sought>,
    found: Vec<(SocketAddr, Key)>,
}

/// For [`Report::Hubs`].
pub fn find(own: &Family, (known, sought): (Vec<WorldId>, Vec<Sought>), report: &Reporter) {
    let (cluster, job) = (own.cluster.clone(), own.root.job);
    let mut search = Search { cluster, known, sought, found: Vec::new() };
    delegate(
        report,
        |_| Report::Hubs(None),
        move || {
            let outcome = search.run(job).inspect_err(|why| log::info!("{why}"));
            Report::Hubs(outcome.ok().map(|()| search.found))
        },
    );
}

impl Search {
    fn run(&mut self, own: u32) -> Result<(), Error> {
        self.visit(families(&Job::by_id(own)?.steps_and_runs(&self.cluster)?))?;
        // Families outside Slurm are told apart only on their own host.
        if self.sought.is_empty() || own == LOCAL_JOB {
            return Ok(());
        }
        for id in self.other_jobs(own)? {
            let mut others = match self.families_of(id) {
                Err(Error::UnknownJob) => continue,
                others => others?,
            };
            others.retain(|family| self.sought.iter().any(|&world| may_have(family, world)));
            self.visit(others)?;
            if self.sought.is_empty() {
                break;
            }
        }
        Ok(())
    }

    fn families_of(&self, id: u32) -> Result<Vec<FamilySteps>, Error> {
        let job = Job::by_id(id)?;
        // Root could get the key of anyone's hub, and would then have to trust it.
        if job.record.owner != os::uid() {
            return Ok(Vec::new());
        }
        Ok(families(&job.steps_and_runs(&self.cluster)?))
    }

    /// A hub that cannot be reached is an error only if it is sought.
    fn visit(&mut self, families: Vec<FamilySteps>) -> Result<(), Error> {
        for family in families.iter().filter(|family| !self.known.contains(&family.root.world())) {
            match family.find(&self.cluster) {
                Ok(None) => {}
                Ok(Some(hub)) => {
                    self.sought.retain(|&world| !may_have(family, world));
                    self.found.push(hub);
                }
                Err(why) if self.sought.iter().any(|&world| may_have(family, world)) => {
                    return Err(why.to_string().into());
                }
                Err(why) => log::info!("{why}"),
            }
        }
        Ok(())
    }

    /// The jobs to look in, the likely ones first. Each costs the controller two questions.
    fn other_jobs(&self, own: u32) -> Result<Vec<u32>, Error> {
        let (mut jobs, mut openers) = (Vec::new(), Vec::new());
        for &sought in &self.sought {
            match sought {
                Sought::World(world) => jobs.push(world.job),
                Sought::Opener(opener) => openers.push(opener),
            }
        }
        if !openers.is_empty() {
            let is_likely = |&job: &u32| {
                let early = |n| [WorldId::of_step(job, n), WorldId::of_run(job, 0, n)];
                let mut worlds = (0..limits::PORT_OPENERS).flat_map(early);
                worlds.any(|world| openers.iter().any(|opener| opener.may_be(world)))
            };
            let (likely, rest): (Vec<_>, _) =
                commands::own_jobs()?.into_iter().partition(is_likely);
            jobs.extend(
                likely.into_iter().chain(rest.into_iter().rev().take(limits::UNLIKELY_JOBS)),
            );
        }
        jobs.retain(|&job| job != own && job != LOCAL_JOB);
        Ok(jobs)
    }
}

fn may_have(family: &FamilySteps, sought: Sought) -> bool {
    let root = family.root.world();
    let mut steps = family.steps.iter().map(|step| step.id.world()).chain([root]);
    match sought {
        Sought::World(world) => steps.any(|step| step == WorldId { fork: 0, ..world }),
        Sought::Opener(opener) => {
            let forks = (1..=limits::PORT_OPENERS).map(|fork| WorldId { fork, ..root });
            steps.chain(forks).any(|world| opener.may_be(world))
        }
    }
}

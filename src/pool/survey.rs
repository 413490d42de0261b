//! What a pool that starts asks the controller: where the job's other pools and hubs are.

use crate::client::{FamilySteps, Job, Visit, families};
use crate::engine::pool::Event;
use crate::launch::pool::census;
use crate::model::{Key, LOCAL_JOB, WorldId, limits};
use crate::net::rendezvous::Cluster;
use crate::wire::control::{Answer, Query};
use std::collections::BTreeSet;

/// How many hubs are visited at once, so that some that are stopped do not add up their delays.
const AT_ONCE: usize = 32;

/// Loads the libslurm of this build's release. Without that, Slurm's commands are asked.
pub fn prepare() {
    #[cfg(feature = "plugin")]
    let _ = crate::slurm::load(1);
}

/// Asks each hub to enter the pool at `port`. If the controller cannot be asked, only those on this
/// host are found.
pub fn survey(cluster: &Cluster, job: u32, (port, key): (u16, Key)) -> Event {
    let mut steps = Vec::new();
    if job != LOCAL_JOB {
        prepare();
        steps = Job::by_id(job).and_then(|job| job.steps()).unwrap_or_default();
    }
    let mut families = families(&steps);
    let rivals = census::pools_elsewhere(cluster, &families).collect();

    // The controller knows nothing of the runs of a pool that has died.
    let listed: BTreeSet<_> = families.iter().map(|family| family.root.step).collect();
    let here = cluster.hubs_on_this_host(job).into_iter().filter(|hub| !listed.contains(hub));
    families.extend(here.map(|hub| FamilySteps::on_this_host(WorldId::of_step(job, hub))));
    let recruit = |family: &FamilySteps| {
        let mut visit = Visit::open(family, cluster).ok()??;
        let answer = visit.ask(Query::EnterPool { port, key }, Some(limits::RECRUIT_TIME));
        (answer == Ok(Some(Answer::Done))).then(|| family.root.world())
    };
    let recruit_all = |batch: &[FamilySteps]| {
        std::thread::scope(|scope| {
            let start =
                |one| std::thread::Builder::new().spawn_scoped(scope, move || recruit(one)).ok();
            let askers: Vec<_> = batch.iter().filter_map(start).collect();
            askers.into_iter().filter_map(|asker| asker.join().ok()?).collect::<Vec<_>>()
        })
    };
    Event::Surveyed { rivals, hubs: families.chunks(AT_ONCE).flat_map(recruit_all).collect() }
}

//! Asking a job's pool for its runs, which the controller does not know.

use crate::launch::job::FamilySteps;
use crate::model::{WorldId, limits};
use crate::net::BlockingLink;
use crate::net::rendezvous::{Cluster, Search};
use crate::net::session::Role;
use crate::wire::link::Message;
use crate::wire::pool::{Census, Contact, FromPool, ToPool};
use std::collections::BTreeSet;

/// The pools on other hosts. Each is where the `srun` of its keepers is, or the hub that started it.
pub fn pools_elsewhere(
    cluster: &Cluster,
    families: &[FamilySteps],
) -> impl Iterator<Item = Contact> {
    let mut seen = BTreeSet::new();
    families.iter().filter(move |family| seen.insert(family.places())).filter_map(|family| {
        let (root, owner) = (WorldId::of_pool(family.root.job), family.owner());
        let search = Search { cluster, root, owner };
        family.look(|addresses| search.find_elsewhere(addresses)).ok()?
    })
}

/// Absent if the job has no pool that answers.
pub fn take(
    cluster: &Cluster,
    (job, owner): (u32, u32),
    families: &[FamilySteps],
) -> Option<Census> {
    let search = Search { cluster, root: WorldId::of_pool(job), owner };
    let here = search.find(|| Ok(Vec::new())).ok().flatten();
    here.into_iter().chain(pools_elsewhere(cluster, families)).find_map(|contact| {
        match ask(contact)? {
            FromPool::Refer(Some(leader)) => ask(leader),
            answer => Some(answer),
        }
        .and_then(|answer| if let FromPool::Census(census) = answer { Some(census) } else { None })
    })
}

fn ask((address, key): Contact) -> Option<FromPool> {
    let mut link = BlockingLink::open(address, &key, Role::Visitor, limits::GREETING_TIME).ok()?;
    link.send(&Message::ToPool(ToPool::Census)).ok()?;
    let answer = link.receive(Some(limits::GREETING_TIME)).ok()?;
    if let Message::FromPool(answer) = answer { Some(answer) } else { None }
}

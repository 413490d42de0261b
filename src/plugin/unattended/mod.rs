//! A step that no `srun` of its owner's attends: one of `srun --async`, which the step manager
//! launches as root. Its hub runs within the step, as the user.
//!
//! 1. `srun` puts what a hub would have read there into the step's environment: [`submission`].
//! 2. Whoever launches the step adds a key, and does nothing else: [`hand_over`].
//! 3. The first task of the first node starts `brood hub`: [`task`], and then [`hub`].
//! 4. Each node server finds the hub's port: [`crate::net::locate`].
//! 5. The first node's slurmstepd waits for the hub before it ends the step: [`hold`].

pub(super) mod hold;
pub mod hub;
pub(super) mod submission;
pub(super) mod task;

use super::family::FIRST_UNALLOCATED_JOB;
use crate::model::{Pmi, WorldId};
use crate::os;
use crate::slurm::environment::Environment;
use crate::slurm::{controller, options};
use crate::wire::local::{CHILD_VARIABLE, CONTACT_VARIABLE, HubContact, Origin};
use submission::Submission;

/// Whether this process may be the hub of a job's step, which only an `srun` of the job's owner
/// may. Slurm lets no other user's `srun` make a step, so only root's needs to ask, and not
/// even that if a family of root's has run it for a spawn.
pub(super) fn may_attend(job: u32) -> bool {
    let is_root = os::uid() == 0 || rustix::process::geteuid().is_root();
    let owns_job = || {
        let records = controller::jobs(job, 0).unwrap_or_default();
        let own = [Some(os::uid()), uid_outside_namespace()];
        records.iter().any(|record| record.id == job && own.contains(&Some(record.owner)))
    };
    let is_child = std::env::var_os(CHILD_VARIABLE).is_some();
    options::in_srun() && (!is_root || is_child || job >= FIRST_UNALLOCATED_JOB || owns_job())
}

/// Who the root of a user namespace is, as in a rootless container.
fn uid_outside_namespace() -> Option<u32> {
    let map = std::fs::read_to_string("/proc/self/uid_map").ok()?;
    map.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["0", outside, _] => outside.parse().ok(),
        _ => None,
    })
}

/// All that the launcher of an unattended step does. It may be root, and a daemon that launches any
/// number of steps: so it reads nothing of the step, and keeps nothing. The tasks fill in the rest.
pub(super) fn hand_over(environment: &mut Environment) -> Result<(), String> {
    let key = os::random_key().map_err(|error| format!("cannot make a key: {error}"))?;
    let (world, port, pmi) = (WorldId::of_step(0, 0), HubContact::UNKNOWN_PORT, Pmi::Descriptor);
    let contact = HubContact {
        world,
        port,
        key,
        spawned: false,
        needs_topology: false,
        pmi,
        origin: Origin::Stepd,
    };
    if options::in_srun() {
        environment.set(submission::VARIABLE, Submission::of_this_process()?.to_text())?;
    }
    environment.set(CONTACT_VARIABLE, contact.to_text())
}

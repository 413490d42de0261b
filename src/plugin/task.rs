//! In each task, as the user, just before it execs: connect to the node server, and set the
//! variables of all three protocols.
#![forbid(unsafe_code)]

use super::server::{connect, excuse_spare_task, tell_hub};
use crate::launch::script;
use crate::model::variables::{SLINGSHOT_VNIS, defaults, for_pmix, job_vni_first};
use crate::model::{Proc, split_pair};
use crate::node::trampoline;
use crate::os::{self, fd, own};
use crate::slurm::environment::Environment;
use crate::slurm::ffi;
use crate::wire::local::{
    CONTACT_VARIABLE, HubContact, NO_CONTACT, RANKS_VARIABLE, SCRIPT_VARIABLE,
};
use std::io::{self, Write};
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, IntoRawFd, OwnedFd};
use std::sync::OnceLock;

/// Above slurmstepd's own descriptors, so that it is the same on every rank, which containers find
/// easier to pass on; and below what `select` can watch.
const PMI_FD: i32 = 1000;

static HUB: OnceLock<(HubContact, IpAddr)> = OnceLock::new();

/// For a later hook of this task: has the hub say why the step cannot start, and end it. False if
/// the step has no hub, or that is out of reach.
pub(super) fn fail_step(reason: &str, remarks: &str) -> bool {
    HUB.get().is_some_and(|&(contact, hub)| tell_hub(contact, hub, reason, remarks).is_ok())
}

pub fn attach(task: &ffi::shim_task, environment: &mut Environment) -> Result<(), String> {
    let text = environment.get(CONTACT_VARIABLE).unwrap_or_default();
    if text == NO_CONTACT {
        own::exit_now(1);
    }
    let contact = HubContact::from_text(&text);
    environment.unset(CONTACT_VARIABLE)?;
    let contact = contact.ok_or(
        "srun's plugin did not say where its hub is: install one version of brood on all hosts",
    )?;
    let hub =
        environment.get("SLURM_LAUNCH_NODE_IPADDR").and_then(|text| text.parse::<IpAddr>().ok());
    let hub = hub.ok_or("Slurm did not set SLURM_LAUNCH_NODE_IPADDR")?.to_canonical();
    let proc = Proc { world: contact.world, rank: task.rank };
    let task = &if contact.spawned { without_spare_tasks(*task, environment)? } else { *task };

    let _ = HUB.set((contact, hub));
    let (socket, port) = match connect(task, contact, hub, environment) {
        Ok(connection) => connection,
        // Other nodes would wait for this one. The hub prints the reason, once for all tasks.
        Err(reason) if tell_hub(contact, hub, &reason, "").is_ok() => own::exit_now(1),
        Err(reason) => return Err(reason),
    };
    let socket = rustix::io::fcntl_dupfd_cloexec(&socket, PMI_FD).unwrap_or(socket);
    fd::bequeath(&socket).map_err(|error| error.to_string())?;
    if contact.spawned && environment.get(SCRIPT_VARIABLE).is_some() {
        // If the server has died, the hub sees that and says it.
        write_script(&socket, environment).unwrap_or_else(|_| own::exit_now(1));
    }

    let hostname = environment.get("SLURMD_NODENAME").unwrap_or_else(os::hostname);
    let mut variables = for_pmix(proc, port, &hostname);
    variables.push(("PMI_FD", socket.into_raw_fd().to_string()));
    variables.extend([("PMI_RANK", task.rank.to_string()), ("PMI_SIZE", task.size.to_string())]);
    variables.extend(contact.spawned.then(|| ("PMI_SPAWNED", "1".into())));
    let defaults = defaults(contact.world.job).into_iter();
    variables.extend(defaults.filter(|(name, _)| environment.get(name).is_none()));
    let vnis = environment.get(SLINGSHOT_VNIS).and_then(|list| job_vni_first(&list));
    variables.extend(vnis.map(|list| (SLINGSHOT_VNIS, list)));
    // Another launcher's, if srun was run under one.
    ["PMI_SPAWNED", "PMI_PORT", "PMI_ID"]
        .into_iter()
        .try_for_each(|name| environment.unset(name))?;
    variables.into_iter().try_for_each(|(name, value)| environment.set(name, value))
}

/// Ends this task if it is a spare one, and otherwise counts only the ranks.
fn without_spare_tasks(
    task: ffi::shim_task,
    environment: &mut Environment,
) -> Result<ffi::shim_task, String> {
    let size = environment.get(RANKS_VARIABLE).and_then(|size| size.parse::<u32>().ok());
    let Some(size) = size else { return Ok(task) };
    if task.rank >= size {
        excuse_spare_task();
        own::exit_now(0);
    }
    for name in ["SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"] {
        environment.set(name, size.to_string())?;
    }
    let local = environment.get("SLURM_GTIDS").ok_or("Slurm did not set SLURM_GTIDS")?;
    let local = local.split(',').filter(|rank| rank.parse().is_ok_and(|rank: u32| rank < size));
    Ok(ffi::shim_task { size, local_size: local.count() as u32, ..task })
}

/// Does the trampoline's work, as far as it can be done outside the task's container, and leaves
/// the rest to a shell.
fn write_script(pmi: &OwnedFd, environment: &mut Environment) -> io::Result<()> {
    let (reader, writer) = io::pipe()?;
    let (program, _) = trampoline::ask(pmi.as_fd(), Some(reader.into()))?;
    let writer = rustix::io::fcntl_dupfd_cloexec(&writer, PMI_FD).unwrap_or(writer.into());
    let script = script::write(&program, writer.as_raw_fd(), &os::hostname()).or_else(|why| {
        writeln!(std::fs::File::from(writer.try_clone()?), "{why}")?;
        Err(io::Error::other(why))
    })?;
    fd::bequeath(&writer)?;
    std::mem::forget(writer);
    for (name, value) in program.environment.iter().filter_map(split_pair) {
        environment.set(name, value).map_err(io::Error::other)?;
    }
    environment.set(SCRIPT_VARIABLE, script).map_err(io::Error::other)
}

//! In each task, as the user, just before it execs: connect to the node server, and set the
//! variables of all three protocols.
#![forbid(unsafe_code)]

use super::server::{connect, tell_hub};
use crate::launch::script;
use crate::model::variables::{SLINGSHOT_VNIS, defaults, for_pmix, job_vni_first};
use crate::model::{Proc, split_pair};
use crate::node::trampoline;
use crate::os::{self, fd, own};
use crate::slurm::environment::Environment;
use crate::slurm::ffi;
use crate::wire::local::{CONTACT_VARIABLE, HubContact, NO_CONTACT, SCRIPT_VARIABLE};
use std::io::{self, Write};
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, IntoRawFd, OwnedFd};

/// Above slurmstepd's own descriptors, so that it is the same on every rank, which containers find
/// easier to pass on; and below what `select` can watch.
const PMI_FD: i32 = 1000;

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

    let (socket, port) = match connect(task, contact, hub, environment) {
        Ok(connection) => connection,
        // Other nodes would wait for this one. The hub prints the reason, once for all tasks.
        Err(reason) if tell_hub(proc, contact, hub, &reason).is_ok() => own::exit_now(1),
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

//! In each task, as the user, just before it execs: connect to the node server, and set the
//! variables of all three protocols.
#![forbid(unsafe_code)]

use super::server::{connect, excuse_spare_task};
use super::unattended::{self, task::Whereabouts};
use crate::model::{limits::GREETING_TIME, split_pair};
use crate::net::locate;
use crate::node::task::{RankFacts, tell_hub};
use crate::os::{self, own};
use crate::slurm::environment::Environment;
use crate::slurm::ffi;
use crate::wire::local::{
    CONTACT_VARIABLE, HubContact, NO_CONTACT, PORTS_VARIABLE, RANKS_VARIABLE, SCRIPT_VARIABLE,
};

use std::net::IpAddr;

use std::sync::OnceLock;

static HUB: OnceLock<(HubContact, Whereabouts)> = OnceLock::new();

/// Whether this task is a rank that runs the command of `srun` itself.
pub(super) fn is_of_first_world() -> bool {
    HUB.get().is_some_and(|(contact, _)| !contact.spawned)
}

/// Has the hub say why the step cannot start, and end it. False if the step has no hub, or that is
/// out of reach.
pub(super) fn fail_step(reason: &str, remarks: &str) -> bool {
    let Some(&(mut contact, Whereabouts { host, ref ports })) = HUB.get() else { return false };
    if let Some(ports) = ports.clone() {
        let found = locate::hub_port((host, ports), (contact.world, contact.key), GREETING_TIME);
        contact.port = found.unwrap_or(contact.port);
    }
    tell_hub(contact, host, reason, remarks).is_ok()
}

pub fn attach(task: &ffi::shim_task, environment: &mut Environment) -> Result<(), String> {
    let text = environment.get(CONTACT_VARIABLE).unwrap_or_default();
    if text == NO_CONTACT {
        own::exit_now(1);
    }
    let contact = HubContact::from_text(&text);
    environment.unset(CONTACT_VARIABLE)?;
    let mut contact = contact.ok_or(
        "srun's plugin did not say where its hub is: install one version of brood on all hosts",
    )?;
    let whereabouts = if contact.port == HubContact::UNKNOWN_PORT {
        unattended::task::prepare(task, &mut contact, environment)?
    } else {
        Some(Whereabouts { host: srun_address(environment)?, ports: None })
    };
    let Some(whereabouts @ Whereabouts { host: hub, .. }) = whereabouts else { return Ok(()) };

    let task = &if contact.spawned { without_spare_tasks(*task, environment)? } else { *task };

    let _ = HUB.set((contact, whereabouts));
    let connection = match connect(task, contact, hub, environment) {
        Ok(connection) => connection,
        // Other nodes would wait for this one. The hub prints the reason, once for all tasks.
        Err(reason) if fail_step(&reason, "") => own::exit_now(1),
        Err(reason) => return Err(reason),
    };
    environment.unset(PORTS_VARIABLE)?;
    let by_shell = contact.spawned && environment.get(SCRIPT_VARIABLE).is_some();
    if by_shell {
        // If the server has died, the hub sees that and says it.
        let (program, script) = connection.ask_for_script().unwrap_or_else(|_| own::exit_now(1));
        for (name, value) in program.environment.iter().filter_map(split_pair) {
            environment.set(name, value)?;
        }
        environment.set(SCRIPT_VARIABLE, script)?;
    }

    let rank = RankFacts {
        size: task.size,
        hostname: &environment.get("SLURMD_NODENAME").unwrap_or_else(os::hostname),
        has_parent: contact.spawned,
        has_trampoline: contact.spawned && !by_shell,
    };
    for (name, value) in connection.variables(&rank, |name| environment.get(name)) {
        match value {
            Some(value) => environment.set(name, value)?,
            None => environment.unset(name)?,
        }
    }
    // The program inherits its socket.
    std::mem::forget(connection);
    Ok(())
}

fn srun_address(environment: &Environment) -> Result<IpAddr, &'static str> {
    let text = environment.get("SLURM_LAUNCH_NODE_IPADDR");
    let address = text.and_then(|text| text.parse::<IpAddr>().ok());
    Ok(address.ok_or("Slurm did not set SLURM_LAUNCH_NODE_IPADDR")?.to_canonical())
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

//! In a child `srun`: the other end of the step launcher.

use crate::model::{Layout, split_pair};
use crate::os::{self, fd, own, process, signal};
use crate::slurm::environment::Environment;
use crate::slurm::step::NewStep;
use crate::wire;
use crate::wire::link::VERSION;
use crate::wire::local::{CHILD_VARIABLE, ChildReport, Orders, RANKS_VARIABLE, Role};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::net::UnixStream;

pub struct Parent {
    pub socket: UnixStream,
    pub role: Role,
}

/// Reports the step to whoever launched this `srun`, and takes the orders. Absent if a user did.
pub fn meet_launcher(
    step: &NewStep,
    environment: &mut Environment,
) -> Result<Option<Parent>, String> {
    let Ok(numbers) = std::env::var(CHILD_VARIABLE) else { return Ok(None) };
    let (socket, orders) = meet(&numbers, step).map_err(|error| {
        format!("step {} has lost its parent: {}", step.id, os::describe(&error))
    })?;
    let variables = orders.environment.iter().filter_map(split_pair);
    for (name, value) in variables.filter(|(name, _)| !name.is_empty()) {
        environment.set(name, value)?;
    }
    Ok(Some(Parent { socket, role: orders.role }))
}

fn without_spare_tasks(layout: &Layout) -> Layout {
    let ranks = std::env::var(RANKS_VARIABLE).ok().and_then(|ranks| ranks.parse().ok());
    let Some(ranks) = ranks else { return layout.clone() };
    let nodes: Vec<_> = (0..ranks).filter_map(|rank| layout.node_of(rank)).collect();
    Layout::new(&layout.names().collect::<Vec<_>>(), &nodes)
}

fn meet(numbers: &str, step: &NewStep) -> io::Result<(UnixStream, Orders)> {
    let mut numbers = numbers.split(',');
    let mut take = || {
        let number = numbers.next().and_then(|number| number.parse().ok());
        // SAFETY: the launcher passed it for this purpose, and a step has one prelaunch.
        unsafe { fd::inherited(number.ok_or(io::ErrorKind::InvalidInput)?) }
    };
    let (socket, errors) = (UnixStream::from(take()?), take()?);
    // First, so that a launcher of another version can tell.
    let created = ChildReport::Created {
        version: VERSION.into(),
        id: step.id.world(),
        layout: without_spare_tasks(&step.layout),
    };
    fd::send_value(&socket, &created)?;
    let (mut file, mut packed) = (File::from(take()?), Vec::new());
    file.rewind()?;
    file.read_to_end(&mut packed)?;
    let orders = wire::unpack(&packed)?;

    own::move_c_stderr(fd::duplicate(2)?);
    fd::redirect(2, errors)?;
    // On SIGTERM, srun kills its step.
    let lifeline = socket.try_clone()?;
    signal::spawn_thread("brood lifeline", move || {
        if fd::readable(&lifeline, None).is_ok() {
            process::signal(std::process::id() as i32, libc::SIGTERM);
        }
    })?;
    Ok((socket, orders))
}

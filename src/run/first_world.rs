//! From the command line to the ranks of the first world.

use super::{Options, Place};
use crate::engine::hub::First;
use crate::engine::placement::{Demand, Slots};
use crate::launch::prepare;
use crate::model::{HostSlots, SpawnRequest, expand_range};
use crate::os::{own, procfs};

/// The request, as a rank would make it. This finds what is wrong before any step is made.
pub fn request(options: &Options) -> Result<(SpawnRequest, Vec<Demand>), String> {
    let mut request = SpawnRequest {
        commands: options.commands.clone(),
        environment: own::environment(),
        directory: procfs::directory("self").unwrap_or_default(),
        ..SpawnRequest::default()
    };
    // What the job has asked for each task is false of ranks that have been given something else.
    let overridden = [
        ("SLURM_GPUS_PER_TASK=", options.gpus_per_task),
        ("SLURM_TRES_PER_TASK=", options.gpus_per_task.or(options.cpus_per_task)),
    ];
    for (name, _) in overridden.iter().filter(|(_, option)| option.is_some()) {
        request.environment.retain(|entry| !entry.starts_with(name.as_bytes()));
    }
    for command in &mut request.commands {
        command.processes = command.processes.max(1);
        command.environment.splice(..0, options.variables.iter().cloned());
    }
    let demands = prepare::demands(&request, &expand_range)?;
    Ok((request, demands))
}

pub fn spawn(
    options: &Options,
    (request, mut demands): (SpawnRequest, Vec<Demand>),
    place: &Place,
) -> First {
    let slots = &place.slots;
    if let ([command], [demand]) = (&options.commands[..], &mut demands[..])
        && command.processes == 0
    {
        set_turns(options.per_node, &mut demand.hosts, slots);
        demand.sizes = vec![default_size(&demand.hosts, slots, place.tasks)];
    }
    for demand in &mut demands {
        set_turns(options.per_node.or(options.cyclic.then_some(1)), &mut demand.hosts, slots);
    }

    // Commands on the same hosts go on where the one before has stopped.
    let are_alike = demands.iter().all(|d| d.hosts == demands[0].hosts && d.sizes.len() == 1);
    demands.iter_mut().skip(1).for_each(|demand| demand.continues = are_alike);
    let home = slots.find(&place.host).unwrap_or(0);
    First::Spawn { request: Box::new(request), demands, width: options.binding, home }
}

/// Says how many ranks each host takes in a turn, if the options do.
fn set_turns(count: Option<u32>, hosts: &mut Vec<HostSlots>, slots: &Slots) {
    let Some(count) = count else { return };
    if hosts.is_empty() {
        let component = slots.host(0).component;
        let own = slots.iter().filter(|(host, _)| host.component == component);
        hosts.extend(own.map(|(host, _)| HostSlots { name: host.name.clone(), count: None }));
    }
    hosts.iter_mut().for_each(|host| host.count = Some(count));
}

/// What the hosts that are named take, or else the job's tasks.
fn default_size(hosts: &[HostSlots], slots: &Slots, tasks: Option<u32>) -> u32 {
    let own = |name: &str| slots.host(slots.find(name).unwrap_or(0)).slots;
    let component = slots.host(0).component;
    let all = slots.iter().filter(|(host, _)| host.component == component);
    let size = match hosts {
        [] => tasks.unwrap_or_else(|| all.map(|(host, _)| host.slots).sum()),
        named => {
            let counts = named.iter().map(|host| host.count.unwrap_or_else(|| own(&host.name)));
            counts.fold(0, u32::saturating_add)
        }
    };
    size.max(1)
}

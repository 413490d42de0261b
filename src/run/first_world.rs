//! From the command line to the ranks of the first world.

use super::{Place, RunSpec};
use crate::engine::hub::First;
use crate::engine::mapping::{Mapping, Spread};
use crate::engine::placement::{Demand, Slots};
use crate::launch::prepare;
use crate::model::mpi::Dialect;
use crate::model::placement::Policy;
use crate::model::{HostSlots, SpawnRequest, expand_range};
use crate::os::{own, procfs};

/// The request, as a rank would make it. This finds what is wrong before any step is made.
pub fn request(options: &RunSpec) -> Result<(SpawnRequest, Vec<Demand>), String> {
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
    let (ranks, lines) = (request.processes() as usize, options.placement.pins.len());
    if lines > 0 && ranks > lines {
        return Err(format!(
            "the rank file has no line for rank {lines}: add one, or ask for fewer"
        ));
    }
    Ok((request, demands))
}

pub fn spawn(
    options: &RunSpec,
    (request, mut demands): (SpawnRequest, Vec<Demand>),
    place: &Place,
) -> Result<First, String> {
    let home = place.slots.find(&place.host);
    let placement = complete(options, &mut demands, (&place.slots, home), place.tasks)?;
    let home = home.unwrap_or(0);
    Ok(First::Spawn { request: Box::new(request), demands, placement: Box::new(placement), home })
}

/// Fills in what depends on the job, which has asked for so many `tasks`. Gives how ranks are bound.
pub fn complete(
    options: &RunSpec,
    demands: &mut [Demand],
    (slots, own_host): (&Slots, Option<usize>),
    mut tasks: Option<u32>,
) -> Result<Policy, String> {
    let home = own_host.unwrap_or(0);
    let mut policy = options.placement.clone();
    for (name, _) in &mut policy.on_hosts {
        *name = jobs_name(name, slots, home);
    }
    let pinned = policy.pins.iter().map(|pin| jobs_name(&pin.host, slots, home));
    let pinned: Vec<_> = pinned.map(|name| HostSlots { name, count: Some(1) }).collect();
    for demand in &mut *demands {
        demand.is_first = true;
        if pinned.is_empty() {
            // Some keepers may not have told of their hosts.
            demand.mapping = Mapping { usual: slots.any_shape(), ..Mapping::of(&policy) };
        } else {
            demand.hosts.clone_from(&pinned);
        }
    }
    if let Some(lists) = options.host_lists.as_ref().filter(|_| pinned.is_empty()) {
        let asked: Vec<_> = options.commands.iter().map(|command| command.processes).collect();
        tasks = lists.local_slots.or(tasks);
        lists.assign((demands, &asked), (slots, own_host), tasks)?;
    }
    if let ([command], [demand]) = (&options.commands[..], &mut demands[..])
        && command.processes == 0
    {
        set_turns((options.per_node, 0), &mut demand.hosts, slots);
        demand.sizes = vec![default_size(demand, slots, tasks)];
    }
    let ranks = demands.iter().map(|demand| u64::from(demand.sizes[0])).sum();
    for demand in &mut *demands {
        set_turns((options.per_node, ranks), &mut demand.hosts, slots);
    }

    // Commands on the same hosts go on where the one before has stopped.
    let are_alike = demands.iter().all(|d| d.hosts == demands[0].hosts && d.sizes.len() == 1);
    // But Open MPI starts to go round them afresh.
    let starts_afresh = |demand: &Demand| {
        options.dialect.is_some_and(Dialect::is_open_mpi)
            && matches!(demand.mapping.spread, Spread::Round(_))
    };
    for demand in demands.iter_mut().skip(1) {
        demand.continues = are_alike && !starts_afresh(demand);
    }
    Ok(policy)
}

/// What the job calls a host, which may be given by its place, as in `+n2`. An unknown one is kept.
fn jobs_name(name: &str, slots: &Slots, home: usize) -> String {
    let place = name.strip_prefix("+n").or(name.strip_prefix("+N")).and_then(|at| at.parse().ok());
    let placed = place.and_then(|place| slots.iter().nth(place)).map(|(host, _)| host);
    let found = slots.find(name).or(name.eq_ignore_ascii_case("localhost").then_some(home));
    placed.or(found.map(|host| slots.host(host))).map_or(name, |host| &host.name).into()
}

/// Says how many ranks each host takes in a turn, if the options do. The hosts of a heterogeneous
/// job are those of its first component, unless one round of them is too few for the `ranks`.
fn set_turns((count, ranks): (Option<u32>, u64), hosts: &mut Vec<HostSlots>, slots: &Slots) {
    let Some(count) = count else { return };
    if hosts.is_empty() {
        let component = slots.host(0).component;
        let first = slots.iter().filter(|(host, _)| host.component == component).count();
        let spans = ranks > first as u64 * u64::from(count);
        let own = slots.iter().filter(|(host, _)| spans || host.component == component);
        hosts.extend(own.map(|(host, _)| HostSlots { name: host.name.clone(), count: None }));
    }
    hosts.iter_mut().for_each(|host| host.count = Some(count));
}

/// What the mapping or the hosts that are named take, or else the job's tasks.
fn default_size(Demand { hosts, mapping, .. }: &Demand, slots: &Slots, tasks: Option<u32>) -> u32 {
    let find = |name: &str| slots.find(name).unwrap_or(0);
    let component = slots.host(0).component;
    let all = slots.iter().filter(|(host, _)| host.component == component);
    let hosts: Vec<_> = match &hosts[..] {
        [] => all.map(|(host, _)| (find(&host.name), None)).collect(),
        named => named.iter().map(|host| (find(&host.name), Some(host.count))).collect(),
    };
    let takes = |&(host, named): &(usize, Option<Option<u32>>)| match mapping.spread {
        Spread::Per(each, level) => each.saturating_mul(slots.count(host, level, mapping)),
        _ => named.flatten().unwrap_or(slots.host(host).slots).min(slots.capacity(host, mapping)),
    };
    let is_plain = hosts.iter().all(|(_, named)| named.is_none())
        && !matches!(mapping.spread, Spread::Per(..))
        && mapping.each.is_none();
    let total = || hosts.iter().map(takes).fold(0, u32::saturating_add);
    tasks.filter(|_| is_plain).unwrap_or_else(total).max(1)
}

//! `--dry-run`: where the ranks of the first world would run.

use super::{Place, RunSpec, first_world, job};
use crate::engine::binding::CoreRequest;
use crate::engine::placement::{Demand, Slots};
use crate::model::placement::{Level, describe, parts, read_lscpu};
use crate::model::{Allocation, Host, Oversubscribe, SpawnRequest, TaskNeeds, limits, shown};
use crate::os::{self, fd};
use std::collections::BTreeMap;

/// Names a file with the output of `lscpu --parse`. A dry run then takes every host for that one.
const TOPOLOGY: &str = "BROOD_TOPOLOGY";

/// Reads a file that the user has named.
pub fn read_text(name: &str) -> Result<String, String> {
    let bad = |why: &str| format!("cannot read {}: {why}", shown(name.as_bytes()));
    let text = os::read_users_file(name.as_ref()).map_err(|error| bad(&os::describe(&error)))?;
    let text = String::from_utf8(text).ok().filter(|text| !text.contains('\0'));
    text.ok_or_else(|| bad("it is not UTF-8 text: save it as UTF-8"))
}

pub fn show(
    options: &RunSpec,
    (request, demands): (SpawnRequest, Vec<Demand>),
) -> Result<u8, String> {
    let text = match job::variable(TOPOLOGY) {
        Some(file) => {
            let slots = pretend(options, &demands, &file)?;
            let oversubscribe = options.oversubscribe.or(options.placement.oversubscribe);
            rehearse(options, demands, (slots, Some(0)), None, oversubscribe.unwrap_or(true))
        }
        None => {
            let place = Place::enter(options, &request.name())?;
            let (home, tasks) = (place.slots.find(&place.host), place.tasks);
            let may_share = place.settings.oversubscribe == Oversubscribe::Yes;
            let slots = place.leave();
            rehearse(options, demands, (slots, home), tasks, may_share)
        }
    };
    let written = fd::write_all(std::io::stdout(), text?.as_bytes());
    written.map(|()| 0).map_err(|error| format!("cannot write: {}", os::describe(&error)))
}

/// The hosts that are named, or else this one, each with a slot for each task's cores.
fn pretend(options: &RunSpec, demands: &[Demand], file: &str) -> Result<Slots, String> {
    let cpus = read_lscpu(&read_text(file)?).map_err(|why| {
        format!("{TOPOLOGY}={file} is not valid: {why}. Make it with `lscpu --parse`")
    })?;
    let needs = TaskNeeds { cpus: options.cpus_per_task.unwrap_or(1), ..TaskNeeds::default() };
    let cores = parts(&cpus, Level::Core).len() as u32;
    let slots = (cpus.len() as u32 / needs.cpus).clamp(1, cores);
    let named = demands.iter().flat_map(|demand| &demand.hosts).map(|host| &host.name);
    let listed =
        options.host_lists.iter().flat_map(|lists| lists.own.iter().chain([&lists.shared]));
    let named = named.chain(listed.flatten().map(|host| &host.name));
    let mut names = Vec::new();
    for name in named.chain(options.placement.pins.iter().map(|pin| &pin.host)) {
        if !names.contains(name) && !name.starts_with(['+', '^']) {
            names.push(name.clone());
        }
    }
    names.extend(names.is_empty().then(os::hostname));
    let host = |name| Host { name, slots, component: None, cpus: cores, needs: needs.clone() };
    let hosts: Vec<_> = names.into_iter().map(host).collect();
    let count = hosts.len();
    let mut slots = Slots::new(Allocation { hosts, most_per_host: limits::FORKED_PER_NODE });
    (0..count).for_each(|host| slots.ledger(host).topology.clone_from(&cpus));
    Ok(slots)
}

/// A line for each rank.
fn rehearse(
    options: &RunSpec,
    mut demands: Vec<Demand>,
    (mut slots, home): (Slots, Option<usize>),
    tasks: Option<u32>,
    oversubscribe: bool,
) -> Result<String, String> {
    let policy = first_world::complete(options, &mut demands, (&slots, home), tasks)?;
    let held = slots
        .place(&demands, home.unwrap_or(0), oversubscribe)
        .map(|placed| slots.hold(&placed))?;
    let mut ranks_on: BTreeMap<usize, Vec<u32>> = BTreeMap::new();
    (0..).zip(&held.hosts).for_each(|(rank, &host)| ranks_on.entry(host).or_default().push(rank));
    let mut lines = BTreeMap::new();
    for (index, ranks) in ranks_on {
        let (host, pool) = (slots.host(index).clone(), slots.ledger(index).topology.clone());
        if pool.is_empty() && policy.binds() {
            return Err(format!("cannot tell the CPUs of {}: set {TOPOLOGY}", host.name));
        }
        let gpus = ranks.iter().map(|&rank| held.gpus[rank as usize].clone()).collect();
        let request = CoreRequest { policy: policy.on_host(&host.name, &ranks), gpus };
        let mut bindings = slots.ledger(index).take_cores(&pool, &host, &request)?;
        bindings.iter_mut().zip(request.gpus).for_each(|(binding, gpus)| binding.gpus = gpus);
        lines.extend(ranks.iter().copied().zip(describe(&host.name, &pool, &ranks, &bindings)));
    }
    Ok(lines.into_values().map(|line| line + "\n").collect())
}

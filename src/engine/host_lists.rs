//! What the hosts on `mpiexec`'s command line mean, once the job's are known.
//!
//! hydra goes round its list, and gives each entry its count of ranks in every round. To Open MPI a
//! list is a set of hosts with slots, which its programs use up.

use super::mapping::Spread;
use super::placement::{Demand, Slots};
use crate::model::placement::Level;
use crate::model::{HostSlots, limits};
use std::collections::HashMap;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostLists {
    /// Whether they are read as hydra's.
    pub takes_turns: bool,
    /// For the programs that have none of their own. Empty for the job's hosts.
    pub shared: Vec<Listed>,
    /// By program.
    pub own: Vec<Vec<Listed>>,
    /// What each of the job's hosts takes in a turn, in place of its slots.
    pub per_node: Option<u32>,
    /// Whether the launcher's own host is to have no ranks.
    pub avoids_home: bool,
    pub order: Order,
    /// Whether a count is cut down to the job's slots on its host.
    pub is_capped: bool,
    /// Whether ranks may not outnumber the slots that are listed.
    pub is_strict: bool,
    /// Outside a job, what this host takes if no count says.
    pub local_slots: Option<u32>,
    /// hydra's `-rankmap`: places in the shared list, each with the ranks that it takes in a turn.
    pub rank_map: Vec<(usize, u32)>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Listed {
    /// Also `+n2` for the job's third host, and `+e` for those that no earlier program has used. A
    /// host with `^` before it is left out.
    pub name: String,
    /// Absent for the job's slots there. With `+e`, how many hosts.
    pub count: Option<u32>,
    /// The most ranks that it may have in any case.
    pub most: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Order {
    #[default]
    AsListed,
    AsInJob,
    FewestFirst,
    MostFirst,
}

/// A host by the job's name for it. An unknown one keeps its name, and placement refuses that.
#[derive(Clone)]
struct Entry {
    name: String,
    count: u32,
    most: u32,
}

struct Assignment<'a> {
    lists: &'a HostLists,
    slots: &'a Slots,
    /// Absent if the launcher's host is not the job's.
    home: Option<usize>,
    /// Whether the job's hosts are those of all its components, and not only of the first.
    spans: bool,
    /// The ranks that earlier programs have on each host.
    used: HashMap<String, u32>,
}

impl HostLists {
    /// Gives each program its hosts, and a size if it has `asked` for 0. Programs that may run
    /// anywhere are given no hosts, so that they go where the job has room. `tasks` are the job's.
    pub fn assign(
        &self,
        (demands, asked): (&mut [Demand], &[i64]),
        (slots, home): (&Slots, Option<usize>),
        tasks: Option<u32>,
    ) -> Result<(), String> {
        let mut work = Assignment { lists: self, slots, home, spans: false, used: HashMap::new() };
        let mut shared = work.entries(&self.shared)?;
        if !self.rank_map.is_empty() {
            let entry = |&(place, count): &(usize, u32)| {
                let missing = || format!("-rankmap needs {} hosts: name as many", place + 1);
                Ok::<_, String>(Entry { count, ..shared.get(place).ok_or_else(missing)?.clone() })
            };
            shared = self.rank_map.iter().map(entry).collect::<Result<_, _>>()?;
        }
        let is_anywhere = self.shared.is_empty()
            && self.rank_map.is_empty()
            && self.own.iter().all(Vec::is_empty)
            && !self.avoids_home
            && matches!(self.order, Order::AsListed | Order::AsInJob);
        let goes_round =
            |demand: &Demand| self.takes_turns && demand.mapping.spread == Spread::Fill;

        let is_alone = demands.len() == 1;
        for (index, demand) in demands.iter_mut().enumerate().filter(|(at, _)| asked[*at] == 0) {
            let own = self.own.get(index).filter(|own| !own.is_empty());
            let size = match own {
                Some(own) => total(&work.entries(own)?),
                None if is_anywhere && self.per_node.is_none() => tasks.unwrap_or(total(&shared)),
                None => total(&shared),
            };
            if self.takes_turns || is_alone {
                demand.sizes = vec![size.max(1)];
            }
        }
        let ranks: u64 = demands.iter().map(|demand| u64::from(largest(demand))).sum();
        if ranks > limits::SPAWN_PROCESSES.into() {
            let most = limits::SPAWN_PROCESSES;
            return Err(format!("{ranks} processes is an impossible size: ask for 1 to {most}"));
        }
        if is_anywhere && ranks > total(&shared).into() {
            work.spans = true;
            shared = work.entries(&self.shared)?;
        }
        if is_anywhere && (ranks <= total(&shared).into() || !demands.iter().all(goes_round)) {
            for demand in demands.iter_mut().filter(|demand| goes_round(demand)) {
                let per_node = self.per_node.map(|count| Spread::Per(count, Level::Node));
                demand.mapping.spread = per_node.unwrap_or(Spread::Fill);
            }
            return Ok(());
        }

        let mut turn = 0;
        for (index, demand) in demands.iter_mut().enumerate() {
            let own = self.own.get(index).filter(|own| !own.is_empty());
            let mut entries = own.map_or_else(|| Ok(shared.clone()), |own| work.entries(own))?;
            if goes_round(demand) {
                let start = if own.is_some() { 0 } else { turn };
                turn += if own.is_some() { 0 } else { largest(demand) };
                entries = turns(&entries, start, largest(demand));
            } else if demand.mapping.spread == Spread::Fill {
                entries = work.fill(work.merged(entries), demand, asked[index] == 0 && is_alone)?;
            } else {
                entries = work.merged(entries);
            }
            for entry in &entries {
                let used = work.used.entry(entry.name.clone()).or_default();
                *used = used.saturating_add(entry.count);
            }
            let host = |Entry { name, count, .. }| HostSlots { name, count: Some(count) };
            demand.hosts = entries.into_iter().filter(|it| it.count > 0).map(host).collect();
        }
        Ok(())
    }
}

fn largest(demand: &Demand) -> u32 {
    demand.sizes.last().copied().unwrap_or(0)
}

fn total(entries: &[Entry]) -> u32 {
    entries.iter().map(|entry| entry.count).fold(0, u32::saturating_add)
}

/// The hosts of `size` ranks that go round a list, after `start` others have.
fn turns(entries: &[Entry], start: u32, mut size: u32) -> Vec<Entry> {
    let (mut skipped, mut taken) = (start % total(entries), Vec::new());
    for entry in entries.iter().cycle() {
        let count = entry.count.saturating_sub(skipped).min(size);
        skipped = skipped.saturating_sub(entry.count);
        size -= count;
        taken.push(Entry { count, ..entry.clone() });
        if size == 0 {
            break;
        }
    }
    taken
}

impl Assignment<'_> {
    fn find(&self, name: &str) -> Option<usize> {
        let place = name.strip_prefix("+n").and_then(|place| place.parse().ok());
        let placed = place.and_then(|place| self.slots.iter().nth(place));
        let name = placed.map_or(name, |(host, _)| &host.name);
        let is_local = name.eq_ignore_ascii_case("localhost");
        self.slots.find(name).or(is_local.then_some(self.home.unwrap_or(0)))
    }

    fn entry(&self, name: &str, count: Option<u32>, most: Option<u32>) -> Entry {
        let host = self.find(name).map(|host| self.slots.host(host));
        let slots = self.lists.local_slots.or(host.map(|host| host.slots)).unwrap_or(1).max(1);
        let name = host.map_or(name, |host| &host.name).into();
        Entry { name, count: count.unwrap_or(slots), most: most.unwrap_or(u32::MAX) }
    }

    /// At least one, and each with a count of 1 or more.
    fn entries(&self, list: &[Listed]) -> Result<Vec<Entry>, String> {
        let component = self.slots.host(0).component;
        let of_job = || {
            let hosts =
                self.slots.iter().filter(|(host, _)| self.spans || host.component == component);
            hosts.map(|(host, _)| self.entry(&host.name, self.lists.per_node, None))
        };
        let (mut entries, mut left_out) = (Vec::new(), Vec::new());
        for Listed { name, count, most } in list {
            if let Some(name) = name.strip_prefix('^') {
                left_out.push(self.entry(name, None, None).name);
            } else if name == "+e" {
                let empty = of_job().filter(|entry| !self.used.contains_key(&entry.name));
                entries.extend(empty.take(count.map_or(usize::MAX, |count| count as usize)));
            } else {
                entries.push(self.entry(name, *count, *most));
            }
        }
        if left_out.len() == list.len() {
            entries.extend(of_job());
        }
        let avoided = self.home.filter(|_| self.lists.avoids_home);
        left_out.extend(avoided.map(|home| self.slots.host(home).name.clone()));
        entries.retain(|entry| !left_out.contains(&entry.name));
        match self.lists.order {
            Order::AsListed => {}
            Order::AsInJob => entries.sort_by_key(|it| self.find(&it.name).unwrap_or(usize::MAX)),
            Order::FewestFirst => entries.sort_by_key(|entry| entry.count),
            Order::MostFirst => entries.sort_by_key(|entry| std::cmp::Reverse(entry.count)),
        }
        if entries.is_empty() {
            return Err(
                "the options leave no host for the ranks: name more, or leave out fewer".into()
            );
        }
        Ok(entries)
    }

    /// Each host once, with all its slots.
    fn merged(&self, entries: Vec<Entry>) -> Vec<Entry> {
        let (mut places, mut hosts) = (HashMap::new(), Vec::<Entry>::new());
        for entry in entries {
            let place = *places.entry(entry.name.clone()).or_insert(hosts.len());
            match hosts.get_mut(place) {
                Some(host) => host.count = host.count.saturating_add(entry.count),
                None => hosts.push(entry),
            }
        }
        for host in hosts.iter_mut().filter(|_| self.lists.is_capped) {
            host.count = host.count.min(self.entry(&host.name, None, None).count);
        }
        hosts
    }

    /// Fills each host's free slots in turn, and shares any further ranks out evenly. With
    /// `takes_all`, there are as many ranks as slots.
    fn fill(
        &self,
        mut hosts: Vec<Entry>,
        demand: &mut Demand,
        takes_all: bool,
    ) -> Result<Vec<Entry>, String> {
        for host in &mut hosts {
            let used = self.used.get(&host.name).copied().unwrap_or(0);
            let cores = self.find(&host.name).map(|at| self.slots.capacity(at, &demand.mapping));
            host.most = host.most.saturating_sub(used);
            host.count =
                host.count.min(cores.unwrap_or(u32::MAX)).saturating_sub(used).min(host.most);
        }
        let free = total(&hosts);
        if takes_all {
            demand.sizes = vec![free.max(1)];
        }
        let fits =
            demand.sizes.iter().copied().rfind(|&size| size <= free || !self.lists.is_strict);
        let size = fits.ok_or_else(|| {
            format!(
                "{} processes need more than the {free} slots of their hosts, and oversubscription \
                 is off: list more slots, or give --oversubscribe",
                demand.sizes[0]
            )
        })?;
        demand.sizes = vec![size];
        let mut left = size;
        for host in &mut hosts {
            host.count = host.count.min(left);
            left -= host.count;
        }
        while left > 0 {
            let before = left;
            for host in hosts.iter_mut().filter(|host| host.count < host.most).take(left as usize) {
                host.count += 1;
                left -= 1;
            }
            if left == before {
                let most = size - left;
                return Err(format!(
                    "{size} processes are more than the {most} that max_slots allows on their \
                     hosts: raise that, or ask for fewer"
                ));
            }
        }
        Ok(hosts)
    }
}

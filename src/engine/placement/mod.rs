//! Where processes go: free slots first, then the least loaded nodes.

mod attempt;
mod neighbours;

use super::binding::Ledger;
use super::launch::{Components, Launch};
use super::mapping::{self, Mapping, Spread};
use crate::model::placement::{Level, Parts, Shape};
use crate::model::{Allocation, Binding, Command, Host, HostSlots, Proc, Programs, SpawnRequest};
use crate::model::{GpuRule, Share, TaskNeeds, shown, soft_sizes};
use attempt::{Attempt, Candidate};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashMap, HashSet};

/// What one command asks for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Demand {
    /// The sizes that will do, ascending.
    pub sizes: Vec<u32>,
    /// Empty for anywhere.
    pub hosts: Vec<HostSlots>,
    pub mapping: Mapping,
    /// Whether it goes on where the command before it has stopped. Both have one size, and the same hosts.
    pub continues: bool,
    /// Whether it is of a run's first world. That stays on one host where it fits, and has GPUs as
    /// the tasks of a step would.
    pub is_first: bool,
}

impl Demand {
    /// For a command of a request that has been checked. `usual` is as in [`Mapping`].
    pub fn new(
        command: &Command,
        hosts: Vec<HostSlots>,
        usual: Option<Shape>,
    ) -> Result<Self, String> {
        let most = command.processes as u32;
        let sizes = command.info("soft").map_or(Ok(vec![most]), |soft| soft_sizes(soft, most))?;
        let mapping = Mapping { usual, ..Mapping::of(&mapping::policy(command)) };
        Ok(Self { sizes, hosts, mapping, ..Self::default() })
    }
}

/// The allocation, and how many of the family's ranks are on each of its hosts.
pub struct Slots {
    allocation: Allocation,
    load: Vec<u32>,
    /// For the hosts where any rank has run.
    ledgers: HashMap<usize, Ledger>,
    by_name: HashMap<String, usize>,
    /// The hosts that the job no longer has. They keep their indices.
    left: HashSet<usize>,
    /// Those that seem to be down, though the job still has them.
    doubted: HashSet<usize>,
    /// False while the hosts are only those of the first world.
    known: bool,
    /// The hosts whose load or ledger the pool has yet to be told of.
    changed: HashSet<usize>,
    /// How many slots the job's other families had on each host, when that was last seen.
    neighbours: HashMap<usize, u32>,
    has_named_gpus: bool,
    /// What each rank of a run is to have to itself.
    each: Option<Parts>,
}

/// Where a spawn goes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    /// The processes of each command.
    pub counts: Vec<u32>,
    /// The host of each rank; empty to let the launcher choose.
    pub hosts: Vec<usize>,
    /// As in [`Demand`].
    pub is_first: bool,
}

/// The host and the GPUs of each rank of a spawn, until its world takes them over.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Held {
    pub hosts: Vec<usize>,
    pub gpus: Vec<Vec<u32>>,
}

impl Slots {
    pub fn new(allocation: Allocation) -> Self {
        let names = allocation.hosts.iter().map(|host| host.name.to_ascii_lowercase());
        Self {
            by_name: names.zip(0..).collect(),
            load: vec![0; allocation.hosts.len()],
            ledgers: HashMap::new(),
            allocation,
            left: HashSet::new(),
            doubted: HashSet::new(),
            known: true,
            changed: HashSet::new(),
            neighbours: HashMap::new(),
            has_named_gpus: false,
            each: None,
        }
    }

    /// For a job whose hosts could not be read. No spawn is placed until [`Slots::follow`].
    pub fn guessed(allocation: Allocation) -> Self {
        Self { known: false, ..Self::new(allocation) }
    }

    /// For a launch from outside any family, where the job's hosts and their load are unknown. The
    /// hosts that it names stand for them. If it names none, the launcher chooses.
    pub fn of_named(demands: &[Demand]) -> Self {
        let (mut hosts, mut seen) = (Vec::new(), HashSet::new());
        for HostSlots { name, .. } in demands.iter().flat_map(|demand| &demand.hosts) {
            if seen.insert(name.to_ascii_lowercase()) {
                hosts.push(Host { name: name.clone(), slots: 1, ..Host::default() });
            }
        }
        Self::new(Allocation { hosts, most_per_host: u32::MAX })
    }

    pub fn set_needs(&mut self, needs: impl Fn(&str) -> TaskNeeds) {
        self.allocation.hosts.iter_mut().for_each(|host| host.needs = needs(&host.name));
    }

    pub fn are_known(&self) -> bool {
        self.known
    }

    /// Takes the hosts that the job has now.
    pub fn follow(&mut self, hosts: Vec<Host>) {
        self.left = (0..self.load.len()).collect();
        for host in hosts {
            let index = self.find(&host.name).unwrap_or(self.load.len());
            self.left.remove(&index);
            if index == self.load.len() {
                self.alias(index, &host.name);
                self.load.push(0);
                self.allocation.hosts.push(host);
            } else if !self.known {
                self.allocation.hosts[index] = host;
            }
        }
        self.known = true;
    }

    pub fn has_left(&self, host: usize) -> bool {
        self.left.contains(&host)
    }

    /// A host in doubt gets ranks only if it is named, or if there is no other.
    pub fn set_doubted(&mut self, host: usize, doubted: bool) {
        _ = if doubted { self.doubted.insert(host) } else { self.doubted.remove(&host) };
    }

    /// Whether a host has more ranks than the job has CPUs there.
    pub fn is_oversubscribed(&self, host: usize) -> bool {
        let load = self.load[host] + self.neighbours.get(&host).copied().unwrap_or(0);
        self.known && load > self.host(host).slots.max(self.host(host).cpus)
    }

    pub fn total(&self) -> u32 {
        self.iter().map(|(host, _)| host.slots).sum()
    }

    /// The slots that are free, on hosts that are not doubted.
    pub fn free(&self) -> u32 {
        let usable = self.present().filter(|host| !self.doubted.contains(host));
        let free = usable.map(|host| self.host(host).slots.saturating_sub(self.load[host]));
        free.fold(0, u32::saturating_add)
    }

    pub fn host(&self, index: usize) -> &Host {
        &self.allocation.hosts[index]
    }

    /// Each host that the job still has, with its load.
    pub fn iter(&self) -> impl Iterator<Item = (&Host, u32)> {
        self.present().map(|index| (self.host(index), self.load[index]))
    }

    fn present(&self) -> impl Iterator<Item = usize> {
        (0..self.load.len()).filter(|&index| !self.has_left(index))
    }

    /// Finds a host by Slurm's name for it or by its own, with or without a domain.
    pub fn find(&self, name: &str) -> Option<usize> {
        let name = name.to_ascii_lowercase();
        self.by_name.get(&name).or_else(|| self.by_name.get(name.split('.').next()?)).copied()
    }

    /// Lets a host be named as it names itself, which is what `MPI_Get_processor_name` gives.
    pub fn alias(&mut self, index: usize, hostname: &str) {
        self.by_name.entry(hostname.to_ascii_lowercase()).or_insert(index);
    }

    pub fn take(&mut self, host: usize, count: u32) {
        self.load[host] += count;
        self.changed.insert(host);
    }

    pub fn give_back(&mut self, host: usize, count: u32) {
        self.load[host] -= count;
        self.changed.insert(host);
    }

    pub fn ledger(&mut self, host: usize) -> &mut Ledger {
        self.changed.insert(host);
        self.ledgers.entry(host).or_default()
    }

    /// Takes a slot, and any GPUs, for each process that has been placed.
    pub fn hold(&mut self, placement: &Placement) -> Held {
        let mut ranks_on: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
        for (rank, &host) in placement.hosts.iter().enumerate() {
            self.take(host, 1);
            ranks_on.entry(host).or_default().push(rank);
        }
        let mut gpus = vec![Vec::new(); placement.hosts.len()];
        for (host, ranks) in ranks_on {
            let Some(ledger) = self.ledgers.get_mut(&host) else { continue };
            let rule = &self.allocation.hosts[host].needs.gpus;
            let taken = ledger.take_gpus(rule, ranks.len(), placement.is_first);
            ranks.into_iter().zip(taken).for_each(|(rank, taken)| gpus[rank] = taken);
        }
        Held { hosts: placement.hosts.clone(), gpus }
    }

    pub fn release(&mut self, held: &Held) {
        for (&host, gpus) in held.hosts.iter().zip(&held.gpus) {
            self.give_back(host, 1);
            if let Some(ledger) = self.ledgers.get_mut(&host) {
                ledger.give_back(&Binding { gpus: gpus.clone(), ..Binding::default() });
            }
        }
    }

    /// What the launcher needs to start a request that has been placed, but for its GPUs.
    pub fn launch(&self, request: &SpawnRequest, at: &Placement, parent: Option<Proc>) -> Launch {
        let hosts = || at.hosts.iter().map(|&host| self.host(host));
        let in_component = |host: &Host| host.component.map(|index| (host.name.clone(), index));
        Launch {
            name: request.name(),
            counts: at.counts.clone(),
            hosts: hosts().map(|host| host.name.clone()).collect(),
            components: Components(hosts().filter_map(in_component).collect()),
            gpus: Vec::new(),
            environment: request.environment.clone(),
            programs: Programs::new(request, &at.counts, parent),
            continues: false,
            needs_topology: false,
        }
    }

    /// What the first host that has told is made of.
    pub fn any_shape(&self) -> Option<Shape> {
        self.present().find_map(|host| Shape::of(&self.ledgers.get(&host)?.topology))
    }

    /// How many parts of a level the job has on a host.
    pub fn count(&self, host: usize, level: Level, mapping: &Mapping) -> u32 {
        self.known_count(host, level, mapping).unwrap_or(1)
    }

    fn known_count(&self, host: usize, level: Level, mapping: &Mapping) -> Option<u32> {
        let cpus = self.ledgers.get(&host).map_or(&[][..], |ledger| &ledger.topology);
        let own = cpus.iter().map(|cpu| cpu.part(level)).collect::<HashSet<_>>().len() as u32;
        (own > 0).then_some(own).or(mapping.usual.map(|shape| shape.count(level)))
    }

    /// How many ranks a host has the cores for, if each needs some to itself.
    pub fn capacity(&self, host: usize, mapping: &Mapping) -> u32 {
        let fit = |Parts { level, count }| Some(self.known_count(host, level, mapping)? / count);
        mapping.each.and_then(fit).unwrap_or(u32::MAX)
    }

    /// The hosts that lack the GPUs which their rule gives ranks, though others have some.
    fn without_gpus(&self) -> HashSet<usize> {
        let has_some = |host| self.ledgers.get(&host).is_some_and(|it| !it.gpu_pool.is_empty());
        let any = self.ledgers.keys().copied().any(has_some);
        let lacks = |&host: &usize| {
            any && self.host(host).needs.gpus != GpuRule::Shared(Share::All) && !has_some(host)
        };
        self.present().filter(lacks).collect()
    }

    /// `home` is the parent's host.
    pub fn place(
        &self,
        demands: &[Demand],
        home: usize,
        oversubscribe: bool,
    ) -> Result<Placement, String> {
        if self.load.is_empty() {
            let largest = demands.iter().filter_map(|demand| demand.sizes.last().copied());
            return Ok(Placement { counts: largest.collect(), ..Placement::default() });
        }
        if demands.iter().any(|demand| demand.continues) {
            let counts = demands.iter().map(|demand| demand.sizes[0]).collect();
            let join = |run: &[Demand]| Demand {
                sizes: vec![run.iter().map(|demand| demand.sizes[0]).sum()],
                continues: false,
                ..run[0].clone()
            };
            let joined: Vec<_> = demands.chunk_by(|_, next| next.continues).map(join).collect();
            return Ok(Placement { counts, ..self.place(&joined, home, oversubscribe)? });
        }
        let named: Vec<_> = demands
            .iter()
            .map(|demand| self.resolve(&demand.hosts, home))
            .collect::<Result<_, _>>()?;
        // A step lies within one component of a heterogeneous job. A run's first world is forked.
        let is_first = demands.iter().any(|demand| demand.is_first);
        let first = named.iter().flatten().next().map_or(home, |&(host, _)| host);
        let component = self.host(first).component;
        let inside = |&host: &usize| self.host(host).component == component;
        if let Some(other) = named.iter().flatten().map(|&(host, _)| host).find(|h| !inside(h))
            && !is_first
        {
            let (first, other) = (&self.host(first).name, &self.host(other).name);
            return Err(format!(
                "hosts {first} and {other} are in different components of the job: \
                 spawn on each apart"
            ));
        }
        let lacking = self.without_gpus();
        if let Some(&(host, _)) = named.iter().flatten().find(|(host, _)| lacking.contains(host)) {
            return Err(format!(
                "the job has no GPUs on host {}, and each rank is to have some: name other hosts",
                self.host(host).name
            ));
        }
        let usable = || self.present().filter(|host| !lacking.contains(host));
        let room: u64 = usable().filter(inside).map(|host| u64::from(self.host(host).slots)).sum();
        let spans = is_first && demands.iter().map(|it| u64::from(it.sizes[0])).sum::<u64>() > room;
        let usable = usable().filter(|host| spans || inside(host));
        let mut anywhere: Vec<_> = usable.map(|host| (host, None)).collect();
        if anywhere.iter().any(|(host, _)| !self.doubted.contains(host)) {
            anywhere.retain(|(host, _)| !self.doubted.contains(host));
        }
        let mut attempt = Attempt::new(self, oversubscribe, is_first);
        if let [demand] = demands
            && is_first
            && demand.hosts.is_empty()
            && let Some(host) = attempt.one_host(demand, &anywhere, home)
        {
            anywhere = vec![(host, None)];
        }

        // Commands that name their hosts go first, so that the others cannot take their room.
        // Each gets its least size before any `soft` one grows.
        let mut order: Vec<_> = (0..demands.len()).collect();
        order.sort_by_key(|&index| named[index].is_empty());
        let hosts = |index: usize| if named[index].is_empty() { &anywhere } else { &named[index] };
        let mut placed = vec![Vec::new(); demands.len()];
        for &index in &order {
            let least = demands[index].sizes[0];
            attempt.grow(&mut placed[index], least, hosts(index), demands[index].mapping);
            if placed[index].len() < least as usize {
                return Err(attempt.no_room(least, placed[index].len(), hosts(index)));
            }
        }
        for &index in order.iter().filter(|&&index| demands[index].sizes.len() > 1) {
            let (sizes, placed) = (&demands[index].sizes, &mut placed[index]);
            attempt.grow(placed, sizes[sizes.len() - 1], hosts(index), demands[index].mapping);
            let fits = sizes[sizes.partition_point(|&size| size as usize <= placed.len()) - 1];
            placed.drain(fits as usize..).for_each(|host| attempt.take_back(host));
        }
        for (index, placed) in placed.iter_mut().enumerate() {
            let mapping = &demands[index].mapping;
            let is_filled = named[index].is_empty() && !matches!(mapping.spread, Spread::Round(_));
            if let Some(order) = mapping.order.or(is_filled.then_some(Spread::Fill)) {
                self.number(placed, hosts(index), order, mapping);
            }
        }
        let counts = placed.iter().map(|hosts| hosts.len() as u32).collect();
        Ok(Placement { counts, hosts: placed.concat(), is_first })
    }

    /// Puts processes in the order of their ranks.
    fn number(
        &self,
        placed: &mut Vec<usize>,
        hosts: &[Candidate],
        order: Spread,
        mapping: &Mapping,
    ) {
        let places: HashMap<_, _> =
            hosts.iter().enumerate().rev().map(|(at, h)| (h.0, at)).collect();
        let each_turn = |host| match order {
            Spread::Round(level) => self.count(host, level, mapping),
            _ => u32::MAX,
        };
        let mut seen = HashMap::new();
        let turn = |&host: &usize| {
            let (count, each_turn) = seen.entry(host).or_insert_with(|| (0, each_turn(host)));
            *count += 1;
            ((*count - 1) / *each_turn, places[&host], host)
        };
        let mut turns: Vec<_> = placed.iter().map(turn).collect();
        turns.sort_unstable();
        *placed = turns.into_iter().map(|(_, _, host)| host).collect();
    }

    fn resolve(&self, hosts: &[HostSlots], home: usize) -> Result<Vec<Candidate>, String> {
        let resolve = |HostSlots { name, count }: &HostSlots| {
            let local = name.eq_ignore_ascii_case("localhost").then_some(home);
            let found = self.find(name).or(local).filter(|&host| !self.has_left(host));
            found.map(|host| (host, *count)).ok_or_else(|| {
                let mut known: Vec<_> = self.iter().take(9).map(|(h, _)| h.name.as_str()).collect();
                known.iter_mut().skip(8).for_each(|name| *name = "...");
                let (name, known) = (shown(name.as_bytes()), known.join(", "));
                format!("host {name} is not in the job's allocation: name one of {known}")
            })
        };
        hosts.iter().map(resolve).collect()
    }
}

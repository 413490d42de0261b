//! Where spawned processes go: free slots first, then the least loaded nodes. They are not queued
//! for room, since the parent that holds the room may be waiting for its children.

use super::binding::Ledger;
use super::launch::Launch;
use super::mapping::Mapping;
use crate::model::{Allocation, Binding, Command, Host, HostSlots, Proc, Programs, SpawnRequest};
use crate::model::{TaskNeeds, shown, soft_sizes};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap, HashSet};

/// What one command asks for.
#[derive(Clone, Debug, PartialEq)]
pub struct Demand {
    /// The sizes that will do, ascending.
    pub sizes: Vec<u32>,
    /// Empty for anywhere.
    pub hosts: Vec<HostSlots>,
    pub mapping: Mapping,
    /// Whether it goes on where the command before it has stopped. Both have one size, and the same hosts.
    pub continues: bool,
}

impl Demand {
    /// For a command of a request that has been checked.
    pub fn new(command: &Command, hosts: Vec<HostSlots>) -> Result<Self, String> {
        let most = command.processes as u32;
        let sizes = command.info("soft").map_or(Ok(vec![most]), |soft| soft_sizes(soft, most))?;
        Ok(Self {
            sizes,
            hosts,
            mapping: Mapping::of(command).unwrap_or_default(),
            continues: false,
        })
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
}

/// Where a spawn goes.
#[derive(Debug, PartialEq)]
pub struct Placement {
    /// The processes of each command.
    pub counts: Vec<u32>,
    /// The host of each rank; empty to let the launcher choose.
    pub hosts: Vec<usize>,
}

/// The host and the GPUs of each rank of a spawn, until its world takes them over.
#[derive(Default)]
pub struct Held {
    pub hosts: Vec<usize>,
    pub gpus: Vec<Vec<u32>>,
}

/// One spawn while it is being placed.
struct Attempt<'a> {
    slots: &'a Slots,
    added: HashMap<usize, u32>,
    oversubscribe: bool,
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

    /// Whether a host has more of the family's ranks than the job has CPUs there.
    pub fn is_oversubscribed(&self, host: usize) -> bool {
        self.known && self.load[host] > self.host(host).slots.max(self.host(host).cpus)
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
    }

    pub fn give_back(&mut self, host: usize, count: u32) {
        self.load[host] -= count;
    }

    pub fn ledger(&mut self, host: usize) -> &mut Ledger {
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
            let taken = ledger.take_gpus(&self.allocation.hosts[host].needs.gpus, ranks.len());
            ranks.into_iter().zip(taken).for_each(|(rank, taken)| gpus[rank] = taken);
        }
        Held { hosts: placement.hosts.clone(), gpus }
    }

    /// The GPUs that Slurm would give the tasks of a step on these hosts.
    pub fn gpus_of_step(&mut self, hosts: &[usize]) -> Vec<Vec<u32>> {
        let mut tasks_on = HashMap::new();
        let gpus = hosts.iter().map(|&host| {
            let task = tasks_on.entry(host).and_modify(|task| *task += 1).or_insert(0);
            let pool = self.ledger(host).gpu_pool.clone();
            self.host(host).needs.gpus.apply(*task, &pool)
        });
        gpus.collect()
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
        Launch {
            name: request.name(),
            counts: at.counts.clone(),
            hosts: at.hosts.iter().map(|&host| self.host(host).name.clone()).collect(),
            component: at.hosts.first().and_then(|&host| self.host(host).component),
            gpus: Vec::new(),
            environment: request.environment.clone(),
            programs: Programs::new(request, &at.counts, parent),
            continues: false,
        }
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
            return Ok(Placement { counts: largest.collect(), hosts: Vec::new() });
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
        // A step lies within one component of a heterogeneous job.
        let first = named.iter().flatten().next().map_or(home, |&(host, _)| host);
        let component = self.host(first).component;
        let inside = |&host: &usize| self.host(host).component == component;
        if let Some(other) = named.iter().flatten().map(|&(host, _)| host).find(|h| !inside(h)) {
            let (first, other) = (&self.host(first).name, &self.host(other).name);
            return Err(format!(
                "hosts {first} and {other} are in different components of the job: \
                 spawn on each apart"
            ));
        }
        let mut anywhere: Vec<_> = self.present().filter(inside).map(|h| (h, None)).collect();
        if anywhere.iter().any(|(host, _)| !self.doubted.contains(host)) {
            anywhere.retain(|(host, _)| !self.doubted.contains(host));
        }

        // Commands that name their hosts go first, so that the others cannot take their room.
        // Each gets its least size before any `soft` one grows.
        let mut order: Vec<_> = (0..demands.len()).collect();
        order.sort_by_key(|&index| named[index].is_empty());
        let hosts = |index: usize| if named[index].is_empty() { &anywhere } else { &named[index] };
        let mut attempt = Attempt { slots: self, added: HashMap::new(), oversubscribe };
        let mut placed = vec![Vec::new(); demands.len()];
        for &index in &order {
            let least = demands[index].sizes[0];
            attempt.grow(&mut placed[index], least, hosts(index), demands[index].mapping);
            if placed[index].len() < least as usize {
                return Err(attempt.no_room(least, placed[index].len()));
            }
        }
        for &index in order.iter().filter(|&&index| demands[index].sizes.len() > 1) {
            let (sizes, placed) = (&demands[index].sizes, &mut placed[index]);
            attempt.grow(placed, sizes[sizes.len() - 1], hosts(index), demands[index].mapping);
            let fits = sizes[sizes.partition_point(|&size| size as usize <= placed.len()) - 1];
            for host in placed.drain(fits as usize..) {
                attempt.added.entry(host).and_modify(|added| *added -= 1);
            }
        }
        for (index, placed) in placed.iter_mut().enumerate() {
            if named[index].is_empty() && demands[index].mapping != Mapping::Node {
                placed.sort_unstable();
            }
        }
        let counts = placed.iter().map(|hosts| hosts.len() as u32).collect();
        Ok(Placement { counts, hosts: placed.concat() })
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

/// A host, and how many processes it takes in a turn, if the user said.
type Candidate = (usize, Option<u32>);

impl Attempt<'_> {
    fn added(&self, host: usize) -> u32 {
        self.added.get(&host).copied().unwrap_or(0)
    }

    fn load(&self, host: usize) -> u32 {
        self.slots.load[host] + self.added(host)
    }

    /// Puts one more process on a host, if it has room.
    fn add(&mut self, host: usize, placed: &mut Vec<usize>, overfill: bool) -> bool {
        let room = self.added(host) < self.slots.allocation.most_per_host
            && (overfill || self.load(host) < self.slots.host(host).slots);
        if room {
            *self.added.entry(host).or_default() += 1;
            placed.push(host);
        }
        room
    }

    /// Adds the processes that a mapping has a place for.
    fn spread(
        &mut self,
        placed: &mut Vec<usize>,
        size: usize,
        hosts: &[Candidate],
        mapping: Mapping,
    ) {
        let mut own: HashMap<usize, u32> = HashMap::new();
        placed.iter().for_each(|&host| *own.entry(host).or_default() += 1);
        let mut open: Vec<_> = hosts.iter().map(|&(host, _)| host).collect();
        match mapping {
            Mapping::Slot => {}
            Mapping::Node => {
                open.sort_by_key(|host| own.get(host));
                while !open.is_empty() {
                    open.retain(|&host| placed.len() < size && self.add(host, placed, false));
                }
            }
            Mapping::PerNode(count) => {
                for host in open {
                    let own = own.entry(host).or_default();
                    while *own < count
                        && placed.len() < size
                        && self.add(host, placed, self.oversubscribe)
                    {
                        *own += 1;
                    }
                }
            }
        }
    }

    /// Adds processes until there are `size`, or no more fit.
    fn grow(&mut self, placed: &mut Vec<usize>, size: u32, hosts: &[Candidate], mapping: Mapping) {
        let size = size as usize;
        self.spread(placed, size, hosts, mapping);
        let mut seen = HashSet::new();
        // Counts, or a host named twice, spell the layout out: it is followed, round and round.
        if hosts.iter().any(|&(host, count)| count.is_some() || !seen.insert(host)) {
            let turn =
                hosts.iter().flat_map(|&(h, n)| std::iter::repeat_n(h, n.unwrap_or(1) as usize));
            for host in turn.cycle().skip(placed.len()) {
                if placed.len() == size || !self.add(host, placed, self.oversubscribe) {
                    return;
                }
            }
        }
        for &(host, _) in hosts {
            while placed.len() < size && self.add(host, placed, false) {}
        }
        if !self.oversubscribe || placed.len() == size {
            return;
        }
        let rank = |this: &Self, turn: usize| {
            let host = hosts[turn].0;
            let slots = this.slots.host(host).slots.max(1);
            Reverse(((u64::from(this.load(host)) << 20) / u64::from(slots), turn))
        };
        let mut lightest: BinaryHeap<_> = (0..hosts.len()).map(|turn| rank(self, turn)).collect();
        while let Some(Reverse((_, turn))) = lightest.pop().filter(|_| placed.len() < size) {
            if self.add(hosts[turn].0, placed, true) {
                lightest.push(rank(self, turn));
            }
        }
    }

    fn no_room(&self, wanted: u32, fit: usize) -> String {
        if self.oversubscribe {
            let most = self.slots.allocation.most_per_host;
            return format!(
                "{wanted} processes is an impossible size: only {fit} fit, since a node takes \
                 {most} of one world (under srun, MaxTasksPerNode). Ask for fewer, or for more nodes"
            );
        }
        format!(
            "{wanted} processes need more than the {fit} free slots, and oversubscription is \
             off: allocate more tasks, or set BROOD_OVERSUBSCRIBE=1"
        )
    }
}

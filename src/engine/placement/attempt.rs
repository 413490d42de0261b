//! One spawn while it is being placed.

use super::{Demand, Slots};
use crate::engine::mapping::{Mapping, Spread};
use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};

/// A host, and how many processes it takes in a turn, if the user said.
pub type Candidate = (usize, Option<u32>);

pub struct Attempt<'a> {
    slots: &'a Slots,
    added: HashMap<usize, u32>,
    /// How many processes each host has free slots, cores and GPUs for, as far as that is needed.
    rooms: HashMap<usize, u32>,
    /// That of the command which is being placed.
    mapping: Mapping,
    oversubscribe: bool,
    is_first: bool,
}

impl<'a> Attempt<'a> {
    pub fn new(slots: &'a Slots, oversubscribe: bool, is_first: bool) -> Self {
        let (added, rooms, mapping) = Default::default();
        Self { slots, added, rooms, mapping, oversubscribe, is_first }
    }

    fn added(&self, host: usize) -> u32 {
        self.added.get(&host).copied().unwrap_or(0)
    }

    fn free_slots(&self, host: usize) -> u32 {
        self.slots.host(host).slots.saturating_sub(self.slots.load[host])
    }

    fn gpu_room(&self, host: usize) -> Option<u32> {
        let ledger = self.slots.ledgers.get(&host).filter(|ledger| !ledger.gpu_pool.is_empty())?;
        ledger.gpu_room(&self.slots.host(host).needs.gpus, self.is_first)
    }

    /// How many processes it had room for before any was added.
    fn room(&mut self, host: usize) -> u32 {
        if !self.rooms.contains_key(&host) {
            let room = self.free_slots(host).min(self.slots.capacity(host, &self.mapping));
            self.rooms.insert(host, room.min(self.gpu_room(host).unwrap_or(u32::MAX)));
        }
        self.rooms[&host]
    }

    fn follow(&mut self, mapping: Mapping) {
        if std::mem::replace(&mut self.mapping, mapping) != mapping {
            self.rooms.clear();
        }
    }

    /// The host that takes a whole command, unless its mapping spreads it: `home`, or else the
    /// fullest that has room.
    pub fn one_host(&mut self, demand: &Demand, hosts: &[Candidate], home: usize) -> Option<usize> {
        let size = *demand.sizes.last().filter(|_| demand.mapping.spread == Spread::Fill)?;
        self.follow(demand.mapping);
        let most = self.slots.allocation.most_per_host;
        let rooms = hosts.iter().map(|&(host, _)| (host != home, self.room(host), host));
        rooms.filter(|&(_, room, _)| room.min(most) >= size).min().map(|(_, _, host)| host)
    }

    /// Puts one more process on a host, if it has room.
    fn add(&mut self, host: usize, placed: &mut Vec<usize>, overfill: bool) -> bool {
        let room = self.added(host) < self.slots.allocation.most_per_host
            && (overfill || self.added(host) < self.room(host));
        if room {
            *self.added.entry(host).or_default() += 1;
            placed.push(host);
        }
        room
    }

    pub fn take_back(&mut self, host: usize) {
        self.added.entry(host).and_modify(|added| *added -= 1);
    }

    /// Adds the processes that a mapping has a place for. It goes round the hosts.
    fn spread(&mut self, placed: &mut Vec<usize>, size: usize, hosts: &[Candidate]) {
        let (each, level, rounds) = match self.mapping.spread {
            Spread::Fill => return,
            Spread::Round(level) => (1, level, u32::MAX),
            Spread::Per(each, level) => (each, level, if self.is_first { u32::MAX } else { 1 }),
        };
        let is_per = matches!(self.mapping.spread, Spread::Per(..));
        let mut own: HashMap<usize, u32> = HashMap::new();
        placed.iter().for_each(|&host| *own.entry(host).or_default() += 1);
        // The counts in a list are its hosts' slots.
        let (mut all, mut slots) = (Vec::new(), HashMap::new());
        for &(host, count) in hosts {
            if !slots.contains_key(&host) {
                all.push((host, each.saturating_mul(self.slots.count(host, level, &self.mapping))));
            }
            let sum: &mut u32 = slots.entry(host).or_default();
            *sum = sum.saturating_add(count.unwrap_or(0));
        }
        let has_counts = !is_per && slots.values().any(|&count| count > 0);
        for is_beyond in [false, true].into_iter().take(1 + usize::from(has_counts)) {
            let (mut open, mut round) = (all.clone(), 0);
            while !open.is_empty() && round < rounds {
                round += 1;
                open.retain(|&(host, turn)| {
                    let listed = Some(slots[&host]).filter(|&count| count > 0 && !is_per);
                    let overfill = self.oversubscribe && (is_per || is_beyond || listed.is_some());
                    let most = listed.filter(|_| !is_beyond).unwrap_or(u32::MAX);
                    let own = own.entry(host).or_default();
                    let wanted = if is_beyond { *own + turn } else { turn.saturating_mul(round) };
                    while *own < wanted {
                        if *own >= most || placed.len() == size || !self.add(host, placed, overfill)
                        {
                            return false;
                        }
                        *own += 1;
                    }
                    true
                });
            }
        }
    }

    /// Adds processes until there are `size`, or no more fit.
    pub fn grow(
        &mut self,
        placed: &mut Vec<usize>,
        size: u32,
        hosts: &[Candidate],
        mapping: Mapping,
    ) {
        let size = size as usize;
        self.follow(mapping);
        if let Spread::Per(each, level) = mapping.spread
            && self.is_first
        {
            // A host that is busy takes none while another has room for a whole turn.
            let turn = |host| each.saturating_mul(self.slots.count(host, level, &mapping));
            let turns: Vec<_> = hosts.iter().map(|&(host, _)| turn(host)).collect();
            let mut idle = hosts.iter().zip(turns).collect::<Vec<_>>();
            idle.retain(|&(&(host, _), turn)| self.room(host) >= turn.min(size as u32));
            let is_enough = idle.iter().map(|&(_, turn)| turn as usize).sum::<usize>() >= size;
            let idle: Vec<_> = idle.into_iter().map(|(&host, _)| host).collect();
            let any_is_busy = hosts.iter().any(|&(host, _)| self.slots.load[host] > 0);
            self.spread(placed, size, if is_enough && any_is_busy { &idle } else { hosts });
            // Any other place would put more on a part than the user has said.
            return;
        }
        self.spread(placed, size, hosts);
        let mut seen = HashSet::new();
        // Counts, or a host named twice, spell the layout out: it is followed, round and round.
        if hosts.iter().any(|&(host, count)| count.is_some() || !seen.insert(host)) {
            let most = |host| self.slots.capacity(host, &mapping).max(1);
            let turns: Vec<_> =
                hosts.iter().map(|&(h, n)| (h, n.unwrap_or(1).min(most(h)))).collect();
            let turn = turns.iter().flat_map(|&(host, n)| std::iter::repeat_n(host, n as usize));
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
        let rank = |this: &Self, turn: usize| Reverse((this.fullness(hosts[turn].0), turn));
        let mut lightest: BinaryHeap<_> = (0..hosts.len()).map(|turn| rank(self, turn)).collect();
        while let Some(Reverse((_, turn))) = lightest.pop().filter(|_| placed.len() < size) {
            if self.add(hosts[turn].0, placed, true) {
                lightest.push(rank(self, turn));
            }
        }
    }

    /// That of its slots or of its GPUs, whichever are fuller, and then the other's. In 2^20ths.
    fn fullness(&self, host: usize) -> (u64, u64) {
        let (described, added) = (self.slots.host(host), self.added(host));
        let load = u64::from(self.slots.load[host] + added);
        let of_slots = (load << 20) / u64::from(described.slots.max(1));
        let ledger = self.slots.ledgers.get(&host);
        let of_gpus =
            ledger.map_or(0, |it| it.gpu_load(&described.needs.gpus, self.is_first, added));
        (of_slots.max(of_gpus), of_slots.min(of_gpus))
    }

    pub fn no_room(&self, wanted: u32, fit: usize, hosts: &[Candidate]) -> String {
        if self.oversubscribe {
            let most = self.slots.allocation.most_per_host;
            return format!(
                "{wanted} processes is an impossible size: only {fit} fit, since a node takes \
                 {most} of one world (under srun, MaxTasksPerNode). Ask for fewer, or for more nodes"
            );
        }
        let lacks_gpus =
            |&(host, _): &Candidate| self.gpu_room(host).is_some_and(|n| n < self.free_slots(host));
        let (what, more) =
            if hosts.iter().any(lacks_gpus) { (" with free GPUs", "GPUs") } else { ("", "tasks") };
        format!(
            "{wanted} processes need more than the {fit} free slots{what}, and oversubscription is \
             off: allocate more {more}, or set BROOD_OVERSUBSCRIBE=1"
        )
    }
}

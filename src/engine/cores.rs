//! Which CPUs of one host each rank of a world gets.
//!
//! The mapping cuts the host into **domains**. Each rank in turn takes the best **seat** that any
//! domain has: the one that the fewest ranks hold, then one near its GPU, then the next in order.
//! So on an idle host ranks go round the domains.

use super::binding::{Loads, WHOLE};
use crate::model::placement::{
    BindTo, CpuList, Level, MapBy, Parent, Parts, Policy, RankBy, parts,
};
use crate::model::{Binding, Cpu, Host, ranges};
use std::collections::{BTreeMap, BTreeSet, HashMap};

/// A set of CPUs, with neighbours together.
type Set = Vec<Cpu>;

struct Seat {
    /// What the rank is bound to, and the part of that which it keeps other ranks of its world from.
    bound: Set,
    held: Set,
    /// As in [`Binding::busy`].
    busy: u32,
}

/// How much of a domain each rank gets.
enum Width {
    /// With each of those parts, and for each domain the places of the ones that it meets.
    Parts {
        count: usize,
        all: Vec<Set>,
        of_domain: Vec<Vec<usize>>,
    },
    /// So many cores, threads of each, and threads in all.
    Cores {
        count: usize,
        threads: usize,
        most: usize,
    },
    Domain,
}

struct Chooser {
    loads: Loads,
    domains: Vec<Set>,
    width: Width,
    keeps_to_package: bool,
    /// How many cores of a larger part a rank is taken to keep busy; 0 for all that it has.
    busy: u32,
}

/// `gpus` has those of each rank. The reason for a refusal is to follow the host's name.
pub fn choose(
    (pool, host, loads): (&[Cpu], &Host, &Loads),
    policy: &Policy,
    gpus: &[Vec<u32>],
) -> Result<Vec<Binding>, String> {
    let unbound = vec![Binding::default(); gpus.len()];
    let bind = match &policy.bind {
        _ if pool.is_empty() || gpus.is_empty() => return Ok(unbound),
        None | Some(BindTo::Nothing) => return Ok(unbound),
        Some(BindTo::Like(parent)) if is_whole(*parent, pool, host) => return Ok(unbound),
        Some(_) if policy.is_implied && gpus.len() > pool.len() => return Ok(unbound),
        Some(bind) => bind,
    };
    let cpus = usable(pool, policy)?;
    let seats = match bind {
        BindTo::Listed { lists, repeats } => {
            let turns = lists.iter().cycle().take(if *repeats { gpus.len() } else { lists.len() });
            let sets = turns.take(gpus.len()).map(|list| resolve(pool, list).map(Seat::of));
            sets.collect::<Result<_, _>>()?
        }
        BindTo::Gpu => near_gpus(&cpus, gpus)?,
        _ => {
            let mut chooser = Chooser::new((&cpus, host, loads), policy, bind, gpus.len())?;
            let near: Vec<_> = gpus.iter().map(|gpus| near(&cpus, gpus)).collect();
            let seats = chooser.seat_all(policy, &near);
            // A rank keeps the seat that was chosen for its GPU.
            let is_free = near.iter().all(|&gpus| gpus == near[0]);
            number(seats, policy.rank.filter(|_| is_free), &cpus)
        }
    };
    let bound = seats.into_iter().map(Seat::into_binding);
    Ok(bound.chain(unbound).take(gpus.len()).collect())
}

/// Whether a parent has all that the job has where it runs, which is no binding at all. `pool` and
/// `host` show how many threads Slurm counts as one CPU.
fn is_whole(parent: Parent, pool: &[Cpu], host: &Host) -> bool {
    parent.cpus as usize * host.cpus as usize >= parent.of_job as usize * pool.len()
}

fn usable(pool: &[Cpu], policy: &Policy) -> Result<Set, String> {
    let mut cpus = policy.within.as_ref().map_or(Ok(pool.to_vec()), |list| resolve(pool, list))?;
    cpus.retain(|cpu| !policy.without.contains(&cpu.id));
    let most = if policy.one_thread { 1 } else { usize::MAX };
    let cores = parts(&cpus, Level::Core).into_iter();
    let cpus: Set = cores.flat_map(|core| core.into_iter().take(most)).collect();
    if cpus.is_empty() { Err("all of the job's CPUs there are left out".into()) } else { Ok(cpus) }
}

fn resolve(pool: &[Cpu], list: &CpuList) -> Result<Set, String> {
    let pick = |among: &[Cpu], level, place: u32, of: &str| {
        let mut all = parts(among, level);
        let count = all.len();
        ((place as usize) < count).then(|| all.swap_remove(place as usize)).ok_or_else(|| {
            format!("{of} has no {level} {place}: the job has {count} there, counted from 0")
        })
    };
    let mut cpus = Vec::new();
    match list {
        CpuList::Numbers(numbers) => {
            for &id in numbers {
                cpus.push(*pool.iter().find(|cpu| cpu.id == id).ok_or_else(|| {
                    format!(
                        "CPU {id} is not among the job's there, which are {}",
                        ranges(&ids(pool))
                    )
                })?);
            }
        }
        CpuList::Counted(lists) => {
            for list in lists {
                let (among, of) = match list.package {
                    Some(at) => (pick(pool, Level::Package, at, "it")?, format!("package {at}")),
                    None => (pool.to_vec(), "it".into()),
                };
                for &place in &list.places {
                    cpus.extend(pick(&among, list.level, place, &of)?);
                }
            }
        }
    }
    cpus.sort_by_key(Cpu::position);
    cpus.dedup();
    Ok(cpus)
}

fn ids(cpus: &[Cpu]) -> Vec<u32> {
    BTreeSet::from_iter(cpus.iter().map(|cpu| cpu.id)).into_iter().collect()
}

fn count_cores(cpus: &[Cpu]) -> u32 {
    BTreeSet::from_iter(cpus.iter().map(|cpu| cpu.core)).len() as u32
}

/// A bit for each of some GPUs, or none if all CPUs are as near to them as any other.
fn near(cpus: &[Cpu], gpus: &[u32]) -> u64 {
    let mask = gpus.iter().filter_map(|&gpu| 1_u64.checked_shl(gpu)).fold(0, |all, bit| all | bit);
    let count = cpus.iter().filter(|cpu| cpu.gpus & mask != 0).count();
    if count == 0 || count == cpus.len() { 0 } else { mask }
}

fn is_far(cpus: &[Cpu], gpus: u64) -> bool {
    gpus != 0 && cpus.iter().any(|cpu| cpu.gpus & gpus == 0)
}

/// Ranks that have the same GPUs, or all of the host's, take them in turn.
fn near_gpus(cpus: &[Cpu], gpus: &[Vec<u32>]) -> Result<Vec<Seat>, String> {
    let all: Vec<_> = (0..64).filter(|gpu| cpus.iter().any(|c| c.gpus >> gpu & 1 == 1)).collect();
    let seat = |(turn, own): (usize, &Vec<u32>)| {
        let gpu = if own.is_empty() { &all } else { own }.iter().cycle().nth(turn);
        let bit = gpu.and_then(|&gpu| 1_u64.checked_shl(gpu)).unwrap_or(0);
        let set: Set = cpus.iter().filter(|cpu| cpu.gpus & bit != 0).copied().collect();
        let why = "none of the job's CPUs there is known to be near the GPU: bind to numa or core";
        if set.is_empty() { Err(why.into()) } else { Ok(Seat { busy: 1, ..Seat::of(set) }) }
    };
    gpus.iter().enumerate().map(seat).collect()
}

/// Cuts CPUs into `count` shares: by packages, then by whatever divides evenly, then by cores.
fn shares(cpus: &[Cpu], count: usize) -> Vec<Set> {
    if count <= 1 || cpus.len() == 1 {
        return vec![cpus.to_vec(); count];
    }
    let mut larger = [Level::Package, Level::Numa, Level::L3, Level::L2].into_iter();
    let cut = larger.find_map(|level| {
        let all = parts(cpus, level);
        let is_even =
            count.is_multiple_of(all.len()) && all.iter().all(|part| part.len() == all[0].len());
        (all.len() > 1 && (is_even || level == Level::Package && count >= all.len())).then_some(all)
    });
    if let Some(all) = cut {
        let counts = apportion(&all, count);
        return all.iter().zip(counts).flat_map(|(part, count)| shares(part, count)).collect();
    }
    let cores = parts(cpus, Level::Core);
    let all = if cores.len() > 1 { cores } else { parts(cpus, Level::Thread) };
    if count > all.len() {
        let (each, without_extra) = (count / all.len(), all.len() - count % all.len());
        let of_part =
            |(at, part): (usize, &Set)| shares(part, each + usize::from(at >= without_extra));
        return all.iter().enumerate().flat_map(of_part).collect();
    }
    let (each, extra) = (all.len() / count, all.len() % count);
    let start = |at: usize| at * each + at.min(extra);
    (0..count).map(|at| all[start(at)..start(at + 1)].concat()).collect()
}

/// How many of `count` ranks each part gets, by its size.
fn apportion(all: &[Set], count: usize) -> Vec<usize> {
    let mut counts = vec![0; all.len()];
    for _ in 0..count {
        let room = |at: &usize| ((counts[*at] + 1) << 20) / all[*at].len();
        (0..all.len()).min_by_key(room).into_iter().for_each(|at| counts[at] += 1);
    }
    counts
}

/// A package or a NUMA node for each of `count` ranks of `width` CPUs. All the CPUs, if the ranks
/// do not fit in those.
fn bunches(cpus: &[Cpu], count: usize, width: usize) -> Vec<Set> {
    let (packages, mut domains) = (parts(cpus, Level::Package), Vec::new());
    let is_even = count.is_multiple_of(parts(cpus, Level::Numa).len());
    for (package, count) in packages.iter().zip(apportion(&packages, count)) {
        if count * width > package.len() {
            return vec![cpus.to_vec()];
        }
        let nodes = parts(package, Level::Numa);
        let each = count / nodes.len();
        if is_even && count % nodes.len() == 0 && nodes.iter().all(|it| each * width <= it.len()) {
            domains.extend(nodes.into_iter().flat_map(|node| vec![node; each]));
        } else {
            domains.extend(vec![package.clone(); count]);
        }
    }
    domains
}

impl Seat {
    fn of(cpus: Set) -> Self {
        Self { held: cpus.clone(), bound: cpus, busy: 0 }
    }

    fn into_binding(self) -> Binding {
        let (cpus, cores) = (ids(&self.bound), count_cores(&self.bound));
        Binding { cpus, cores, busy: self.busy, gpus: Vec::new() }
    }
}

impl Chooser {
    fn new(
        (cpus, host, loads): (&[Cpu], &Host, &Loads),
        policy: &Policy,
        bind: &BindTo,
        ranks: usize,
    ) -> Result<Self, String> {
        let threads = cpus.len() as u32 / count_cores(cpus);
        let cores_of_task = host.needs.cpus.div_ceil(threads);
        let unit = match *bind {
            BindTo::Parts(parts) => Some(parts),
            BindTo::Numbered => Some(Parts::one(Level::Thread)),
            BindTo::Task(level) if policy.map.is_some() => {
                let count = if level == Level::Core { cores_of_task } else { host.needs.cpus };
                Some(Parts { level, count: count.min(parts(cpus, level).len() as u32) })
            }
            _ => None,
        };
        let domains = domains(cpus, loads, (policy.map, unit), ranks);
        let cores = |count: u32, threads: u32, most: u32| Width::Cores {
            count: count as usize,
            threads: threads as usize,
            most: most as usize,
        };
        let width = match (unit, bind) {
            (Some(Parts { level, count }), _) => {
                let mut all = parts(cpus, level);
                if all.len() < count as usize {
                    let has = all.len();
                    return Err(format!(
                        "each needs {count} {level}s, and the job has {has} there"
                    ));
                }
                if *bind == BindTo::Numbered {
                    all.sort_by_key(|part| part[0].id);
                }
                let places: HashMap<_, _> =
                    all.iter().map(|it| it[0].part(level)).zip(0..).collect();
                let met = |domain: &Set| {
                    Vec::from_iter(BTreeSet::from_iter(
                        domain.iter().map(|c| places[&c.part(level)]),
                    ))
                };
                let of_domain = domains.iter().map(met).collect();
                Width::Parts { count: count as usize, all, of_domain }
            }
            (_, BindTo::Like(parent)) => {
                // This host's cores may have fewer threads than the parent's.
                let threads = parent.cpus.div_ceil(parent.cores).min(threads);
                let needed = host.needs.cpus.min(parent.cpus).div_ceil(threads);
                cores(parent.cores.max(needed), threads, parent.cpus)
            }
            (_, BindTo::Task(Level::Thread)) => cores(cores_of_task, threads, host.needs.cpus),
            (_, BindTo::Task(_)) => cores(cores_of_task, threads, u32::MAX),
            _ => Width::Domain,
        };
        let roams = match (&width, unit) {
            (Width::Domain, _) => policy.map != Some(MapBy::Shares),
            (_, unit) => unit.is_some_and(|unit| unit.level > Level::Core),
        };
        Ok(Self {
            loads: loads.clone(),
            domains,
            width,
            keeps_to_package: policy.keeps_to_package,
            busy: if roams { cores_of_task } else { 0 },
        })
    }

    /// `near` has the GPUs of each rank.
    fn seat_all(&mut self, policy: &Policy, near: &[u64]) -> Vec<Seat> {
        let mut taken = vec![0; self.domains.len()];
        let fair = near.len().div_ceil(self.domains.len());
        let mut seats = Vec::new();
        for &gpus in near {
            let offers = (0..self.domains.len()).map(|at| (at, self.offer(at, gpus)));
            let Some((at, seat)) = offers.min_by_key(|(at, seat)| {
                let (own, crowd) = (taken[*at], self.crowd(&seat.held));
                let far = usize::from(is_far(&seat.held, gpus));
                let order = match policy.map {
                    // One part gets all its ranks before the next gets any.
                    Some(MapBy::Per(each, _)) => {
                        let (round, begun) = (own / each as usize, own % each as usize > 0);
                        [round, far, usize::from(!begun), crowd]
                    }
                    Some(MapBy::Shares | MapBy::Bunches) => [own, far, 0, 0],
                    _ => [crowd, usize::from(own >= fair), far, own],
                };
                (order, self.loads.mean(&self.domains[*at]))
            }) else {
                break;
            };
            taken[at] += 1;
            self.loads.add(&ids(&seat.held), self.weight(&seat.held).into());
            seats.push(seat);
        }
        seats
    }

    fn weight(&self, held: &[Cpu]) -> u32 {
        Binding::weight(self.busy, count_cores(held), WHOLE)
    }

    /// How much a rank would be in others' way there. One that roams is in none's while they all fit.
    fn crowd(&self, cpus: &[Cpu]) -> usize {
        let load = self.loads.mean(cpus);
        match self.busy {
            0 => load,
            _ => (load + self.weight(cpus) as usize - 1) / WHOLE as usize,
        }
    }

    /// The best seat of a domain.
    fn offer(&self, at: usize, gpus: u64) -> Seat {
        let domain = &self.domains[at];
        let (bound, held) = match &self.width {
            Width::Domain => (domain.clone(), None),
            &Width::Cores { count, threads, most } => {
                let cores = self.best_cores(domain, count, gpus);
                let turns =
                    (0..threads).flat_map(|turn| cores.iter().filter_map(move |c| c.get(turn)));
                (turns.take(most).copied().collect(), None)
            }
            Width::Parts { count, all, of_domain } => {
                let mut met: Vec<_> = of_domain[at].iter().map(|&place| &all[place]).collect();
                if met.len() < *count {
                    met = all.iter().cycle().skip(of_domain[at][0]).take(*count).collect();
                }
                let cost = |it: &&Set| (self.crowd(it), is_far(it, gpus), self.loads.mean(it));
                met.sort_by_cached_key(cost);
                if self.keeps_to_package {
                    let best = || met.iter().take(*count).map(cost);
                    let as_good = |own: &Vec<&Set>| own.iter().take(*count).map(cost).eq(best());
                    let packages = by_package(met.iter().copied());
                    met = packages.into_iter().find(as_good).unwrap_or(met);
                }
                let bound: Set = met.into_iter().take(*count).flatten().copied().collect();
                let is_larger = *count == 1 && bound.len() > domain.len();
                (bound, is_larger.then(|| domain.clone()))
            }
        };
        Seat { held: held.unwrap_or_else(|| bound.clone()), bound, busy: self.busy }
    }

    /// The `count` least loaded cores, each with its threads from the least loaded. If one package
    /// has as good a set, it is that of the least loaded such package.
    fn best_cores(&self, domain: &[Cpu], count: usize, gpus: u64) -> Vec<Set> {
        let mut cores = parts(domain, Level::Core);
        cores.iter_mut().for_each(|core| core.sort_by_key(|cpu| self.loads.of(cpu.id)));
        let cost = |cores: &[Set]| {
            let load = cores.iter().flatten().map(|cpu| self.loads.of(cpu.id)).sum::<u64>();
            (load, cores.iter().filter(|core| is_far(core, gpus)).count())
        };
        cores.sort_by_cached_key(|core| cost(std::slice::from_ref(core)));
        let packages = by_package(cores.iter().cloned());
        cores.truncate(count);
        let as_good = |package: &Vec<Set>| package.get(..count).map(cost) == Some(cost(&cores));
        let package = packages.into_iter().filter(as_good).min_by_key(|package| cost(package).0);
        package.map_or_else(|| cores.clone(), |package| package[..count].to_vec())
    }
}

/// Parts by the packages that they begin in, and within each in their order.
fn by_package<Part: AsRef<[Cpu]>>(all: impl Iterator<Item = Part>) -> Vec<Vec<Part>> {
    let mut packages: BTreeMap<u32, Vec<Part>> = BTreeMap::new();
    all.for_each(|part| packages.entry(part.as_ref()[0].package).or_default().push(part));
    packages.into_values().collect()
}

/// `unit` is what each of the `ranks` is bound to.
fn domains(
    cpus: &[Cpu],
    loads: &Loads,
    (map, unit): (Option<MapBy>, Option<Parts>),
    ranks: usize,
) -> Vec<Set> {
    // Ranks that are as wide as their domains, or wider, just follow each other.
    let follow = |map: Parts| {
        let is_wide = |unit: Parts| unit.level > map.level && unit.count > 1;
        unit.is_some_and(|unit| is_wide(unit) || unit.level == map.level && unit.count >= map.count)
    };
    match map {
        Some(MapBy::Per(_, level)) => parts(cpus, level),
        Some(MapBy::Parts(map)) if !follow(map) => {
            let (all, count) = (parts(cpus, map.level), map.count as usize);
            let turns = (1..=all.len()).find(|turns| turns * count % all.len() == 0).unwrap_or(1);
            let run =
                |turn| all.iter().cycle().skip(turn * count % all.len()).take(count.min(all.len()));
            (0..turns).map(|turn| run(turn).flatten().copied().collect()).collect()
        }
        Some(map @ (MapBy::Shares | MapBy::Bunches)) => {
            let free: Set = cpus.iter().filter(|cpu| loads.of(cpu.id) == 0).copied().collect();
            let width =
                unit.map_or(1, |unit| unit.count as usize * parts(cpus, unit.level)[0].len());
            let cpus = if free.len() >= ranks * width { &free } else { cpus };
            if map == MapBy::Shares { shares(cpus, ranks) } else { bunches(cpus, ranks, width) }
        }
        _ => vec![cpus.to_vec()],
    }
}

/// Puts seats in the order of their ranks.
fn number(mut seats: Vec<Seat>, order: Option<RankBy>, cpus: &[Cpu]) -> Vec<Seat> {
    let position = |seat: &Seat| seat.held.iter().map(Cpu::position).min();
    let level = match order {
        None | Some(RankBy::Slot | RankBy::Node { fills: false }) => return seats,
        Some(RankBy::Fill | RankBy::Node { fills: true }) => {
            seats.sort_by_cached_key(position);
            return seats;
        }
        Some(RankBy::Rounds) => Level::Thread,
        Some(RankBy::Part { level, .. }) => level,
    };
    let all = parts(cpus, level);
    let mut rounds = vec![0; all.len()];
    seats.sort_by_cached_key(position);
    let turn = |seat: Seat| {
        let at = all.iter().position(|part| part.iter().any(|cpu| seat.held.contains(cpu)));
        let at = at.unwrap_or(0);
        rounds[at] += 1;
        ((rounds[at], at), seat)
    };
    BTreeMap::from_iter(seats.into_iter().map(turn)).into_values().collect()
}

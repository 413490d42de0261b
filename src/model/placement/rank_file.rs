//! Open MPI's rank files, with lines such as `rank 0=n1 slot=1:0-2`.

use super::words::numbers;
use super::{Counted, CpuList, Level, Pin};
use crate::model::{limits, lines, shown};
use std::collections::BTreeMap;

/// `unit` is what a number counts.
pub fn read(text: &str, unit: Level) -> Result<Vec<Pin>, String> {
    let (mut pins, mut listed) = (BTreeMap::new(), 0);
    for (number, line) in (1..).zip(lines(text)) {
        let line = line.split('#').next().unwrap_or_default().trim();
        if line.is_empty() {
            continue;
        }
        let (rank, host, parts) = pin(line, unit).map_err(|why| format!("line {number}: {why}"))?;
        listed += parts.iter().map(|parts| parts.places.len()).sum::<usize>();
        if listed > limits::RANK_FILE_CPUS {
            return Err(format!("it is over the limit of {} CPUs", limits::RANK_FILE_CPUS));
        }
        if pins.insert(rank, Pin { host, cpus: CpuList::Counted(parts) }).is_some() {
            return Err(format!("line {number}: rank {rank} has a line already"));
        }
    }
    match (0..).find(|rank| !pins.contains_key(rank)) {
        Some(rank) if rank < pins.len().max(1) => Err(format!("it has no line for rank {rank}")),
        _ => Ok(pins.into_values().collect()),
    }
}

fn pin(line: &str, unit: Level) -> Result<(usize, String, Vec<Counted>), String> {
    let bad = || format!("`{}` is not like `rank 0=n1 slot=0-1`", shown(line.as_bytes()));
    let words: Vec<_> = line.split([' ', '\t', '=']).filter(|word| !word.is_empty()).collect();
    let ["rank", rank, host, "slot" | "slots", slots @ ..] = &words[..] else { return Err(bad()) };
    let host = host.rsplit('@').next().unwrap_or(host);
    let mut parts = Vec::new();
    for list in slots.concat().to_ascii_lowercase().split(';') {
        parts.extend(counted(list, unit)?);
    }
    Ok((rank.parse().map_err(|_| bad())?, host.into(), parts))
}

/// Reads `0-2,5`, `*`, `1:0-2`, `1:*`, `0:1,1:0-2` and `s1`.
fn counted(list: &str, unit: Level) -> Result<Vec<Counted>, String> {
    let (mut all, mut package) = (Vec::new(), None);
    let whole = |level, places| Counted { package: None, level, places };
    for item in list.split(',') {
        let (packages, cores) = item.split_once(':').map_or((None, item), |(a, b)| (Some(a), b));
        if let Some(packages) = packages {
            package = Some(numbers(packages.trim_start_matches('s'))?);
        }
        match (&package, cores.trim_start_matches('c')) {
            (None, "*") => all.push(whole(Level::Node, vec![0])),
            (Some(packages), "*") => all.push(whole(Level::Package, packages.clone())),
            (None, cores) => match cores.strip_prefix('s') {
                Some(packages) => all.push(whole(Level::Package, numbers(packages)?)),
                None => all.push(whole(unit, numbers(cores)?)),
            },
            (Some(packages), cores) => {
                let &[package] = &packages[..] else {
                    return Err(format!("`{}` needs one package", shown(item.as_bytes())));
                };
                all.push(Counted { package: Some(package), level: unit, places: numbers(cores)? });
            }
        }
        if all.iter().map(|parts| parts.places.len()).sum::<usize>() > limits::CPU_LIST {
            return Err(format!("it is over the limit of {} CPUs", limits::CPU_LIST));
        }
    }
    Ok(all)
}

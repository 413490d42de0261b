//! Reads the ways in which Slurm's options, variables and records speak of GPUs.

use super::{GpuPool, GpuRule, Share, parse_ranges};
use std::collections::BTreeSet;

/// What follows `gpu` in each such item of a list like `gres/gpu:a100:2,nic:1` or `cpu=2,gres/gpu=1`.
pub fn gpu_items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').filter_map(|item| match without_prefix(item).strip_prefix("gpu")? {
        "" => Some("1"),
        rest => rest.strip_prefix([':', '=']),
    })
}

/// The item of such a list, from its resource's name on.
pub fn without_prefix(item: &str) -> &str {
    item.trim_start_matches("gres/").trim_start_matches("gres:")
}

/// Such a list without its GPUs.
pub fn without_gpus(list: &str) -> String {
    let others = list.split(',').filter(|item| gpu_items(item).next().is_none());
    others.collect::<Vec<_>>().join(",")
}

/// Reads `2`, `a100` or `a100:2`.
fn kind_and_count(text: &str) -> (String, u32) {
    let (kind, last) = text.rsplit_once([':', '=']).unwrap_or(("", text));
    let (kind, count) = last.parse().map_or((text, 1), |count| (kind, count));
    (if kind.is_empty() { String::new() } else { format!("{kind}:") }, count)
}

/// A request for GPUs: each type, with its colon or else empty, and its count.
pub type Asked = Vec<(String, u32)>;

/// Reads an option such as `--gpus-per-task=a100:1,v100:2`, or else the GPUs in a list of resources.
pub fn asked(option: Option<&str>, list: Option<&str>) -> Asked {
    match option {
        Some(option) => option.split(',').map(kind_and_count).collect(),
        None => gpu_items(list.unwrap_or_default()).map(kind_and_count).collect(),
    }
}

pub fn total(asked: &Asked) -> u32 {
    asked.iter().fold(0, |sum, &(_, count)| sum.saturating_add(count))
}

/// The GPUs that a request may have of those in a `list`, as for [`indices`]. None if a type is lacking.
pub fn pool(list: &str, asked: &Asked) -> GpuPool {
    let types: Vec<_> = asked.iter().map(|(kind, count)| (indices(list, kind), *count)).collect();
    if types.iter().any(|(gpus, _)| gpus.is_empty()) {
        return GpuPool::default();
    }
    let all = types.iter().flat_map(|(gpus, _)| gpus).copied().collect::<BTreeSet<_>>();
    GpuPool {
        all: all.into_iter().collect(),
        types: if types.len() > 1 { types } else { Vec::new() },
    }
}

/// Reads the value of `--gpu-bind`.
pub fn read_binding(text: &str, share: Share) -> GpuRule {
    let text = text.trim_start_matches("verbose,");
    let (kind, value) = text.split_once(':').unwrap_or((text, ""));
    let number = value.parse().unwrap_or(1).max(1);
    let list = |gpus: fn(u64) -> Vec<u32>| {
        let items = value.split(',').filter_map(|item| {
            let (number, times) = item.split_once('*').unwrap_or((item, "1"));
            let hexadecimal =
                number.strip_prefix("0x").map(|digits| u64::from_str_radix(digits, 16));
            let number = hexadecimal.unwrap_or_else(|| number.parse()).ok()?;
            Some(vec![gpus(number); times.parse::<u16>().ok()?.max(1).into()])
        });
        GpuRule::Listed(items.flatten().collect())
    };
    match kind {
        "per_task" => GpuRule::Each { count: number, tasks: 1 },
        "single" => GpuRule::Each { count: 1, tasks: number },
        "map_gpu" | "map" => list(|index| vec![index as u32]),
        "mask_gpu" | "mask" => list(|mask| (0..64).filter(|bit| mask >> bit & 1 == 1).collect()),
        "closest" => GpuRule::Closest,
        _ => GpuRule::Shared(share),
    }
}

/// The GPUs of a type in a list such as `gpu:a100:2(IDX:0,3),nic:1(CNT:1)`.
pub fn indices(list: &str, kind: &str) -> Vec<u32> {
    let items = list.split(')').filter_map(|item| item.trim_start_matches(',').split_once("(IDX:"));
    let is_wanted = |name: &str| name.strip_prefix("gpu:").is_some_and(|n| n.starts_with(kind));
    let wanted = items.filter(|(name, _)| is_wanted(name));
    let mut indices: Vec<_> = wanted.filter_map(|(_, list)| parse_ranges(list)).flatten().collect();
    indices.sort_unstable();
    indices
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gpus_per_task(gpus: Option<&str>, tres: Option<&str>) -> Option<u32> {
        Some(total(&asked(gpus, tres))).filter(|&count| count > 0)
    }

    #[test]
    fn every_spelling_of_gpus_per_task_is_read() {
        for gpus in ["2", "a100:2", "a100:1,v100:1"] {
            assert_eq!(gpus_per_task(Some(gpus), None), Some(2), "{gpus}");
        }
        for tres in ["gres/gpu=2", "gres/gpu:2", "gres:gpu:2", "cpu=4,gres/gpu:a100=2"] {
            assert_eq!(gpus_per_task(None, Some(tres)), Some(2), "{tres}");
        }
        for tres in [None, Some("cpu=4"), Some("gres/gpumem=2"), Some("gres/gpu=0")] {
            assert_eq!(gpus_per_task(None, tres), None, "{tres:?}");
        }
    }
}

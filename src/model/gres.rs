//! Reads the ways in which Slurm's options, variables and records speak of GPUs.

use super::{GpuRule, Share, parse_ranges};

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
pub fn kind_and_count(text: &str) -> (String, u32) {
    let (kind, last) = text.rsplit_once([':', '=']).unwrap_or(("", text));
    let (kind, count) = last.parse().map_or((text, 1), |count| (kind, count));
    (if kind.is_empty() { String::new() } else { format!("{kind}:") }, count)
}

/// How many GPUs each task gets, by the values of `SLURM_GPUS_PER_TASK` and `SLURM_TRES_PER_TASK`.
/// For the same option, Slurm 22.05 sets the first and 24.11 the second.
pub fn gpus_per_task(gpus: Option<&str>, tres: Option<&str>) -> Option<u32> {
    let items: Vec<_> = match gpus {
        Some(gpus) => gpus.split(',').collect(),
        None => gpu_items(tres?).collect(),
    };
    let counts = items.into_iter().map(|item| kind_and_count(item).1);
    Some(counts.fold(0, u32::saturating_add)).filter(|&count| count > 0)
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
    use super::gpus_per_task;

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

//! Reads the ways in which Slurm's options and variables spell a number of GPUs.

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

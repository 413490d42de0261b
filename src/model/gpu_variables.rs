//! The variables that tell a spawned rank of the GPUs that the hub has chosen for it.

use super::join_pair;
use bytes::Bytes;

/// Where Slurm confines each task to some GPUs, this lists them for each task of a node in turn,
/// as a bit for each of the step's. The step launcher sets it.
pub const OPEN_GPUS: &str = "SLURM_BROOD_OPEN_GPUS";

/// Those that Slurm sets, for NVIDIA, AMD, Intel and OpenCL.
pub const VENDORS: [&str; 4] =
    ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "GPU_DEVICE_ORDINAL"];

/// The GPUs of a step on one node, as its variables say before Slurm binds any task.
#[derive(Clone, Debug, Default)]
pub struct StepGpus {
    pub indices: Vec<u32>,
    /// Each vendor's variable, with its name for each of them: a number, or the UUID of a MIG.
    names: Vec<(&'static str, Vec<String>)>,
    open: Vec<u64>,
}

impl StepGpus {
    pub fn read(variable: impl Fn(&str) -> Option<String>) -> Self {
        let list = |name| -> Vec<String> {
            variable(name).iter().flat_map(|text| text.split(',')).map(String::from).collect()
        };
        let indices: Vec<_> = list("SLURM_STEP_GPUS").iter().flat_map(|n| n.parse()).collect();
        let names = VENDORS.into_iter().map(|vendor| (vendor, list(vendor)));
        Self {
            names: names.filter(|(_, names)| names.len() == indices.len()).collect(),
            open: list(OPEN_GPUS).iter().flat_map(|mask| mask.parse()).collect(),
            indices,
        }
    }

    /// As `NAME=value`, for the task of this number on the node. None if it has none of the step's.
    pub fn variables(&self, task: usize, own: &[u32]) -> Vec<Bytes> {
        let places: Vec<_> =
            (0..self.indices.len()).filter(|&place| own.contains(&self.indices[place])).collect();
        if places.is_empty() {
            return Vec::new();
        }
        let join = |variable: &str, item: &dyn Fn(usize) -> String| {
            let items: Vec<_> = places.iter().map(|&place| item(place)).collect();
            join_pair(variable.as_bytes(), items.join(",").as_bytes())
        };
        // A driver numbers only the devices that the task can open.
        let name = |names: &[String], place: usize| match self.open.get(task) {
            Some(open) if names[place].parse::<u32>().is_ok() => {
                (0..place.min(64)).filter(|bit| open >> bit & 1 == 1).count().to_string()
            }
            _ => names[place].clone(),
        };
        let mut all = vec![
            join("SLURM_STEP_GPUS", &|place| self.indices[place].to_string()),
            format!("SLURM_GPUS_ON_NODE={}", places.len()).into(),
        ];
        all.extend(self.names.iter().map(|(vendor, names)| join(vendor, &|at| name(names, at))));
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn told(cuda: &str, open: Option<&str>, own: &[u32]) -> Vec<Bytes> {
        let gpus = StepGpus::read(|name| match name {
            "SLURM_STEP_GPUS" => Some("2,5,7".into()),
            "CUDA_VISIBLE_DEVICES" => Some(cuda.into()),
            OPEN_GPUS => open.map(String::from),
            _ => None,
        });
        gpus.variables(1, own)
    }

    #[test]
    fn a_rank_is_told_of_its_gpus_by_the_names_that_its_driver_has_for_them() {
        let free = ["SLURM_STEP_GPUS=5,7", "SLURM_GPUS_ON_NODE=2", "CUDA_VISIBLE_DEVICES=5,7"];
        assert_eq!(told("2,5,7", None, &[7, 5]), free);
        assert_eq!(told("0,1,2", Some("1,4"), &[7])[2], "CUDA_VISIBLE_DEVICES=0");
        assert_eq!(told("0,1,2", Some("1,5"), &[7])[2], "CUDA_VISIBLE_DEVICES=1");
        assert_eq!(told("MIG-a,MIG-b,MIG-c", Some("1,4"), &[7])[2], "CUDA_VISIBLE_DEVICES=MIG-c");
        assert!(told("2,5,7", None, &[]).is_empty());
    }
}

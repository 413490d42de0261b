//! The variables that tell a spawned rank of the GPUs that the hub has chosen for it.

use super::join_pair;
use bytes::Bytes;

/// Where Slurm confines each task to some GPUs, this lists them for each task of a node in turn,
/// as a bit for each of the step's. The step launcher sets it.
pub const OPEN_GPUS: &str = "SLURM_BROOD_OPEN_GPUS";

/// Tells keepers that the caller of `brood run` has chosen some of its GPUs. See [`callers_choice`].
pub const CHOSEN_GPUS: &str = "SLURM_BROOD_CHOSEN_GPUS";

/// Those that Slurm sets, for NVIDIA, AMD, Intel and AMD's OpenCL.
pub const VENDORS: [&str; 4] = ["CUDA_VISIBLE_DEVICES", ROCR, "ZE_AFFINITY_MASK", OPENCL];

/// AMD's driver shows only the GPUs in the first of these, and numbers them from 0. OpenCL then
/// chooses among those by the second, and HIP by the third or else by NVIDIA's variable.
const ROCR: &str = "ROCR_VISIBLE_DEVICES";
const OPENCL: &str = "GPU_DEVICE_ORDINAL";
pub const HIP: &str = "HIP_VISIBLE_DEVICES";

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// The vendor's variable that names fewer GPUs than Slurm has given this process, if any does. It
/// comes as `GIVEN;NAME=value`, with Slurm's indices of those that it has given.
pub fn callers_choice(variable: impl Fn(&str) -> Option<String>) -> Option<String> {
    let given = variable("SLURM_STEP_GPUS").or_else(|| variable("SLURM_JOB_GPUS"));
    // On a login host Slurm gives none, so any choice is the user's.
    let most = given.as_deref().map_or(usize::MAX, |given| items(given).count());
    let set = VENDORS.into_iter().chain([HIP]).filter_map(|name| Some((name, variable(name)?)));
    let (name, value) = set.min_by_key(|(_, value)| items(value).count())?;
    (items(&value).count() < most).then(|| format!("{};{name}={value}", given.unwrap_or_default()))
}

/// The GPUs of a step on one node, as its variables say before Slurm binds any task.
#[derive(Clone, Debug, Default)]
pub struct StepGpus {
    /// Those that ranks may have, by Slurm's indices and in the caller's order.
    pub indices: Vec<u32>,
    /// All of the step's.
    all: Vec<u32>,
    /// Each vendor's variable, with its name for each of those: a number, or the UUID of a MIG.
    names: Vec<(&'static str, Vec<String>)>,
    open: Vec<u64>,
    /// The caller's variable, if it names none of them, or in words that only the driver knows.
    pub verbatim: Option<Bytes>,
}

impl StepGpus {
    pub fn read(variable: impl Fn(&str) -> Option<String>) -> Self {
        let list = |name| -> Vec<String> {
            variable(name).iter().flat_map(|text| items(text)).map(String::from).collect()
        };
        let all: Vec<_> = list("SLURM_STEP_GPUS").iter().flat_map(|n| n.parse()).collect();
        let names = VENDORS.into_iter().map(|vendor| (vendor, list(vendor)));
        let mut gpus = Self {
            names: names.filter(|(_, names)| names.len() == all.len()).collect(),
            open: list(OPEN_GPUS).iter().flat_map(|mask| mask.parse()).collect(),
            indices: all.clone(),
            all,
            verbatim: None,
        };
        variable(CHOSEN_GPUS)
            .filter(|_| !gpus.all.is_empty())
            .and_then(|choice| gpus.keep_to(&choice));
        gpus
    }

    /// Takes a [`callers_choice`]. Where the job has other GPUs than the caller, those in the same
    /// places are kept.
    fn keep_to(&mut self, choice: &str) -> Option<()> {
        let (given, (name, value)) =
            choice.split_once(';').and_then(|(a, b)| Some((a, b.split_once('=')?)))?;
        let given: Vec<u32> = items(given).flat_map(str::parse).collect();
        let names = self.names.iter().find(|(vendor, _)| *vendor == name).map(|(_, names)| names);
        let by_index = names.is_some_and(|names| {
            names.iter().flat_map(|n| n.parse::<u32>()).eq(self.all.iter().copied())
        });
        let pool = if !given.is_empty() && given.iter().all(|gpu| self.all.contains(gpu)) {
            &given
        } else {
            &self.all
        };
        let find = |item: &str| match item.parse::<u32>() {
            Ok(number) if !given.is_empty() || names.is_none() => {
                let place = given.iter().position(|&gpu| by_index && gpu == number);
                pool.get(place.unwrap_or(number as usize))
            }
            _ => self.all.get(names?.iter().position(|known| known == item)?),
        };
        let found: Vec<_> = items(value).filter_map(find).copied().collect();
        let is_numeric = items(value).all(|item| item.parse::<u32>().is_ok());
        let is_understood = is_numeric || found.len() == items(value).count();
        self.indices.retain(|gpu| is_understood && found.contains(gpu));
        self.indices.sort_by_key(|gpu| found.iter().position(|other| other == gpu));
        let value = if is_numeric { "" } else { value };
        self.verbatim = self.indices.is_empty().then(|| format!("{name}={value}").into());
        Some(())
    }

    /// As `NAME=value`, for the task of this number on the node. None if it has none of the step's.
    pub fn variables(&self, task: usize, own: &[u32]) -> Vec<Bytes> {
        let own = self.indices.iter().filter(|gpu| own.contains(gpu));
        let places: Vec<_> =
            own.filter_map(|gpu| self.all.iter().position(|of| of == gpu)).collect();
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
            join("SLURM_STEP_GPUS", &|place| self.all[place].to_string()),
            format!("SLURM_GPUS_ON_NODE={}", places.len()).into(),
        ];
        let among_own =
            |place| places.iter().take_while(|&&other| other != place).count().to_string();
        let of_amd = self.names.iter().find(|(vendor, _)| *vendor == ROCR);
        let renumbers = of_amd.is_some_and(|(_, names)| {
            places.len() < names.len() || places.iter().any(|&at| name(names, at) != among_own(at))
        });
        all.extend(self.names.iter().map(|(vendor, names)| match *vendor {
            OPENCL if renumbers => join(vendor, &among_own),
            _ => join(vendor, &|place| name(names, place)),
        }));
        all.extend(renumbers.then(|| join(HIP, &among_own)));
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

    /// What a keeper with the GPUs 2, 5 and 7, by these names, makes of a caller's variables.
    fn kept(names: &str, given: Option<&str>, chosen: &str) -> (Vec<u32>, Option<Bytes>) {
        let choice = callers_choice(|name| match name {
            "SLURM_JOB_GPUS" => given.map(String::from),
            "CUDA_VISIBLE_DEVICES" => Some(chosen.into()),
            _ => None,
        });
        let gpus = StepGpus::read(|name| match name {
            "SLURM_STEP_GPUS" => Some("2,5,7".into()),
            "CUDA_VISIBLE_DEVICES" => Some(names.into()),
            CHOSEN_GPUS => choice.clone(),
            _ => None,
        });
        (gpus.indices, gpus.verbatim)
    }

    #[test]
    fn the_callers_choice_is_read_in_the_names_that_the_caller_has() {
        for (names, given, chosen, indices) in [
            ("2,5,7", Some("2,5,7"), "7,2", &[7, 2][..]),
            ("0,1,2", Some("2,5,7"), "2", &[7]),
            ("2,5,7", Some("0,1,3"), "3", &[7]),
            ("2,5,7", Some("5"), "5", &[2, 5, 7]),
            ("2,5,7", None, "5", &[5]),
            ("MIG-a,MIG-b,MIG-c", Some("2,5,7"), "MIG-b", &[5]),
        ] {
            assert_eq!(kept(names, given, chosen), (indices.into(), None), "{chosen} of {names}");
        }
        for (chosen, told) in [("", ""), ("9", ""), ("-1", "-1"), ("GPU-f00", "GPU-f00")] {
            let told = format!("CUDA_VISIBLE_DEVICES={told}").into();
            assert_eq!(kept("2,5,7", Some("2,5,7"), chosen), (Vec::new(), Some(told)));
        }
    }
}

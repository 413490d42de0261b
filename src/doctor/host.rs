//! The checks that need no job.

use super::{Finding, Problem, Srun, failure, warning};
use crate::net::ports::DEFAULT_RANGE;
use crate::slurm::{self, Site};

/// A small `srun` listens on up to four ports and its hub on one. Every child is another `srun`.
const PORTS_PER_STEP: u32 = 4;

/// With fewer ports, one modest family can use up the range.
const FEW_PORTS: u32 = 100;

/// What `scontrol show config` printed.
pub struct Config(String);

impl Config {
    pub fn read(srun: &Srun) -> Result<Self, Problem> {
        let fix = "start slurmctld and munged, and check that `sinfo` works on this host";
        let text = srun.ask("scontrol", &["show", "config"]).map_err(|why| failure(why, fix))?;
        Ok(Self(text))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        let mut pairs = self.0.lines().filter_map(|line| line.split_once('='));
        let (_, value) = pairs.find(|(name, _)| name.trim() == key)?;
        Some(value.trim()).filter(|&value| value != "(null)")
    }
}

pub fn settings(site: Result<Site, String>) -> Finding {
    let fix = "correct that setting, or remove it";
    let site = site.map_err(|why| failure(why, fix))?;
    site.settings().map_err(|why| failure(why, fix))?;
    let Some(path) = site.settings_file.map(std::path::PathBuf::from) else {
        return Ok("the BROOD_* variables are valid".into());
    };
    let state = if path.exists() { "is valid" } else { "is absent, so the defaults apply" };
    Ok(format!("{} {state}", path.display()))
}

pub fn ports(config: &Config) -> Finding {
    let fix = "check SrunPortRange in slurm.conf";
    let range = slurm::site().map_err(|why| failure(why, fix))?.cluster.ports;
    let (first, last, count) = (range.start(), range.end(), range.len() as u32);
    if range == DEFAULT_RANGE && config.get("SrunPortRange").is_none_or(|set| set == "0-0") {
        return Ok(format!("no SrunPortRange: the nodes must reach this host on {first}-{last}"));
    }
    let steps = count / PORTS_PER_STEP;
    let text = format!("SrunPortRange={first}-{last} has room for about {steps} steps on a host");
    if count < FEW_PORTS {
        return Err(warning(text, "widen it in slurm.conf: each spawned world is a step"));
    }
    Ok(text)
}

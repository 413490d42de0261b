//! The checks that need no job.

use super::{Finding, Problem, Srun, failure, warning};
use crate::net::ports::DEFAULT_RANGE;
use crate::slurm::installation::{self, PLUGIN};
use crate::slurm::{self, RELEASE};
use std::path::{Path, PathBuf};

/// A small `srun` listens on up to four ports and its hub on one. Every child is another `srun`.
const PORTS_PER_STEP: u32 = 4;

/// With fewer ports, one modest family can use up the range.
const FEW_PORTS: u32 = 100;

const REBUILD: &str =
    "build brood against the Slurm that runs here, with `make install SLURM_PREFIX=DIR`";

/// What `scontrol show config` printed.
pub struct Config(String);

impl Config {
    pub fn read(srun: &Srun) -> Result<Self, Problem> {
        let fix = "start slurmctld and munged, and check that `sinfo` works on this host";
        let text = srun.ask("scontrol", &["show", "config"]).map_err(|why| failure(why, fix))?;
        slurm::load(1).map_err(|why| failure(why, REBUILD))?;
        Ok(Self(text))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        let mut pairs = self.0.lines().filter_map(|line| line.split_once('='));
        let (_, value) = pairs.find(|(name, _)| name.trim() == key)?;
        Some(value.trim()).filter(|&value| value != "(null)")
    }

    pub fn plugin_directories(&self) -> impl Iterator<Item = &Path> {
        self.get("PluginDir").into_iter().flat_map(|list| list.split(':')).map(Path::new)
    }
}

pub fn release(srun: &Srun) -> Finding {
    let fix = "put Slurm's commands on PATH, on a host that has its configuration";
    let text = srun.ask("srun", &["--version"]).map_err(|why| failure(why, fix))?;
    let version = installation::version_in(&text).unwrap_or(&text);
    if installation::release_of(version) != RELEASE {
        return Err(failure(format!("brood is built for Slurm {RELEASE}, not {version}"), REBUILD));
    }
    Ok(format!("brood {} for Slurm {RELEASE} suits {version}", env!("CARGO_PKG_VERSION")))
}

/// The one that Slurm would take, or else the one that belongs to this executable.
pub fn find_plugin(config: &Config) -> Result<PathBuf, Problem> {
    let own = installation::plugin_of(&std::env::current_exe().unwrap_or_default());
    let listed = config.plugin_directories().map(|place| place.join(PLUGIN));
    listed.chain([own.clone()]).find(|path| path.is_file()).ok_or_else(|| {
        failure(
            format!("{PLUGIN} is neither in PluginDir nor at {}", own.display()),
            "cargo alone does not install it. In brood's source directory, run `make install`, \
             or build a package with `make deb` or `make rpm`",
        )
    })
}

pub fn listed(srun: &Srun, config: &Config, plugin: &Path) -> Finding {
    let text = srun.ask("srun", &["--mpi=list"]).unwrap_or_else(|why| why);
    let is_ours = |line: &str| line.trim_start_matches("srun:").trim() == "brood";
    if text.lines().any(is_ours) {
        return Ok(format!("`srun --mpi=list` shows brood, from {}", plugin.display()));
    }
    let directory = plugin.parent().unwrap_or(plugin);
    let fix = if config.plugin_directories().any(|listed| listed == directory) {
        format!("give this host the controller's slurm.conf; if it has that, {REBUILD}")
    } else {
        let (old, new) = (config.get("PluginDir").unwrap_or_default(), directory.display());
        format!("set PluginDir={old}:{new} in slurm.conf on every host, and restart the daemons")
    };
    Err(failure(format!("`srun --mpi=list` does not show brood\n{text}"), fix))
}

/// The `brood` that the plugin will start.
pub fn executable(plugin: &Path) -> Result<PathBuf, Problem> {
    installation::executable_of(plugin).ok_or_else(|| {
        failure(
            format!("there is no bin/brood that belongs to {}", plugin.display()),
            "leave the plugin where `make install` put it; a symbolic link to it may lie anywhere",
        )
    })
}

/// A line for each node, with its name and the CPUs that slurm.conf gives it.
pub fn cpu_counts(srun: &Srun) -> Result<String, Problem> {
    let counts = srun.ask("sinfo", &["--all", "--Node", "--noheader", "--format=%N %c"]);
    counts.map_err(|why| failure(why, "check that `sinfo` works on this host"))
}

pub fn settings() -> Finding {
    slurm::site()
        .and_then(|site| site.settings())
        .map_err(|why| failure(why, "correct that setting, or remove it"))?;
    let path = slurm::conf_path("brood.conf");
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

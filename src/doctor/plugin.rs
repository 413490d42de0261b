//! The checks of an admin's installation.

use super::host::{self, Config};
use super::survey::PLUGIN_VARIABLE;
use super::{Finding, Problem, Report, Srun, failure, nodes, plugstack};
use crate::slurm::installation::{self, PLUGIN};
use crate::slurm::{self, RELEASE};
use std::path::{Path, PathBuf};

const REBUILD: &str =
    "build brood against the Slurm that runs here, with `make install SLURM_PREFIX=DIR`";

const NO_SPAWN: &str = "restart slurmd on nodes that were running when brood was installed, and let \
    the nodes reach this host on the ports above";

pub fn run_checks(srun: &Srun, report: &mut Report) -> Option<()> {
    report.note("release", release(srun))?;
    let config = report.need("controller", Config::read(srun))?;
    report.need("controller", slurm::load(1).map_err(|why| failure(why, REBUILD)))?;
    let plugin = report.need("plugin", find_plugin(&config))?;
    report.note("plugin", listed(srun, &config, &plugin));
    let line = plugstack::Line::find(&config);
    report.note("plugstack", plugstack::check(line.as_ref(), &config, &plugin));
    if let Some(line) = &line {
        report.note("lua", line.script(&config));
    }
    report.note("settings", host::settings(slurm::site()));
    report.note("ports", host::ports(&config));
    if report.failed {
        return None;
    }
    let brood = report.need("nodes", executable(&plugin))?;
    let probe = |mpi: &str, what| {
        let mut step = srun.step(mpi);
        srun.probe(step.env(PLUGIN_VARIABLE, &plugin), &brood, what)
    };
    let survey = report.need("nodes", nodes::survey(probe("none", "version"), &brood))?;
    report.note("nodes", survey.installation(&brood, Some(&plugin)))?;
    report.note("kernel", survey.kernels(line.is_some()));
    let counts = report.need("binding", cpu_counts(srun))?;
    report.note("binding", survey.binding(config.get("TaskPlugin").unwrap_or_default(), &counts));
    report.note("spawn", nodes::spawn(probe("brood", "spawn"), NO_SPAWN))?;
    report.note("libpmix", nodes::libpmix(probe("brood", "pmix")))
}

impl Config {
    pub fn plugin_directories(&self) -> impl Iterator<Item = &Path> {
        self.get("PluginDir").into_iter().flat_map(|list| list.split(':')).map(Path::new)
    }
}

fn release(srun: &Srun) -> Finding {
    let fix = "put Slurm's commands on PATH, on a host that has its configuration";
    let text = srun.ask("srun", &["--version"]).map_err(|why| failure(why, fix))?;
    let version = installation::version_in(&text).unwrap_or(&text);
    if installation::release_of(version) != RELEASE {
        return Err(failure(format!("brood is built for Slurm {RELEASE}, not {version}"), REBUILD));
    }
    Ok(format!("brood {} for Slurm {RELEASE} suits {version}", env!("CARGO_PKG_VERSION")))
}

/// The one that Slurm would take, or else the one that belongs to this executable.
fn find_plugin(config: &Config) -> Result<PathBuf, Problem> {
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

fn listed(srun: &Srun, config: &Config, plugin: &Path) -> Finding {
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
fn executable(plugin: &Path) -> Result<PathBuf, Problem> {
    installation::executable_of(plugin).ok_or_else(|| {
        failure(
            format!("there is no bin/brood that belongs to {}", plugin.display()),
            "leave the plugin where `make install` put it; a symbolic link to it may lie anywhere",
        )
    })
}

/// A line for each node, with its name and the CPUs that slurm.conf gives it.
fn cpu_counts(srun: &Srun) -> Result<String, Problem> {
    let counts = srun.ask("sinfo", &["--all", "--Node", "--noheader", "--format=%N %c"]);
    counts.map_err(|why| failure(why, "check that `sinfo` works on this host"))
}

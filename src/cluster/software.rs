//! Finds the programs and plugins that a cluster is made of.

use super::{Options, OrCannot, Result};
use crate::slurm::{RELEASE, installation};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

pub struct Software {
    pub brood: PathBuf,
    pub plugin: Option<PathBuf>,
    pub slurm_prefix: PathBuf,
    /// The directory of Slurm's own plugins.
    pub slurm_plugins: PathBuf,
    /// The year of Slurm's release, such as 22.
    pub slurm_year: u32,
    pub slurmctld: PathBuf,
    pub slurmd: PathBuf,
    pub sinfo: PathBuf,
    pub munged: PathBuf,
    pub ip: PathBuf,
    /// The user's `PATH`, with this brood and this Slurm in front.
    pub path: OsString,
}

const INSTALL_SLURM: &str = "install Slurm (Debian: slurmctld slurmd slurm-client \
                             slurm-wlm-basic-plugins), or give its prefix with --slurm";

impl Software {
    pub fn find(options: &Options) -> Result<Self> {
        let brood = env::current_exe().or_cannot("find this executable")?;
        let prefix = std::path::absolute(&options.slurm).or_cannot("use the --slurm prefix")?;
        let slurm = |name: &str| {
            let path = prefix.join(name);
            let missing = format!("{} is missing: {INSTALL_SLURM}", path.display());
            path.is_file().then_some(path).ok_or(missing)
        };
        let slurmd = slurm("sbin/slurmd")?;
        let (srun, version) = (slurm("bin/srun")?, version(&slurmd)?);

        let mut path = user_path();
        for program in [&srun, &brood] {
            let name = program.file_name().unwrap_or_default();
            if search(&path, name.as_ref()).as_ref() != Some(program) {
                path.splice(..0, program.parent().map(Path::to_owned));
            }
        }
        Ok(Self {
            plugin: (!options.no_plugin).then(|| plugin(&brood, &version)).transpose()?,
            slurm_plugins: slurm_plugins(&prefix)?,
            slurm_year: version.split('.').next().and_then(|year| year.parse().ok()).unwrap_or(0),
            slurmctld: slurm("sbin/slurmctld")?,
            sinfo: slurm("bin/sinfo")?,
            munged: system_program("munged", "munge")?,
            ip: system_program("ip", "iproute2")?,
            path: env::join_paths(path).or_cannot("put brood and Slurm on PATH")?,
            slurm_prefix: prefix,
            slurmd,
            brood,
        })
    }
}

pub fn user_path() -> Vec<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into())).collect()
}

fn search(directories: &[PathBuf], name: &Path) -> Option<PathBuf> {
    directories.iter().map(|directory| directory.join(name)).find(|path| path.is_file())
}

/// Looks in the sbin directories too, which an ordinary user's `PATH` lacks.
fn system_program(name: &str, package: &str) -> Result<PathBuf> {
    let mut directories = user_path();
    directories.retain(|directory| directory.is_absolute());
    directories.extend(["/usr/local/sbin", "/usr/sbin", "/sbin"].map(PathBuf::from));
    search(&directories, name.as_ref())
        .ok_or_else(|| format!("the program {name} is missing: install the package {package}"))
}

/// Such as "22.05.8".
fn version(slurmd: &Path) -> Result<String> {
    let action = format!("run {} -V", slurmd.display());
    let output = Command::new(slurmd).arg("-V").output().or_cannot(&action)?;
    let text = String::from_utf8_lossy(&output.stdout);
    let complaint = String::from_utf8_lossy(&output.stderr);
    installation::version_in(&text).map(str::to_owned).ok_or(complaint.trim()).or_cannot(action)
}

fn plugin(brood: &Path, version: &str) -> Result<PathBuf> {
    let plugin = installation::plugin_of(brood);
    if !plugin.is_file() {
        return Err(format!(
            "the plugin {} is missing; cargo alone does not install it. In brood's source \
             directory, run `make install PREFIX=DIR`, then use DIR/bin/brood",
            plugin.display()
        ));
    }
    if installation::release_of(version) != RELEASE {
        return Err(format!(
            "this brood was built for Slurm {RELEASE}, and Slurm {version} would refuse its plugin: \
             build it again with `make install SLURM_PREFIX=DIR`"
        ));
    }
    Ok(plugin)
}

fn slurm_plugins(prefix: &Path) -> Result<PathBuf> {
    let multiarch = fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten();
    [prefix.join("lib/slurm"), prefix.join("lib64/slurm")]
        .into_iter()
        .chain(multiarch.map(|entry| entry.path().join("slurm-wlm")))
        .find(|directory| directory.join("auth_munge.so").is_file())
        .ok_or_else(|| {
            format!("Slurm's auth_munge.so is not under {}: {INSTALL_SLURM}", prefix.display())
        })
}

//! slurm.conf and the files beside it.

use super::{HEAD, HOME, Options, OrCannot, Result, Software, mounts};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// The first node's port. The nodes may share a network, so each has its own.
const NODE_PORTS: u16 = 17001;

/// Each file's mode and content, by name.
pub type Files = BTreeMap<OsString, (u32, Vec<u8>)>;

pub fn path() -> PathBuf {
    format!("{HOME}/etc/slurm.conf").into()
}

pub fn files(options: &Options, software: &Software) -> Result<Files> {
    let plugin = software.plugin.as_ref().filter(|_| !options.no_plugstack);
    let plugstack = plugin.map(|path| format!("optional {}\n", path.display()));
    // From 21.08 until 24.05 some cgroup plugin must load, though nothing here uses it.
    let cgroup = match software.slurm_year {
        ..21 => "",
        21..24 => "CgroupPlugin=cgroup/v1\n",
        24.. => "CgroupPlugin=disabled\n",
    };
    let own = [
        ("slurm.conf", slurm_conf(options, software)?),
        ("plugstack.conf", plugstack.unwrap_or_default()),
        ("cgroup.conf", cgroup.into()),
    ];
    let mut files = Files::from(own.map(|(name, text)| (name.into(), (0o644, text.into_bytes()))));
    if options.gpus > 0 {
        let lines = gpus(options).map(|device| format!("Name=gpu File={device}\n"));
        files.insert("gres.conf".into(), (0o644, lines.collect::<String>().into_bytes()));
    }
    for path in &options.file {
        let action = format!("read {}", path.display());
        let content = fs::read(path).or_cannot(&action)?;
        let executable = path.metadata().or_cannot(&action)?.permissions().mode() & 0o100 != 0;
        let name = path.file_name().unwrap_or_default();
        files.insert(name.into(), (if executable { 0o755 } else { 0o644 }, content));
    }
    Ok(files)
}

fn gpus(options: &Options) -> impl Iterator<Item = String> {
    (0..options.gpus).map(|index| format!("{HOME}/gpu{index}"))
}

pub fn write(options: &Options, files: &Files) -> Result<()> {
    for device in gpus(options) {
        // Slurm takes any character device for a GPU, but no plain file.
        std::os::unix::fs::symlink("/dev/null", device).or_cannot("make a GPU")?;
    }
    for (name, (mode, content)) in files {
        mounts::write(path().with_file_name(name), *mode, content)?;
    }
    fs::copy(path(), format!("{HOME}/log/slurm.conf")).map(drop).or_cannot("keep slurm.conf")
}

fn slurm_conf(options: &Options, software: &Software) -> Result<String> {
    let user = rustix::process::geteuid().as_raw();
    let mut plugins = plain(&software.slurm_plugins)?.to_owned();
    let mut mpi = "none";
    if let Some(directory) = software.plugin.as_deref().and_then(Path::parent) {
        plugins = format!("{}:{plugins}", plain(directory)?);
        mpi = "brood";
    }
    let mut own = format!(
        "ClusterName=brood
         SlurmctldHost={HEAD}
         SlurmUser={user}
         SlurmdUser={user}
         PluginDir={plugins}
         MpiDefault={mpi}
         StateSaveLocation={HOME}/state
         SlurmdSpoolDir={HOME}/spool/%n
         SlurmctldPidFile={HOME}/state/slurmctld.pid
         SlurmdPidFile={HOME}/spool/%n.pid
         SlurmctldLogFile={HOME}/log/slurmctld.log
         SlurmdLogFile={HOME}/log/slurmd-%n.log
         ProctrackType=proctrack/linuxproc
         SelectType=select/cons_tres
         SelectTypeParameters=CR_CPU
         SlurmdParameters=config_overrides
         SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,bf_interval=1
         ReturnToService=2
         MailProg=/bin/true
         KillWait=3
         PartitionName=all Nodes=ALL Default=YES"
    );
    if options.ipv6 {
        own += "\nCommunicationParameters=EnableIPv6,DisableIPv4";
    }
    let mut resources = vec![format!("CPUs={}", options.cpus), "RealMemory=4096".into()];
    if options.gpus > 0 {
        own += "\nGresTypes=gpu";
        resources.push(format!("Gres=gpu:{}", options.gpus));
    }
    let mut lines = merge(own.lines().map(str::trim), &options.conf);
    let is_for_one = |text: &&String| text.split('=').next().is_some_and(|key| key.contains(':'));
    let of_all: Vec<_> = options.node_conf.iter().filter(|it| !is_for_one(it)).cloned().collect();
    let of_all = merge(resources.iter().map(String::as_str), &of_all);
    for (name, port) in options.node_names().zip(NODE_PORTS..) {
        let own = options.node_conf.iter().filter_map(|it| it.strip_prefix(&format!("{name}:")));
        let own: Vec<_> = own.map(String::from).collect();
        let attributes = merge(of_all.iter().map(String::as_str), &own).join(" ");
        lines.push(format!("NodeName={name} NodeHostname={name} Port={port} {attributes}"));
    }
    Ok(lines.join("\n") + "\n")
}

/// The settings of `own` whose keys `extra` does not set, then `extra`.
fn merge<'a>(own: impl Iterator<Item = &'a str>, extra: &'a [String]) -> Vec<String> {
    let key = |line: &str| line.split('=').next().unwrap_or(line).trim().to_ascii_lowercase();
    let kept = own.filter(|line| extra.iter().all(|other| key(other) != key(line)));
    kept.map(str::to_owned).chain(extra.iter().cloned()).collect()
}

/// A path that Slurm's configuration files can name.
fn plain(path: &Path) -> Result<&str> {
    let special = |c: char| c.is_whitespace() || ":#\"\\".contains(c);
    path.to_str().filter(|text| !text.contains(special)).ok_or_else(|| {
        format!(
            "Slurm cannot load plugins from {}: install to a path without spaces or any of : # \" \\",
            path.display()
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_extra_line_replaces_the_own_line_for_its_key_in_any_letter_case() {
        let extra = ["killwait = 9".to_owned(), "MaxStepCount=3".to_owned()];
        let lines = merge(["KillWait=3", "MailProg=/bin/true"].into_iter(), &extra);
        assert_eq!(lines, ["MailProg=/bin/true", "killwait = 9", "MaxStepCount=3"]);
    }

    #[test]
    fn a_plugin_path_that_slurm_would_split_is_refused() {
        assert_eq!(plain(Path::new("/opt/brood/lib")), Ok("/opt/brood/lib"));
        assert!(plain(Path::new("/opt/my brood")).unwrap_err().contains("/opt/my brood"));
    }
}

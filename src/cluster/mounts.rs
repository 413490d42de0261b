//! What each host sees of the file system.

use super::{HOME, Options, OrCannot, Result, Software, network, software};
use rustix::fs::{Mode, OFlags};
use rustix::mount::{self, MountFlags, MountPropagationFlags};
use std::collections::BTreeSet;
use std::ffi::CStr;
use std::fs::{self, Permissions};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{env, io};

/// The paths that must stay visible on every host, even if they lie under /tmp.
pub fn needed_paths(options: &Options, software: &Software) -> Vec<PathBuf> {
    let mut paths = vec![software.brood.clone(), software.slurm_prefix.clone()];
    paths.extend(env::current_dir());
    paths.extend(software::user_path());
    paths.extend(env::var_os("HOME").map(PathBuf::from));
    // These may well be plain /tmp, and do not ask for all of it.
    let mentioned = options.command.iter().cloned().chain(env::var_os("TMPDIR"));
    paths.extend(mentioned.map(PathBuf::from).filter(|path| !is_scratch(path)));
    let resolved: Vec<_> = paths.iter().filter_map(|path| path.canonicalize().ok()).collect();
    paths.extend(resolved.into_iter().filter(|path| !is_scratch(path)));
    paths
}

const SCRATCH: [&str; 2] = ["/tmp", "/dev/shm"];

fn is_scratch(path: &Path) -> bool {
    SCRATCH.iter().any(|scratch| path == Path::new(scratch))
}

/// Sets up the head, whose view the other hosts start from.
pub fn head(options: &Options, needed: &[PathBuf]) -> Result<()> {
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    mount::mount_change("/", private).or_cannot("make the mounts private")?;
    new("proc", "/proc", MountFlags::empty(), c"")?;
    // Even as root, the daemons cannot reach the machine's kernel settings or cgroups.
    bind("/proc/sys", "/proc/sys")?;
    mount::mount_remount("/proc/sys", MountFlags::BIND | MountFlags::RDONLY | HARMLESS, "")
        .or_cannot("protect /proc/sys")?;
    sysfs()?;

    let logs = options.keep_logs.as_deref().map(|directory| {
        let opened = fs::create_dir_all(directory).and_then(|()| hold(directory));
        opened.or_cannot(format!("keep logs in {}", directory.display()))
    });
    let logs = logs.transpose()?;
    let outside = needed.iter().filter(|path| !path.starts_with(HOME));
    cover("/run", c"mode=755", &outside.cloned().collect::<Vec<_>>())?;
    for name in ["", "etc", "hosts", "log", "spool", "state", "../munge"] {
        directory(&format!("{HOME}/{name}"))?;
    }
    if let Some(logs) = logs {
        bind(held(&logs), format!("{HOME}/log"))?;
    }

    replace("/etc/hosts", &network::hosts_file(options))?;
    if let Ok(text) = fs::read_to_string("/etc/nsswitch.conf") {
        let others = text.lines().filter(|line| !line.starts_with("hosts:"));
        let lines: Vec<_> = others.chain(["hosts: files\n"]).collect();
        replace("/etc/nsswitch.conf", &lines.join("\n"))?;
    }
    if options.private_tmp { scratch(needed) } else { Ok(()) }
}

/// Sets up a host other than the head.
pub fn host(options: &Options, needed: &[PathBuf]) -> Result<()> {
    if options.separate_hosts {
        sysfs()?;
    }
    cover("/run/munge", c"mode=755", &[])?;
    scratch(needed)
}

/// Creates a directory that everyone can read, whatever the umask.
pub fn directory(path: &str) -> Result<()> {
    fs::create_dir(path)
        .and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o755)))
        .or_cannot(format!("create {path}"))
}

/// Creates a file with exactly this mode.
pub fn write(path: impl AsRef<Path>, mode: u32, content: &[u8]) -> Result<()> {
    let path = path.as_ref();
    fs::write(path, content)
        .and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
        .or_cannot(format!("write {}", path.display()))
}

fn scratch(needed: &[PathBuf]) -> Result<()> {
    // Someone who works in /tmp itself needs all of it, files made later included.
    let unneeded = |directory: &&str| !needed.iter().any(|path| path == Path::new(directory));
    let mut directories = SCRATCH.into_iter().filter(unneeded);
    directories.try_for_each(|directory| cover(directory, c"mode=1777", needed))
}

/// A new /sys lists the interfaces of this host's network.
fn sysfs() -> Result<()> {
    new("sysfs", "/sys", MountFlags::RDONLY, c"")?;
    cover("/sys/fs/cgroup", c"mode=755", &[])
}

/// Hides a directory under an empty one, except for its entries that lead to `needed` paths.
fn cover(directory: &str, mode: &CStr, needed: &[PathBuf]) -> Result<()> {
    let below = needed.iter().filter_map(|path| path.strip_prefix(directory).ok()?.iter().next());
    let entries: BTreeSet<_> = below.filter(|name| *name != "..").collect();
    let entries = entries.into_iter().map(|name| Path::new(directory).join(name));
    let kept: Vec<_> = entries.filter_map(|path| Some((hold(&path).ok()?, path))).collect();
    new("tmpfs", directory, MountFlags::empty(), mode)?;
    for (entry, path) in kept {
        let source = held(&entry);
        let made = if source.is_dir() { fs::create_dir(&path) } else { fs::write(&path, "") };
        made.or_cannot(format!("keep {} visible", path.display()))?;
        bind(source, path)?;
    }
    Ok(())
}

/// Opens a path so that [`held`] still reaches it once it is hidden.
fn hold(path: &Path) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
}

fn held(file: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn replace(file: &str, text: &str) -> Result<()> {
    let copy = format!("{HOME}/{}", file.trim_start_matches('/').replace('/', "-"));
    write(&copy, 0o644, text.as_bytes())?;
    bind(copy, file)
}

const HARMLESS: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

fn new(kind: &str, target: &str, flags: MountFlags, data: &CStr) -> Result<()> {
    mount::mount(kind, target, kind, flags | HARMLESS, data)
        .or_cannot(format!("mount a new {kind} on {target}"))
}

fn bind(source: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<()> {
    let target = target.as_ref();
    mount::mount_bind_recursive(source.as_ref(), target)
        .or_cannot(format!("mount over {}", target.display()))
}

//! Makes the cluster's namespaces, and manages the privileges that an ordinary user has in them.

use super::{OrCannot, Result};
use rustix::process::{self, Signal};
use rustix::thread::{self, CapabilitySet, UnshareFlags};
use std::fs;

/// What process 1 needs to set up hosts, and `--on` to enter them.
const PRIVILEGES: [CapabilitySet; 4] = [
    CapabilitySet::SYS_ADMIN,
    CapabilitySet::SYS_CHROOT,
    CapabilitySet::SYS_PTRACE,
    CapabilitySet::NET_ADMIN,
];

/// Gives the calling thread its own copy of what `flags` name.
#[expect(deprecated, reason = "only unsharing the descriptor table is unsound")]
pub fn unshare(flags: UnshareFlags) -> rustix::io::Result<()> {
    thread::unshare(flags - UnshareFlags::FILES)
}

/// The namespaces that each host has to itself.
pub fn of_a_host() -> UnshareFlags {
    UnshareFlags::NEWNS | UnshareFlags::NEWUTS | UnshareFlags::NEWIPC
}

/// Makes the next child the process 1 of new namespaces. The caller must have only one thread.
pub fn isolate() -> Result<()> {
    let flags = of_a_host() | UnshareFlags::NEWNET | UnshareFlags::NEWPID;
    if process::geteuid().is_root() {
        return unshare(flags).map_err(|error| {
            format!("cannot create namespaces: {error}. A container needs CAP_SYS_ADMIN for this")
        });
    }
    isolate_as_user(flags).map_err(|error| {
        format!(
            "cannot create a user namespace: {error}. Run this as root, or have these sysctls \
             allow it: user.max_user_namespaces, kernel.unprivileged_userns_clone, \
             kernel.apparmor_restrict_unprivileged_userns"
        )
    })
}

/// The user keeps their own id: as a pretended root, slurmd would die in `setgroups`.
fn isolate_as_user(flags: UnshareFlags) -> std::io::Result<()> {
    let (user, group) = (process::geteuid().as_raw(), process::getegid().as_raw());
    unshare(flags | UnshareFlags::NEWUSER)?;
    fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;

    // Only ambient capabilities outlast an exec by a user other than root.
    let mut sets = thread::capabilities(None)?;
    sets.inheritable = PRIVILEGES.into_iter().collect();
    thread::set_capabilities(None, sets)?;
    for privilege in PRIVILEGES {
        thread::configure_capability_in_ambient_set(privilege, true)?;
    }
    Ok(())
}

/// Programs that this thread runs from now on have no more rights than their user.
pub fn keep_privileges_from_programs() -> Result<()> {
    thread::clear_ambient_capability_set().or_cannot("drop privileges")
}

/// Ties this process's life to its parent's. /proc must still be the one that the parent sees.
pub fn die_with(parent: &str) -> Result<()> {
    process::set_parent_process_death_signal(Some(Signal::KILL)).or_cannot("watch the parent")?;
    let status = fs::read_to_string("/proc/self/status").or_cannot("read /proc/self/status")?;
    match status.lines().find_map(|line| line.strip_prefix("PPid:")) {
        Some(actual) if actual.trim() == parent => Ok(()),
        _ => Err("the cluster was cancelled as it started".into()),
    }
}

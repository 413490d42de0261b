//! The programs that a wrapper has started, when their keeper and their node server have both died.
//! Nobody is their ancestor any more, so they are known by their world's name in their environment.

use crate::model::{WorldId, variable};
use crate::os::{process, procfs};

/// Kills this user's processes on this host that belong to any of these worlds.
pub fn kill(worlds: &[WorldId]) {
    let is_stray = |&pid: &i32| {
        let environment = procfs::entries(pid, "environ").unwrap_or_default();
        let world = variable(&environment, "PMIX_NAMESPACE").and_then(WorldId::from_namespace);
        world.is_some_and(|world| worlds.contains(&world))
    };
    process::kill_all(|| procfs::tree(&Vec::from_iter(procfs::own_users().filter(is_stray)), &[]));
}

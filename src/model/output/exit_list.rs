//! The list of all ranks' exit codes that hydra and Intel MPI print on request.

use super::ExitCodes;
use crate::model::{Exit, Layout, WorldId};
use std::collections::BTreeMap;

/// Follows each node's share of each world. `K` tells a world's nodes apart.
pub struct ExitList<K> {
    form: Option<ExitCodes>,
    /// Each with its number in its world.
    running: BTreeMap<(WorldId, K), (u32, Share)>,
    ended: BTreeMap<(WorldId, u32), Share>,
}

struct Share {
    host: String,
    /// As `wait` gives them, by rank.
    statuses: BTreeMap<u32, i32>,
}

impl<K> Default for ExitList<K> {
    fn default() -> Self {
        Self { form: None, running: BTreeMap::new(), ended: BTreeMap::new() }
    }
}

impl<K: Ord> ExitList<K> {
    pub fn expect(&mut self, form: ExitCodes, key: (WorldId, K), layout: &Layout, node: u32) {
        let statuses = layout.ranks_on(node).map(|rank| (rank, 0)).collect();
        self.form = Some(form);
        self.running.insert(key, (node, Share { host: layout.name(node), statuses }));
    }

    pub fn ended(&mut self, key: (WorldId, K), failed: &[(u32, Exit)]) {
        let Some((node, mut share)) = self.running.remove(&key) else { return };
        let status = |exit: Exit| exit.signal().unwrap_or(i32::from(exit.status()) << 8);
        share.statuses.extend(failed.iter().map(|&(rank, exit)| (rank, status(exit))));
        self.ended.insert((key.0, node), share);
    }

    /// Absent unless it was asked for. A node that has not told how its ranks ended is left out.
    pub fn text(&self, launcher: &str) -> Option<String> {
        let form = self.form?;
        let line = |((_, node), Share { host, statuses }): (&(WorldId, u32), &Share)| {
            let statuses = Vec::from_iter(statuses.values().map(i32::to_string)).join(",");
            match form {
                ExitCodes::Hydra => format!("[{host}] {statuses}\n"),
                ExitCodes::Intel => format!("[{host}:{node}] {statuses}\n"),
            }
        };
        let lines: String = self.ended.iter().map(line).collect();
        Some(format!("[mpiexec@{launcher}] Exit codes: {lines}"))
    }
}

//! The variables that the MPIs' own launchers give a rank, for those that brood starts in their place.

use crate::model::{Program, mpi};
use crate::wire::link::Welcome;
use bytes::Bytes;

/// `task` is the rank's place among those of its world on the node.
pub fn launchers_variables(
    welcome: &Welcome,
    program: &Program,
    (rank, task): (u32, usize),
) -> Vec<Bytes> {
    let layout = &welcome.world.layout;
    let rank = mpi::RankDescription {
        dialect: welcome.settings.dialect,
        world: welcome.world.id,
        host: &layout.name(welcome.node),
        program,
        programs: &welcome.apps,
        universe: welcome.universe,
        rank,
        size: layout.size(),
        local_rank: task as u32,
        local_size: layout.ranks_on(welcome.node).count() as u32,
        node_rank: welcome.node_ranks.get(task).copied().unwrap_or(task as u32),
        is_oversubscribed: welcome.oversubscribed,
    };
    mpi::all(|library| library.launchers_variables(&rank)).collect()
}

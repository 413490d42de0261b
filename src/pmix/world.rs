//! A world, as libpmix is told of it.
#![forbid(unsafe_code)]

use super::ffi::*;
use super::info::Infos;
use crate::model::WorldInfo;
use crate::wire::link::Welcome;

/// What a rank can get of its own world without asking anyone.
pub fn own(welcome: &Welcome, local: &[u32], directory: &[u8]) -> Infos {
    let WorldInfo { id, layout, .. } = &*welcome.world;
    let list = |ranks: &mut dyn Iterator<Item = u32>| {
        ranks.map(|rank| rank.to_string()).collect::<Vec<_>>().join(",")
    };
    let procs: Vec<_> = (0..layout.nodes()).map(|node| list(&mut layout.ranks_on(node))).collect();
    let apps = welcome.apps.iter().map(|&(_, appnum)| appnum + 1).max().unwrap_or(1);

    let mut infos = Infos::default();
    infos.text(PMIX_JOBID, id.namespace()).u32(PMIX_JOB_NUM_APPS, apps);
    infos.u32(PMIX_JOB_SIZE, layout.size()).u32(PMIX_MAX_PROCS, layout.size());
    infos.u32(PMIX_UNIV_SIZE, welcome.universe).u32(PMIX_NUM_NODES, layout.nodes());
    infos.text(PMIX_NODE_MAP, format!("raw:{}", layout.names().collect::<Vec<_>>().join(",")));
    infos.text(PMIX_PROC_MAP, format!("raw:{}", procs.join(";")));
    infos.u32(PMIX_LOCAL_SIZE, local.len() as u32).u32(PMIX_NODE_SIZE, local.len() as u32);
    infos.text(PMIX_LOCAL_PEERS, &procs[welcome.node as usize]).rank(PMIX_LOCALLDR, local[0]);
    infos.text(PMIX_TMPDIR, directory).text(PMIX_NSDIR, [directory, b"/world"].concat());
    infos.flag(PMIX_TDIR_RMCLEAN);
    if let Some(parent) = welcome.parent() {
        infos.flag(PMIX_SPAWNED).proc(PMIX_PARENT_ID, parent);
    }
    for node in 0..layout.nodes() {
        for (index, rank) in (0..).zip(layout.ranks_on(node)) {
            let mut own = Infos::default();
            own.rank(PMIX_RANK, rank).u32(PMIX_APPNUM, welcome.appnum(rank)).u32(PMIX_NODEID, node);
            own.u16(PMIX_LOCAL_RANK, index).u16(PMIX_NODE_RANK, index);
            if let Some(parent) = welcome.parent().filter(|_| node == welcome.node) {
                own.flag(PMIX_SPAWNED).proc(PMIX_PARENT_ID, parent);
            }
            infos.nested(PROC_DATA, own);
        }
    }
    infos
}

/// Another world gets no node map, or Open MPI would try shared memory with its ranks, and hang.
pub fn other(world: &WorldInfo) -> Infos {
    let mut infos = Infos::default();
    infos.u32(PMIX_JOB_SIZE, world.layout.size());
    infos
}

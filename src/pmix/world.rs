//! A world, as libpmix is told of it.
#![forbid(unsafe_code)]

use super::ffi::*;
use super::info::Infos;
use super::locality;
use super::topology::Snapshot;
use crate::model::placement::Level;
use crate::model::{WorldInfo, limits, mpi};
use crate::os::cpus::Topology;
use crate::wire::link::Welcome;
use bytes::Bytes;
use std::collections::HashMap;
use std::path::Path;

/// A rank on this node.
pub struct Local {
    pub rank: u32,
    /// Empty if it is not bound.
    pub cpus: Vec<u32>,
}

/// One of a world's programs.
pub struct App {
    pub argv: Vec<Bytes>,
    /// Empty if it is not known.
    pub directory: Bytes,
}

/// What only the node knows of its world.
pub struct NodeView<'a> {
    /// Its ranks, ascending.
    pub local: &'a [Local],
    /// What they run, as far as that is known.
    pub apps: &'a [App],
    /// A private directory for their files.
    pub directory: &'a Path,
    /// The hardware, if they are to be given that, and the pid of one of them.
    pub topology: Option<(&'a Snapshot, i32)>,
}

/// What a rank can get of its own world without asking anyone.
pub fn own(welcome: &Welcome, view: &NodeView) -> Infos {
    let (local, directory) = (view.local, view.directory.as_os_str().as_encoded_bytes());
    let WorldInfo { id, layout, .. } = &*welcome.world;
    let apps = welcome.apps.iter().map(|&(_, appnum)| appnum + 1).max().unwrap_or(1);

    let mut infos = Infos::default();
    infos.text(PMIX_JOBID, id.namespace()).u32(PMIX_JOB_NUM_APPS, apps);
    infos.u32(PMIX_JOB_SIZE, layout.size()).u32(PMIX_MAX_PROCS, layout.size());
    infos.u32(PMIX_UNIV_SIZE, welcome.universe).u32(PMIX_NUM_NODES, layout.nodes());
    // libpmix takes 3 KB for each rank of a map, in the server and again in every client.
    if layout.size() <= welcome.settings.pmix_map_size {
        add_map(&mut infos, welcome);
    } else {
        // libpmix 4 turns every client away unless it knows something of the last rank.
        let last = layout.size() - 1;
        if let Some(node) = layout.node_of(last).filter(|&node| node != welcome.node) {
            let index = layout.ranks_on(node).count() as u32 - 1;
            infos.nested(PROC_DATA, place(welcome, node, (index, last)));
        }
        infos.text(PMIX_NODE_LIST, layout.names().collect::<Vec<_>>().join(","));
        layout
            .process_mapping(limits::PMI_MESSAGE)
            .map(|mapping| infos.text(PMIX_ANL_MAP, mapping));
    }
    infos.u32(PMIX_LOCAL_SIZE, local.len() as u32).u32(PMIX_NODE_SIZE, local.len() as u32);
    infos
        .text(PMIX_LOCAL_PEERS, list(local.iter().map(|local| local.rank)))
        .rank(PMIX_LOCALLDR, local[0].rank);
    if welcome.oversubscribed {
        infos.flag(NODE_OVERSUBSCRIBED);
    }
    infos.text(PMIX_TMPDIR, directory).text(PMIX_NSDIR, [directory, b"/world"].concat());
    infos.flag(PMIX_TDIR_RMCLEAN);
    if let Some(parent) = welcome.parent() {
        infos.flag(PMIX_SPAWNED).proc(PMIX_PARENT_ID, parent);
    }
    add_apps(&mut infos, welcome, apps, view.apps);
    if let Some((snapshot, pid)) = view.topology {
        snapshot.offer(view.directory, pid, &mut infos);
    }

    let (mut topology, mut on_socket) = (Topology::default(), HashMap::new());
    for (index, &Local { rank, ref cpus }) in (0..).zip(local) {
        let mut own = place(welcome, welcome.node, (index, rank));
        let node_rank = welcome.node_ranks.get(index as usize).copied().unwrap_or(index);
        own.u16(PMIX_NODE_RANK, node_rank).rank(PMIX_GLOBAL_RANK, rank);
        own.rank(PMIX_APP_RANK, welcome.app_rank(rank));
        own.text(PMIX_HOSTNAME, layout.name(welcome.node));
        if let Some(parent) = welcome.parent() {
            own.flag(PMIX_SPAWNED).proc(PMIX_PARENT_ID, parent);
        }
        add_binding(&mut own, &mut topology, cpus);
        if let [socket] = topology.parts(Level::Package, cpus)[..] {
            let before: &mut u32 = on_socket.entry(socket).or_default();
            own.u16(PMIX_PACKAGE_RANK, std::mem::replace(before, *before + 1));
        }
        infos.nested(PROC_DATA, own);
    }
    infos
}

/// Where every rank runs. What only a rank and its neighbours ask for is left out on other nodes.
fn add_map(infos: &mut Infos, welcome: &Welcome) {
    let layout = &welcome.world.layout;
    let ranks = layout.ranks_by_node();
    let procs: Vec<_> = ranks.iter().map(|ranks| list(ranks.iter().copied())).collect();
    infos.text(PMIX_NODE_MAP, format!("raw:{}", layout.names().collect::<Vec<_>>().join(",")));
    infos.text(PMIX_PROC_MAP, format!("raw:{}", procs.join(";")));
    for (node, ranks) in (0..).zip(ranks).filter(|&(node, _)| node != welcome.node) {
        for (index, rank) in (0..).zip(ranks) {
            let mut own = place(welcome, node, (index, rank));
            own.u16(PMIX_NODE_RANK, index);
            infos.nested(PROC_DATA, own);
        }
    }
}

/// `index` counts the ranks of its node.
fn place(welcome: &Welcome, node: u32, (index, rank): (u32, u32)) -> Infos {
    let mut own = Infos::default();
    own.rank(PMIX_RANK, rank).u32(PMIX_APPNUM, welcome.appnum(rank)).u32(PMIX_NODEID, node);
    own.u16(PMIX_LOCAL_RANK, index);
    own
}

fn list(ranks: impl Iterator<Item = u32>) -> String {
    ranks.map(|rank| rank.to_string()).collect::<Vec<_>>().join(",")
}

fn add_binding(rank: &mut Infos, topology: &mut Topology, cpus: &[u32]) {
    if !cpus.is_empty() {
        rank.text(PMIX_CPUSET, locality::cpuset(cpus));
        rank.text(PMIX_LOCALITY_STRING, locality::describe(topology, cpus));
    }
}

fn add_apps(infos: &mut Infos, welcome: &Welcome, count: u32, known: &[App]) {
    let (mut leaders, mut sizes) = (vec![u32::MAX; count as usize], vec![0; count as usize]);
    for (ranks, appnum) in welcome.runs() {
        leaders[appnum as usize] = leaders[appnum as usize].min(ranks.start);
        sizes[appnum as usize] += ranks.len() as u32;
    }
    for (appnum, (&leader, &size)) in (0..).zip(leaders.iter().zip(&sizes)) {
        let mut app = Infos::default();
        app.u32(PMIX_APPNUM, appnum).u32(PMIX_APP_SIZE, size).rank(PMIX_APPLDR, leader);
        if let Some(App { argv, directory }) = known.get(appnum as usize) {
            app.text(PMIX_APP_ARGV, argv.join(&b' '));
            if !directory.is_empty() {
                app.text(PMIX_WDIR, directory);
            }
        }
        infos.nested(PMIX_APP_INFO_ARRAY, app);
    }
    for (key, value) in mpi::all(|library| library.pmix_keys(&sizes, &leaders)) {
        infos.text(key, value);
    }
}

/// Of another world, Open MPI needs the size, and `neighbours`: its ranks on this node. A map of
/// all its nodes would cost memory for each rank.
pub fn other(world: &WorldInfo, neighbours: &[u32]) -> Infos {
    let mut infos = Infos::default();
    infos.u32(PMIX_JOB_SIZE, world.layout.size());
    if !neighbours.is_empty() {
        infos.text(PMIX_LOCAL_PEERS, list(neighbours.iter().copied()));
    }
    infos
}

//! Where a rank's CPUs lie in its node, in the words of libpmix and Open MPI.
#![forbid(unsafe_code)]

use crate::model::ranges;
use crate::os::cpus::{Level, Topology};

const LEVELS: [(&str, Level); 7] = [
    ("SK", Level::Socket),
    ("L3", Level::Cache(3)),
    ("L2", Level::Cache(2)),
    ("L1", Level::Cache(1)),
    ("CR", Level::Core),
    ("HT", Level::Thread),
    ("NM", Level::Memory),
];

/// A locality string, such as `SK0:L30:L22:L12:CR2:HT2-3:NM0`. Two ranks share a level if their
/// lists for it overlap.
pub fn describe(topology: &mut Topology, cpus: &[u32]) -> String {
    let describe = |(name, level)| {
        let parts = topology.parts(level, cpus);
        (!parts.is_empty()).then(|| format!("{name}{}", ranges(&parts)))
    };
    LEVELS.into_iter().filter_map(describe).collect::<Vec<_>>().join(":")
}

pub fn cpuset(cpus: &[u32]) -> String {
    format!("hwloc:{}", ranges(cpus))
}

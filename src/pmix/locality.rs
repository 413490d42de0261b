//! Where a rank's CPUs lie in its node, in the words of libpmix and Open MPI.
#![forbid(unsafe_code)]

use crate::model::placement::Level;
use crate::model::ranges;
use crate::os::cpus::Topology;

const LEVELS: [(&str, Level); 7] = [
    ("SK", Level::Package),
    ("L3", Level::L3),
    ("L2", Level::L2),
    ("L1", Level::L1),
    ("CR", Level::Core),
    ("HT", Level::Thread),
    ("NM", Level::Numa),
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

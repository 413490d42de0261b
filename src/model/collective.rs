//! What identifies an operation that several ranks enter together.

use super::{Layout, Proc, WorldId};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;

/// Two entries with equal `Collective`s belong together; repeats are matched in order.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Collective {
    pub kind: Kind,
    pub members: BTreeMap<WorldId, Ranks>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    /// A PMI barrier or fence, with the tag of PMI-1.2 (0 without one).
    Barrier(u32),
    /// Slurm's `PMIX_Ring`.
    Ring,
    /// A PMIx fence.
    Fence,
    Connect,
    Disconnect,
    /// The making and the end of the PMIx group of this name.
    Construct(Bytes),
    Destruct(Bytes),
}

/// The members from one world.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Ranks {
    All,
    Listed(Vec<u32>),
}

impl Ranks {
    /// Gives the set its one spelling. False if it names a rank that a world of `size` lacks.
    pub fn normalize(&mut self, size: u32) -> bool {
        let Self::Listed(ranks) = self else {
            return true;
        };
        ranks.sort_unstable();
        ranks.dedup();
        let valid = ranks.last().is_some_and(|&last| last < size);
        if valid && ranks.len() == size as usize {
            *self = Self::All;
        }
        valid
    }

    pub fn contains(&self, rank: u32) -> bool {
        match self {
            Self::All => true,
            Self::Listed(ranks) => ranks.binary_search(&rank).is_ok(),
        }
    }

    /// The nodes that run these ranks, ascending.
    pub fn nodes(&self, layout: &Layout) -> Vec<u32> {
        let Self::Listed(ranks) = self else {
            return (0..layout.nodes()).collect();
        };
        let mut nodes: Vec<_> = ranks.iter().filter_map(|&r| layout.node_of(r)).collect();
        nodes.sort_unstable();
        nodes.dedup();
        nodes
    }
}

impl Collective {
    /// Among all ranks of one world.
    pub fn of_world(kind: Kind, world: WorldId) -> Self {
        Self { kind, members: [(world, Ranks::All)].into() }
    }

    pub fn includes(&self, proc: Proc) -> bool {
        let ranks = self.members.get(&proc.world);
        ranks.is_some_and(|ranks| ranks.contains(proc.rank))
    }

    /// Whether every rank of `world` takes part. Only then does that world's tree carry it.
    pub fn spans(&self, world: WorldId) -> bool {
        self.members.get(&world) == Some(&Ranks::All)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Barrier(_) | Self::Fence => "fence",
            Self::Ring => "ring",
            Self::Connect => "connect",
            Self::Disconnect => "disconnect",
            Self::Construct(_) => "group construct",
            Self::Destruct(_) => "group destruct",
        })
    }
}

/// A stretch of a ring. Going in: its length and the values at its two ends. Coming back: its
/// position and the values just outside it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    pub count: u32,
    pub left: Bytes,
    pub right: Bytes,
}

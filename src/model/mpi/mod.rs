//! What is particular to each MPI library, in a module for each.
//!
//! brood does not know which library a rank has, so every rank gets what all of them need.

mod dialect;
mod intel;
mod mpich;
mod open_mpi;

pub use dialect::Dialect;
pub use open_mpi::ports::{Opener, Ports};

use super::{Program, SpawnRequest, WorldId};
use bytes::Bytes;
use std::ffi::CStr;

pub const LIBRARIES: [&dyn Library; 3] = [&open_mpi::OpenMpi, &mpich::Mpich, &intel::Intel];

/// Variables, each as its name and its value.
pub type Pairs = Vec<(&'static str, String)>;

/// What all libraries answer to one question.
pub fn all<T>(ask: impl Fn(&dyn Library) -> Vec<T>) -> impl Iterator<Item = T> {
    LIBRARIES.into_iter().flat_map(ask)
}

pub trait Library {
    /// The variables that it needs in a job, unless the user has set them.
    fn defaults(&self, job: u32) -> Pairs;

    /// Those that its own launcher sets, as `NAME=value`, for a rank that brood starts in its place.
    fn launchers_variables(&self, _rank: &RankDescription) -> Vec<Bytes> {
        Vec::new()
    }

    /// Those of them that tell a rank its command, which it has under `srun` too.
    fn command_variables(&self, _argv: &[Bytes], _directory: &Bytes) -> Vec<(&'static str, Bytes)> {
        Vec::new()
    }

    /// The PMIx keys of its own that it gets, given the size and the first rank of each program.
    fn pmix_keys(&self, _sizes: &[u32], _firsts: &[u32]) -> Vec<(&'static CStr, String)> {
        Vec::new()
    }

    /// How the names of its libraries begin that look at the hardware, unless PMIx gives them that.
    fn topology_readers(&self) -> Vec<&'static str> {
        Vec::new()
    }

    /// How the names of the variables begin that change what those make of it.
    fn topology_settings(&self) -> Vec<&'static str> {
        Vec::new()
    }

    /// Whether this is a spawn of its own, after which the parent waits for every child to connect.
    fn awaits_children(&self, _request: &SpawnRequest) -> bool {
        false
    }

    /// The numbers by which its releases name a world's shared memory in /dev/shm. They are hashes,
    /// so another world may have the same.
    fn memory_ids(&self, _world: WorldId) -> Vec<u32> {
        Vec::new()
    }

    /// The same, for a program that was started without a launcher.
    fn singletons_memory_ids(&self, _pid: u32) -> Vec<u32> {
        Vec::new()
    }

    /// Whether a file in /dev/shm is named by one such number.
    fn names_memory(&self, _file: &str, _id: u32) -> bool {
        false
    }

    /// The variables that move all that memory into a directory, if it can be moved.
    fn move_memory(&self, _directory: &str) -> Pairs {
        Vec::new()
    }

    /// If it cannot, a text in the `libmpi` of just those releases that have such memory.
    fn mark_of_fixed_memory(&self) -> Option<&'static str> {
        None
    }
}

/// A rank, as its launcher knows it.
pub struct RankDescription<'a> {
    /// Absent unless `mpiexec` has started its family. A rank then has every launcher's variables.
    pub dialect: Option<Dialect>,
    pub world: WorldId,
    pub host: &'a str,
    pub program: &'a Program,
    /// The first rank and the `MPI_APPNUM` of each of its world's programs.
    pub programs: &'a [(u32, u32)],
    pub universe: u32,
    pub rank: u32,
    pub size: u32,
    /// Its place among those of its world on the node, and how many those are.
    pub local_rank: u32,
    pub local_size: u32,
    /// Its place among all the family's there.
    pub node_rank: u32,
    pub is_oversubscribed: bool,
}

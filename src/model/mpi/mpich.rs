//! MPICH. Up to version 4 it gives its shared memory random names.

use super::{Dialect, Library, Pairs, RankDescription};
use crate::model::{SpawnRequest, WorldId};
use bytes::Bytes;

/// In version 5, a name in /dev/shm goes on with the world's id in hex, and an underscore.
const MEMORY: [&str; 2] = ["mpich_shm_", "mpich_vci_"];

pub struct Mpich;

impl Library for Mpich {
    fn defaults(&self, _job: u32) -> Pairs {
        // Version 5 refuses to choose between PMI and PMIx when it sees the variables of both.
        vec![("MPIR_CVAR_PMI_VERSION", "1".into())]
    }

    /// Wrapper scripts choose a GPU or a file name by the first two.
    fn launchers_variables(&self, rank: &RankDescription) -> Vec<Bytes> {
        let mut variables = vec![
            format!("MPI_LOCALRANKID={}", rank.local_rank),
            format!("MPI_LOCALNRANKS={}", rank.local_size),
            "GFORTRAN_UNBUFFERED_PRECONNECTED=y".into(),
            format!("PMI_HOSTNAME={}", rank.host),
        ];
        variables.truncate(match rank.dialect {
            Some(Dialect::OpenMpi4 | Dialect::OpenMpi5) => 0,
            None => 2,
            Some(Dialect::Intel) => 3,
            Some(Dialect::Hydra) => 4,
        });
        variables.into_iter().map(Bytes::from).collect()
    }

    fn awaits_children(&self, request: &SpawnRequest) -> bool {
        request.preput.iter().any(|(key, _)| key == "PARENT_ROOT_PORT_NAME")
    }

    fn memory_ids(&self, world: WorldId) -> Vec<u32> {
        vec![fnv_1a(&world.namespace())]
    }

    fn singletons_memory_ids(&self, pid: u32) -> Vec<u32> {
        vec![pid]
    }

    fn names_memory(&self, file: &str, id: u32) -> bool {
        let rest = MEMORY.iter().find_map(|prefix| file.strip_prefix(prefix));
        rest.is_some_and(|rest| rest.starts_with(&format!("{id:x}_")))
    }

    fn mark_of_fixed_memory(&self) -> Option<&'static str> {
        Some(MEMORY[0])
    }
}

fn fnv_1a(text: &str) -> u32 {
    text.bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

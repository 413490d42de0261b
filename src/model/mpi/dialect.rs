//! The launchers that brood's `mpiexec` stands in for.

use crate::model::Exit;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Dialect {
    /// That of MPICH and MVAPICH.
    Hydra,
    Intel,
    OpenMpi4,
    OpenMpi5,
}

impl Dialect {
    pub const ALL: [Self; 4] = [Self::Hydra, Self::Intel, Self::OpenMpi4, Self::OpenMpi5];

    /// Its value of `BROOD_MPIEXEC`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Hydra => "hydra",
            Self::Intel => "intel",
            Self::OpenMpi4 => "openmpi4",
            Self::OpenMpi5 => "openmpi5",
        }
    }

    pub fn is_open_mpi(self) -> bool {
        matches!(self, Self::OpenMpi4 | Self::OpenMpi5)
    }

    /// Whether a rank that fails so ends the others, in a world that speaks no protocol.
    pub fn ends_others(self, exit: Exit) -> bool {
        match self {
            Self::Hydra => exit.signal().is_some(),
            Self::Intel => false,
            Self::OpenMpi4 | Self::OpenMpi5 => true,
        }
    }
}

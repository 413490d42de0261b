//! Intel MPI. It spawns as MPICH does, and gives its shared memory random names.

use super::{Library, Pairs};

pub struct Intel;

impl Library for Intel {
    fn defaults(&self, _job: u32) -> Pairs {
        // It would guess the layout from Slurm's variables, and guesses an uneven one wrongly.
        vec![("I_MPI_NODEMAP_ALGORITHM", "pmi_process_mapping".into())]
    }
}

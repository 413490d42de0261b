//! The step launcher: each world is a Slurm step, which a child `srun` makes.

pub mod allocation;
mod gpus;
pub mod inheritance;
pub mod plan;
pub mod srun;

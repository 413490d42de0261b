//! Slurm's ABI and its `srun`.
#![allow(unsafe_code)]

pub mod ffi;

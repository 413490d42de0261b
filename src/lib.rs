//! brood starts MPI programs under Slurm and lets them spawn, connect and accept.
//!
//! The library is Slurm's `mpi/brood` plugin, a SPANK plugin and a C API in one; the `brood`
//! executable is built from the same code. `docs/architecture.md` says how the parts fit.
//!
//! The Rust modules are public for the project's own executable, tests and benchmarks only. They
//! are not an interface for other programs: use `include/brood.h`.
#![doc(hidden)]

pub mod cli;
pub mod client;
pub mod doctor;
pub mod engine;
pub mod hub;
pub mod keeper;
pub mod launch;
pub mod model;
pub mod net;
pub mod node;
pub mod os;
pub mod pmix;
pub mod pool;
pub mod run;
pub mod slurm;
pub mod stacks;
pub mod wire;

#[cfg(feature = "plugin")]
mod capi;
#[cfg(feature = "plugin")]
pub mod cluster;
#[cfg(feature = "plugin")]
pub mod hooks;
#[cfg(feature = "plugin")]
pub mod plugin;

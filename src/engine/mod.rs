//! Every decision and every deadline. Events and the time go in, and actions come out. Nothing here
//! has a socket, a thread or a clock, so a whole cluster can run in one test.
//!
//! [`hub::Hub`] decides for a family of worlds, [`node::Node`] for one node of one world,
//! [`forks::Forks`] for the fork launcher, [`keeper::Keeper`] for a keeper and [`pool::Pool`] for all
//! the runs of a job. The other modules are what they are built from.
#![forbid(unsafe_code)]

pub mod binding;
mod cores;
pub mod dmdx;
pub mod forks;
pub mod gather;
pub mod host_lists;
pub mod hub;
pub mod keeper;
pub mod launch;
pub mod mapping;
pub mod names;
pub mod node;
pub mod pending;
pub mod placement;
pub mod pool;
pub mod store;
pub mod timers;
mod topics;
pub mod tree;

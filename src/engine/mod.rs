//! All the logic: events and the time go in, actions come out. Nothing here has a socket, a thread
//! or a clock, so a whole cluster can run in one test.
//!
//! [`agent::Agent`] decides for a node server and [`family::Family`] for a hub. The other modules
//! are the parts that they are made of.
#![forbid(unsafe_code)]

pub mod dmdx;
pub mod gather;
pub mod hub;
pub mod names;
pub mod node;
pub mod pending;
pub mod placement;
pub mod stopwatch;
pub mod store;
pub mod tree;

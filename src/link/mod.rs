//! Authenticated, encrypted and persistent TCP links.
#![forbid(unsafe_code)]

mod blocking;
mod clock;
mod net;
pub mod ports;
pub mod rendezvous;
pub mod session;

pub use blocking::Line;
pub use clock::Clock;
pub use net::{Net, News};

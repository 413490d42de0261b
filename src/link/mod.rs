//! Authenticated, encrypted and persistent TCP links, and the parts of the loops that carry them.
#![forbid(unsafe_code)]

mod blocking;
mod events;
mod net;
pub mod ports;
pub mod rendezvous;
pub mod session;

pub use blocking::Line;
pub use events::{Clock, Mailbox, rewatch, unwatch, watch};
pub use net::{Net, News};

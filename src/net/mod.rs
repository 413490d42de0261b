//! Authenticated, encrypted and persistent TCP links, and how to get the key that opens them.

mod blocking;
mod links;
pub mod locate;
pub mod munge;
pub mod names;
pub mod ports;
pub mod rendezvous;
pub mod search;
pub mod session;
pub mod strangers;
pub mod visitors;

pub use blocking::BlockingLink;
pub use links::{LinkEvent, Links};

//! The real libpmix as a server, loaded when a rank first speaks PMIx.
//!
//! libpmix calls up on a thread of its own. An upcall copies its arguments into a [`Request`],
//! posts it to the node server's loop and returns; the answer goes back through its [`Completion`].
//! An upcall that is not in the table is answered NOT_SUPPORTED by libpmix itself.
#![allow(unsafe_code)]

mod completion;
mod destruct;
mod directives;
pub mod failed_fence;
mod ffi;
pub mod gate;
mod greeting;
mod helper;
mod info;
mod library;
mod locality;
mod message;
mod remapped;
pub mod repeats;
mod server;
mod stand_in;
mod upcalls;
mod world;

pub use completion::Completion;
pub use greeting::Greeting;
pub use server::{HOW_TO_GET_LIBPMIX, Server, Setup};
pub use world::{App, Local};

use crate::model::{Failure, Request};
use bytes::Bytes;

/// What libpmix's thread posts to the loop.
pub enum Upcall {
    /// `rank` is absent if libpmix asks for all local ranks at once.
    Request { rank: Option<u32>, request: Request, completion: Completion },
    /// The outcome of [`Server::provide`].
    Provided { rank: u32, outcome: Result<Bytes, Failure> },
    /// A rank's connection has closed before it finalized.
    Lost(u32),
}

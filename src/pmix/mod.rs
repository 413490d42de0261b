//! The real libpmix as a server, loaded when a rank first speaks PMIx.
//!
//! libpmix calls up on a thread of its own. An upcall copies its arguments into a request, posts it
//! to the node server's loop and returns; the answer goes back through its [`Completion`].
//! An upcall that is not in the table is answered NOT_SUPPORTED by libpmix itself.
#![allow(unsafe_code)]

// Each group uses only itself and those above it. First, the library and its data.
pub mod carried;
mod destruct;
mod directives;
mod ffi;
mod greeting;
mod info;
mod library;
mod locality;
mod message;
pub mod topology;
mod world;

// What makes up for its faults.
mod failed_fence;
pub mod gate;
pub mod handshake;
mod helper;
mod remapped;
pub mod repeats;
mod stand_in;

// Its calls to the loop.
mod completion;
mod mailbox;
mod upcalls;

// The loop's calls to it.
mod proofs;
mod server;

pub use completion::Completion;
pub use greeting::Greeting;
pub use mailbox::{Upcall, send_upcalls_to};
pub use server::{HOW_TO_GET_LIBPMIX, Server};
pub use world::{App, Local, NodeView};

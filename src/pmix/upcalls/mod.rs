//! The functions that libpmix calls, each of which turns its arguments into a request.
//!
//! Every pointer is valid for the length of the call, which is all that the `unsafe` here rests on.

mod client;
mod collectives;
mod events;
mod log;
mod modex;
mod names;
mod spawn;

pub use client::lost_connection;

use super::ffi::*;

/// The table, which libpmix copies at its own size: later versions' is longer.
#[repr(C)]
pub struct Module(pmix_server_module_t, [usize; 32]);

pub fn module() -> Module {
    let table = pmix_server_module_t {
        client_connected: Some(client::connected),
        client_finalized: Some(client::finalized),
        abort: Some(client::abort),
        fence_nb: Some(collectives::fence),
        direct_modex: Some(modex::direct_modex),
        publish: Some(names::publish),
        lookup: Some(names::lookup),
        unpublish: Some(names::unpublish),
        spawn: Some(spawn::spawn),
        connect: Some(collectives::connect),
        disconnect: Some(collectives::disconnect),
        notify_event: Some(events::notify),
        log: Some(log::log),
        group: Some(collectives::group),
        ..Default::default()
    };
    Module(table, [0; 32])
}

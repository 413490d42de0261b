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
pub use modex::open_gets;

use super::completion::{self, Callback, Completion};
use super::ffi::*;
use super::{Upcall, info};
use crate::model::{Failure, Request};
use crate::os::events::Mailbox;
use crate::os::guard;
use once_cell::sync::OnceCell;
use std::ffi::c_void;

type Status = pmix_status_t;

/// The node server's loop.
pub static LOOP: OnceCell<Mailbox<Upcall>> = OnceCell::new();

pub fn post(upcall: Upcall) {
    LOOP.get().inspect(|mailbox| mailbox.post(upcall));
}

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

/// Posts a request, or returns its error at once, in which case libpmix expects no callback.
///
/// # Safety
/// `proc` must be NULL or valid.
unsafe fn ask(
    proc: *const pmix_proc_t,
    callback: Callback,
    data: *mut c_void,
    request: impl FnOnce() -> Result<Request, Failure>,
) -> Status {
    guard(PMIX_ERROR, || match request() {
        Ok(request) => {
            // SAFETY: the caller's promise.
            let rank = unsafe { proc.as_ref() }.and_then(info::from_proc).map(|proc| proc.rank);
            post(Upcall::Request { rank, request, completion: Completion { callback, data } });
            PMIX_SUCCESS
        }
        Err(failure) => completion::status(failure),
    })
}

/// For [`ask`], when libpmix speaks for no one rank.
const ALL_LOCAL: *const pmix_proc_t = std::ptr::null();

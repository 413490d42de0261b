//! From libpmix's thread to the node server's loop.

use super::completion::{self, Callback, Completion};
use super::ffi::*;
use super::info;
use crate::model::{Failure, Request};
use crate::os::events::Mailbox;
use crate::os::guard;
use bytes::Bytes;
use once_cell::sync::OnceCell;
use std::ffi::c_void;

pub enum Upcall {
    /// `rank` is absent if libpmix asks for all local ranks at once.
    Request { rank: Option<u32>, request: Request, completion: Completion },
    /// The outcome of asking libpmix for a rank's data.
    Provided { rank: u32, outcome: Result<Bytes, Failure> },
    /// A rank's connection has closed before it finalized.
    Lost(u32),
    /// libpmix cannot go on, for this reason.
    Failed(String),
}

static LOOP: OnceCell<Mailbox<Upcall>> = OnceCell::new();

pub fn send_upcalls_to(mailbox: Mailbox<Upcall>) {
    let _ = LOOP.set(mailbox);
}

pub fn post(upcall: Upcall) {
    LOOP.get().inspect(|mailbox| mailbox.post(upcall));
}

/// Posts a request, or returns its error at once, in which case libpmix expects no callback.
///
/// # Safety
/// `proc` must be NULL or valid.
pub unsafe fn ask(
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
pub const ALL_LOCAL: *const pmix_proc_t = std::ptr::null();

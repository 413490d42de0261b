//! A client comes, goes, aborts or is lost.

use crate::model::{Protocol, Request};
use crate::os::{c::copy_text, guard};
use crate::pmix::completion::Callback;
use crate::pmix::directives::Directives;
use crate::pmix::ffi::*;
use crate::pmix::mailbox::{Upcall, ask, post};
use crate::pmix::{info, stand_in};
use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

pub unsafe extern "C" fn connected(
    proc: *const pmix_proc_t,
    _: *mut c_void,
    _: pmix_op_cbfunc_t,
    data: *mut c_void,
) -> Status {
    // SAFETY: the pointers are valid for the length of the upcall.
    unsafe {
        if proc.as_ref().and_then(info::from_proc).is_some_and(|proc| proc.rank != stand_in::RANK) {
            ask(proc, Callback::Status(None), data, || Ok(Request::Init(Protocol::Pmix)));
        }
    }
    PMIX_OPERATION_SUCCEEDED
}

pub unsafe extern "C" fn finalized(
    proc: *const pmix_proc_t,
    _: *mut c_void,
    done: pmix_op_cbfunc_t,
    data: *mut c_void,
) -> Status {
    // SAFETY: the pointers are valid for the length of the upcall.
    unsafe { ask(proc, Callback::Status(done), data, || Ok(Request::Finalize)) }
}

/// Whichever processes it names, an abort ends the caller's world.
pub unsafe extern "C" fn abort(
    proc: *const pmix_proc_t,
    _: *mut c_void,
    code: c_int,
    message: *const c_char,
    _: *mut pmix_proc_t,
    _: usize,
    done: pmix_op_cbfunc_t,
    data: *mut c_void,
) -> Status {
    // SAFETY: the pointers are valid for the length of the upcall.
    unsafe {
        ask(proc, Callback::Status(done), data, || {
            Ok(Request::Abort { code: Some(code), message: copy_text(message) })
        })
    }
}

/// The handler of `PMIX_ERR_LOST_CONNECTION`. One event may stand for several ranks.
pub unsafe extern "C" fn lost_connection(
    _: usize,
    _: Status,
    source: *const pmix_proc_t,
    infos: *mut pmix_info_t,
    count: usize,
    _: *mut pmix_info_t,
    _: usize,
    done: pmix_event_notification_cbfunc_fn_t,
    data: *mut c_void,
) {
    // SAFETY: the pointers are valid for the length of the upcall.
    guard((), || unsafe {
        let others = Directives::new(infos, count).procs(PMIX_PROCID);
        let lost = source.as_ref().and_then(info::from_proc).into_iter().chain(others);
        for proc in lost.filter(|proc| proc.rank != stand_in::RANK) {
            post(Upcall::Lost(proc.rank));
        }
        if let Some(done) = done {
            done(PMIX_EVENT_ACTION_COMPLETE, null_mut(), 0, None, null_mut(), data);
        }
    });
}

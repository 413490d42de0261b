//! A rank's `PMIx_Notify_event`, which libpmix has raised on this node already.

use crate::model::{Failure, Notice, Request};
use crate::pmix::completion::Callback;
use crate::pmix::directives::Directives;
use crate::pmix::ffi::*;
use crate::pmix::info;
use crate::pmix::mailbox::ask;
use std::ffi::c_void;

pub unsafe extern "C" fn notify(
    code: Status,
    proc: *const pmix_proc_t,
    range: pmix_data_range_t,
    infos: *mut pmix_info_t,
    count: usize,
    _: pmix_op_cbfunc_t,
    data: *mut c_void,
) -> Status {
    if let PMIX_RANGE_RM | PMIX_RANGE_LOCAL | PMIX_RANGE_PROC_LOCAL = range {
        return PMIX_OPERATION_SUCCEEDED;
    }
    // SAFETY: the pointers are valid for the length of the upcall.
    let status = unsafe {
        ask(proc, Callback::Status(None), data, || {
            let source = proc.as_ref().and_then(info::from_proc).ok_or(Failure::Unsupported)?;
            let values =
                Directives::new(infos, count).values(|_| true).ok_or(Failure::Malformed)?;
            let is_for_own_world = range == PMIX_RANGE_NAMESPACE;
            Ok(Request::Notify(Notice { code, source, range, is_for_own_world, values }))
        })
    };
    // libpmix 4 crashes if it is called back from another thread.
    if status == PMIX_SUCCESS { PMIX_OPERATION_SUCCEEDED } else { status }
}

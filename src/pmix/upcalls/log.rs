//! Text for the user.

use crate::model::{Failure, Request};
use crate::pmix::completion::Callback;
use crate::pmix::directives::Directives;
use crate::pmix::ffi::*;
use crate::pmix::mailbox::ask;
use std::ffi::c_void;

/// Open MPI 5 sends its error messages here and nowhere else.
pub unsafe extern "C" fn log(
    proc: *const pmix_proc_t,
    entries: *const pmix_info_t,
    count: usize,
    _: *const pmix_info_t,
    _: usize,
    done: pmix_op_cbfunc_t,
    data: *mut c_void,
) {
    // SAFETY: the pointers are valid for the length of the upcall. This upcall has no result, so an error is called back too.
    unsafe {
        let status = ask(proc, Callback::Status(done), data, || {
            let entries = Directives::new(entries, count);
            let (text, stdout) =
                match (entries.bytes(PMIX_LOG_STDERR), entries.bytes(PMIX_LOG_STDOUT)) {
                    (Some(text), _) => (text, false),
                    (None, text) => (text.ok_or(Failure::Unsupported)?, true),
                };
            let end: &[u8] = if text.ends_with(b"\n") { b"" } else { b"\n" };
            Ok(Request::Log { text: [&text, end].concat().into(), stdout })
        });
        if let Some(done) = done.filter(|_| status != PMIX_SUCCESS) {
            done(status, data);
        }
    }
}

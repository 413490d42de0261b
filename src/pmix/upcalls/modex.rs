//! Direct modex: a local rank wants another node's data.

use crate::model::{Failure, Request};
use crate::pmix::completion::{Callback, open_gets};
use crate::pmix::directives::Directives;
use crate::pmix::ffi::*;
use crate::pmix::info;
use crate::pmix::mailbox::{ALL_LOCAL, ask};
use std::ffi::c_void;

pub unsafe extern "C" fn direct_modex(
    proc: *const pmix_proc_t,
    infos: *const pmix_info_t,
    count: usize,
    done: pmix_modex_cbfunc_t,
    data: *mut c_void,
) -> Status {
    if open_gets().contains(&data.addr()) {
        return PMIX_SUCCESS;
    }
    // SAFETY: the pointers are valid for the length of the upcall.
    unsafe {
        ask(ALL_LOCAL, Callback::Data(done), data, || {
            let proc = proc.as_ref().and_then(info::from_proc).ok_or(Failure::UnknownWorld)?;
            // libpmix has all that is known of a world as a whole, and no one rank can be asked.
            if proc.rank > PMIX_RANK_VALID {
                return Err(Failure::NotFound);
            }
            let timeout = Directives::new(infos, count).timeout();
            open_gets().insert(data.addr());
            Ok(Request::Fetch { proc, timeout })
        })
    }
}

//! Direct modex: a local rank wants another node's data.

use super::{ALL_LOCAL, Status, ask};
use crate::model::{Failure, Request};
use crate::pmix::completion::Callback;
use crate::pmix::directives::Directives;
use crate::pmix::ffi::*;
use crate::pmix::info;
use std::ffi::c_void;

pub unsafe extern "C" fn direct_modex(
    proc: *const pmix_proc_t,
    infos: *const pmix_info_t,
    count: usize,
    done: pmix_modex_cbfunc_t,
    data: *mut c_void,
) -> Status {
    // SAFETY: the pointers are valid for the length of the upcall.
    unsafe {
        ask(ALL_LOCAL, Callback::Data(done), data, || {
            let proc = proc.as_ref().and_then(info::from_proc).ok_or(Failure::UnknownWorld)?;
            // libpmix has all that is known of a world as a whole, and no one rank can be asked.
            if proc.rank > PMIX_RANK_VALID {
                return Err(Failure::NotFound);
            }
            Ok(Request::Fetch { proc, timeout: Directives::new(infos, count).timeout() })
        })
    }
}

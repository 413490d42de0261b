//! Direct modex: a local rank wants another node's data.

use super::{ALL_LOCAL, Status, ask};
use crate::model::{Failure, Request};
use crate::pmix::completion::Callback;
use crate::pmix::directives::Directives;
use crate::pmix::ffi::*;
use crate::pmix::info;
use std::collections::BTreeSet;
use std::ffi::c_void;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The gets that are yet to be answered, by the pointer that came with each.
///
/// When libpmix is told of a world, it asks again for all that it has asked of that world, with
/// the same pointers. The first answer frees what they point to, and a second would hang libpmix.
pub fn open_gets() -> MutexGuard<'static, BTreeSet<usize>> {
    static OPEN: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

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

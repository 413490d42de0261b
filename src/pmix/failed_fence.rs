//! The status of a fence that has failed.
//!
//! libpmix 5 and 6 give it only to the first local rank, and tell the others that the fence has
//! succeeded. So the executable defines the function with which libpmix packs a status. It knows
//! such a fence by a mark on its status, and repeats that status until libpmix is done with it.

use super::ffi::*;
use super::library::api;
use std::cell::Cell;
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};

/// Far below any status, and any code that a program would choose for its events.
const MARK: pmix_status_t = -0x7b00_0000;
const MARKED: std::ops::Range<pmix_status_t> = MARK - 1000..MARK;

/// Whether libpmix calls the executable's function. One that is linked otherwise would pass the
/// mark on to ranks.
static IS_CALLED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static REPEATED: Cell<Option<pmix_status_t>> = const { Cell::new(None) };
}

pub type Pack = unsafe extern "C" fn(
    *mut c_void,
    *mut c_void,
    *const c_void,
    i32,
    pmix_data_type_t,
) -> pmix_status_t;

/// What to give libpmix for a fence's status. [`finish`] must be the function that releases its data.
pub fn mark(status: pmix_status_t) -> pmix_status_t {
    let value = pmix_value_t { type_: PMIX_STATUS as _, data: Data { int32: PMIX_ERROR } };
    // SAFETY: the value holds no pointer. It is packed only to see who does that.
    unsafe { api().pack(&value) };
    if IS_CALLED.load(Ordering::Relaxed) { MARK + status } else { status }
}

pub unsafe extern "C" fn finish(_: *mut c_void) {
    REPEATED.set(None);
}

/// The executable's `pmix_bfrops_base_pack_status`.
///
/// # Safety
/// `statuses` must point to `count` of them, and the rest be as libpmix passes it.
pub unsafe fn pack(
    types: *mut c_void,
    buffer: *mut c_void,
    statuses: *const c_void,
    count: i32,
    kind: pmix_data_type_t,
) -> pmix_status_t {
    IS_CALLED.store(true, Ordering::Relaxed);
    let Some(pack) = super::library::loaded().and_then(|api| api.pack_status) else {
        return PMIX_ERR_NOT_SUPPORTED;
    };
    // SAFETY: the caller's promise.
    unsafe {
        let status = (count == 1).then(|| statuses.cast::<pmix_status_t>().read());
        if let Some(marked) = status.filter(|status| MARKED.contains(status)) {
            REPEATED.set(Some(marked - MARK));
        }
        match REPEATED.get().filter(|_| count == 1) {
            Some(failure) => pack(types, buffer, (&raw const failure).cast(), count, kind),
            None => pack(types, buffer, statuses, count, kind),
        }
    }
}

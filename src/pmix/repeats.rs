//! Processes that a collective names twice.
//!
//! Open MPI does that when it disconnects an intracommunicator, as R's snow and its kin have it do.
//! Every libpmix then waits for twice its local ranks, and never makes the upcall. From version 4.2
//! it sorts the list before it counts, so the executable defines `qsort`, and strikes out the repeats.

use super::ffi::*;
use super::library;
use std::ffi::{c_int, c_void};

/// Stands in the place of a repeat. No world has such a rank.
pub const STRUCK_OUT: u32 = PMIX_RANK_VALID - 1;

pub type Compare = unsafe extern "C" fn(*const c_void, *const c_void) -> c_int;

/// Takes a sorted list.
fn strike_out(procs: &mut [pmix_proc_t]) {
    for world in procs.chunk_by_mut(|a, b| a.nspace == b.nspace) {
        let (is_whole, mut last) = (world.iter().any(|p| p.rank == PMIX_RANK_WILDCARD), None);
        for proc in world {
            let is_repeat = last.replace(proc.rank) == Some(proc.rank);
            if is_repeat || (is_whole && proc.rank < PMIX_RANK_VALID) {
                proc.rank = STRUCK_OUT;
            }
        }
    }
}

/// The executable's `qsort`.
///
/// # Safety
/// As for `qsort`.
pub unsafe fn qsort(items: *mut c_void, count: usize, size: usize, compare: Compare) {
    unsafe extern "C" fn call(a: *const c_void, b: *const c_void, compare: *mut c_void) -> c_int {
        // SAFETY: the last argument points to `compare` below, and the others to items.
        unsafe { (*compare.cast::<Compare>())(a, b) }
    }
    let are_procs = library::loaded().and_then(|api| api.compare_procs) == Some(compare as usize);
    // SAFETY: the caller's promise, and that function compares nothing but processes.
    unsafe {
        libc::qsort_r(items, count, size, Some(call), (&raw const compare).cast_mut().cast());
        if count > 1 && are_procs {
            strike_out(std::slice::from_raw_parts_mut(items.cast(), count));
        }
    }
}

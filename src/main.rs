//! The `brood` executable.

use libc::{sockaddr, socklen_t};
use slurm_brood::pmix::{failed_fence, gate, repeats};
use std::ffi::c_void;

fn main() -> std::process::ExitCode {
    slurm_brood::cli::main()
}

/// Stands in for libc's, so that libpmix gets only connections that the node server has vetted.
/// It is defined here because the plugin must not bring it into Slurm's daemons.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
unsafe extern "C" fn accept(listener: i32, address: *mut sockaddr, length: *mut socklen_t) -> i32 {
    // SAFETY: the arguments are those of `accept`.
    unsafe { gate::accept(listener, address, length) }
}

/// Stands in for libc's too, so that libpmix counts each member of a collective once.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
unsafe extern "C" fn qsort(items: *mut c_void, count: usize, size: usize, by: repeats::Compare) {
    // SAFETY: the arguments are those of `qsort`.
    unsafe { repeats::qsort(items, count, size, by) }
}

/// Stands in for libpmix's, so that every rank learns of a fence that has failed.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
unsafe extern "C" fn pmix_bfrops_base_pack_status(
    types: *mut c_void,
    buffer: *mut c_void,
    statuses: *const c_void,
    count: i32,
    kind: u16,
) -> i32 {
    // SAFETY: the arguments are those of libpmix's function.
    unsafe { failed_fence::pack(types, buffer, statuses, count, kind) }
}

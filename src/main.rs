//! The `brood` executable.

mod mpir;

use libc::{sockaddr, socklen_t};
use slurm_brood::pmix::{gate, handshake, repeats};
use std::ffi::c_void;

fn main() -> std::process::ExitCode {
    slurm_brood::hub::debugger::install(mpir::DEBUGGER);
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

/// Stands in for libc's too, so that libpmix tells of a client that dies while it connects.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
unsafe extern "C" fn send(socket: i32, bytes: *const c_void, length: usize, flags: i32) -> isize {
    // SAFETY: the arguments are those of `send`.
    unsafe { handshake::send(socket, bytes, length, flags) }
}

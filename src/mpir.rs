//! The MPIR process acquisition interface, by which a parallel debugger finds the ranks of
//! `brood run`. It reads and writes these symbols from outside.
//!
//! This is part of the executable and not of the library, as `srun` has symbols of the same names.
#![allow(unsafe_code, non_upper_case_globals)]

use slurm_brood::hub::debugger::{Debugger, Process};
use std::ffi::{CString, c_char, c_int};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicI32, AtomicPtr, Ordering::SeqCst};

/// `MPIR_DEBUG_SPAWNED`.
const SPAWNED: c_int = 1;

/// `MPIR_PROCDESC`.
#[repr(C)]
struct Description {
    host_name: *const c_char,
    executable_name: *const c_char,
    pid: c_int,
}

#[unsafe(no_mangle)]
static MPIR_proctable: AtomicPtr<Description> = AtomicPtr::new(null_mut());

#[unsafe(no_mangle)]
static MPIR_proctable_size: AtomicI32 = AtomicI32::new(0);

#[unsafe(no_mangle)]
static MPIR_debug_state: AtomicI32 = AtomicI32::new(0);

/// A debugger that starts this process sets it.
#[unsafe(no_mangle)]
static MPIR_being_debugged: AtomicI32 = AtomicI32::new(0);

/// That it exists says that this process is not a rank itself.
#[unsafe(no_mangle)]
static MPIR_i_am_starter: AtomicI32 = AtomicI32::new(1);

/// That it exists says that the ranks go on by themselves, so the debugger need not attach to all.
#[unsafe(no_mangle)]
static MPIR_partial_attach_ok: AtomicI32 = AtomicI32::new(1);

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn MPIR_Breakpoint() {
    // So that neither this call nor the symbols that nothing reads are optimised away.
    std::hint::black_box((&MPIR_i_am_starter, &MPIR_partial_attach_ok));
}

pub const DEBUGGER: Debugger =
    Debugger { is_present: || MPIR_being_debugged.load(SeqCst) != 0, publish };

/// The table lasts as long as the process.
fn publish(processes: Vec<Process>) {
    let text = |bytes: &[u8]| CString::new(bytes).unwrap_or_default().into_raw().cast_const();
    let describe = |Process { host, executable, pid }| Description {
        host_name: text(String::as_bytes(&host)),
        executable_name: text(&executable),
        pid,
    };
    let table = processes.into_iter().map(describe).collect::<Vec<_>>().leak();
    MPIR_proctable.store(table.as_mut_ptr(), SeqCst);
    MPIR_proctable_size.store(table.len() as c_int, SeqCst);
    MPIR_debug_state.store(SPAWNED, SeqCst);
    MPIR_Breakpoint();
}

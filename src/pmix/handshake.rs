//! A client that dies while it connects.
//!
//! Every libpmix answers a greeting with two numbers. If it cannot send them, it forgets the client
//! without a word, and its collectives wait for that rank for ever. So the executable defines
//! `send`, which hides that error. libpmix then finds the connection closed, like any other.

use super::gate;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering};

static IS_CALLED: AtomicBool = AtomicBool::new(false);

/// Whether libpmix has answered a greeting through the executable's `send`.
pub(super) fn is_called() -> bool {
    IS_CALLED.load(Ordering::Acquire)
}

/// The executable's `send`.
///
/// # Safety
/// As for `send`.
pub unsafe fn send(socket: c_int, bytes: *const c_void, length: usize, flags: c_int) -> isize {
    // Rust's own code always passes a flag.
    let is_answer = flags == 0 && length == size_of::<u32>() && gate::is_guarding();
    IS_CALLED.fetch_or(is_answer, Ordering::Release);
    // SAFETY: the caller's promise.
    let sent = unsafe { libc::sendto(socket, bytes, length, flags, std::ptr::null(), 0) };
    let error = || std::io::Error::last_os_error().raw_os_error();
    if is_answer && sent < 0 && matches!(error(), Some(libc::EPIPE | libc::ECONNRESET)) {
        return length as isize;
    }
    sent
}

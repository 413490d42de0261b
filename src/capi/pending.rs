//! `brood_pending_*`: who waits for the response to which request.

use super::arguments::*;
use super::lock;
use super::result::*;
use crate::engine::pending::Pending;
use std::ffi::{CString, c_char, c_int};
use std::sync::Mutex;

/// Requests that await a response, by sequence number. Thread-safe.
#[derive(Default)]
pub struct brood_pending(Mutex<Pending<Asker>>);

struct Asker {
    fd: c_int,
    local_rank: c_int,
    from_node: CString,
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_pending_new(pending: *mut *mut brood_pending) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        output(pending, "pending")?.write(new_handle(brood_pending::default()));
        Ok(())
    })
}

/// Drops the remaining entries. It closes no descriptor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_pending_free(pending: *mut brood_pending) {
    // SAFETY: the header's rules.
    unsafe { free_handle(pending) }
}

/// Notes who asked, or gives BROOD_ERR_DUPLICATE. brood only keeps these values: pass -1 or "" for
/// one that does not apply.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_pending_enqueue(
    pending: *mut brood_pending,
    seq: u64,
    fd: c_int,
    local_rank: c_int,
    from_node: *const c_char,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let asker = Asker { fd, local_rank, from_node: text(from_node, "from_node")?.to_owned() };
        let inserted = lock(&given(pending.as_ref(), "pending")?.0).insert(seq, asker, None);
        inserted
            .map_err(|_| Error(BROOD_ERR_DUPLICATE, format!("request {seq} is pending already")))
    })
}

/// Takes an entry out, or gives BROOD_ERR_NOT_FOUND.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_pending_dequeue(
    pending: *mut brood_pending,
    seq: u64,
    fd: *mut c_int,
    local_rank: *mut c_int,
    from_node: *mut *mut c_char,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let (fd, local_rank) = (output(fd, "fd")?, output(local_rank, "local_rank")?);
        let from_node = output(from_node, "from_node")?;
        let mut entries = lock(&given(pending.as_ref(), "pending")?.0);
        let unknown = || Error(BROOD_ERR_NOT_FOUND, format!("request {seq} is not pending"));
        let asker = entries.get(seq).ok_or_else(unknown)?;
        from_node.write(malloc_copy(asker.from_node.as_bytes_with_nul())?.cast());
        fd.write(asker.fd);
        local_rank.write(asker.local_rank);
        entries.remove(seq);
        Ok(())
    })
}

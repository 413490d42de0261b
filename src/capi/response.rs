//! `brood_spawn_resp_*`: building, reading and carrying a response.

use super::arguments::*;
use super::messages::{self, Socket};
use super::result::*;
use crate::wire::spawn::Response;
use libc::uid_t;
use std::ffi::{c_char, c_int, c_void};

/// How a spawn went. It cannot be changed.
pub struct brood_spawn_resp(pub(super) Response);

/// Makes a response, as for a request that you refuse. brood only carries these values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_resp_new(
    seq: u64,
    status: c_int,
    job_id: *const c_char,
    error_codes: *const c_int,
    count: usize,
    resp: *mut *mut brood_spawn_resp,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let job_id = text(job_id, "job_id")?.to_owned();
        let error_codes = array(error_codes, count, "error_codes")?.to_vec();
        let response = Response { sequence: seq, status, job_id, error_codes };
        output(resp, "resp")?.write(new_handle(brood_spawn_resp(response)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_resp_free(resp: *mut brood_spawn_resp) {
    // SAFETY: the header's rules.
    unsafe { free_handle(resp) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_resp_get_seq(
    resp: *const brood_spawn_resp,
    seq: *mut u64,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        output(seq, "seq")?.write(given(resp.as_ref(), "resp")?.0.sequence);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_resp_get_status(
    resp: *const brood_spawn_resp,
    status: *mut c_int,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        output(status, "status")?.write(given(resp.as_ref(), "resp")?.0.status);
        Ok(())
    })
}

/// After a launch, this is the new world's PMI job id, which is also its PMIx namespace.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_resp_get_job_id(
    resp: *const brood_spawn_resp,
    job_id: *mut *const c_char,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        output(job_id, "job_id")?.write(given(resp.as_ref(), "resp")?.0.job_id.as_ptr());
        Ok(())
    })
}

/// After a launch, there is a code for each process asked for: BROOD_OK, or BROOD_ERR_LAUNCH for
/// one that the `soft` key left out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_resp_get_error_codes(
    resp: *const brood_spawn_resp,
    error_codes: *mut *const c_int,
    count: *mut usize,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let codes = &given(resp.as_ref(), "resp")?.0.error_codes;
        let (error_codes, count) = (output(error_codes, "error_codes")?, output(count, "count")?);
        error_codes.write(codes.as_ptr());
        count.write(codes.len());
        Ok(())
    })
}

/// This call and the next three work as those for a request do.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_resp_pack(
    resp: *const brood_spawn_resp,
    data: *mut *mut c_void,
    size: *mut usize,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe { messages::pack(&given(resp.as_ref(), "resp")?.0, data, size) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_resp_unpack(
    data: *const c_void,
    size: usize,
    resp: *mut *mut brood_spawn_resp,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        output(resp, "resp")?.write(new_handle(brood_spawn_resp(messages::unpack(data, size)?)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_resp_send(
    resp: *const brood_spawn_resp,
    fd: c_int,
    timeout_ms: c_int,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe { Socket::new(fd, timeout_ms)?.send(&given(resp.as_ref(), "resp")?.0) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_resp_recv(
    fd: c_int,
    sender: uid_t,
    timeout_ms: c_int,
    resp: *mut *mut brood_spawn_resp,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let (resp, socket) = (output(resp, "resp")?, Socket::new(fd, timeout_ms)?);
        resp.write(new_handle(brood_spawn_resp(socket.receive(sender)?)));
        Ok(())
    })
}

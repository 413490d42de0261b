//! Publish, lookup and unpublish.

use crate::model::{Failure, Lifetime, Request};
use crate::os::c::copy_texts;
use crate::pmix::completion::Callback;
use crate::pmix::directives::Directives;
use crate::pmix::ffi::*;
use crate::pmix::mailbox::ask;
use std::ffi::{c_char, c_void};

pub unsafe extern "C" fn publish(
    proc: *const pmix_proc_t,
    infos: *const pmix_info_t,
    count: usize,
    done: pmix_op_cbfunc_t,
    data: *mut c_void,
) -> Status {
    // SAFETY: the pointers are valid for the length of the upcall.
    unsafe {
        ask(proc, Callback::Status(done), data, || {
            // Keys that start with `pmix` are reserved for directives.
            let is_name = |key: &[u8]| !key.starts_with(b"pmix.");
            let is_served = |key: &[u8]| is_name(key) || key == PMIX_PERSISTENCE.to_bytes();
            let infos = Directives::new(infos, count).require_only(is_served)?;
            let names = infos.values(is_name).ok_or(Failure::Malformed)?;
            let once = infos.number(PMIX_PERSISTENCE) == Some(PMIX_PERSIST_FIRST_READ.into());
            Ok(Request::Publish {
                names,
                lifetime: if once { Lifetime::FirstRead } else { Lifetime::Step },
            })
        })
    }
}

pub unsafe extern "C" fn lookup(
    proc: *const pmix_proc_t,
    keys: *mut *mut c_char,
    infos: *const pmix_info_t,
    count: usize,
    done: pmix_lookup_cbfunc_t,
    data: *mut c_void,
) -> Status {
    // SAFETY: the pointers are valid for the length of the upcall.
    unsafe {
        ask(proc, Callback::Names(done), data, || {
            let infos = Directives::new(infos, count).serving(&[PMIX_WAIT, PMIX_TIMEOUT])?;
            // The standard has a count, with 0 for all; Open MPI passes a flag.
            let wait_for = match (infos.number(PMIX_WAIT), infos.is_flag(PMIX_WAIT)) {
                (None, _) | (Some(0), true) => 0,
                (Some(count @ 1..), false) => count.try_into().unwrap_or(u32::MAX),
                _ => u32::MAX,
            };
            Ok(Request::Lookup { keys: copy_texts(keys), wait_for, timeout: infos.timeout() })
        })
    }
}

pub unsafe extern "C" fn unpublish(
    proc: *const pmix_proc_t,
    keys: *mut *mut c_char,
    infos: *const pmix_info_t,
    count: usize,
    done: pmix_op_cbfunc_t,
    data: *mut c_void,
) -> Status {
    // SAFETY: the pointers are valid for the length of the upcall.
    unsafe {
        ask(proc, Callback::Status(done), data, || {
            Directives::new(infos, count).serving(&[])?;
            Ok(Request::Unpublish(copy_texts(keys)))
        })
    }
}

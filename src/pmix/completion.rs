//! The way back to libpmix for one upcall.

use super::ffi::*;
use super::info::{self, Infos};
use crate::model::{Failure, Name, Proc, Reply, Value};
use crate::wire::{self, fence};
use bytes::Bytes;
use std::any::Any;
use std::collections::BTreeSet;
use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Answering consumes it, so a callback runs once at most.
pub struct Completion {
    pub(super) callback: Callback,
    pub(super) data: *mut c_void,
}

// SAFETY: libpmix lets any thread make the callback, and `data` is only handed back to it.
unsafe impl Send for Completion {}

pub enum Callback {
    Status(pmix_op_cbfunc_t),
    /// With the members as the ranks have listed them.
    Connect(pmix_op_cbfunc_t, Vec<Proc>),
    Data(pmix_modex_cbfunc_t),
    /// With this node's own part.
    Fence(pmix_modex_cbfunc_t, Bytes),
    Names(pmix_lookup_cbfunc_t),
    Spawn(pmix_spawn_cbfunc_t),
    /// With the group's name and members, if it is being made.
    Group(pmix_info_cbfunc_t, Option<(Bytes, Vec<pmix_proc_t>)>),
}

/// One server's part of a group's making. The collective joins them end to end.
pub type GroupPart = (Bytes, Vec<(Bytes, Value)>);

/// The gets that are yet to be answered, by the pointer that came with each.
///
/// When libpmix is told of a world, it asks again for all that it has asked of that world, with
/// the same pointers. The first answer frees what they point to, and a second would hang libpmix.
pub fn open_gets() -> MutexGuard<'static, BTreeSet<usize>> {
    static OPEN: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn status(failure: Failure) -> pmix_status_t {
    match failure {
        Failure::NotFound => PMIX_ERR_NOT_FOUND,
        Failure::UnknownWorld => PMIX_ERR_INVALID_NAMESPACE,
        Failure::BadRank => PMIX_ERR_BAD_PARAM,
        Failure::Duplicate => PMIX_ERR_DUPLICATE_KEY,
        Failure::Timeout => PMIX_ERR_TIMEOUT,
        Failure::Unreachable | Failure::Shutdown => PMIX_ERR_UNREACH,
        Failure::Malformed => PMIX_ERR_UNPACK_FAILURE,
        Failure::NotSpawned => PMIX_ERR_JOB_FAILED_TO_LAUNCH,
        Failure::OverLimit => PMIX_ERR_OUT_OF_RESOURCE,
        Failure::Unsupported => PMIX_ERR_NOT_SUPPORTED,
    }
}

/// Keeps a value alive until libpmix calls [`release`] on the result.
pub fn lend(value: impl Any) -> *mut c_void {
    Box::into_raw(Box::<Box<dyn Any>>::new(Box::new(value))).cast()
}

pub unsafe extern "C" fn release(lent: *mut c_void) {
    // SAFETY: libpmix passes back, once, what `lend` gave.
    crate::os::guard((), || drop(unsafe { Box::<Box<dyn Any>>::from_raw(lent.cast()) }));
}

impl Completion {
    /// The members, if this is a connect.
    pub(super) fn connects(&self) -> &[Proc] {
        if let Callback::Connect(_, members) = &self.callback { members } else { &[] }
    }

    pub fn answer(self, reply: Reply) {
        let code = if let Reply::Failed(failure) = reply { status(failure) } else { PMIX_SUCCESS };
        let (data, lengths, context) = match &reply {
            Reply::Value(data) => (data.clone(), &[][..], 0),
            Reply::Collected { data, lengths, context } => (data.clone(), &lengths[..], *context),
            _ => (Bytes::new(), &[][..], 0),
        };
        // SAFETY: each callback gets the `data` that came with it. What it is lent stays alive
        // until it returns, or else until it calls `release`.
        unsafe {
            match self.callback {
                Callback::Status(Some(done)) | Callback::Connect(Some(done), _) => {
                    done(code, self.data)
                }
                Callback::Data(done) => {
                    open_gets().remove(&self.data.addr());
                    give_data(done, code, data, self.data);
                }
                Callback::Fence(done, _) if code != PMIX_SUCCESS => {
                    give_data(done, code, Bytes::new(), self.data)
                }
                Callback::Fence(done, own) => match fence::data_to_store(&data, lengths, &own) {
                    Ok(others) => give_data(done, code, others, self.data),
                    Err(_) => give_data(done, status(Failure::Malformed), Bytes::new(), self.data),
                },
                Callback::Names(Some(done)) => {
                    let names = if let Reply::Names(names) = &reply { &names[..] } else { &[] };
                    let mut storage = Infos::default();
                    let mut found: Vec<_> =
                        names.iter().filter_map(|n| published(n, &mut storage)).collect();
                    let items = if found.is_empty() { null_mut() } else { found.as_mut_ptr() };
                    done(code, items, found.len(), self.data);
                }
                Callback::Spawn(Some(done)) => {
                    let world = if let Reply::Spawned { world, .. } = reply {
                        world.namespace()
                    } else {
                        String::new()
                    };
                    let mut name: pmix_nspace_t = info::name(world.as_bytes());
                    done(code, name.as_mut_ptr(), self.data);
                }
                Callback::Group(Some(done), group) => {
                    let made = group.filter(|_| code == PMIX_SUCCESS);
                    let mut infos = made
                        .map_or_else(Infos::default, |group| group_result(group, &data, context));
                    let (count, items) = (infos.items.len(), infos.items.as_mut_ptr());
                    let items = if count == 0 { null_mut() } else { items };
                    done(code, items, count, self.data, Some(release), lend(infos));
                }
                _ => {}
            }
        }
    }
}

/// # Safety
/// `context` must be what libpmix passed with the callback, which has not been made yet.
unsafe fn give_data(done: pmix_modex_cbfunc_t, code: i32, data: Bytes, context: *mut c_void) {
    let Some(done) = done else { return };
    let bytes = if data.is_empty() { null() } else { data.as_ptr().cast() };
    // SAFETY: the caller's promise; the bytes stay alive until libpmix calls `release`.
    unsafe { done(code, bytes, data.len(), context, Some(release), lend(data)) };
}

fn published(name: &Name, storage: &mut Infos) -> Option<pmix_pdata_t> {
    let value = storage.value(&name.key, &name.value)?;
    Some(pmix_pdata_t { proc_: info::to_proc(name.publisher), key: info::name(&name.key), value })
}

fn group_result((id, members): (Bytes, Vec<pmix_proc_t>), mut parts: &[u8], context: u64) -> Infos {
    let (mut infos, mut endpoints) = (Infos::default(), Vec::new());
    infos
        .text(PMIX_GROUP_ID, id)
        .size(PMIX_GROUP_CONTEXT_ID, context)
        .procs(PMIX_GROUP_MEMBERSHIP, members);
    while let Ok((data, values)) = wire::unpack_next::<GroupPart>(&mut parts) {
        endpoints.extend(data);
        values.iter().for_each(|(key, value)| _ = infos.value(key, value));
    }
    if !endpoints.is_empty() {
        infos.bytes(GROUP_ENDPOINTS, &endpoints);
    }
    infos
}

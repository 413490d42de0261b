//! Fences, connects and groups, which libpmix enters once for all local members.

use crate::model::{Collective, Failure, Kind, Ranks, Request};
use crate::os::c::{array, copy_bytes, copy_text};
use crate::os::guard;
use crate::pmix::completion::{Callback, GroupPart};
use crate::pmix::directives::Directives;
use crate::pmix::ffi::*;
use crate::pmix::library::api;
use crate::pmix::mailbox::{ALL_LOCAL, ask};
use crate::pmix::{info, repeats};
use crate::wire;
use bytes::Bytes;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_void};

fn collective(kind: Kind, procs: &[pmix_proc_t]) -> Result<Collective, Failure> {
    let mut members = BTreeMap::new();
    for proc in procs.iter().filter(|proc| proc.rank != repeats::STRUCK_OUT) {
        let proc = info::from_proc(proc).ok_or(Failure::UnknownWorld)?;
        match (members.entry(proc.world).or_insert(Ranks::Listed(Vec::new())), proc.rank) {
            (ranks, PMIX_RANK_WILDCARD) => *ranks = Ranks::All,
            (Ranks::Listed(ranks), rank) => ranks.push(rank),
            (Ranks::All, _) => {}
        }
    }
    // A group whose members are not known in advance.
    if members.is_empty() { Err(Failure::Unsupported) } else { Ok(Collective { kind, members }) }
}

pub unsafe extern "C" fn fence(
    procs: *const pmix_proc_t,
    count: usize,
    infos: *const pmix_info_t,
    info_count: usize,
    bytes: *mut c_char,
    length: usize,
    done: pmix_modex_cbfunc_t,
    data: *mut c_void,
) -> Status {
    // SAFETY: the pointers are valid for the length of the upcall.
    unsafe {
        let own = guard(Bytes::new(), || copy_bytes(bytes, length));
        ask(ALL_LOCAL, Callback::Fence(done, own.clone()), data, || {
            let what = collective(Kind::Fence, array(procs, count))?;
            // libpmix 4 and 5 would file another world's data under their own ranks. Direct modex
            // fetches it instead.
            let data = if what.members.len() == 1 { own } else { Bytes::new() };
            let infos = Directives::new(infos, info_count);
            let timeout = infos.serving(&[PMIX_COLLECT_DATA, PMIX_TIMEOUT])?.timeout();
            Ok(Request::Collect { what, data, timeout })
        })
    }
}

fn meeting(kind: Kind, procs: &[pmix_proc_t], infos: Directives) -> Result<Request, Failure> {
    let timeout = infos.serving(&[PMIX_TIMEOUT])?.timeout();
    Ok(Request::Collect { what: collective(kind, procs)?, data: Bytes::new(), timeout })
}

pub unsafe extern "C" fn connect(
    procs: *const pmix_proc_t,
    count: usize,
    infos: *const pmix_info_t,
    info_count: usize,
    done: pmix_op_cbfunc_t,
    data: *mut c_void,
) -> Status {
    // SAFETY: the pointers are valid for the length of the upcall.
    guard(PMIX_ERROR, || unsafe {
        let (procs, infos) = (array(procs, count), Directives::new(infos, info_count));
        let listed = procs.iter().filter_map(info::from_proc).collect();
        let request = || meeting(Kind::Connect, procs, infos);
        ask(ALL_LOCAL, Callback::Connect(done, listed), data, request)
    })
}

pub unsafe extern "C" fn disconnect(
    procs: *const pmix_proc_t,
    count: usize,
    infos: *const pmix_info_t,
    info_count: usize,
    done: pmix_op_cbfunc_t,
    data: *mut c_void,
) -> Status {
    // SAFETY: the pointers are valid for the length of the upcall.
    unsafe {
        ask(ALL_LOCAL, Callback::Status(done), data, || {
            meeting(Kind::Disconnect, array(procs, count), Directives::new(infos, info_count))
        })
    }
}

pub unsafe extern "C" fn group(
    operation: pmix_group_operation_t,
    id: *mut c_char,
    procs: *const pmix_proc_t,
    count: usize,
    infos: *const pmix_info_t,
    info_count: usize,
    done: pmix_info_cbfunc_t,
    data: *mut c_void,
) -> Status {
    // SAFETY: the pointers are valid for the length of the upcall.
    guard(PMIX_ERROR, || unsafe {
        let (id, procs, infos) =
            (copy_text(id), array(procs, count), Directives::new(infos, info_count));
        let (kind, made) = match operation {
            PMIX_GROUP_CONSTRUCT => (Kind::Construct(id.clone()), Some((id, procs.to_vec()))),
            // libpmix 5 makes this upcall twice for a group on one node.
            PMIX_GROUP_DESTRUCT if infos.number(PMIX_GROUP_LOCAL_ONLY) == Some(1) => {
                return PMIX_OPERATION_SUCCEEDED;
            }
            PMIX_GROUP_DESTRUCT => (Kind::Destruct(id), None),
            _ => return PMIX_ERR_NOT_SUPPORTED,
        };
        ask(ALL_LOCAL, Callback::Group(done, made), data, || {
            infos.serving(&[
                PMIX_GROUP_ASSIGN_CONTEXT_ID,
                PMIX_GROUP_LOCAL_ONLY,
                PMIX_TIMEOUT,
                GROUP_INFO,
            ])?;
            // Up to version 5 the members' values are among the endpoint data; then they are apart.
            let mut endpoints = infos.bytes(GROUP_ENDPOINTS).unwrap_or_default();
            // libpmix 6 would never answer if given back an older client's, which name no owner.
            let apart = endpoints.is_empty() && infos.names_owners(GROUP_INFO);
            let shared = |key: &[u8]| {
                apart && [GROUP_INFO, GROUP_INFO_ARRAY].map(CStr::to_bytes).contains(&key)
            };
            let what = collective(kind, procs)?;
            // As in a fence of several worlds, the ranks' own data must stay behind.
            if what.members.len() > 1 {
                endpoints = api().without_first_section(&endpoints);
            }
            let values = infos.values(shared).ok_or(Failure::Malformed)?;
            let data = wire::pack::<GroupPart>(&(endpoints, values)).into();
            Ok(Request::Collect { what, data, timeout: infos.timeout() })
        })
    })
}

//! The functions that libpmix calls, each of which turns its arguments into a request.
//!
//! Every pointer is valid for the length of the call, which is all that the `unsafe` here rests on.

use super::Upcall;
use super::ffi::*;
use super::info::{self, Directives, WILDCARD};
use super::library::api;
use super::ticket::{self, Callback, GroupPart, Ticket};
use crate::model::{Collective, Command, Failure, Kind, Lifetime, Ranks, Request, SpawnRequest};
use crate::sys::c::{array, copy_bytes, copy_text, copy_texts};
use crate::sys::guard;
use crate::wire;
use bytes::Bytes;
use crossbeam_channel::Sender;
use mio::Waker;
use once_cell::sync::OnceCell;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Arc;

type Status = pmix_status_t;

/// The node server's loop.
pub static LOOP: OnceCell<(Sender<Upcall>, Arc<Waker>)> = OnceCell::new();

pub fn post(upcall: Upcall) {
    if let Some((sender, waker)) = LOOP.get() {
        let _ = sender.send(upcall);
        let _ = waker.wake();
    }
}

/// The table, which libpmix copies at its own size: later versions' is longer.
#[repr(C)]
pub struct Module(pmix_server_module_t, [usize; 32]);

pub fn module() -> Module {
    let table = pmix_server_module_t {
        client_connected: Some(connected),
        client_finalized: Some(finalized),
        abort: Some(abort),
        fence_nb: Some(fence),
        direct_modex: Some(direct_modex),
        publish: Some(publish),
        lookup: Some(lookup),
        unpublish: Some(unpublish),
        spawn: Some(spawn),
        connect: Some(connect),
        disconnect: Some(disconnect),
        log: Some(log),
        group: Some(group),
        ..Default::default()
    };
    Module(table, [0; 32])
}

/// Posts a request, or returns its error at once, in which case libpmix expects no callback.
///
/// # Safety
/// `proc` must be NULL or valid.
unsafe fn ask(
    proc: *const pmix_proc_t,
    callback: Callback,
    data: *mut c_void,
    request: impl FnOnce() -> Result<Request, Failure>,
) -> Status {
    guard(PMIX_ERROR, || match request() {
        Ok(request) => {
            // SAFETY: the caller's promise.
            let rank = unsafe { proc.as_ref() }.and_then(info::from_proc).map(|proc| proc.rank);
            post(Upcall::Request { rank, request, ticket: Ticket { callback, data } });
            PMIX_SUCCESS
        }
        Err(failure) => ticket::status(failure),
    })
}

const ALL_LOCAL: *const pmix_proc_t = std::ptr::null();

fn collective(kind: Kind, procs: &[pmix_proc_t]) -> Result<Collective, Failure> {
    let mut members = BTreeMap::new();
    for proc in procs {
        let proc = info::from_proc(proc).ok_or(Failure::UnknownWorld)?;
        match (members.entry(proc.world).or_insert(Ranks::Listed(Vec::new())), proc.rank) {
            (ranks, WILDCARD) => *ranks = Ranks::All,
            (Ranks::Listed(ranks), rank) => ranks.push(rank),
            (Ranks::All, _) => {}
        }
    }
    // A group whose members are not known in advance.
    if members.is_empty() { Err(Failure::Unsupported) } else { Ok(Collective { kind, members }) }
}

unsafe extern "C" fn connected(
    proc: *const pmix_proc_t,
    _: *mut c_void,
    _: pmix_op_cbfunc_t,
    data: *mut c_void,
) -> Status {
    // SAFETY: see the top of the file.
    unsafe {
        ask(proc, Callback::Status(None), data, || Ok(Request::Init(crate::model::Protocol::Pmix)))
    };
    PMIX_OPERATION_SUCCEEDED
}

unsafe extern "C" fn finalized(
    proc: *const pmix_proc_t,
    _: *mut c_void,
    done: pmix_op_cbfunc_t,
    data: *mut c_void,
) -> Status {
    // SAFETY: see the top of the file.
    unsafe { ask(proc, Callback::Status(done), data, || Ok(Request::Finalize)) }
}

/// Whichever processes it names, an abort ends the caller's world.
unsafe extern "C" fn abort(
    proc: *const pmix_proc_t,
    _: *mut c_void,
    code: c_int,
    message: *const c_char,
    _: *mut pmix_proc_t,
    _: usize,
    done: pmix_op_cbfunc_t,
    data: *mut c_void,
) -> Status {
    // SAFETY: see the top of the file.
    unsafe {
        ask(proc, Callback::Status(done), data, || {
            Ok(Request::Abort { code: Some(code), message: copy_text(message) })
        })
    }
}

unsafe extern "C" fn fence(
    procs: *const pmix_proc_t,
    count: usize,
    infos: *const pmix_info_t,
    info_count: usize,
    bytes: *mut c_char,
    length: usize,
    done: pmix_modex_cbfunc_t,
    data: *mut c_void,
) -> Status {
    // SAFETY: see the top of the file.
    unsafe {
        let own = guard(Bytes::new(), || copy_bytes(bytes, length));
        ask(ALL_LOCAL, Callback::Data(done, own.clone()), data, || {
            let what = collective(Kind::Fence, array(procs, count))?;
            // libpmix 4 and 5 would file another world's data under their own ranks. Direct modex
            // fetches it instead.
            let data = if what.members.len() == 1 { own } else { Bytes::new() };
            Ok(Request::Collect {
                what,
                data,
                timeout: Directives::new(infos, info_count).timeout(),
            })
        })
    }
}

unsafe extern "C" fn direct_modex(
    proc: *const pmix_proc_t,
    infos: *const pmix_info_t,
    count: usize,
    done: pmix_modex_cbfunc_t,
    data: *mut c_void,
) -> Status {
    // SAFETY: see the top of the file.
    unsafe {
        ask(ALL_LOCAL, Callback::Data(done, Bytes::new()), data, || {
            let proc = proc.as_ref().and_then(info::from_proc).ok_or(Failure::UnknownWorld)?;
            // libpmix has all that is known of a world as a whole, and no one rank can be asked.
            if i64::from(proc.rank) > PMIX_RANK_VALID {
                return Err(Failure::NotFound);
            }
            Ok(Request::Fetch { proc, timeout: Directives::new(infos, count).timeout() })
        })
    }
}

unsafe extern "C" fn publish(
    proc: *const pmix_proc_t,
    infos: *const pmix_info_t,
    count: usize,
    done: pmix_op_cbfunc_t,
    data: *mut c_void,
) -> Status {
    // SAFETY: see the top of the file.
    unsafe {
        ask(proc, Callback::Status(done), data, || {
            let infos = Directives::new(infos, count);
            // Keys that start with `pmix` are reserved for directives.
            let names = infos.values(|key| !key.starts_with(b"pmix.")).ok_or(Failure::Malformed)?;
            let once = infos.number(PMIX_PERSISTENCE) == Some(PMIX_PERSIST_FIRST_READ.into());
            Ok(Request::Publish {
                names,
                lifetime: if once { Lifetime::FirstRead } else { Lifetime::Step },
            })
        })
    }
}

unsafe extern "C" fn lookup(
    proc: *const pmix_proc_t,
    keys: *mut *mut c_char,
    infos: *const pmix_info_t,
    count: usize,
    done: pmix_lookup_cbfunc_t,
    data: *mut c_void,
) -> Status {
    // SAFETY: see the top of the file.
    unsafe {
        ask(proc, Callback::Names(done), data, || {
            let infos = Directives::new(infos, count);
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

unsafe extern "C" fn unpublish(
    proc: *const pmix_proc_t,
    keys: *mut *mut c_char,
    _: *const pmix_info_t,
    _: usize,
    done: pmix_op_cbfunc_t,
    data: *mut c_void,
) -> Status {
    // SAFETY: see the top of the file.
    unsafe { ask(proc, Callback::Status(done), data, || Ok(Request::Unpublish(copy_texts(keys)))) }
}

/// MPI's info keys, and the PMIx keys that libraries turn them into.
const INFO_KEYS: [(&str, &[&CStr]); 6] = [
    ("host", &[PMIX_HOST, PMIX_ADD_HOST, c"host", c"hosts"]),
    ("hostfile", &[PMIX_HOSTFILE, PMIX_ADD_HOSTFILE, c"hostfile"]),
    ("wdir", &[PMIX_WDIR, c"wdir"]),
    ("path", &[c"path"]),
    ("env", &[c"env"]),
    ("soft", &[c"soft"]),
];

/// # Safety
/// The pointers in `app` must be valid.
unsafe fn command(app: &pmix_app_t, job: Directives) -> Command {
    // SAFETY: the caller's promise.
    let (own, program, argv, added, cwd) = unsafe {
        let own = Directives::new(app.info, app.ninfo);
        (own, copy_text(app.cmd), copy_texts(app.argv), copy_texts(app.env), copy_text(app.cwd))
    };
    let mut info = vec![(Bytes::from("wdir"), cwd)];
    for (name, keys) in INFO_KEYS {
        let value =
            [own, job].into_iter().find_map(|from| keys.iter().find_map(|key| from.bytes(key)));
        info.extend(value.map(|value| (name.into(), value)));
    }
    Command {
        program: if program.is_empty() {
            argv.first().cloned().unwrap_or_default()
        } else {
            program
        },
        arguments: argv.into_iter().skip(1).collect(),
        processes: app.maxprocs.into(),
        info,
        environment: added.into_iter().chain(job.variables()).chain(own.variables()).collect(),
    }
}

unsafe extern "C" fn spawn(
    proc: *const pmix_proc_t,
    infos: *const pmix_info_t,
    info_count: usize,
    apps: *const pmix_app_t,
    count: usize,
    done: pmix_spawn_cbfunc_t,
    data: *mut c_void,
) -> Status {
    // SAFETY: see the top of the file.
    unsafe {
        ask(proc, Callback::Spawn(done), data, || {
            let job = Directives::new(infos, info_count);
            let commands = array(apps, count).iter().map(|app| command(app, job)).collect();
            Ok(Request::Spawn(Box::new(SpawnRequest { commands, ..SpawnRequest::default() })))
        })
    }
}

macro_rules! meeting {
    ($name:ident, $kind:expr) => {
        unsafe extern "C" fn $name(
            procs: *const pmix_proc_t,
            count: usize,
            infos: *const pmix_info_t,
            info_count: usize,
            done: pmix_op_cbfunc_t,
            data: *mut c_void,
        ) -> Status {
            // SAFETY: see the top of the file.
            unsafe {
                ask(ALL_LOCAL, Callback::Status(done), data, || {
                    let what = collective($kind, array(procs, count))?;
                    let timeout = Directives::new(infos, info_count).timeout();
                    Ok(Request::Collect { what, data: Bytes::new(), timeout })
                })
            }
        }
    };
}
meeting!(connect, Kind::Connect);
meeting!(disconnect, Kind::Disconnect);

unsafe extern "C" fn group(
    operation: pmix_group_operation_t,
    id: *mut c_char,
    procs: *const pmix_proc_t,
    count: usize,
    infos: *const pmix_info_t,
    info_count: usize,
    done: pmix_info_cbfunc_t,
    data: *mut c_void,
) -> Status {
    // SAFETY: see the top of the file.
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

/// Open MPI 5 sends its error messages here and nowhere else.
unsafe extern "C" fn log(
    proc: *const pmix_proc_t,
    entries: *const pmix_info_t,
    count: usize,
    _: *const pmix_info_t,
    _: usize,
    done: pmix_op_cbfunc_t,
    data: *mut c_void,
) {
    // SAFETY: see the top of the file. This upcall has no result, so an error is called back too.
    unsafe {
        let status = ask(proc, Callback::Status(done), data, || {
            let entries = Directives::new(entries, count);
            let (text, stdout) =
                match (entries.bytes(PMIX_LOG_STDERR), entries.bytes(PMIX_LOG_STDOUT)) {
                    (Some(text), _) => (text, false),
                    (None, text) => (text.ok_or(Failure::Unsupported)?, true),
                };
            let end: &[u8] = if text.ends_with(b"\n") { b"" } else { b"\n" };
            Ok(Request::Log { text: [&text, end].concat().into(), stdout })
        });
        if let Some(done) = done.filter(|_| status != PMIX_SUCCESS) {
            done(status, data);
        }
    }
}

/// The handler of `PMIX_ERR_LOST_CONNECTION`. One event may stand for several ranks.
pub unsafe extern "C" fn lost_connection(
    _: usize,
    _: Status,
    source: *const pmix_proc_t,
    infos: *mut pmix_info_t,
    count: usize,
    _: *mut pmix_info_t,
    _: usize,
    done: pmix_event_notification_cbfunc_fn_t,
    data: *mut c_void,
) {
    // SAFETY: see the top of the file.
    guard((), || unsafe {
        let others = Directives::new(infos, count).procs(PMIX_PROCID);
        for proc in source.as_ref().and_then(info::from_proc).into_iter().chain(others) {
            post(Upcall::Lost(proc.rank));
        }
        if let Some(done) = done {
            done(
                PMIX_EVENT_ACTION_COMPLETE,
                std::ptr::null_mut(),
                0,
                None,
                std::ptr::null_mut(),
                data,
            );
        }
    });
}

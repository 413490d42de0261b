//! Spawn: PMIx's apps and directives become commands with MPI's info keys.

use crate::model::{Command, Failure, Request, SpawnRequest};
use crate::os::c::{array, copy_text, copy_texts};
use crate::pmix::completion::Callback;
use crate::pmix::directives::Directives;
use crate::pmix::ffi::*;
use crate::pmix::mailbox::ask;
use bytes::Bytes;
use std::ffi::{CStr, c_void};

/// MPI's info keys, and the PMIx keys that libraries turn them into.
const INFO_KEYS: [(&str, &[&CStr]); 9] = [
    ("on_failure", &[c"on_failure"]),
    ("host", &[PMIX_HOST, PMIX_ADD_HOST, c"host", c"hosts"]),
    ("hostfile", &[PMIX_HOSTFILE, PMIX_ADD_HOSTFILE, c"hostfile"]),
    ("wdir", &[PMIX_WDIR, c"wdir"]),
    ("path", &[c"path"]),
    ("env", &[c"env"]),
    ("soft", &[c"soft"]),
    ("map_by", &[PMIX_MAPBY, c"map_by"]),
    ("bind_to", &[PMIX_BINDTO, c"bind_to"]),
];

/// The start of keys that libraries add to every spawn, and that ask for what brood does anyway.
const ROUTINE: [&[u8]; 9] = [
    b"pmix.pers",
    b"pmix.fwd.std",
    b"pmix.euid",
    b"pmix.egid",
    b"pmix.parent",
    b"pmix.spawned",
    b"pmix.req.",
    b"pmix.nonpmi",
    b"pmix.setup.env",
];

fn is_served(key: &[u8]) -> bool {
    let mapped = INFO_KEYS.iter().flat_map(|(_, keys)| *keys);
    mapped.chain(&[PMIX_PPR, PMIX_SET_ENVAR]).any(|known| known.to_bytes() == key)
        || ROUTINE.iter().any(|start| key.starts_with(start))
}

/// # Safety
/// The pointers in `app` must be valid.
unsafe fn command(app: &pmix_app_t, job: Directives) -> Result<Command, Failure> {
    // SAFETY: the caller's promise.
    let (own, program, argv, added, cwd) = unsafe {
        let own = Directives::new(app.info, app.ninfo);
        (own, copy_text(app.cmd), copy_texts(app.argv), copy_texts(app.env), copy_text(app.cwd))
    };
    own.require_only(is_served)?;
    let mut info = vec![(Bytes::from("wdir"), cwd)];
    let unknown = job.keys().chain(own.keys()).filter(|key| !is_served(key));
    info.extend(unknown.map(|key| (key.into(), Bytes::new())));
    let pattern = own.bytes(PMIX_PPR).or_else(|| job.bytes(PMIX_PPR));
    info.extend(pattern.map(|pattern| ("map_by".into(), [b"ppr:", &pattern[..]].concat().into())));
    for (name, keys) in INFO_KEYS {
        let value =
            [own, job].into_iter().find_map(|from| keys.iter().find_map(|key| from.bytes(key)));
        info.extend(value.map(|value| (name.into(), value)));
    }
    Ok(Command {
        program: if program.is_empty() {
            argv.first().cloned().unwrap_or_default()
        } else {
            program
        },
        arguments: argv.into_iter().skip(1).collect(),
        processes: app.maxprocs.into(),
        info,
        environment: added.into_iter().chain(job.variables()).chain(own.variables()).collect(),
    })
}

pub unsafe extern "C" fn spawn(
    proc: *const pmix_proc_t,
    infos: *const pmix_info_t,
    info_count: usize,
    apps: *const pmix_app_t,
    count: usize,
    done: pmix_spawn_cbfunc_t,
    data: *mut c_void,
) -> Status {
    // SAFETY: the pointers are valid for the length of the upcall.
    unsafe {
        ask(proc, Callback::Spawn(done), data, || {
            let job = Directives::new(infos, info_count);
            job.require_only(is_served)?;
            let commands =
                array(apps, count).iter().map(|app| command(app, job)).collect::<Result<_, _>>()?;
            Ok(Request::Spawn(Box::new(SpawnRequest { commands, ..SpawnRequest::default() })))
        })
    }
}

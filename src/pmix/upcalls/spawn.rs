//! Spawn: PMIx's apps and directives become commands with MPI's info keys.

use super::{Status, ask};
use crate::model::{Command, Request, SpawnRequest};
use crate::os::c::{array, copy_text, copy_texts};
use crate::pmix::completion::Callback;
use crate::pmix::directives::Directives;
use crate::pmix::ffi::*;
use bytes::Bytes;
use std::ffi::{CStr, c_void};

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
            let commands = array(apps, count).iter().map(|app| command(app, job)).collect();
            Ok(Request::Spawn(Box::new(SpawnRequest { commands, ..SpawnRequest::default() })))
        })
    }
}

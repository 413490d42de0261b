//! Reading the stacks of a node's ranks.
//!
//! That is done by `brood read-stacks`, the **reader**, which a node server starts for each request.
//! So a job that never asks pays nothing, and a damaged file or a hung file system can hurt only the
//! reader. Each rank has a thread of its own there, so that one that blocks holds up no other.
//!
//! | File | Job |
//! |---|---|
//! | `rank` | Which processes and threads of a rank are shown |
//! | `tracee`, `ancestor` | Access to a process, or why there is none; the same through a keeper |
//! | `maps`, `object` | What is at an address: a file, its symbols and its lines |
//! | `unwind`, `python` | From registers to return addresses; the frames of an interpreter |
//! | `fold`, `names` | Which frames are shown, and by what names |

pub mod ancestor;
mod fold;
mod maps;
mod names;
mod object;
mod python;
mod rank;
mod tracee;
mod unwind;

use crate::model::limits;
use crate::model::stacks::Stack;
use crate::os::{self, fd};
use rustix::process::{Resource, Rlimit, Signal};
use serde::{Deserialize, Serialize};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;

/// What a node server asks. The reader answers with a `(u32, Stack)` for each rank.
#[derive(Serialize, Deserialize)]
pub struct Request {
    pub ranks: Vec<Target>,
    /// Whether every frame of every thread is wanted.
    pub all: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Target {
    pub rank: u32,
    pub task: i32,
    /// The process that speaks PMI or PMIx for the rank, if one does.
    pub program: Option<i32>,
}

/// What the threads of a reader share.
struct Reader {
    all: bool,
    objects: object::Cache,
    keeper: Option<ancestor::Keeper>,
}

/// Serves one request. `keeper` leads to [`ancestor::serve`].
pub fn run(server: UnixStream, keeper: Option<OwnedFd>) -> io::Result<()> {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    rustix::process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    // It shares the job's memory limit. If that is reached, the kernel must not choose a rank.
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");

    let Request { ranks, all } = fd::receive_value(&server, limits::PMI_MESSAGE)?;
    let keeper = keeper.map(ancestor::Keeper);
    let (reader, server) =
        (Reader { all, objects: Default::default(), keeper }, Mutex::new(server));
    let read = |target: Target| {
        let failed = Stack::of_note("not read: brood's reader has failed on it");
        let stack = os::guard(failed, || rank::read(&reader, target));
        let _ = server.lock().map(|server| fd::send_value(&*server, &(target.rank, stack)));
    };
    std::thread::scope(|scope| {
        for &target in &ranks {
            if std::thread::Builder::new().spawn_scoped(scope, move || read(target)).is_err() {
                read(target);
            }
        }
    });
    Ok(())
}

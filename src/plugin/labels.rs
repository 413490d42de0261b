//! Under `srun --label` every step counts its ranks from 0, so a child's lines also get its step:
//! `[12.1] 0: text`. Slurm has no setting for that; the child `srun`'s output is passed through a
//! pipe instead.
#![forbid(unsafe_code)]

use crate::model::WorldId;
use crate::os::{fd, procfs, signal};
use rustix::fs::OFlags;
use std::io::{self, BufRead, BufReader};
use std::os::fd::{OwnedFd, RawFd};
use std::sync::Arc;
use std::thread::JoinHandle;

pub struct Relay {
    fd: RawFd,
    original: Arc<OwnedFd>,
    thread: JoinHandle<()>,
}

/// Relays standard output and error, and the files of `--output` and `--error`: a child `srun`
/// inherits no other descriptor, and opens no other for appending.
pub fn prefix_with(step: WorldId) -> Vec<Relay> {
    let open = procfs::descriptors().unwrap_or_default();
    let appends = |number: RawFd| {
        let flags = fd::duplicate(number).ok().and_then(|copy| rustix::fs::fcntl_getfl(copy).ok());
        flags.is_some_and(|flags| flags.contains(OFlags::APPEND))
    };
    let outputs: Vec<_> =
        open.into_iter().filter(|&fd| fd == 1 || fd == 2 || fd > 2 && appends(fd)).collect();
    outputs.into_iter().filter_map(|fd| Relay::start(fd, format!("[{step}] ")).ok()).collect()
}

impl Relay {
    fn start(fd: RawFd, prefix: String) -> io::Result<Self> {
        let (original, (reader, writer)) = (Arc::new(fd::duplicate(fd)?), io::pipe()?);
        let target = original.clone();
        let thread = signal::spawn_thread("brood labels", move || {
            let (mut reader, mut line) = (BufReader::new(reader), prefix.clone().into_bytes());
            while let Ok(1..) = reader.read_until(b'\n', &mut line) {
                if fd::write_all(&*target, &line).is_err() {
                    return;
                }
                line.truncate(prefix.len());
            }
        })?;
        fd::redirect(fd, writer)?;
        Ok(Self { fd, original, thread })
    }

    /// Waits for the last line to be passed on.
    pub fn finish(self) {
        if fd::redirect(self.fd, &*self.original).is_ok() {
            let _ = self.thread.join();
        }
    }
}

//! Node servers for new worlds. One is started ahead of need, so that a spawn need not wait for it.
#![forbid(unsafe_code)]

use super::rank::Surroundings;
use crate::node::start::ServerProcess;
use bytes::Bytes;
use std::io;
use std::path::PathBuf;

/// The variables that a server acts on, and that a parent may have changed.
const HEEDED: [&str; 3] = ["TMPDIR=", "LD_LIBRARY_PATH=", "PMIX_MCA_"];

pub struct Servers {
    executable: PathBuf,
    /// That of the last world, which the next is likely to share.
    environment: Vec<Bytes>,
    spare: Option<ServerProcess>,
}

impl Servers {
    pub fn new(surroundings: &Surroundings) -> Self {
        let (executable, environment) = (&surroundings.executable, &surroundings.environment);
        let spare = ServerProcess::start(executable, environment).ok();
        Self { executable: executable.clone(), environment: environment.clone(), spare }
    }

    /// A server for ranks with this environment.
    pub fn take(&mut self, environment: Vec<Bytes>) -> io::Result<ServerProcess> {
        let suits = heeded(&environment) == heeded(&self.environment);
        self.environment = environment;
        match self.spare.take().filter(|_| suits) {
            Some(spare) => Ok(spare),
            None => ServerProcess::start(&self.executable, &self.environment),
        }
    }

    pub fn start_spare(&mut self) {
        self.spare = ServerProcess::start(&self.executable, &self.environment).ok();
    }

    pub fn reaped(&mut self, pid: i32) {
        self.spare.take_if(|spare| spare.pid == pid);
    }

    /// Ends the spare server, which has no files yet.
    pub fn dismiss(&mut self) {
        if let Some(spare) = self.spare.take() {
            crate::os::process::signal(spare.pid, libc::SIGKILL);
            spare.wait();
        }
    }
}

fn heeded(environment: &[Bytes]) -> Vec<&Bytes> {
    let is_heeded = |entry: &&Bytes| HEEDED.iter().any(|name| entry.starts_with(name.as_bytes()));
    let mut entries: Vec<_> = environment.iter().filter(is_heeded).collect();
    entries.sort();
    entries
}

//! Node servers for new worlds. One is started ahead of need, so that a spawn need not wait for it.
#![forbid(unsafe_code)]

use super::rank::Surroundings;
use crate::model::Time;
use crate::node::start::ServerProcess;
use bytes::Bytes;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

/// The next server is started this long after a spawn, so as not to compete with it for a CPU.
const PAUSE: Duration = Duration::from_millis(15);

/// The variables that a server acts on, and that a parent may have changed.
const HEEDED: [&str; 3] = ["TMPDIR=", "LD_LIBRARY_PATH=", "PMIX_MCA_"];

pub struct Servers {
    executable: PathBuf,
    /// That of the last world, which the next is likely to share.
    environment: Vec<Bytes>,
    spare: Option<ServerProcess>,
    due: Option<Time>,
}

impl Servers {
    pub fn new(surroundings: &Surroundings) -> Self {
        let (executable, environment) = (&surroundings.executable, &surroundings.environment);
        let spare = ServerProcess::start(executable, environment).ok();
        Self { executable: executable.clone(), environment: environment.clone(), spare, due: None }
    }

    /// A server for ranks with this environment. Most families never spawn, so only a world that
    /// `has_parent` is taken for a sign of more to come.
    pub fn take(
        &mut self,
        environment: Vec<Bytes>,
        has_parent: bool,
        now: Time,
    ) -> io::Result<ServerProcess> {
        let suits = heeded(&environment) == heeded(&self.environment);
        self.environment = environment;
        self.due = has_parent.then_some(now + PAUSE);
        match self.spare.take().filter(|_| suits) {
            Some(spare) => Ok(spare),
            None => ServerProcess::start(&self.executable, &self.environment),
        }
    }

    /// A world has ended, so there is no more reason to wait.
    pub fn hurry(&mut self, now: Time) {
        self.due = self.due.map(|_| now);
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.due
    }

    pub fn tick(&mut self, now: Time) {
        if self.due.take_if(|due| *due <= now).is_some() {
            self.spare = ServerProcess::start(&self.executable, &self.environment).ok();
        }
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

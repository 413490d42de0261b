//! Node servers for new worlds. One is started ahead of need, so that a spawn need not wait for it.
//! While a family spawns one PMIx program again and again, that server starts libpmix too.
#![forbid(unsafe_code)]

use super::rank::Surroundings;
use crate::node::start::ServerProcess;
use crate::os::fd;
use crate::wire::keeper::Part;
use crate::wire::local::{Call, PmixChoice};
use bytes::Bytes;
use rustix::net::SendFlags;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

/// The variables that a server acts on, and that a parent may have changed.
const HEEDED: [&str; 3] = ["TMPDIR=", "LD_LIBRARY_PATH=", "PMIX_MCA_"];

/// The same for two parts whose servers would start libpmix alike.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Kind(u64);

/// How a server has started libpmix, and the snapshot of the hardware if it has one.
pub type Precedent = (PmixChoice, Option<OwnedFd>);

pub struct Servers {
    executable: PathBuf,
    /// That of the last world, which the next is likely to share.
    environment: Vec<Bytes>,
    spare: Option<Spare>,
    /// That of the last child, and whether that differed from the one before.
    kind: Option<Kind>,
    varies: bool,
    precedent: Option<Precedent>,
}

struct Spare {
    process: ServerProcess,
    /// The only parts that it can serve, once it has been told to start libpmix.
    only_for: Option<Kind>,
}

impl Servers {
    pub fn new(surroundings: &Surroundings) -> Self {
        let mut servers = Self {
            executable: surroundings.executable.clone(),
            environment: surroundings.environment.clone(),
            spare: None,
            kind: None,
            varies: false,
            precedent: None,
        };
        servers.start_spare();
        servers
    }

    /// A server for a part whose ranks have this environment.
    pub fn take(
        &mut self,
        part: &Part,
        environment: Vec<Bytes>,
    ) -> io::Result<(ServerProcess, Kind)> {
        let traits = (part.commands, part.node, heeded(&environment));
        let kind = Kind(BuildHasherDefault::<DefaultHasher>::new().hash_one(&traits));
        let has_environment = traits.2 == heeded(&self.environment);
        self.environment = environment;
        if part.has_parent {
            self.varies = self.kind.replace(kind).is_some_and(|last| last != kind);
            self.precedent.take_if(|_| self.varies);
        }
        let suits = |spare: &Spare| has_environment && spare.only_for.is_none_or(|of| of == kind);
        let server = match self.spare.take().filter(suits) {
            Some(spare) => spare.process,
            None => ServerProcess::start(&self.executable, &self.environment)?,
        };
        Ok((server, kind))
    }

    pub fn start_spare(&mut self) {
        let process = ServerProcess::start(&self.executable, &self.environment).ok();
        self.spare = process.map(|process| Spare { process, only_for: None });
        self.prepare_spare();
    }

    /// The server of a part of this kind has started libpmix.
    pub fn learn(&mut self, kind: Kind, precedent: Precedent) {
        if self.kind == Some(kind) {
            self.precedent = Some(precedent);
            self.prepare_spare();
        }
    }

    fn prepare_spare(&mut self) {
        let spare = self.spare.as_mut().filter(|spare| spare.only_for.is_none() && !self.varies);
        if let (Some(spare), Some((choice, snapshot))) = (spare, &self.precedent) {
            let call = crate::wire::pack(&Call::StartPmix(choice.clone()));
            let fds = Vec::from_iter(snapshot.as_ref().map(AsFd::as_fd));
            let _ = fd::send_with(&spare.process.door, &call, &fds, SendFlags::DONTWAIT);
            spare.only_for = self.kind;
        }
    }

    pub fn reaped(&mut self, pid: i32) {
        self.spare.take_if(|spare| spare.process.pid == pid);
    }

    /// Ends the spare server, which has no files yet.
    pub fn dismiss(&mut self) {
        if let Some(Spare { process, .. }) = self.spare.take() {
            crate::os::process::signal(process.pid, libc::SIGKILL);
            process.wait();
        }
    }
}

fn heeded(environment: &[Bytes]) -> Vec<&Bytes> {
    let is_heeded = |entry: &&Bytes| HEEDED.iter().any(|name| entry.starts_with(name.as_bytes()));
    let mut entries: Vec<_> = environment.iter().filter(is_heeded).collect();
    entries.sort();
    entries
}

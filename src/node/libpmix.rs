//! Which libpmix a node server starts, and when.
//!
//! It does so when a rank first speaks PMIx. But a keeper's spare server starts it ahead of need, if
//! the next world is likely to be like the last.

use super::rank::Rank;
use super::{door, processes};
use crate::model::gpu_variables::VENDORS;
use crate::model::{mpi, variable};
use crate::os::procfs::{self, Mapped};
use crate::pmix::topology::{Discovery, Snapshot};
use crate::pmix::{self, Greeting};
use crate::wire::link::Welcome;
use crate::wire::local::{Memo, PmixChoice};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

pub struct Libpmix {
    pub server: pmix::Server,
    pub topology: Option<Snapshot>,
    choice: PmixChoice,
    /// Whether the keeper lacks the choice or the snapshot.
    is_news: bool,
}

/// The first rank to speak PMIx, which stands for all.
#[derive(Clone, Copy)]
pub struct FirstClient<'a> {
    pub greeting: Option<&'a Greeting>,
    pub pid: Option<i32>,
}

impl FirstClient<'_> {
    fn has_version_3(self) -> bool {
        self.greeting.is_some_and(|greeting| greeting.format == b"v3")
    }
}

impl Libpmix {
    /// For ranks that wait. One by itself is sooner done if it looks at the hardware itself.
    pub fn start_now(choice: PmixChoice, ranks: usize) -> Result<Self, String> {
        let hwloc = choice.hwloc.clone().filter(|_| ranks > 1);
        Self::start(choice, hwloc)
    }

    /// For a world that is yet to come, with the snapshot that the last one had, if any.
    pub fn start_ahead(choice: PmixChoice, snapshot: Option<OwnedFd>) -> Result<Self, String> {
        let known = choice.hwloc.clone().zip(snapshot);
        let known = known.map(|(library, file)| Snapshot { library, file: file.into() });
        let hwloc = choice.hwloc.clone().filter(|_| known.is_none());
        let started = Self::start(choice, hwloc)?;
        Ok(Self {
            is_news: started.topology.is_some(),
            topology: known.or(started.topology),
            ..started
        })
    }

    fn start(choice: PmixChoice, hwloc: Option<PathBuf>) -> Result<Self, String> {
        let discovery = hwloc.and_then(|library| Discovery::start(library).ok());
        let server = pmix::Server::start(&choice);
        Ok(Self {
            topology: discovery.and_then(Discovery::finish),
            server: server?,
            choice,
            is_news: true,
        })
    }

    /// Takes over one that was started ahead. Any libpmix serves any client, but not in any format.
    pub fn adopt(self, client: FirstClient) -> Result<Self, String> {
        if client.has_version_3() && !self.choice.is_for_version_3 {
            return Err(format!(
                "a command on {} has PMIx 3, and had a later version when it was last spawned: \
                 give each version a command of its own",
                self.choice.hostname
            ));
        }
        Ok(self)
    }

    /// Tells the keeper how to start the next server.
    pub fn tell_keeper(&mut self) {
        if !std::mem::take(&mut self.is_news) {
            return;
        }
        let libraries = vec![self.server.library().into()];
        let memo = Memo::StartedPmix(PmixChoice { libraries, ..self.choice.clone() });
        let _ = door::tell_keeper(&memo, self.topology.as_ref().map(|known| known.file.as_fd()));
    }
}

pub fn choose(welcome: &Welcome, ranks: &[Rank], client: FirstClient) -> PmixChoice {
    PmixChoice {
        libraries: libraries(welcome, ranks),
        hostname: welcome.world.layout.name(welcome.node),
        node: welcome.node,
        is_for_version_3: client.has_version_3(),
        hwloc: hwloc_to_share(welcome, client),
    }
}

/// The one that is set; or else the ranks' own, which matches them best, then the system's, and last
/// the wheel's.
fn libraries(welcome: &Welcome, ranks: &[Rank]) -> Vec<PathBuf> {
    if let Some(path) = &welcome.settings.pmix_library {
        return vec![path.into()];
    }
    let find = |pid| Mapped::find(pid, "libpmix.so");
    let own = ranks.iter().find_map(|rank| find(rank.process.pid));
    let own = own.or_else(|| processes::all(ranks).iter().find_map(|stat| find(stat.pid)));
    let own = own.filter(Mapped::is_reachable).map(|mapped| mapped.path);
    let built = concat!(env!("BROOD_PMIX_LIBDIR"), "/libpmix.so.2");
    own.into_iter()
        .chain(["libpmix.so.2".into(), built.into()])
        .chain(pmix::carried::library())
        .collect()
}

/// The ranks' libhwloc, if they would all look at the hardware with it, and find what the node server
/// finds. Those of several programs may not, nor those that have GPUs or settings for hwloc.
pub fn hwloc_to_share(welcome: &Welcome, client: FirstClient) -> Option<PathBuf> {
    let pid = client.pid.filter(|_| welcome.has_one_program())?;
    let mut readers = mpi::all(|library| library.topology_readers());
    let looks = client.greeting?.major_version >= 5
        || readers.any(|name| Mapped::find(pid, name).is_some());
    let environment = looks.then(|| procfs::entries(pid, "environ"))??;
    let prefixes: Vec<_> =
        mpi::all(|library| library.topology_settings()).chain(["HWLOC_"]).collect();
    let is_set =
        |prefix: &&str| environment.iter().any(|entry| entry.starts_with(prefix.as_bytes()));
    if prefixes.iter().any(is_set)
        || VENDORS.iter().any(|name| variable(&environment, name).is_some())
    {
        return None;
    }
    Mapped::find(pid, "libhwloc.so").filter(Mapped::is_reachable).map(|mapped| mapped.path)
}

//! The node server's side of PMIx: loading libpmix at the first connection, and its upcalls.

use super::{Caller, GATE, Route, Server, processes};
use crate::engine::node::Event;
use crate::model::{Proc, WorldId, WorldInfo};
use crate::os::events::Mailbox;
use crate::os::procfs::Mapped;
use crate::pmix::gate::Gate;
use crate::pmix::{self, Setup, Upcall};
use crate::wire::link::Welcome;
use crossbeam_channel::Receiver;
use mio::Registry;
use std::io;
use std::net::TcpStream;
use std::path::PathBuf;

pub struct Host {
    pub gate: Gate,
    state: State,
    /// The clients that have not been passed to libpmix. If that cannot be loaded they are held
    /// open, for a client that is turned away starts as a world of its own.
    clients: Vec<TcpStream>,
    mailbox: Mailbox<Upcall>,
    upcalls: Receiver<Upcall>,
}

enum State {
    /// With the ranks whose data other nodes have asked for.
    Unloaded(Vec<u32>),
    Loaded(pmix::Server),
    Failed,
}

impl Host {
    pub fn new<T>(registry: &Registry, loops_mailbox: &Mailbox<T>) -> io::Result<Self> {
        let (mailbox, upcalls) = loops_mailbox.another();
        let (gate, state) = (Gate::open(registry, GATE)?, State::Unloaded(Vec::new()));
        Ok(Self { gate, state, clients: Vec::new(), mailbox, upcalls })
    }

    fn server(&self) -> Option<&pmix::Server> {
        if let State::Loaded(server) = &self.state { Some(server) } else { None }
    }

    pub fn provide(&mut self, rank: u32) {
        match &mut self.state {
            State::Unloaded(wanted) => wanted.push(rank),
            State::Loaded(server) => server.provide(rank),
            State::Failed => {}
        }
    }

    pub fn introduce(&self, world: &WorldInfo) -> Result<(), String> {
        self.server().map_or(Ok(()), |server| server.introduce(world))
    }

    pub fn forget(&self, world: WorldId) {
        self.server().inspect(|server| server.forget(world));
    }

    pub fn report_lost(&self, lost: Proc) {
        self.server().inspect(|server| server.report_lost(lost));
    }
}

impl Server {
    pub(super) fn open_gate(&mut self) -> io::Result<()> {
        let clients = self.pmix.gate.take()?;
        if !clients.is_empty() {
            self.pmix.clients.extend(clients);
            self.handle(Event::PmixClient);
        }
        Ok(())
    }

    pub(super) fn serve_pmix(&mut self) -> Result<(), String> {
        if let (State::Unloaded(wanted), Some(welcome)) =
            (&mut self.pmix.state, self.node.welcome())
        {
            let wanted = std::mem::take(wanted);
            self.pmix.state = State::Failed;
            self.pmix.state = State::Loaded(self.load_pmix(welcome)?);
            wanted.into_iter().for_each(|rank| self.pmix.provide(rank));
        }
        let State::Loaded(server) = &mut self.pmix.state else { return Ok(()) };
        self.pmix.clients.drain(..).try_for_each(|client| server.admit(client))
    }

    fn load_pmix(&self, welcome: &Welcome) -> Result<pmix::Server, String> {
        let (libraries, mailbox) = (self.pmix_libraries(welcome), self.pmix.mailbox.clone());
        let directory = self.cleanup.make_directory(self.world)?;
        let setup = Setup { libraries: &libraries, welcome, directory: &directory, mailbox };
        let server = pmix::Server::start(setup)?;
        self.node.other_worlds().try_for_each(|world| server.introduce(world))?;
        Ok(server)
    }

    /// The one that is set; or else the ranks' own, which matches them best, and then the system's.
    fn pmix_libraries(&self, welcome: &Welcome) -> Vec<PathBuf> {
        if let Some(path) = &welcome.settings.pmix_library {
            return vec![path.into()];
        }
        let find = |pid| Mapped::find(pid, "libpmix.so");
        let own = self.ranks.iter().find_map(|rank| find(rank.process.pid));
        let own =
            own.or_else(|| processes::all(&self.ranks).iter().find_map(|stat| find(stat.pid)));
        let own = own.filter(Mapped::is_reachable).map(|mapped| mapped.path);
        let built = concat!(env!("BROOD_PMIX_LIBDIR"), "/libpmix.so.2");
        own.into_iter().chain(["libpmix.so.2".into(), built.into()]).collect()
    }

    pub(super) fn take_upcalls(&mut self) {
        while let Ok(upcall) = self.pmix.upcalls.try_recv() {
            match upcall {
                Upcall::Request { rank, request, completion } => {
                    let rank = rank.unwrap_or(self.ranks[0].rank);
                    self.request(Caller { rank, route: Route::Pmix(completion) }, request);
                }
                Upcall::Provided { rank, outcome } => self.handle(Event::Provided(rank, outcome)),
                Upcall::Lost(rank) => self.handle(Event::HungUp(rank)),
            }
        }
    }
}

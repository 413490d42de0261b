//! The node server's side of PMIx: loading libpmix at the first connection, and its upcalls.

use super::{GATE, Hub, Route, Server, Ticket, UPCALLS};
use crate::model::{Proc, WorldId, WorldInfo};
use crate::os::events::Mailbox;
use crate::os::procfs::Mapped;
use crate::pmix::gate::Gate;
use crate::pmix::{self, Setup, Upcall};
use crate::wire::link::{LinkId, Message};
use crate::wire::modex;
use crossbeam_channel::Receiver;
use mio::Registry;
use std::io;
use std::net::TcpStream;
use std::path::PathBuf;

pub struct Host {
    pub gate: Gate,
    state: State,
    mailbox: Mailbox<Upcall>,
    upcalls: Receiver<Upcall>,
}

enum State {
    /// With the requests of other nodes for data that no rank has had the chance to commit.
    Unloaded(Vec<(LinkId, u64, u32)>),
    Loaded(pmix::Server),
    /// Connections are held open, for a client that is turned away starts as a world of its own.
    Failed(Vec<TcpStream>),
}

impl Host {
    pub fn new(registry: &Registry) -> io::Result<Self> {
        let (mailbox, upcalls) = Mailbox::new(registry, UPCALLS)?;
        let (gate, state) = (Gate::open(registry, GATE)?, State::Unloaded(Vec::new()));
        Ok(Self { gate, state, mailbox, upcalls })
    }

    fn server(&self) -> Option<&pmix::Server> {
        if let State::Loaded(server) = &self.state { Some(server) } else { None }
    }

    pub fn is_loaded(&self) -> bool {
        self.server().is_some()
    }

    pub fn provide(&mut self, link: LinkId, sequence: u64, rank: u32) {
        match &mut self.state {
            State::Unloaded(requests) => requests.push((link, sequence, rank)),
            State::Loaded(server) => server.provide(link, sequence, rank),
            State::Failed(_) => {}
        }
    }

    pub fn introduce(&self, world: &WorldInfo) -> Result<(), String> {
        self.server().map_or(Ok(()), |server| server.introduce(world))
    }

    pub fn forget(&self, world: WorldId) {
        self.server().inspect(|server| server.forget(world));
    }

    /// False if there is no PMIx client to tell.
    pub fn report_lost(&self, lost: Proc) -> bool {
        self.server().inspect(|server| server.report_lost(lost)).is_some()
    }
}

impl Server {
    pub(super) fn open_gate(&mut self) {
        if let Hub::Awaited(_) = self.hub {
            return;
        }
        let streams = match self.pmix.gate.take() {
            Ok(streams) => streams,
            Err(error) => return self.fail(format!("cannot accept a PMIx client: {error}")),
        };
        for stream in streams {
            if let State::Unloaded(requests) = &mut self.pmix.state {
                let requests = std::mem::take(requests);
                self.pmix.state = self.load_pmix().map_or(State::Failed(Vec::new()), State::Loaded);
                requests
                    .into_iter()
                    .for_each(|(link, number, rank)| self.pmix.provide(link, number, rank));
            }
            match &mut self.pmix.state {
                State::Loaded(server) => server.admit(stream).unwrap_or_else(|why| self.fail(why)),
                State::Failed(held) => held.push(stream),
                State::Unloaded(_) => {}
            }
        }
    }

    fn load_pmix(&mut self) -> Option<pmix::Server> {
        let (Some(agent), Hub::Present) = (&self.agent, &self.hub) else {
            self.refuse_ranks();
            return None;
        };
        let (welcome, libraries) = (agent.welcome(), self.pmix_libraries());
        let started = self.will.make_directory(welcome.world.id).and_then(|directory| {
            let mailbox = self.pmix.mailbox.clone();
            let setup = Setup { libraries: &libraries, welcome, directory: &directory, mailbox };
            let server = pmix::Server::start(setup)?;
            agent.others().try_for_each(|world| server.introduce(world))?;
            Ok(server)
        });
        started.map_err(|reason| self.fail(reason)).ok()
    }

    /// The one that is set; or else the ranks' own, which matches them best, and then the system's.
    fn pmix_libraries(&self) -> Vec<PathBuf> {
        if let Some(path) =
            self.agent.as_ref().and_then(|a| a.welcome().settings.pmix_library.as_ref())
        {
            return vec![path.into()];
        }
        let find = |pid| Mapped::find(pid, "libpmix.so");
        let own = self.ranks.iter().find_map(|rank| find(rank.process.pid));
        let own = own.or_else(|| self.processes().iter().find_map(|stat| find(stat.pid)));
        let own = own.filter(Mapped::is_reachable).map(|mapped| mapped.path);
        let built = concat!(env!("BROOD_PMIX_LIBDIR"), "/libpmix.so.2");
        own.into_iter().chain(["libpmix.so.2".into(), built.into()]).collect()
    }

    pub(super) fn take_upcalls(&mut self) {
        while let Ok(upcall) = self.pmix.upcalls.try_recv() {
            match upcall {
                Upcall::Request { rank, request, completion: ticket } => {
                    let rank = rank.unwrap_or(self.ranks[0].rank);
                    self.request(Ticket { rank, route: Route::Pmix(ticket) }, request);
                }
                Upcall::Provided { link, sequence, outcome } => {
                    let reply =
                        modex::reply(sequence, outcome.as_deref().map_err(|&failure| failure));
                    self.net.send(link, &Message::Modex(reply));
                }
                Upcall::Lost(rank) => {
                    if let Some(slot) = self.ranks.iter().position(|state| state.rank == rank) {
                        self.hung_up(slot);
                    }
                }
            }
        }
    }
}

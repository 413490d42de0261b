//! The node server's side of PMIx: loading libpmix at the first connection, and its upcalls.

use super::{Caller, GATE, Route, Server, processes};
use crate::engine::node::Event;
use crate::model::{Binding, Proc, Program, Reply, Request, WorldId, WorldInfo};
use crate::os::events::Mailbox;
use crate::os::fd;
use crate::os::procfs::{self, Mapped};
use crate::pmix::gate::Gate;
use crate::pmix::{self, App, Completion, Greeting, Local, Setup, Upcall};
use crate::wire::link::Welcome;
use crossbeam_channel::Receiver;
use mio::Registry;
use rustix::event::PollFlags;
use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::TcpStream;
use std::path::PathBuf;
use std::time::Duration;

pub struct Host {
    pub gate: Gate,
    state: State,
    /// The clients that have not been passed to libpmix. If that cannot be loaded they are held
    /// open, for a client that is turned away starts as a world of its own.
    clients: VecDeque<TcpStream>,
    /// A copy of each rank's own, until it finalizes. The kernel knows of its end before libpmix.
    connections: HashMap<u32, TcpStream>,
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
        Ok(Self {
            gate,
            state,
            clients: VecDeque::new(),
            connections: HashMap::new(),
            mailbox,
            upcalls,
        })
    }

    fn server(&mut self) -> Option<&mut pmix::Server> {
        if let State::Loaded(server) = &mut self.state { Some(server) } else { None }
    }

    pub fn provide(&mut self, rank: u32) {
        match &mut self.state {
            State::Unloaded(wanted) => wanted.push(rank),
            State::Loaded(server) => server.provide(rank),
            State::Failed => {}
        }
    }

    pub fn introduce(&mut self, world: &WorldInfo) -> Result<(), String> {
        self.server().map_or(Ok(()), |server| server.introduce(world))
    }

    pub fn forget(&mut self, world: WorldId) {
        self.server().into_iter().for_each(|server| server.forget(world));
    }

    pub fn report_lost(&mut self, lost: Proc) {
        self.server().inspect(|server| server.report_lost(lost));
    }

    /// The answer is given even if what goes before it fails.
    pub fn answer(&mut self, completion: Completion, reply: Reply) -> Result<(), String> {
        let server = self.server().filter(|_| matches!(reply, Reply::Collected { .. }));
        let outcome = server.map_or(Ok(()), |server| server.present_neighbours(&completion));
        completion.answer(reply);
        outcome
    }

    /// Says whether a client comes while its rank has a connection, and else notes it as that.
    fn is_helper(&mut self, client: &TcpStream) -> bool {
        let Some(Greeting { rank, .. }) = Greeting::peek(client) else { return false };
        let has_closed =
            |own| fd::wait(own, PollFlags::RDHUP, Some(Duration::ZERO)).unwrap_or(true);
        let is_helper = self.connections.get(&rank).is_some_and(|own| !has_closed(own));
        if !is_helper {
            self.connections.extend(client.try_clone().map(|copy| (rank, copy)));
        }
        is_helper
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
        while self.pmix.server().is_some()
            && let Some(client) = self.pmix.clients.pop_front()
        {
            let is_helper = self.pmix.is_helper(&client);
            self.pmix.server().map_or(Ok(()), |server| server.admit(client, is_helper))?;
        }
        Ok(())
    }

    fn load_pmix(&self, welcome: &Welcome) -> Result<pmix::Server, String> {
        let (libraries, mailbox) = (self.pmix_libraries(welcome), self.pmix.mailbox.clone());
        let directory = self.cleanup.make_directory(self.world)?;
        let greeting = self.pmix.clients.front().and_then(Greeting::peek);
        let (local, apps) = (self.local_ranks(welcome), self.apps(welcome, greeting.as_ref()));
        let setup = Setup {
            libraries: &libraries,
            welcome,
            local: &local,
            apps: &apps,
            greeting,
            directory: &directory,
            mailbox,
        };
        let mut server = pmix::Server::start(setup)?;
        self.node.other_worlds().try_for_each(|world| server.introduce(world))?;
        Ok(server)
    }

    /// Each is bound as the hub has chosen, or else as Slurm has.
    fn local_ranks(&self, welcome: &Welcome) -> Vec<Local> {
        let local = |(index, rank)| {
            let chosen = welcome.bindings.get(index).map(|binding: &Binding| &binding.cpus);
            let given = || self.slot(rank).map(|slot| &self.ranks[slot].cpus);
            let cpus = chosen.filter(|cpus| !cpus.is_empty()).or_else(given);
            Local { rank, cpus: cpus.cloned().unwrap_or_default() }
        };
        welcome.world.layout.ranks_on(welcome.node).enumerate().map(local).collect()
    }

    /// What `srun` runs can only be seen in a task that has started it, as one that greets has.
    fn apps(&self, welcome: &Welcome, greeting: Option<&Greeting>) -> Vec<App> {
        if let Some(spawned) = &welcome.spawned {
            let app = |(_, program): &(u32, Program)| App {
                argv: program.argv.clone(),
                directory: program.directory(),
            };
            return spawned.programs.iter().map(app).collect();
        }
        let seen = || {
            let pid = self.ranks[self.slot(greeting?.rank)?].process.pid;
            let argv = procfs::entries(pid, "cmdline").filter(|argv| !argv.is_empty())?;
            Some(App { argv, directory: procfs::directory(pid).unwrap_or_default() })
        };
        seen().filter(|_| welcome.runs().all(|(_, appnum)| appnum == 0)).into_iter().collect()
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
                    if request == Request::Finalize {
                        self.pmix.connections.remove(&rank);
                    }
                    self.request(Caller { rank, route: Route::Pmix(completion) }, request);
                }
                Upcall::Provided { rank, outcome } => self.handle(Event::Provided(rank, outcome)),
                Upcall::Lost(rank) => self.handle(Event::HungUp(rank)),
            }
        }
    }
}

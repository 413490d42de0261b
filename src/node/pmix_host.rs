//! What a node server knows of libpmix and of its ranks' connections to it.

use super::GATE;
use super::libpmix::Libpmix;
use crate::model::{Notice, Proc, Reply, WorldId, WorldInfo};
use crate::os::events::Mailbox;
use crate::os::fd;
use crate::pmix::gate::Gate;
use crate::pmix::{self, Completion, Greeting, Upcall};
use crossbeam_channel::Receiver;
use mio::Registry;
use rustix::event::PollFlags;
use std::collections::{HashMap, HashSet};
use std::io;
use std::net::{Shutdown, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

pub struct Host {
    pub gate: Gate,
    pub state: LibraryState,
    /// The ranks' private directory, once one speaks PMIx.
    pub directory: Option<PathBuf>,
    /// The clients that have not been passed to libpmix. If that cannot be loaded they are held
    /// open, for a client that is turned away starts as a world of its own.
    pub clients: Vec<Client>,
    /// A copy of each rank's own, until it finalizes. The kernel knows of its end before libpmix.
    pub connections: HashMap<u32, TcpStream>,
    /// The ranks that libpmix has lost, and those that it is yet to be made to.
    lost: HashSet<u32>,
    pub excluded: Vec<u32>,
    /// The connections that stand in for those, until libpmix has seen them close.
    pub stand_ins: HashMap<u32, UnixStream>,
    /// The ranks whose data other nodes have asked for before libpmix was ready.
    pub wanted: Vec<u32>,
    /// Whether libpmix has yet to be told of the ranks' present programs.
    pub is_stale: bool,
    pub upcalls: Receiver<Upcall>,
}

pub struct Client {
    pub stream: TcpStream,
    pub greeting: Option<Greeting>,
    /// That of its rank, if that is one of this node's.
    pub slot: Option<usize>,
    /// Its program's, as in [`super::program::Speaker`].
    pub serial: u32,
}

pub enum LibraryState {
    Unloaded,
    /// It was started ahead of need, and no rank has spoken PMIx yet.
    Ahead(Result<Box<Libpmix>, String>),
    Loaded(Box<Libpmix>),
    Failed,
}

impl Host {
    pub fn new<T>(registry: &Registry, loops_mailbox: &Mailbox<T>) -> io::Result<Self> {
        let (mailbox, upcalls) = loops_mailbox.another();
        pmix::send_upcalls_to(mailbox);
        let (gate, state) = (Gate::open(registry, GATE)?, LibraryState::Unloaded);
        Ok(Self {
            gate,
            state,
            clients: Vec::new(),
            connections: HashMap::new(),
            lost: HashSet::new(),
            excluded: Vec::new(),
            stand_ins: HashMap::new(),
            wanted: Vec::new(),
            is_stale: true,
            directory: None,
            upcalls,
        })
    }

    pub fn server(&mut self) -> Option<&mut pmix::Server> {
        if let LibraryState::Loaded(libpmix) = &mut self.state {
            Some(&mut libpmix.server)
        } else {
            None
        }
    }

    /// Absent until it knows of the ranks' present programs.
    pub fn ready_server(&mut self) -> Option<&mut pmix::Server> {
        let is_ready = !self.is_stale;
        self.server().filter(|_| is_ready)
    }

    pub fn provide(&mut self, rank: u32) {
        match self.ready_server() {
            Some(server) => server.provide(rank),
            None => self.wanted.push(rank),
        }
    }

    pub fn reset(&mut self) {
        self.connections.keys().for_each(|&rank| self.hang_up(rank));
        (self.connections, self.stand_ins, self.lost, self.excluded) = Default::default();
        self.is_stale = true;
    }

    /// Closes the connection of a program that has ended, which a subprocess may still hold.
    pub fn hang_up(&self, rank: u32) {
        self.connections.get(&rank).map(|stream| stream.shutdown(Shutdown::Both));
    }

    /// libpmix counts a rank out of its collectives only when it loses a connection in its name.
    pub fn exclude(&mut self, rank: u32) -> Result<(), String> {
        if self.connections.contains_key(&rank) || self.lost.contains(&rank) {
            self.hang_up(rank);
        } else if let Some(server) = self.ready_server() {
            let stand_in = server.connect_and_leave(rank)?;
            self.stand_ins.insert(rank, stand_in);
        } else {
            self.excluded.push(rank);
        }
        Ok(())
    }

    /// Takes libpmix's word that it has lost a rank. False if that was of an earlier program.
    pub fn confirm_loss(&mut self, rank: u32) -> bool {
        let is_own = self.stand_ins.remove(&rank).is_some()
            || self.connections.get(&rank).is_some_and(has_closed);
        if is_own {
            self.connections.remove(&rank);
            self.lost.insert(rank);
        }
        is_own
    }

    pub fn raise(&mut self, notice: &Notice) {
        self.ready_server().inspect(|server| server.raise(notice));
    }

    pub fn introduce(&mut self, world: &WorldInfo) -> Result<(), String> {
        self.server().map_or(Ok(()), |server| server.introduce(world))
    }

    pub fn forget(&mut self, world: WorldId) {
        self.server().into_iter().for_each(|server| server.forget(world));
    }

    pub fn report_lost(&mut self, lost: Proc) {
        self.ready_server().inspect(|server| server.report_lost(lost));
    }

    pub fn answer(&mut self, completion: Completion, reply: Reply) {
        match self.server() {
            Some(server) => server.answer(completion, reply),
            None => completion.answer(reply),
        }
    }

    /// Says whether a client comes while its rank has a connection, and else notes it as that.
    pub fn is_helper(&mut self, Client { stream, greeting, .. }: &Client) -> bool {
        let Some(Greeting { rank, .. }) = *greeting else { return false };
        let is_helper = self.is_connected(rank);
        if !is_helper {
            self.connections.extend(stream.try_clone().map(|copy| (rank, copy)));
        }
        is_helper
    }

    pub fn is_connected(&self, rank: u32) -> bool {
        self.connections.get(&rank).is_some_and(|own| !has_closed(own))
    }
}

fn has_closed(connection: &TcpStream) -> bool {
    fd::wait(connection, PollFlags::RDHUP, Some(Duration::ZERO)).unwrap_or(true)
}

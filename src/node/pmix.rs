//! The node server's side of PMIx: loading libpmix at the first connection, and its upcalls.

use super::libpmix::{self, FirstClient, Libpmix};
use super::pmix_host::{Client, LibraryState};
use super::rank::Rank;
use super::{Caller, Route, Server};
use crate::engine::node::Event;
use crate::model::{Binding, Failure, Program, Reply, Request};
use crate::os::procfs;
use crate::pmix::topology::Snapshot;
use crate::pmix::{App, Greeting, Local, NodeView, Upcall};
use crate::wire::link::Welcome;
use std::io;

/// Whether the engine has admitted the client's program, if that is a rank's.
fn may_begin(client: &Client, ranks: &[Rank]) -> bool {
    client.slot.is_none_or(|slot| ranks[slot].speaker.is_admitted)
}

impl Server {
    pub(super) fn open_gate(&mut self) -> io::Result<()> {
        let streams = self.pmix.gate.take()?;
        let any = !streams.is_empty();
        for (stream, inode) in streams {
            let greeting = Greeting::peek(&stream);
            let slot = greeting.as_ref().and_then(|greeting| self.slot(greeting.rank));
            if let Some(slot) = slot {
                self.take_upcalls();
                self.probe_program(slot);
                if !self.pmix.is_connected(self.ranks[slot].rank) {
                    self.hear_from(slot, self.holder(slot, inode));
                }
            }
            let serial = slot.map_or(0, |slot| self.ranks[slot].speaker.serial);
            self.pmix.clients.push(Client { stream, greeting, slot, serial });
        }
        if any {
            self.handle(Event::PmixClient);
        }
        Ok(())
    }

    /// A rank's program may begin. The engine asks again if libpmix is yet to be loaded.
    pub(super) fn admit(&mut self, rank: u32) -> Result<(), String> {
        self.slot(rank).inspect(|&slot| self.ranks[slot].speaker.is_admitted = true);
        if self.pmix.server().is_some() { self.serve_pmix() } else { Ok(()) }
    }

    /// Passes libpmix the clients whose programs may begin.
    pub(super) fn serve_pmix(&mut self) -> Result<(), String> {
        let is_current = |client: &Client| {
            client.slot.is_none_or(|slot| self.ranks[slot].speaker.serial == client.serial)
        };
        self.pmix.clients.retain(is_current);
        let Some(first) = self.pmix.clients.iter().find(|client| may_begin(client, &self.ranks))
        else {
            return Ok(());
        };
        if self.pmix.is_stale && !matches!(self.pmix.state, LibraryState::Failed) {
            self.prepare_pmix(first.greeting.clone())?;
        }
        if self.pmix.ready_server().is_none() {
            return Ok(());
        }
        let ready = self.pmix.clients.extract_if(.., |client| may_begin(client, &self.ranks));
        for client in ready.collect::<Vec<_>>() {
            let is_helper = self.pmix.is_helper(&client);
            self.pmix.server().map_or(Ok(()), |server| server.admit(client.stream, is_helper))?;
        }
        Ok(())
    }

    /// Loads libpmix if need be, and tells it of the world as the program that `greeting` is from sees it.
    fn prepare_pmix(&mut self, greeting: Option<Greeting>) -> Result<(), String> {
        let Some(welcome) = self.node.welcome() else { return Ok(()) };
        let (local, apps) = (self.local_ranks(welcome), self.apps(welcome, greeting.as_ref()));
        let slot = greeting.as_ref().and_then(|greeting| self.slot(greeting.rank));
        let pid = slot.and_then(|slot| self.ranks[slot].speaker.pid);
        let client = FirstClient { greeting: greeting.as_ref(), pid };
        self.cleanup.cover(pid)?;
        let state = std::mem::replace(&mut self.pmix.state, LibraryState::Failed);
        let directory =
            self.pmix.directory.take().map_or_else(|| self.cleanup.make_directory(), Ok)?;
        let choose = || libpmix::choose(welcome, &self.ranks, client);
        let mut libpmix = match state {
            LibraryState::Loaded(libpmix) => libpmix,
            LibraryState::Ahead(ahead) => Box::new(ahead?.adopt(client)?),
            _ => Box::new(Libpmix::start_now(choose(), local.len())?),
        };
        if self.ranks[0].origin.has_keeper() {
            libpmix.tell_keeper();
        }

        let Libpmix { server, topology, .. } = &mut *libpmix;
        let suits = |known: &&Snapshot| {
            libpmix::hwloc_to_share(welcome, client).as_ref() == Some(&known.library)
        };
        let topology = topology.as_ref().filter(suits);
        let view = NodeView {
            local: &local,
            apps: &apps,
            directory: &directory,
            topology: topology.zip(pid),
        };
        server.present_world(welcome, &view, greeting)?;
        self.node.other_worlds().try_for_each(|world| server.introduce(world))?;
        self.pmix.directory = Some(directory);
        (self.pmix.state, self.pmix.is_stale) = (LibraryState::Loaded(libpmix), false);
        std::mem::take(&mut self.pmix.wanted).into_iter().for_each(|rank| self.pmix.provide(rank));
        std::mem::take(&mut self.pmix.excluded)
            .into_iter()
            .try_for_each(|rank| self.pmix.exclude(rank))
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

    /// What `srun` runs can only be seen in a process that has started, as one that greets has.
    fn apps(&self, welcome: &Welcome, greeting: Option<&Greeting>) -> Vec<App> {
        if let Some(spawned) = &welcome.spawned {
            let app = |(_, program): &(u32, Program)| App {
                argv: program.argv.clone(),
                directory: program.directory(),
            };
            return spawned.programs.iter().map(app).collect();
        }
        let seen = || {
            let pid = self.ranks[self.slot(greeting?.rank)?].speaker.pid?;
            let argv = procfs::entries(pid, "cmdline").filter(|argv| !argv.is_empty())?;
            Some(App { argv, directory: procfs::directory(pid).unwrap_or_default() })
        };
        seen().filter(|_| welcome.has_one_program()).into_iter().collect()
    }

    /// Whether what libpmix passes on in a rank's name is not from its present program. It may be
    /// slower than the kernel, and bring the last words of one that has ended.
    fn is_bygone(&self, rank: u32) -> bool {
        let has_ended = |slot: usize| !self.ranks[slot].speaker.is_admitted;
        self.pmix.stand_ins.contains_key(&rank) || self.slot(rank).is_some_and(has_ended)
    }

    pub(super) fn take_upcalls(&mut self) {
        while let Ok(upcall) = self.pmix.upcalls.try_recv() {
            match upcall {
                Upcall::Request { rank: Some(rank), completion, .. } if self.is_bygone(rank) => {
                    completion.answer(Reply::Failed(Failure::Shutdown));
                }
                Upcall::Request { rank, request, completion } => {
                    let rank = rank.unwrap_or(self.ranks[0].rank);
                    if request == Request::Finalize {
                        self.pmix.connections.remove(&rank);
                    }
                    self.request(Caller { rank, route: Route::Pmix(completion) }, request);
                }
                Upcall::Provided { rank, outcome } => self.handle(Event::Provided(rank, outcome)),
                Upcall::Lost(rank) if self.pmix.confirm_loss(rank) => {
                    if self.node.welcome().is_some_and(|welcome| welcome.settings.continues()) {
                        self.pmix.server().inspect(|server| server.strike_out(rank));
                    }
                    self.handle(Event::HungUp(rank));
                }
                Upcall::Lost(_) => {}
                Upcall::Failed(reason) => self.handle(Event::Failed(reason)),
            }
        }
    }
}

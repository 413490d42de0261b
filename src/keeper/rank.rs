//! Forking the ranks of a part. Each then does by itself what the task hook and the trampoline do
//! in a step, so it gets its program and its cores from the node server in the same way.
#![allow(unsafe_code)]

use super::streams::Ends;
use super::{DOORS, Driver, environment, explain};
use crate::engine::keeper::Forked;
use crate::model::output::Field;
use crate::model::{Proc, Variables, join_pair, split_pair};
use crate::node::task::{self, Connection};
use crate::node::trampoline;
use crate::os::{self, own, path, signal, start};
use crate::wire::keeper::{INVITATION_VARIABLE, Part};
use crate::wire::link::VERSION;
use crate::wire::local::TaskCall;
use bytes::Bytes;
use mio::Interest;
use mio::unix::SourceFd;
use rustix::process::{self, Pid, Signal};
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use std::path::PathBuf;

/// The status of a shell that cannot run a program.
const NOT_STARTED: u8 = 127;

/// What the keeper was started with, and passes on.
pub struct Surroundings {
    pub executable: PathBuf,
    /// As `NAME=value`.
    pub environment: Vec<Bytes>,
    pub in_step: bool,
    hub: IpAddr,
    descriptor_limit: Option<u64>,
}

impl Surroundings {
    pub fn read(hub: IpAddr, in_step: bool) -> io::Result<Self> {
        let mut environment = own::environment();
        environment.retain(|entry| !entry.starts_with(INVITATION_VARIABLE.as_bytes()));
        Ok(Self {
            executable: std::env::current_exe()?,
            environment,
            in_step,
            hub,
            descriptor_limit: own::descriptor_limit(),
        })
    }
}

/// One rank that is about to be forked.
struct NewRank<'a> {
    part: &'a Part,
    surroundings: &'a Surroundings,
    keeper: Pid,
    rank: u32,
    /// Its place among the node's ranks, and how many those are.
    local: (u32, u32),
    /// Absent for the first, which leads it.
    group: Option<Pid>,
    door: BorrowedFd<'a>,
    streams: Ends,
}

impl Driver {
    pub(super) fn fork(&mut self, part: &Part) -> Forked {
        let mut forked = Forked::default();
        let outcome = self.fork_all(part, &mut forked);
        let refusal = outcome.err().map(|error| explain(&error, &part.layout.name(part.node)));
        Forked { refusal, ..forked }
    }

    fn fork_all(&mut self, part: &Part, forked: &mut Forked) -> io::Result<()> {
        let world = part.contact.world;
        let mut variables = environment::of_part(part, &self.surroundings);
        let entries = variables.iter().map(|(name, value)| join_pair(name, value)).collect();
        let (server, kind) = self.servers.take(part, entries)?;
        let door = server.door.try_clone();
        let number = server.door.as_raw_fd();
        let source = &mut SourceFd(&number);
        let both = Interest::READABLE | Interest::WRITABLE;
        let watched = self.poll.registry().register(source, DOORS, both);
        self.processes.add_server(world, server, kind);
        forked.has_server = true;
        let (door, mut group) = (watched.and(door)?, None);

        let ranks: Vec<_> = part.layout.ranks_on(part.node).collect();
        for (index, &rank) in (0..).zip(&ranks) {
            let proc = Proc { world, rank };
            let opened = forked.pipes.len();
            let streams = self.open_streams((part, proc), &variables, &mut forked.pipes)?;
            let kept: Vec<_> = streams.descriptors().chain([door.as_raw_fd()]).collect();
            let child = NewRank {
                part,
                surroundings: &self.surroundings,
                keeper: process::getpid(),
                rank,
                local: (index, ranks.len() as u32),
                group,
                door: door.as_fd(),
                streams,
            };
            // SAFETY: a rank uses no descriptor of the keeper's but those kept. The other threads
            // write and remove files, or serve `brood stacks`, and hold no lock that a rank takes.
            let pid = unsafe { start::fork(&kept, || child.run(&mut variables)) }?;
            // Both sides do this, as either may come first.
            let _ = process::setpgid(Pid::from_raw(pid), group);
            group = group.or(Pid::from_raw(pid));
            self.processes.add_rank(proc, pid);
            forked.ranks.push(rank);
            for pipe in &mut forked.pipes[opened..] {
                pipe.label =
                    pipe.label.fill(|field| (field == Field::Pid).then(|| pid.to_string()));
            }
        }
        Ok(())
    }
}

impl NewRank<'_> {
    /// Returns only if the program cannot be run. The hub says why.
    fn run(&self, variables: &mut Variables) -> u8 {
        let (contact, hub) = (self.part.contact, self.surroundings.hub);
        let connection = self.leave_keeper().map_err(|error| os::describe_shortage(&error));
        match connection.and_then(|()| self.connect()) {
            Ok(connection) => _ = self.exec(&connection, std::mem::take(variables)),
            Err(reason) => _ = task::tell_hub(contact, hub, &reason, ""),
        }
        NOT_STARTED
    }

    fn leave_keeper(&self) -> io::Result<()> {
        process::setpgid(None, self.group)?;
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if process::getppid() != Some(self.keeper) {
            own::exit_now(NOT_STARTED);
        }
        self.streams.adopt()?;
        signal::set_all_blocked(false);
        Ok(())
    }

    fn connect(&self) -> Result<Connection, String> {
        let call = TaskCall {
            version: VERSION.into(),
            contact: self.part.contact,
            hub: self.surroundings.hub,
            rank: self.rank,
            local_size: self.local.1,
            pid: std::process::id() as i32,
            group: process::getpgrp().as_raw_nonzero().get(),
            orderly: true,
        };
        task::connect(self.door, call, &self.surroundings.executable)
    }

    fn exec(&self, connection: &Connection, mut variables: Variables) -> io::Result<()> {
        let Part { ref layout, node, has_parent, by_shell, contact, .. } = *self.part;
        let rank = task::RankFacts {
            size: layout.size(),
            hostname: &layout.name(node),
            has_parent,
            has_trampoline: !by_shell,
        };
        let get =
            |name: &str| Some(String::from_utf8_lossy(variables.get(name.as_bytes())?).into());
        for (name, value) in connection.variables(&rank, get) {
            match value {
                Some(value) => variables.insert(name.into(), value.into()),
                None => variables.remove(name.as_bytes()),
            };
        }
        variables.extend(environment::of_rank(self.rank, self.local.0, self.surroundings));

        if by_shell {
            let (program, script) = connection.ask_for_script()?;
            variables.extend(program.environment.iter().filter_map(split_pair));
            own::limit_descriptors(self.surroundings.descriptor_limit);
            let argv: [Bytes; 3] = ["/bin/sh".into(), "-c".into(), script.into()];
            return Err(start::exec(path(&argv[0]), &argv, &variables));
        }
        let (program, mut socket) = trampoline::ask(connection.socket.as_fd(), None)?;
        own::limit_descriptors(self.surroundings.descriptor_limit);
        trampoline::exec(&program, variables, contact.pmi, &mut socket)
    }
}

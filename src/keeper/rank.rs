//! Forking the ranks of a part. Each then does by itself what the task hook and the trampoline do
//! in a step, so it gets its program and its cores from the node server in the same way.
#![allow(unsafe_code)]

use super::{DOORS, INPUT, Keeper, environment};
use crate::model::output::Stream;
use crate::model::{Proc, Time, Variables, join_pair, split_pair};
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
use std::fs::File;
use std::io::{self, Write};
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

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
struct Rank<'a> {
    part: &'a Part,
    surroundings: &'a Surroundings,
    keeper: Pid,
    rank: u32,
    /// Its place among the node's ranks, and how many those are.
    local: (u32, u32),
    /// Absent for the first, which leads it.
    group: Option<Pid>,
    door: BorrowedFd<'a>,
    /// Its standard input, output and error.
    streams: [OwnedFd; 3],
}

impl Keeper {
    pub(super) fn start(&mut self, part: &Part, now: Time) -> io::Result<()> {
        let world = part.contact.world;
        let mut variables = environment::of_part(part, &self.surroundings);
        let entries = variables.iter().map(|(name, value)| join_pair(name, value)).collect();
        let server = self.servers.take(entries, part.has_parent, now)?;
        let door = server.door.try_clone();
        let source = &mut SourceFd(&server.door.as_raw_fd());
        let watched = self.poll.registry().register(source, DOORS, Interest::WRITABLE);
        self.parts.add(world, server);
        let (door, mut group) = (watched.and(door)?, None);

        let ranks: Vec<_> = part.layout.ranks_on(part.node).collect();
        for (index, &rank) in (0..).zip(&ranks) {
            let stdin = match rank == 0 && !part.has_parent {
                true => self.input.open(self.poll.registry(), INPUT)?,
                false => File::open("/dev/null")?.into(),
            };
            let lookup = |name: &str| variables.get(name.as_bytes()).cloned();
            let mut output =
                |stream| self.streams.open(part, Proc { world, rank }, stream, &lookup);
            let streams = [stdin, output(Stream::Stdout)?, output(Stream::Stderr)?];
            let mut kept = streams.each_ref().map(AsRawFd::as_raw_fd).to_vec();
            kept.push(door.as_raw_fd());
            let child = Rank {
                part,
                surroundings: &self.surroundings,
                keeper: process::getpid(),
                rank,
                local: (index, ranks.len() as u32),
                group,
                door: door.as_fd(),
                streams,
            };
            // SAFETY: a keeper has one thread, and a rank uses no descriptor of its but those kept.
            let pid = unsafe { start::fork(&kept, || child.run(&mut variables)) }?;
            // Both sides do this, as either may come first.
            let _ = process::setpgid(Pid::from_raw(pid), group);
            group = group.or(Pid::from_raw(pid));
            self.parts.add_rank(world, rank, pid);
        }
        Ok(())
    }
}

impl Rank<'_> {
    /// Returns only if the program cannot be run. The hub says why.
    fn run(&self, variables: &mut Variables) -> u8 {
        let (contact, hub) = (self.part.contact, self.surroundings.hub);
        let connection = self.leave_keeper().map_err(|error| os::describe(&error));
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
        let [stdin, stdout, stderr] = &self.streams;
        rustix::stdio::dup2_stdin(stdin)?;
        rustix::stdio::dup2_stdout(stdout)?;
        rustix::stdio::dup2_stderr(stderr)?;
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
        let rank = task::Rank {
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
        variables.extend(environment::of_rank(self.rank, self.local, self.surroundings));

        if by_shell {
            let (program, script) = connection.ask_for_script()?;
            variables.extend(program.environment.iter().filter_map(split_pair));
            own::limit_descriptors(self.surroundings.descriptor_limit);
            let argv: [Bytes; 3] = ["/bin/sh".into(), "-c".into(), script.into()];
            return Err(start::exec(path(&argv[0]), &argv, &variables));
        }
        let (program, mut socket) = trampoline::ask(connection.socket.as_fd(), None)?;
        own::limit_descriptors(self.surroundings.descriptor_limit);
        socket.write_all(trampoline::exec(&program, variables, contact.pmi).as_bytes())
    }
}

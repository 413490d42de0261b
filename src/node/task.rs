//! In a task, just before it execs: calling in at the node server, and the variables of all three
//! protocols. The plugin does this in slurmstepd's tasks, and a keeper in its own.

use super::{sweep, trampoline};
use crate::launch::script;
use crate::model::variables::{SLINGSHOT_VNIS, defaults, for_pmix, job_vni_first};
use crate::model::{Pmi, Proc, Program, limits, mpi};
use crate::net::BlockingLink;
use crate::net::session::Role;
use crate::os::{self, fd, peer};
use crate::wire;
use crate::wire::link::{Message, Up};
use crate::wire::local::{Call, HubContact, TaskCall};
use rustix::net::SendFlags;
use serde::{Deserialize, Serialize};
use std::io::{self, Write};
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

/// Above slurmstepd's own descriptors, so that it is the same on every rank, which containers find
/// easier to pass on; and below what `select` can watch.
const PMI_FD: i32 = 1000;

/// How long the server may take to start, as from a slow file system.
const SERVER_TIME: Duration = Duration::from_secs(120);

/// A task's ways to its server.
pub struct Connection {
    /// It stays open across `exec`.
    pub socket: OwnedFd,
    proc: Proc,
    release: Release,
    pmi_port: Option<u16>,
}

/// The server's answer to a task that may go on.
#[derive(Serialize, Deserialize)]
pub struct Release {
    /// Its own pid.
    pub server: i32,
    pub pmix_port: u16,
    /// Where it must keep its shared memory, if not under the usual names.
    pub refuge: Option<String>,
}

/// What a rank's variables say of it.
pub struct RankFacts<'a> {
    pub size: u32,
    pub hostname: &'a str,
    pub has_parent: bool,
    /// Whether the trampoline runs next, which needs `PMI_FD` in any case.
    pub has_trampoline: bool,
}

/// Calls in at `door`, behind which is the executable `server`.
pub fn connect(door: BorrowedFd, call: TaskCall, server: &Path) -> Result<Connection, String> {
    let (world, host) = (call.contact.world, os::hostname());
    call_in(door, call).unwrap_or_else(|error| {
        let path = server.display();
        Err(match error.kind() {
            io::ErrorKind::UnexpectedEof
            | io::ErrorKind::BrokenPipe
            | io::ErrorKind::ConnectionReset => {
                format!(
                    "the node server of step {world} on {host} died as it started: it is {path}"
                )
            }
            _ => format!(
                "the node server {path} on {host} does not answer: {}",
                os::describe_shortage(&error)
            ),
        })
    })
}

/// The inner error is the server's refusal.
fn call_in(door: BorrowedFd, call: TaskCall) -> io::Result<Result<Connection, String>> {
    let proc = Proc { world: call.contact.world, rank: call.rank };
    let (socket, theirs) = UnixStream::pair()?;
    let listener = (call.contact.pmi != Pmi::Descriptor).then(peer::listen_locally).transpose()?;
    let pmi_port = listener.as_ref().map(|port| port.local_addr()).transpose()?;
    let stderr = io::stderr();
    let mut fds = vec![theirs.as_fd(), stderr.as_fd()];
    fds.extend(listener.as_ref().map(AsFd::as_fd));
    fd::send_with(door, &wire::pack(&Call::Task(call)), &fds, SendFlags::empty())?;
    drop((theirs, listener));

    // In short waits, so that a suspension uses up only one of them.
    let answered = |_| fd::readable(&socket, Some(Duration::from_secs(1))).unwrap_or(true);
    if !(0..SERVER_TIME.as_secs()).any(answered) {
        return Err(io::ErrorKind::TimedOut.into());
    }
    let answer: Result<Release, String> = fd::receive_value(&socket, limits::GREETING)?;
    let socket = rustix::io::fcntl_dupfd_cloexec(&socket, PMI_FD).unwrap_or(socket.into());
    fd::bequeath(&socket)?;
    let pmi_port = pmi_port.map(|address| address.port());
    Ok(answer.map(|release| {
        // For `brood stacks`.
        os::ptrace::allow_tracer(release.server);
        Connection { socket, proc, release, pmi_port }
    }))
}

impl Connection {
    /// The changes to a rank's variables, which `get` reads. Those without a value are to be
    /// removed: they may be another launcher's, under which this one was run.
    pub fn variables(
        &self,
        rank: &RankFacts,
        get: impl Fn(&str) -> Option<String>,
    ) -> Vec<(&'static str, Option<String>)> {
        let mut set = for_pmix(self.proc, self.release.pmix_port, rank.hostname);
        set.extend([("PMI_RANK", self.proc.rank.to_string()), ("PMI_SIZE", rank.size.to_string())]);
        let defaults = defaults(self.proc.world.job).into_iter();
        set.extend(defaults.filter(|(name, _)| get(name).is_none()));
        let vnis = get(SLINGSHOT_VNIS).and_then(|list| job_vni_first(&list));
        set.extend(vnis.map(|list| (SLINGSHOT_VNIS, list)));

        let has_descriptor = self.pmi_port.is_none() || rank.has_trampoline;
        let optional = [
            ("PMI_FD", has_descriptor.then(|| self.socket.as_raw_fd().to_string())),
            ("PMI_PORT", self.pmi_port.map(|port| format!("127.0.0.1:{port}"))),
            ("PMI_ID", self.pmi_port.map(|_| self.proc.rank.to_string())),
            ("PMI_SPAWNED", rank.has_parent.then(|| "1".into())),
            // libpmix takes the address with the highest version.
            ("PMIX_SERVER_URI51", None),
            ("PMIX_SERVER_URI61", None),
        ];
        let set = set.into_iter().map(|(name, value)| (name, Some(value)));
        set.chain(optional).chain(self.memory_variables(get)).collect()
    }

    /// A rank keeps its memory in its own world's refuge, and never in its parent's.
    fn memory_variables(
        &self,
        get: impl Fn(&str) -> Option<String>,
    ) -> Vec<(&'static str, Option<String>)> {
        let refuge = self.release.refuge.as_deref();
        let moving: Vec<_> =
            mpi::all(|library| library.move_memory(refuge.unwrap_or(""))).collect();
        let is_inherited =
            moving.iter().filter_map(|(name, _)| get(name)).any(|v| sweep::is_private(&v));
        let changed = moving.into_iter().filter(|_| refuge.is_some() || is_inherited);
        changed.map(|(name, value)| (name, refuge.map(|_| value))).collect()
    }

    /// Does the trampoline's work, as far as it can be done outside the task's container. Gives
    /// the program, and the script with which a shell does the rest.
    pub fn ask_for_script(&self) -> io::Result<(Program, Vec<u8>)> {
        let (reader, writer) = io::pipe()?;
        let (program, _) = trampoline::ask(self.socket.as_fd(), Some(reader.into()))?;
        let writer = rustix::io::fcntl_dupfd_cloexec(&writer, PMI_FD).unwrap_or(writer.into());
        let script =
            script::write(&program, writer.as_raw_fd(), &os::hostname()).or_else(|why| {
                writeln!(std::fs::File::from(writer.try_clone()?), "{why}")?;
                Err(io::Error::other(why))
            })?;
        fd::bequeath(&writer)?;
        std::mem::forget(writer);
        Ok((program, script))
    }
}

/// Has the hub say why a task cannot start, and end its world.
pub fn tell_hub(contact: HubContact, hub: IpAddr, reason: &str, remarks: &str) -> io::Result<()> {
    let address = (hub, contact.port).into();
    let mut line = BlockingLink::open(address, &contact.key, Role::Node, limits::GREETING_TIME)?;
    let (world, reason, remarks) = (contact.world, reason.into(), remarks.into());
    line.send(&Message::Up(Up::Unserved { world, reason, remarks }))?;
    // The hub closes the link once it has the reason, which so comes before this task's end.
    let _ = line.receive(Some(limits::GREETING_TIME));
    Ok(())
}

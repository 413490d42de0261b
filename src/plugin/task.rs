//! In each task, as the user, just before it execs: start the node server if no other task has,
//! connect to it, and set the variables of all three protocols.
#![forbid(unsafe_code)]

use super::stepd::{SOCKETS, Sockets};
use crate::link::Line;
use crate::link::session::Role;
use crate::model::{Proc, limits};
use crate::pmix;
use crate::slurm::environment::Environment;
use crate::slurm::{ffi, installation};
use crate::sys::process::Process;
use crate::sys::{self, fd, own, start};
use crate::wire;
use crate::wire::link::{Message, Up, VERSION};
use crate::wire::local::{Call, NO_TICKET, TICKET_VARIABLE, Ticket};
use rustix::net::{RecvFlags, SendFlags};
use std::ffi::CString;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, IntoRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// What MPI libraries need, unless the user has said otherwise. MPICH 5 refuses to choose between
/// PMI and PMIx when it sees the variables of both. Intel MPI would guess the layout from Slurm's
/// variables, and guesses an uneven one wrongly.
pub const MPI_DEFAULTS: [(&str, &str); 2] =
    [("MPIR_CVAR_PMI_VERSION", "1"), ("I_MPI_NODEMAP_ALGORITHM", "pmi_process_mapping")];

/// Above slurmstepd's own descriptors, so that it is the same on every rank, which containers find
/// easier to pass on; and below what `select` can watch.
const PMI_FD: i32 = 1000;

/// How long the server may take to start, as from a slow file system.
const SERVER_TIME: Duration = Duration::from_secs(120);

pub fn attach(task: &ffi::shim_task, environment: &mut Environment) -> Result<(), String> {
    let text = environment.get(TICKET_VARIABLE).unwrap_or_default();
    if text == NO_TICKET {
        own::exit_now(1);
    }
    let ticket = Ticket::from_text(&text);
    environment.unset(TICKET_VARIABLE)?;
    let ticket =
        ticket.ok_or("srun's plugin sent no ticket: install one version of brood on all hosts")?;
    let hub =
        environment.get("SLURM_LAUNCH_NODE_IPADDR").and_then(|text| text.parse::<IpAddr>().ok());
    let hub = hub.ok_or("Slurm did not set SLURM_LAUNCH_NODE_IPADDR")?.to_canonical();
    let proc = Proc { world: ticket.world, rank: task.rank };

    let (socket, port) = match connect(task, ticket, hub, environment) {
        Ok(connection) => connection,
        // Other nodes would wait for this one. The hub prints the reason, once for all tasks.
        Err(reason) if tell_hub(proc, ticket, hub, &reason).is_ok() => own::exit_now(1),
        Err(reason) => return Err(reason),
    };
    let socket = rustix::io::fcntl_dupfd_cloexec(&socket, PMI_FD).unwrap_or(socket);
    fd::bequeath(&socket).map_err(|error| error.to_string())?;

    let hostname = environment.get("SLURMD_NODENAME").unwrap_or_else(sys::hostname);
    let mut variables = pmix::client_environment(proc, port, &hostname);
    variables.push(("PMI_FD", socket.into_raw_fd().to_string()));
    variables.extend([("PMI_RANK", task.rank.to_string()), ("PMI_SIZE", task.size.to_string())]);
    variables.extend(ticket.spawned.then(|| ("PMI_SPAWNED", "1".into())));
    let unset = MPI_DEFAULTS.into_iter().filter(|(name, _)| environment.get(name).is_none());
    variables.extend(unset.map(|(name, value)| (name, value.into())));
    // Another launcher's, if srun was run under one.
    ["PMI_SPAWNED", "PMI_PORT", "PMI_ID"]
        .into_iter()
        .try_for_each(|name| environment.unset(name))?;
    variables.into_iter().try_for_each(|(name, value)| environment.set(name, value))
}

/// Gives the task's end of its PMI socket, and the server's PMIx port.
fn connect(
    task: &ffi::shim_task,
    ticket: Ticket,
    hub: IpAddr,
    environment: &Environment,
) -> Result<(OwnedFd, u16), String> {
    let sockets = SOCKETS.get().ok_or("slurmstepd could not make the node server's sockets")?;
    let door = fd::receive_with(&sockets.handover, &mut [0], RecvFlags::empty());
    if let Some(door) = door.ok().and_then(|mut received| received.fds.pop()) {
        start_server(door, sockets, environment)?;
    }
    let call = || {
        let ((socket, theirs), me) =
            (UnixStream::pair()?, Process::open(std::process::id() as i32)?);
        let (version, rank, local_size) = (VERSION.into(), task.rank, task.local_size);
        let call = wire::pack(&Call::Task { version, ticket, hub, rank, local_size, pid: me.pid });
        fd::send_with(
            &sockets.door,
            &call,
            &[theirs.as_fd(), me.fd.as_fd(), io::stderr().as_fd()],
            SendFlags::empty(),
        )?;
        drop(theirs);
        socket.set_read_timeout(Some(SERVER_TIME))?;
        let answer: Result<u16, String> = fd::receive_value(&socket, limits::GREETING)?;
        socket.set_read_timeout(None)?;
        io::Result::Ok(answer.map(|port| (socket.into(), port)))
    };
    call().unwrap_or_else(|error| {
        let (path, host) = (installation::executable()?, sys::hostname());
        Err(format!(
            "the node server {} on {host} does not answer: {}",
            path.display(),
            sys::describe(&error)
        ))
    })
}

fn start_server(door: OwnedFd, sockets: &Sockets, environment: &Environment) -> Result<(), String> {
    let path = installation::executable()?;
    let failed = |error| format!("cannot run {} on {}: {error}", path.display(), sys::hostname());
    let program = CString::new(path.clone().into_os_string().into_vec())
        .map_err(|e| failed(e.to_string()))?;
    // What is preloaded for the ranks, or tells their libpmix of another server, is not for ours.
    let foreign = [
        "LD_PRELOAD=",
        "PMIX_NAMESPACE=",
        "PMIX_RANK=",
        "PMIX_SERVER_",
        "PMIX_HOSTNAME=",
        "PMIX_MCA_ptl",
    ];
    let inherited = environment.entries().filter(|entry| {
        !foreign.iter().any(|prefix| entry.to_bytes().starts_with(prefix.as_bytes()))
    });
    let variables: Vec<_> = pmix::SERVER_ENVIRONMENT.into_iter().chain(inherited).collect();
    let introduced = fd::send_with(&sockets.owner.0, b"u", &[], SendFlags::DONTWAIT);
    introduced.map_err(|error| failed(sys::describe(&error)))?;
    let fds = [door.as_fd(), sockets.handover.as_fd(), sockets.will.as_fd()];
    start::sibling(&[&program, c"node"], &variables, &fds)
        .map_err(|error| failed(sys::describe(&error)))
}

fn tell_hub(proc: Proc, ticket: Ticket, hub: IpAddr, reason: &str) -> io::Result<()> {
    let mut line =
        Line::open((hub, ticket.port).into(), &ticket.key, Role::Node, limits::GREETING_TIME)?;
    line.send(&Message::Up(Up::Unserved { world: proc.world, reason: reason.into() }))
}

//! A program of MPICH's that was started without a launcher. When it first needs one, it listens on
//! a port and runs `mpiexec -pmi_args`. It then becomes the first world of a new family.

use super::{Place, RunSpec, Watch, start_hub, status};
use crate::engine::hub::{Description, Event, First};
use crate::model::{Layout, limits, shown};
use crate::node::start::ServerProcess;
use crate::os::peer::{self, Connection};
use crate::os::process::{self, Process};
use crate::os::{self, fd, own, procfs, start};
use crate::wire;
use crate::wire::link::VERSION;
use crate::wire::local::{Call, HubContact, TaskCall};
use rustix::net::SendFlags;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::process::Command;

/// Goes on in a process that is no descendant of the program's, and is in another process group.
/// Otherwise the hub would be killed with the program, before it had said why.
pub fn detach(port: u16) -> Result<(), String> {
    let pid = std::os::unix::process::parent_id();
    let start = || {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["adopt".into(), port.to_string(), pid.to_string()]);
        start::isolate(&mut command, Vec::new()).spawn().map(drop)
    };
    start().map_err(|error| {
        // The program waits for a connection, and for ever. One that closes makes it fail.
        let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, port));
        format!("cannot start a launcher: {}", os::describe(&error))
    })
}

/// Serves the process `pid`, which listens at `port`.
pub fn adopt(port: u16, pid: i32) -> Result<u8, String> {
    let failed = |error: io::Error| format!("cannot serve process {pid}: {}", os::describe(&error));
    let watch = Watch::start(None)?;
    let process = Process::open(pid);
    let socket = greet(port).map_err(failed)?;
    let server = std::env::current_exe()
        .and_then(|executable| ServerProcess::start(&executable, &own::environment()))
        .map_err(failed)?;

    let name = procfs::entries(pid, "comm").unwrap_or_default().concat();
    let (program, options) = (shown(name.trim_ascii()), RunSpec::default());
    let place = Place::enter(&options, &program)?;
    let layout = Layout::of_hosts(std::slice::from_ref(&place.host));
    let description = Description { program, apps: [(0, 0)].into(), ..Default::default() };
    let first = First::Launched(layout, Box::new(description));
    let (hub, contact) = start_hub(&options, place, first, &watch)?;

    hand_over(socket, (pid, contact), &server).map_err(failed)?;
    server.wait();
    // A server that has ended before its program was killed, and nobody else could end that.
    process::kill_all(|| if process.has_ended() { Vec::new() } else { procfs::tree(&[pid], &[]) });
    server.sweep();
    hub.remote().post(Event::RootEnded { wait: None });
    Ok(status(hub.wait()))
}

/// Connects, and reads the program's offer.
fn greet(port: u16) -> io::Result<TcpStream> {
    let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(limits::GREETING_TIME))?;
    socket.write_all(b"cmd=singinit authtype=none\n")?;
    // It sends nothing more until it has been answered.
    let mut offer = Vec::new();
    BufReader::new(&socket).take(limits::GREETING as u64).read_until(b'\n', &mut offer)?;
    let (SocketAddr::V4(from), SocketAddr::V4(to)) = (socket.peer_addr()?, socket.local_addr()?)
    else {
        return Err(io::ErrorKind::Unsupported.into());
    };
    let owner = peer::tcp_owners(&[Connection { from, to }]).pop().flatten();
    if !offer.starts_with(b"cmd=singinit") || owner.is_none_or(|owner| owner.uid != os::uid()) {
        return Err(io::Error::other(format!("port {port} is not that of a program of yours")));
    }
    Ok(socket)
}

/// Answers the offer, and makes the program the only task of a node server.
fn hand_over(
    mut socket: TcpStream,
    (pid, contact): (i32, HubContact),
    server: &ServerProcess,
) -> io::Result<()> {
    let call = Call::Task(TaskCall {
        version: VERSION.into(),
        contact,
        hub: Ipv4Addr::LOCALHOST.into(),
        rank: 0,
        local_size: 1,
        pid,
        group: pid,
        orderly: false,
    });
    let name = contact.world.namespace();
    socket.write_all(
        format!("cmd=singinit_info versionok=yes stdio=no kvsname={name}\n").as_bytes(),
    )?;
    let stderr = io::stderr();
    let fds = [socket.as_fd(), stderr.as_fd()];
    fd::send_with(&server.door, &wire::pack(&call), &fds, SendFlags::empty())
}

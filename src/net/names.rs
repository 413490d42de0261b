//! The abstract Unix socket at which a hub or a pool is found on its own host.
//!
//! Any user may take any name. So a hub whose name is taken adds a random ending to it, a seeker
//! finds those in the kernel's table, and only a socket of the right user counts.

use super::search::{ANSWER_TIME, BUSY_PAUSE};
use crate::model::WorldId;
use crate::os::{self, peer};
use socket2::{Domain, SockAddr, Socket, Type};
use std::collections::{BTreeSet, HashSet};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;
use std::time::Instant;

/// What a seeker finds on this host.
pub enum Local {
    Hub(Socket),
    /// A socket whose queue is full, so that it cannot be asked whose it is.
    Crowded,
    Nothing,
}

fn name_of(cluster: &str, root: impl std::fmt::Display) -> String {
    format!("brood/{cluster:.64}/{root}")
}

fn address(name: &str) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0{name}"))
}

fn bind(name: &str) -> io::Result<UnixListener> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    socket.bind(&address(name)?)?;
    socket.listen(i32::MAX)?;
    Ok(std::os::fd::OwnedFd::from(socket).into())
}

pub fn listen(cluster: &str, root: WorldId) -> io::Result<UnixListener> {
    let name = name_of(cluster, root);
    bind(&name).or_else(|_| bind(&format!("{name}/{:.12}", os::random_key()?.to_text())))
}

/// How it has gone for one of several processes of this user that want the same name.
pub enum Claim {
    Won(UnixListener),
    /// With a connection to the winner.
    Lost(Socket),
}

/// Listens unless this user does already. The kernel decides, as it gives a name only once.
pub fn claim(cluster: &str, root: WorldId) -> io::Result<Claim> {
    let (name, deadline) = (name_of(cluster, root), Instant::now() + ANSWER_TIME);
    loop {
        match bind(&name) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {}
            outcome => return outcome.map(Claim::Won),
        }
        // Whoever has the name and refuses connections may be a winner that is about to listen.
        let is_refused =
            dial(&name).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused);
        match connect(cluster, root, os::uid()) {
            Local::Hub(socket) => return Ok(Claim::Lost(socket)),
            _ if is_refused && Instant::now() < deadline => std::thread::sleep(BUSY_PAUSE),
            _ => return listen(cluster, root).map(Claim::Won),
        }
    }
}

/// Connects to this user's socket, if that has the name without an ending.
pub fn connect_plainly(cluster: &str, root: WorldId) -> Option<Socket> {
    match try_name(&name_of(cluster, root), os::uid()) {
        Local::Hub(socket) => Some(socket),
        Local::Crowded | Local::Nothing => None,
    }
}

/// Connects to the hub of `root`, if `owner` has one here.
pub fn connect(cluster: &str, root: WorldId, owner: u32) -> Local {
    let (name, deadline) = (name_of(cluster, root), Instant::now() + ANSWER_TIME);
    loop {
        let others = std::iter::once_with(|| listed(&format!("{name}/"))).flatten();
        let mut outcome = Local::Nothing;
        for name in [name.clone()].into_iter().chain(others.map(|(name, _)| name)) {
            match try_name(&name, owner) {
                Local::Hub(socket) => return Local::Hub(socket),
                Local::Crowded => outcome = Local::Crowded,
                Local::Nothing => {}
            }
        }
        if matches!(outcome, Local::Nothing) || Instant::now() >= deadline {
            return outcome;
        }
        std::thread::sleep(BUSY_PAUSE);
    }
}

/// The numbers of a job's steps for which this user has a hub here.
pub fn own_hubs(cluster: &str, job: u32) -> Vec<u32> {
    let (start, own_sockets) = (name_of(cluster, format!("{job}.")), std::cell::LazyCell::new(own));
    let own_number = |(name, inode): (String, u64)| {
        let number = name.strip_prefix(&start)?.split('/').next()?.parse().ok()?;
        match try_name(&name, os::uid()) {
            Local::Hub(_) => Some(number),
            Local::Crowded => own_sockets.contains(&inode).then_some(number),
            Local::Nothing => None,
        }
    };
    listed(&start).into_iter().filter_map(own_number).collect::<BTreeSet<_>>().into_iter().collect()
}

/// With the uid of the other end.
fn dial(name: &str) -> io::Result<(u32, Socket)> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    socket.connect(&address(name)?)?;
    socket.set_nonblocking(false)?;
    Ok((peer::unix_uid(&socket)?, socket))
}

fn try_name(name: &str, owner: u32) -> Local {
    match dial(name) {
        Ok((uid, socket)) if uid == owner => Local::Hub(socket),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Local::Crowded,
        _ => Local::Nothing,
    }
}

/// The name and the inode of each listener whose name starts so.
fn listed(start: &str) -> Vec<(String, u64)> {
    const LISTENING: &str = "00010000";
    let table = std::fs::read("/proc/self/net/unix").unwrap_or_default();
    let read = |line: &str| {
        let (numbers, name) = line.split_once(" @").filter(|(_, name)| name.starts_with(start))?;
        match numbers.split_whitespace().collect::<Vec<_>>()[..] {
            [_, _, _, LISTENING, _, _, inode] => Some((name.to_owned(), inode.parse().ok()?)),
            _ => None,
        }
    };
    String::from_utf8_lossy(&table).lines().filter_map(read).collect()
}

/// The inodes of the sockets that this user's processes hold.
fn own() -> HashSet<u64> {
    let list = |directory| std::fs::read_dir(directory).into_iter().flatten().flatten();
    let processes = list("/proc".into())
        .filter(|process| process.metadata().is_ok_and(|status| status.uid() == os::uid()));
    let inode = |descriptor: std::fs::DirEntry| {
        let target = std::fs::read_link(descriptor.path()).ok()?;
        target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    };
    processes.flat_map(|process| list(process.path().join("fd"))).filter_map(inode).collect()
}

//! Who may talk to libpmix.
//!
//! Every libpmix believes the uid that a client states, so its own port would let any local user spawn
//! as the job's owner. Ranks therefore connect to a port of the node server, which asks the kernel
//! whose each connection is. To hand one over, it queues it here and knocks at libpmix's port. The
//! executable defines `accept`, so when libpmix answers the knock it gets the queued connection;
//! whatever really connects to that port is closed unread.

use super::message::{GREETING, HEADER};
use crate::model::limits;
use crate::os;
use crate::os::events::{rewatch, unwatch, watch};
use crate::os::peer;
use mio::{Registry, Token};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use std::collections::VecDeque;
use std::io;
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{IntoRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// Absent in a process that has no libpmix.
static VETTED: Mutex<Option<VecDeque<OwnedFd>>> = Mutex::new(None);

/// Whether libpmix has called the executable's `accept`.
static KNOCKED: AtomicBool = AtomicBool::new(false);

/// How long libpmix's thread may take to answer the first knock.
const PROOF_PATIENCE: Duration = Duration::from_secs(30);

/// The port that ranks connect to.
pub struct Gate {
    listener: TcpListener,
    registry: Registry,
    token: Token,
    /// libpmix reads a greeting with its one thread blocked, so it gets only those that are whole.
    waiting: VecDeque<(TcpStream, u64)>,
}

impl Gate {
    /// `token` gets an event whenever [`Gate::take`] may have something.
    pub fn open(registry: &Registry, token: Token) -> io::Result<Self> {
        let listener = peer::listen_locally()?;
        watch(registry, &listener, token)?;
        Ok(Self { listener, registry: registry.try_clone()?, token, waiting: VecDeque::new() })
    }

    pub fn port(&self) -> u16 {
        self.listener.local_addr().map_or(0, |address| address.port())
    }

    /// The connections of this user that have greeted as PMIx clients. Other users' are closed.
    /// Each comes with the inode of its other end.
    pub fn take(&mut self) -> io::Result<Vec<(TcpStream, u64)>> {
        let accepted = peer::accept_own(&self.listener, |stream| has_greeted(stream).is_some())?;
        if accepted.more {
            rewatch(&self.registry, &self.listener, self.token)?;
        }
        for (stream, inode) in accepted.connections {
            watch(&self.registry, &stream, self.token)?;
            if self.waiting.len() == limits::UNGREETED_PMIX_CLIENTS {
                self.waiting.pop_front();
            }
            self.waiting.push_back((stream, inode));
        }
        let mut greeted = Vec::new();
        for (stream, inode) in std::mem::take(&mut self.waiting) {
            match has_greeted(&stream) {
                Some(true) => {
                    unwatch(&self.registry, &stream);
                    // libpmix writes a header and a body apart, which Nagle's rule would delay by 40 ms.
                    let _ = stream.set_nodelay(true);
                    greeted.push((stream, inode));
                }
                Some(false) => self.waiting.push_back((stream, inode)),
                None => {}
            }
        }
        Ok(greeted)
    }
}

/// Absent if it never will. A greeting's header is eight bytes of ones, and then its length.
fn has_greeted(stream: &TcpStream) -> Option<bool> {
    let mut buffer = [0; GREETING];
    let seen = match rustix::net::recv(stream, &mut buffer, RecvFlags::PEEK | RecvFlags::DONTWAIT) {
        Err(Errno::AGAIN) => return Some(false),
        Ok((length @ 1.., _)) => &buffer[..length],
        _ => return None,
    };
    let length = seen
        .get(8..)
        .and_then(<[u8]>::first_chunk)
        .map_or(0, |&bytes| u32::from_ne_bytes(bytes) as usize);
    let plausible = seen.iter().take(8).all(|&byte| byte == 0xff) && length <= GREETING - HEADER;
    plausible.then_some(seen.len() >= HEADER + length)
}

fn vetted() -> MutexGuard<'static, Option<VecDeque<OwnedFd>>> {
    VETTED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// From now on, `accept` gives only the connections that have been admitted.
pub(super) fn guard() {
    vetted().get_or_insert_default();
}

pub(super) fn is_guarding() -> bool {
    vetted().is_some()
}

/// Hands a connection to the libpmix that listens at `port`.
///
/// One knock serves for all that are queued, as [`accept`] leaves it unanswered until the last. On
/// loopback it arrives at once, unless the port's backlog is full, and then any of those will do.
pub(super) fn admit(connection: OwnedFd, port: u16) -> io::Result<()> {
    let mut vetted = vetted();
    let queue = vetted.get_or_insert_default();
    if queue.is_empty() {
        mio::net::TcpStream::connect((Ipv4Addr::LOCALHOST, port).into())?;
    }
    queue.push_back(connection);
    Ok(())
}

/// Checks that the libpmix which listens at `port` takes its connections from the executable's
/// `accept`. One that used another call would be open to every user.
pub(super) fn prove(port: u16) -> Result<(), String> {
    let knock = || {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        let mut stream = TcpStream::connect_timeout(&address, PROOF_PATIENCE)?;
        stream.set_read_timeout(Some(PROOF_PATIENCE))?;
        // Whoever accepts a connection that has nothing to say closes it.
        stream.shutdown(Shutdown::Write)?;
        io::copy(&mut stream, &mut io::sink())
    };
    let outcome = knock();
    if KNOCKED.load(Ordering::Acquire) {
        return Ok(());
    }
    outcome.map_err(|error| format!("its port does not answer: {}", os::describe(&error)))?;
    Err("it would let other users in, past brood's check".into())
}

/// The executable's `accept`. Rust's own code calls `accept4`, and is not affected.
///
/// # Safety
/// As for `accept`.
pub unsafe fn accept(
    listener: i32,
    address: *mut libc::sockaddr,
    length: *mut libc::socklen_t,
) -> i32 {
    let mut vetted = vetted();
    // SAFETY: the caller's promise; a descriptor that accept4 gives is ours.
    unsafe {
        let Some(queue) = &mut *vetted else {
            drop(vetted);
            return libc::accept4(listener, address, length, 0);
        };
        KNOCKED.store(true, Ordering::Release);
        let next = queue.pop_front();
        if queue.is_empty() {
            libc::close(libc::accept4(listener, std::ptr::null_mut(), std::ptr::null_mut(), 0));
        }
        // libpmix may log the address.
        libc::getsockname(listener, address, length);
        *libc::__errno_location() = libc::EAGAIN;
        next.map_or(-1, IntoRawFd::into_raw_fd)
    }
}

#[test]
fn no_connection_is_lost_when_more_are_admitted_than_the_backlog_holds() {
    use std::os::fd::AsRawFd;
    use std::ptr::null_mut;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    rustix::net::listen(&listener, 1).unwrap();
    for _ in 0..20 {
        let connection = std::fs::File::open("/dev/null").unwrap().into();
        admit(connection, listener.local_addr().unwrap().port()).unwrap();
    }
    for _ in 0..20 {
        assert!(os::fd::readable(&listener, Some(Duration::from_secs(10))).unwrap());
        // SAFETY: no address is asked for, and the descriptor is ours.
        assert_eq!(unsafe { libc::close(accept(listener.as_raw_fd(), null_mut(), null_mut())) }, 0);
    }
    assert!(!os::fd::readable(&listener, Some(Duration::ZERO)).unwrap());
}

//! Who may talk to libpmix.
//!
//! libpmix believes the uid that a client states, so its own port would let any local user spawn
//! as the job's owner. Ranks therefore connect to a port of the node server, which asks the kernel
//! whose each connection is. To hand one over, it queues it here and knocks at libpmix's port. The
//! executable defines `accept`, so when libpmix answers the knock it gets the queued connection;
//! whatever really connects to that port is closed unread.

use crate::model::limits;
use crate::os;
use crate::os::events::{rewatch, unwatch, watch};
use crate::os::peer;
use crossbeam_channel::{Receiver, Sender};
use mio::{Registry, Token};
use once_cell::sync::Lazy;
use rustix::io::Errno;
use rustix::net::RecvFlags;
use std::collections::VecDeque;
use std::io;
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

static VETTED: Lazy<(Sender<OwnedFd>, Receiver<OwnedFd>)> = Lazy::new(crossbeam_channel::unbounded);

/// Whether libpmix has called the executable's `accept`.
static KNOCKED: AtomicBool = AtomicBool::new(false);

/// How long libpmix's thread may take to answer the first knock.
const PROOF_PATIENCE: Duration = Duration::from_secs(30);

/// libpmix's header on a 64-bit host, and more than any client's greeting.
pub(super) const HEADER: usize = 16;
pub(super) const GREETING: usize = 8192;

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

/// Hands a connection to the libpmix that listens at `port`. On loopback a connection is made at
/// once, unless strangers have filled the queue, and then one of theirs serves as the knock.
pub(super) fn admit(connection: OwnedFd, port: u16) -> io::Result<()> {
    let _ = VETTED.0.send(connection);
    mio::net::TcpStream::connect((Ipv4Addr::LOCALHOST, port).into()).map(drop)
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
    Err("it accepts connections past brood's check".into())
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
    // SAFETY: the caller's promise; a descriptor that accept4 gives is ours.
    unsafe {
        let knock = libc::accept4(listener, address, length, 0);
        if knock < 0 || super::upcalls::LOOP.get().is_none() {
            return knock;
        }
        KNOCKED.store(true, Ordering::Release);
        drop(OwnedFd::from_raw_fd(knock));
        let vetted = VETTED.1.try_recv().map(IntoRawFd::into_raw_fd);
        *libc::__errno_location() = libc::EAGAIN;
        vetted.unwrap_or(-1)
    }
}

//! Who may talk to libpmix.
//!
//! libpmix believes the uid that a client states, so its own port would let any local user spawn
//! as the job's owner. Ranks therefore connect to a port of the node server, which asks the kernel
//! whose each connection is. To hand one over, it queues it here and knocks at libpmix's port. The
//! executable defines `accept`, so when libpmix answers the knock it gets the queued connection;
//! whatever really connects to that port is closed unread.

use crate::link::{unwatch, watch};
use crate::sys;
use crossbeam_channel::{Receiver, Sender};
use mio::{Registry, Token};
use once_cell::sync::Lazy;
use rustix::io::Errno;
use rustix::net::RecvFlags;
use std::collections::VecDeque;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};

static VETTED: Lazy<(Sender<TcpStream>, Receiver<TcpStream>)> =
    Lazy::new(crossbeam_channel::unbounded);

/// Connections that may be yet to greet. The oldest makes room for a new one.
const UNGREETED: usize = 4096;

/// libpmix's header on a 64-bit host, and more than any client's greeting.
const HEADER: usize = 16;
const GREETING: usize = 8192;

/// The port that ranks connect to.
pub struct Gate {
    listener: TcpListener,
    registry: Registry,
    token: Token,
    /// libpmix reads a greeting with its one thread blocked, so it gets only those that are whole.
    waiting: VecDeque<TcpStream>,
}

impl Gate {
    /// `token` gets an event whenever [`Gate::take`] may have something.
    pub fn open(registry: &Registry, token: Token) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        socket2::SockRef::from(&listener).listen(i32::MAX)?;
        listener.set_nonblocking(true)?;
        watch(registry, &listener, token)?;
        Ok(Self { listener, registry: registry.try_clone()?, token, waiting: VecDeque::new() })
    }

    pub fn port(&self) -> u16 {
        self.listener.local_addr().map_or(0, |address| address.port())
    }

    /// The connections of this user that have greeted as PMIx clients. Other users' are closed unread.
    pub fn take(&mut self) -> Vec<TcpStream> {
        while let Ok((stream, from)) = self.listener.accept() {
            let (SocketAddr::V4(from), Ok(SocketAddr::V4(to))) = (from, stream.local_addr()) else {
                continue;
            };
            if sys::peer::tcp_uid(from, to) == Some(sys::uid())
                && watch(&self.registry, &stream, self.token).is_ok()
            {
                self.waiting.drain(..self.waiting.len().saturating_sub(UNGREETED - 1));
                self.waiting.push_back(stream);
            }
        }
        let mut greeted = Vec::new();
        for stream in std::mem::take(&mut self.waiting) {
            match has_greeted(&stream) {
                Some(true) => {
                    unwatch(&self.registry, &stream);
                    // libpmix writes a header and a body apart, which Nagle's rule would delay by 40 ms.
                    let _ = stream.set_nodelay(true);
                    greeted.push(stream);
                }
                Some(false) => self.waiting.push_back(stream),
                None => {}
            }
        }
        greeted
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

/// Hands a connection to the libpmix that listens at `port`.
pub(super) fn admit(stream: TcpStream, port: u16) -> io::Result<()> {
    let _ = VETTED.0.send(stream);
    TcpStream::connect((Ipv4Addr::LOCALHOST, port)).map(drop)
}

/// Whether libraries' calls of `accept` come to the executable's.
pub(super) fn is_in_force() -> bool {
    // SAFETY: a lookup has no other effect.
    let next = unsafe { libc::dlsym(libc::RTLD_NEXT, c"accept".as_ptr()) };
    sys::c::symbol(c"accept").is_some_and(|first| first.as_ptr() != next)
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
        drop(OwnedFd::from_raw_fd(knock));
        let vetted = VETTED.1.try_recv().map(IntoRawFd::into_raw_fd);
        *libc::__errno_location() = libc::EAGAIN;
        vetted.unwrap_or(-1)
    }
}

/// The executable's `select`. libpmix 4 waits for connections two seconds at a time, for no purpose
/// in a process that never stops it, so that wait is made endless and an idle job stays asleep.
///
/// # Safety
/// As for `select`, except that the time left is not written back.
pub unsafe fn select(
    count: i32,
    [read, write, error]: [*mut libc::fd_set; 3],
    timeout: *const libc::timeval,
) -> i32 {
    // SAFETY: the caller's promise.
    unsafe {
        let idles = |time: &&libc::timeval| {
            (time.tv_sec, time.tv_usec) == (2, 0) && super::upcalls::LOOP.get().is_some()
        };
        let timeout = timeout.as_ref().filter(|time| !idles(time)).map(|time| libc::timespec {
            tv_sec: time.tv_sec + time.tv_usec / 1_000_000,
            tv_nsec: time.tv_usec % 1_000_000 * 1000,
        });
        let timeout = timeout.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
        libc::pselect(count, read, write, error, timeout, std::ptr::null())
    }
}

//! Who may talk to libpmix.
//!
//! libpmix believes the uid that a client states, so its own port would let any local user spawn
//! as the job's owner. Ranks therefore connect to a port of the node server, which asks the kernel
//! whose each connection is. To hand one over, it queues it here and knocks at libpmix's port. The
//! executable defines `accept`, so when libpmix answers the knock it gets the queued connection;
//! whatever really connects to that port is closed unread.

use crate::sys;
use crossbeam_channel::{Receiver, Sender};
use once_cell::sync::Lazy;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};

static VETTED: Lazy<(Sender<TcpStream>, Receiver<TcpStream>)> =
    Lazy::new(crossbeam_channel::unbounded);

/// The port that ranks connect to.
pub struct Gate(pub TcpListener);

impl Gate {
    pub fn open() -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        socket2::SockRef::from(&listener).listen(i32::MAX)?;
        listener.set_nonblocking(true)?;
        Ok(Self(listener))
    }

    pub fn port(&self) -> u16 {
        self.0.local_addr().map_or(0, |address| address.port())
    }

    /// The next connection of this user. Other users' are closed unread.
    pub fn accept(&self) -> Option<TcpStream> {
        loop {
            let (stream, SocketAddr::V4(from)) = self.0.accept().ok()? else { continue };
            let Ok(SocketAddr::V4(to)) = stream.local_addr() else { continue };
            if sys::peer::tcp_uid(from, to) == Some(sys::uid()) {
                // libpmix writes a header and a body apart, which Nagle's rule would delay by 40 ms.
                let _ = stream.set_nodelay(true);
                return Some(stream);
            }
        }
    }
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
    crate::slurm::symbol(c"accept").is_some_and(|first| first.as_ptr() != next)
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

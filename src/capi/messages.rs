//! What requests and responses share: packing them for C, and carrying them on the caller's socket.

use super::arguments::{Deadline, array, invalid, malloc_copy, output};
use super::result::*;
use crate::model::limits;
use crate::os::{self, fd, peer};
use crate::wire::frame;
use crate::wire::spawn::Packed;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, SocketType};
use std::ffi::{c_int, c_void};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::BorrowedFd;

/// # Safety
/// The outputs must be NULL or writable.
pub unsafe fn pack(value: &impl Packed, data: *mut *mut c_void, size: *mut usize) -> Outcome {
    let (data, size) = (output(data, "data")?, output(size, "size")?);
    let bytes = value.pack().map_err(|why| invalid(why.0))?;
    // SAFETY: the caller's promise.
    unsafe {
        data.write(malloc_copy(&bytes)?);
        size.write(bytes.len());
    }
    Ok(())
}

/// # Safety
/// `data` must be NULL or point to `size` bytes.
pub unsafe fn unpack<T: Packed>(data: *const c_void, size: usize) -> Outcome<T> {
    // SAFETY: the caller's promise.
    let bytes = unsafe { array(data.cast(), size, "data")? };
    T::unpack(bytes).map_err(|why| Error(BROOD_ERR_MALFORMED, why.0))
}

/// The caller's socket, blocking or not, until a deadline.
pub struct Socket<'a> {
    fd: BorrowedFd<'a>,
    deadline: Deadline,
}

impl Socket<'_> {
    /// # Safety
    /// `fd` must not be closed while this lives.
    pub unsafe fn new(fd: c_int, timeout_ms: c_int) -> Outcome<Self> {
        // SAFETY: the caller's promise. A number that is not open fails the check below.
        let borrowed = (fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) });
        let suits = |fd: &BorrowedFd| {
            net::sockopt::socket_domain(fd) == Ok(net::AddressFamily::UNIX)
                && net::sockopt::socket_type(fd) == Ok(SocketType::STREAM)
        };
        let unsuited = || invalid(format!("descriptor {fd} is not a Unix stream socket"));
        let fd = borrowed.filter(suits).ok_or_else(unsuited)?;
        Ok(Self { fd, deadline: Deadline::after(timeout_ms) })
    }

    pub fn send<T: Packed>(mut self, value: &T) -> Outcome {
        let mut bytes = Vec::new();
        frame::put(&mut bytes, &value.pack().map_err(|why| invalid(why.0))?);
        self.write_all(&bytes).map_err(|error| failure("send", T::NAME, &error))
    }

    pub fn receive<T: Packed>(self, uid: u32) -> Outcome<T> {
        let failed = |error| failure("receive", T::NAME, &error);
        let sender = peer::unix_uid(self.fd).map_err(failed)?;
        if sender != uid {
            let why = format!("refused a {} from uid {sender}: only uid {uid} may send", T::NAME);
            return Err(Error(BROOD_ERR_PERMISSION, why));
        }
        let bytes = fd::receive_frame(self, limits::SPAWN_BYTES).map_err(failed)?;
        T::unpack(&bytes).map_err(|why| failed(why.into()))
    }

    fn when_ready(
        &self,
        events: PollFlags,
        mut attempt: impl FnMut() -> Result<usize, Errno>,
    ) -> io::Result<usize> {
        loop {
            match attempt() {
                Err(Errno::AGAIN) if fd::wait(self.fd, events, self.deadline.left())? => {}
                Err(Errno::AGAIN) => return Err(ErrorKind::TimedOut.into()),
                other => return Ok(other?),
            }
        }
    }
}

impl Read for Socket<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let attempt = || Ok(net::recv(self.fd, &mut *buffer, RecvFlags::DONTWAIT)?.0);
        self.when_ready(PollFlags::IN, attempt)
    }
}

impl Write for Socket<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        self.when_ready(PollFlags::OUT, || net::send(self.fd, bytes, flags))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn failure(verb: &str, name: &str, error: &io::Error) -> Error {
    let (code, why) = match error.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => {
            (BROOD_ERR_UNREACHABLE, "the peer has closed the socket".into())
        }
        ErrorKind::TimedOut => (BROOD_ERR_TIMEOUT, os::describe(error)),
        ErrorKind::InvalidData => (BROOD_ERR_MALFORMED, os::describe(error)),
        _ => (BROOD_ERR_SYSTEM, os::describe(error)),
    };
    Error(code, format!("cannot {verb} a {name}: {why}"))
}

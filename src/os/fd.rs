//! Descriptors: passing them, inheriting them, and whole messages on them.

use crate::wire::{self, frame};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::{Errno, FdFlags, retry_on_intr};
use rustix::net::{self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

/// Room for the descriptors and credentials of any one message.
const CONTROL: usize = rustix::cmsg_space!(ScmRights(4), ScmCredentials(1));

/// A pair of sockets that keep message boundaries.
pub fn packet_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

/// Sends a short message with up to four descriptors.
pub fn send_with(
    socket: impl AsFd,
    bytes: &[u8],
    fds: &[BorrowedFd],
    flags: SendFlags,
) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); CONTROL];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(fds));
    }
    let (slices, flags) = ([IoSlice::new(bytes)], flags | SendFlags::NOSIGNAL);
    retry_on_intr(|| net::sendmsg(&socket, &slices, &mut control, flags))?;
    Ok(())
}

/// What came with a message.
pub struct Received {
    pub length: usize,
    pub fds: Vec<OwnedFd>,
    /// The kernel's word on the sender, if the socket asks for it.
    pub sender: Option<net::UCred>,
}

/// Receives without waiting.
pub fn receive_with(
    socket: impl AsFd,
    buffer: &mut [u8],
    flags: RecvFlags,
) -> io::Result<Received> {
    let mut space = [MaybeUninit::uninit(); CONTROL];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = flags | RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
    let length = net::recvmsg(socket, &mut [IoSliceMut::new(buffer)], &mut control, flags)?.bytes;
    let mut received = Received { length, fds: Vec::new(), sender: None };
    // With no data there is no sender, though the kernel fills one in with zeros.
    for message in control.drain().filter(|_| length > 0) {
        match message {
            RecvAncillaryMessage::ScmRights(fds) => received.fds.extend(fds),
            RecvAncillaryMessage::ScmCredentials(sender) => received.sender = Some(sender),
            _ => {}
        }
    }
    Ok(received)
}

/// Takes over a descriptor that this process was started with, and keeps it from its children.
///
/// # Safety
/// Nothing else in the process may own that number, if it is open.
pub unsafe fn inherited(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: fcntl on any number is harmless, and fails unless it is open.
    if unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) } < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: it is open, and the caller's promise makes it ours.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// A copy of a descriptor that something else in the process owns.
pub fn duplicate(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: fcntl on any number is harmless, and fails unless it is open.
    match unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 3) } {
        ..0 => Err(io::Error::last_os_error()),
        // SAFETY: the kernel has just made this descriptor for us.
        copy => Ok(unsafe { OwnedFd::from_raw_fd(copy) }),
    }
}

/// Makes a descriptor that something else in the process owns refer to `source`.
pub fn redirect(fd: RawFd, source: impl AsFd) -> io::Result<()> {
    // SAFETY: the number stays open throughout, so its owner never sees it closed.
    match unsafe { libc::dup2(source.as_fd().as_raw_fd(), fd) } {
        ..0 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// Lets a descriptor survive `exec`.
pub fn bequeath(fd: impl AsFd) -> io::Result<()> {
    Ok(rustix::io::fcntl_setfd(fd, FdFlags::empty())?)
}

/// A file that has no name, and so can be neither opened by others nor left behind.
pub fn private_file(name: &str, contents: &[u8]) -> io::Result<File> {
    let mut file = File::from(rustix::fs::memfd_create(name, rustix::fs::MemfdFlags::CLOEXEC)?);
    rustix::fs::fchmod(&file, rustix::fs::Mode::RUSR | rustix::fs::Mode::WUSR)?;
    file.write_all(contents)?;
    Ok(file)
}

/// Waits until a descriptor is ready or hung up. False once the time is over.
pub fn wait(fd: impl AsFd, events: PollFlags, timeout: Option<Duration>) -> io::Result<bool> {
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let ready = retry_on_intr(|| {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let left = left.and_then(|left| Timespec::try_from(left).ok());
        rustix::event::poll(&mut [PollFd::new(&fd, events)], left.as_ref())
    })?;
    Ok(ready > 0)
}

/// Waits until there is something to read, or the end. False once the time is over.
pub fn readable(fd: impl AsFd, timeout: Option<Duration>) -> io::Result<bool> {
    wait(fd, PollFlags::IN, timeout)
}

/// Opens /dev/null for each standard stream that is closed. `srun` would otherwise give the number
/// to a socket of its own, and the ranks' output would go there.
pub fn fill_standard() {
    let open =
        || rustix::fs::open("/dev/null", rustix::fs::OFlags::RDWR, rustix::fs::Mode::empty());
    // The kernel gives the lowest number that is free.
    while let Some(null) = open().ok().filter(|null| null.as_raw_fd() <= 2) {
        std::mem::forget(null);
    }
}

/// Whether a pipe has no writer left.
pub fn has_hung_up(fd: impl AsFd) -> bool {
    wait(fd, PollFlags::empty(), Some(Duration::ZERO)).unwrap_or(false)
}

/// Closes a descriptor and says how that went, which dropping it does not.
pub fn close(fd: OwnedFd) -> io::Result<()> {
    // SAFETY: the descriptor is ours, and is not used again.
    if unsafe { libc::close(fd.into_raw_fd()) } == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}

/// Writes everything, even to a descriptor that someone has made non-blocking.
pub fn write_all(fd: impl AsFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match retry_on_intr(|| rustix::io::write(&fd, bytes)) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::AGAIN) => drop(wait(&fd, PollFlags::OUT, None)?),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// Writes one framed value to a blocking socket. A closed peer is an error, not a signal.
pub fn send_value(socket: impl AsFd, value: &impl Serialize) -> io::Result<()> {
    let mut bytes = Vec::new();
    if !frame::put_value(&mut bytes, value, u32::MAX as usize) {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let mut rest = &bytes[..];
    while !rest.is_empty() {
        rest = &rest[retry_on_intr(|| net::send(&socket, rest, SendFlags::NOSIGNAL))?..];
    }
    Ok(())
}

/// Reads one frame of at most `most` bytes, allocating only as its bytes arrive.
pub fn receive_frame(mut stream: impl Read, most: usize) -> io::Result<Vec<u8>> {
    let mut header = [0; frame::HEADER];
    stream.read_exact(&mut header)?;
    let (length, mut body) = (frame::length(header, most)?, Vec::new());
    if stream.take(length as u64).read_to_end(&mut body)? < length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(body)
}

/// The reverse of [`send_value`].
pub fn receive_value<T: DeserializeOwned>(stream: impl Read, most: usize) -> io::Result<T> {
    Ok(wire::unpack(&receive_frame(stream, most)?)?)
}

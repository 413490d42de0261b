//! What the kernel knows of the other end of a TCP connection.

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

/// For how long the other host has left sent data unanswered. Absent once it has taken everything.
///
/// `TCP_USER_TIMEOUT` cannot stand in for this: it also ends the connection to a process that is
/// merely stopped, whose kernel answers that its window is full.
pub fn silence(socket: impl AsFd) -> Option<Duration> {
    let fd = socket.as_fd().as_raw_fd();
    let (mut queued, mut size) = (0_i32, size_of::<libc::tcp_info>() as libc::socklen_t);
    // SAFETY: all zeros is a valid tcp_info, of which getsockopt writes `size` bytes at most. The
    // ioctl writes one int.
    let info = unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        libc::ioctl(fd, libc::TIOCOUTQ, &raw mut queued);
        libc::getsockopt(fd, libc::SOL_TCP, libc::TCP_INFO, (&raw mut info).cast(), &raw mut size);
        info
    };
    let unanswered = info.tcpi_unacked > 0 || info.tcpi_probes > 1;
    let quiet = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
    (queued > 0).then(|| Duration::from_millis(if unanswered { quiet.into() } else { 0 }))
}

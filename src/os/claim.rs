//! Numbers that processes claim in a directory, whoever their users are.
//!
//! A claim is a shared lock on one byte of the directory itself. So it leaves no file, it holds in
//! every namespace that has the directory, and it ends with the last copy of its descriptor, even
//! one that waits in a socket.

use std::ffi::c_int;
use std::fs::File;
use std::os::fd::AsRawFd;

/// Claims a number below 2⁶², and says whether no one else has. Of two that claim at once, one or
/// both are told no. Where there are no locks, all are told yes.
pub fn take(directory: &File, number: u64) -> bool {
    lock(directory, libc::F_OFD_SETLK, libc::F_RDLCK, number);
    lock(directory, libc::F_OFD_GETLK, libc::F_WRLCK, number) != libc::F_RDLCK
}

pub fn give_up(directory: &File, number: u64) {
    lock(directory, libc::F_OFD_SETLK, libc::F_UNLCK, number);
}

/// Gives the kind of lock as the command leaves it.
fn lock(directory: &File, command: c_int, kind: c_int, byte: u64) -> c_int {
    // SAFETY: all zeros is a valid flock, and these commands use nothing else.
    unsafe {
        let mut lock: libc::flock = std::mem::zeroed();
        (lock.l_type, lock.l_start, lock.l_len) = (kind as _, byte as _, 1);
        libc::fcntl(directory.as_raw_fd(), command, &raw mut lock);
        lock.l_type.into()
    }
}

//! Ranks in a user namespace, as under fakeroot or in a rootless container.
//!
//! A client states the uid and gid that it sees, and libpmix refuses any but those that it was told
//! to expect. The gate has had the truth from the kernel, so such a client's greeting is corrected,
//! and the rest of its connection relayed. Turning the check off instead would take a variable in
//! the ranks, and that would also open any `mpirun` that they start to every user.

use super::message::{GREETING, HEADER, NATIVE};
use crate::os::{self, signal};
use rustix::net::RecvFlags;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

/// Gives what libpmix is to talk to, for a client whose whole greeting has arrived.
pub fn correct(client: TcpStream) -> io::Result<OwnedFd> {
    let own = [os::uid(), rustix::process::getgid().as_raw()].map(u32::to_ne_bytes).concat();
    let mut start = [0; HEADER + NATIVE.len() + 8];
    let (_, length) =
        rustix::net::recv(&client, &mut start, RecvFlags::PEEK | RecvFlags::DONTWAIT)?;
    let stated = start[HEADER..].strip_prefix(NATIVE).filter(|_| length == start.len());
    if stated.is_none_or(|stated| stated == own) {
        return Ok(client.into());
    }

    // libpmix reads a greeting with its one thread blocked, so all of it goes at once.
    let mut greeting = [0; GREETING];
    let length = (&client).read(&mut greeting)?;
    greeting[HEADER + NATIVE.len()..start.len()].copy_from_slice(&own);
    let (mut ours, theirs) = UnixStream::pair()?;
    ours.write_all(&greeting[..length])?;

    let up = Arc::new((client, ours));
    let down = up.clone();
    signal::spawn_thread("brood relay", move || {
        relay(&up.0, &up.1);
        let _ = up.1.shutdown(Shutdown::Write);
    })?;
    signal::spawn_thread("brood relay", move || {
        relay(&down.1, &down.0);
        let _ = down.0.shutdown(Shutdown::Both);
    })?;
    Ok(theirs.into())
}

/// An error is one more way for a connection to end, which its peers see.
fn relay(mut from: impl Read, mut to: impl Write) {
    let _ = io::copy(&mut from, &mut to);
}

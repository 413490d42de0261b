//! Listening sockets, and which port a hub takes.
//!
//! Slurm's record of a step names the host of its `srun` and no port. So a hub takes the first
//! free port of a sequence that follows from its step's id, and a seeker tries the same sequence.

use crate::model::{WorldId, limits};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::ops::RangeInclusive;
use std::os::fd::AsFd;

/// Without `SrunPortRange`: Linux's default ephemeral ports, which `srun` then uses too.
pub const DEFAULT_RANGE: RangeInclusive<u16> = 32768..=60999;

/// Listens on every address, IPv4 and IPv6. Port 0 is any.
pub fn listen(port: u16) -> io::Result<TcpListener> {
    let dual = Socket::new(Domain::IPV6, Type::STREAM, None);
    let (socket, address) = match dual.and_then(|socket| socket.set_only_v6(false).map(|()| socket))
    {
        Ok(socket) => (socket, SocketAddr::from((Ipv6Addr::UNSPECIFIED, port))),
        Err(_) => {
            (Socket::new(Domain::IPV4, Type::STREAM, None)?, (Ipv4Addr::UNSPECIFIED, port).into())
        }
    };
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(i32::MAX)?;
    socket.set_nonblocking(true)?;
    Ok(socket.into())
}

/// Every port of `range` once, in the order that belongs to a step.
pub fn sequence(step: WorldId, range: RangeInclusive<u16>) -> impl Iterator<Item = u16> {
    // A prime above any range's length, so that the stride visits every port.
    const STRIDE: u64 = 2_654_435_761;
    let (first, length) = (u64::from(*range.start()), range.len() as u64);
    let seed =
        (u64::from(step.job) << 32 | u64::from(step.number)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (0..length).map(move |turn| (first + ((seed >> 32) + turn * STRIDE) % length) as u16)
}

/// Listens as the hub of a step.
pub fn listen_for(step: WorldId, range: RangeInclusive<u16>) -> io::Result<TcpListener> {
    let taken = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
    let mut attempts = sequence(step, range.clone()).map(listen);
    attempts.find(|attempt| !attempt.as_ref().is_err_and(taken)).unwrap_or_else(|| {
        let (first, last) = range.into_inner();
        Err(io::Error::other(format!(
            "all ports from {first} to {last} are in use: widen SrunPortRange"
        )))
    })
}

/// No delay for small messages, and an idle connection to a host that has died ends after
/// [`limits::SILENCE`].
pub fn tune(stream: &impl AsFd) {
    let socket = SockRef::from(stream);
    let probes = TcpKeepalive::new().with_time(limits::SILENCE / 2);
    let _ = socket.set_tcp_nodelay(true);
    let _ = socket.set_tcp_keepalive(&probes.with_interval(limits::SILENCE / 6).with_retries(3));
}

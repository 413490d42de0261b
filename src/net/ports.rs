//! Listening sockets, and which port a hub takes.
//!
//! Slurm's record of a step names the host of its `srun` and no port. So a hub takes the first
//! free port of a sequence that follows from its step's id, and a seeker tries the same sequence.

use super::search::CLOSED_PORTS;
use crate::model::{WorldId, limits};
use crate::os::signal;
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::ops::RangeInclusive;
use std::os::fd::AsFd;
use std::time::Duration;

/// Without `SrunPortRange`: Linux's default ephemeral ports, which `srun` then uses too.
pub const DEFAULT_RANGE: RangeInclusive<u16> = 32768..=60999;

/// Reads `60001-63000`. Slurm shows `0-0` for none.
pub fn parse_range(text: &str) -> Option<RangeInclusive<u16>> {
    let (low, high) = text.split_once('-')?;
    Some(low.parse().ok().filter(|&low| low > 0)?..=high.parse().ok()?)
}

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

/// A seeker gives up after [`CLOSED_PORTS`] closed ports. If a hub has had to pass more ports than
/// that, this takes an earlier one for it whenever so many have come free.
pub struct Reclaimer {
    /// Its thread ends when this is dropped.
    _owner: crossbeam_channel::Sender<()>,
}

impl Reclaimer {
    const INTERVAL: Duration = Duration::from_millis(100);

    /// Absent if a seeker cannot miss the hub's `port`.
    pub fn start(
        (step, range): (WorldId, RangeInclusive<u16>),
        port: u16,
        deliver: impl Fn(TcpListener) + Send + 'static,
    ) -> io::Result<Option<Self>> {
        let mut passed: Vec<_> = sequence(step, range).take_while(|&other| other != port).collect();
        if passed.len() < CLOSED_PORTS {
            return Ok(None);
        }
        let (owner, dropped) = crossbeam_channel::bounded(0);
        signal::spawn_thread("brood ports", move || {
            while passed.len() >= CLOSED_PORTS
                && dropped.recv_timeout(Self::INTERVAL).is_err_and(|error| error.is_timeout())
            {
                let take = |(turn, &port)| Some((turn, listen(port).ok()?));
                let mut free = passed.iter().enumerate().filter_map(take);
                if let Some((turn, listener)) = free.next()
                    && free.nth(CLOSED_PORTS - 2).is_some()
                {
                    passed.truncate(turn);
                    deliver(listener);
                }
            }
        })?;
        Ok(Some(Self { _owner: owner }))
    }
}

/// No delay for small messages, and an idle connection to a host that has died ends after
/// [`limits::SILENCE`].
pub fn tune(stream: &impl AsFd) {
    let socket = SockRef::from(stream);
    let probes = TcpKeepalive::new().with_time(limits::SILENCE / 2);
    let _ = socket.set_tcp_nodelay(true);
    let _ = socket.set_tcp_keepalive(&probes.with_interval(limits::SILENCE / 6).with_retries(3));
}

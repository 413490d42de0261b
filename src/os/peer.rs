//! The kernel's word on who is at the other end of a local socket.

use crate::model::limits;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use socket2::{Domain, Socket, Type};
use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener, TcpStream};
use std::os::fd::AsFd;

const ESTABLISHED: u8 = 1;

/// The user who made the other end of a Unix socket.
pub fn unix_uid(socket: impl AsFd) -> io::Result<u32> {
    use std::os::fd::AsRawFd;
    // By hand, since the pid is 0 for a peer in another PID namespace, which rustix forbids.
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let mut size = size_of::<libc::ucred>() as libc::socklen_t;
    let (fd, value) = (socket.as_fd().as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: the kernel writes at most `size` bytes to `peer`.
    match unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, value, &raw mut size) }
    {
        0 => Ok(peer.uid),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The two ends of a TCP connection within this host.
#[derive(Clone, Copy)]
pub struct Connection {
    pub from: SocketAddrV4,
    pub to: SocketAddrV4,
}

/// The user who has one end of a connection, and the inode of their socket.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Owner {
    pub uid: u32,
    pub inode: u64,
}

/// Listens on any port of loopback, without blocking.
pub fn listen_locally() -> io::Result<TcpListener> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    socket2::SockRef::from(&listener).listen(i32::MAX)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

pub struct Accepted {
    /// Each with the inode of its other end.
    pub connections: Vec<(TcpStream, u64)>,
    /// Whether others may be waiting still.
    pub more: bool,
}

/// Accepts the connections that are `wanted` and are this user's, and closes the others. It takes a
/// bounded number at a time, so that a flood cannot starve the rest of a loop.
pub fn accept_own(
    listener: &TcpListener,
    wanted: impl Fn(&TcpStream) -> bool,
) -> io::Result<Accepted> {
    let (mut streams, mut connections, mut more) = (Vec::new(), Vec::new(), true);
    for _ in 0..limits::ACCEPTS_PER_TURN {
        let (stream, from) = match listener.accept() {
            Ok(connection) => connection,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                more = false;
                break;
            }
            Err(error) if streams.is_empty() => return Err(error),
            // Strangers among those may hold the descriptors that were lacking.
            Err(_) => break,
        };
        if let (SocketAddr::V4(from), Ok(SocketAddr::V4(to))) = (from, stream.local_addr())
            && wanted(&stream)
        {
            streams.push(stream);
            connections.push(Connection { from, to });
        }
    }
    let own = |(stream, owner): (_, Option<Owner>)| {
        Some((stream, owner.filter(|owner| owner.uid == super::uid())?.inode))
    };
    let connections = streams.into_iter().zip(tcp_owners(&connections)).filter_map(own).collect();
    Ok(Accepted { connections, more })
}

/// The same port on loopback, if the address is one of this host's own.
pub fn on_loopback(address: SocketAddr) -> Option<SocketAddr> {
    // This sends nothing. The kernel picks the source, which for an own address is that address.
    let probe = Socket::new(Domain::for_address(address), Type::DGRAM, None).ok()?;
    probe.connect(&address.into()).ok()?;
    let is_own = probe.local_addr().ok()?.as_socket()?.ip() == address.ip();
    is_own.then(|| (Ipv4Addr::LOCALHOST, address.port()).into())
}

/// Whether a connection whose `to` end this process has is on loopback, and the other end is this
/// user's. Another address of the host will not do: with `accept_local`, which is usual on
/// InfiniBand, the kernel takes packets from the network that claim to come from it.
pub fn is_private(from: SocketAddr, to: SocketAddr) -> bool {
    let loopback = |address: SocketAddr| match address.ip().to_canonical() {
        IpAddr::V4(ip) if ip.is_loopback() => Some(SocketAddrV4::new(ip, address.port())),
        _ => None,
    };
    let (Some(from), Some(to)) = (loopback(from), loopback(to)) else { return false };
    matches!(tcp_owners(&[Connection { from, to }])[..], [Some(owner)] if owner.uid == super::uid())
}

/// For connections whose `to` end this process has: who owns the other end of each, if that is
/// still open.
pub fn tcp_owners(connections: &[Connection]) -> Vec<Option<Owner>> {
    let Some(&Connection { from, to }) = connections.first() else { return Vec::new() };
    // Our own end is sure to be found, unless the kernel lacks its inet_diag module. Reading the
    // whole table works without that, but is slow, so one reading serves them all.
    if by_netlink(to, from).is_none() {
        return by_table(connections);
    }
    let owner = |&Connection { from, to }| {
        let (state, owner) = by_netlink(from, to)?;
        (state == ESTABLISHED).then_some(owner)
    };
    connections.iter().map(owner).collect()
}

/// The state and the owner of the socket at `from` that would get a packet from `to`.
fn by_netlink(from: SocketAddrV4, to: SocketAddrV4) -> Option<(u8, Owner)> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    // struct nlmsghdr, then struct inet_diag_req_v2.
    let mut request = [0; 72];
    request[..4].copy_from_slice(&72_u32.to_ne_bytes());
    request[4..6].copy_from_slice(&SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    request[6..8].copy_from_slice(&(libc::NLM_F_REQUEST as u16).to_ne_bytes());
    request[16..18].copy_from_slice(&[libc::AF_INET as u8, libc::IPPROTO_TCP as u8]);
    request[20..24].copy_from_slice(&(1_u32 << ESTABLISHED).to_ne_bytes());
    request[24..26].copy_from_slice(&from.port().to_be_bytes());
    request[26..28].copy_from_slice(&to.port().to_be_bytes());
    request[28..32].copy_from_slice(&from.ip().octets());
    request[44..48].copy_from_slice(&to.ip().octets());
    request[64..].fill(0xff); // no cookie

    let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
    let socket =
        net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol).ok()?;
    net::send(&socket, &request, SendFlags::empty()).ok()?;
    // struct nlmsghdr, then struct inet_diag_msg. Only the kernel can send to this socket.
    let mut reply = [0; 512];
    let (length, _) = net::recv(&socket, &mut reply, RecvFlags::DONTWAIT).ok()?;
    let found = length >= 88 && reply[4..6] == request[4..6];
    let number = |at: usize| u32::from_ne_bytes([0, 1, 2, 3].map(|byte| reply[at + byte]));
    found.then(|| (reply[17], Owner { uid: number(80), inode: number(84).into() }))
}

fn by_table(connections: &[Connection]) -> Vec<Option<Owner>> {
    let table = std::fs::read_to_string("/proc/self/net/tcp").unwrap_or_default();
    let mut owners = HashMap::new();
    for line in table.lines() {
        let fields: Vec<_> = line.split_whitespace().collect();
        if let [_, from, to, state, _, _, _, uid, _, inode, ..] = fields[..]
            && state.parse() == Ok(ESTABLISHED)
        {
            owners.insert((from, to), (uid, inode));
        }
    }
    let hex = |address: SocketAddrV4| {
        format!("{:08X}:{:04X}", u32::from_ne_bytes(address.ip().octets()), address.port())
    };
    let owner = |&Connection { from, to }| {
        let (from, to) = (hex(from), hex(to));
        let (uid, inode) = owners.get(&(&*from, &*to))?;
        Some(Owner { uid: uid.parse().ok()?, inode: inode.parse().ok()? })
    };
    connections.iter().map(owner).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_open_connection_has_its_owner_and_a_closed_one_has_none() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (Ok(SocketAddr::V4(from)), Ok(SocketAddr::V4(to))) =
            (client.local_addr(), client.peer_addr())
        else {
            panic!("loopback is IPv4");
        };
        let (_accepted, connections) = (listener.accept().unwrap(), [Connection { from, to }]);
        let owner =
            Owner { uid: crate::os::uid(), inode: rustix::fs::fstat(&client).unwrap().st_ino };
        assert_eq!(tcp_owners(&connections), [Some(owner)]);
        assert_eq!(by_table(&connections), [Some(owner)]);
        assert!(is_private(from.into(), to.into()));
        client.shutdown(std::net::Shutdown::Both).unwrap();
        assert_eq!(tcp_owners(&connections), [None]);
        assert_eq!(by_table(&connections), [None]);
        assert!(!is_private(from.into(), to.into()));
    }
}

//! How the command line and the job's other hubs get a hub's key and port.
//!
//! On the hub's host they connect to an abstract Unix socket, and each side asks the kernel who
//! the other is. From another host they knock at the hub's port, and each side proves itself with
//! a munge credential that only the other can open.

use super::ports;
use super::session::KEY_REQUEST;
use crate::model::{Key, WorldId, limits};
use crate::net::munge::Munge;
use crate::os::{self, fd, peer};
use crate::wire::control::{KeyReply, KeyRequest};
use crate::wire::{self, frame};
use socket2::{Domain, SockAddr, Socket, Type};
use std::collections::BTreeSet;
use std::io::{self, ErrorKind, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::ops::RangeInclusive;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::time::{Duration, Instant};

/// How long a hub may take to answer.
const ANSWER_TIME: Duration = Duration::from_secs(3);

/// The search ends after this many closed ports. A hub lies beyond them only if all were taken
/// when it started and have been freed since.
const CLOSED_PORTS: usize = 16;

/// And after this many that stay silent, as behind a firewall.
const SILENT_PORTS: usize = 2;

/// A hub's answer to a knock when too many others wait for munged.
pub const BUSY: &[u8] = b"";

/// How long a seeker waits before it knocks again at a busy hub.
const BUSY_PAUSE: Duration = Duration::from_millis(20);

/// What both sides know of the cluster.
#[derive(Clone)]
pub struct Cluster {
    pub cluster: String,
    pub slurm_user: u32,
    pub ports: RangeInclusive<u16>,
    pub munge: Munge,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("permission denied: only the job's owner, root and SlurmUser may do that")]
    Permission,
    /// There may be a hub, but it cannot be asked.
    #[error("{0}")]
    Unreachable(String),
}

impl Cluster {
    /// Whether a user may act on a job of `owner`.
    pub fn entitles(&self, uid: u32, owner: u32) -> bool {
        [owner, 0, self.slurm_user].contains(&uid)
    }

    /// The numbers of a job's steps whose hubs claim to be on this host.
    pub fn hubs_on_this_host(&self, job: u32) -> Vec<u32> {
        let table = std::fs::read("/proc/self/net/unix").unwrap_or_default();
        let start = format!(" @brood/{:.64}/{job}.", self.cluster);
        let number = |line: &str| line.split_once(&start)?.1.parse().ok();
        let numbers: BTreeSet<_> =
            String::from_utf8_lossy(&table).lines().filter_map(number).collect();
        numbers.into_iter().collect()
    }

    fn socket_name(&self, root: WorldId) -> io::Result<SockAddr> {
        SockAddr::unix(format!("\0brood/{:.64}/{root}", self.cluster))
    }
}

/// The hub's side.
pub struct KeyServer {
    pub cluster: Cluster,
    pub root: WorldId,
    pub key: Key,
    pub port: u16,
}

impl KeyServer {
    pub fn listen(&self) -> io::Result<UnixListener> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        socket.bind(&self.cluster.socket_name(self.root)?)?;
        socket.listen(i32::MAX)?;
        Ok(std::os::fd::OwnedFd::from(socket).into())
    }

    fn admit(&self, uid: u32, nonce: Key) -> KeyReply {
        let entitled = self.cluster.entitles(uid, os::uid());
        KeyReply { nonce, entry: entitled.then_some((self.key, self.port)) }
    }

    /// Answers a connection to the Unix socket. Nothing is read from it.
    pub fn answer_local(&self, visitor: impl AsFd) {
        if let Ok(uid) = peer::unix_uid(&visitor) {
            let _ = fd::send_value(visitor, &self.admit(uid, Key([0; 32])));
        }
    }

    /// The answer to a knock, if it is a true one and meant for this hub.
    pub fn answer_knock(&self, credential: &[u8]) -> Option<Vec<u8>> {
        let (uid, payload) = self.cluster.munge.open(credential).ok()?;
        let knock = wire::unpack::<KeyRequest>(&payload)
            .ok()
            .filter(|knock| knock.root == (self.root.job, self.root.number))?;
        self.cluster.munge.seal(&wire::pack(&self.admit(uid, knock.nonce)), uid).ok()
    }
}

/// The hub that a seeker looks for.
pub struct Search<'a> {
    pub cluster: &'a Cluster,
    pub root: WorldId,
    pub owner: u32,
}

/// A hub's address and key; absent if there is no hub.
pub type Found = Result<Option<(SocketAddr, Key)>, Refusal>;

impl Search<'_> {
    /// Looks on this host, and then at the `addresses` of the host of the step's `srun`.
    pub fn find(&self, addresses: impl FnOnce() -> Result<Vec<IpAddr>, String>) -> Found {
        let squatted = match self.ask_locally() {
            Ok(Some(reply)) => return entry(Ipv4Addr::LOCALHOST.into(), &reply),
            Ok(None) => true,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                return Err(self.silent("this host"));
            }
            Err(_) => false,
        };
        let mut outcome = Ok(None);
        for address in addresses().map_err(Refusal::Unreachable)? {
            // A hub on this host would have had its socket, unless a stranger took the name.
            if !squatted && UdpSocket::bind((address, 0)).is_ok() {
                return Ok(None);
            }
            outcome = self.ask_at(address);
            if !matches!(outcome, Err(Refusal::Unreachable(_))) {
                break;
            }
        }
        outcome
    }

    fn silent(&self, place: &str) -> Refusal {
        let root = self.root;
        Refusal::Unreachable(format!(
            "the srun of step {root} on {place} does not answer: it may be stopped"
        ))
    }

    /// Absent if the socket is not the owner's.
    fn ask_locally(&self) -> io::Result<Option<KeyReply>> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        socket.set_write_timeout(Some(ANSWER_TIME))?;
        socket.set_read_timeout(Some(ANSWER_TIME))?;
        socket.connect(&self.cluster.socket_name(self.root)?)?;
        if peer::unix_uid(&socket)? != self.owner {
            return Ok(None);
        }
        fd::receive_value(&socket, limits::GREETING).map(Some)
    }

    fn ask_at(&self, address: IpAddr) -> Found {
        let (mut closed, mut silent) = (0, 0);
        for port in ports::sequence(self.root, self.cluster.ports.clone()) {
            let answer = self.knock_until_heard((address, port).into())?;
            match answer.map_err(|error| error.kind()) {
                Ok(reply) => return entry(address, &reply),
                Err(ErrorKind::ConnectionRefused) => closed += 1,
                Err(
                    ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::InvalidData,
                ) => {}
                Err(_) => silent += 1,
            }
            if closed == CLOSED_PORTS || silent == SILENT_PORTS {
                break;
            }
        }
        if silent == 0 { Ok(None) } else { Err(self.silent(&address.to_string())) }
    }

    /// The outer error ends the search.
    fn knock_until_heard(&self, address: SocketAddr) -> Result<io::Result<KeyReply>, Refusal> {
        let deadline = Instant::now() + limits::GREETING_TIME;
        loop {
            let answer = match TcpStream::connect_timeout(&address, ANSWER_TIME) {
                Ok(stream) => self.knock(stream).map_err(Refusal::Unreachable)?,
                Err(error) => Err(error),
            };
            let busy = answer.as_ref().is_err_and(|error| error.kind() == ErrorKind::ResourceBusy);
            if !busy || Instant::now() >= deadline {
                return Ok(answer);
            }
            std::thread::sleep(BUSY_PAUSE);
        }
    }

    /// The outer error is this host's own.
    fn knock(&self, mut stream: TcpStream) -> Result<io::Result<KeyReply>, String> {
        let nonce = os::random_key().map_err(|error| error.to_string())?;
        let knock = wire::pack(&KeyRequest { root: (self.root.job, self.root.number), nonce });
        let mut message = Vec::new();
        frame::put(
            &mut message,
            &[&[KEY_REQUEST], &self.cluster.munge.seal(&knock, self.owner)?[..]].concat(),
        );
        Ok(stream.set_read_timeout(Some(ANSWER_TIME)).and_then(|()| {
            stream.write_all(&message)?;
            // Whatever else listens here then sees the end at once, instead of waiting for more.
            stream.shutdown(std::net::Shutdown::Write)?;
            let answer = fd::receive_frame(&stream, limits::GREETING)?;
            if answer == BUSY {
                return Err(ErrorKind::ResourceBusy.into());
            }
            let answer = self.cluster.munge.open(&answer);
            let (_, payload) =
                answer.ok().filter(|&(uid, _)| uid == self.owner).ok_or(ErrorKind::InvalidData)?;
            let reply: KeyReply = wire::unpack(&payload)?;
            if reply.nonce == nonce { Ok(reply) } else { Err(ErrorKind::InvalidData.into()) }
        }))
    }
}

fn entry(address: IpAddr, reply: &KeyReply) -> Found {
    let (key, port) = reply.entry.ok_or(Refusal::Permission)?;
    Ok(Some(((address, port).into(), key)))
}

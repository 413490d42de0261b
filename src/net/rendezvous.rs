//! How the command line and the job's other hubs get a hub's key and port.
//!
//! On the hub's host they connect to an abstract Unix socket, and each side asks the kernel who
//! the other is. From another host they knock at the hub's port, and each side proves itself with
//! a munge credential that only the other can open.

use super::names::{self, Local};
use super::search::{self, ANSWER_TIME, Ask, Failure};
use crate::model::{Key, WorldId, limits};
use crate::net::munge::Munge;
use crate::os::events::rewatch;
use crate::os::{self, fd, peer};
use crate::wire;
use crate::wire::control::{KeyReply, KeyRequest};
use mio::{Registry, Token};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::RangeInclusive;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;

/// What both sides know of the cluster.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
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

    /// The numbers of a job's steps for which this user has a hub on this host.
    pub fn hubs_on_this_host(&self, job: u32) -> Vec<u32> {
        let mut numbers = names::own_hubs(&self.cluster, job);
        numbers.retain(|&number| number != WorldId::of_pool(job).number);
        numbers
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
        names::listen(&self.cluster.cluster, self.root)
    }

    fn admit(&self, uid: u32, nonce: Key) -> KeyReply {
        let entitled = self.cluster.entitles(uid, os::uid());
        KeyReply { nonce, entry: entitled.then_some((self.key, self.port)) }
    }

    /// Answers some of those at the Unix socket, and has the loop woken for the rest. Nothing is
    /// read from them. `add` may tell those of this user more.
    pub fn answer_local(
        &self,
        socket: &UnixListener,
        (registry, token): (&Registry, Token),
        add: impl Fn(&UnixStream),
    ) {
        for _ in 0..limits::ACCEPTS_PER_TURN {
            let Ok((visitor, _)) = socket.accept() else { return };
            let Ok(uid) = peer::unix_uid(&visitor) else { continue };
            let _ = fd::send_value(&visitor, &self.admit(uid, Key([0; 32])));
            if uid == os::uid() {
                add(&visitor);
            }
        }
        let _ = rewatch(registry, socket, token);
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
    /// Looks on this host, and then at the `addresses` of the host where the hub would be.
    pub fn find(&self, addresses: impl FnOnce() -> Result<Vec<IpAddr>, String>) -> Found {
        let crowded = match names::connect(&self.cluster.cluster, self.root, self.owner) {
            Local::Hub(socket) => {
                let reply = (socket.set_read_timeout(Some(ANSWER_TIME)))
                    .and_then(|()| fd::receive_value(&socket, limits::GREETING));
                return match reply.map_err(|error| error.kind()) {
                    Ok(reply) => entry(Ipv4Addr::LOCALHOST.into(), &reply),
                    Err(ErrorKind::WouldBlock) => Err(self.silent("this host")),
                    Err(_) => Ok(None),
                };
            }
            Local::Crowded => true,
            Local::Nothing => false,
        };
        self.knock_at(addresses, crowded)
    }

    /// Looks at the `addresses` alone, unless they are this host's.
    pub fn find_elsewhere(&self, addresses: impl FnOnce() -> Result<Vec<IpAddr>, String>) -> Found {
        self.knock_at(addresses, false)
    }

    fn knock_at(
        &self,
        addresses: impl FnOnce() -> Result<Vec<IpAddr>, String>,
        crowded: bool,
    ) -> Found {
        let mut outcome = if crowded { Err(self.silent("this host")) } else { Ok(None) };
        for address in addresses().map_err(Refusal::Unreachable)? {
            // A hub on this host would have been found at its socket.
            if !crowded && UdpSocket::bind((address, 0)).is_ok() {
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

    fn ask_at(&self, address: IpAddr) -> Found {
        match search::search((address, self.cluster.ports.clone()), self.root, &self.knock()) {
            Ok(Some(reply)) => entry(address, &reply),
            Ok(None) => Ok(None),
            Err(Failure::Own(why)) => Err(Refusal::Unreachable(why)),
            Err(Failure::Silent | Failure::OutOfReach) => Err(self.silent(&address.to_string())),
        }
    }

    fn knock(&self) -> Ask<KeyReply> {
        let (munge, root, owner) = (self.cluster.munge.clone(), self.root, self.owner);
        Arc::new(move |stream| {
            let nonce = os::random_key().map_err(|error| error.to_string())?;
            let request = wire::pack(&KeyRequest { root: (root.job, root.number), nonce });
            Ok(search::knock(stream, &munge.seal(&request, owner)?).and_then(|answer| {
                let answer = munge.open(&answer).ok().filter(|&(uid, _)| uid == owner);
                let reply: KeyReply = wire::unpack(&answer.ok_or(ErrorKind::InvalidData)?.1)?;
                if reply.nonce == nonce { Ok(reply) } else { Err(ErrorKind::InvalidData.into()) }
            }))
        })
    }
}

fn entry(address: IpAddr, reply: &KeyReply) -> Found {
    let (key, port) = reply.entry.ok_or(Refusal::Permission)?;
    Ok(Some(((address, port).into(), key)))
}

//! How the ranks of Open MPI meet at a port, by publishing and looking up names.
//!
//! Each client publishes `PORT:connect` and reads `PORT:accept`, and the server does the reverse.
//! Left to chance, the server would read one client's name while another takes its own, and all
//! three would wait for ever. So once the server has read a client's name, its own is filed under a
//! key that only that client finds.
//!
//! The two then agree on a communicator through more names that start with `PORT:`. Each lookup
//! waits for ten minutes, so those that the dead will never answer must be failed.

use super::{Library, OpenMpi};
use crate::model::{Lifetime, Name, Proc, SpawnRequest, WorldId, limits, variable};
use bytes::Bytes;
use std::collections::VecDeque;

const CLIENT: &[u8] = b":connect";
const SERVER: &[u8] = b":accept";

/// Gives the names that are published under a key, from the oldest.
pub type Under<'a, 'n> = &'a dyn Fn(&[u8]) -> &'n [(Name, Lifetime)];

/// `MPI_MAX_PORT_NAME`.
const LONGEST_PORT: usize = 1024;

/// Both lists keep only their latest entries.
#[derive(Default)]
pub struct Ports {
    /// Those whose server has died, or which were for a spawn of which one side has.
    closed: VecDeque<Bytes>,
    meetings: VecDeque<Meeting>,
}

/// A rank has last met `partner` at a port.
struct Meeting {
    port: Bytes,
    reader: Proc,
    partner: Proc,
    is_broken: bool,
}

/// The world that has opened a port, as far as the port's name tells: by a hash of the world's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Opener(u32);

impl Opener {
    /// Absent unless the key is one of those at a port, which is `WORLD.RANK:NUMBER`.
    pub fn of_key(key: &[u8]) -> Option<Self> {
        let mut fields = key.splitn(4, |byte| b".:".contains(byte));
        let mut number = || str::from_utf8(fields.next()?).ok()?.parse::<u32>().ok();
        let [world, _, _] = [number()?, number()?, number()?];
        fields.next().map(|_| Self(world))
    }

    /// If a client waits for the server with this key, the port and who has opened it.
    pub fn awaited_by(key: &[u8]) -> Option<(&[u8], Self)> {
        key.strip_suffix(SERVER).zip(Self::of_key(key))
    }

    pub fn may_be(self, world: WorldId) -> bool {
        OpenMpi.memory_ids(world).contains(&self.0)
    }
}

impl Ports {
    /// Where a spawn's parent waits. It has no port for children that are not MPI programs.
    pub fn of_spawn(request: &SpawnRequest) -> Option<Bytes> {
        let mut commands = request.commands.iter();
        let port = commands.find_map(|command| variable(&command.environment, "OMPI_PARENT_PORT"));
        port.filter(|port| !port.is_empty()).map(Bytes::copy_from_slice)
    }

    /// What `reader` gets for a key: the oldest value, unless it is a client that waits for its turn.
    pub fn find<'n>(
        under: Under<'_, 'n>,
        key: &[u8],
        reader: Proc,
    ) -> Option<&'n (Name, Lifetime)> {
        let is_queued = counterpart(under, key, [SERVER, CLIENT], reader).is_some();
        let own = key.ends_with(SERVER).then(|| under(&addressed(key, reader)).first());
        own.flatten().or(under(key).first().filter(|_| !is_queued))
    }

    /// If `reader` is a server and `read` a client's name, gives the server's as it is and as it
    /// must become.
    pub fn pair(under: Under, read: &Name, reader: Proc) -> Option<[Name; 2]> {
        let own = counterpart(under, &read.key, [CLIENT, SERVER], reader)?;
        let for_client = Name { key: addressed(&own.key, read.publisher), ..own.clone() };
        Some([own, for_client])
    }

    /// Whether a key is one of those at a port.
    pub fn is_at(port: &[u8], key: &[u8]) -> bool {
        key.strip_prefix(port).is_some_and(|rest| rest.starts_with(b":"))
    }

    /// Notes that a name which is read once has been read.
    pub fn note_read(&mut self, key: &Bytes, reader: Proc, partner: Proc) {
        let Some(port) = port_met_at(key).map(|port| key.slice_ref(port)) else { return };
        self.meetings.retain(|old| old.reader != reader || old.port != port);
        self.meetings.push_back(Meeting { port, reader, partner, is_broken: false });
        self.meetings.drain(..self.meetings.len().saturating_sub(limits::CLOSED_PORTS));
    }

    /// `names` are those of the dead, and `spawns` the ports of spawns that they took part in.
    pub fn note_deaths<'a>(
        &mut self,
        is_dead: impl Fn(Proc) -> bool,
        names: impl Iterator<Item = &'a (Name, Lifetime)>,
        spawns: Vec<Bytes>,
    ) {
        self.meetings.iter_mut().for_each(|meeting| meeting.is_broken |= is_dead(meeting.partner));
        // A server has its port in the key of its accept, or has made it known as a value.
        let served = names.filter_map(|(name, lifetime)| match lifetime {
            Lifetime::FirstRead => name.key.strip_suffix(SERVER).map(Bytes::copy_from_slice),
            Lifetime::Step => Some(name.value.bytes().clone()),
        });
        let is_port = |port: &Bytes| (1..=LONGEST_PORT).contains(&port.len());
        self.closed.extend(served.filter(is_port).chain(spawns));
        self.closed.drain(..self.closed.len().saturating_sub(limits::CLOSED_PORTS));
    }

    fn is_closed(&self, key: &[u8]) -> bool {
        self.closed.iter().any(|port| Self::is_at(port, key))
    }

    /// A server whose client has died may still wait for the next.
    pub fn is_hopeless(&self, key: &[u8], reader: Proc) -> bool {
        let has_broken = |meeting: &Meeting| {
            meeting.is_broken && meeting.reader == reader && Self::is_at(&meeting.port, key)
        };
        self.is_closed(key) || port_met_at(key).is_none() && self.meetings.iter().any(has_broken)
    }
}

fn port_met_at(key: &[u8]) -> Option<&[u8]> {
    key.strip_suffix(SERVER).or(key.strip_suffix(CLIENT))
}

/// No key from a rank holds a NUL.
fn addressed(key: &[u8], client: Proc) -> Bytes {
    [key, b"\0", client.to_string().as_bytes()].concat().into()
}

/// The name that `publisher` has under the port of `key`, but with the other ending.
fn counterpart(under: Under, key: &[u8], [from, to]: [&[u8]; 2], publisher: Proc) -> Option<Name> {
    let key = [key.strip_suffix(from)?, to].concat();
    let is_own = |(name, lifetime): &&(Name, Lifetime)| {
        name.publisher == publisher && *lifetime == Lifetime::FirstRead
    };
    under(&key).iter().find(is_own).map(|(name, _)| name.clone())
}

#[test]
fn a_dead_client_breaks_its_meeting_and_a_dead_server_closes_its_port() {
    use crate::model::Value;
    let [server, client] =
        [0, 1].map(|number| Proc { world: WorldId::of_step(7, number), rank: 0 });
    let mut ports = Ports::default();
    ports.note_read(&"5.0:1:connect".into(), server, client);
    assert!(!ports.is_hopeless(b"5.0:1:nextcid:send:0", server));
    ports.note_deaths(|proc| proc == client, [].iter(), Vec::new());
    assert!(ports.is_hopeless(b"5.0:1:nextcid:send:0", server));
    assert!(
        !ports.is_hopeless(b"5.0:1:connect", server)
            && !ports.is_hopeless(b"5.0:12:nextcid", server)
    );

    let name = Name { key: "ocean".into(), value: Value::Text("5.0:1".into()), publisher: server };
    ports.note_deaths(|proc| proc == server, [(name, Lifetime::Step)].iter(), Vec::new());
    assert!(
        ports.is_hopeless(b"5.0:1:accept", client) && !ports.is_hopeless(b"5.0:12:accept", client)
    );
}

#[test]
fn a_port_of_either_version_names_its_world() {
    for (key, name) in [
        ("3672717298.0:708979906:accept", "brood-0-1820@14322"),
        ("3801964362.0:2730126328:accept", "brood-0-2732@15970"),
    ] {
        let (_, opener) = Opener::awaited_by(key.as_bytes()).unwrap();
        let world = WorldId::from_namespace(name.as_bytes()).unwrap();
        assert!(opener.may_be(world) && !opener.may_be(WorldId { job: 1, ..world }));
    }
    assert_eq!([b"ocean:accept", &b"1.0:7"[..]].map(Opener::of_key), [None; 2]);
}

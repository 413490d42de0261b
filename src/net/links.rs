//! All the links of one event loop.
//!
//! A connection is a stranger until it has proved that it holds the key. Strangers are few, small
//! and short-lived, so idle or junk connections cost a bounded amount and delay no one.

use super::ports;
use super::session::{Error, Role, Session};
use super::strangers::Strangers;
use crate::model::{Key, Time, limits};
use crate::os::{self, peer, tcp};
use crate::wire::frame;
use crate::wire::keeper::FromKeeper;
use crate::wire::link::{LinkEnd, LinkId, Message};
use bytes::BytesMut;
use mio::event::Event;
use mio::net::{TcpListener, TcpStream};
use mio::{Interest, Registry, Token};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

/// How soon to accept again after running out of descriptors.
const RETRY_TIME: Duration = Duration::from_millis(100);

/// How soon after a write to see whether the other host has acknowledged it.
const CHECK_TIME: Duration = Duration::from_secs(15);

/// How much is encrypted ahead of the socket. The rest waits in buffers that all links share.
const WINDOW: usize = 64 << 10;

/// After this much of the ranks' output, it pays to ask the kernel whether a link needs its cipher.
const MUCH_OUTPUT: usize = 1 << 20;

/// A link counts as stalled after this much silence.
const STALL_TIME: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub enum LinkEvent {
    Message(LinkId, IpAddr, Message),
    /// Strangers come and go without news, and so do the links that this side closes.
    Closed(LinkId, LinkEnd),
    /// One end of a link is a node server, and the other runs another version.
    OtherVersion(IpAddr, String),
    /// A stranger asks for the key: answer with [`Links::turn_away`].
    KeyRequest(LinkId, Vec<u8>),
}

/// Owns the tokens below [`Links::FREE_TOKENS`].
pub struct Links {
    registry: Registry,
    listeners: Vec<TcpListener>,
    key: Key,
    role: Role,
    links: HashMap<LinkId, Link>,
    strangers: Strangers,
    /// The links that were dialled and are not yet answered, oldest first, with their deadlines.
    dialling: BTreeMap<LinkId, Time>,
    /// The links whose last write may not have been acknowledged, and when to look.
    written: BTreeSet<LinkId>,
    check_at: Option<Time>,
    /// The links that have something to write.
    dirty: BTreeSet<LinkId>,
    last_accepted: LinkId,
    accept_at: Option<Time>,
    buffer: Box<[u8]>,
    now: Time,
    news: Vec<LinkEvent>,
}

struct Link {
    stream: TcpStream,
    peer: IpAddr,
    session: Session,
    input: BytesMut,
    output: Vec<u8>,
    written: usize,
    /// Whether it has asked for the key, after which it is not read.
    knocked: bool,
    /// How much of the ranks' output it has brought.
    relayed: usize,
}

impl Link {
    /// Gives back a message unless it is about the link itself. The cipher costs as much as all else
    /// on the way of a rank's output, and guards nothing between one user's sockets on loopback.
    fn note(&mut self, message: Message) -> Option<Message> {
        let is_private = |stream: &TcpStream| match (stream.peer_addr(), stream.local_addr()) {
            (Ok(from), Ok(to)) => peer::is_private(from, to),
            _ => false,
        };
        match &message {
            Message::TakesClear => {
                if is_private(&self.stream) {
                    self.session.send_clear();
                }
                return None;
            }
            Message::FromKeeper(FromKeeper::Output(_, text)) if self.relayed < MUCH_OUTPUT => {
                self.relayed += text.len();
                if self.relayed >= MUCH_OUTPUT && is_private(&self.stream) {
                    self.session.take_clear();
                }
            }
            _ => {}
        }
        Some(message)
    }

    /// Writes what it can, and says whether all is out. A failed write drops its bytes and leaves
    /// the closing to the reader, so that the peer's last words are still heard.
    fn write(&mut self) -> bool {
        self.session.fill(&mut self.output, WINDOW);
        while self.written < self.output.len() {
            let rest = &self.output[self.written..];
            match socket2::SockRef::from(&self.stream).send_with_flags(rest, libc::MSG_NOSIGNAL) {
                Ok(length) => self.written += length,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
                Err(_) => self.written = self.output.len(),
            }
            if self.written == self.output.len() {
                self.output.clear();
                self.written = 0;
                self.session.fill(&mut self.output, WINDOW);
            }
        }
        self.output = Vec::new();
        !self.session.has_queued()
    }
}

impl Links {
    const LISTENER: Token = Token(Self::FREE_TOKENS - 1);
    pub const FREE_TOKENS: usize = 1 << (usize::BITS - 2);

    pub fn new(registry: &Registry, key: Key, role: Role) -> io::Result<Self> {
        Ok(Self {
            registry: registry.try_clone()?,
            listeners: Vec::new(),
            key,
            role,
            links: HashMap::new(),
            strangers: Strangers::default(),
            dialling: BTreeMap::new(),
            written: BTreeSet::new(),
            check_at: None,
            dirty: BTreeSet::new(),
            last_accepted: LinkId(1),
            accept_at: None,
            buffer: vec![0; 65536].into(),
            now: Time::ZERO,
            news: Vec::new(),
        })
    }

    /// Without this, it only dials.
    pub fn listen(&mut self, listener: std::net::TcpListener) -> io::Result<()> {
        let mut listener = TcpListener::from_std(listener);
        self.registry.register(&mut listener, Self::LISTENER, Interest::READABLE)?;
        self.listeners.push(listener);
        Ok(())
    }

    pub fn port(&self) -> u16 {
        let address = self.listeners.first().and_then(|listener| listener.local_addr().ok());
        address.map_or(0, |address| address.port())
    }

    /// Sets the time, and drops the links that are overdue by it.
    pub fn tick(&mut self, now: Time) {
        self.now = now;
        self.dismiss_strangers();
        while let Some(entry) = self.dialling.first_entry().filter(|entry| *entry.get() <= now) {
            let (id, _) = entry.remove_entry();
            // A node's hub or peer that has taken the connection is only stopped, and will answer.
            let taken = self.links.get(&id).is_some_and(|link| link.stream.peer_addr().is_ok());
            if !taken || self.role != Role::Node {
                self.drop_link(id, LinkEnd::Unanswered);
            }
        }
        if self.check_at.take_if(|time| *time <= now).is_some() {
            self.drop_silent_links();
        }
        if self.accept_at.take_if(|time| *time <= now).is_some() {
            self.accept();
        }
    }

    pub fn next_deadline(&self) -> Option<Time> {
        let news = (!self.news.is_empty()).then_some(self.now);
        let dial = self.dialling.values().next().copied();
        let deadlines = [self.strangers.next_deadline(), dial, self.check_at, self.accept_at, news];
        deadlines.into_iter().flatten().min()
    }

    /// The links whose other host has acknowledged nothing for a while, and for how long.
    pub fn stalled(&self) -> Vec<(LinkId, IpAddr, Duration)> {
        let links = self.written.iter().filter_map(|id| self.links.get_key_value(id));
        let silence = |(&id, link): (_, &Link)| Some((id, link.peer, tcp::silence(&link.stream)?));
        links.filter_map(silence).filter(|&(.., time)| time >= STALL_TIME).collect()
    }

    pub fn take_news(&mut self) -> Vec<LinkEvent> {
        std::mem::take(&mut self.news)
    }

    /// Handles an event of one of its tokens.
    pub fn ready(&mut self, event: &Event) {
        if event.token() == Self::LISTENER {
            self.accept();
        } else if event.is_readable() || event.is_error() || event.is_read_closed() {
            self.read(LinkId(event.token().0 as u64), event.is_read_closed() || event.is_error());
        }
    }

    /// Opens a link, on which messages may be sent at once.
    pub fn dial(&mut self, id: LinkId, address: SocketAddr, key: &Key) {
        let mut output = Vec::new();
        let opened = TcpStream::connect(address).and_then(|stream| {
            let session = Session::dial(key, self.role, &mut output).map_err(io::Error::other)?;
            self.add(id, stream, address.ip(), session, output)
        });
        match opened {
            Ok(()) => {
                self.dirty.insert(id);
                self.dialling.insert(id, self.now + limits::GREETING_TIME);
            }
            Err(error) => {
                self.news.push(LinkEvent::Closed(id, LinkEnd::Unreachable(os::describe(&error))));
            }
        }
    }

    /// Queues a message until [`Links::flush`]. One for a link that has closed is dropped.
    pub fn send(&mut self, id: LinkId, message: &Message) {
        let Some(link) = self.links.get_mut(&id) else { return };
        if link.session.send(message) {
            self.dirty.insert(id);
        } else {
            let most = limits::LINK_MESSAGE >> 20;
            self.drop_link(
                id,
                LinkEnd::Closed(format!("a message is over the limit of {most} MiB")),
            );
        }
    }

    /// Writes what the sockets take. True if nothing is left.
    pub fn flush(&mut self) -> bool {
        if !self.dirty.is_empty() {
            self.written.extend(self.dirty.iter().filter(|id| self.links.contains_key(id)));
            self.check_at.get_or_insert(self.now + CHECK_TIME);
        }
        self.dirty.retain(|id| self.links.get_mut(id).is_some_and(|link| !link.write()));
        self.dirty.is_empty()
    }

    /// Closes a link, without news of it.
    pub fn close(&mut self, id: LinkId) {
        if let Some(mut link) = self.links.remove(&id) {
            link.write();
            // A forked child may hold the socket a while yet, which would keep it in the poll set.
            let _ = self.registry.deregister(&mut link.stream);
            self.strangers.remove(id);
            self.dialling.remove(&id);
            self.written.remove(&id);
        }
    }

    /// Closes the listener and every link.
    pub fn close_all(&mut self) {
        self.listeners.clear();
        self.links.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.close(id));
    }

    /// Closes the connection of a [`LinkEvent::KeyRequest`], after an answer if there is one.
    pub fn turn_away(&mut self, id: LinkId, answer: Option<&[u8]>) {
        if let (Some(link), Some(answer)) = (self.links.get_mut(&id), answer) {
            frame::put(&mut link.output, answer);
        }
        self.close(id);
    }

    fn add(
        &mut self,
        id: LinkId,
        mut stream: TcpStream,
        peer: IpAddr,
        session: Session,
        output: Vec<u8>,
    ) -> io::Result<()> {
        ports::tune(&stream);
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.registry.register(&mut stream, Token(id.0 as usize), interest)?;
        let (peer, input) = (peer.to_canonical(), BytesMut::new());
        let link =
            Link { stream, peer, session, input, output, written: 0, knocked: false, relayed: 0 };
        self.links.insert(id, link);
        Ok(())
    }

    fn accept(&mut self) {
        (0..self.listeners.len()).for_each(|index| self.accept_from(index));
    }

    /// Takes a bounded number at a time, so that a flood cannot starve the links.
    fn accept_from(&mut self, listener: usize) {
        for _ in 0..limits::ACCEPTS_PER_TURN {
            match self.listeners[listener].accept() {
                Ok((stream, peer)) => {
                    let (id, session) = (self.last_accepted.advance(), Session::accept(self.key));
                    if self.add(id, stream, peer.ip(), session, Vec::new()).is_ok() {
                        self.strangers.add(id, self.now);
                        self.read(id, false);
                        self.dismiss_strangers();
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(_) => match self.strangers.least_wanted() {
                    Some(id) => self.close(id),
                    None => return self.accept_at = Some(self.now + RETRY_TIME),
                },
            }
        }
        self.accept_at = Some(self.now);
    }

    fn dismiss_strangers(&mut self) {
        while let Some(id) = self.strangers.unwanted(self.now) {
            self.close(id);
        }
    }

    /// The kernel's own probes cover only a connection that has nothing to send.
    fn drop_silent_links(&mut self) {
        for id in std::mem::take(&mut self.written) {
            let Some(link) = self.links.get(&id) else { continue };
            match tcp::silence(&link.stream) {
                None => {}
                Some(time) if time < limits::SILENCE => _ = self.written.insert(id),
                Some(_) if link.session.is_proven() => self.drop_link(id, LinkEnd::Silent),
                Some(_) => self.drop_link(id, LinkEnd::Unanswered),
            }
        }
        self.check_at = (!self.written.is_empty()).then_some(self.now + CHECK_TIME);
    }

    /// A short read has emptied the socket, unless its end is known to follow.
    fn read(&mut self, id: LinkId, to_end: bool) {
        let Some(link) = self.links.get_mut(&id).filter(|link| !link.knocked) else { return };
        let was_proven = link.session.is_proven();
        let failure = 'reading: loop {
            let length = match link.stream.read(&mut self.buffer) {
                Ok(0) => break Some(LinkEnd::Closed("it closed the connection".into())),
                Ok(length) => length,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break None,
                Err(error) => break Some(end_of(&error, link.session.is_proven())),
            };
            link.input.extend_from_slice(&self.buffer[..length]);
            loop {
                match link.session.receive(&mut link.input, &mut link.output) {
                    Ok(Some(message)) => {
                        let message = link.note(message);
                        self.news
                            .extend(message.map(|news| LinkEvent::Message(id, link.peer, news)));
                    }
                    Ok(None) => break,
                    Err(Error::KeyRequest(credential)) => {
                        link.knocked = true;
                        self.strangers.remove(id);
                        return self.news.push(LinkEvent::KeyRequest(id, credential));
                    }
                    Err(error) => {
                        if let Error::Version { theirs, role } = &error
                            && [*role, self.role].contains(&Role::Node)
                        {
                            self.news.push(LinkEvent::OtherVersion(link.peer, theirs.clone()));
                        }
                        break 'reading Some(LinkEnd::Closed(error.to_string()));
                    }
                }
            }
            if length < self.buffer.len() && !to_end {
                break None;
            }
        };
        if link.input.is_empty() {
            link.input = BytesMut::new();
        }
        if !link.output.is_empty() {
            self.dirty.insert(id);
        }
        if link.session.is_proven() && !was_proven {
            self.strangers.remove(id);
            self.dialling.remove(&id);
        } else if !link.session.is_listening() {
            self.strangers.note_greeting(id);
        }
        if let Some(why) = failure {
            self.drop_link(id, why);
        }
    }

    fn drop_link(&mut self, id: LinkId, why: LinkEnd) {
        let dialled = id.0.is_multiple_of(2);
        if dialled || self.links.get(&id).is_some_and(|link| link.session.is_proven()) {
            self.news.push(LinkEvent::Closed(id, why));
        }
        self.close(id);
    }
}

fn end_of(error: &io::Error, proven: bool) -> LinkEnd {
    match error.kind() {
        ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => LinkEnd::Closed(os::describe(error)),
        // An open connection reports no other error until its tries have run out.
        _ if proven => LinkEnd::Silent,
        ErrorKind::TimedOut => LinkEnd::Unanswered,
        _ => LinkEnd::Unreachable(os::describe(error)),
    }
}

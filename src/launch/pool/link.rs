//! The thread that enters a pool, and carries the family's messages until that link ends.

use super::{Membership, find};
use crate::engine::launch::PoolNews;
use crate::model::{Time, limits};
use crate::net::session::Role;
use crate::net::{LinkEvent, Links};
use crate::os::events::{Clock, Mailbox};
use crate::os::{self, own, signal};
use crate::wire::link::{LinkEnd, LinkId, Message};
use crate::wire::pool::{Contact, FromPool, ToPool};
use crossbeam_channel::Receiver;
use mio::{Events, Poll, Token};
use socket2::Socket;
use std::io;
use std::net::IpAddr;
use std::thread::JoinHandle;

const POOL: LinkId = LinkId(0);
const POSTED: Token = Token(Links::FREE_TOKENS);

/// How many pools in a row may turn out to be leaving, or to follow one that has left.
const ATTEMPTS: usize = 32;

/// Where the search begins.
pub enum Door {
    Unknown,
    Socket(Socket),
    Contact(Contact),
}

pub enum Post {
    Send(ToPool),
    /// With whether to wait until the pool has closed the link.
    Finish {
        waits: bool,
    },
}

/// How one link has ended.
enum Outcome {
    /// Before the family was a member. With why, and where to try next.
    Retry(String, Door),
    /// The pool has died or left.
    Lost,
    Failed(String),
    Finished,
}

struct Attendant {
    membership: Membership,
    poll: Poll,
    inbox: Receiver<Post>,
    /// Once the family has said goodbye.
    leave_by: Option<Time>,
}

pub fn start(membership: Membership, door: Door) -> io::Result<(Mailbox<Post>, JoinHandle<()>)> {
    let poll = Poll::new()?;
    let (mailbox, inbox) = Mailbox::new(poll.registry(), POSTED)?;
    let mut attendant = Attendant { membership, poll, inbox, leave_by: None };
    let serve = move || {
        own::prefer_short_turns();
        let panicked = Outcome::Failed("internal error".into());
        let failure = match os::guard(panicked, || attendant.serve(door)) {
            Outcome::Finished => return,
            Outcome::Lost => None,
            Outcome::Failed(why) | Outcome::Retry(why, _) => Some(why),
        };
        attendant.membership.session().end(failure);
    };
    Ok((mailbox, signal::spawn_thread("brood member", serve)?))
}

impl Attendant {
    fn serve(&mut self, door: Door) -> Outcome {
        let mut outcome = Outcome::Retry(String::new(), door);
        for _ in 0..ATTEMPTS {
            let Outcome::Retry(_, door) = outcome else { break };
            outcome = self.open(door).unwrap_or_else(|error| {
                let why = format!("its pool does not answer: {}", os::describe_shortage(&error));
                match error.kind() {
                    io::ErrorKind::WouldBlock => Outcome::Failed(why),
                    _ => Outcome::Retry(why, Door::Unknown),
                }
            });
        }
        outcome
    }

    fn open(&mut self, door: Door) -> io::Result<Outcome> {
        let contact = match door {
            Door::Contact(contact) => contact,
            Door::Socket(socket) => find::read_contact(&socket)?,
            // Only a family that needs a pool starts one.
            Door::Unknown if !self.membership.session().entry.is_active => {
                return Ok(Outcome::Lost);
            }
            Door::Unknown if !self.inbox.is_empty() => return Ok(Outcome::Finished),
            Door::Unknown => match self.membership.address().find_or_start() {
                Ok(socket) => find::read_contact(&socket.ok_or(io::ErrorKind::ConnectionRefused)?)?,
                Err(why) => return Ok(Outcome::Failed(why)),
            },
        };
        self.attend(contact)
    }

    fn attend(&mut self, (address, key): Contact) -> io::Result<Outcome> {
        // As a node does, it waits for a peer that has taken the connection and is only stopped.
        let mut net = Links::new(self.poll.registry(), key, Role::Node)?;
        net.dial(POOL, address, &key);
        let entry = Box::new(self.membership.session().entry.clone());
        net.send(POOL, &Message::ToPool(ToPool::Enter(entry)));
        let (mut clock, mut ready) = (Clock::default(), Events::with_capacity(8));
        loop {
            net.flush();
            let deadline = net.next_deadline().into_iter().chain(self.leave_by).min();
            let now = clock.wait(&mut self.poll, &mut ready, deadline)?;
            net.tick(now);
            ready.iter().filter(|event| event.token() != POSTED).for_each(|event| net.ready(event));
            for post in self.inbox.try_iter() {
                match post {
                    Post::Send(message) => net.send(POOL, &Message::ToPool(message)),
                    Post::Finish { waits: false } => return Ok(Outcome::Finished),
                    Post::Finish { waits: true } => {
                        net.send(POOL, &Message::ToPool(ToPool::Leave));
                        self.leave_by = Some(now + limits::GREETING_TIME);
                    }
                }
            }
            if let Some(outcome) = self.take_news(net.take_news(), address.ip()) {
                return Ok(outcome);
            }
            if self.leave_by.is_some_and(|time| time <= now) {
                return Ok(Outcome::Finished);
            }
        }
    }

    fn take_news(&self, all: Vec<LinkEvent>, address: IpAddr) -> Option<Outcome> {
        let (mut session, mut turn) = (self.membership.session(), None);
        for news in all {
            match news {
                LinkEvent::Message(_, _, Message::FromPool(news)) => match news {
                    FromPool::Welcome { keepers, lingers } => session.welcome(keepers, lingers),
                    FromPool::Refused(line) => {
                        // The caller waits for the pool to leave, as after a run.
                        session.lingers = Some(false);
                        session.admit(Err(line));
                    }
                    FromPool::Refer(Some(leader)) => {
                        let why = "its pools send it round in a circle".into();
                        return Some(Outcome::Retry(why, Door::Contact(leader)));
                    }
                    FromPool::Turn(next) => turn = Some(PoolNews::Turn(next)),
                    // The hub has yet to see the turn only if this process was stopped.
                    FromPool::Revoked => turn = turn.and(Some(PoolNews::MissedTurn)),
                    FromPool::KeepersEnded { start, hosts, complaints } => {
                        session.keepers_ended(start, hosts, complaints);
                    }
                    _ => {}
                },
                LinkEvent::Closed(..) if self.leave_by.is_some() => return Some(Outcome::Finished),
                LinkEvent::Closed(..) if session.lingers.is_some() => return Some(Outcome::Lost),
                LinkEvent::Closed(_, end) => {
                    let why = format!("its pool at {address} cannot be reached: {end}");
                    return Some(match end {
                        LinkEnd::Unanswered | LinkEnd::Silent => Outcome::Failed(why),
                        _ => Outcome::Retry(why, Door::Unknown),
                    });
                }
                LinkEvent::OtherVersion(_, theirs) => {
                    return Some(Outcome::Failed(format!("its pool is of brood {theirs}")));
                }
                LinkEvent::Message(..) | LinkEvent::KeyRequest(..) => {}
            }
        }
        turn.into_iter().for_each(|turn| session.tell_hub(turn));
        None
    }
}

//! Gives the family's key to those who may have it, without making the loop wait for them.

use crate::model::limits;
use crate::net::Links;
use crate::net::rendezvous::{BUSY, KeyServer};
use crate::os::events::{Mailbox, rewatch, watch};
use crate::os::worker::Worker;
use crate::wire::link::LinkId;
use crossbeam_channel::Receiver;
use mio::{Registry, Token};
use std::io;
use std::os::unix::net::UnixListener;
use std::sync::Arc;

/// A knock's link, and the answer if it was a true one.
type Answer = (LinkId, Option<Vec<u8>>);

pub struct Visitors {
    keys: Arc<KeyServer>,
    /// If a stranger has taken its name, visitors see whose it is and knock at the port instead.
    socket: Option<UnixListener>,
    token: Token,
    /// Talks to munged.
    worker: Worker,
    mailbox: Mailbox<Answer>,
    answers: Receiver<Answer>,
}

impl Visitors {
    pub fn new<T>(
        keys: KeyServer,
        (registry, token): (&Registry, Token),
        loops_mailbox: &Mailbox<T>,
    ) -> io::Result<Self> {
        let socket = keys.listen().ok();
        socket.as_ref().map(|socket| watch(registry, socket, token)).transpose()?;
        let (mailbox, answers) = loops_mailbox.another();
        let worker = Worker::new("brood munge", limits::WAITING_KEY_REQUESTS);
        Ok(Self { keys: keys.into(), socket, token, worker, mailbox, answers })
    }

    /// Answers some of those at the Unix socket, and has the loop woken for the rest.
    pub fn admit(&self, registry: &Registry) {
        let Some(socket) = &self.socket else { return };
        for _ in 0..limits::ACCEPTS_PER_TURN {
            let Ok((visitor, _)) = socket.accept() else { return };
            self.keys.answer_local(visitor);
        }
        let _ = rewatch(registry, socket, self.token);
    }

    pub fn knocked(&mut self, net: &mut Links, link: LinkId, credential: Vec<u8>) {
        let (keys, mailbox) = (self.keys.clone(), self.mailbox.clone());
        if !self.worker.submit(1, move || mailbox.post((link, keys.answer_knock(&credential)))) {
            net.turn_away(link, Some(BUSY));
        }
    }

    pub fn send_answers(&self, net: &mut Links) {
        for (link, answer) in self.answers.try_iter() {
            net.turn_away(link, answer.as_deref());
        }
    }
}

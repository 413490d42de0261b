//! Gives a hub's or a pool's key to those on other hosts who may have it, without making its loop
//! wait for them.

use crate::model::limits;
use crate::net::ports::Reclaimer;
use crate::net::rendezvous::KeyServer;
use crate::net::search::BUSY;
use crate::net::{Links, locate};
use crate::os::events::Mailbox;
use crate::os::worker::Worker;
use crate::wire::link::LinkId;
use crossbeam_channel::Receiver;
use std::io;
use std::net::TcpListener;
use std::sync::Arc;

/// A knock's link, and the answer if it was a true one.
type Answer = (LinkId, Option<Vec<u8>>);

pub struct Visitors {
    keys: Arc<KeyServer>,
    /// Talks to munged.
    worker: Worker,
    mailbox: Mailbox<Answer>,
    answers: Receiver<Answer>,
    reclaimed: Receiver<TcpListener>,
    _reclaimer: Option<Reclaimer>,
}

impl Visitors {
    pub fn new<T>(keys: Arc<KeyServer>, loops_mailbox: &Mailbox<T>) -> io::Result<Self> {
        let ((listeners, reclaimed), ports) = (loops_mailbox.another(), keys.cluster.ports.clone());
        let deliver = move |listener| listeners.post(listener);
        let _reclaimer = Reclaimer::start((keys.root, ports), keys.port, deliver)?;
        let (mailbox, answers) = loops_mailbox.another();
        let worker = Worker::new("brood munge", limits::WAITING_KEY_REQUESTS);
        Ok(Self { keys, worker, mailbox, answers, reclaimed, _reclaimer })
    }

    pub fn knocked(&mut self, net: &mut Links, link: LinkId, credential: Vec<u8>) {
        if let Some(answer) = locate::answer(&self.keys.key, self.keys.port, &credential) {
            return net.turn_away(link, Some(&answer));
        }
        let (keys, mailbox) = (self.keys.clone(), self.mailbox.clone());
        if !self.worker.submit(1, move || mailbox.post((link, keys.answer_knock(&credential)))) {
            net.turn_away(link, Some(BUSY));
        }
    }

    pub fn send_answers(&self, net: &mut Links) {
        for (link, answer) in self.answers.try_iter() {
            net.turn_away(link, answer.as_deref());
        }
        for listener in self.reclaimed.try_iter() {
            let _ = net.listen(listener);
        }
    }
}

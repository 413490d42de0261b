//! Sends each request and answer to the hub, under `BROOD_TRACE`.

use super::Server;
use crate::model::{Proc, Reply, Request, Trace};
use crate::os;
use crate::wire::link::{Edge, LinkId, Message, Note, Up};
use std::fmt::{self, Debug, Write};

/// Takes text up to its limit, so that a fence's data is never formatted whole.
struct Clipped(String);

impl Write for Clipped {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() > 300 {
            return Err(fmt::Error);
        }
        self.0.write_str(text)
    }
}

impl Server {
    pub(super) fn trace_request(&mut self, rank: u32, request: &Request) {
        self.trace(rank, Edge::Request, request);
    }

    pub(super) fn trace_reply(&mut self, rank: u32, reply: &Reply) {
        self.trace(rank, Edge::Reply, reply);
    }

    fn trace(&mut self, rank: u32, edge: Edge, what: &dyn Debug) {
        if self.agent.as_ref().is_none_or(|agent| agent.welcome().settings.trace == Trace::Off) {
            return;
        }
        let mut text = Clipped(String::new());
        if write!(text, "{what:?}").is_err() {
            text.0.push_str("...");
        }
        let proc = Proc { world: self.step.ticket.world, rank };
        let note = Note { micros: Some(os::micros_since_epoch()), proc, edge, text: text.0 };
        self.net.send(LinkId::HUB, &Message::Up(Up::Trace(note)));
    }
}

//! The address at which other nodes reach each host.
//!
//! The one that a node's link comes from will not do: the way to `srun` may lead over another
//! network, or through NAT. The launcher is asked, once for each host that some node looks for.

use super::context::Context;
use crate::engine::launch::Command;
use crate::wire::link::{LinkId, Message, NodeId};
use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

#[derive(Default)]
pub struct Addresses(HashMap<String, Address>);

enum Address {
    Asked(Vec<Answer>),
    Known(Option<IpAddr>),
}

/// Where a node has joined from, and who wants to know.
pub struct Answer {
    pub seeker: LinkId,
    pub node: NodeId,
    pub seen: SocketAddr,
}

impl Addresses {
    pub fn tell(&mut self, cx: &mut Context, host: String, answer: Answer) {
        let ask = |host: &String| {
            cx.command(Command::Resolve(host.clone()));
            Address::Asked(Vec::new())
        };
        match self.0.entry(host).or_insert_with_key(ask) {
            Address::Asked(answers) => answers.push(answer),
            Address::Known(address) => answer.send(cx, *address),
        }
    }

    pub fn resolved(&mut self, cx: &mut Context, host: String, address: Option<IpAddr>) {
        // Many a host has its own name on loopback, which is no use to others.
        let address = address.filter(|address| !address.is_loopback());
        if let Some(Address::Asked(answers)) = self.0.insert(host, Address::Known(address)) {
            answers.into_iter().for_each(|answer| answer.send(cx, address));
        }
    }
}

impl Answer {
    fn send(self, cx: &mut Context, address: Option<IpAddr>) {
        let place = SocketAddr::new(address.unwrap_or(self.seen.ip()), self.seen.port());
        cx.send(self.seeker, Message::Located(self.node, Some(place)));
    }
}

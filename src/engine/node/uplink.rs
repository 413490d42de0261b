//! Dialling the hub, until it has welcomed the node or is given up.

use super::context::Context;
use super::{Action, NodeSetup};
use crate::model::Proc;
use crate::wire::link::{LinkEnd, LinkId, Up};
use crate::wire::local::HubContact;
use std::net::SocketAddr;

/// A hub that is stopped leaves connections unanswered once its kernel's queue is full.
const UNANSWERED_TRIES: u32 = 3;

/// A hub that strangers crowd may drop a connection before it has read the greeting.
const DROPPED_TRIES: u32 = 10;

#[derive(Default)]
pub struct Dialler {
    unanswered: u32,
    dropped: u32,
}

impl Dialler {
    pub fn dial<T>(cx: &mut Context<T>, setup: &NodeSetup) {
        let NodeSetup { contact, hub, port, rank, orderly, .. } = *setup;
        let address = SocketAddr::new(hub, contact.port);
        cx.act(Action::Dial { link: LinkId::HUB, address, key: contact.key });
        let proc = Proc { world: contact.world, rank };
        let (hostname, cpus) = (setup.hostname.clone(), setup.cpus.clone());
        cx.tell(Up::Join { proc, port, hostname, orderly, cpus });
    }

    /// Dials again after a try has ended, if that is worth it.
    pub fn redial<T>(&mut self, cx: &mut Context<T>, setup: &NodeSetup, end: &LinkEnd) -> bool {
        let (tries, most) = match end {
            LinkEnd::Unanswered => (&mut self.unanswered, UNANSWERED_TRIES),
            LinkEnd::Closed(_) => (&mut self.dropped, DROPPED_TRIES),
            LinkEnd::Unreachable(_) | LinkEnd::Silent => return false,
        };
        *tries += 1;
        if *tries < most {
            Self::dial(cx, setup);
        }
        *tries < most
    }
}

/// Only a connection that could not be made at all hints at a firewall.
pub fn describe_loss(setup: &NodeSetup, end: &LinkEnd) -> String {
    let (host, step) = (&setup.hostname, setup.contact.world);
    if setup.contact.port == HubContact::UNKNOWN_PORT {
        return format!(
            "{host} finds no hub for the asynchronous step {step}, which needs brood's line in \
             plugstack.conf, a ProctrackType other than pgid, and SrunPortRange open between nodes"
        );
    }
    let hub = setup.contact.origin.hub();
    let srun = format!("the {hub} of step {step} at {} port {}", setup.hub, setup.contact.port);
    match end {
        LinkEnd::Unreachable(_) | LinkEnd::Unanswered => format!(
            "{host} cannot reach {srun} ({end}): let the nodes connect to srun's host, within \
             SrunPortRange"
        ),
        LinkEnd::Silent | LinkEnd::Closed(_) => format!("{host} has lost {srun}: {end}"),
    }
}

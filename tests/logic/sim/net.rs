//! Pretended links. Every message goes through the real codec.
//!
//! Links keep their order. With a seed they are served in a random order, and without one in
//! lockstep, so that hops can be counted as rounds.

use super::{Actor, Appointment, Asker, Sim};
use slurm_brood::engine::{hub, node};
use slurm_brood::model::limits;
use slurm_brood::wire;
use slurm_brood::wire::link::{LinkEnd, LinkId, Message, Up};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;

/// A node's port is its index, and the hubs' follow from here.
pub const FIRST_HUB_PORT: u16 = 60000;

/// Stands for all that reaches an actor from its own host.
pub const LOCAL: LinkId = LinkId(u64::MAX);

pub type End = (Actor, LinkId);

pub enum Delivery {
    Message(Message),
    Closed(LinkEnd),
    ToHub(hub::Event),
    ToNode(node::Event<Asker>),
    Later(Appointment),
}

#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub messages: u64,
    pub bytes: u64,
    pub links: u64,
}

#[derive(Default)]
pub struct Net {
    random: Option<u64>,
    links: BTreeMap<End, End>,
    last_link: u64,
    /// With the hops that led to each.
    queue: VecDeque<(End, Delivery, u32)>,
    hops: u32,
    /// The pairs between which nothing gets through; an actor with itself if it is cut off from all.
    cuts: BTreeSet<(Actor, Actor)>,
}

impl Net {
    pub fn shuffled(seed: u64) -> Self {
        Self { random: Some(seed | 1), ..Self::default() }
    }

    pub fn push(&mut self, end: End, delivery: Delivery) {
        self.queue.push_back((end, delivery, self.hops));
    }

    pub fn is_cut(&self, one: Actor, other: Actor) -> bool {
        let pairs = [(one, other), (other, one), (one, one), (other, other)];
        pairs.iter().any(|pair| self.cuts.contains(pair))
    }

    fn pop(&mut self) -> Option<(End, Delivery, u32)> {
        let index = self.random.as_mut().filter(|_| !self.queue.is_empty()).map_or(0, |state| {
            *state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            let chosen = self.queue[(*state >> 33) as usize % self.queue.len()].0;
            self.queue.iter().position(|(end, ..)| *end == chosen).unwrap()
        });
        self.queue.remove(index)
    }
}

impl Sim {
    /// False if nothing is on its way.
    pub fn deliver_one(&mut self) -> bool {
        let Some((end, delivery, hops)) = self.net.pop() else {
            self.net.hops = 0;
            return false;
        };
        (self.net.hops, self.rounds) = (hops, self.rounds.max(hops));
        self.deliver(end, delivery);
        true
    }

    /// Drops all packets between two actors. Both ends of a link notice after a minute.
    pub fn cut(&mut self, one: Actor, other: Actor) {
        self.net.cuts.insert((one, other));
        let ends = self.net.links.iter().filter(|(from, to)| self.net.is_cut(from.0, to.0));
        for end in ends.map(|(&end, _)| end).collect::<Vec<_>>() {
            self.net.links.remove(&end);
            let silent = move |sim: &mut Sim| sim.net.push(end, Delivery::Closed(LinkEnd::Silent));
            self.after(limits::SILENCE.as_secs() + 15, silent);
        }
    }

    /// Whether a node's greeting is still on its way to the hub.
    pub fn is_unheard(&self, node: Actor) -> bool {
        let is_join =
            |delivery: &_| matches!(delivery, &Delivery::Message(Message::Up(Up::Join { .. })));
        let to = self.net.links.get(&(node, LinkId::HUB));
        self.net.queue.iter().any(|(end, delivery, _)| Some(end) == to && is_join(delivery))
    }

    /// Resets one link at both its ends.
    pub fn reset(&mut self, end: End) {
        if self.net.links.contains_key(&end) {
            self.net.queue.retain(|(to, ..)| *to != end && *to != self.net.links[&end]);
            self.close_link(end);
            self.net.push(end, Delivery::Closed(LinkEnd::Closed("Connection reset".into())));
        }
    }

    /// Gives the hub's end of the link.
    pub(super) fn call_hub(&mut self, hub: usize, message: Message) -> End {
        self.call_hub_as(Actor::Client, hub, message)
    }

    pub(super) fn call_hub_as(&mut self, caller: Actor, hub: usize, message: Message) -> End {
        self.net.last_link += 2;
        let end = (caller, LinkId(self.net.last_link));
        self.connect(end, Actor::Hub(hub));
        self.send(end, message);
        self.net.links[&end]
    }

    pub(super) fn dial(&mut self, from: End, address: SocketAddr) {
        let (to, listens) = match usize::from(address.port()) {
            port if port >= FIRST_HUB_PORT.into() => {
                let hub = port - usize::from(FIRST_HUB_PORT);
                (Actor::Hub(hub), !self.verdicts.contains_key(&hub))
            }
            port => (Actor::Node(port), self.servers[port].is_alive()),
        };
        if self.net.is_cut(from.0, to) {
            let late =
                move |sim: &mut Sim| sim.net.push(from, Delivery::Closed(LinkEnd::Unanswered));
            self.after(limits::GREETING_TIME.as_secs(), late);
        } else if listens {
            self.connect(from, to);
        } else {
            self.net
                .push(from, Delivery::Closed(LinkEnd::Unreachable("Connection refused".into())));
        }
    }

    pub(super) fn connect(&mut self, from: End, to: Actor) {
        self.net.last_link += 2;
        let accepted = (to, LinkId(self.net.last_link + 1));
        self.net.links.extend([(from, accepted), (accepted, from)]);
        for actor in [from.0, to] {
            self.traffic.entry(actor).or_default().links += 1;
        }
    }

    pub(super) fn send(&mut self, from: End, mut message: Message) {
        let Some(&to) = self.net.links.get(&from) else { return };
        // A fence's result is shared instead of copied, or no machine could hold a large run.
        fn result(message: &mut Message) -> Option<&mut bytes::Bytes> {
            let Message::Release { outcome: Ok(part), .. } = message else { return None };
            Some(&mut part.data)
        }
        let shared = result(&mut message).map(std::mem::take).unwrap_or_default();
        let packed = wire::pack(&message);
        for actor in [from.0, to.0] {
            let traffic = self.traffic.entry(actor).or_default();
            traffic.messages += 1;
            traffic.bytes += (packed.len() + shared.len()) as u64;
        }
        let mut message = wire::unpack(&packed).expect("what was packed unpacks");
        result(&mut message).into_iter().for_each(|data| *data = shared.clone());
        self.net.queue.push_back((to, Delivery::Message(message), self.net.hops + 1));
    }

    pub(super) fn close_link(&mut self, from: End) {
        if let Some(to) = self.net.links.remove(&from) {
            self.net.links.remove(&to);
            self.net.push(to, Delivery::Closed(LinkEnd::Closed("it closed the connection".into())));
        }
    }

    pub(super) fn close_all(&mut self, actor: Actor) {
        let own = self.net.links.range((actor, LinkId(0))..=(actor, LinkId(u64::MAX)));
        for end in own.map(|(&end, _)| end).collect::<Vec<_>>() {
            self.close_link(end);
        }
    }
}

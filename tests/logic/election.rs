//! Pools that start on several hosts at about the same time agree on one leader.

use crate::seeded;
use proptest::prelude::*;
use slurm_brood::engine::pool::{Action, Event, Home, Pool, PoolSetup};
use slurm_brood::model::{Key, Time};
use slurm_brood::wire::link::{LinkId, Message};
use slurm_brood::wire::pool::{Entry, FromPool, ToPool};
use std::collections::BTreeMap;
use std::net::Ipv4Addr;

/// Each pool has one caller.
const CALLER: LinkId = LinkId(1000);

/// A pool's port is its index.
type End = (usize, LinkId);

enum Pending {
    Start,
    Survey,
    Event(Box<Event>),
}

#[derive(Default)]
struct Hosts {
    pools: BTreeMap<usize, (Pool, Key)>,
    links: BTreeMap<End, End>,
    last_link: u64,
    pending: Vec<(End, Pending)>,
    /// Where each caller has been sent.
    leaders: BTreeMap<usize, usize>,
}

impl Hosts {
    fn post(&mut self, end: End, event: Event) {
        self.pending.push((end, Pending::Event(Box::new(event))));
    }

    /// Takes the oldest of what is pending for one end.
    fn step(&mut self, choice: usize, keys: &[u8]) {
        let end @ (host, _) = self.pending[choice % self.pending.len()].0;
        let first = self.pending.iter().position(|(other, _)| *other == end).unwrap();
        match self.pending.remove(first).1 {
            Pending::Start => {
                let (key, home, origin) = (Key([keys[host]; 32]), Home::Job, Default::default());
                let setup = PoolSetup {
                    job: 7,
                    port: host as u16,
                    key,
                    home,
                    follows_a_run: false,
                    origin,
                };
                self.pools.insert(host, (Pool::new(setup), key));
                let entry = Box::new(Entry { is_active: true, ..Entry::default() });
                self.post((host, CALLER), heard(CALLER, Message::ToPool(ToPool::Enter(entry))));
            }
            Pending::Survey => {
                let contact = |(&port, &(_, key))| ((Ipv4Addr::LOCALHOST, port as u16).into(), key);
                let rivals = self.pools.iter().map(contact).collect();
                self.post(end, Event::Surveyed { rivals, hubs: Vec::new() });
            }
            Pending::Event(event) => {
                self.pools.get_mut(&host).unwrap().0.advance(Time::ZERO, [*event]);
                while let Some(action) = self.pools.get_mut(&host).unwrap().0.next_action() {
                    self.act(host, action);
                }
            }
        }
    }

    fn act(&mut self, host: usize, action: Action) {
        match action {
            Action::Send(CALLER, Message::FromPool(FromPool::Welcome { .. })) => {
                self.leaders.insert(host, host);
            }
            Action::Send(CALLER, Message::FromPool(FromPool::Refer(Some((address, _))))) => {
                self.leaders.insert(host, address.port().into());
            }
            Action::Send(link, message) => {
                if let Some(&to) = self.links.get(&(host, link)) {
                    self.post(to, heard(to.1, message));
                }
            }
            Action::Dial(link, (address, _)) => {
                self.last_link += 1;
                let accepted = (address.port().into(), LinkId(CALLER.0 + self.last_link));
                self.links.extend([((host, link), accepted), (accepted, (host, link))]);
            }
            Action::Close(link) => {
                if let Some(to) = self.links.remove(&(host, link)) {
                    self.links.remove(&to);
                    self.post(to, Event::Closed(to.1));
                }
            }
            Action::Survey => self.pending.push(((host, LinkId(u64::MAX)), Pending::Survey)),
            other => panic!("{other:?}"),
        }
    }
}

fn heard(link: LinkId, message: Message) -> Event {
    Event::Message(link, Ipv4Addr::LOCALHOST.into(), message)
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn all_callers_are_sent_to_one_pool(
        keys in (2..=5u8).prop_flat_map(|count| Just(Vec::from_iter(0..count)).prop_shuffle()),
        choices in prop::collection::vec(any::<usize>(), 400),
    ) {
        let mut hosts = Hosts::default();
        hosts.pending.extend((0..keys.len()).map(|host| ((host, CALLER), Pending::Start)));
        for choice in choices {
            if !hosts.pending.is_empty() {
                hosts.step(choice, &keys);
            }
        }
        let leaders = Vec::from_iter(hosts.leaders.into_values());
        prop_assert_eq!(&leaders, &vec![leaders[0]; keys.len()]);
    }
}

//! Hands each event and each deadline to the parts of the hub that it concerns.

mod clients;
mod endings;
mod hubs;
mod launcher;
mod nodes;
mod requests;
mod signals;
mod survivors;

use super::account::Account;
use super::addresses::Addresses;
use super::collectives::Collectives;
use super::context::{Context, Requester, Timer};
use super::diagnosis::KILLED;
use super::directory::Directory;
use super::failures::Failures;
use super::inquests::Inquests;
use super::job::Job;
use super::mesh::{Deferred, Mesh};
use super::orders::Orders;
use super::roll_calls::RollCalls;
use super::spawns::{Rules, Spawns};
use super::symptom::Symptom;
use super::world::{Description, World};
use super::worlds::Worlds;
use super::{Action, Event, Setup};
use crate::engine::launch::LaunchEnd;
use crate::engine::placement::Slots;
use crate::model::{Exit, Key, Layout, Proc, Settings, Time, Trace, WorldId, WorldInfo};
use crate::wire::link::{self, Down, LinkEnd, LinkId, Message, Up};
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

pub struct Hub {
    key: Key,
    settings: Settings,
    cx: Context,
    job: Job,
    slots: Slots,
    addresses: Addresses,
    worlds: Worlds,
    spawns: Spawns<Requester>,
    roll_calls: RollCalls,
    mesh: Mesh,
    directory: Directory,
    collectives: Collectives,
    failures: Failures,
    inquests: Inquests,
    account: Account,
    orders: Orders,
    /// The events of each node that has come before its world was reported, with that world.
    early: BTreeMap<LinkId, (WorldId, Vec<Event>)>,
    finished: bool,
}

impl Hub {
    pub fn new(setup: Setup) -> Self {
        let Setup { id, layout, description, slots, descriptors, settings, key } = setup;
        let description = Description { on_failure: settings.on_failure, ..description };
        let rules = Rules {
            timeout: Some(settings.spawn_timeout),
            oversubscribe: settings.oversubscribe,
            trace: settings.trace != Trace::Off,
            on_failure: settings.on_failure,
            descriptors,
        };
        let mut hub = Self {
            key,
            cx: Context::default(),
            job: Job::default(),
            slots,
            addresses: Addresses::default(),
            worlds: Worlds::new(id),
            spawns: Spawns::new(rules),
            roll_calls: RollCalls::default(),
            mesh: Mesh::new(id),
            directory: Directory::default(),
            collectives: Collectives::default(),
            failures: Failures::default(),
            inquests: Inquests::default(),
            account: Account::default(),
            orders: Orders::new(settings.suspend_grace),
            early: BTreeMap::new(),
            finished: false,
            settings,
        };
        hub.add_world(id, layout, description);
        hub
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.cx.next_action()
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.cx.timers.next_deadline()
    }

    /// Takes a batch of events, which may be empty, and does all that is due at `now`.
    pub fn advance(&mut self, now: Time, events: impl IntoIterator<Item = Event>) {
        self.cx.timers.set_now(now);
        for event in events {
            self.handle(event);
        }
        self.update_pause();
        while let Some(timer) = self.cx.timers.expire() {
            self.expired(timer);
            self.take_spawn_outcomes();
        }
        self.admit_early_nodes();
        self.serve_deferred();
        self.end_worlds();
        self.advance_orders();
        self.advance_spawns();
        // A spawn that has just failed may have been all that kept its parent on the books.
        self.end_worlds();
        self.advance_orders();
        self.update_pause();
        self.account.flush(&mut self.cx, &self.job, self.worlds.root().job);
        let idle = self.worlds.iter().len() == 0 && self.spawns.is_empty();
        if idle && self.account.is_flushed() && !self.finished {
            self.finished = true;
            self.cx.act(Action::Finish(self.account.summary()));
        }
    }

    fn handle(&mut self, event: Event) {
        let Some(event) = self.unless_early(event) else { return };
        match event {
            Event::Message(link, address, message) => self.message(link, address, message),
            Event::Closed(link, end) => self.link_closed(link, &end),
            Event::Launcher(report) => self.launcher_reports(report),
            Event::RootEnded { wait } => {
                if let Some(root) = self.worlds.get_mut(self.worlds.root()) {
                    root.launch_ended(&mut self.cx, LaunchEnd::quiet(Exit::Code(0)));
                }
                if let Some(wait) = wait {
                    self.cx.timers.set(Timer::Wait, wait);
                }
            }
            Event::Interrupted(reason, status) => self.kill_family(reason, status),
            Event::Signalled(signal) => self.signalled(signal),
            Event::Refused(reason) => {
                for id in self.worlds.select(|world| !world.roster().all_have_joined()) {
                    self.note(id, Symptom::Failed(reason.clone()));
                }
            }
        }
        self.take_spawn_outcomes();
    }

    fn message(&mut self, link: LinkId, address: IpAddr, message: Message) {
        match message {
            Message::Up(news) => self.node_reports(link, address, news),
            Message::Gather { what, part, .. } => self.node_gathered(link, &what, part),
            Message::Ask { sequence, rank, request } => {
                if let Some(node) = self.worlds.node_at(link) {
                    let proc = Proc { world: node.world, rank };
                    self.asked(Requester { link, sequence, proc }, request);
                }
            }
            Message::Locate(node) => self.locate(link, node),
            Message::Located(node, place) => self.mesh.located(&mut self.cx, address, node, place),
            Message::Mesh(message) => self.hub_reports(link, message),
            Message::Query(query) => self.query(link, query),
            _ => self.cx.act(Action::Log("ignored a message that is not for a hub".into())),
        }
    }

    fn link_closed(&mut self, link: LinkId, end: &LinkEnd) {
        self.node_closed(link, end);
        self.hub_closed(link);
        self.roll_calls.link_closed(&mut self.cx, link);
        self.orders.link_closed(&mut self.cx, link);
    }

    fn expired(&mut self, timer: Timer) {
        let cx = &mut self.cx;
        match timer {
            Timer::Join(id) => self.nodes_are_late(id),
            Timer::Kill(id) => {
                // The user must have read the cause before `srun` is abandoned.
                cx.timers.cancel(Timer::JobAnswer);
                self.inquests.review(cx, &self.worlds, &mut self.account);
                self.account.flush(cx, &self.job, id.job);
                if let Some(world) = self.worlds.get_mut(id) {
                    world.escalate(cx, self.account.status().unwrap_or(1));
                }
            }
            Timer::Linger(id) => self.stop_listening(id),
            Timer::Vanished(id) => self.outlived_its_server(id),
            Timer::Remains(id) if self.worlds.get(id).is_some_and(World::is_live) => {
                self.kill(id, None)
            }
            Timer::Spawn(id) => self.spawns.expire(cx, &mut self.slots, id),
            Timer::Stage(id) => {
                self.spawns.stage_is_overdue(cx, (&mut self.job, &mut self.slots), id);
            }
            Timer::RollCall(number) => self.roll_calls.end(cx, number),
            Timer::Lookup(number) => self.directory.expire(cx, number),
            Timer::Search => self.mesh.defer(Deferred::Lookups),
            Timer::JobCheck => self.job.ask(cx),
            Timer::Wait => {
                let reason = "spawned steps outlasted srun --wait, and are terminated";
                self.kill_family(reason.into(), KILLED);
            }
            // Their parts see that they no longer run.
            Timer::Pongs
            | Timer::Remains(_)
            | Timer::Order(_)
            | Timer::Patience(_)
            | Timer::Inquest(_)
            | Timer::Reaction(_)
            | Timer::Interrupt
            | Timer::JobAnswer => {}
        }
    }

    /// The launcher and a world's nodes report on different roads, so a node may come first.
    fn unless_early(&mut self, event: Event) -> Option<Event> {
        let (Event::Message(link, ..) | Event::Closed(link, _)) = event else { return Some(event) };
        if let Event::Message(
            _,
            _,
            Message::Up(Up::Join { proc: Proc { world, .. }, .. } | Up::Unserved { world, .. }),
        ) = event
            && self.may_be_announced(world)
        {
            self.early.entry(link).or_insert((world, Vec::new()));
        }
        match self.early.get_mut(&link) {
            Some((_, events)) => events.push(event),
            None => return Some(event),
        }
        None
    }

    fn may_be_announced(&self, id: WorldId) -> bool {
        self.worlds.get(id).is_none() && self.spawns.launching_parents().next().is_some()
    }

    fn admit_early_nodes(&mut self) {
        for (link, (world, events)) in std::mem::take(&mut self.early) {
            if self.may_be_announced(world) {
                self.early.insert(link, (world, events));
            } else {
                events.into_iter().for_each(|event| self.handle(event));
            }
        }
    }

    fn add_world(&mut self, id: WorldId, layout: Layout, description: Description) {
        let info = Arc::new(WorldInfo { id, layout, key: self.key });
        self.mesh.tell_all(&mut self.cx, &link::Mesh::World(info.clone()));
        self.worlds.add(World::new(info, description, &mut self.slots, self.cx.now()));
    }

    /// Users' deadlines stand still, on every node, while any part of the family is suspended.
    fn update_pause(&mut self) {
        let paused = self.job.is_suspended() || self.worlds.iter().any(World::is_paused);
        if paused != self.cx.timers.is_paused() {
            self.cx.timers.set_paused(paused);
            for link in self.worlds.links() {
                self.cx.tell_node(link, Down::Pause(paused));
            }
        }
    }
}

//! Hands each event, post and deadline to the parts of the hub that it concerns.

mod clients;
mod debugging;
mod endings;
mod launcher;
mod nodes;
mod pool;

use super::context::{Context, Post, Requester, Timer};
use super::death_checks::DeathChecks;
use super::early::Early;
use super::exchange::Exchange;
use super::failures::Failures;
use super::job::Job;
use super::log::{Entry, Log};
use super::orders::Orders;
use super::report::KILLED;
use super::sharing::Sharing;
use super::signals::{Signals, Verdict};
use super::spawns::{Caller, Rules, Spawns};
use super::stacks::Occasion;
use super::symptom::Symptom;
use super::world::World;
use super::worlds::Worlds;
use super::{Action, Event, First, HubSetup, Summary};
use crate::engine::launch::LaunchEnd;
use crate::engine::placement::Slots;
use crate::model::{Exit, Key, LOCAL_JOB, Proc, Request, Settings, Time, Trace};
use crate::wire::link::{Down, LinkEnd, LinkId, Message};
use std::net::IpAddr;

pub struct Hub {
    key: Key,
    settings: Settings,
    cx: Context,
    job: Job,
    slots: Slots,
    worlds: Worlds,
    spawns: Spawns,
    sharing: Sharing,
    death_checks: DeathChecks,
    early: Early,
    exchange: Exchange,
    failures: Failures,
    log: Log,
    signals: Signals,
    orders: Orders,
    /// Whether the user has been shown the stacks unasked.
    has_read_stacks: bool,
    /// Whether a request waits in the queue for slots.
    is_queued: bool,
}

impl Hub {
    pub fn new(HubSetup { id, first, slots, descriptors, settings, key }: HubSetup) -> Self {
        let rules = Rules {
            timeout: settings.spawn_timeout,
            oversubscribe: settings.oversubscribe,
            is_local: id.job == LOCAL_JOB,
            trace: settings.trace != Trace::Off,
            on_failure: settings.on_failure,
            descriptors,
        };
        let mut hub = Self {
            key,
            cx: Context::default(),
            job: Job::default(),
            slots,
            worlds: Worlds::new(id),
            spawns: Spawns::new(rules),
            sharing: Sharing::default(),
            death_checks: DeathChecks::default(),
            early: Early::default(),
            exchange: Exchange::new(id),
            failures: Failures::default(),
            log: Log::default(),
            signals: Signals::new(settings.grace.own),
            orders: Orders::new(settings.suspend_grace),
            has_read_stacks: false,
            is_queued: false,
            settings,
        };
        match first {
            First::Launched(layout, description) => hub.adopt(layout, *description),
            First::Spawn { request, demands, placement, home } => {
                hub.spawns.submit(
                    &mut hub.cx,
                    Caller::User(home),
                    request,
                    Some(demands),
                    *placement,
                );
            }
        }
        hub.advance(Time::ZERO, []);
        hub
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.cx.next_action()
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.cx.timers.next_deadline()
    }

    /// Takes a batch of events, which may be empty, and does all that is due at `now`. What follows
    /// from an event comes before the next, and events come before deadlines.
    pub fn advance(&mut self, now: Time, events: impl IntoIterator<Item = Event>) {
        self.cx.timers.set_now(now);
        let mut events = events.into_iter();
        loop {
            if let Some(post) = self.cx.next_post().or_else(|| events.next().map(Post::Event)) {
                self.follow(post);
                continue;
            }
            self.update_pause();
            if let Some(timer) = self.cx.timers.expire() {
                self.expired(timer);
            } else if !self.review() {
                return;
            }
        }
    }

    /// How the family has ended, once nothing is left to do.
    pub fn summary(&self) -> Option<Summary> {
        let is_over =
            self.worlds.iter().len() == 0 && self.spawns.is_empty() && self.log.is_closed();
        is_over.then(|| Summary {
            status: self.log.tally().status(),
            unless_killed: self.log.unless_killed.clone(),
            output_time: self.signals.output_time(&self.cx),
        })
    }

    /// Asks each part in turn what the state now calls for, up to the first that posts something.
    /// False if none does.
    fn review(&mut self) -> bool {
        let parts: [fn(&mut Self); 8] = [
            |hub| hub.early.advance(&mut hub.cx, (&hub.worlds, &hub.spawns), &mut hub.sharing),
            |hub| hub.exchange.advance(&mut hub.cx, &mut hub.worlds),
            |hub| hub.signals.advance(&mut hub.cx, &mut hub.worlds),
            Self::review_failures,
            Self::review_worlds,
            Self::review_orders,
            Self::review_spawns,
            Self::review_sharing,
        ];
        self.sharing.begin_review();
        for review in parts {
            review(self);
            if self.cx.has_posts() {
                return true;
            }
        }
        self.update_pause();
        false
    }

    fn follow(&mut self, post: Post) {
        let (cx, worlds) = (&mut self.cx, &mut self.worlds);
        match post {
            Post::Event(event) => {
                if let Some(event) = self.early.admit(event, (worlds, &self.spawns), &self.sharing)
                {
                    self.handle(event);
                }
            }
            Post::Created(created) => self.add_world(*created),
            Post::Started(id, answer) => self.world_started(id, answer),
            Post::SpawnFailed(answer, why, id) => self.spawn_failed(answer, why, id),
            Post::Symptom(case) => self.note(*case),
            Post::NotStarted(id, killing) => self.fail_start(id, killing),
            Post::Kill(killing) => self.kill_all(killing),
            Post::PeerFailed(id, reason, status) => self.fail_with_peer(id, &reason, status),
            Post::PeerLost(id, peers) => self.exchange.lose(cx, worlds, id, &peers),
            Post::Deaths(deaths, audience) => self.exchange.announce(cx, worlds, deaths, audience),
            Post::Through(id) => self.exchange.disconnect(cx, worlds, id),
            Post::HeardOut(id) => self.review_outcome(id),
            Post::Over(id) => self.conclude(id),
            Post::Afresh(id) => self.restart(id),
        }
    }

    fn handle(&mut self, event: Event) {
        let (cx, worlds) = (&mut self.cx, &mut self.worlds);
        match event {
            Event::Message(link, address, message) => self.message(link, address, message),
            Event::Closed(link, end) => self.link_closed(link, &end),
            Event::Launcher(report) => self.launcher_reports(report),
            Event::RootEnded { wait } => {
                self.launch_ended(self.worlds.root(), LaunchEnd::quiet(Exit::Code(0)));
                wait.inspect(|&wait| self.cx.timers.set(Timer::Wait, wait));
            }
            Event::Signalled(signal) => {
                let verdict = self.signals.take(cx, (worlds, &mut self.job), signal);
                verdict.into_iter().for_each(|verdict| self.kill_family(verdict));
            }
            Event::Suspend(signal) => self.signals.suspend(cx, worlds, signal),
            Event::Resume => self.signals.resume(cx, worlds),
            Event::TimedOut => self.read_stacks(Occasion::Timeout),
            Event::TimeIsShort if self.job.ending().is_some() => {}
            Event::TimeIsShort => self.read_stacks(Occasion::TimeLimit),
            Event::Refused(reason) => {
                for id in worlds.select(|world| !world.roster().all_have_joined()) {
                    Symptom::Failed(reason.clone()).post(cx, worlds, id);
                }
            }
        }
    }

    fn message(&mut self, link: LinkId, address: IpAddr, message: Message) {
        let (cx, worlds) = (&mut self.cx, &mut self.worlds);
        match message {
            Message::Up(news) => self.node_reports(link, address, news),
            Message::Gather { what, part, restarts, .. } => {
                // The part of a program that has died must not count for the next. Its node drops
                // the request when it starts afresh.
                let world = worlds.node_at(link).and_then(|node| worlds.get(node.world));
                if world.is_some_and(|world| restarts >= world.restarts()) {
                    self.exchange.gather(cx, worlds, &what, (link, part))
                }
            }
            Message::Ask { sequence, rank, request } => {
                let Some(node) = worlds.node_at(link) else { return };
                let requester =
                    Requester { link, sequence, proc: Proc { world: node.world, rank } };
                match request {
                    Request::Spawn(request) => self.spawn(requester, request),
                    request => self.exchange.ask(cx, worlds, requester, request),
                }
            }
            Message::Locate(node) => self.exchange.locate(cx, worlds, link, node),
            Message::Located(node, place) => self.exchange.mesh.located(cx, address, node, place),
            Message::Mesh(message) => self.exchange.hub_reports(cx, worlds, link, message),
            Message::Query(query) => self.query((link, address), query),
            _ => cx.act(Action::Log("ignored a message that is not for a hub".into())),
        }
    }

    fn link_closed(&mut self, link: LinkId, end: &LinkEnd) {
        self.server_left(link, end);
        self.exchange.link_closed(&mut self.cx, &mut self.worlds, link);
        self.death_checks.link_closed(&mut self.cx, link);
        self.orders.link_closed(&mut self.cx, link);
    }

    fn expired(&mut self, timer: Timer) {
        let (cx, worlds, slots) = (&mut self.cx, &mut self.worlds, &mut self.slots);
        match timer {
            Timer::Spawn(id) => self.spawns.expire(cx, slots, id),
            Timer::LongWait(id) => self.spawns.tell_of_wait(cx, id),
            Timer::SlowLaunch(_) | Timer::JobCheck => self.job.ask(cx),
            Timer::Recheck(id) => self.spawns.finish_check(cx, (&self.job, slots), id),
            Timer::Stop(id) => self.spawns.stop_harder(cx, id),
            Timer::DeathCheck(number) => self.death_checks.end(cx, number),
            Timer::Start(id) => _ = worlds.get_mut(id).map(|world| world.start_is_late(cx)),
            Timer::Join(id) => self.nodes_are_late(id),
            Timer::Cancel(id) => _ = worlds.get_mut(id).map(|world| world.cancel(cx)),
            Timer::GiveUp(id) => {
                // The user must have read the cause before `srun` is abandoned.
                self.log.close_all(cx, worlds, &self.job);
                let status = self.log.tally().first_or_failure();
                if let Some(world) = worlds.get_mut(id) {
                    world.give_up(cx, status)
                }
            }
            Timer::Linger(id) => self.stop_listening(id),
            Timer::Vanished(id) => self.outlived_its_server(id),
            Timer::Remains(id) if worlds.get(id).is_some_and(World::is_live) => self.kill(id, None),
            Timer::Held(signal) => {
                let verdict = self.signals.release(cx, (worlds, &self.job), signal);
                verdict.into_iter().for_each(|verdict| self.kill_family(verdict));
            }
            Timer::Grace => {
                let Some(line) = self.signals.end_grace(worlds, &self.job) else { return };
                self.log.add(Entry::GraceEnded);
                self.kill_family(Verdict(line, KILLED));
            }
            Timer::Wait => {
                let reason = "spawned steps outlasted srun --wait, and are terminated";
                self.kill_family(Verdict(reason.into(), KILLED));
            }
            Timer::Lookup(number) => self.exchange.directory.expire(cx, number),
            Timer::Search => self.exchange.search(&self.worlds),
            // Their parts see that they no longer run.
            Timer::Slots(_)
            | Timer::Remains(_)
            | Timer::Patience(_)
            | Timer::Reports(_)
            | Timer::Reaction(_)
            | Timer::Echo(_)
            | Timer::Interrupt
            | Timer::Signalled
            | Timer::Pongs
            | Timer::Release
            | Timer::Order(_)
            | Timer::JobAnswer => {}
        }
    }

    /// Users' deadlines stand still, on every node, while any part of the family is suspended
    /// or queued.
    fn update_pause(&mut self) {
        if self.spawns.are_queued() != self.is_queued {
            self.is_queued = !self.is_queued;
            self.cx.act(Action::Queued(self.is_queued));
        }
        let paused =
            self.is_queued || self.job.is_suspended() || self.worlds.iter().any(World::is_paused);
        if paused != self.cx.timers.is_paused() {
            self.cx.timers.set_paused(paused);
            for link in self.worlds.links() {
                self.cx.tell_node(link, Down::Pause(paused));
            }
        }
    }
}

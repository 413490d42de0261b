//! The fork launcher's thread. It carries messages between the keepers' links and the [`Forks`],
//! which decide what they mean. The links have a port and a key of their own, since under `brood
//! run` there is no hub until the keepers have told the number of their step.

use super::relay::Relay;
use super::start::Srun;
use super::starts::{ENDINGS, Nodes, Starts};
use crate::engine::forks::{Action, Event, Forks, Unswept};
use crate::engine::launch::Report;
use crate::launch::pool::{self, Membership};
use crate::launch::{Reporter, no_thread};
use crate::model::WorldId;
use crate::net::session::Role;
use crate::net::{LinkEvent, Links, ports};
use crate::os::events::{Clock, Mailbox};
use crate::os::worker::Worker;
use crate::os::{self, own, signal};
use crate::wire::keeper::{FromKeeper, Hello, Invitation, ToKeeper};
use crate::wire::link::{LinkId, Message};
use crate::wire::pool::{Assignment, Circumstances};
use crossbeam_channel::{Receiver, Sender};
use mio::{Events, Poll, Token};
use std::collections::HashSet;
use std::io;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

const POSTED: Token = Token(Links::FREE_TOKENS);

#[derive(Clone)]
pub struct ForkSetup {
    /// Absent outside a job.
    pub srun: Option<Srun>,
    /// The `brood` executable, as the nodes see it.
    pub executable: PathBuf,
    pub ports: RangeInclusive<u16>,
    /// The soft limit on open files that the user has set.
    pub descriptor_limit: Option<u64>,
    /// The pool that forks the keepers, if they are shared, and what they have of the run.
    pub pool: Option<(Membership, Circumstances)>,
}

enum Post {
    Event(Event),
    ReportTo(Reporter),
    Send(LinkId, ToKeeper),
    Finish,
}

pub struct Handle {
    mailbox: Mailbox<Post>,
    gathered: Receiver<Result<Vec<Hello>, String>>,
    thread: JoinHandle<Worker>,
}

struct Driver {
    setup: ForkSetup,
    forks: Forks,
    poll: Poll,
    net: Links,
    invitation: Invitation,
    inbox: Receiver<Post>,
    report: Option<Reporter>,
    gathered: Sender<Result<Vec<Hello>, String>>,
    starts: Starts,
    /// The starts whose keepers the pool has forked, and has yet to report as ended.
    forked: HashSet<u32>,
    relay: Relay,
}

impl Handle {
    pub fn start(setup: ForkSetup) -> io::Result<Self> {
        let (poll, key) = (Poll::new()?, os::random_key()?);
        let (mailbox, inbox) = Mailbox::new(poll.registry(), POSTED)?;
        let mut net = Links::new(poll.registry(), key, Role::Visitor)?;
        // No one has to look for this port, so any will do.
        let anywhere = WorldId::of_step(std::process::id(), u32::MAX);
        net.listen(ports::listen_for(anywhere, setup.ports.clone())?)?;
        let proctrack = setup.srun.as_ref().map(|srun| srun.proctrack);
        let invitation =
            Invitation { port: net.port(), key, start: 0, proctrack, is_from_pool: false };
        let (sender, gathered) = crossbeam_channel::unbounded();
        let (orders, exits) = (mailbox.clone(), mailbox.clone());
        let tell =
            move |start, hosts, end| exits.post(Post::Event(Event::Exited { start, hosts, end }));
        let tell = Arc::new(tell);
        setup.pool.as_ref().inspect(|(pool, _)| pool.tell_exits_to(tell.clone()));
        let mut driver = Driver {
            invitation,
            forks: if setup.pool.is_some() { Forks::on_demand() } else { Forks::default() },
            report: None,
            gathered: sender,
            starts: Starts::new(setup.clone(), tell),
            forked: HashSet::new(),
            relay: Relay::new(move |link, order| orders.post(Post::Send(link, order))),
            setup,
            poll,
            net,
            inbox,
        };
        let serve = move || {
            own::prefer_short_turns();
            // The hub would wait for ever for its worlds. They all end when the links close.
            if let Err(error) = os::guard(Err(io::Error::other("it panicked")), || driver.serve()) {
                os::say(&format!(
                    "the fork launcher has failed: {}",
                    os::describe_shortage(&error)
                ));
                own::exit_now(1);
            }
            driver.finish()
        };
        let thread = signal::spawn_thread("brood keepers", serve)?;
        Ok(Self { mailbox, gathered, thread })
    }

    pub fn post(&self, event: Event) {
        self.mailbox.post(Post::Event(event));
    }

    pub fn report_to(&self, report: Reporter) {
        self.mailbox.post(Post::ReportTo(report));
    }

    /// After [`Event::Gather`], waits for the keepers that it has asked for.
    pub fn gathered(&self, time: Duration) -> Result<Vec<Hello>, String> {
        pool::await_keepers(&self.gathered, time)
    }

    /// Ends the keepers and waits for their step. Gives what has yet to write their output.
    pub fn finish(self) -> Option<Worker> {
        self.mailbox.post(Post::Finish);
        self.thread.join().ok()
    }
}

impl Driver {
    fn serve(&mut self) -> io::Result<()> {
        let (mut clock, mut ready) = (Clock::default(), Events::with_capacity(1024));
        loop {
            let deadlines = [self.forks.next_deadline(), self.net.next_deadline()];
            let now =
                clock.wait(&mut self.poll, &mut ready, deadlines.into_iter().flatten().min())?;
            self.net.tick(now);
            ready.iter().filter(|event| event.token() != POSTED).for_each(|e| self.net.ready(e));
            let news = self.net.take_news();
            let mut events: Vec<_> = news.into_iter().filter_map(|n| self.interpret(n)).collect();
            while let Ok(post) = self.inbox.try_recv() {
                match post {
                    Post::Event(event) => events.extend([self.note_exit(event)]),
                    Post::ReportTo(report) => self.report = Some(report),
                    Post::Send(link, order) => self.net.send(link, &Message::ToKeeper(order)),
                    Post::Finish => {
                        events.retain(|event| !matches!(event, Event::Start(_)));
                        self.forks.advance(now, events);
                        return Ok(());
                    }
                }
            }
            self.forks.advance(now, events);
            while let Some(action) = self.forks.next_action() {
                self.act(action);
            }
            self.net.flush();
        }
    }

    fn note_exit(&mut self, event: Event) -> Event {
        if let Event::Exited { start, hosts: None, .. } = &event {
            self.starts.forget(*start);
            self.forked.remove(start);
        }
        event
    }

    fn interpret(&mut self, news: LinkEvent) -> Option<Event> {
        match news {
            LinkEvent::Message(link, _, Message::FromKeeper(news)) => {
                if let (FromKeeper::Hello(hello), Some((pool, _))) = (&news, &self.setup.pool) {
                    self.forked.extend(pool.is_open(hello.start).then_some(hello.start));
                }
                return Some(Event::Message(link, self.relay.take(link, news)?));
            }
            LinkEvent::Closed(link, end) => {
                self.relay.stop_feeding(link);
                return Some(Event::Closed(link, end));
            }
            LinkEvent::KeyRequest(link, _) => self.net.turn_away(link, None),
            LinkEvent::Message(..) | LinkEvent::OtherVersion(..) => {}
        }
        None
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Send(link, order) => {
                self.relay.note(link, &order);
                self.net.send(link, &Message::ToKeeper(order));
            }
            Action::Launch { start, component, hosts } => self.launch(start, (component, hosts)),
            Action::Withdraw(start) => self.starts.withdraw(start),
            Action::Report(report) => _ = self.report.as_ref().map(|tell| tell(report)),
            Action::Gathered(keepers) => _ = self.gathered.send(keepers),
            Action::FeedInput(readers, world) => {
                if let Err(error) = self.relay.feed(readers) {
                    self.act(Action::Report(Report::Failed { world, reason: no_thread(&error) }));
                }
            }
        }
    }

    fn launch(&mut self, start: u32, (component, hosts): Nodes) {
        let invitation = Invitation { start, ..self.invitation };
        let Some((pool, circumstances)) = self.setup.pool.clone() else {
            return self.starts.launch_keepers(invitation, None, (component, hosts));
        };
        let assignment = Assignment { invitation, launcher: None, circumstances };
        pool.fork(component, hosts.unwrap_or_default(), Box::new(assignment));
    }

    fn finish(mut self) -> Worker {
        self.net.close_all();
        self.await_starts();
        // Nothing of root's removes the files of a node server that was killed with its keeper.
        let Unswept { hosts, worlds } = self.forks.unswept().clone();
        for (start, (component, hosts)) in (0..).zip(hosts) {
            let words = ["sweep".into()].into_iter().chain(worlds.iter().map(|id| id.namespace()));
            let nodes = (component, Some(hosts.into_iter().collect()));
            self.starts.launch(Invitation { start, ..self.invitation }, nodes, words.collect());
        }
        self.await_starts();
        self.relay.finish()
    }

    fn await_starts(&mut self) {
        for (signal, time) in ENDINGS {
            self.starts.signal(signal);
            let deadline = Instant::now() + time;
            while !self.starts.have_ended() || !self.forked.is_empty() {
                match self.inbox.recv_deadline(deadline) {
                    Ok(Post::Event(event)) => _ = self.note_exit(event),
                    Ok(_) => {}
                    Err(_) => break,
                }
            }
            // Nothing here can end those.
            self.forked.clear();
        }
    }
}

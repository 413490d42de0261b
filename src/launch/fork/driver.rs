//! The fork launcher's thread. It carries messages between the keepers' links and the [`Forks`],
//! which decide what they mean. The links have a port and a key of their own, since under `brood
//! run` there is no hub until the keepers have told the number of their step.

use super::relay::Relay;
use super::start::{Everywhere, Running, Srun};
use crate::engine::forks::{Action, Event, Forks, Unswept};
use crate::engine::launch::{LaunchEnd, Report};
use crate::launch::{Reporter, no_thread};
use crate::model::{Exit, WorldId};
use crate::net::session::Role;
use crate::net::{LinkEvent, Links, ports};
use crate::os::events::{Clock, Mailbox};
use crate::os::worker::Worker;
use crate::os::{self, own, signal};
use crate::wire::keeper::{Hello, Invitation, ToKeeper};
use crate::wire::link::{LinkId, Message};
use crossbeam_channel::{Receiver, Sender};
use mio::{Events, Poll, Token};
use std::collections::HashMap;
use std::io;

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

const POSTED: Token = Token(Links::FREE_TOKENS);

/// The ways to end the keepers' `srun` once their links are closed, and how long each is given. One
/// that is killed between getting its step and starting it leaves a step that never ends.
const ENDINGS: [(i32, Duration); 3] = [
    (libc::SIGCONT, Duration::from_secs(7)),
    (libc::SIGTERM, Duration::from_secs(8)),
    (libc::SIGKILL, Duration::from_secs(2)),
];

#[derive(Clone)]
pub struct Setup {
    /// Absent outside a job.
    pub srun: Option<Srun>,
    /// The `brood` executable, as the nodes see it.
    pub executable: PathBuf,

    pub ports: RangeInclusive<u16>,
    /// The soft limit on open files that the user has set.
    pub descriptor_limit: Option<u64>,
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
    setup: Setup,
    forks: Forks,
    poll: Poll,
    net: Links,
    invitation: Invitation,
    mailbox: Mailbox<Post>,
    inbox: Receiver<Post>,
    report: Option<Reporter>,
    gathered: Sender<Result<Vec<Hello>, String>>,
    starts: HashMap<u32, Arc<Running>>,
    relay: Relay,
}

impl Handle {
    pub fn start(setup: Setup) -> io::Result<Self> {
        let (poll, key) = (Poll::new()?, os::random_key()?);
        let (mailbox, inbox) = Mailbox::new(poll.registry(), POSTED)?;
        let mut net = Links::new(poll.registry(), key, Role::Visitor)?;
        // No one has to look for this port, so any will do.
        let anywhere = WorldId::of_step(std::process::id(), u32::MAX);
        net.listen(ports::listen_for(anywhere, setup.ports.clone())?)?;
        let proctrack = setup.srun.as_ref().map(|srun| srun.proctrack);
        let invitation = Invitation { port: net.port(), key, start: 0, proctrack };
        let (sender, gathered) = crossbeam_channel::unbounded();
        let orders = mailbox.clone();
        let mut driver = Driver {
            invitation,
            forks: Forks::default(),
            mailbox: mailbox.clone(),
            report: None,
            gathered: sender,
            starts: HashMap::new(),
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
        // In short waits, so that a suspension uses up only one of them.
        let wait = |_| self.gathered.recv_timeout(time.min(Duration::from_secs(1))).ok();
        (0..time.as_secs().max(1)).find_map(wait).unwrap_or_else(|| {
            Err(format!(
                "the keepers did not start within {} s: see `squeue -s`, or raise \
                 BROOD_START_TIMEOUT",
                time.as_secs_f64()
            ))
        })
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
            self.starts.remove(start);
        }
        event
    }

    fn interpret(&mut self, news: LinkEvent) -> Option<Event> {
        match news {
            LinkEvent::Message(link, _, Message::FromKeeper(news)) => {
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
            Action::Launch { start, component, hosts } => {
                self.launch(start, (component, hosts), vec!["keeper".into()]);
            }
            Action::Withdraw(start) => {
                self.starts.get(&start).inspect(|running| running.signal(libc::SIGTERM));
            }
            Action::Report(report) => _ = self.report.as_ref().map(|tell| tell(report)),
            Action::Gathered(keepers) => _ = self.gathered.send(keepers),
            Action::FeedInput(readers, world) => {
                if let Err(error) = self.relay.feed(readers) {
                    self.act(Action::Report(Report::Failed { world, reason: no_thread(&error) }));
                }
            }
        }
    }

    /// Runs `brood` with these arguments on some nodes.
    fn launch(
        &mut self,
        start: u32,
        place: (Option<u32>, Option<Vec<String>>),
        words: Vec<String>,
    ) {
        let (setup, invitation) = (self.setup.clone(), Invitation { start, ..self.invitation });
        let (running, mailbox) = (Arc::new(Running::default()), self.mailbox.clone());
        self.starts.insert(start, running.clone());
        let failed = |error: io::Error| LaunchEnd {
            exit: Exit::Unknown,
            complaints: os::describe_shortage(&error),
        };
        let follow = move || {
            let post = |event| mailbox.post(Post::Event(event));
            let how = (setup.srun.as_ref(), setup.executable.as_path());
            let end = Everywhere::new(how, place, setup.descriptor_limit).map(|mut everywhere| {
                everywhere.command.args(words);
                running.follow(everywhere, invitation, post)
            });
            post(Event::Exited { start, hosts: None, end: end.unwrap_or_else(failed) });
        };
        if let Err(error) = signal::spawn_thread("brood worker", follow) {
            self.mailbox.post(Post::Event(Event::Exited {
                start,
                hosts: None,
                end: LaunchEnd { exit: Exit::Unknown, complaints: no_thread(&error) },
            }));
        }
    }

    fn finish(mut self) -> Worker {
        self.net.close_all();
        self.await_starts();
        // Nothing of root's removes the files of a node server that was killed with its keeper.
        let Unswept { hosts, worlds } = self.forks.unswept().clone();
        for (start, (component, hosts)) in (0..).zip(hosts) {
            let words = ["sweep".into()].into_iter().chain(worlds.iter().map(|id| id.namespace()));
            self.launch(start, (component, Some(hosts.into_iter().collect())), words.collect());
        }
        self.await_starts();
        self.relay.finish()
    }

    fn await_starts(&mut self) {
        for (signal, time) in ENDINGS {
            self.starts.values().for_each(|running| running.signal(signal));
            let deadline = Instant::now() + time;
            while !self.starts.is_empty() {
                match self.inbox.recv_deadline(deadline) {
                    Ok(Post::Event(event)) => _ = self.note_exit(event),
                    Ok(_) => {}
                    Err(_) => break,
                }
            }
        }
    }
}

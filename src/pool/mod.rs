//! The pool, `brood pool`: one process for all the runs of a job, or for those of a user on a host
//! outside any job. The first caller that needs it starts it.
//!
//! Its loop carries messages between the links and the [`Pool`], which decides what they mean.
//! Nothing in the loop blocks.
#![forbid(unsafe_code)]

mod memory;
mod survey;

use crate::engine::pool::{Action, Event, Pool, PoolSetup};
use crate::launch::caller;
use crate::launch::fork::{self, Starts};
use crate::launch::pool::Charter;
use crate::model::{LOCAL_JOB, WorldId};
use crate::net::rendezvous::KeyServer;
use crate::net::session::Role;
use crate::net::visitors::Visitors;
use crate::net::{LinkEvent, Links, ports};
use crate::os::events::{Clock, Mailbox, watch};
use crate::os::process::Process;
use crate::os::{self, fd, own, signal};
use crate::slurm::Site;
use crate::wire::keeper::Invitation;
use crossbeam_channel::Receiver;
use memory::Memory;
use mio::{Events, Poll, Token};
use std::io;
use std::os::unix::net::UnixListener;
use std::sync::Arc;

const POSTED: Token = Token(Links::FREE_TOKENS);
const CALLERS: Token = Token(Links::FREE_TOKENS + 1);
const SCRIPT: Token = Token(Links::FREE_TOKENS + 2);

struct Driver {
    pool: Pool,
    site: Site,
    keys: Arc<KeyServer>,
    poll: Poll,
    net: Links,
    /// For callers on this host, and for those on others. Absent once the pool is leaving.
    doors: Option<(UnixListener, Visitors)>,
    mailbox: Mailbox<Event>,
    inbox: Receiver<Event>,
    starts: Starts,
    memory: Memory,
    _script: Option<Process>,
}

/// Serves until it is no longer needed. Its first caller has made the `socket` for it.
pub fn run(socket: UnixListener, charter: Charter) -> io::Result<()> {
    Driver::new(socket, charter)?.serve()
}

impl Driver {
    fn new(socket: UnixListener, Charter { job, site, home, script }: Charter) -> io::Result<Self> {
        signal::reset_actions();
        os::rlimits::allow_all_time();
        let srun = (job != LOCAL_JOB).then(|| caller::srun(job, site.proctrack, Vec::new()));
        let origin = caller::circumstances(&[]);
        let (descriptor_limit, ports) = (own::descriptor_limit(), site.cluster.ports.clone());
        let executable = std::env::current_exe()?;
        let setup = fork::ForkSetup { srun, executable, ports, descriptor_limit, pool: None };
        own::spread_out();
        own::prefer_short_turns();

        let (poll, key, root) = (Poll::new()?, os::random_key()?, WorldId::of_pool(job));
        let (mailbox, inbox) = Mailbox::new(poll.registry(), POSTED)?;
        let mut net = Links::new(poll.registry(), key, Role::Visitor)?;
        net.listen(ports::listen_for(root, setup.ports.clone())?)?;
        let port = net.port();
        let keys = Arc::new(KeyServer { cluster: site.cluster.clone(), root, key, port });
        let visitors = Visitors::new(keys.clone(), &mailbox)?;
        watch(poll.registry(), &socket, CALLERS)?;
        let script = script.map(Process::open);
        if let Some(pidfd) = script.as_ref().and_then(Process::pidfd) {
            watch(poll.registry(), pidfd, SCRIPT)?;
        }

        let memory = Memory::of(&site.cluster.cluster, job);
        let follows_a_run = job != LOCAL_JOB && memory.recalls_run();
        if follows_a_run {
            // A survey is sure to follow, and this is done while Slurm starts the step.
            let _ = signal::spawn_thread("brood survey", survey::prepare);
        }
        let exits = mailbox.clone();
        let tell = move |start, hosts, end| exits.post(Event::Exited { start, hosts, end });
        Ok(Self {
            pool: Pool::new(PoolSetup { job, port, key, home, follows_a_run, origin }),
            starts: Starts::new(setup, Arc::new(tell)),
            doors: Some((socket, visitors)),
            _script: script,
            site,
            keys,
            poll,
            net,
            mailbox,
            inbox,
            memory,
        })
    }

    fn serve(&mut self) -> io::Result<()> {
        let (mut clock, mut ready) = (Clock::default(), Events::with_capacity(1024));
        while self.doors.is_some() || !self.starts.have_ended() {
            let deadlines =
                [self.pool.next_deadline(), self.net.next_deadline(), self.starts.next_deadline()];
            let deadline = deadlines.into_iter().flatten().min();
            let now = clock.wait(&mut self.poll, &mut ready, deadline)?;
            self.net.tick(now);
            let mut events = Vec::new();
            for event in &ready {
                match event.token() {
                    POSTED => {}
                    CALLERS => self.admit(),
                    SCRIPT => events.push(Event::ScriptEnded),
                    _ => self.net.ready(event),
                }
            }
            self.doors.as_ref().inspect(|(_, visitors)| visitors.send_answers(&mut self.net));
            let news = self.net.take_news();
            events.extend(news.into_iter().filter_map(|news| self.interpret(news)));
            for event in self.inbox.try_iter() {
                if let Event::Exited { start, hosts: None, .. } = event {
                    self.starts.forget(start);
                }
                events.push(event);
            }
            self.pool.advance(now, events);
            while let Some(action) = self.pool.next_action() {
                self.act(action);
            }
            self.net.flush();
            if self.doors.is_none() {
                self.starts.press(now);
            }
        }
        Ok(())
    }

    /// Tells some callers on this host the key, and those of this user the site as well.
    fn admit(&self) {
        let Some((socket, _)) = &self.doors else { return };
        let add = |caller: &_| _ = fd::send_value(caller, &self.site);
        self.keys.answer_local(socket, (self.poll.registry(), CALLERS), add);
    }

    fn interpret(&mut self, news: LinkEvent) -> Option<Event> {
        match (news, &mut self.doors) {
            (LinkEvent::Message(link, address, message), _) => {
                return Some(Event::Message(link, address, message));
            }
            (LinkEvent::Closed(link, _), _) => return Some(Event::Closed(link)),
            (LinkEvent::KeyRequest(link, credential), Some((_, visitors))) => {
                visitors.knocked(&mut self.net, link, credential);
            }
            (LinkEvent::KeyRequest(link, _), None) => self.net.turn_away(link, None),
            // The other end says so.
            (LinkEvent::OtherVersion(..), _) => {}
        }
        None
    }

    fn act(&mut self, action: Action) {
        let KeyServer { root, key, port, .. } = *self.keys;
        match action {
            Action::Send(link, message) => self.net.send(link, &message),
            Action::Dial(link, (address, key)) => self.net.dial(link, address, &key),
            Action::Close(link) => self.net.close(link),
            Action::Survey => {
                let (cluster, mailbox) = (self.site.cluster.clone(), self.mailbox.clone());
                let nothing = || Event::Surveyed { rivals: Vec::new(), hubs: Vec::new() };
                let survey = move || survey::survey(&cluster, root.job, (port, key));
                let report = move || mailbox.post(os::guard(nothing(), survey));
                if signal::spawn_thread("brood survey", report).is_err() {
                    self.mailbox.post(nothing());
                }
            }
            Action::Launch { start, name, component, hosts } => {
                let proctrack = Some(self.site.proctrack);
                let invitation = Invitation { port, key, start, proctrack, is_from_pool: true };
                self.starts.launch_keepers(invitation, Some(name), (component, hosts));
            }
            Action::Withdraw(start) => self.starts.withdraw(start),
            Action::Leave => {
                if self.pool.has_served() {
                    let _ = self.memory.note_run();
                }
                self.doors = None;
            }
        }
    }
}

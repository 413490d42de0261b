//! The hub: a thread in the `srun` of a family's first step.
//!
//! Its loop carries messages between the links and the [`Family`], which decides what they mean.
//! Whatever could block, such as the controller, a file or a child `srun`, gets a thread that
//! posts the outcome back. Only munged is called from the loop: a queue before it would have to
//! drop true knocks in a flood of false ones.
#![forbid(unsafe_code)]

mod trace;
mod workers;

use crate::engine::hub::{Action, Event, Family, Origin, Verdict};
use crate::launch::step::plan::Template;
use crate::model::{Proc, SpawnRequest, Time};
use crate::net::rendezvous::KeyServer;
use crate::net::session::Role;
use crate::net::{LinkEvent, Links};
use crate::os::events::{Clock, Mailbox, watch};
use crate::os::process::Process;
use crate::os::{self, fd, own, signal};
use crate::wire::link::VERSION;
use crate::wire::local::Report;
use crossbeam_channel::Receiver;
use mio::{Events, Poll, Token};
use std::collections::HashMap;
use std::io::{self, Read};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

/// The site's say in every spawn: it may change the request, or refuse it with a reason.
pub type Policy = Arc<dyn Fn(&mut SpawnRequest, Proc) -> Result<(), String> + Send + Sync>;

const POSTED: Token = Token(Links::FREE_TOKENS);
const VISITORS: Token = Token(Links::FREE_TOKENS + 1);
const SIGNALS: Token = Token(Links::FREE_TOKENS + 2);

/// How long the last answers may take to leave.
const FAREWELL_TIME: Duration = Duration::from_secs(2);

pub struct Setup {
    pub origin: Origin,
    pub listener: TcpListener,
    pub key_server: KeyServer,
    /// How to launch children, or why that is impossible.
    pub template: Result<Template, String>,
    pub policy: Option<Policy>,
    /// The C program that launched this step, if one did.
    pub launcher: Option<UnixStream>,
}

/// `srun`'s hold on its hub.
pub struct Handle {
    mailbox: Mailbox<Event>,
    signals: UnixStream,
    thread: JoinHandle<Verdict>,
}

struct Hub {
    poll: Poll,
    clock: Clock,
    net: Links,
    family: Family,
    key_server: KeyServer,
    visitors: Option<UnixListener>,
    signals: UnixStream,
    mailbox: Mailbox<Event>,
    inbox: Receiver<Event>,
    template: Result<Template, String>,
    policy: Option<Policy>,
    launcher: Option<UnixStream>,
    sruns: HashMap<u64, Arc<Process>>,
    tracer: trace::Tracer,
    verdict: Option<(Verdict, Time)>,
}

pub fn start(setup: Setup) -> io::Result<Handle> {
    let Setup { origin, listener, key_server, template, policy, launcher } = setup;
    let poll = Poll::new()?;
    let (mailbox, inbox) = Mailbox::new(poll.registry(), POSTED)?;
    let (signals, signal_writer) = UnixStream::pair()?;
    signals.set_nonblocking(true)?;
    signal_writer.set_nonblocking(true)?;
    watch(poll.registry(), &signals, SIGNALS)?;
    // If a stranger has taken the name, visitors see whose it is and knock at the port instead.
    let visitors = key_server.listen().ok();
    visitors.as_ref().map(|socket| watch(poll.registry(), socket, VISITORS)).transpose()?;
    let mut hub = Hub {
        net: Links::new(poll.registry(), listener, origin.key, Role::Visitor)?,
        tracer: trace::Tracer::new(&origin.settings.trace)?,
        family: Family::new(origin),
        poll,
        clock: Clock::default(),
        key_server,
        visitors,
        signals,
        mailbox: mailbox.clone(),
        inbox,
        template,
        policy,
        launcher,
        sruns: HashMap::new(),
        verdict: None,
    };
    // If the hub fails, its links close, and the node servers end the ranks that need it.
    let serve = move || {
        own::prefer_short_turns();
        hub.serve().unwrap_or_else(|error| {
            os::say(&format!("the hub has failed: {error}"));
            Verdict::Override(1)
        })
    };
    Ok(Handle {
        mailbox,
        signals: signal_writer,
        thread: signal::spawn_thread("brood hub", serve)?,
    })
}

impl Handle {
    /// Says that the first step has ended, and waits for its descendants: `wait` at most, or until
    /// `srun` is told to end. It would ignore that, having no step of its own left to end.
    pub fn finish(self, wait: Option<Duration>) -> Verdict {
        let ending = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT, libc::SIGALRM];
        let _diversion = signal::Diversion::new(&ending, self.signals.as_fd());
        self.mailbox.post(Event::RootEnded { wait });
        self.thread.join().unwrap_or(Verdict::Override(1))
    }
}

impl Hub {
    fn serve(&mut self) -> io::Result<Verdict> {
        let mut ready = Events::with_capacity(1024);
        loop {
            let farewell = self.verdict.map(|(_, time)| time);
            let deadline = [self.family.next_deadline(), self.net.next_deadline(), farewell];
            self.clock.wait(&mut self.poll, &mut ready, deadline.into_iter().flatten().min())?;
            let now = self.clock.now();
            self.net.tick(now);
            let mut events = Vec::new();
            for event in &ready {
                match event.token() {
                    POSTED => {}
                    VISITORS => self.admit_visitors(),
                    SIGNALS => events.extend(self.take_signal()),
                    _ => self.net.ready(event),
                }
            }
            // After the sockets are read and before their news is handled: a child's step is
            // posted before its tasks start, and so is known by the time that its nodes join.
            events.extend(self.inbox.try_iter());
            for event in &events {
                if let Event::SrunEnded { spawn, .. } = event {
                    self.sruns.remove(spawn);
                }
            }
            let news = self.net.take_news();
            events.extend(news.into_iter().filter_map(|news| self.interpret(news)));
            self.family.advance(now, events);
            while let Some(action) = self.family.next_action() {
                self.act(action, now);
            }
            let flushed = self.net.flush();
            self.tracer.flush();
            if let Some((verdict, _)) = self.verdict.filter(|&(_, time)| flushed || time <= now) {
                return Ok(verdict);
            }
        }
    }

    fn admit_visitors(&self) {
        while let Some(Ok((visitor, _))) = self.visitors.as_ref().map(UnixListener::accept) {
            self.key_server.answer_local(visitor);
        }
    }

    /// SIGALRM is the timer of `srun --wait`, which the family has its own of.
    fn take_signal(&mut self) -> Option<Event> {
        let mut signals = Vec::new();
        let _ = self.signals.read_to_end(&mut signals);
        let signal = signals.into_iter().find(|&signal| i32::from(signal) != libc::SIGALRM)?;
        let reason = format!("srun got signal {signal}, so its spawned steps are terminated");
        Some(Event::Interrupted(reason, 128 + signal))
    }

    fn interpret(&mut self, news: LinkEvent) -> Option<Event> {
        Some(match news {
            LinkEvent::Message(link, address, message) => Event::Message(link, address, message),
            LinkEvent::Closed(link, _) => Event::Closed(link),
            LinkEvent::OtherVersion(address, theirs) => Event::Refused(format!(
                "the node at {address} runs brood {theirs}, and this host {VERSION}: install one \
                 version on all"
            )),
            LinkEvent::KeyRequest(link, credential) => {
                self.net.turn_away(link, self.key_server.answer_knock(&credential).as_deref());
                return None;
            }
        })
    }

    fn act(&mut self, action: Action, now: Time) {
        match action {
            Action::Send(link, message) => self.net.send(link, &message),
            Action::Dial { link, address, key } => self.net.dial(link, address, &key),
            Action::Close(link) => self.net.close(link),
            Action::Prepare { spawn, parent, request } => self.prepare(spawn, parent, *request),
            Action::Launch { spawn, parent, launch } => self.launch(spawn, parent, launch),
            Action::KillSrun { spawn } => {
                _ = self.sruns.get(&spawn).inspect(|srun| srun.signal(libc::SIGKILL))
            }
            Action::Cancel(step) => self.cancel(step),
            Action::Search { known } => self.search(known),
            Action::AskFate => self.ask_fate(),
            Action::Say(line) => os::say(&line),
            Action::Print { text, stdout: true } => _ = fd::write_all(io::stdout(), &text),
            Action::Print { text, stdout: false } => _ = fd::write_all(io::stderr(), &text),
            Action::Trace(note) => self.tracer.write(&note),
            Action::Started(outcome) => {
                if let Some(launcher) = self.launcher.take() {
                    let _ = fd::send_value(launcher, &Report::Started(outcome));
                }
            }
            Action::Finish(verdict) => self.verdict = Some((verdict, now + FAREWELL_TIME)),
            // srun's shepherd process then gives the job back, if that is srun's own.
            Action::Abandon(status) => own::exit_now(status),
        }
    }
}

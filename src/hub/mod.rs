//! The hub: a thread in the `srun` of a family's first step, or in `brood run`.
//!
//! Its loop carries messages between the links, the launcher and the [`Hub`], which decides what
//! they mean. Nothing in the loop blocks.
#![forbid(unsafe_code)]

pub mod debugger;
mod output;
mod queue_time;
mod time_limit;
mod trace;
pub mod unattended;

use crate::engine::hub::spawns::Descriptors;
use crate::engine::hub::{
    self as engine, Action, Event, FinalStatus, Hub, Signal, Source, Summary,
};
use crate::engine::placement::Slots;
use crate::launch::{Backend, Reporter};
use crate::model::{LOCAL_JOB, LauncherKind, Time, limits};
use crate::net::rendezvous::KeyServer;
use crate::net::session::Role;
use crate::net::visitors::Visitors;
use crate::net::{LinkEvent, Links, strangers};
use crate::os::events::{Clock, Mailbox, watch};
use crate::os::{self, fd, output as written, own, procfs, signal};
use crate::wire::link::VERSION;
use crate::wire::local::ChildReport;
use crossbeam_channel::Receiver;
use mio::{Events, Poll, Token};
use output::Output;
use queue_time::QueueTime;
use std::io::{self, Read};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

const POSTED: Token = Token(Links::FREE_TOKENS);
const VISITORS: Token = Token(Links::FREE_TOKENS + 1);
const SIGNALS: Token = Token(Links::FREE_TOKENS + 2);

/// How long the last answers may take to leave.
const FAREWELL_TIME: Duration = Duration::from_secs(2);

/// Descriptors for the hub itself, `srun`'s messages, one launch, and visitors.
const RESERVED_DESCRIPTORS: u64 = 32;

const FAILED: Summary =
    Summary { status: FinalStatus::Override(1), unless_killed: None, output_time: None };

pub struct LoopSetup {
    pub engine: engine::HubSetup,
    pub listener: TcpListener,
    pub key_server: KeyServer,
    /// The C program that launched this step, if one did.
    pub caller: Option<UnixStream>,
}

/// `srun`'s hold on its hub.
pub struct Handle {
    mailbox: Mailbox<Event>,
    signals: UnixStream,
    queue_time: QueueTime,
    thread: JoinHandle<(Summary, Output)>,
}

/// For other threads to tell the hub of events.
pub struct Remote(Mailbox<Event>, QueueTime);

impl Remote {
    /// False once the hub has ended.
    pub fn post(&self, event: Event) -> bool {
        self.0.deliver(event)
    }

    /// How long the family has waited for slots so far.
    pub fn queue_time(&self) -> Duration {
        self.1.read()
    }
}

struct Driver {
    hub: Hub,
    poll: Poll,
    clock: Clock,
    net: Links,
    backend: Backend,
    mailbox: Mailbox<Event>,
    inbox: Receiver<Event>,
    keys: Arc<KeyServer>,
    /// For visitors on this host, and for those on others.
    socket: Option<UnixListener>,
    visitors: Visitors,
    queue_time: QueueTime,
    observe: Box<dyn FnMut(&Event) + Send>,
    signals: UnixStream,
    output: Output,
    caller: Option<UnixStream>,
    /// Once nothing is left to do: the outcome, and when to leave at the latest.
    finish: Option<(Summary, Time)>,
}

/// Raises the limit on open files, and says how many are left for spawned worlds. `srun` and the
/// hub each have a connection to every node of the first one, and the fork launcher to every node
/// of the job.
pub fn spare_descriptors(nodes: u32, launcher: LauncherKind, slots: &Slots) -> Descriptors {
    let limit = own::allow_all_descriptors();
    let open = procfs::descriptors().map_or(0, |open| open.len());
    let (keepers, per_world) = match launcher {
        LauncherKind::Step => (0, limits::DESCRIPTORS_PER_STEP),
        LauncherKind::Fork => (slots.iter().count() + strangers::allowance(), 0),
    };
    let others = open + keepers + strangers::allowance();
    let taken = others as u64 + 2 * u64::from(nodes) + RESERVED_DESCRIPTORS;
    Descriptors { limit, spare: limit.saturating_sub(taken), per_world }
}

pub fn start(
    setup: LoopSetup,
    make_backend: impl FnOnce(Reporter) -> Backend,
) -> io::Result<Handle> {
    start_observed(setup, |_| {}, make_backend)
}

/// `observe` is shown each event before the engine is.
fn start_observed(
    setup: LoopSetup,
    observe: impl FnMut(&Event) + Send + 'static,
    make_backend: impl FnOnce(Reporter) -> Backend,
) -> io::Result<Handle> {
    let LoopSetup { engine, listener, key_server, caller } = setup;
    let poll = Poll::new()?;
    let (mailbox, inbox) = Mailbox::new(poll.registry(), POSTED)?;
    let (signals, signal_writer) = UnixStream::pair()?;
    signals.set_nonblocking(true)?;
    signal_writer.set_nonblocking(true)?;
    watch(poll.registry(), &signals, SIGNALS)?;
    if engine.settings.stacks && engine.id.job != LOCAL_JOB {
        time_limit::watch(engine.id.job, mailbox.clone())?;
    }
    let reports = mailbox.clone();
    let mut net = Links::new(poll.registry(), engine.key, Role::Visitor)?;
    net.listen(listener)?;
    let (socket, keys) = (key_server.listen().ok(), Arc::new(key_server));
    socket.as_ref().map(|socket| watch(poll.registry(), socket, VISITORS)).transpose()?;
    let report: Reporter = Arc::new(move |report| reports.post(Event::Launcher(report)));
    let (backend, queue_time) = (make_backend(report.clone()), QueueTime::default());
    backend.pool.report_to(report);
    let mut driver = Driver {
        net,
        observe: Box::new(observe),
        visitors: Visitors::new(keys.clone(), &mailbox)?,
        keys,
        socket,
        queue_time: queue_time.clone(),
        output: Output::new(&engine.settings.trace)?,
        hub: Hub::new(engine),
        backend,
        poll,
        clock: Clock::default(),
        mailbox: mailbox.clone(),
        inbox,
        signals,
        caller,
        finish: None,
    };
    // If the hub fails, its links close, and the node servers end the ranks that need it.
    let serve = move || {
        own::prefer_short_turns();
        let outcome = os::guard(Err(io::Error::other("it panicked")), || driver.serve());
        let Driver { mut output, backend, .. } = { driver };
        output.relayed = backend.launcher.finish();
        backend.pool.finish();
        let failed = |error: &io::Error| output.say(format!("the hub has failed: {error}"));
        (outcome.inspect_err(failed).unwrap_or(FAILED), output)
    };
    Ok(Handle {
        mailbox,
        signals: signal_writer,
        queue_time,
        thread: signal::spawn_thread("brood hub", serve)?,
    })
}

impl Handle {
    /// Says that the first step has ended, and waits for its descendants: `wait` at most, or until
    /// `srun` is told to end. It would ignore that, having no step of its own left to end.
    pub fn finish(self, wait: Option<Duration>) -> Summary {
        let ending = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT, libc::SIGALRM];
        self.mailbox.post(Event::RootEnded { wait });
        let diversion = signal::Diversion::new(&ending, self.signals.as_fd());
        let outcome = self.thread.join();
        drop(diversion);
        outcome.map_or(FAILED, conclude)
    }

    /// Waits for the family's end.
    pub fn wait(self) -> Summary {
        self.thread.join().map_or(FAILED, conclude)
    }

    pub fn remote(&self) -> Remote {
        Remote(self.mailbox.clone(), self.queue_time.clone())
    }
}

/// Waits for the last output to be written. A family that has lost any has not succeeded.
fn conclude((mut summary, output): (Summary, Output)) -> Summary {
    if !output.drain(summary.output_time)
        && written::note_loss()
        && summary.status == FinalStatus::Own
    {
        os::say_within(
            "some output is lost, as its reader has not taken it in time",
            Duration::ZERO,
        );
    }
    if let (FinalStatus::Own, Some(status)) = (summary.status, written::status_of_loss()) {
        summary.status = FinalStatus::Fallback(status);
    }
    summary
}

impl Driver {
    fn serve(&mut self) -> io::Result<Summary> {
        let mut ready = Events::with_capacity(1024);
        let mut now = Time::ZERO;
        loop {
            while let Some(action) = self.hub.next_action() {
                self.act(action);
            }
            if self.finish.is_none() {
                self.finish = self.hub.summary().map(|summary| (summary, now + FAREWELL_TIME));
            }
            let flushed = self.net.flush();
            if let Some((summary, _)) = self.finish.take_if(|(_, time)| flushed || *time <= now) {
                return Ok(summary);
            }

            let farewell = self.finish.as_ref().map(|&(_, time)| time);
            let deadlines = [self.hub.next_deadline(), self.net.next_deadline(), farewell];
            let deadline = deadlines.into_iter().flatten().min();
            now = self.clock.wait(&mut self.poll, &mut ready, deadline)?;
            self.net.tick(now);
            let mut events = Vec::new();
            for event in &ready {
                match event.token() {
                    POSTED => {}
                    VISITORS => self.admit(),
                    SIGNALS => events.extend(self.take_signals()),
                    _ => self.net.ready(event),
                }
            }
            self.visitors.send_answers(&mut self.net);
            events.extend(self.inbox.try_iter());
            let news = self.net.take_news();
            events.extend(news.into_iter().filter_map(|news| self.interpret(news)));
            events.iter().for_each(&mut self.observe);
            self.hub.advance(now, events);
        }
    }

    fn admit(&self) {
        if let Some(socket) = &self.socket {
            self.keys.answer_local(socket, (self.poll.registry(), VISITORS), |_| {});
        }
    }

    fn take_signals(&mut self) -> Vec<Event> {
        let mut signals = Vec::new();
        let _ = self.signals.read_to_end(&mut signals);
        // SIGALRM is the timer of `srun --wait`, which the hub has its own of.
        let numbers = signals.into_iter().map(i32::from).filter(|&number| number != libc::SIGALRM);
        numbers.map(|number| Event::Signalled(Signal { number, source: Source::Srun })).collect()
    }

    fn interpret(&mut self, news: LinkEvent) -> Option<Event> {
        Some(match news {
            LinkEvent::Message(link, address, message) => Event::Message(link, address, message),
            LinkEvent::Closed(link, end) => Event::Closed(link, end),
            LinkEvent::OtherVersion(address, theirs) => Event::Refused(format!(
                "the node at {address} runs brood {theirs}, and this host {VERSION}: install one \
                 version on all"
            )),
            LinkEvent::KeyRequest(link, credential) => {
                self.visitors.knocked(&mut self.net, link, credential);
                return None;
            }
        })
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Send(link, message) => self.net.send(link, &message),
            Action::Dial { link, address, key } => self.net.dial(link, address, &key),
            Action::Close(link) => self.net.close(link),
            Action::Launcher(command) => self.backend.obey(command),
            Action::Say(line) => self.output.say(line),
            Action::Print { text, stdout } => self.output.print(text, stdout),
            Action::Log(line) => self.output.log(line),
            Action::Trace(note) => self.output.trace(note),
            Action::Started(outcome) => {
                if let Some(caller) = self.caller.take() {
                    let _ = fd::send_value(caller, &ChildReport::Started(outcome));
                }
            }
            Action::Queued(is_queued) => self.queue_time.set_running(is_queued),
            Action::Publish(processes) => debugger::publish(processes),
            Action::Stop(signal) => {
                self.net.flush();
                signal::stop_self(signal);
                self.mailbox.post(Event::Resume);
            }
            // srun's shepherd process then gives the job back, if that is srun's own.
            Action::Abandon(status) => {
                self.net.flush();
                self.output.drain(Some(FAREWELL_TIME));
                own::exit_now(status)
            }
        }
    }
}

//! All that a node server decides. It is told [`Event`]s and the time, and gives [`Action`]s.
//!
//! The [`Service`] answers the ranks' requests. Around it, this follows the link to the hub and
//! the tasks' lives, and carries out the hub's orders.

mod context;
mod control;
mod interface;
mod messages;
mod programs;
mod ranks;
mod service;
mod tasks;
mod trace;
mod uplink;
mod variables;

pub use interface::{Action, Asker, Event, Examination, NodeSetup, Survey};

use crate::model::{Binding, Exit, Proc, Reply, Time, Trace, WorldInfo, limits};
use crate::wire::link::{Down, Edge, LinkId, Message, Up, Welcome};
use context::{Context, Timer};
use control::Control;
use programs::Programs;
use service::Service;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;
use tasks::Tasks;
use uplink::Dialler;

/// How long slurmstepd is kept waiting while the hub has yet to answer.
const STEPD_TIME: Duration = Duration::from_secs(1);

pub struct Node<T> {
    setup: NodeSetup,
    state: UplinkState<T>,
    tasks: Tasks,
    programs: Programs<T>,
    /// How the tasks are bound that the hub has not been told of.
    unreported: Vec<(u32, Binding)>,
    /// Those that are not yet answered, each with the ranks that were dying when it came.
    roll_calls: Vec<(u64, Vec<u32>)>,
    control: Control,
    /// Whether a rank has used PMI, and whether one has used PMIx.
    spoken: bool,
    pmix: bool,
    /// Whether Slurm has sent SIGTERM.
    is_warned: bool,
    /// Why the hub is gone, while the ranks are served without it.
    orphaned: Option<String>,
    cx: Context<T>,
}

enum UplinkState<T> {
    /// With the events that wait for the hub's welcome.
    Dialling(Dialler, Vec<Event<T>>),
    Serving(Box<Service<T>>),
    /// There is no hub, for this reason. Ranks that need none run on.
    Alone(String),
    Leaving,
}

impl<T: Asker> Node<T> {
    pub fn new(setup: NodeSetup) -> Self {
        let mut cx = Context::default();
        Dialler::dial(&mut cx, &setup);
        Self {
            state: UplinkState::Dialling(Dialler::default(), Vec::new()),
            tasks: Tasks::new(&mut cx, setup.tasks, setup.orderly),
            programs: Programs::default(),
            unreported: Vec::new(),
            roll_calls: Vec::new(),
            control: Control::default(),
            spoken: false,
            pmix: false,
            is_warned: false,
            orphaned: None,
            setup,
            cx,
        }
    }

    /// Sets the time for the events that follow.
    pub fn set_time(&mut self, now: Time) {
        self.cx.timers.set_now(now);
        let active = self.cx.timers.active_time();
        self.serve(|service| service.tick(active));
    }

    /// Acts on the timers that have run out. Events that are ready should come first.
    pub fn expire(&mut self) {
        while let Some(timer) = self.cx.timers.expire() {
            self.timer(timer);
        }
        self.admit_programs();
        self.check_end();
    }

    pub fn handle(&mut self, event: Event<T>) {
        match (&mut self.state, event) {
            (UplinkState::Leaving, _) => {}
            (UplinkState::Dialling(_, early), event) if waits_for_hub(&event) => {
                if let Event::Reaped(..) = event {
                    self.cx.timers.set_once(Timer::ReleaseStepd, STEPD_TIME);
                }
                early.push(event);
                // Each task has a few events of its own, beside its requests.
                if early.len() > limits::WAITING_REQUESTS + 8 * self.setup.tasks as usize {
                    self.lose_hub(format!(
                        "the ranks on {} sent over {} requests without waiting for an answer",
                        self.setup.hostname,
                        limits::WAITING_REQUESTS
                    ));
                }
            }
            (_, event) => self.take(event),
        }
        self.admit_programs();
        self.check_end();
    }

    pub fn next_action(&mut self) -> Option<Action<T>> {
        self.cx.next_action()
    }

    pub fn next_deadline(&self) -> Option<Time> {
        let service = self.service().and_then(Service::next_deadline);
        let service = service.and_then(|due| self.cx.timers.when_active_reads(due));
        let running = !matches!(self.state, UplinkState::Leaving);
        self.cx.timers.next_deadline().into_iter().chain(service).min().filter(|_| running)
    }

    /// Absent unless the hub can be told things.
    pub fn welcome(&self) -> Option<&Welcome> {
        self.service().map(Service::welcome)
    }

    /// The other worlds that have been introduced and not forgotten.
    pub fn other_worlds(&self) -> impl Iterator<Item = &Arc<WorldInfo>> {
        self.service().into_iter().flat_map(Service::others)
    }

    fn take(&mut self, event: Event<T>) {
        match event {
            Event::Message(link, message) => self.message(link, message),
            Event::Closed(LinkId::HUB, end) => self.hub_closed(&end),
            Event::Closed(link, end) => self.serve(|service| service.link_closed(link, end)),
            Event::Task(rank, binding) => self.task_came(rank, binding),
            Event::Begins { rank, wrapped, is_watched } => {
                self.program_begins(rank, wrapped, is_watched)
            }
            Event::ProgramEnded(rank, exit) => self.program_ended(rank, exit),
            Event::Request(asker, request) => self.request(asker, request),
            Event::UnknownCommand(asker, command) => self.unknown_command(asker, &command),
            Event::Progress { rank, mid_message } => self.progress(rank, mid_message),
            Event::Offence(rank, offence) => self.reject(rank, &offence),
            Event::HungUp(rank) => self.hung_up(rank),
            Event::Alive(rank) => self.outlived_its_connection(rank),
            Event::Died(rank, exit) => self.died(rank, exit),
            Event::Reaped(rank, exit) => self.reaped(rank, exit),
            Event::StepdDied => self.stepd_died(),
            Event::Trampoline(rank) => self.give_program(rank),
            Event::Execed(rank, outcome) => self.execed(rank, outcome),
            Event::PmixClient => self.pmix_client(),
            Event::Provided(rank, outcome) => self.serve(|service| service.provided(rank, outcome)),
            Event::Frozen(frozen) => self.control.freeze(&mut self.cx, frozen),
            Event::Warned => self.warned(),
            Event::Surveyed(survey) => self.control.surveyed(&mut self.cx, &survey),
            Event::Examined(sequence, examination) => self.examined(sequence, &examination),
            Event::StacksRead(sequence, stacks) => self.stacks_read(sequence, stacks),
            Event::Dying(number, ranks) => {
                self.roll_calls.push((number, ranks));
                self.answer_roll_calls();
            }
            Event::Failed(reason) => self.fail(reason),
            Event::Log(line) => self.cx.tell(Up::Log(line)),
        }
    }

    fn timer(&mut self, timer: Timer) {
        match timer {
            Timer::Release => self.tasks.release(&mut self.cx),
            Timer::ReleaseStepd => self.cx.act(Action::ReleaseStepd),
            Timer::Tasks => {
                self.tasks.give_up(&mut self.cx);
                let (step, host) = (self.setup.contact.world, &self.setup.hostname);
                let reason = format!("Slurm did not start every task of step {step} on {host}");
                self.handle(Event::Failed(reason));
            }
            Timer::Message(rank) => {
                let seconds = limits::MESSAGE_TIME.as_secs();
                let offence = format!("sent a truncated PMI message, and no more for {seconds} s");
                self.reject(rank, &offence);
            }
            Timer::HangUp(rank) => self.cx.act(Action::Probe(rank)),
            Timer::Status(rank) => self.died(rank, Some(Exit::Unknown)),
            Timer::Wrapper(rank) => self.program_ended(rank, Some(Exit::Unknown)),
            Timer::Vigil(rank) => self.look_for_program(rank),
            Timer::Turn(_) => {}
            Timer::Kill => self.control.kill(&mut self.cx),
            Timer::KillProgram(number) => self.kill_program_now(number),
            Timer::Orphaned => self.give_up_hub(),
            Timer::Look => self.cx.act(Action::Survey),
            Timer::Thaw => self.control.freeze(&mut self.cx, false),
        }
    }

    fn service(&self) -> Option<&Service<T>> {
        if let UplinkState::Serving(service) = &self.state { Some(service) } else { None }
    }

    /// Calls the service, if there is one, and takes over what it asks for.
    fn serve(&mut self, call: impl FnOnce(&mut Service<T>)) {
        if let UplinkState::Serving(service) = &mut self.state {
            call(service);
        }
        while let UplinkState::Serving(service) = &mut self.state
            && let Some(action) = service.next_action()
        {
            match &action {
                Action::Reply(asker, reply) => self.trace(asker.rank(), Edge::Reply, reply),
                Action::Farewell(asker) => self.trace(asker.rank(), Edge::Reply, &Reply::Done),
                _ => {}
            }
            self.cx.act(action);
        }
    }

    fn trace(&mut self, rank: u32, edge: Edge, what: &dyn Debug) {
        if self.welcome().is_some_and(|welcome| welcome.settings.trace != Trace::Off) {
            let proc = Proc { world: self.setup.contact.world, rank };
            self.cx.act(Action::Trace(trace::note(proc, edge, what)));
        }
    }

    /// The hub decides who ends, and says why. Without one, the node does both.
    fn fail(&mut self, reason: String) {
        if self.service().is_some() {
            self.cx.tell(Up::Fail(reason));
        } else {
            self.kill_saying(reason);
        }
    }

    fn kill_saying(&mut self, reason: String) {
        if !self.control.is_killing() {
            self.cx.act(Action::Complain(reason));
            self.control.kill(&mut self.cx);
        }
    }

    fn check_end(&mut self) {
        if matches!(self.state, UplinkState::Serving(_) | UplinkState::Alone(_))
            && self.tasks.all_have_ended()
        {
            self.leave(Up::Done);
        }
    }

    fn leave(&mut self, last_words: Up) {
        self.serve(Service::shut_down);
        self.cx.tell(last_words);
        self.cx.act(Action::Leave);
        self.state = UplinkState::Leaving;
    }
}

fn waits_for_hub<T>(event: &Event<T>) -> bool {
    !matches!(
        event,
        Event::Message(LinkId::HUB, Message::Down(Down::Welcome(_) | Down::Kill { .. }))
            | Event::Closed(LinkId::HUB, _)
            | Event::Task(..)
            | Event::StepdDied
    )
}

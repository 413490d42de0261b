//! The programs that a task runs in turn. The one that has initialised last is the rank.
//!
//! A program is **wrapped** if it is not the task itself, but was started by a shell, a script or a
//! notebook server. It can end while the task runs on.

use super::context::Timer;
use super::control::EVENT_TIME;
use super::service::Service;
use super::{Action, Asker, Node};
use crate::model::{Exit, Failure, Proc, Reply, Request};
use crate::wire::link::{Phase, Up};
use std::collections::BTreeMap;
use std::time::Duration;

/// How long to see whether a wrapper ends too, and so gives a status where its program's is unknown.
const WRAPPER_TIME: Duration = Duration::from_secs(1);

/// How long a task's next program waits for the node's other ranks to be through with their last.
const TURN_TIME: Duration = Duration::from_secs(1);

/// How often a program is looked for, on kernels that cannot tell of its end.
const VIGIL_INTERVAL: Duration = Duration::from_secs(1);

pub struct Programs<T> {
    latest: BTreeMap<u32, Program>,
    /// The ranks whose programs may not begin yet, with what they have asked.
    held: BTreeMap<u32, Vec<(T, Request)>>,
}

#[derive(Clone, Copy, Default)]
struct Program {
    number: u32,
    wrapped: bool,
}

impl<T> Default for Programs<T> {
    fn default() -> Self {
        Self { latest: BTreeMap::new(), held: BTreeMap::new() }
    }
}

impl<T> Programs<T> {
    pub fn is_wrapped(&self, rank: u32) -> bool {
        self.latest.get(&rank).is_some_and(|program| program.wrapped)
    }

    /// Keeps the request of a program that may not begin yet, and gives any other back.
    pub fn unless_held(&mut self, rank: u32, request: (T, Request)) -> Option<(T, Request)> {
        match self.held.get_mut(&rank) {
            // A client waits for the answer to its first few.
            Some(requests) if requests.len() < 16 => requests.push(request),
            _ => return Some(request),
        }
        None
    }
}

impl<T: Asker> Node<T> {
    pub(super) fn program_begins(&mut self, rank: u32, wrapped: bool, is_watched: bool) {
        self.program_ended(rank, Some(Exit::Unknown));
        let program = self.programs.latest.entry(rank).or_default();
        *program = Program { number: program.number + 1, wrapped };
        if wrapped && !is_watched {
            self.cx.timers.set(Timer::Vigil(rank), VIGIL_INTERVAL);
        }
        if program.number > 1 {
            self.cx.timers.set(Timer::Turn(rank), TURN_TIME);
        }
        self.programs.held.insert(rank, Vec::new());
        self.admit_programs();
    }

    /// Lets each program begin that no longer has to wait.
    pub(super) fn admit_programs(&mut self) {
        for rank in self.programs.held.keys().copied().collect::<Vec<_>>() {
            let Program { number, wrapped } = self.programs.latest[&rank];
            let is_patient = self.cx.timers.is_set(Timer::Turn(rank));
            let must_wait = |service: &Service<T>| {
                service.is_troubled() || is_patient && service.runs_earlier_program(number)
            };
            if number > 1 && self.service().is_some_and(must_wait) {
                continue;
            }
            self.cx.timers.cancel(Timer::Turn(rank));
            if wrapped || number > 1 {
                self.cx.tell(Up::Begins { rank, number, wrapped });
            }
            self.serve(|service| service.begin_program(number));
            self.cx.act(Action::Admit(rank));
            for (asker, request) in self.programs.held.remove(&rank).unwrap_or_default() {
                self.request(asker, request);
            }
        }
    }

    /// A wrapped program has ended. Some kernels do not say how.
    pub(super) fn program_ended(&mut self, rank: u32, exit: Option<Exit>) {
        for timer in [Timer::Vigil, Timer::Wrapper, Timer::HangUp, Timer::Message] {
            self.cx.timers.cancel(timer(rank));
        }
        if let Some(requests) = self.programs.held.remove(&rank) {
            // It has never run as the rank, so the next one takes its number.
            self.programs.latest.entry(rank).and_modify(|program| program.number -= 1);
            for (asker, _) in requests {
                self.cx.act(Action::Reply(asker, Reply::Failed(Failure::Shutdown)));
            }
        } else if self.service().and_then(|service| service.phase(rank)) == Some(Phase::Active) {
            match exit {
                Some(exit) => self.serve(|service| service.interrupted(rank, exit)),
                None => self.cx.timers.set(Timer::Wrapper(rank), WRAPPER_TIME),
            }
        }
    }

    /// Takes [`Timer::Vigil`].
    pub(super) fn look_for_program(&mut self, rank: u32) {
        self.cx.timers.set(Timer::Vigil(rank), VIGIL_INTERVAL);
        self.cx.act(Action::ProbeProgram(rank));
    }

    /// Kills a program of the world's one task, once PMIx clients have had time to hear who was lost.
    pub(super) fn kill_program(&mut self, number: u32, lost: Option<Proc>) {
        let lost = lost.filter(|_| self.pmix);
        lost.inspect(|&lost| self.cx.act(Action::ReportLost(lost)));
        let notice = if lost.is_some() { EVENT_TIME } else { Duration::ZERO };
        self.cx.timers.set_once(Timer::KillProgram(number), notice);
    }

    /// Takes [`Timer::KillProgram`].
    pub(super) fn kill_program_now(&mut self, number: u32) {
        let rank = self.setup.rank;
        if self.programs.latest.get(&rank).is_some_and(|program| program.number == number) {
            self.cx.act(Action::KillProgram(rank));
        }
    }
}

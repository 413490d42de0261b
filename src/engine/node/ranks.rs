//! What the local ranks do: they start, ask, misbehave and end.

use super::context::Timer;
use super::tasks::Launch;
use super::variables::launchers_variables;
use super::{Action, Asker, Node, UplinkState};
use crate::model::{Binding, Exit, Failure, Proc, Program, Reply, Request, limits};
use crate::wire::link::{Edge, Phase, Up};
use std::time::Duration;

/// How long a process may outlive its connection before it counts as gone. Usually it is exiting,
/// and its status explains more.
const HANG_UP_TIME: Duration = Duration::from_secs(1);

impl<T: Asker> Node<T> {
    pub(super) fn task_came(&mut self, rank: u32, binding: Binding) {
        if self.control.is_killing() {
            self.cx.act(Action::Kill);
        }
        self.tasks.arrive(&mut self.cx, rank);
        if !binding.cpus.is_empty() || !self.setup.gpus.indices.is_empty() {
            self.unreported.push((rank, binding));
        }
        if self.tasks.all_have_come() {
            self.report_bindings();
        }
        self.serve_pmix();
        self.report_unannounced();
    }

    /// In one message, unless a rank spawns before all tasks have come.
    pub(super) fn report_bindings(&mut self) {
        if self.welcome().is_some() && !self.unreported.is_empty() {
            let tasks = std::mem::take(&mut self.unreported);
            self.cx.tell(Up::Bound { tasks, gpus: self.setup.gpus.indices.clone() });
        }
    }

    pub(super) fn request(&mut self, asker: T, request: Request) {
        let Some((asker, request)) = self.programs.unless_held(asker.rank(), (asker, request))
        else {
            return;
        };
        self.spoken = true;
        self.refuse_if_alone();
        // A container may have cut a rank off from saying that it runs.
        self.execed(asker.rank(), Ok(()));
        match request {
            Request::Spawn(_) => self.report_bindings(),
            // It was the task's last program that hung up.
            Request::Init(_) => self.cx.timers.cancel(Timer::HangUp(asker.rank())),
            _ => {}
        }
        self.trace(asker.rank(), Edge::Request, &request);
        self.serve(|service| service.request(asker.rank(), request, asker));
    }

    pub(super) fn unknown_command(&mut self, asker: T, command: &str) {
        let line = format!("{} sent the unknown PMI command `{command}`", self.name(asker.rank()));
        self.cx.tell(Up::Warn { topic: format!("command {command}"), line });
        self.cx.act(Action::Reply(asker, Reply::Failed(Failure::Unsupported)));
    }

    pub(super) fn pmix_client(&mut self) {
        self.pmix = true;
        if !self.refuse_if_alone() {
            self.serve_pmix();
        }
    }

    /// libpmix is told once how all the node's ranks are bound, so all tasks must have come.
    fn serve_pmix(&mut self) {
        if self.pmix && self.welcome().is_some() && self.tasks.all_have_come() {
            self.cx.act(Action::ServePmix);
        }
    }

    /// A rank needs the hub. If there is none, all are killed.
    fn refuse_if_alone(&mut self) -> bool {
        let UplinkState::Alone(reason) = &self.state else { return false };
        self.kill_saying(reason.clone());
        true
    }

    pub(super) fn progress(&mut self, rank: u32, mid_message: bool) {
        if mid_message {
            self.cx.timers.set(Timer::Message(rank), limits::MESSAGE_TIME);
        } else {
            self.cx.timers.cancel(Timer::Message(rank));
        }
    }

    pub(super) fn reject(&mut self, rank: u32, offence: &str) {
        self.cx.timers.cancel(Timer::Message(rank));
        self.cx.act(Action::Ignore(rank));
        if !self.control.is_killing() {
            self.fail(format!("{} {offence}", self.name(rank)));
        }
    }

    pub(super) fn hung_up(&mut self, rank: u32) {
        if self.tasks.is_running(rank) {
            self.cx.timers.set(Timer::HangUp(rank), HANG_UP_TIME);
        }
    }

    pub(super) fn outlived_its_connection(&mut self, rank: u32) {
        if self.programs.is_wrapped(rank) {
            return self.serve(|service| service.interrupted(rank, Exit::Unknown));
        }
        self.serve(|service| {
            if service.phase(rank) == Some(Phase::Active) {
                service.gone(rank, Exit::Unknown);
            }
        });
    }

    pub(super) fn died(&mut self, rank: u32, exit: Option<Exit>) {
        if let Some(exit) = self.tasks.died(&mut self.cx, rank, exit) {
            self.report_exit(rank, exit);
            self.answer_roll_calls();
        }
    }

    pub(super) fn answer_roll_calls(&mut self) {
        let is_due =
            |(_, dying): &mut (u64, Vec<u32>)| dying.iter().all(|&rank| self.tasks.has_ended(rank));
        for (number, _) in self.roll_calls.extract_if(.., is_due) {
            self.cx.tell(Up::DeathsChecked(number));
        }
    }

    /// After the last task, slurmstepd waits until the server has said goodbye and exited.
    pub(super) fn reaped(&mut self, rank: Option<u32>, exit: Exit) {
        self.tasks.count_reaped();
        match rank {
            Some(rank) => self.died(rank, Some(exit)),
            None => {
                self.tasks.never_came(&mut self.cx, exit);
                self.serve_pmix();
            }
        }
        self.report_unannounced();
        if !self.tasks.all_are_reaped() {
            self.cx.act(Action::ReleaseStepd);
        }
    }

    fn report_unannounced(&mut self) {
        let Some(exit) = self.tasks.unannounced() else { return };
        let Some(welcome) = self.welcome() else { return };
        let ranks = welcome.world.layout.ranks_on(welcome.node);
        for rank in ranks.filter(|&rank| !self.tasks.has_come(rank)).collect::<Vec<_>>() {
            self.report_exit(rank, exit);
        }
    }

    fn report_exit(&mut self, rank: u32, exit: Exit) {
        let unlaunched = match self.tasks.launch(rank) {
            Launch::Awaited => self.setup.contact.spawned,
            Launch::Execing => exit != Exit::Code(0),
            Launch::Done | Launch::Failed => false,
        };
        if !unlaunched {
            self.execed(rank, Ok(()));
        } else if !self.control.is_killing() {
            self.fail(format!("{} {exit} before it could run the program", self.name(rank)));
        }
        // The status of a wrapper says little of a program that has ended unseen.
        let exit = match exit {
            Exit::Code(code) if self.cx.timers.is_set(Timer::Wrapper(rank)) => Exit::Wrapped(code),
            exit => exit,
        };
        self.serve(|service| service.gone(rank, exit));
        self.program_ended(rank, Some(exit));
    }

    pub(super) fn give_program(&mut self, rank: u32) {
        if let (Some(program), Launch::Awaited) = (self.program(rank), self.tasks.launch(rank)) {
            self.tasks.set_launch(rank, Launch::Execing);
            match program {
                Ok(program) => self.cx.act(Action::GiveProgram(rank, program)),
                Err(why) => self.execed(rank, Err(why)),
            }
        }
    }

    /// A spawned rank's program, with its cores and GPUs. The spawn's own variables go last.
    fn program(&self, rank: u32) -> Option<Result<Program, String>> {
        let welcome = self.welcome()?;
        let (_, program) = welcome.spawned.as_ref()?.programs.get(welcome.appnum(rank) as usize)?;
        let task = welcome.world.layout.ranks_on(welcome.node).position(|local| local == rank)?;
        let Binding { cpus, gpus, .. } = welcome.bindings.get(task).cloned().unwrap_or_default();
        if let Some(gpu) = gpus.iter().find(|gpu| !self.setup.gpus.indices.contains(gpu)) {
            return Some(Err(format!(
                "{} is to have GPU {gpu}, which Slurm has not given its step: spawn apart on \
                 nodes whose GPUs differ",
                self.name(rank)
            )));
        }
        let mut environment = self.setup.gpus.variables(task, &gpus);
        environment.extend(launchers_variables(welcome, program, (rank, task)));
        environment.extend(program.environment.iter().cloned());
        Some(Ok(Program { cpus, environment, ..program.clone() }))
    }

    pub(super) fn execed(&mut self, rank: u32, outcome: Result<(), String>) {
        if self.tasks.launch(rank) != Launch::Execing {
            return;
        }
        self.tasks.set_launch(rank, if outcome.is_ok() { Launch::Done } else { Launch::Failed });
        match outcome {
            Ok(()) if self.tasks.all_run_their_program() => {
                // The hub has them go on once the debugger has seen them.
                if self.welcome().is_some_and(|it| it.settings.is_debugged && it.parent().is_none())
                {
                    self.cx.act(Action::SignalAll(libc::SIGSTOP));
                }
                self.cx.tell(Up::Started);
            }
            Ok(()) => {}
            Err(reason) => self.fail(reason),
        }
    }

    fn name(&self, rank: u32) -> String {
        format!("{} on {}", Proc { world: self.setup.contact.world, rank }, self.setup.hostname)
    }
}

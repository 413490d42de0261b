//! What comes over the links: the hub's welcome and orders, or its loss.

use super::context::Timer;
use super::service::Service;
use super::{Action, Asker, Event, Examination, Node, UplinkState, control, uplink};
use crate::model::stacks::Merged;
use crate::model::{LOCAL_JOB, limits};
use crate::wire::link::{self, Down, Findings, LinkEnd, LinkId, Message, Order, Up, Welcome};

impl<T: Asker> Node<T> {
    pub(super) fn message(&mut self, link: LinkId, message: Message) {
        match message {
            Message::Down(Down::Welcome(welcome)) => self.welcomed(*welcome),
            Message::Down(Down::Kill { lost: Some(lost) }) if self.pmix => {
                self.control.kill_after_notice(&mut self.cx, lost);
            }
            Message::Down(Down::Kill { .. }) => {
                self.control.kill(&mut self.cx);
                if let UplinkState::Dialling(..) = self.state {
                    self.lose_hub("the hub has turned this node away".into());
                }
            }
            Message::Down(Down::KillProgram { number, lost }) => self.kill_program(number, lost),
            Message::Down(Down::Notice(notice)) => self.cx.act(Action::Raise(notice)),
            Message::Down(Down::CheckDeaths(number)) => self.cx.act(Action::FindDying(number)),
            Message::Down(Down::Pause(held)) => self.control.hold(&mut self.cx, held),
            Message::Down(Down::Order { sequence, order }) => self.obey(sequence, order),
            Message::Located(node, place) => {
                let place = place.map(|place| link::as_seen_from(self.setup.hub, place));
                self.serve(|service| service.message(link, Message::Located(node, place)));
            }
            message => self.serve(|service| service.message(link, message)),
        }
    }

    fn welcomed(&mut self, welcome: Welcome) {
        let UplinkState::Dialling(..) = self.state else { return };
        let mut service = Box::new(Service::new(welcome));
        service.tick(self.cx.timers.active_time());
        for (key, value) in self.setup.attributes.drain(..) {
            service.set_job_attribute(key, value);
        }
        self.enter(UplinkState::Serving(service));
    }

    pub(super) fn hub_closed(&mut self, end: &LinkEnd) {
        if let UplinkState::Dialling(dialler, _) = &mut self.state
            && dialler.redial(&mut self.cx, &self.setup, end)
        {
            return;
        }
        let reason = uplink::describe_loss(&self.setup, end);
        if self.service().is_none() || self.setup.contact.world.job == LOCAL_JOB {
            return self.lose_hub(reason);
        }
        // When Slurm ends a job, the hub dies with the batch script, and the ranks have yet to save
        // their work. They can still fence and finalize.
        self.orphaned = Some(reason);
        self.await_slurms_kill();
    }

    pub(super) fn warned(&mut self) {
        self.is_warned = true;
        self.cx.tell(Up::Warned);
        if self.orphaned.is_some() {
            self.await_slurms_kill();
        }
    }

    fn await_slurms_kill(&mut self) {
        let grace = self.welcome().filter(|_| self.is_warned).map(|welcome| welcome.settings.grace);
        let time = grace.map_or(limits::WARNING_TIME, |grace| limits::orphan_time(grace.of_slurm));
        self.cx.timers.set(Timer::Orphaned, time);
    }

    /// Takes [`Timer::Orphaned`].
    pub(super) fn give_up_hub(&mut self) {
        if let Some(reason) = self.orphaned.take() {
            self.lose_hub(reason);
        }
    }

    pub(super) fn lose_hub(&mut self, reason: String) {
        if self.setup.contact.spawned || self.spoken || self.pmix {
            self.kill_saying(reason.clone());
        }
        self.control.hold(&mut self.cx, false);
        self.enter(UplinkState::Alone(reason));
    }

    /// Changes the state, and catches up with what waited for the hub.
    fn enter(&mut self, state: UplinkState<T>) {
        let UplinkState::Dialling(_, early) = std::mem::replace(&mut self.state, state) else {
            return;
        };
        self.cx.timers.cancel(Timer::ReleaseStepd);
        self.tasks.release(&mut self.cx);
        if self.tasks.all_have_come() {
            self.report_bindings();
        }
        early.into_iter().for_each(|event| self.take(event));
    }

    fn obey(&mut self, sequence: u64, order: Order) {
        let grace = self.welcome().map(|welcome| welcome.settings.suspend_grace);
        match order {
            Order::Inspect => self.cx.act(Action::Examine(sequence)),
            Order::Stacks { all } => self.cx.act(Action::ReadStacks { sequence, all }),
            Order::Signal(signal) => {
                self.cx.act(Action::Signal(signal));
                control::confirm(&mut self.cx, sequence);
            }
            Order::Forward(signal) => {
                self.cx.act(Action::SignalAll(signal));
                control::confirm(&mut self.cx, sequence);
            }
            Order::Suspend => {
                self.control.suspend(&mut self.cx, sequence, grace.unwrap_or_default());
            }
            Order::Resume => self.control.resume(&mut self.cx, sequence),
        }
    }

    pub(super) fn examined(&mut self, sequence: u64, examination: &Examination) {
        let Some(service) = self.service() else { return };
        let mut findings = service.inspect();
        findings.tasks.clone_from(&examination.tasks);
        let host = service.welcome().world.layout.name(service.welcome().node);
        if examination.stepd_is_stopped {
            let parent = self.setup.contact.origin.parent();
            findings.problems.push(format!("{parent} on {host} is stopped"));
        }
        for (link, address, silence) in &examination.stalled {
            let peer = service.peer_name(*link).unwrap_or_else(|| address.to_string());
            let seconds = silence.as_secs();
            findings.problems.push(format!("{host} has had no answer from {peer} for {seconds} s"));
        }
        self.cx.tell(Up::Obeyed { sequence, findings });
    }

    pub(super) fn stacks_read(&mut self, sequence: u64, stacks: Merged) {
        let findings = Findings { stacks, ..Findings::default() };
        self.cx.tell(Up::Obeyed { sequence, findings });
    }

    /// Nobody would report the ranks' end to `srun`, or end them when the job does.
    pub(super) fn stepd_died(&mut self) {
        // It may simply have finished, while the hub was still awaited.
        if let UplinkState::Dialling(_, early) = &self.state {
            let reaped = early.iter().filter(|event| matches!(event, Event::Reaped(..)));
            if reaped.count() == self.setup.tasks as usize {
                return self.leave(Up::Done);
            }
        }
        self.control.kill(&mut self.cx);
        let is_stepd = self.setup.contact.origin.is_a_step();
        self.leave(if is_stepd { Up::StepdDied } else { Up::KeeperDied });
    }
}

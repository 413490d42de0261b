//! Carries out what the node's engine asks for.

use super::{Caller, FAREWELL_TIME, Route, Server, describe_failure, explain, processes};
use crate::engine::node::{Action, Event, Examination};
use crate::model::Reply;
use crate::os;
use crate::wire::link::{LinkId, Message, Note, Up};

impl Server {
    pub(super) fn act(&mut self) {
        while let Some(action) = self.node.next_action() {
            if let Err(reason) = self.carry_out(action) {
                self.node.handle(Event::Failed(reason));
            }
        }
    }

    fn carry_out(&mut self, action: Action<Caller>) -> Result<(), String> {
        match action {
            Action::Reply(caller, reply) => self.answer(caller, reply),
            Action::Farewell(caller) => self.farewells.push(caller),
            Action::Send(link, message) => self.net.send(link, &message),
            Action::Dial { link, address, key } => self.net.dial(link, address, &key),
            Action::Trace(note) => {
                let note = Note { micros: Some(os::micros_since_epoch()), ..note };
                self.net.send(LinkId::HUB, &Message::Up(Up::Trace(note)));
            }
            Action::Complain(reason) => _ = self.ranks.iter().any(|rank| rank.complain(&reason)),

            Action::Release(rank) => {
                self.slot(rank).into_iter().for_each(|slot| self.release(slot))
            }
            Action::GiveProgram(rank, program) => {
                let given =
                    self.slot(rank).map_or(Ok(()), |slot| self.give_program(slot, &program));
                given.map_err(|error| describe_failure(self.world, &explain(&error)))?;
            }
            Action::Ignore(rank) => self.slot(rank).into_iter().for_each(|s| self.ignore_rank(s)),
            Action::Probe(rank) => self.slot(rank).into_iter().for_each(|slot| self.probe(slot)),
            Action::ProbeProgram(rank) => {
                self.slot(rank).into_iter().for_each(|slot| self.probe_program(slot))
            }
            Action::Admit(rank) => self.admit(rank)?,
            Action::Reset => {
                self.groups = None;
                self.pmix.reset();
            }

            Action::ServePmix => self.serve_pmix()?,
            Action::Provide(rank) => self.pmix.provide(rank),
            Action::Introduce(world) => self.pmix.introduce(&world)?,
            Action::Forget(world) => self.pmix.forget(world),
            Action::ReportLost(lost) => self.pmix.report_lost(lost),
            Action::Exclude(rank) => self.pmix.exclude(rank)?,
            Action::Raise(notice) => self.pmix.raise(&notice),

            Action::Signal(signal) => {
                self.ranks.iter().for_each(|rank| rank.process.signal(signal))
            }
            Action::SignalAll(signal) => processes::signal_all(&self.ranks, signal),
            Action::Halt => processes::halt(&self.ranks),
            Action::Kill => self.kill_ranks(),
            Action::KillProgram(rank) => {
                self.slot(rank).into_iter().for_each(|slot| self.kill_program(slot))
            }
            Action::Survey => self.node.handle(Event::Surveyed(processes::survey(&self.ranks))),
            Action::Examine(sequence) => {
                let (stepd_is_stopped, stalled) = (self.stepd_is_stopped(), self.net.stalled());
                let tasks = processes::describe(&self.ranks);
                let examination = Examination { stepd_is_stopped, tasks, stalled };
                self.node.handle(Event::Examined(sequence, examination));
            }
            Action::ReadStacks { sequence, all } => self.read_stacks(sequence, all),
            Action::FindDying(number) => {
                self.node.handle(Event::Dying(number, processes::dying(&self.ranks)));
            }

            Action::ReleaseStepd => self.stepd_may_go = true,
            Action::Leave => self.leave_by = Some(self.now + FAREWELL_TIME),
        }
        Ok(())
    }

    fn release(&mut self, slot: usize) {
        let (pmix_port, refuge) = (self.pmix.gate.port(), self.cleanup.refuge.clone());
        let server = std::process::id() as i32;
        self.ranks[slot].release(super::task::Release { server, pmix_port, refuge });
        if self.node.welcome().is_some() {
            self.ranks[slot].forget_stderr();
        }
    }

    pub(super) fn answer(&mut self, caller: Caller, reply: Reply) {
        match caller.route {
            Route::Pmi { slot, serial, .. } if serial != self.ranks[slot].speaker.serial => {}
            Route::Pmi { slot, form, .. } => self.queue_answer(slot, &form, &reply),
            Route::Pmix(completion) => {
                // Other nodes first: libpmix's thread may take the CPU for its share of a fence.
                self.net.flush();
                self.pmix.answer(completion, reply);
            }
        }
    }
}

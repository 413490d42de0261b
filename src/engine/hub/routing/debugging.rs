//! The stacks that are printed unasked, and the ranks' table for a parallel debugger.

use super::Hub;
use crate::engine::hub::report::KILLED;
use crate::engine::hub::signals::Verdict;
use crate::engine::hub::stacks::Occasion;
use crate::engine::hub::status::Inspection;
use crate::engine::hub::{Action, TIMED_OUT};
use crate::model::stacks::{self, Group};
use crate::wire::control::Answer;
use crate::wire::link::{Message, Order};

impl Hub {
    pub(super) fn read_stacks(&mut self, occasion: Occasion) {
        self.has_read_stacks = true;
        self.orders.read_stacks(&mut self.cx, &self.worlds, occasion, (self.worlds.root(), false));
    }

    /// A limit that has just been shortened comes without warning. The ranks that outlive Slurm's
    /// SIGTERM can still be read.
    pub(super) fn review_time_limit(&mut self) {
        let is_up = self.job.ending().is_some_and(|why| why.ends_with("time limit"));
        if is_up && self.settings.stacks && !self.has_read_stacks {
            self.read_stacks(Occasion::TimeLimit);
        }
    }

    pub(super) fn stacks_read(&mut self, occasion: Occasion, groups: Vec<Group>) {
        let print = Action::Print { text: stacks::text(&groups).into(), stdout: false };
        match occasion {
            Occasion::Client(link) => self.cx.send(link, Message::Answer(Answer::Stacks(groups))),
            Occasion::Timeout => {
                self.cx.act(print);
                self.kill_family(Verdict(TIMED_OUT.into(), KILLED));
            }
            Occasion::TimeLimit if groups.is_empty() => {}
            Occasion::TimeLimit => {
                let job = self.worlds.root().job;
                let line = format!("job {job} is at its time limit, and its ranks are here:");
                self.cx.act(Action::Say(line));
                self.cx.act(print);
            }
        }
    }

    pub(super) fn show_debugger(&mut self, inspection: &Inspection) {
        let Some(world) = self.worlds.get(self.worlds.root()) else { return };
        self.cx.act(Action::Publish(inspection.table_of(world)));
        if self.settings.is_debugged {
            world.order(&mut self.cx, Order::Forward(libc::SIGCONT));
        }
    }
}

//! Whether a request gets its slots now, by `Oversubscribe` and by what the job's other families hold.

use super::sharing::Sharing;
use crate::engine::placement::{Demand, Held, Placement, Slots};
use crate::model::Oversubscribe;
use crate::wire::pool::{Admission, Turn};

pub struct Applicant<'a> {
    pub demands: &'a [Demand],
    /// The host of its parent.
    pub home: usize,
    pub rule: Oversubscribe,
    /// Whether it would rather wait than fail, and whether it is waiting already.
    pub is_patient: bool,
    pub is_waiting: bool,
    /// Whether no earlier request of the family waits.
    pub is_oldest: bool,
    /// Whether there is one host and no choice of GPUs, so that nobody else changes the outcome.
    pub has_no_choice: bool,
}

pub enum Verdict {
    Placed {
        placement: Placement,
        held: Held,
        is_forced: bool,
    },
    /// The pool has been asked for a turn.
    NotYet,
    LacksSlots,
    Refused(String),
}

impl Applicant<'_> {
    pub fn apply(&self, slots: &mut Slots, sharing: &mut Sharing) -> Verdict {
        let is_wait = self.rule == Oversubscribe::Wait;
        if is_wait
            && !self.is_waiting
            && let Err(why) = slots.check_size(self.demands, self.home)
        {
            return Verdict::Refused(why);
        }
        if self.rule == Oversubscribe::Yes && self.has_no_choice {
            return self.place(slots, &Turn::default());
        }
        if is_wait || self.is_waiting && self.is_patient {
            let offer = sharing.turn().filter(|turn| turn.admission != Admission::None);
            return offer.map_or(Verdict::LacksSlots, |turn| self.place(slots, turn));
        }
        sharing.ask_for_turn().map_or(Verdict::NotYet, |turn| self.place(slots, turn))
    }

    fn place(&self, slots: &mut Slots, turn: &Turn) -> Verdict {
        let Self { demands, home, rule, .. } = *self;
        let fits = |slots: &Slots, oversubscribe| slots.place(demands, home, oversubscribe).is_ok();
        // A nested run takes its callers' slots if no others are free, as they wait for it.
        let others = match &turn.without_callers {
            Some(fewer) if !slots.beside(&turn.others, |slots| fits(slots, false)) => fewer,
            _ => &turn.others,
        };
        slots.beside(others, |slots| {
            let is_forced = turn.admission == Admission::Forced
                && rule == Oversubscribe::Wait
                && self.is_oldest
                && !fits(slots, false);
            match slots.place(demands, home, rule == Oversubscribe::Yes || is_forced) {
                Ok(placement) => {
                    Verdict::Placed { held: slots.hold(&placement), placement, is_forced }
                }
                Err(_) if self.is_patient && !is_forced && fits(slots, true) => Verdict::LacksSlots,
                Err(why) => Verdict::Refused(why),
            }
        })
    }
}

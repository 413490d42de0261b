//! The hub's part in its job's pool: it tells what the family holds, and takes more only in its turn.
//!
//! A family enters a pool when it first needs a turn, or when one asks it to. Only in the first case
//! does it start another if that pool dies.

use super::Event;
use super::context::{Context, Post, Timer};
use crate::engine::launch::{Command, PoolNews, Report};
use crate::engine::placement::Slots;
use crate::wire::pool::{Admission, Contact, Stance, Turn, Update};
use std::time::Duration;

/// How long the slots of a world's first ranks to end are kept for those of the rest. If they came
/// free one by one, the next runs would be scattered over them.
const RELEASE_TIME: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Sharing {
    membership: Membership,
    /// Whether it has ever needed a turn.
    is_active: bool,
    /// Until the hub has done all that is due.
    turn: Option<Turn>,
    owes_update: bool,
    /// Whether anything has asked for a turn since [`Sharing::begin_review`].
    wants_turn: bool,
    /// Absent if the pool has been told nothing yet.
    told: Option<Stance>,
    told_load: u32,
    is_holding_back: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Membership {
    #[default]
    Outside,
    Entering,
    Member,
    /// It has no pool, and so it is always its turn.
    Alone,
}

impl Sharing {
    pub fn alone() -> Self {
        Self { membership: Membership::Alone, turn: Some(Turn::default()), ..Self::default() }
    }

    pub fn hear(&mut self, cx: &mut Context, slots: &mut Slots, news: PoolNews) {
        match news {
            PoolNews::Entered if self.membership == Membership::Member => {}
            PoolNews::Entered => {
                (self.membership, self.turn, self.told) = (Membership::Member, None, None);
            }
            PoolNews::Turn(turn) => {
                slots.forget_neighbours();
                (self.turn, self.owes_update) = (Some(turn), true);
            }
            PoolNews::MissedTurn => self.owes_update = true,
            PoolNews::Unreachable(why) if self.is_active => {
                cx.say(format!("ranks may land where those of the job's other runs are, as {why}"));
                *self = Self::alone();
            }
            PoolNews::Lost | PoolNews::Unreachable(_) => {
                *self = Self { is_active: self.is_active, ..Self::default() };
            }
        }
    }

    /// A pool that has started asks the family to enter. False if that has another.
    pub fn accept(&mut self, cx: &mut Context, invitation: Contact) -> bool {
        if self.membership == Membership::Outside {
            self.membership = Membership::Entering;
            cx.command(Command::EnterPool(Some(invitation)));
        }
        self.membership == Membership::Entering
    }

    pub fn begin_review(&mut self) {
        self.wants_turn = false;
    }

    pub fn turn(&self) -> Option<&Turn> {
        self.turn.as_ref()
    }

    /// The same, but a turn is asked for if there is none.
    pub fn ask_for_turn(&mut self) -> Option<&Turn> {
        self.wants_turn |= self.turn.is_none();
        self.turn()
    }

    /// Ends the turn, and tells the pool what has changed. `stance` is asked only if that is needed.
    pub fn report(
        &mut self,
        cx: &mut Context,
        slots: &mut Slots,
        has_need: bool,
        stance: impl FnOnce() -> Stance,
    ) {
        let is_new_need = !self.is_active && (self.wants_turn || has_need);
        self.is_active |= is_new_need;
        match self.membership {
            Membership::Outside if self.is_active => {
                self.membership = Membership::Entering;
                cx.command(Command::EnterPool(None));
            }
            Membership::Alone => {
                self.turn = Some(Turn::default());
                let stance = has_need.then(stance).unwrap_or_default();
                if stance.is_stuck && stance.need.is_some_and(|need| need.may_be_forced) {
                    let turn = Turn { admission: Admission::Forced, ..Turn::default() };
                    cx.post(Post::Event(Event::Launcher(Report::Pool(PoolNews::Turn(turn)))));
                }
            }
            Membership::Entering | Membership::Member if is_new_need => {
                cx.command(Command::EnterPool(None));
                self.report(cx, slots, has_need, stance);
            }
            Membership::Member => {
                self.update(cx, slots, Stance { wants_turn: self.wants_turn, ..stance() })
            }
            Membership::Outside | Membership::Entering => {}
        }
    }

    fn update(&mut self, cx: &mut Context, slots: &mut Slots, stance: Stance) {
        let (load, is_unchanged) = (slots.total_load(), self.told.as_ref() == Some(&stance));
        if is_unchanged && load < self.told_load && !self.owes_update {
            if !std::mem::replace(&mut self.is_holding_back, true) {
                cx.timers.set(Timer::Release, RELEASE_TIME);
            }
            if cx.timers.is_set(Timer::Release) {
                return;
            }
        }
        cx.timers.cancel(Timer::Release);
        (self.told_load, self.is_holding_back) = (load, false);
        let holdings = slots.take_changes(self.told.is_none());
        let ends_turn = std::mem::take(&mut self.owes_update);
        self.turn = None;
        if ends_turn || !holdings.is_empty() || !is_unchanged {
            self.told = Some(stance.clone());
            cx.command(Command::TellPool(Box::new(Update { holdings, stance, ends_turn })));
        }
    }
}

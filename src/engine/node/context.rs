//! What the parts of a node's engine share: its timers and its queue of actions.

use super::Action;
use crate::engine::timers::{self, Timers};
use crate::wire::link::{LinkId, Message, Up};
use std::collections::VecDeque;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// Tasks stop waiting for the hub's welcome.
    Release,
    /// So does slurmstepd.
    ReleaseStepd,
    /// The tasks that have not come are given up.
    Tasks,
    /// A rank has left a message unfinished.
    Message(u32),
    /// A rank has outlived its connection.
    HangUp(u32),
    /// slurmstepd has not said how a rank ended.
    Status(u32),
    /// A wrapper has outlived its program, whose status is unknown.
    Wrapper(u32),
    /// See whether a wrapped program has ended.
    Vigil(u32),
    /// A task's next program stops waiting for the other ranks.
    Turn(u32),
    Kill,
    /// Without a hub, the ranks are killed.
    Orphaned,
    /// With the program's number.
    KillProgram(u32),
    /// See whether the ranks have stopped.
    Look,
    /// SIGTSTP was not followed by a stop.
    Thaw,
}

impl timers::Key for Timer {
    fn pauses(&self) -> bool {
        matches!(self, Self::Tasks | Self::Message(_) | Self::HangUp(_))
    }
}

pub struct Context<T> {
    pub timers: Timers<Timer>,
    actions: VecDeque<Action<T>>,
}

impl<T> Default for Context<T> {
    fn default() -> Self {
        Self { timers: Timers::default(), actions: VecDeque::new() }
    }
}

impl<T> Context<T> {
    pub fn act(&mut self, action: Action<T>) {
        self.actions.push_back(action);
    }

    pub fn tell(&mut self, news: Up) {
        self.act(Action::Send(LinkId::HUB, Message::Up(news)));
    }

    pub fn next_action(&mut self) -> Option<Action<T>> {
        self.actions.pop_front()
    }
}

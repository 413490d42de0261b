//! What the parts of a node's engine share: its timers and its queue of actions.

use super::Action;
use crate::engine::timers::{self, Timers};
use crate::engine::topics::Topics;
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
    /// The topics of the warnings that the hub has been sent.
    warned: Topics,
}

impl<T> Default for Context<T> {
    fn default() -> Self {
        Self { timers: Timers::default(), actions: VecDeque::new(), warned: Topics::default() }
    }
}

impl<T> Context<T> {
    /// Drops a warning that is repeated, as a flood of them would pile up for a slow hub.
    pub fn act(&mut self, action: Action<T>) {
        if let Action::Send(_, Message::Up(Up::Warn { topic, .. })) = &action
            && !self.warned.insert(topic.clone())
        {
            return;
        }
        self.actions.push_back(action);
    }

    pub fn tell(&mut self, news: Up) {
        self.act(Action::Send(LinkId::HUB, Message::Up(news)));
    }

    pub fn next_action(&mut self) -> Option<Action<T>> {
        self.actions.pop_front()
    }
}

#[test]
fn a_warning_goes_to_the_hub_once() {
    let mut cx = Context::<()>::default();
    for topic in ["one", "two", "one", "two"] {
        cx.tell(Up::Warn { topic: topic.into(), line: String::new() });
    }
    assert_eq!(std::iter::from_fn(|| cx.next_action()).count(), 2);
}

//! What every part of the hub shares: the timers, and the actions that wait to be taken.

use super::Action;
use crate::engine::launch::{Command, SpawnId};
use crate::engine::timers::{self, Timers};
use crate::model::{Proc, Reply, Time, WorldId};
use crate::wire::link::{Down, LinkId, Message};
use std::collections::VecDeque;

/// Every deadline of a hub.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// Every node of the world must have joined.
    Join(WorldId),
    /// The next, harder measure to end the world is due.
    Kill(WorldId),
    /// The world's last messages must have arrived.
    Linger(WorldId),
    /// The world has outlived a node server that it was not using.
    Vanished(WorldId),
    /// Nothing is left of the world but nodes that it has lost, which its launch still waits for.
    Remains(WorldId),
    /// The spawn must be answered.
    Spawn(SpawnId),
    /// The spawn has stayed in its stage for too long.
    Stage(SpawnId),
    /// The nodes must have answered it.
    RollCall(u64),
    Lookup(u64),
    /// The job's other hubs are to be sought, or must have answered.
    Search,
    Pongs,
    /// A command of the user's must have left the queue, or have been confirmed by the nodes.
    Order(u64),
    /// A symptom has waited long enough for a better explanation.
    Patience(u64),
    /// The line for the world's failure must be said, whoever has yet to report.
    Inquest(WorldId),
    /// The world's failure no longer counts as its reaction to a spawn that failed.
    Reaction(WorldId),
    /// The controller must have said how the job stands, or is to be asked again.
    JobAnswer,
    JobCheck,
    /// The end of `srun --wait`.
    Wait,
    /// Until this, another SIGINT kills the family.
    Interrupt,
}

impl timers::Key for Timer {
    fn pauses(&self) -> bool {
        matches!(self, Self::Join(_) | Self::Spawn(_) | Self::Lookup(_) | Self::Wait)
    }
}

/// Where the answer to a rank's request goes.
#[derive(Clone, Copy)]
pub struct Requester {
    pub link: LinkId,
    pub sequence: u64,
    pub proc: Proc,
}

#[derive(Default)]
pub struct Context {
    pub timers: Timers<Timer>,
    actions: VecDeque<Action>,
}

impl Context {
    pub fn now(&self) -> Time {
        self.timers.now()
    }

    pub fn act(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn command(&mut self, command: Command) {
        self.act(Action::Launcher(command));
    }

    pub fn send(&mut self, link: LinkId, message: Message) {
        self.act(Action::Send(link, message));
    }

    pub fn tell_node(&mut self, link: LinkId, message: Down) {
        self.send(link, Message::Down(message));
    }

    pub fn reply(&mut self, to: Requester, reply: Reply) {
        self.send(to.link, Message::Reply { sequence: to.sequence, reply });
    }
}

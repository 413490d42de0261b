//! What every part of the hub shares: the timers, the queue of posts, and the actions that wait to
//! be taken.

use super::failures::Killing;
use super::spawns::{Answer, Created, Why};
use super::symptom::Case;
use super::{Action, Event};
use crate::engine::launch::{Command, SpawnId};
use crate::engine::timers::{self, Timers};
use crate::engine::topics::Topics;
use crate::model::{Proc, Reply, Time, WorldId};
use crate::wire::link::{Deaths, Down, LinkId, Message};
use std::collections::{BTreeSet, VecDeque};

/// Every deadline of a hub.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// The spawn must have its world.
    Spawn(SpawnId),
    /// It stops waiting for free slots.
    Slots(SpawnId),
    /// The user is told that it waits.
    LongWait(SpawnId),
    /// The pool is told of the slots that some ranks of a world have left.
    Release,
    /// Its launch takes so long that the job may be suspended.
    SlowLaunch(SpawnId),
    /// The controller must have said whether the job has changed under it.
    Recheck(SpawnId),
    /// The next, harder way to stop its launch is due.
    Stop(SpawnId),
    /// The nodes must have reported the ranks that were dying when a spawn came.
    DeathCheck(u64),

    /// Every rank of the spawned world must run its program.
    Start(WorldId),
    /// Every node of the world must have joined.
    Join(WorldId),
    /// The world's nodes have not killed it, so the launcher must.
    Cancel(WorldId),
    /// That has not worked either, and its launch is no longer waited for.
    GiveUp(WorldId),
    /// The world's last messages must have arrived.
    Linger(WorldId),
    /// The world has outlived a node server that it was not using.
    Vanished(WorldId),
    /// Nothing is left of the world but nodes that it has lost, which its launch still waits for.
    Remains(WorldId),

    /// A case has waited as long as the policy says.
    Patience(u64),
    /// The line for an incident must be said, whoever has yet to report.
    Reports(u64),
    /// The world's failure no longer counts as its reaction to a spawn that failed.
    Reaction(WorldId),

    /// A signal that the launcher has had is not one that Slurm is sending the ranks too.
    Held(i32),
    /// Until this, the launcher's signal is one that Slurm has just sent the ranks.
    Echo(i32),
    /// Until this, another SIGINT kills the family.
    Interrupt,
    /// Until this, ranks may be acting on a signal.
    Signalled,
    /// The ranks have had their time to end after the launcher's SIGTERM.
    Grace,
    /// The end of `srun --wait`.
    Wait,

    Lookup(u64),
    /// Other hubs are to be sought, or must have answered.
    Search,
    Pongs,
    /// A command of the user's must have left the queue, or have been confirmed by the nodes.
    Order(u64),
    /// The controller must have said how the job stands, or is to be asked again.
    JobAnswer,
    JobCheck,
}

impl timers::Key for Timer {
    fn pauses(&self) -> bool {
        use Timer::*;
        matches!(self, Spawn(_) | Slots(_) | Start(_) | Join(_) | Lookup(_) | Wait)
    }
}

/// What one part of the hub has found, and others must act on. A part changes its own state first.
pub enum Post {
    /// An event that was held back.
    Event(Event),
    Created(Box<Created>),
    /// Every rank of a spawned world runs its program.
    Started(WorldId, Answer),
    /// With its world, if it had one.
    SpawnFailed(Answer, Why, Option<WorldId>),
    Symptom(Box<Case>),
    /// A world cannot start, for the reason in the order.
    NotStarted(WorldId, Killing),
    Kill(Killing),
    /// A world of another hub, to which this one is connected, has failed: why, and with what status.
    PeerFailed(WorldId, String, u8),
    /// The hub of a world is gone. With this hub's worlds that were connected to it.
    PeerLost(WorldId, Vec<WorldId>),
    /// These worlds, of any hub, run on and must be told.
    Deaths(Deaths, BTreeSet<WorldId>),
    /// Every rank of a world has finalized or ended.
    Through(WorldId),
    /// A world's launch has ended, and its last node has left.
    HeardOut(WorldId),
    /// No failure is left to judge of such a world.
    Over(WorldId),
    /// A world's failure has been dealt with, and its tasks may run their next programs.
    Afresh(WorldId),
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
    posts: VecDeque<Post>,
    actions: VecDeque<Action>,
    /// The topics of the latest lines, which are not said again.
    topics: Topics,
}

impl Context {
    pub fn now(&self) -> Time {
        self.timers.now()
    }

    pub fn post(&mut self, post: Post) {
        self.posts.push_back(post);
    }

    pub fn next_post(&mut self) -> Option<Post> {
        self.posts.pop_front()
    }

    pub fn has_posts(&self) -> bool {
        !self.posts.is_empty()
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

    /// Gives the user a line, once.
    pub fn say(&mut self, line: String) {
        self.say_about(line.clone(), line);
    }

    /// Gives the user a line, unless there has been one on the same topic.
    pub fn say_about(&mut self, topic: String, line: String) {
        if self.topics.insert(topic) {
            self.act(Action::Say(line));
        }
    }

    pub fn has_spoken(&self) -> bool {
        !self.topics.is_empty()
    }
}

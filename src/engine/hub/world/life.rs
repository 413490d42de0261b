//! The life of a world, from the moment that its spawn has made it.
//!
//! ```text
//! while its launch lasts:   Starting ──▶ Running ◀─▶ Suspended      each ─▶ Killed
//!                              │            │            │                    │
//!                              ▼            ▼            │                    ▼
//! while it is heard out:    Unstarted ──▶ Exited ◀───────┘          each ─▶ Dead
//!                                           └─────────▶ Ended ◀───────────────┘
//! ```

use super::World;
use crate::engine::hub::Action;
use crate::engine::hub::context::{Context, Post, Timer};
use crate::engine::hub::departures::Departures;
use crate::engine::hub::spawns::{Answer, Why};
use crate::engine::launch::{Command, LaunchEnd, Stop};
use crate::engine::placement::Slots;
use crate::model::{Exit, Proc};
use crate::wire::control::State;
use crate::wire::link::Down;
use std::mem::replace;
use std::time::Duration;

/// How long each measure has to end a world before the next is taken.
const MEASURE_TIME: Duration = Duration::from_secs(5);

/// How long after its launch has ended a world's last messages may arrive.
const LINGER: Duration = Duration::from_secs(2);

pub enum Life {
    /// Some rank has yet to exec its program, and whoever has asked for the world waits.
    Starting(Answer),
    Running,
    /// By `brood suspend` or Ctrl-Z.
    Suspended,
    /// Its nodes have been told to kill it.
    Killed,
    /// Its nodes' last messages may yet show that it had started.
    Unstarted(Answer, LaunchEnd),
    Exited(LaunchEnd),
    /// It has been killed, and its launch has ended.
    Dead(LaunchEnd),
    /// It is remembered only as the parent of others.
    Ended,
}

impl World {
    /// A node has exec'd its programs.
    pub fn node_started(&mut self, cx: &mut Context) {
        if !self.roster.count_started() {
            return;
        }
        let answer;
        (answer, self.life) = match replace(&mut self.life, Life::Ended) {
            Life::Starting(answer) => (answer, Life::Running),
            Life::Unstarted(answer, end) => (answer, Life::Exited(end)),
            life => return self.life = life,
        };
        cx.timers.cancel(Timer::Start(self.id()));
        cx.post(Post::Started(self.id(), answer));
    }

    pub fn set_suspended(&mut self, suspended: bool) {
        if let Life::Running | Life::Suspended = self.life {
            self.life = if suspended { Life::Suspended } else { Life::Running };
        }
    }

    /// Takes [`Timer::Start`].
    pub fn start_is_late(&mut self, cx: &mut Context) {
        let missing = match self.launch_is_stopped {
            true => Why::STOPPED,
            false => Why::Late("its processes did not start"),
        };
        self.kill(cx, None, missing);
    }

    /// Kills it through its nodes, and through the launcher where those cannot hear. If it has not
    /// started, whoever waits for that is told `why`.
    pub fn kill(&mut self, cx: &mut Context, lost: Option<Proc>, why: Why) {
        let id = self.id();
        let (answer, end) = match replace(&mut self.life, Life::Killed) {
            life @ (Life::Killed | Life::Dead(_) | Life::Ended) => return self.life = life,
            Life::Starting(answer) => (Some(answer), None),
            Life::Running | Life::Suspended => (None, None),
            Life::Unstarted(answer, end) => (Some(answer), Some(end)),
            Life::Exited(end) => (None, Some(end)),
        };
        cx.timers.cancel(Timer::Start(id));
        cx.timers.cancel(Timer::Join(id));
        answer
            .into_iter()
            .for_each(|answer| cx.post(Post::SpawnFailed(answer, why.clone(), Some(id))));
        if let Some(end) = end {
            // A launch that was killed may have left its world running.
            if let Exit::Signal(_) = end.exit {
                self.departures.note_cancel();
                cx.command(Command::Cancel(id));
            }
            self.life = Life::Dead(end);
        } else {
            self.hasten(cx);
            cx.timers.set(Timer::Cancel(id), MEASURE_TIME);
            if self.roster.is_frozen() || self.roster.losses().next().is_some() {
                self.cancel(cx);
            }
        }
        self.broadcast(cx, &Down::Kill { lost });
    }

    /// Lets nothing hold up the end of its launch.
    pub fn hasten(&mut self, cx: &mut Context) {
        self.launch_is_stopped = false;
        self.launch.inspect(|&spawn| cx.command(Command::Hasten { spawn }));
    }

    /// Whether it is over but for a launch that a signal has stopped.
    pub fn is_held_up_by_launch(&self) -> bool {
        let has_left = self.roster.all_have_joined() && !self.roster.any_is_joined();
        self.launch_is_stopped && (has_left || self.is_killed())
    }

    /// Also takes [`Timer::Cancel`].
    pub fn cancel(&mut self, cx: &mut Context) {
        self.departures.note_cancel();
        cx.timers.cancel(Timer::Cancel(self.id()));
        cx.timers.set(Timer::GiveUp(self.id()), MEASURE_TIME);
        cx.command(Command::Cancel(self.id()));
    }

    /// A node is lost, so a kill that was only slow may now never end.
    pub(super) fn press_kill(&mut self, cx: &mut Context) {
        if matches!(self.life, Life::Killed) && !cx.timers.is_set(Timer::Cancel(self.id())) {
            cx.timers.set_once(Timer::GiveUp(self.id()), MEASURE_TIME);
        }
    }

    /// Takes [`Timer::GiveUp`]. `status` is the family's.
    pub fn give_up(&mut self, cx: &mut Context, status: u8) {
        match self.launch {
            Some(spawn) => cx.command(Command::Stop { spawn, how: Stop::Kill }),
            // With all its nodes in reach it is only slow, as when it dumps core or feeds a pager.
            None if self.roster.all_are_in_reach() => {}
            None => cx.act(Action::Abandon(status)),
        }
    }

    pub fn launch_ended(&mut self, cx: &mut Context, end: LaunchEnd) {
        self.life = match replace(&mut self.life, Life::Ended) {
            Life::Starting(answer) => Life::Unstarted(answer, end),
            Life::Running | Life::Suspended => Life::Exited(end),
            Life::Killed => Life::Dead(end),
            life => return self.life = life,
        };
        self.launch_is_stopped = false;
        for timer in [Timer::Join, Timer::Cancel, Timer::GiveUp] {
            cx.timers.cancel(timer(self.id()));
        }
        cx.timers.set(Timer::Linger(self.id()), LINGER);
        self.outcome().inspect(|_| cx.post(Post::HeardOut(self.id())));
    }

    /// Lets go of all that it holds.
    pub fn end(&mut self, cx: &mut Context, slots: &mut Slots) {
        self.life = Life::Ended;
        self.description.spawned = None;
        self.departures = Departures::default();
        self.roster.close(cx, slots);
        self.bindings.release_all(slots);
        for timer in [Timer::Linger, Timer::Vanished, Timer::Remains, Timer::Reaction] {
            cx.timers.cancel(timer(self.id()));
        }
    }

    pub fn state(&self) -> State {
        match self.life {
            Life::Unstarted(..) | Life::Exited(_) | Life::Dead(_) | Life::Ended => State::Ended,
            Life::Killed => State::Ending,
            _ if self.roster.is_frozen() => State::Frozen,
            Life::Suspended => State::Suspended,
            Life::Running if self.roster.all_have_joined() => State::Running,
            Life::Running | Life::Starting(_) => State::Starting,
        }
    }

    /// Whether its ranks may be running, and are meant to.
    pub fn is_live(&self) -> bool {
        matches!(self.life, Life::Starting(_) | Life::Running | Life::Suspended)
    }

    pub fn is_paused(&self) -> bool {
        matches!(self.state(), State::Frozen | State::Suspended)
    }

    /// Whether it was spawned, and some rank has yet to exec its program.
    pub fn is_unstarted(&self) -> bool {
        matches!(self.life, Life::Starting(_) | Life::Unstarted(..))
    }

    pub fn is_killed(&self) -> bool {
        matches!(self.life, Life::Killed | Life::Dead(_))
    }

    /// How its launch ended, once all its nodes have been heard out as well.
    pub fn outcome(&self) -> Option<&LaunchEnd> {
        let (Life::Unstarted(_, end) | Life::Exited(end) | Life::Dead(end)) = &self.life else {
            return None;
        };
        (!self.roster.any_is_joined()).then_some(end)
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.life, Life::Ended)
    }
}

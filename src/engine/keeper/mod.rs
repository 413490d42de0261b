//! All that a keeper decides. It is told [`Event`]s and the time, and gives [`Action`]s.
//!
//! A keeper is to forked ranks what slurmstepd is to the tasks of a step. It reaps them, passes
//! Slurm's signals on, relays their output, and kills what they leave. `parts` follows its share of
//! each world, and `streams` the output.

mod interface;
mod parts;
mod streams;

pub use interface::{Action, Event, Forked, KeeperSetup, Pipe, PipeId, Remains};

use super::timers::{self, Timers};
use crate::model::output::Date;
use crate::model::{Time, WorldId, limits};
use crate::wire::keeper::{FromKeeper, ToKeeper};
use parts::Parts;
use std::collections::VecDeque;
use std::time::Duration;
use streams::Streams;

/// The next server is started this long after a spawn, so as not to compete with it for a CPU.
const SPARE_PAUSE: Duration = Duration::from_millis(15);

/// Every deadline of a keeper.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    /// Those who hold the output of ranks that have ended are no longer waited for.
    Holders(WorldId),
    /// Nor is a filter that is still at work.
    Filters(WorldId),
    /// Nor is anyone, as the world is being killed.
    LastWords(WorldId),
    /// See again what the ranks have left.
    Look(WorldId),
    /// The node server must have followed its ranks.
    Server(WorldId),
    /// An unfinished line is passed on.
    Prompt(PipeId),
    Spare,
    /// Without a launcher, the ranks are killed.
    Orphaned,
}

impl timers::Key for Timer {
    /// These stand still while the launcher's reader is behind, as that holds up whoever writes.
    fn pauses(&self) -> bool {
        matches!(self, Self::Holders(_) | Self::Filters(_) | Self::Prompt(_))
    }
}

/// What `parts` and `streams` share.
#[derive(Default)]
struct Context {
    timers: Timers<Timer>,
    actions: VecDeque<Action>,
}

impl Context {
    fn act(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    fn tell(&mut self, news: FromKeeper) {
        self.act(Action::Send(news));
    }
}

pub struct Keeper {
    setup: KeeperSetup,
    cx: Context,
    parts: Parts,
    streams: Streams,
    has_launcher: bool,
    /// Whether Slurm has sent its step SIGTERM.
    is_warned: bool,
    /// How long Slurm then lets ranks live, as the launcher has said.
    slurm_kill_wait: Duration,
}

impl Keeper {
    pub fn new(setup: KeeperSetup) -> Self {
        Self {
            cx: Context::default(),
            parts: Parts::new(setup.host.clone()),
            streams: Streams::default(),
            has_launcher: true,
            is_warned: false,
            slurm_kill_wait: Duration::ZERO,
            setup,
        }
    }

    /// Sets the time for the events that follow.
    pub fn set_time(&mut self, now: Time) {
        self.cx.timers.set_now(now);
    }

    /// Sets the date for the labels that follow. It is asked for only if one of them shows it.
    pub fn set_date(&mut self, date: impl FnOnce() -> Date) {
        self.streams.set_date(date);
    }

    pub fn handle(&mut self, event: Event) {
        let cx = &mut self.cx;
        match event {
            Event::Order(order) => self.obey(order),
            Event::LauncherLost => self.lose_launcher(),
            Event::Signalled(signal) => self.pass_on(signal),
            Event::Forked(world, Forked { ranks, has_server, pipes, refusal }) => {
                pipes.into_iter().for_each(|pipe| self.streams.add(cx, world, pipe));
                self.parts.forked(cx, world, ranks, has_server, refusal);
            }
            Event::RankEnded(proc, exit) => {
                // With a world gone, there is no more reason to put the next server off.
                if self.parts.rank_ended(cx, proc, exit) && cx.timers.is_set(Timer::Spare) {
                    cx.timers.set(Timer::Spare, Duration::ZERO);
                }
            }
            Event::ServerEnded(world, exit) => self.parts.server_ended(cx, world, exit),
            Event::OrphanEnded => self.parts.look_again(cx),
            Event::Examined(world, remains) => {
                self.parts.examined(cx, &mut self.streams, world, remains);
            }
            Event::Swept(world) => self.parts.swept(world),
            Event::Readable(pipe) => self.streams.readable(pipe),
            Event::Read(pipe, text) => self.streams.read(cx, pipe, text),
            Event::PipeEnded(pipe) => self.streams.ended(cx, pipe),
            Event::FileWritten { world, length, failure } => {
                self.streams.file_written(world, length);
                failure.into_iter().for_each(|reason| cx.tell(FromKeeper::LostOutput(reason)));
            }
        }
        self.settle();
    }

    /// Acts on the timers that have run out. Events that are ready should come first.
    pub fn expire(&mut self) {
        while let Some(timer) = self.cx.timers.expire() {
            let cx = &mut self.cx;
            match timer {
                Timer::Server(world) => cx.act(Action::SignalServer(world, libc::SIGKILL)),
                Timer::Prompt(pipe) => self.streams.prompt(cx, pipe),
                Timer::Spare => cx.act(Action::StartSpareServer),
                Timer::Orphaned => self.parts.kill_all(cx),
                Timer::Holders(world) | Timer::Filters(world) | Timer::LastWords(world) => {
                    cx.timers.cancel(Timer::Look(world));
                }
                Timer::Look(_) => {}
            }
        }
        self.settle();
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.cx.actions.pop_front()
    }

    /// The pipe whose turn it is to be read once, for [`Event::Read`] or [`Event::PipeEnded`].
    pub fn next_read(&mut self) -> Option<PipeId> {
        self.streams.next_read()
    }

    pub fn next_deadline(&self) -> Option<Time> {
        if self.streams.can_read() { Some(Time::ZERO) } else { self.cx.timers.next_deadline() }
    }

    /// Whether nothing is left to do.
    pub fn has_finished(&self) -> bool {
        !self.has_launcher && self.parts.is_empty()
    }

    fn settle(&mut self) {
        self.cx.timers.set_paused(self.streams.is_held_up());
        self.parts.advance(&mut self.cx, &self.streams);
    }

    fn obey(&mut self, order: ToKeeper) {
        let cx = &mut self.cx;
        match order {
            ToKeeper::Start(part) => {
                // Most families never spawn, so only a child is taken for a sign of more to come.
                if part.has_parent {
                    cx.timers.set(Timer::Spare, SPARE_PAUSE);
                } else {
                    self.streams.set_window(limits::output_window(part.layout.nodes()));
                }
                self.slurm_kill_wait = part.grace.of_slurm;
                self.parts.add(part.contact.world, part.grace.own);
                cx.act(Action::Fork(part));
            }
            ToKeeper::Hasten(world) => self.parts.hasten(cx, world),
            ToKeeper::Kill(world) => self.parts.kill(cx, world),
            ToKeeper::Written { length, closed } => self.streams.written(cx, length, closed),
            ToKeeper::Input(text) => {
                if text.is_empty() {
                    self.streams.end_input();
                }
                cx.act(Action::Input(text));
            }
        }
    }

    /// Does for the ranks and their servers what Slurm has done only for the keeper.
    fn pass_on(&mut self, signal: i32) {
        let cx = &mut self.cx;
        cx.tell(FromKeeper::Signalled(signal));
        if signal == libc::SIGTERM {
            self.is_warned = true;
            // First, so that the hub hears of it before it hears of a rank that it has ended.
            self.parts.warn_all(cx);
            if cx.timers.is_set(Timer::Orphaned) {
                cx.timers.set(Timer::Orphaned, limits::orphan_time(self.slurm_kill_wait));
            }
        }
        if self.setup.slurm_signals_ranks {
            return;
        }
        for world in self.parts.worlds() {
            if matches!(signal, libc::SIGTSTP | libc::SIGCONT) {
                cx.act(Action::SignalServer(world, signal));
            }
            cx.act(Action::SignalRanks(world, signal));
        }
    }

    /// When Slurm ends a job, the launcher dies with the batch script, and the ranks have yet to
    /// save their work.
    fn lose_launcher(&mut self) {
        self.has_launcher = false;
        self.streams.discard_relayed();
        let time = match (self.setup.in_step, self.is_warned) {
            (false, _) => return self.parts.kill_all(&mut self.cx),
            (true, false) => limits::WARNING_TIME,
            (true, true) => limits::orphan_time(self.slurm_kill_wait),
        };
        self.cx.timers.set(Timer::Orphaned, time);
    }
}

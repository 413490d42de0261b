//! The keeper's share of each world, from its start until nothing of it is left.
//!
//! ```text
//! Running ─▶ Draining ◀─▶ Examining ─▶ Closing
//! ```
//!
//! A rank's output may still be on its way when the rank has ended, in a `tee` or a `gzip`. So what
//! the ranks have left is killed only once it has closed their streams, or its time is up.

use super::streams::Streams;
use super::{Action, Context, Remains, Timer};
use crate::model::{Exit, Proc, WorldId, limits};
use crate::wire::keeper::FromKeeper;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// How long a node server may outlast its ranks.
const SERVER_TIME: Duration = Duration::from_secs(5);

/// How long a filter has to pass on what the ranks of a world that is being killed wrote last.
const LAST_WORDS_TIME: Duration = Duration::from_secs(1);

/// How often a filter is seen to be still at work. Its end is noticed at once.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);

/// How soon a process that has only just been forked is looked at again.
const START_INTERVAL: Duration = Duration::from_millis(10);

pub struct Parts {
    host: String,
    parts: BTreeMap<WorldId, PartState>,
    /// Those that have no rank left.
    ending: BTreeSet<WorldId>,
}

struct PartState {
    stage: Stage,
    server: Server,
    /// The ranks that run, and those that have failed.
    ranks: BTreeSet<u32>,
    failed: Vec<(u32, Exit)>,
    /// Whether its world is being killed.
    is_doomed: bool,
    /// Whether it could not be started in full, so that its server waits in vain for more ranks.
    is_refused: bool,
    /// How long those who hold its output are waited for.
    patience: Duration,
    /// That, once its ranks have been told to end: a program may outlive its wrapper to save its work.
    grace: Duration,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Running,
    /// The ranks have ended, and their output is waited for.
    Draining,
    Examining,
    /// What the ranks had left is killed. Its server and its last output are waited for.
    Closing,
}

#[derive(Clone, Copy, PartialEq)]
enum Server {
    Running,
    /// Its files are removed once no rank can make more.
    Dead,
    Sweeping,
    Gone,
}

impl Parts {
    pub fn new(host: String) -> Self {
        Self { host, parts: BTreeMap::new(), ending: BTreeSet::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    pub fn worlds(&self) -> Vec<WorldId> {
        self.parts.keys().copied().collect()
    }

    pub fn add(&mut self, world: WorldId, grace: Duration) {
        let part = PartState {
            stage: Stage::Running,
            server: Server::Gone,
            ranks: BTreeSet::new(),
            failed: Vec::new(),
            is_doomed: false,
            is_refused: false,
            patience: limits::OUTPUT_HOLDERS_TIME,
            grace: grace.max(limits::OUTPUT_HOLDERS_TIME),
        };
        self.parts.insert(world, part);
    }

    /// A part that is refused is killed only once the hub has heard why, which would otherwise take
    /// that kill for the cause.
    pub fn forked(
        &mut self,
        cx: &mut Context,
        world: WorldId,
        ranks: Vec<u32>,
        has_server: bool,
        refusal: Option<String>,
    ) {
        let Some(part) = self.parts.get_mut(&world) else { return };
        part.ranks.extend(ranks);
        part.server = if has_server { Server::Running } else { Server::Gone };
        if let Some(reason) = refusal {
            part.is_refused = true;
            cx.tell(FromKeeper::Refused(world, reason));
        }
        if part.ranks.is_empty() {
            cx.act(Action::SignalServer(world, libc::SIGKILL));
            self.begin_to_drain(cx, world);
        }
    }

    /// True if it was the part's last.
    pub fn rank_ended(&mut self, cx: &mut Context, Proc { world, rank }: Proc, exit: Exit) -> bool {
        let Some(part) = self.parts.get_mut(&world) else { return false };
        part.ranks.remove(&rank);
        if exit != Exit::Code(0) {
            part.failed.push((rank, exit));
        }
        if matches!(exit.signal(), Some(libc::SIGTERM | libc::SIGHUP | libc::SIGINT)) {
            part.patience = part.grace;
        }
        let is_last = part.ranks.is_empty();
        if is_last {
            self.begin_to_drain(cx, world);
        }
        is_last
    }

    fn begin_to_drain(&mut self, cx: &mut Context, world: WorldId) {
        let Some(part) = self.parts.get_mut(&world) else { return };
        part.stage = Stage::Draining;
        self.ending.insert(world);
        cx.timers.set(Timer::Server(world), SERVER_TIME);
        cx.timers.set(Timer::Holders(world), part.patience);
        cx.timers.set(Timer::Filters(world), limits::OUTPUT_FILTER_TIME);
        if part.is_doomed {
            cx.timers.set(Timer::LastWords(world), LAST_WORDS_TIME);
        }
    }

    pub fn server_ended(&mut self, cx: &mut Context, world: WorldId, exit: Exit) {
        let Some(part) = self.parts.get_mut(&world) else { return };
        if exit == Exit::Code(0) {
            part.server = Server::Gone;
            return;
        }
        part.server = Server::Dead;
        if part.is_doomed {
            cx.act(Action::KillRanks(world));
        }
    }

    pub fn swept(&mut self, world: WorldId) {
        self.parts.entry(world).and_modify(|part| part.server = Server::Gone);
    }

    /// Slurm has sent SIGTERM.
    pub fn warn_all(&mut self, cx: &mut Context) {
        for (&world, part) in &mut self.parts {
            part.patience = part.grace;
            cx.act(Action::WarnServer(world));
        }
    }

    /// A world is being killed. Its node server does that, unless it cannot.
    pub fn hasten(&mut self, cx: &mut Context, world: WorldId) {
        let Some(part) = self.parts.get_mut(&world).filter(|part| !part.is_doomed) else { return };
        part.is_doomed = true;
        if part.stage != Stage::Running {
            cx.timers.set(Timer::LastWords(world), LAST_WORDS_TIME);
        } else if part.is_refused || part.server != Server::Running {
            cx.act(Action::KillRanks(world));
        }
        if part.is_refused {
            cx.act(Action::SignalServer(world, libc::SIGKILL));
        }
    }

    /// Kills the ranks. Their server then ends by itself, and removes its files.
    pub fn kill(&mut self, cx: &mut Context, world: WorldId) {
        self.hasten(cx, world);
        if self.parts.contains_key(&world) {
            cx.act(Action::KillRanks(world));
        }
    }

    pub fn kill_all(&mut self, cx: &mut Context) {
        self.worlds().into_iter().for_each(|world| self.kill(cx, world));
    }

    pub fn look_again(&self, cx: &mut Context) {
        self.ending.iter().for_each(|&world| cx.timers.cancel(Timer::Look(world)));
    }

    pub fn examined(
        &mut self,
        cx: &mut Context,
        streams: &mut Streams,
        world: WorldId,
        remains: Remains,
    ) {
        let Some(part) = self.parts.get_mut(&world) else { return };
        let limit = match remains {
            Remains::Nothing => None,
            Remains::Starting | Remains::Holder => Some(Timer::Holders(world)),
            Remains::BusyFilter => Some(Timer::Filters(world)),
        };
        if limit.is_some_and(|limit| part.has_time(cx, world, limit)) {
            part.stage = Stage::Draining;
            let pause =
                if matches!(remains, Remains::Starting) { START_INTERVAL } else { LOOK_INTERVAL };
            return cx.timers.set(Timer::Look(world), pause);
        }
        let place = format!("step {world} on {}", self.host);
        match remains {
            _ if part.is_doomed => {}
            Remains::Nothing | Remains::Starting => {}
            Remains::Holder => cx.tell(FromKeeper::Remark(format!(
                "a process that {place} had left behind held its output for {} s more, and was \
                 killed: wait for it before the rank ends, or redirect its output",
                part.patience.as_secs()
            ))),
            Remains::BusyFilter => cx.tell(FromKeeper::LostOutput(format!(
                "a filter of the output of {place} was killed, as it had not finished {} s after \
                 the ranks: wait for it before the rank ends",
                limits::OUTPUT_FILTER_TIME.as_secs()
            ))),
        }
        part.stage = Stage::Closing;
        cx.act(Action::KillRanks(world));
        streams.cut(cx, world);
    }

    /// Moves on each part whose ranks have ended.
    pub fn advance(&mut self, cx: &mut Context, streams: &Streams) {
        self.ending.retain(|&world| {
            let Some(part) = self.parts.get_mut(&world) else { return false };
            match part.stage {
                Stage::Draining if part.waits_for_output(cx, world, streams) => {}
                Stage::Draining => {
                    part.stage = Stage::Examining;
                    cx.act(Action::Examine(world));
                }
                Stage::Closing if part.server == Server::Dead => {
                    part.server = Server::Sweeping;
                    cx.act(Action::Sweep(world));
                }
                Stage::Closing if part.server == Server::Gone && streams.are_through(world) => {
                    cx.tell(FromKeeper::Ended(world, std::mem::take(&mut part.failed)));
                    cx.act(Action::Forget(world));
                    for timer in [Timer::Holders, Timer::Filters, Timer::LastWords, Timer::Server] {
                        cx.timers.cancel(timer(world));
                    }
                    self.parts.remove(&world);
                    return false;
                }
                Stage::Running | Stage::Examining | Stage::Closing => {}
            }
            true
        });
    }
}

impl PartState {
    fn waits_for_output(&self, cx: &Context, world: WorldId, streams: &Streams) -> bool {
        cx.timers.is_set(Timer::Look(world))
            || streams.are_open(world) && self.has_time(cx, world, Timer::Holders(world))
    }

    fn has_time(&self, cx: &Context, world: WorldId, limit: Timer) -> bool {
        cx.timers.is_set(if self.is_doomed { Timer::LastWords(world) } else { limit })
    }
}

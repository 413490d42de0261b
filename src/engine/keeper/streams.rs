//! The ranks' standard output and error. Their pipes are read in turn, and only while the writing
//! keeps up, so a rank that writes faster than its reader reads has to wait.

use super::{Action, Context, Pipe, PipeId, Timer};
use crate::model::output::{Buffering, Destination, Lines, Target};
use crate::model::{WorldId, limits};
use crate::wire::keeper::FromKeeper;
use bytes::Bytes;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::Duration;

/// How long an unfinished line is held where it may be a prompt.
const PROMPT_TIME: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Streams {
    streams: HashMap<PipeId, Stream>,
    open: BTreeSet<(WorldId, PipeId)>,
    /// Those that may have something to read, each once.
    ready: VecDeque<PipeId>,
    /// How much has been passed on and not yet written: by the launcher, and to each world's files.
    relayed: usize,
    filed: HashMap<WorldId, usize>,
    /// Without a launcher, ranks may still write, and must not die of SIGPIPE for it.
    discards_relayed: bool,
}

struct Stream {
    world: WorldId,
    to: Destination,
    lines: Lines,
    buffering: Buffering,
    is_ready: bool,
}

impl Streams {
    pub fn add(&mut self, world: WorldId, Pipe { id, to, label, buffering }: Pipe) {
        let lines = Lines::new(label);
        self.streams.insert(id, Stream { world, to, lines, buffering, is_ready: false });
        self.open.insert((world, id));
    }

    pub fn readable(&mut self, id: PipeId) {
        if let Some(stream) = self.streams.get_mut(&id).filter(|stream| !stream.is_ready) {
            stream.is_ready = true;
            self.ready.push_back(id);
        }
    }

    /// Whether as much waits to be written as may.
    pub fn is_held_up(&self) -> bool {
        self.relayed + self.filed.values().sum::<usize>() >= limits::OUTPUT_WINDOW
    }

    pub fn can_read(&self) -> bool {
        !self.ready.is_empty() && !self.is_held_up()
    }

    pub fn next_read(&mut self) -> Option<PipeId> {
        if self.is_held_up() {
            return None;
        }
        let id = self.ready.pop_front()?;
        self.streams.entry(id).and_modify(|stream| stream.is_ready = false);
        Some(id)
    }

    pub fn read(&mut self, cx: &mut Context, id: PipeId, more: Bytes) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        let mut text = stream.lines.push(&more);
        cx.timers.cancel(Timer::Prompt(id));
        match stream.buffering {
            Buffering::None => text.extend(stream.lines.flush()),
            Buffering::Briefly if stream.lines.holds_text() => {
                cx.timers.set(Timer::Prompt(id), PROMPT_TIME);
            }
            Buffering::Briefly | Buffering::Held => {}
        }
        self.pass_on(cx, id, text);
        self.readable(id);
    }

    /// Takes [`Timer::Prompt`].
    pub fn flush(&mut self, cx: &mut Context, id: PipeId) {
        let text = self.streams.get_mut(&id).map(|stream| stream.lines.flush());
        self.pass_on(cx, id, text.unwrap_or_default());
    }

    pub fn ended(&mut self, cx: &mut Context, id: PipeId) {
        let text = self.streams.get_mut(&id).map(|stream| stream.lines.finish());
        self.pass_on(cx, id, text.unwrap_or_default());
        cx.timers.cancel(Timer::Prompt(id));
        if let Some(stream) = self.streams.remove(&id) {
            self.open.remove(&(stream.world, id));
        }
    }

    fn pass_on(&mut self, cx: &mut Context, id: PipeId, text: Vec<u8>) {
        let Some(Stream { world, to, .. }) = self.streams.get(&id).filter(|_| !text.is_empty())
        else {
            return;
        };
        match to {
            Destination::Launcher(_) if self.discards_relayed => {}
            Destination::Launcher(target) => {
                self.relayed += text.len();
                cx.tell(FromKeeper::Output(target.clone(), text.into()));
            }
            Destination::File(name) => {
                *self.filed.entry(*world).or_default() += text.len();
                cx.act(Action::WriteFile { world: *world, name: name.clone(), text: text.into() });
            }
        }
    }

    /// Ranks that write to a target that is `closed` get SIGPIPE, as they would in a pipeline.
    pub fn written(&mut self, cx: &mut Context, length: usize, closed: Option<Target>) {
        self.relayed = self.relayed.saturating_sub(length);
        let Some(closed) = closed.map(Destination::Launcher) else { return };
        for (&id, _) in self.streams.iter().filter(|(_, stream)| stream.to == closed) {
            cx.act(Action::Cut(id));
        }
    }

    pub fn file_written(&mut self, world: WorldId, length: usize) {
        self.filed.entry(world).and_modify(|unwritten| *unwritten -= length);
        self.filed.retain(|_, unwritten| *unwritten > 0);
    }

    pub fn discard_relayed(&mut self) {
        (self.discards_relayed, self.relayed) = (true, 0);
    }

    /// Takes what a world's pipes hold now, however far behind the writing is, and closes them.
    pub fn cut(&self, cx: &mut Context, world: WorldId) {
        self.of(world).for_each(|id| cx.act(Action::Cut(id)));
    }

    pub fn are_open(&self, world: WorldId) -> bool {
        self.of(world).next().is_some()
    }

    /// Whether all of a world's output has been sent to the launcher, or written to its files.
    pub fn are_through(&self, world: WorldId) -> bool {
        !self.are_open(world) && !self.filed.contains_key(&world)
    }

    fn of(&self, world: WorldId) -> impl Iterator<Item = PipeId> {
        self.open.range((world, PipeId(0))..=(world, PipeId(usize::MAX))).map(|&(_, id)| id)
    }
}

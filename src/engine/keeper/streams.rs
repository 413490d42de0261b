//! The ranks' standard output and error. Their pipes are read in turn, and only while the writing
//! keeps up, so a rank that writes faster than its reader reads has to wait.

use super::{Action, Context, Pipe, PipeId, Timer};
use crate::model::output::{
    self, Buffering, Date, Destination, Heading, Lines, Moment, Target, Writer,
};
use crate::model::{Proc, Time, WorldId, limits};
use crate::wire::keeper::FromKeeper;
use bytes::Bytes;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::Duration;

/// How long an unfinished line is held where it may be a prompt or a progress bar.
const PROMPT_TIME: Duration = Duration::from_millis(200);

/// The C library writes to a pipe in multiples of this, wherever in a line that ends. Python and C++
/// write larger pieces of any size.
const STDIO_BLOCK: usize = 4096;

/// A read of this size is worth passing on in two pieces, to save copying it.
const LARGE_READ: usize = 64 << 10;

#[derive(Default)]
pub struct Streams {
    streams: HashMap<PipeId, Stream>,
    open: BTreeSet<(WorldId, PipeId)>,
    /// Those that may have something to read, each once.
    ready: VecDeque<PipeId>,
    /// How much has been passed on and not yet written: by the launcher, and to each world's files.
    relayed: usize,
    filed: HashMap<WorldId, usize>,
    /// How much that may be, if not the usual.
    window: Option<usize>,
    /// Without a launcher, ranks may still write, and must not die of SIGPIPE for it.
    discards_relayed: bool,
    input_has_ended: bool,
    /// Absent until a label shows it.
    date: Option<Date>,
}

struct Stream {
    world: WorldId,
    pipe: Pipe,
    lines: Lines,
    started: Time,
    is_ready: bool,
    /// Whether it is a terminal whose reader has gone.
    is_broken: bool,
}

impl Streams {
    pub fn add(&mut self, cx: &mut Context, world: WorldId, pipe: Pipe) {
        for to in &pipe.to {
            // A file of an earlier run is emptied even if this one writes nothing.
            if let Destination::Launcher(target @ Target::NewFile(_)) = to {
                let heading = Heading { target: target.clone(), writer: None, label: Bytes::new() };
                cx.tell(FromKeeper::Output(heading, Bytes::new()));
            }
        }
        if pipe.label.has_date() {
            self.date.get_or_insert_default();
        }
        let (id, lines, started) = (pipe.id, Lines::new(pipe.label.clone()), cx.timers.now());
        let stream = Stream { world, pipe, lines, started, is_ready: false, is_broken: false };
        self.streams.insert(id, stream);
        self.open.insert((world, id));
    }

    pub fn set_window(&mut self, size: usize) {
        self.window = Some(size);
    }

    pub fn end_input(&mut self) {
        self.input_has_ended = true;
    }

    pub fn set_date(&mut self, date: impl FnOnce() -> Date) {
        if let Some(shown) = &mut self.date {
            *shown = date();
        }
    }

    pub fn readable(&mut self, id: PipeId) {
        if let Some(stream) = self.streams.get_mut(&id).filter(|stream| !stream.is_ready) {
            stream.is_ready = true;
            self.ready.push_back(id);
        }
    }

    /// Whether as much waits to be written as may.
    pub fn is_held_up(&self) -> bool {
        self.relayed + self.filed.values().sum::<usize>()
            >= self.window.unwrap_or(limits::OUTPUT_WINDOW)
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

    pub fn read(&mut self, cx: &mut Context, id: PipeId, mut more: Bytes) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        // A terminal gives its writer an error, which `printf` hides, where a pipe gives a signal.
        if !more.is_empty() && std::mem::take(&mut stream.is_broken) {
            cx.act(Action::SignalRanks(stream.world, libc::SIGPIPE));
            return cx.act(Action::Cut(id));
        }
        let (buffering, first_end) = (stream.pipe.buffering, memchr::memchr(b'\n', &more));
        let may_ask = stream.pipe.reads_input && !self.input_has_ended;
        let may_prompt =
            buffering == Buffering::Briefly && !is_full_buffer(&stream.pipe, &more, may_ask);

        if let Some(end) = first_end.filter(|_| more.len() >= LARGE_READ) {
            let rest_of_line = more.split_to(end + 1);
            self.pass_on(cx, id, |lines, now| lines.push(rest_of_line, now));
        }
        self.pass_on(cx, id, |lines, now| lines.push(more, now));
        if buffering == Buffering::None {
            self.pass_on(cx, id, Lines::flush);
        }
        let holds_text = self.streams.get(&id).is_some_and(|stream| stream.lines.holds_text());
        if first_end.is_some() || !holds_text || !may_prompt {
            cx.timers.cancel(Timer::Prompt(id));
        }
        if may_prompt && holds_text {
            cx.timers.set_once(Timer::Prompt(id), PROMPT_TIME);
        }
        self.readable(id);
    }

    /// Takes [`Timer::Prompt`]. A rank has not paused while its pipe may hold more.
    pub fn prompt(&mut self, cx: &mut Context, id: PipeId) {
        match self.streams.get(&id) {
            Some(stream) if stream.is_ready => cx.timers.set(Timer::Prompt(id), PROMPT_TIME / 8),
            _ => self.pass_on(cx, id, Lines::flush),
        }
    }

    pub fn ended(&mut self, cx: &mut Context, id: PipeId) {
        if self.streams.get(&id).is_some_and(|Stream { pipe, lines, .. }| {
            pipe.ends_last_line && (lines.holds_text() || lines.is_inside())
        }) {
            self.pass_on(cx, id, |lines, now| lines.push("\n".into(), now));
        }
        self.pass_on(cx, id, Lines::flush);
        cx.timers.cancel(Timer::Prompt(id));
        if let Some(stream) = self.streams.remove(&id) {
            self.open.remove(&(stream.world, id));
        }
    }

    /// Sends what `take` gives of a stream's lines to each of its destinations.
    fn pass_on(
        &mut self,
        cx: &mut Context,
        id: PipeId,
        take: impl FnOnce(&mut Lines, Moment) -> Bytes,
    ) {
        let Some(Stream { world, pipe, lines, started, .. }) = self.streams.get_mut(&id) else {
            return;
        };
        let (world, elapsed) = (*world, cx.timers.now().saturating_sub(*started));
        let now = Moment { elapsed, date: self.date.as_ref() };
        let label = if lines.is_inside() { lines.label(now) } else { Bytes::new() };
        let text = take(lines, now);
        let stream = (!pipe.label.is_empty()).then_some(pipe.stream);
        let writer = Writer(Proc { world, rank: pipe.rank }, stream);
        let writer = (pipe.buffering == Buffering::Briefly).then_some(writer);
        for to in pipe.to.iter().filter(|_| !text.is_empty()) {
            match to {
                Destination::Launcher(_) if self.discards_relayed => {}
                Destination::Launcher(target) => {
                    self.relayed += text.len();
                    let heading = Heading { target: target.clone(), writer, label: label.clone() };
                    cx.tell(FromKeeper::Output(heading, text.clone()));
                }
                Destination::File(name) | Destination::NewFile(name) => {
                    *self.filed.entry(world).or_default() += text.len();
                    cx.act(Action::WriteFile { world, name: name.clone(), text: text.clone() });
                }
            }
        }
    }

    /// Ranks that write to a target that is `closed` get SIGPIPE, as they would in a pipeline.
    pub fn written(&mut self, cx: &mut Context, length: usize, closed: Option<Target>) {
        self.relayed = self.relayed.saturating_sub(length);
        let Some(closed) = closed.map(Destination::Launcher) else { return };
        for (&id, stream) in self.streams.iter_mut().filter(|(_, s)| s.pipe.to.contains(&closed)) {
            match stream.pipe.is_terminal {
                true => stream.is_broken = true,
                false => cx.act(Action::Cut(id)),
            }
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

/// Whether a piece seems to end only because the rank's buffer was full, so that the rest of its last
/// line is still in there. Where the rank `may_ask`, a prompt that is held would leave both sides waiting.
fn is_full_buffer(pipe: &Pipe, piece: &[u8], may_ask: bool) -> bool {
    let is_buffered = pipe.stream == output::Stream::Stdout && !pipe.is_terminal;
    let is_bar = || memchr::memrchr2(b'\r', b'\n', piece).is_some_and(|at| piece[at] == b'\r');
    let is_block =
        piece.len() >= STDIO_BLOCK && (!may_ask || piece.len().is_multiple_of(STDIO_BLOCK));
    is_buffered && is_block && !is_bar()
}

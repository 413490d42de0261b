//! The ranks' standard output and error. They are read in turn, and only while the launcher keeps
//! up, so a rank that writes faster than its reader reads has to wait.
#![forbid(unsafe_code)]

use super::STREAMS;
use crate::model::output::{Buffering, Lines, Lookup, Sink, Stream, Target};
use crate::model::{Proc, Time, WorldId, limits, shown};
use crate::os::events::{unwatch, watch};
use crate::os::{self, path};
use crate::wire::keeper::Part;
use bytes::Bytes;
use mio::{Registry, Token};
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fs::File;
use std::io::{self, ErrorKind, PipeReader, Read, Write};
use std::os::fd::OwnedFd;
use std::time::Duration;

/// How long an unfinished line is held where it may be a prompt.
const PROMPT_TIME: Duration = Duration::from_millis(200);

/// Reads in one turn of the loop.
const READS_PER_TURN: usize = 64;

pub struct Streams {
    registry: Registry,
    /// By their tokens, which are never used again.
    pipes: HashMap<usize, Pipe>,
    of_world: HashMap<WorldId, Vec<usize>>,
    last: usize,
    /// Those that may have something to read, each once.
    ready: VecDeque<usize>,
    prompts: BTreeMap<usize, Time>,
    /// What has been sent, and not yet written.
    unwritten: usize,
    buffer: Box<[u8]>,
}

struct Pipe {
    world: WorldId,
    reader: PipeReader,
    lines: Lines,
    buffering: Buffering,
    to: Destination,
    is_ready: bool,
    /// What is left to read, once the ranks have ended. A daemon may hold the pipe open for ever.
    left: Option<usize>,
    /// Whether its world must end, however far behind the launcher is.
    urgent: bool,
}

enum Destination {
    Launcher(Target),
    File(File),
}

impl Streams {
    pub fn new(registry: &Registry) -> io::Result<Self> {
        Ok(Self {
            registry: registry.try_clone()?,
            pipes: HashMap::new(),
            of_world: HashMap::new(),
            last: STREAMS,
            ready: VecDeque::new(),
            prompts: BTreeMap::new(),
            unwritten: 0,
            buffer: vec![0; 65536].into(),
        })
    }

    /// Gives what a rank is to write one of its streams to.
    pub fn open(
        &mut self,
        part: &Part,
        proc: Proc,
        stream: Stream,
        variable: Lookup,
    ) -> io::Result<OwnedFd> {
        let prefix = part.output.prefix(proc, part.layout.size());
        let to = match part.output.sink(stream, proc, variable) {
            Sink::Nowhere => return Ok(File::create("/dev/null")?.into()),
            Sink::File(name) if prefix.is_empty() => return Ok(append_to(&name)?.into()),
            Sink::File(name) => Destination::File(append_to(&name)?),
            Sink::Launcher(target) => Destination::Launcher(target),
        };
        let (reader, writer) = io::pipe()?;
        rustix::io::ioctl_fionbio(&reader, true)?;
        self.last += 1;
        watch(&self.registry, &reader, Token(self.last))?;
        let pipe = Pipe {
            world: proc.world,
            reader,
            lines: Lines::new(prefix),
            buffering: part.output.buffering,
            to,
            is_ready: false,
            left: None,
            urgent: false,
        };
        self.pipes.insert(self.last, pipe);
        self.of_world.entry(proc.world).or_default().push(self.last);
        Ok(writer.into())
    }

    pub fn ready(&mut self, token: usize) {
        if let Some(pipe) = self.pipes.get_mut(&token).filter(|pipe| !pipe.is_ready) {
            pipe.is_ready = true;
            self.ready.push_back(token);
        }
    }

    pub fn has_any(&self, world: WorldId) -> bool {
        self.of_world.contains_key(&world)
    }

    /// A world's ranks have ended.
    pub fn finish(&mut self, world: WorldId) {
        self.change(world, |pipe| {
            pipe.left = Some(rustix::io::ioctl_fionread(&pipe.reader).unwrap_or(0) as usize);
        });
    }

    /// A world is being killed.
    pub fn hurry(&mut self, world: WorldId) {
        self.change(world, |pipe| pipe.urgent = true);
    }

    fn change(&mut self, world: WorldId, change: impl Fn(&mut Pipe)) {
        for token in self.of_world.get(&world).cloned().unwrap_or_default() {
            self.pipes.get_mut(&token).map(&change);
            self.ready(token);
        }
    }

    /// The launcher is gone.
    pub fn abandon(&mut self) {
        self.close_where(|_| true);
    }

    /// Ranks that write to a target that is `closed` get SIGPIPE, as they would in a pipeline.
    pub fn written(&mut self, length: usize, closed: Option<Target>) {
        self.unwritten = self.unwritten.saturating_sub(length);
        if let Some(closed) = closed {
            self.close_where(|pipe| matches!(&pipe.to, Destination::Launcher(to) if *to == closed));
        }
    }

    pub fn next_deadline(&self) -> Option<Time> {
        let can_read = self.ready.iter().any(|token| self.may_read(*token));
        can_read.then_some(Time::ZERO).or(self.prompts.values().min().copied())
    }

    fn may_read(&self, token: usize) -> bool {
        self.pipes.get(&token).is_none_or(|pipe| match pipe.to {
            Destination::File(_) => true,
            _ if pipe.left.is_some_and(|left| left == 0 || pipe.urgent) => true,
            _ => self.unwritten < limits::OUTPUT_WINDOW,
        })
    }

    /// Gives what is to be sent to the launcher.
    pub fn read(&mut self, now: Time) -> Vec<(Target, Bytes)> {
        let mut output = Vec::new();
        for _ in 0..READS_PER_TURN {
            let Some(place) = self.ready.iter().position(|&token| self.may_read(token)) else {
                break;
            };
            if let Some(token) = self.ready.remove(place) {
                self.read_once(token, now, &mut output);
            }
        }
        let due = self.prompts.iter().filter(|&(_, &time)| time <= now).map(|(&token, _)| token);
        for token in due.collect::<Vec<_>>() {
            self.prompts.remove(&token);
            let text = self.pipes.get_mut(&token).map(|pipe| pipe.lines.flush());
            self.pass_on(token, text.unwrap_or_default(), &mut output);
        }
        output
    }

    fn read_once(&mut self, token: usize, now: Time, output: &mut Vec<(Target, Bytes)>) {
        let Some(pipe) = self.pipes.get_mut(&token) else { return };
        pipe.is_ready = false;
        let most = self.buffer.len().min(pipe.left.unwrap_or(usize::MAX));
        match pipe.reader.read(&mut self.buffer[..most]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock && pipe.left.is_none() => {}
            Ok(length @ 1..) => {
                pipe.left = pipe.left.map(|left| left - length);
                let mut text = pipe.lines.push(&self.buffer[..length]);
                self.prompts.remove(&token);
                match pipe.buffering {
                    Buffering::None => text.extend(pipe.lines.flush()),
                    Buffering::Briefly if pipe.lines.holds_text() => {
                        self.prompts.insert(token, now + PROMPT_TIME);
                    }
                    _ => {}
                }
                self.pass_on(token, text, output);
                self.ready(token);
            }
            _ => {
                let text = pipe.lines.finish();
                self.pass_on(token, text, output);
                self.close(token);
            }
        }
    }

    fn pass_on(&mut self, token: usize, text: Vec<u8>, output: &mut Vec<(Target, Bytes)>) {
        match self.pipes.get_mut(&token).filter(|_| !text.is_empty()).map(|pipe| &mut pipe.to) {
            Some(Destination::Launcher(target)) => {
                self.unwritten += text.len();
                output.push((target.clone(), text.into()));
            }
            Some(Destination::File(file)) => {
                _ = file.write_all(&text).inspect_err(|_| self.close(token))
            }
            None => {}
        }
    }

    fn close_where(&mut self, wanted: impl Fn(&Pipe) -> bool) {
        let tokens = self.pipes.iter().filter(|(_, pipe)| wanted(pipe)).map(|(&token, _)| token);
        tokens.collect::<Vec<_>>().into_iter().for_each(|token| self.close(token));
    }

    fn close(&mut self, token: usize) {
        let Some(pipe) = self.pipes.remove(&token) else { return };
        // A rank that has just been forked may hold it a moment longer.
        unwatch(&self.registry, &pipe.reader);
        self.prompts.remove(&token);
        let tokens = self.of_world.entry(pipe.world).or_default();
        tokens.retain(|&other| other != token);
        if tokens.is_empty() {
            self.of_world.remove(&pipe.world);
        }
    }
}

fn append_to(name: &[u8]) -> io::Result<File> {
    os::append_to(path(name)).map_err(|error| {
        io::Error::other(format!("cannot open {}: {}", shown(name), os::describe(&error)))
    })
}

//! The keeper's ends of the pipes and terminals that ranks write to.
#![forbid(unsafe_code)]

use super::PIPES;
use crate::engine::keeper::{Event, PipeId};
use crate::model::WorldId;
use crate::os::events::{unwatch, watch};
use crate::os::{fd, own};
use bytes::Bytes;
use mio::{Registry, Token};
use rustix::pipe;
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::OwnedFd;

/// What a pipe holds at first.
const USUAL_SIZE: usize = 64 << 10;

/// What it is made to hold once its rank writes fast, so that both wake less often.
const LARGE_SIZE: usize = 256 << 10;

/// How many pipes are made larger. Once a user's pipes hold 64 MiB, the kernel makes new ones tiny.
const MOST_LARGE: u32 = 16;

/// The most that a rank can make its pipe hold, unless the admin allows more.
const MOST_HELD: u64 = 1 << 20;

pub struct Pipes {
    registry: Registry,
    readers: HashMap<PipeId, (WorldId, File)>,
    /// A pipe's id is its token.
    last: PipeId,
    buffer: Box<[u8]>,
    enlarged: u32,
}

impl Pipes {
    pub fn new(registry: &Registry) -> io::Result<Self> {
        Ok(Self {
            registry: registry.try_clone()?,
            readers: HashMap::new(),
            last: PipeId(PIPES),
            buffer: vec![0; LARGE_SIZE].into(),
            enlarged: 0,
        })
    }

    /// Takes the keeper's end of a pipe or a terminal.
    pub fn add(&mut self, world: WorldId, reader: OwnedFd) -> io::Result<PipeId> {
        rustix::io::ioctl_fionbio(&reader, true)?;
        self.last.0 += 1;
        watch(&self.registry, &reader, Token(self.last.0))?;
        self.readers.insert(self.last, (world, reader.into()));
        Ok(self.last)
    }

    /// Reads once. Absent if there is nothing to read yet.
    pub fn read(&mut self, id: PipeId) -> Option<Event> {
        let (_, reader) = self.readers.get_mut(&id)?;
        match reader.read(&mut self.buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            Ok(length @ 1..) => {
                let is_fast = length >= USUAL_SIZE / 2 && self.enlarged < MOST_LARGE;
                if is_fast && pipe::fcntl_getpipe_size(&reader) == Ok(USUAL_SIZE) {
                    self.enlarged += 1;
                    let _ = pipe::fcntl_setpipe_size(reader, LARGE_SIZE);
                    own::keep_freed_memory();
                }
                Some(Event::Read(id, Bytes::copy_from_slice(&self.buffer[..length])))
            }
            Ok(0) | Err(_) => {
                self.close(id);
                Some(Event::PipeEnded(id))
            }
        }
    }

    /// Closes a pipe, and gives what it held. Someone may be writing more for ever.
    pub fn cut(&mut self, id: PipeId) -> Bytes {
        let mut text = Vec::new();
        if let Some(reader) = self.close(id) {
            // A terminal tells of only some of what it holds.
            let held = rustix::io::ioctl_fionread(&reader).unwrap_or(0).max(MOST_HELD);
            let _ = reader.take(held).read_to_end(&mut text);
        }
        text.into()
    }

    /// Whether any process can still write to a pipe of this world.
    pub fn have_writers(&self, world: WorldId) -> bool {
        self.readers.values().any(|(of, reader)| *of == world && !fd::has_hung_up(reader))
    }

    fn close(&mut self, id: PipeId) -> Option<File> {
        let (_, reader) = self.readers.remove(&id)?;
        // A rank that has just been forked may hold it a moment longer.
        unwatch(&self.registry, &reader);
        Some(reader)
    }
}

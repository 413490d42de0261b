//! The keeper's ends of the pipes that ranks write to.
#![forbid(unsafe_code)]

use super::PIPES;
use crate::engine::keeper::{Event, PipeId};
use crate::model::WorldId;
use crate::os::events::{unwatch, watch};
use crate::os::fd;
use bytes::Bytes;
use mio::{Registry, Token};
use std::collections::HashMap;
use std::io::{self, ErrorKind, PipeReader, Read};
use std::os::fd::OwnedFd;

pub struct Pipes {
    registry: Registry,
    readers: HashMap<PipeId, (WorldId, PipeReader)>,
    /// A pipe's id is its token.
    last: PipeId,
    buffer: Box<[u8]>,
}

impl Pipes {
    pub fn new(registry: &Registry) -> io::Result<Self> {
        Ok(Self {
            registry: registry.try_clone()?,
            readers: HashMap::new(),
            last: PipeId(PIPES),
            buffer: vec![0; 65536].into(),
        })
    }

    /// Makes a pipe, and gives the rank's end.
    pub fn open(&mut self, world: WorldId) -> io::Result<(PipeId, OwnedFd)> {
        let (reader, writer) = io::pipe()?;
        rustix::io::ioctl_fionbio(&reader, true)?;
        self.last.0 += 1;
        watch(&self.registry, &reader, Token(self.last.0))?;
        self.readers.insert(self.last, (world, reader));
        Ok((self.last, writer.into()))
    }

    /// Reads once. Absent if there is nothing to read yet.
    pub fn read(&mut self, id: PipeId) -> Option<Event> {
        match self.readers.get_mut(&id)?.1.read(&mut self.buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            Ok(length @ 1..) => {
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
            let held = rustix::io::ioctl_fionread(&reader).unwrap_or(0);
            let _ = reader.take(held).read_to_end(&mut text);
        }
        text.into()
    }

    /// Whether any process can still write to a pipe of this world.
    pub fn have_writers(&self, world: WorldId) -> bool {
        self.readers.values().any(|(of, reader)| *of == world && !fd::has_hung_up(reader))
    }

    fn close(&mut self, id: PipeId) -> Option<PipeReader> {
        let (_, reader) = self.readers.remove(&id)?;
        // A rank that has just been forked may hold it a moment longer.
        unwatch(&self.registry, &reader);
        Some(reader)
    }
}

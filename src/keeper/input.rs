//! The standard input of the first world's rank 0. The launcher sends one piece at a time.
#![forbid(unsafe_code)]

use bytes::{Buf, Bytes};
use mio::unix::pipe;
use mio::{Interest, Registry, Token};
use std::io::{self, ErrorKind, Write};
use std::os::fd::OwnedFd;

#[derive(Default)]
pub struct Input {
    pipe: Option<pipe::Sender>,
    inode: Option<u64>,
    unwritten: Bytes,
}

impl Input {
    /// Gives the rank's end.
    pub fn open(&mut self, registry: &Registry, token: Token) -> io::Result<OwnedFd> {
        let (mut sender, receiver) = pipe::new()?;
        receiver.set_nonblocking(false)?;
        registry.register(&mut sender, token, Interest::WRITABLE)?;
        self.inode = Some(rustix::fs::fstat(&sender)?.st_ino);
        self.pipe = Some(sender);
        Ok(receiver.into())
    }

    /// That of the pipe, once there has been one.
    pub fn inode(&self) -> Option<u64> {
        self.inode
    }

    /// An empty piece is the end.
    pub fn give(&mut self, text: Bytes) {
        self.pipe.take_if(|_| text.is_empty());
        self.unwritten = text;
    }

    /// Writes what the pipe takes, and says whether that has finished a piece.
    pub fn write(&mut self) -> bool {
        while let Some(pipe) = self.pipe.as_mut().filter(|_| !self.unwritten.is_empty()) {
            match pipe.write(&self.unwritten) {
                Ok(length) => self.unwritten.advance(length),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(_) => self.pipe = None,
            }
            if self.unwritten.is_empty() {
                return true;
            }
        }
        false
    }
}

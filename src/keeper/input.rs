//! The standard input of the first world's ranks that read it. The launcher sends one piece at a
//! time, so all go at the pace of the slowest.
#![forbid(unsafe_code)]

use crate::wire::keeper::FromKeeper;
use bytes::{Buf, Bytes};
use mio::unix::pipe;
use mio::{Interest, Registry, Token};
use std::io::{self, ErrorKind, Write};
use std::os::fd::OwnedFd;

#[derive(Default)]
pub struct Input {
    /// Each with what it has yet to take.
    pipes: Vec<(pipe::Sender, Bytes)>,
    inodes: Vec<u64>,
    owes_answer: bool,
}

impl Input {
    /// Gives a rank's end.
    pub fn open(&mut self, registry: &Registry, token: Token) -> io::Result<OwnedFd> {
        let (mut sender, receiver) = pipe::new()?;
        receiver.set_nonblocking(false)?;
        registry.register(&mut sender, token, Interest::WRITABLE)?;
        self.inodes.push(rustix::fs::fstat(&sender)?.st_ino);
        self.pipes.push((sender, Bytes::new()));
        Ok(receiver.into())
    }

    /// Whether this is, or was, one of its pipes.
    pub fn has_inode(&self, inode: u64) -> bool {
        self.inodes.contains(&inode)
    }

    /// An empty piece is the end.
    pub fn give(&mut self, text: Bytes) {
        self.owes_answer = !text.is_empty();
        self.pipes.retain(|_| !text.is_empty());
        self.pipes.iter_mut().for_each(|(_, unwritten)| *unwritten = text.clone());
    }

    /// Writes what the pipes take. Gives news for the launcher if that has finished a piece.
    pub fn write(&mut self) -> Option<FromKeeper> {
        if !self.owes_answer {
            return None;
        }
        self.pipes.retain_mut(|(pipe, unwritten)| {
            while !unwritten.is_empty() {
                match pipe.write(unwritten) {
                    Ok(length) => unwritten.advance(length),
                    Err(error) => return error.kind() == ErrorKind::WouldBlock,
                }
            }
            true
        });
        self.owes_answer = self.pipes.iter().any(|(_, unwritten)| !unwritten.is_empty());
        let news =
            if self.pipes.is_empty() { FromKeeper::InputClosed } else { FromKeeper::InputTaken };
        (!self.owes_answer).then_some(news)
    }
}

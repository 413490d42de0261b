//! The launcher's standard input, on a thread of its own, as it may block.

use crate::os::{fd, signal};
use crate::wire::link::LinkId;
use bytes::Bytes;
use crossbeam_channel::Sender;
use std::collections::BTreeSet;
use std::io;

/// Feeds the keepers whose ranks read. The next piece is read when all have taken the last.
pub struct Feeder {
    readers: BTreeSet<LinkId>,
    awaited: BTreeSet<LinkId>,
    /// Tells the thread who gets the next piece.
    next: Sender<BTreeSet<LinkId>>,
}

impl Feeder {
    /// `post` gets each piece for each keeper, the last one empty.
    pub fn start(
        readers: Vec<LinkId>,
        post: impl Fn(LinkId, Bytes) + Send + 'static,
    ) -> io::Result<Self> {
        let readers = readers.into_iter().collect();
        let mut feeder = Self { readers, awaited: BTreeSet::new(), next: read_input(post)? };
        feeder.go_on();
        Ok(feeder)
    }

    /// A keeper has taken the last piece, or will take no more.
    pub fn taken(&mut self, link: LinkId, wants_more: bool) {
        if !wants_more {
            self.readers.remove(&link);
        }
        if self.awaited.remove(&link) && self.awaited.is_empty() && !self.readers.is_empty() {
            self.go_on();
        }
    }

    fn go_on(&mut self) {
        self.awaited = self.readers.clone();
        let _ = self.next.send(self.readers.clone());
    }
}

fn read_input(
    post: impl Fn(LinkId, Bytes) + Send + 'static,
) -> io::Result<Sender<BTreeSet<LinkId>>> {
    let (sender, turns) = crossbeam_channel::unbounded::<BTreeSet<_>>();
    signal::spawn_thread("brood input", move || {
        let mut buffer = vec![0; 65536];
        for readers in turns {
            let piece = read_piece(&mut buffer);
            readers.into_iter().for_each(|link| post(link, piece.clone()));
            if piece.is_empty() {
                return;
            }
        }
    })?;
    Ok(sender)
}

fn read_piece(buffer: &mut [u8]) -> Bytes {
    loop {
        // Someone may have made it non-blocking.
        let _ = fd::readable(io::stdin(), None);
        match rustix::io::read(io::stdin(), &mut *buffer) {
            Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR) => {}
            outcome => return Bytes::copy_from_slice(&buffer[..outcome.unwrap_or(0)]),
        }
    }
}

//! A rank's `PMI_PORT`, for a program that cannot count on inheriting `PMI_FD`.
//!
//! Each rank has a port of its own on loopback. As at the PMIx port, the kernel is asked whose each
//! connection is, and other users' are closed unread.

use super::Server;
use super::rank::{PORT, token};
use crate::os::events::rewatch;
use crate::os::peer;
use std::io;

impl Server {
    pub(super) fn answer_port(&mut self, slot: usize) -> io::Result<()> {
        let Some(listener) = &self.ranks[slot].listener else { return Ok(()) };
        let accepted = peer::accept_own(listener, |_| true)?;
        if accepted.more {
            rewatch(self.poll.registry(), listener, token(slot, PORT))?;
        }
        for (stream, inode) in accepted.connections {
            // The task's last program may have ended a moment ago.
            self.read_rank(slot, true);
            self.probe_program(slot);
            // A helper of the rank's that initialises MPI too must not take its place.
            if !self.ranks[slot].is_connected() && !self.ranks[slot].ended {
                stream.set_nodelay(true)?;
                self.hear_from(slot, self.holder(slot, inode));
                self.ranks[slot].connect(stream.into(), (self.poll.registry(), slot))?;
            }
        }
        Ok(())
    }
}

//! A rank's `PMI_PORT`, for a program that cannot count on inheriting `PMI_FD`.
//!
//! Each rank has a port of its own on loopback. As at the PMIx port, the kernel is asked whose each
//! connection is, and other users' are closed unread.

use super::Server;
use super::rank::{PORT, token};
use crate::os::events::rewatch;
use crate::os::{peer, procfs};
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
            let rank = &mut self.ranks[slot];
            // A helper of the rank's that initialises MPI too must not take its place.
            if !rank.is_connected() && !rank.ended {
                stream.set_nodelay(true)?;
                let speaker = holder(rank.process.pid, inode).unwrap_or(0);
                rank.connect(stream.into(), speaker, (self.poll.registry(), slot))?;
            }
        }
        Ok(())
    }
}

/// The task, or the descendant of it, that has a socket open.
fn holder(task: i32, inode: u64) -> Option<i32> {
    let holds = |pid: &i32| procfs::has_socket(*pid, inode);
    let descendants = || procfs::tree(&[task], &[]).into_iter().map(|stat| stat.pid).find(holds);
    Some(task).filter(holds).or_else(descendants)
}

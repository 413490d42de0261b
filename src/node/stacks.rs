//! Starting a reader for the ranks' stacks, and merging what it says. A thread does that, and posts
//! the result to the loop.

use super::Server;
use super::rank::Rank;
use crate::engine::node::Event;
use crate::model::limits;
use crate::model::stacks::{Merged, RankSet, Stack};
use crate::os::events::Mailbox;
use crate::os::{self, fd, process, ptrace, signal, start};
use crate::stacks::{Request, Target};
use crate::wire::local::Memo;
use rustix::process::{Pid, WaitOptions};
use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// How long a reader may take: a little less than the hub waits for this node.
const READING_TIME: Duration = Duration::from_secs(8);

/// A thread can have one tracer, so readers take turns.
static TURN: Mutex<()> = Mutex::new(());

/// With the number of the hub's order.
pub type Read = (u64, Merged);

struct Reading {
    request: Request,
    has_keeper: bool,
    deadline: Instant,
    merged: Merged,
    unread: BTreeSet<u32>,
}

impl Server {
    pub(super) fn read_stacks(&self, sequence: u64, all: bool) {
        let ranks: Vec<_> = self.ranks.iter().filter(|rank| !rank.ended).map(target).collect();
        let reading = || Reading {
            has_keeper: self.ranks.first().is_some_and(|rank| rank.origin.has_keeper()),
            deadline: Instant::now() + READING_TIME,
            merged: Merged::default(),
            unread: ranks.iter().map(|target| target.rank).collect(),
            request: Request { ranks: ranks.clone(), all },
        };
        let (own, mailbox) = (reading(), self.stacks.0.clone());
        if let Err(error) =
            signal::spawn_thread("brood stacks", move || own.run(sequence, &mailbox))
        {
            self.stacks.0.post((sequence, reading().finish(Err(error))));
        }
    }

    pub(super) fn take_stacks(&mut self) {
        while let Ok((sequence, stacks)) = self.stacks.1.try_recv() {
            self.handle(Event::StacksRead(sequence, stacks));
        }
    }
}

fn target(rank: &Rank) -> Target {
    let task = rank.process.pid;
    let wrapped = rank.speaker.wrapped.as_ref().map(|program| program.pid);
    Target {
        rank: rank.rank,
        task,
        program: wrapped.or(rank.speaker.pid.filter(|&pid| pid == task)),
    }
}

impl Reading {
    fn run(mut self, sequence: u64, mailbox: &Mailbox<Read>) {
        let turn = TURN.lock();
        let (pid, socket) = match self.start() {
            Ok(started) => started,
            Err(error) => return mailbox.post((sequence, self.finish(Err(error)))),
        };
        let outcome = self.listen(&socket);
        process::signal(pid, libc::SIGKILL);
        mailbox.post((sequence, self.finish(outcome)));
        // It may be stuck on the same file system as a rank, which must not hold up the next.
        drop(turn);
        let _ = rustix::process::waitpid(Pid::from_raw(pid), WaitOptions::empty());
    }

    fn start(&self) -> io::Result<(i32, UnixStream)> {
        let (ours, theirs) = UnixStream::pair()?;
        let needs_keeper = self.has_keeper && ptrace::yama_scope() == 1;
        let keeper = needs_keeper.then(call_keeper).and_then(Result::ok);
        let fds: Vec<_> =
            [theirs.as_fd()].into_iter().chain(keeper.as_ref().map(AsFd::as_fd)).collect();
        // This is the same version even if brood has been upgraded since the job began.
        Ok((start::child(&[c"/proc/self/exe", c"read-stacks"], &[], &fds)?, ours))
    }

    fn listen(&mut self, reader: &UnixStream) -> io::Result<()> {
        reader.set_write_timeout(Some(READING_TIME))?;
        fd::send_value(reader, &self.request)?;
        while !self.unread.is_empty() {
            let left = self.deadline.saturating_duration_since(Instant::now());
            reader.set_read_timeout(Some(left.max(Duration::from_millis(1))))?;
            let (rank, stack) = fd::receive_value(reader, limits::LINK_MESSAGE)?;
            self.unread.remove(&rank);
            self.merged.add(stack, &RankSet::of(rank));
        }
        Ok(())
    }

    fn finish(mut self, outcome: io::Result<()>) -> Merged {
        let Err(error) = outcome else { return self.merged };
        let why = match error.kind() {
            ErrorKind::WouldBlock => format!(
                "its memory or its files were not to be had within {} s",
                READING_TIME.as_secs()
            ),
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                "brood's reader has died, as for want of memory".into()
            }
            _ => format!("brood cannot start its reader: {}", os::describe(&error)),
        };
        for rank in self.unread {
            self.merged.add(Stack::of_note(format!("not read: {why}")), &RankSet::of(rank));
        }
        self.merged
    }
}

/// Gives a socket that the keeper serves with [`crate::stacks::ancestor::serve`].
fn call_keeper() -> io::Result<OwnedFd> {
    let (ours, theirs) = fd::packet_pair()?;
    super::door::tell_keeper(&Memo::ServeReader, Some(theirs.as_fd()))?;
    Ok(ours)
}

//! What every event loop needs: descriptors to watch, post from other threads, and a clock.

use crate::model::Time;
use crossbeam_channel::{Receiver, Sender};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token, Waker};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Has the loop woken when a descriptor becomes readable.
pub fn watch(registry: &Registry, fd: impl AsFd, token: Token) -> io::Result<()> {
    registry.register(&mut SourceFd(&fd.as_fd().as_raw_fd()), token, Interest::READABLE)
}

/// Has the loop woken again for a descriptor that was left with something to read.
pub fn rewatch(registry: &Registry, fd: impl AsFd, token: Token) -> io::Result<()> {
    registry.reregister(&mut SourceFd(&fd.as_fd().as_raw_fd()), token, Interest::READABLE)
}

pub fn unwatch(registry: &Registry, fd: impl AsFd) {
    let _ = registry.deregister(&mut SourceFd(&fd.as_fd().as_raw_fd()));
}

/// Posts to a loop from any thread, and wakes it.
pub struct Mailbox<T>(Sender<T>, Arc<Waker>);

impl<T> Mailbox<T> {
    /// With the loop's end.
    pub fn new(registry: &Registry, token: Token) -> io::Result<(Self, Receiver<T>)> {
        let (sender, receiver) = crossbeam_channel::unbounded();
        Ok((Self(sender, Waker::new(registry, token)?.into()), receiver))
    }

    /// A mailbox for other things, which wakes the same loop.
    pub fn another<U>(&self) -> (Mailbox<U>, Receiver<U>) {
        let (sender, receiver) = crossbeam_channel::unbounded();
        (Mailbox(sender, self.1.clone()), receiver)
    }

    pub fn waiting(&self) -> usize {
        self.0.len()
    }

    pub fn post(&self, item: T) {
        self.deliver(item);
    }

    /// Posts, and says whether the loop is still there.
    pub fn deliver(&self, item: T) -> bool {
        let is_there = self.0.send(item).is_ok();
        let _ = self.1.wake();
        is_there
    }
}

impl<T> Clone for Mailbox<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), self.1.clone())
    }
}

/// A monotonic clock that leaves out the time this process was stopped.
pub struct Clock {
    reading: Time,
    read_at: Instant,
}

impl Default for Clock {
    fn default() -> Self {
        Self { reading: Time::ZERO, read_at: Instant::now() }
    }
}

impl Clock {
    /// A turn of a loop that takes longer than this was stopped on its way.
    const LONGEST_TURN: Duration = Duration::from_secs(1);

    /// Waits for events, or until `deadline`, and gives the time.
    ///
    /// With all signals blocked, `epoll_wait` is interrupted only when the process has been
    /// stopped or frozen. It is not known for how long, so none of that wait counts.
    pub fn wait(
        &mut self,
        poll: &mut Poll,
        events: &mut Events,
        deadline: Option<Time>,
    ) -> io::Result<Time> {
        let turn = self.lap();
        self.reading += turn.min(Self::LONGEST_TURN);
        let timeout = deadline.map(|deadline| deadline.saturating_sub(self.reading));
        let outcome = poll.poll(events, timeout);
        let waited = self.lap();
        match outcome {
            Ok(()) => self.reading += timeout.map_or(waited, |timeout| waited.min(timeout)),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
        Ok(self.reading)
    }

    fn lap(&mut self) -> Duration {
        let now = Instant::now();
        now - std::mem::replace(&mut self.read_at, now)
    }
}

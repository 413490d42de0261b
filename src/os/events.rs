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

    pub fn post(&self, item: T) {
        let _ = self.0.send(item);
        let _ = self.1.wake();
    }
}

impl<T> Clone for Mailbox<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), self.1.clone())
    }
}

/// A monotonic clock that leaves out the time this process was stopped.
pub struct Clock {
    start: Instant,
    stopped: Duration,
}

impl Default for Clock {
    fn default() -> Self {
        Self { start: Instant::now(), stopped: Duration::ZERO }
    }
}

impl Clock {
    pub fn now(&self) -> Time {
        self.start.elapsed().saturating_sub(self.stopped)
    }

    /// Waits for events, or until `deadline`.
    ///
    /// With all signals blocked, `epoll_wait` is interrupted only when the process has been
    /// stopped or frozen. It is not known for how long, so none of that wait counts.
    pub fn wait(
        &mut self,
        poll: &mut Poll,
        events: &mut Events,
        deadline: Option<Time>,
    ) -> io::Result<()> {
        let before = self.now();
        match poll.poll(events, deadline.map(|deadline| deadline.saturating_sub(before))) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {
                self.stopped += self.now() - before;
                Ok(())
            }
            outcome => outcome,
        }
    }
}

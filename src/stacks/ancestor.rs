//! Tracing through the keeper.
//!
//! Under Yama's `ptrace_scope=1`, a task names its node server as its tracer, but a wrapper's child
//! does not inherit that. The keeper may still trace the child, as its ancestor. It does only what
//! no other process can: it opens the memory, and holds a thread. The reader does the rest.
//!
//! The node server sends the keeper a socket, and gives its reader the other end. On that, each
//! request comes with a socket of its own for the answer.

use super::tracee::open_memory;
use crate::os::ptrace::{self, Obstacle, Registers};
use crate::os::{fd, signal};
use crate::wire;
use rustix::net::{RecvFlags, SendFlags};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// The keeper lets a thread go after this long, whatever has become of the reader.
const HOLD_TIME: Duration = Duration::from_millis(40);

/// More than any answer takes.
const ANSWER_BYTES: usize = 1024;

#[derive(Serialize, Deserialize)]
enum Request {
    /// Answered with a descriptor.
    Memory(i32),
    /// Answered with a `Result<Registers, Obstacle>`. The thread is held until the socket closes.
    Hold(i32),
}

/// In a keeper: serves the reader at the other end of a socket that a node server has sent.
/// It does not block. Its threads take no lock but the allocator's, so the keeper may still fork.
pub fn serve(reader: OwnedFd) {
    let _ = signal::spawn_thread("brood stacks", move || {
        while let Some((request, socket)) = receive(&reader) {
            let Ok(request) = wire::unpack(&request) else { return };
            let _ = signal::spawn_thread("brood stacks", move || answer(&request, &socket));
        }
    });
}

/// Waits for a message with a descriptor, or for the other end to close.
fn receive(socket: impl AsFd) -> Option<(Vec<u8>, OwnedFd)> {
    let mut buffer = [0; 16];
    fd::readable(&socket, None).ok()?;
    let mut received = fd::receive_with(&socket, &mut buffer, RecvFlags::empty()).ok()?;
    Some((buffer[..received.length].to_vec(), received.fds.pop()?))
}

fn answer(request: &Request, socket: &OwnedFd) {
    match *request {
        Request::Memory(pid) => {
            if let Ok(memory) = open_memory(pid) {
                let _ = fd::send_with(socket, b"m", &[memory.as_fd()], SendFlags::DONTWAIT);
            }
        }
        Request::Hold(tid) => {
            let tell = |answer: Result<Registers, Obstacle>| _ = fd::send_value(socket, &answer);
            let lend = |registers| {
                tell(Ok(registers));
                let _ = fd::readable(socket, Some(HOLD_TIME));
            };
            if let Err(obstacle) = ptrace::hold(tid, lend) {
                tell(Err(obstacle));
            }
        }
    }
}

/// The reader's end.
pub struct Keeper(pub OwnedFd);

impl Keeper {
    pub fn open_memory(&self, pid: i32) -> Option<File> {
        receive(self.ask(&Request::Memory(pid))?).map(|(_, memory)| memory.into())
    }

    /// As [`ptrace::hold`].
    pub fn hold<T>(&self, tid: i32, read: impl FnOnce(Registers) -> T) -> Result<T, Obstacle> {
        let socket = self.ask(&Request::Hold(tid)).ok_or(Obstacle::NoThread)?;
        fd::receive_value(&socket, ANSWER_BYTES).unwrap_or(Err(Obstacle::NoThread)).map(read)
    }

    fn ask(&self, request: &Request) -> Option<UnixStream> {
        let (ours, theirs) = UnixStream::pair().ok()?;
        fd::send_with(&self.0, &wire::pack(request), &[theirs.as_fd()], SendFlags::empty()).ok()?;
        Some(ours)
    }
}

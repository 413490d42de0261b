//! The launcher's standard input, on a thread of its own, as it may block.

use crate::os::{fd, signal};
use bytes::Bytes;
use crossbeam_channel::Sender;
use std::io;

/// Posts the standard input piece by piece, the last one empty. It reads the next when the sender
/// that this gives has been sent to.
pub fn read_input(post: impl Fn(Bytes) + Send + 'static) -> io::Result<Sender<()>> {
    let (sender, taken) = crossbeam_channel::unbounded();
    signal::spawn_thread("brood input", move || {
        let mut buffer = vec![0; 65536];
        loop {
            // Someone may have made it non-blocking.
            let _ = fd::readable(io::stdin(), None);
            let length = match rustix::io::read(io::stdin(), &mut buffer) {
                Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR) => continue,
                outcome => outcome.unwrap_or(0),
            };
            post(Bytes::copy_from_slice(&buffer[..length]));
            if length == 0 || taken.recv().is_err() {
                return;
            }
        }
    })?;
    Ok(sender)
}

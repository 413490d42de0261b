//! The launcher's standard streams, on threads of their own, as any of them may block.

use crate::model::output::{Stream, Target};
use crate::model::shown;
use crate::os::{self, fd, signal};
use bytes::Bytes;
use crossbeam_channel::Sender;
use std::io::{self, ErrorKind, Write};

/// Writes some output, and says whether its target takes more.
pub fn write(target: &Target, text: &[u8]) -> bool {
    let (name, outcome) = match target {
        Target::Standard(Stream::Stdout) => {
            ("the output".into(), fd::write_all(io::stdout(), text))
        }
        Target::Standard(Stream::Stderr) => ("errors".into(), fd::write_all(io::stderr(), text)),
        Target::File(name) => {
            let file = os::append_to(os::path(name));
            (format!("to {}", shown(name)), file.and_then(|mut file| file.write_all(text)))
        }
    };
    if let Some(error) = outcome.as_ref().err().filter(|e| e.kind() != ErrorKind::BrokenPipe) {
        os::say(&format!("cannot write {name}: {}", os::describe(error)));
    }
    outcome.is_ok()
}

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

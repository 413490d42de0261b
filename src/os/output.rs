//! Writing users' output, and remembering whether any has been lost. Every write may block.

use super::{describe, fd, path, say};
use crate::model::output::{Stream, Target};
use crate::model::shown;
use std::io::{self, ErrorKind, Write};
use std::sync::OnceLock;

/// The exit status that the first loss calls for. A process has one family, and one pair of streams.
static LOSS: OnceLock<u8> = OnceLock::new();

/// Absent if all output has been written.
pub fn status_of_loss() -> Option<u8> {
    LOSS.get().copied()
}

/// Notes that some output is lost. True the first time, when the user needs to be told why.
pub fn note_loss() -> bool {
    LOSS.set(1).is_ok()
}

/// Writes some output, and says whether anyone still reads the target. After any other failure,
/// such as a full disk, the ranks go on with their work and later output is tried again.
pub fn write(target: &Target, text: &[u8]) -> bool {
    let (name, outcome) = match target {
        Target::Standard(Stream::Stdout) => {
            ("the output".into(), fd::write_all(io::stdout(), text))
        }
        Target::Standard(Stream::Stderr) => ("errors".into(), fd::write_all(io::stderr(), text)),
        Target::File(name) => (format!("to {}", shown(name)), write_to_file(name, text)),
    };
    match outcome {
        // As in any pipeline, a reader that has seen enough needs no line.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {
            let _ = LOSS.set(128 + libc::SIGPIPE as u8);
            return false;
        }
        Err(error) if note_loss() => say(&format!("cannot write {name}: {}", describe(&error))),
        _ => {}
    }
    true
}

/// Adds to a file on a rank's own node. The error is a line for the user.
pub fn append(name: &[u8], text: &[u8]) -> Result<(), String> {
    write_to_file(name, text).map_err(|error| {
        format!("cannot write to {} on {}: {}", shown(name), super::hostname(), describe(&error))
    })
}

/// A network file system may report a full disk only when the file is closed.
fn write_to_file(name: &[u8], text: &[u8]) -> io::Result<()> {
    let mut file = super::append_to(path(name))?;
    file.write_all(text)?;
    fd::close(file.into())
}

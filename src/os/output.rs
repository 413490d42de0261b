//! Writing users' output, and remembering whether any has been lost. Every write may block.

use super::{describe, fd, path, say};
use crate::model::output::{Heading, Stream, Target, Writer};
use crate::model::shown;
use bytes::Bytes;
use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::sync::{Mutex, OnceLock, PoisonError};

/// The exit status that the first loss calls for. A process has one family, and one pair of streams.
static LOSS: OnceLock<u8> = OnceLock::new();

/// Whose unfinished line ends the standard error, which brood's own lines share with the ranks'.
/// Only a launcher has it, so no process that forks can find it locked.
static UNFINISHED: OnceLock<Mutex<Option<Writer>>> = OnceLock::new();

/// Absent if all output has been written.
pub fn status_of_loss() -> Option<u8> {
    LOSS.get().copied()
}

/// Notes that some output is lost. True the first time, when the user needs to be told why.
pub fn note_loss() -> bool {
    LOSS.set(1).is_ok()
}

/// Writes brood's own text to the standard error, on a line of its own.
pub fn write_errors(text: &[u8]) -> io::Result<()> {
    let mut last = UNFINISHED.get().map(|last| last.lock().unwrap_or_else(PoisonError::into_inner));
    let lead: &[u8] =
        if last.as_mut().and_then(|last| last.take()).is_some() { b"\n" } else { b"" };
    fd::write_all(io::stderr(), &[lead, text].concat())
}

/// Likewise, but without waiting for a rank's output that is being written.
pub fn write_last_line(line: &str) {
    let is_inside = |last: &Mutex<Option<_>>| !last.try_lock().is_ok_and(|last| last.is_none());
    let lead = if UNFINISHED.get().is_some_and(is_inside) { "\n" } else { "" };
    let _ = fd::write_all(io::stderr(), format!("{lead}{line}").as_bytes());
}

/// Writes what a rank has had its hub print.
pub fn write(stream: Stream, text: &[u8]) {
    let outcome = match stream {
        Stream::Stdout => fd::write_all(io::stdout(), text),
        Stream::Stderr => write_errors(text),
    };
    is_read(&Target::Standard(stream), outcome);
}

/// The launcher's streams and files, as all ranks share them.
pub struct Targets {
    /// Whether the two standard streams are one file, as at a terminal.
    are_one: bool,
    /// The targets whose last line has no end, but for the standard error.
    unfinished: HashMap<Target, Writer>,
    renewed: HashSet<Bytes>,
}

impl Default for Targets {
    fn default() -> Self {
        let [out, err] = [rustix::stdio::stdout(), rustix::stdio::stderr()]
            .map(|fd| rustix::fs::fstat(fd).map(|stat| (stat.st_dev, stat.st_ino)));
        Self { are_one: out == err, unfinished: HashMap::new(), renewed: HashSet::new() }
    }
}

impl Targets {
    /// Writes some output, and says whether anyone still reads the target. After any other failure,
    /// such as a full disk, the ranks go on with their work and later output is tried again.
    pub fn write(&mut self, heading: &Heading, text: &[u8]) -> bool {
        let target = &heading.target;
        let outcome = if matches!(*target, Target::Standard(s) if s == Stream::Stderr || self.are_one)
        {
            let last = UNFINISHED.get_or_init(Mutex::default).lock();
            self.write_after(heading, text, &mut last.unwrap_or_else(PoisonError::into_inner))
        } else {
            let mut last = self.unfinished.remove(target);
            let outcome = self.write_after(heading, text, &mut last);
            self.unfinished.extend(last.map(|writer| (target.clone(), writer)));
            outcome
        };
        is_read(target, outcome)
    }

    fn write_after(
        &mut self,
        heading: &Heading,
        text: &[u8],
        unfinished: &mut Option<Writer>,
    ) -> io::Result<()> {
        let mut joined = heading.lead(text, unfinished);
        if !joined.is_empty() {
            joined.extend_from_slice(text);
        }
        let text = if joined.is_empty() { text } else { &joined };
        match &heading.target {
            Target::Standard(Stream::Stdout) => fd::write_all(io::stdout(), text),
            Target::Standard(Stream::Stderr) => fd::write_all(io::stderr(), text),
            Target::File(name) => add_to(super::append_to(path(name)), text),
            Target::NewFile(name) => {
                if self.renewed.insert(name.clone()) {
                    renew(name)?;
                }
                if text.is_empty() { Ok(()) } else { add_to(create(name), text) }
            }
        }
    }
}

/// Empties a file, if it is there and is a regular one.
pub fn renew(name: &[u8]) -> io::Result<()> {
    match path(name).is_file() {
        true => File::create(path(name)).map(drop),
        false => Ok(()),
    }
}

/// Opens a file to add to. It is made if need be, with its directory.
pub fn create(name: &[u8]) -> io::Result<File> {
    match (super::append_to(path(name)), path(name).parent()) {
        (Err(error), Some(directory)) if error.kind() == ErrorKind::NotFound => {
            std::fs::create_dir_all(directory).and_then(|()| super::append_to(path(name)))
        }
        (outcome, _) => outcome,
    }
}

/// Notes how a write has gone. False if no one reads the target.
fn is_read(target: &Target, outcome: io::Result<()>) -> bool {
    let name = || match target {
        Target::Standard(Stream::Stdout) => "the output".into(),
        Target::Standard(Stream::Stderr) => "errors".into(),
        Target::File(name) | Target::NewFile(name) => format!("to {}", shown(name)),
    };
    match outcome {
        // As in any pipeline, a reader that has seen enough needs no line.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {
            let _ = LOSS.set(128 + libc::SIGPIPE as u8);
            return false;
        }
        Err(error) if note_loss() => say(&format!("cannot write {}: {}", name(), describe(&error))),
        _ => {}
    }
    true
}

/// Adds to a file on a rank's own node. The error is a line for the user.
pub fn append(name: &[u8], text: &[u8]) -> Result<(), String> {
    add_to(super::append_to(path(name)), text).map_err(|error| {
        format!("cannot write to {} on {}: {}", shown(name), super::hostname(), describe(&error))
    })
}

/// A network file system may report a full disk only when the file is closed.
fn add_to(file: io::Result<File>, text: &[u8]) -> io::Result<()> {
    let mut file = file?;
    file.write_all(text)?;
    fd::close(file.into())
}

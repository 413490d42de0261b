//! The kernel's side of things: processes, descriptors, signals and credentials.
#![allow(unsafe_code)]

pub mod c;
pub mod cgroup;
pub mod claim;
pub mod cpus;
pub mod events;
pub mod fd;
pub mod output;
pub mod own;
pub mod peer;
pub mod process;
pub mod procfs;
pub mod ptrace;
pub mod rlimits;
pub mod signal;
pub mod start;
pub mod tcp;
pub mod terminal;
pub mod worker;

use crate::model::output::Date;
use crate::model::{Key, limits};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Runs `body` so that no panic leaves it. Every function that C calls goes through here.
pub fn guard<T>(fallback: T, body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(fallback)
}

/// A new secret.
pub fn random_key() -> io::Result<Key> {
    let mut key = Key([0; 32]);
    // The kernel never cuts a request of up to 256 bytes short.
    rustix::rand::getrandom(&mut key.0, rustix::rand::GetRandomFlags::empty())?;
    Ok(key)
}

/// Wall-clock time, which alone can be compared between hosts.
pub fn micros_since_epoch() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_micros() as u64)
}

pub fn date() -> Date {
    let now = (micros_since_epoch() / 1_000_000) as _;
    let show = |format: &std::ffi::CStr| {
        let mut text = [0u8; 64];
        // SAFETY: all zeros is a valid tm, and the calls write only to that and within `text`.
        let length = unsafe {
            let mut local = std::mem::zeroed();
            libc::localtime_r(&now, &raw mut local);
            libc::strftime(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), &raw const local)
        };
        String::from_utf8_lossy(&text[..length]).into_owned()
    };
    Date { in_words: show(c"%a %b %e %T %Y"), in_numbers: show(c"%F %T") }
}

pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Users' bytes as a path, or as any other word for the kernel.
pub fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

pub fn uid() -> u32 {
    rustix::process::getuid().as_raw()
}

/// The uid of a user's name or, as Slurm takes it, of a number that is no one's name.
pub fn user_id(name: &str) -> Option<u32> {
    let number = name.parse().ok();
    let (name, mut buffer) = (std::ffi::CString::new(name).ok()?, [0; 4096]);
    // SAFETY: all zeros is a valid passwd, and the call writes only to that and to the buffer.
    unsafe {
        let (mut entry, mut found) = (std::mem::zeroed(), std::ptr::null_mut());
        let (text, size) = (buffer.as_mut_ptr(), buffer.len());
        libc::getpwnam_r(name.as_ptr(), &raw mut entry, text, size, &raw mut found);
        (!found.is_null()).then_some(entry.pw_uid).or(number)
    }
}

/// Reads a file of at most `most` bytes, a whole number of MiB. A FIFO without a writer does not
/// block.
pub fn read_file(path: &Path, most: u64) -> io::Result<Vec<u8>> {
    read_at_most(open_at_once(path)?, most)
}

fn open_at_once(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
}

fn read_at_most(file: File, most: u64) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    if file.take(most + 1).read_to_end(&mut text)? as u64 > most {
        let why = format!("it is over the limit of {} MiB", most >> 20);
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, why));
    }
    Ok(text)
}

/// Reads a file of the site's.
pub fn read_text_file(path: &Path) -> io::Result<Vec<u8>> {
    read_file(path, limits::TEXT_FILE)
}

/// Reads a file that a user has named, which may be a pipe, as `<(command)` gives.
pub fn read_users_file(path: &Path) -> io::Result<Vec<u8>> {
    /// How long a named pipe may be without a writer.
    const WRITER_TIME: Duration = Duration::from_secs(2);

    let file = open_at_once(path)?;
    fd::readable(&file, Some(WRITER_TIME))?;
    rustix::io::ioctl_fionbio(&file, false)?;
    read_at_most(file, limits::TEXT_FILE)
}

pub fn append_to(path: &Path) -> io::Result<File> {
    File::options().append(true).create(true).open(path)
}

/// Writes `brood: TEXT` as one line in one write, so that it is not mixed with others' output.
pub fn say(text: &str) {
    let _ = output::write_errors(format!("brood: {text}\n").as_bytes());
}

/// As [`say`], unless standard error stays full for `time`.
pub fn say_within(text: &str, time: Duration) {
    if fd::wait(io::stderr(), rustix::event::PollFlags::OUT, Some(time)).unwrap_or(false) {
        output::write_last_line(&format!("brood: {text}\n"));
    }
}

/// As [`describe`], with the limit to look at if the error says that one has been reached.
pub fn describe_shortage(error: &io::Error) -> String {
    let limit = match error.raw_os_error() {
        Some(libc::EMFILE) => "-Hn",
        Some(libc::EAGAIN) => "-u` or `ulimit -v",
        Some(libc::ENOMEM) => "-v",
        _ => return describe(error),
    };
    format!("{}; raise `ulimit {limit}`", describe(error))
}

/// An error without Rust's `(os error 2)`.
pub fn describe(error: &io::Error) -> String {
    let text = error.to_string();
    text.split(" (os error ").next().unwrap_or_default().to_owned()
}

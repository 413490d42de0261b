//! Result codes, their messages, and the guard that every call goes through.

use crate::os;
use std::cell::Cell;
use std::ffi::{c_char, c_int};

/// BROOD_OK, or one of the BROOD_ERR_ codes. A later release may add codes.
pub type brood_result = c_int;

pub const BROOD_OK: brood_result = 0;
/// An argument is NULL or out of range, or the request is impossible.
pub const BROOD_ERR_INVALID: brood_result = 1;
/// Bytes are not the message that they should be.
pub const BROOD_ERR_MALFORMED: brood_result = 2;
/// There is nothing at this index or under this sequence number, or a rank has no data.
pub const BROOD_ERR_NOT_FOUND: brood_result = 3;
/// The sequence number is in use.
pub const BROOD_ERR_DUPLICATE: brood_result = 4;
/// The time ran out.
pub const BROOD_ERR_TIMEOUT: brood_result = 5;
/// The sender is not the expected user.
pub const BROOD_ERR_PERMISSION: brood_result = 6;
/// The peer has closed the socket, or the transport could not send.
pub const BROOD_ERR_UNREACHABLE: brood_result = 7;
/// The namespace is unknown.
pub const BROOD_ERR_NAMESPACE: brood_result = 8;
/// The namespace has no such rank.
pub const BROOD_ERR_RANK: brood_result = 9;
/// The tracker is being freed.
pub const BROOD_ERR_SHUTDOWN: brood_result = 10;
/// A system call failed.
pub const BROOD_ERR_SYSTEM: brood_result = 11;
/// The processes could not be started.
pub const BROOD_ERR_LAUNCH: brood_result = 12;
/// A bug in brood.
pub const BROOD_ERR_INTERNAL: brood_result = 13;

pub(super) struct Error(pub brood_result, pub String);

pub(super) type Outcome<T = ()> = Result<T, Error>;

const MESSAGE_BYTES: usize = 1024;

thread_local! {
    // An array needs no destructor, so it can be used while a thread or the process ends.
    static MESSAGE: Cell<[u8; MESSAGE_BYTES]> = const { Cell::new([0; MESSAGE_BYTES]) };
}

/// Runs the body of an exported function.
pub(super) fn call(body: impl FnOnce() -> Outcome) -> brood_result {
    let (code, why) = match os::guard(None, || Some(body())) {
        Some(Ok(())) => return BROOD_OK,
        Some(Err(Error(code, why))) => (code, why),
        None => (BROOD_ERR_INTERNAL, "internal error: please report it".into()),
    };
    let (text, mut message) = (format!("brood: {why}"), [0; MESSAGE_BYTES]);
    let end = (0..MESSAGE_BYTES).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0);
    message[..end].copy_from_slice(&text.as_bytes()[..end]);
    MESSAGE.set(message);
    code
}

/// What a code means, in a few words. The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn brood_strerror(result: brood_result) -> *const c_char {
    let text = match result {
        BROOD_OK => c"success",
        BROOD_ERR_INVALID => c"invalid argument",
        BROOD_ERR_MALFORMED => c"malformed message",
        BROOD_ERR_NOT_FOUND => c"not found",
        BROOD_ERR_DUPLICATE => c"sequence number in use",
        BROOD_ERR_TIMEOUT => c"timed out",
        BROOD_ERR_PERMISSION => c"sender is another user",
        BROOD_ERR_UNREACHABLE => c"peer unreachable",
        BROOD_ERR_NAMESPACE => c"unknown namespace",
        BROOD_ERR_RANK => c"rank out of range",
        BROOD_ERR_SHUTDOWN => c"shutting down",
        BROOD_ERR_SYSTEM => c"system call failed",
        BROOD_ERR_LAUNCH => c"launch failed",
        BROOD_ERR_INTERNAL => c"internal error",
        _ => c"unknown result code",
    };
    text.as_ptr()
}

/// Why this thread's last failed call failed, as a line that starts "brood: "; empty if none has.
/// The string lasts until the thread's next failed call.
#[unsafe(no_mangle)]
pub extern "C" fn brood_last_error() -> *const c_char {
    MESSAGE.with(|message| message.as_ptr().cast_const().cast())
}

/// The library's release, such as "0.2.0". The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn brood_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

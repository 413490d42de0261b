//! Users' text: its lines, its `NAME=value` pairs, and how a message quotes it.

use bytes::Bytes;

/// Users' bytes for a message: lossy, on one line, and cut to a length that can be read.
pub fn shown(bytes: &[u8]) -> String {
    const MOST: usize = 400;
    let mut text = String::new();
    for character in String::from_utf8_lossy(&bytes[..bytes.len().min(MOST)]).chars() {
        if character.is_control() {
            text.extend(character.escape_default());
        } else {
            text.push(character);
        }
    }
    if bytes.len() > MOST {
        text.push_str("...");
    }
    text
}

/// The lines of a file from any editor: without a byte order mark, and ended by LF, CRLF or CR.
pub fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r'))
}

/// Splits at the first `=`; the value may hold more.
pub fn split_pair(pair: &Bytes) -> Option<(Bytes, Bytes)> {
    let at = pair.iter().position(|&byte| byte == b'=')?;
    Some((pair.slice(..at), pair.slice(at + 1..)))
}

pub fn join_pair(name: &[u8], value: &[u8]) -> Bytes {
    [name, b"=", value].concat().into()
}

/// The value of the first `NAME=value` that has this name.
pub fn variable<'a>(environment: &'a [Bytes], name: &str) -> Option<&'a [u8]> {
    environment.iter().find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
}

/// An environment, by name.
pub type Variables = std::collections::BTreeMap<Bytes, Bytes>;

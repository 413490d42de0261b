//! What a client says of itself when it connects.
#![forbid(unsafe_code)]

use super::message::{GREETING, HEADER};
use rustix::net::RecvFlags;
use std::net::TcpStream;

#[derive(Clone)]
pub struct Greeting {
    pub rank: u32,
    /// That of its libpmix.
    pub major_version: u32,
    /// libpmix's name for the way that the client packs values, such as `v3` or `v41`.
    pub format: Vec<u8>,
    /// All that follows the rank: its version, its format, and the kinds of its buffers and stores.
    pub traits: Vec<u8>,
}

impl Greeting {
    /// Reads that of a client which the gate has let through, and leaves it for libpmix.
    pub fn peek(client: &TcpStream) -> Option<Self> {
        let mut buffer = [0; GREETING];
        let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
        let (length, _) = rustix::net::recv(client, &mut buffer, flags).ok()?;
        Self::parse(buffer.get(HEADER..length)?)
    }

    fn parse(mut rest: &[u8]) -> Option<Self> {
        let _check = text(&mut rest)?;
        let credential = number(&mut rest)? as usize;
        // After the credential, one byte says what kind of process this is.
        rest = rest.get(credential..)?.get(1..)?;
        let (_namespace, rank) = (text(&mut rest)?, number(&mut rest)?);
        let (traits, version) = (rest.into(), text(&mut rest)?);
        let version = String::from_utf8_lossy(version);
        let major_version = version.split('.').next()?.parse().unwrap_or(0);
        Some(Self { rank, major_version, format: text(&mut rest)?.into(), traits })
    }
}

fn text<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let text = std::ffi::CStr::from_bytes_until_nul(rest).ok()?.to_bytes();
    *rest = &rest[text.len() + 1..];
    Some(text)
}

fn number(rest: &mut &[u8]) -> Option<u32> {
    let (bytes, after) = rest.split_first_chunk()?;
    *rest = after;
    Some(u32::from_be_bytes(*bytes))
}

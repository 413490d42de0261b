//! The frames of libpmix's own protocol, which is the same from version 3 on.
#![forbid(unsafe_code)]

use super::gate::HEADER;
use std::io::{self, Read};

pub const CONNECT: u8 = 10;
const FINALIZE: u8 = 5;

/// A whole frame: a header of four numbers (a client's index, a tag, the length, and padding), and
/// a body.
pub struct Message(pub Vec<u8>);

impl Message {
    pub fn new(tag: u32, body: &[u8]) -> Self {
        let header = [0, tag, body.len() as u32, 0].map(u32::to_be_bytes);
        Self([header.as_flattened(), body].concat())
    }

    /// Unlike the messages after it, this has its length in the host's byte order.
    pub fn greeting(body: &[u8]) -> Self {
        let header = [u32::MAX, u32::MAX, body.len() as u32, 0].map(u32::to_ne_bytes);
        Self([header.as_flattened(), body].concat())
    }

    pub fn read(from: impl Read) -> io::Result<Self> {
        Self::read_with(from, u32::from_be_bytes)
    }

    pub fn read_greeting(from: impl Read) -> io::Result<Self> {
        Self::read_with(from, u32::from_ne_bytes)
    }

    fn read_with(mut from: impl Read, length: fn([u8; 4]) -> u32) -> io::Result<Self> {
        let mut message = Self(vec![0; HEADER]);
        from.read_exact(&mut message.0)?;
        let length = length(message.field(2));
        if from.take(length.into()).read_to_end(&mut message.0)? < length as usize {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(message)
    }

    fn field(&self, index: usize) -> [u8; 4] {
        self.0.as_chunks().0[index]
    }

    pub fn tag(&self) -> u32 {
        u32::from_be_bytes(self.field(1))
    }

    /// A body starts with the count 1, of four bytes or fewer by its format, and then the command.
    pub fn is_finalize(&self) -> bool {
        matches!(self.0[HEADER..], [_, FINALIZE] | [0, 0, 0, 1, FINALIZE])
    }
}

/// A body in the format `v3`, whose numbers have fixed widths. Each group of values has its count
/// before it.
pub struct Body(pub Vec<u8>);

impl Body {
    pub fn command(command: u8) -> Self {
        Self(vec![0, 0, 0, 1, command])
    }

    pub fn number(&mut self, number: u32) -> &mut Self {
        self.0.extend(number.to_be_bytes());
        self
    }

    /// A `size_t`, which says what type it has on this host.
    pub fn size(&mut self, size: usize) -> &mut Self {
        self.number(1).0.extend((super::ffi::PMIX_UINT64 as u16).to_be_bytes());
        self.0.extend((size as u64).to_be_bytes());
        self
    }

    pub fn text(&mut self, text: &str) -> &mut Self {
        self.number(text.len() as u32 + 1).0.extend(text.bytes().chain([0]));
        self
    }
}

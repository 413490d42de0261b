//! The frames of libpmix's own protocol, which is the same from version 3 on.
#![forbid(unsafe_code)]

use super::ffi::{PMIX_BOOL, PMIX_UINT64};
use std::ffi::CStr;
use std::io::{self, Read};

/// libpmix's header on a 64-bit host, and more than any client's greeting.
pub const HEADER: usize = 16;
pub const GREETING: usize = 8192;

/// What a greeting starts with: the name of the check, and the length of the uid and gid after it.
pub const NATIVE: &[u8] = b"native\0\0\0\0\x08";

pub const FENCE: u8 = 3;
const FINALIZE: u8 = 5;
pub const CONNECT: u8 = 10;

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

    /// Whether an answer in the format `v3` has the status 0, which follows a count.
    pub fn is_success(&self) -> bool {
        self.0[HEADER..].starts_with(&[0, 0, 0, 1, 0, 0, 0, 0])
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

    fn number(&mut self, number: u32) -> &mut Self {
        self.0.extend(number.to_be_bytes());
        self
    }

    /// A `size_t`, which says what type it has on this host.
    pub fn size(&mut self, size: usize) -> &mut Self {
        self.number(1).0.extend((PMIX_UINT64 as u16).to_be_bytes());
        self.0.extend((size as u64).to_be_bytes());
        self
    }

    /// An array of processes, each as its namespace and its rank.
    pub fn procs(&mut self, procs: &[(String, u32)]) -> &mut Self {
        self.size(procs.len()).number(procs.len() as u32);
        procs
            .iter()
            .fold(self, |body, (namespace, rank)| body.text(namespace.as_bytes()).number(*rank))
    }

    /// An array of directives that has only this flag.
    pub fn flag(&mut self, key: &CStr, value: bool) -> &mut Self {
        self.size(1).number(1).text(key.to_bytes()).number(0);
        self.0.extend((PMIX_BOOL as u16).to_be_bytes().into_iter().chain([value.into()]));
        self
    }

    fn text(&mut self, text: &[u8]) -> &mut Self {
        self.number(text.len() as u32 + 1).0.extend(text.iter().chain(&[0]));
        self
    }
}

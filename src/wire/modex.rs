//! The two messages of direct modex: a kind, a 64-bit big-endian sequence number, and a body.
//!
//! The number stands outside the body so that a damaged reply can still fail its own request.

use super::{Malformed, pack, unpack};
use crate::model::Failure;
use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Serialize};

/// The rank whose data is wanted.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Target {
    pub rank: u32,
    pub namespace: Bytes,
}

#[derive(Debug, PartialEq)]
pub enum Message {
    Request { sequence: u64, target: Result<Target, Malformed> },
    Reply { sequence: u64, outcome: Result<Bytes, Failure> },
}

const REQUEST: u8 = b'?';
const REPLY: u8 = b'!';

fn encode(kind: u8, sequence: u64, body: &impl Serialize) -> Bytes {
    let mut out = vec![kind];
    out.put_u64(sequence);
    out.extend(pack(body));
    out.into()
}

pub fn request(sequence: u64, target: &Target) -> Bytes {
    encode(REQUEST, sequence, target)
}

pub fn reply(sequence: u64, outcome: Result<&[u8], Failure>) -> Bytes {
    encode(REPLY, sequence, &outcome.map(Bytes::copy_from_slice))
}

/// Fails only if not even the kind and the number can be read.
pub fn decode(mut bytes: &[u8]) -> Result<Message, Malformed> {
    match (bytes.try_get_u8(), bytes.try_get_u64()) {
        (Ok(REQUEST), Ok(sequence)) => Ok(Message::Request { sequence, target: unpack(bytes) }),
        (Ok(REPLY), Ok(sequence)) => Ok(Message::Reply {
            sequence,
            outcome: unpack(bytes).unwrap_or(Err(Failure::Malformed)),
        }),
        _ => Err(Malformed("this is not a direct-modex message".into())),
    }
}

//! The formats of everything that crosses a socket. Nothing here does I/O.
#![forbid(unsafe_code)]

pub mod control;
pub mod fence;
pub mod frame;
pub mod keeper;
pub mod link;
pub mod local;
pub mod modex;
pub mod pmi;
pub mod pool;
pub mod spawn;
pub mod stream;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Bytes that are not the message they should be.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub String);

impl From<Malformed> for std::io::Error {
    fn from(error: Malformed) -> Self {
        Self::new(std::io::ErrorKind::InvalidData, error)
    }
}

/// A value in postcard's encoding.
pub fn pack<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    postcard::to_stdvec(value).expect("every type that is sent has a known length")
}

/// The reverse of [`pack`], for exactly one value.
pub fn unpack<T: DeserializeOwned>(mut bytes: &[u8]) -> Result<T, Malformed> {
    let value = unpack_next(&mut bytes)?;
    match bytes.len() {
        0 => Ok(value),
        extra => Err(Malformed(format!("{extra} bytes follow the message"))),
    }
}

/// Takes one value off the front of `bytes`.
pub fn unpack_next<T: DeserializeOwned>(bytes: &mut &[u8]) -> Result<T, Malformed> {
    let (value, rest) = postcard::take_from_bytes(bytes).map_err(|error| match error {
        postcard::Error::DeserializeUnexpectedEnd => Malformed("the message is truncated".into()),
        _ => Malformed("the message is malformed".into()),
    })?;
    *bytes = rest;
    Ok(value)
}

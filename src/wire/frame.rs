//! Messages on a byte stream: a 32-bit big-endian length, then that many bytes.

use super::Malformed;
use bytes::{Buf, BufMut, BytesMut};
use serde::Serialize;

/// The size of the length.
pub const HEADER: usize = 4;

/// Appends one frame.
pub fn put(out: &mut impl BufMut, body: &[u8]) {
    out.put_u32(body.len() as u32);
    out.put_slice(body);
}

/// Appends one frame that holds a value, without a copy between. False, with nothing appended, if
/// it would be longer than `most`.
pub fn put_value(out: &mut Vec<u8>, value: &impl Serialize, most: usize) -> bool {
    let start = out.len();
    out.extend([0; HEADER]);
    let written = postcard::to_io(value, &mut *out).is_ok();
    let length = out.len() - start - HEADER;
    out[start..][..HEADER].copy_from_slice(&(length as u32).to_be_bytes());
    let fits = written && length <= most;
    out.truncate(if fits { out.len() } else { start });
    fits
}

/// The length that a header announces, unless it is above `most`.
pub fn length(header: [u8; HEADER], most: usize) -> Result<usize, Malformed> {
    match u32::from_be_bytes(header) as usize {
        length if length <= most => Ok(length),
        length => {
            Err(Malformed(format!("a message of {length} bytes is over the limit of {most}")))
        }
    }
}

/// Takes the first frame off `input` once all of it is there.
pub fn take(input: &mut BytesMut, most: usize) -> Result<Option<BytesMut>, Malformed> {
    let Some(&header) = input.first_chunk() else {
        return Ok(None);
    };
    let length = length(header, most)?;
    Ok((input.len() - HEADER >= length).then(|| {
        input.advance(HEADER);
        input.split_to(length)
    }))
}

//! The data of a PMIx fence. A collective joins the nodes' parts end to end, and keeps the length of
//! each, so that a node can tell its own from the others whatever bytes they hold.

use super::Malformed;
use bytes::Bytes;

/// Larger data is not copied to leave a part out, as it would then be held twice.
const LARGE: usize = 1 << 20;

/// What libpmix must store. It has the node's own part already, and would only store that again.
pub fn data_to_store(whole: &Bytes, lengths: &[u32], own: &[u8]) -> Result<Bytes, Malformed> {
    if lengths.iter().map(|&length| length as usize).sum::<usize>() != whole.len() {
        return Err(Malformed("the data of a fence is truncated".into()));
    }
    let mut start = 0;
    for &length in lengths {
        let end = start + length as usize;
        if whole[start..end] == *own && (whole.len() < LARGE || own.len() == whole.len()) {
            return Ok([&whole[..start], &whole[end..]].concat().into());
        }
        start = end;
    }
    Ok(whole.clone())
}

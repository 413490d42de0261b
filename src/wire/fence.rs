//! The data of a PMIx fence. A collective joins the nodes' parts end to end, and each part is
//! framed, so that a node can tell its own from the others whatever bytes they hold.

use super::{Malformed, frame};
use bytes::{Buf, Bytes};

/// What a node contributes, from the data that its libpmix has gathered.
pub fn part(data: &[u8]) -> Bytes {
    let mut framed = Vec::new();
    if !data.is_empty() {
        frame::put(&mut framed, data);
    }
    framed.into()
}

/// The other nodes' data, end to end. libpmix has its own already, and would only store it again.
pub fn data_of_others(mut parts: &[u8], own_part: &[u8]) -> Result<Bytes, Malformed> {
    let cut_short = || Malformed("the data of a fence is truncated".into());
    let mut own = own_part.get(frame::HEADER..);
    let mut others = Vec::with_capacity(parts.len());
    while !parts.is_empty() {
        let length = parts.try_get_u32().map_err(|_| cut_short())?;
        let (data, rest) = parts.split_at_checked(length as usize).ok_or_else(cut_short)?;
        if own == Some(data) {
            own = None;
        } else {
            others.extend_from_slice(data);
        }
        parts = rest;
    }
    Ok(others.into())
}

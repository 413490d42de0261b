//! What a libpmix of any version must show before it serves a rank.
//!
//! Two stand-ins make up a world of their own, and try each workaround that depends on how libpmix
//! or the executable was built.
#![forbid(unsafe_code)]

use super::ffi::{PMIX_COLLECT_DATA, PMIX_RANK_WILDCARD};
use super::library::Api;
use super::message::{Body, FENCE};
use super::stand_in::StandIn;
use super::{failed_fence, handshake};
use std::io;

/// No upcall takes this for one of brood's worlds.
pub const NAMESPACE: &str = "brood-proofs";
pub const RANKS: [u32; 2] = [0, 1];

/// Gives the first fault that cannot be mended. libpmix must know of the world and its ranks.
pub fn find_fault(api: &Api, port: u16) -> io::Result<Option<&'static str>> {
    let [first, second] = RANKS.map(|rank| StandIn::connect(NAMESPACE, rank, port));
    let mut clients = [first?, second?];
    if !handshake::is_called() {
        return Ok(Some("it would wait for ever for a rank that dies while it connects"));
    }
    if !fence_fails_for_all(&mut clients)?
        && (failed_fence::mend(api).is_none() || !fence_fails_for_all(&mut clients)?)
    {
        return Ok(Some("it tells some ranks that a failed fence has succeeded"));
    }
    // Version 4.1 sorts nothing, so it cannot be helped. The manual says so.
    if api.series() != Some((4, 1)) && !counts_a_repeat_once(&mut clients[0])? {
        return Ok(Some("it would wait for ever in a collective that names a rank twice"));
    }
    Ok(None)
}

fn fence(ranks: &[u32], collects: bool) -> Body {
    let mut body = Body::command(FENCE);
    body.procs(&Vec::from_iter(ranks.iter().map(|&rank| (NAMESPACE.into(), rank))));
    body.flag(PMIX_COLLECT_DATA, collects);
    body
}

/// A fence fails if only some of its members want data.
fn fence_fails_for_all([first, second]: &mut [StandIn; 2]) -> io::Result<bool> {
    first.ask(&fence(&[PMIX_RANK_WILDCARD], true))?;
    second.ask(&fence(&[PMIX_RANK_WILDCARD], false))?;
    Ok([first.answer()?, second.answer()?].iter().all(|answer| !answer.is_success()))
}

/// libpmix may put an answer off until it has done all else that it has read, hence two turns.
fn counts_a_repeat_once(client: &mut StandIn) -> io::Result<bool> {
    client.ask(&fence(&[RANKS[0]; 2], false))?;
    Ok(client.catch_up()? || client.catch_up()?)
}

//! How a node server finds a hub whose key it has, but not its port: that of an unattended step.
//!
//! It knocks along the step's ports with a nonce. The hub answers with its own port, and a tag over
//! both that only a holder of the key can make. So a stranger can neither pose as the hub nor put
//! itself in between.

use super::search::{self, Ask, Failure};
use crate::model::{Key, WorldId};
use crate::os;
use snow::params::HashChoice;
use snow::resolvers::{CryptoResolver, DefaultResolver};
use std::io::ErrorKind;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Starts the request, which no munge credential does.
const MARK: &[u8] = b"brood port?";

/// The hub starts at the same time as the servers, and nothing can tell them when it listens.
const PAUSE: RangeInclusive<Duration> = Duration::from_millis(2)..=Duration::from_millis(500);

/// The hub's answer, if this is such a request.
pub fn answer(key: &Key, port: u16, request: &[u8]) -> Option<Vec<u8>> {
    request.starts_with(MARK).then_some(())?;
    let mut hash = DefaultResolver.resolve_hash(&HashChoice::Blake2s)?;
    let (port, mut tag) = (port.to_be_bytes(), [0; 32]);
    hash.hmac(&key.0, &[request, &port].concat(), &mut tag);
    Some([&port[..], &tag].concat())
}

/// Waits up to `patience` for the hub of `root` to listen on a host, and gives its port.
pub fn hub_port(
    place: (IpAddr, RangeInclusive<u16>),
    (root, key): (WorldId, Key),
    patience: Duration,
) -> Option<u16> {
    let ask: Ask<u16> = Arc::new(move |stream| {
        let request = [MARK, &os::random_key().map_err(|error| error.to_string())?.0].concat();
        Ok(search::knock(stream, &request).and_then(|reply| {
            let port = reply.first_chunk().copied().map(u16::from_be_bytes);
            let is_true = |&port: &u16| answer(&key, port, &request).as_ref() == Some(&reply);
            port.filter(is_true).ok_or(ErrorKind::InvalidData.into())
        }))
    });
    let (deadline, mut pause) = (Instant::now() + patience, *PAUSE.start());
    loop {
        match search::search(place.clone(), root, &ask) {
            Ok(Some(port)) => return Some(port),
            Ok(None) | Err(Failure::Silent) if Instant::now() < deadline => {}
            _ => return None,
        }
        std::thread::sleep(pause);
        pause = pause.mul_f32(1.3).min(*PAUSE.end());
    }
}

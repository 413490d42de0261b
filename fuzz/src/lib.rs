//! The parsers, compiled from the plugin's own files. They need neither Slurm nor libpmix, and
//! leaving the rest of the crate out saves minutes of instrumented build.

#[path = "../../src/model/mod.rs"]
pub mod model;
#[path = "../../src/net/session.rs"]
pub mod session;
#[path = "../../src/wire/mod.rs"]
pub mod wire;

use bytes::{Bytes, BytesMut};
use model::{Failure, Reply, Request};
use wire::pmi::{Decoder, Incoming};

/// Decodes a rank's stream as it arrives in pieces. Also says whether it was beyond repair.
fn decode(stream: &[u8], piece: usize) -> (Vec<Incoming>, bool) {
    let (mut decoder, mut input, mut messages) = (Decoder::default(), BytesMut::new(), Vec::new());
    for piece in stream.chunks(piece) {
        input.extend_from_slice(piece);
        loop {
            match decoder.next(&mut input) {
                Ok(Some(message)) => messages.push(message),
                Ok(None) => break,
                Err(_) => return (messages, true),
            }
        }
    }
    (messages, false)
}

/// How a stream is cut must not change what it means, and every request can be checked and answered.
pub fn check_pmi(stream: &[u8]) {
    let whole = decode(stream, usize::MAX);
    assert_eq!(whole, decode(stream, 1 + stream.len() % 7));
    let value = Bytes::copy_from_slice(&stream[..stream.len().min(64)]);
    for Incoming { request, form } in whole.0 {
        if let Ok(Request::Spawn(spawn)) = request {
            let _ = (spawn.check(), spawn.name(), spawn.programs());
        }
        for reply in [Reply::Done, Reply::Value(value.clone()), Reply::Failed(Failure::NotFound)] {
            form.encode(&reply, &mut Vec::new());
        }
    }
}

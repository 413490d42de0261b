//! [`Message`]s on a link's stream of bytes. Each is a frame of its fields, and then its bulk.
//!
//! Large bulk is not copied: all links that send it refer to one buffer, and the buffer that
//! receives it becomes the message's.

use super::link::Message;
use super::{Malformed, frame, unpack_next};
use crate::model::limits;
use bytes::{Buf, Bytes, BytesMut};
use std::collections::VecDeque;

/// Smaller bulk is copied, as it would hold on to a buffer much larger than itself.
const LARGE: usize = 64 << 10;

/// The bytes that are yet to be sent.
#[derive(Default)]
pub struct Outgoing {
    chunks: VecDeque<Bytes>,
    /// What follows those.
    tail: Vec<u8>,
}

impl Outgoing {
    /// False, with nothing queued, if the message is too large.
    pub fn push(&mut self, message: &Message) -> bool {
        let Some(bulk) = message.bulk().filter(|bulk| !bulk.is_empty()) else {
            return frame::put_value(&mut self.tail, message, limits::LINK_MESSAGE);
        };
        let (mut fields, start) = (message.clone(), self.tail.len());
        fields.bulk_mut().map(std::mem::take);
        if !frame::put_value(
            &mut self.tail,
            &fields,
            limits::LINK_MESSAGE.saturating_sub(bulk.len()),
        ) {
            return false;
        }
        let length = self.tail.len() - start - frame::HEADER + bulk.len();
        self.tail[start..][..frame::HEADER].copy_from_slice(&(length as u32).to_be_bytes());
        if bulk.len() < LARGE {
            self.tail.extend_from_slice(bulk);
        } else {
            self.chunks.extend([std::mem::take(&mut self.tail).into(), bulk.clone()]);
        }
        true
    }

    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty() && self.tail.is_empty()
    }

    /// Takes the next bytes, `most` at most.
    pub fn take(&mut self, most: usize) -> Option<Bytes> {
        let mut chunk =
            self.chunks.pop_front().unwrap_or_else(|| std::mem::take(&mut self.tail).into());
        if chunk.len() > most {
            self.chunks.push_front(chunk.split_off(most));
        }
        (!chunk.is_empty()).then_some(chunk)
    }
}

/// Takes the first message off `input` once all of it is there. `input` may grow by `piece` at a time.
pub fn take_message(input: &mut BytesMut, piece: usize) -> Result<Option<Message>, Malformed> {
    let Some(mut body) = frame::take(input, limits::LINK_MESSAGE)? else {
        // A buffer that grew by doubling would be copied, and so held twice for a moment.
        let length = input.first_chunk().map_or(0, |&header| u32::from_be_bytes(header) as usize);
        if length >= LARGE {
            input.reserve(frame::HEADER + length + piece - input.len());
        }
        return Ok(None);
    };
    // An idle link must not keep the buffer of its largest message.
    if input.is_empty() || body.len() >= LARGE {
        *input = BytesMut::from(&input[..]);
    }
    let mut rest = &body[..];
    let mut message: Message = unpack_next(&mut rest)?;
    match (message.bulk_mut(), rest.len()) {
        (_, 0) => {}
        (Some(bulk), ..LARGE) => *bulk = Bytes::copy_from_slice(rest),
        (Some(bulk), length) => {
            body.advance(body.len() - length);
            *bulk = body.freeze();
        }
        (None, extra) => return Err(Malformed(format!("{extra} bytes follow the message"))),
    }
    Ok(Some(message))
}

#[test]
fn messages_come_out_whole_and_in_order_and_large_bulk_is_shared() {
    use super::link::Contribution;
    use crate::model::{Collective, Kind, WorldId};
    let release = |length: usize| Message::Release {
        what: Collective::of_world(Kind::Fence, WorldId::of_step(1, 0)),
        outcome: Ok(Contribution {
            data: (0..length).map(|at| (at % 251) as u8).collect(),
            ..Contribution::default()
        }),
    };
    let sent =
        [release(0), release(5 * LARGE), Message::Program(2), release(LARGE - 1), release(LARGE)];
    let (mut outgoing, mut input, mut received) =
        (Outgoing::default(), BytesMut::new(), Vec::new());
    assert!(sent.iter().all(|message| outgoing.push(message)));
    assert_eq!(outgoing.chunks[1].as_ptr(), sent[1].bulk().unwrap().as_ptr());
    while let Some(piece) = outgoing.take(1000) {
        input.extend_from_slice(&piece);
        received.extend(std::iter::from_fn(|| take_message(&mut input, 1000).unwrap()));
    }
    assert!(received == sent && outgoing.is_empty());
}

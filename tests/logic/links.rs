//! The handshake and the encryption of links, and the ports that hubs take.

use crate::seeded;
use bytes::BytesMut;
use proptest::prelude::*;
use slurm_brood::model::{Key, WorldId};
use slurm_brood::net::ports;
use slurm_brood::net::session::{Error, Role, Session};
use slurm_brood::wire::link::Message;

const KEY: Key = Key([7; 32]);

fn feed(
    session: &mut Session,
    bytes: &[u8],
    piece: usize,
) -> Result<(Vec<Message>, Vec<u8>), Error> {
    let (mut input, mut messages, mut out) = (BytesMut::new(), Vec::new(), Vec::new());
    for piece in bytes.chunks(piece) {
        input.extend_from_slice(piece);
        while let Some(message) = session.receive(&mut input, &mut out)? {
            messages.push(message);
        }
    }
    Ok((messages, out))
}

/// The greeting and the messages that a dialler sends to a new acceptor, which has had the first.
fn dial(messages: &[Message]) -> (Vec<u8>, Vec<u8>, Session) {
    let (mut greeting, mut stream, mut acceptor) = (Vec::new(), Vec::new(), Session::accept(KEY));
    let mut dialler = Session::dial(&KEY, Role::Node, &mut greeting).unwrap();
    assert!(messages.iter().all(|message| dialler.send(message)));
    feed(&mut dialler, &feed(&mut acceptor, &greeting, 3).unwrap().1, 3).unwrap();
    dialler.flush(&mut stream);
    (greeting, stream, acceptor)
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn messages_of_any_size_arrive_in_order_and_unreadable_on_the_way(
        sizes in prop::collection::vec(prop_oneof![0_usize..99, 65_400_usize..65_600], 1..4), piece in 1_usize..9000
    ) {
        let messages: Vec<_> = sizes.iter().map(|&size| Message::Modex(vec![b'x'; size].into())).collect();
        let (_, stream, mut acceptor) = dial(&messages);
        prop_assert!(!stream.windows(8).any(|window| window == b"xxxxxxxx"));
        prop_assert_eq!(feed(&mut acceptor, &stream, piece).unwrap().0, messages);
    }

    #[test]
    fn a_changed_byte_delivers_nothing(at: prop::sample::Index, bit in 0_u8..8) {
        let (_, mut stream, mut acceptor) = dial(&[Message::Modex("an order".into())]);
        let at = at.index(stream.len());
        stream[at] ^= 1_u8 << bit;
        prop_assert!(feed(&mut acceptor, &stream, 99).is_err() || !acceptor.is_proven());
    }
}

#[test]
fn another_key_a_replay_and_a_flood_all_get_nowhere() {
    let (greeting, stream, _) = dial(&[Message::Modex("an order".into())]);
    assert_eq!(feed(&mut Session::accept(Key([8; 32])), &greeting, 99), Err(Error::Stranger));
    let mut replayed = Session::accept(KEY);
    feed(&mut replayed, &greeting, 99).unwrap();
    assert!(!replayed.is_proven());
    assert_eq!(feed(&mut replayed, &stream, 99), Err(Error::Stranger));
    assert!(matches!(feed(&mut Session::accept(KEY), &[0, 1, 0, 0], 4), Err(Error::Malformed(_))));
}

#[test]
fn the_cipher_ends_only_where_the_receiver_has_allowed_it_and_even_within_a_message() {
    let message = Message::Modex(vec![b'x'; 100_000].into());
    for is_allowed in [true, false] {
        let (mut stream, mut acceptor) = (Vec::new(), Session::accept(KEY));
        let mut dialler = Session::dial(&KEY, Role::Node, &mut stream).unwrap();
        feed(&mut dialler, &feed(&mut acceptor, &stream, 99).unwrap().1, 99).unwrap();
        stream.clear();
        assert!(dialler.send(&message) && dialler.send(&message));
        dialler.fill(&mut stream, 1);
        dialler.send_clear();
        dialler.flush(&mut stream);
        assert!(stream.ends_with(b"xxxxxxxx"));
        if is_allowed {
            acceptor.take_clear();
        }
        let expected = if is_allowed { Ok(vec![message.clone(); 2]) } else { Err(Error::Stranger) };
        assert!(feed(&mut acceptor, &stream, 7001).map(|(messages, _)| messages) == expected);
    }
}

#[test]
fn a_steps_port_sequence_visits_each_port_of_the_range_once() {
    for range in [5000..=5000, 5000..=5015, 60001..=63000] {
        let mut ports: Vec<_> = ports::sequence(WorldId::of_step(12, 3), range.clone()).collect();
        ports.sort_unstable();
        assert!(ports.into_iter().eq(range));
    }
}

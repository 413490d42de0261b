//! A link's frames: from a stranger, after a true handshake, and as decrypted messages.
#![no_main]

use brood_fuzz::model::Key;
use brood_fuzz::session::{Role, Session};
use brood_fuzz::wire::{self, link::Message};
use bytes::BytesMut;

const KEY: Key = Key([7; 32]);

/// Nothing that is made without the key may pass for a message.
fn refuses(mut session: Session, bytes: &[u8]) {
    let received = session.receive(&mut bytes.into(), &mut Vec::new());
    assert!(!matches!(received, Ok(Some(_))) && !session.is_proven());
}

fn open() -> (Session, Session) {
    let (mut greeting, mut answer) = (Vec::new(), Vec::new());
    let mut dialler = Session::dial(&KEY, Role::Node, &mut greeting).unwrap();
    let mut listener = Session::accept(KEY);
    listener.receive(&mut greeting[..].into(), &mut answer).unwrap();
    dialler.receive(&mut answer[..].into(), &mut Vec::new()).unwrap();
    (dialler, listener)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&mode, bytes)) = input.split_first() else { return };
    // Handshakes are slow, so few modes have one.
    match mode {
        b'a' => refuses(Session::accept(KEY), bytes),
        b'd' => refuses(Session::dial(&KEY, Role::Node, &mut Vec::new()).unwrap(), bytes),
        b'o' => refuses(open().1, bytes),
        _ => {
            let Ok(message) = wire::unpack::<Message>(bytes) else { return };
            assert_eq!(wire::unpack(&wire::pack(&message)).as_ref(), Ok(&message));
            if mode == b'm' {
                let ((mut dialler, mut listener), mut out) = (open(), Vec::new());
                assert!(dialler.send(&message));
                dialler.flush(&mut out);
                let received = listener.receive(&mut BytesMut::from(&out[..]), &mut Vec::new());
                assert_eq!(received, Ok(Some(message)));
            }
        }
    }
});

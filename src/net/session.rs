//! One link's handshake and encryption, without its socket.
//!
//! The dialler's first frame is [`NOISE`] and the first message of Noise NNpsk0, keyed by the
//! family's secret; or [`KEY_REQUEST`] and a munge credential. Each handshake message carries its
//! sender's version. All that must stay the same in every version, so that two that differ can
//! say so. After it, each frame is a piece of an encrypted stream of framed [`Message`]s.
//! An empty piece says that the rest of the stream follows as it is, which both ends must have allowed.

use crate::model::{Key, limits, shown};
use crate::wire::link::{Message, VERSION};
use crate::wire::stream::{self, Outgoing};
use crate::wire::{Malformed, frame};
use bytes::BytesMut;
use snow::{HandshakeState, TransportState};

pub const NOISE: u8 = b'N';
pub const KEY_REQUEST: u8 = b'K';

const PATTERN: &str = "Noise_NNpsk0_25519_AESGCM_BLAKE2s";
/// Noise's limit on one message, and what it adds to each.
const PIECE: usize = 65535;
const TAG: usize = 16;

/// Who dials. A node of another version is a fault of the step; anyone else's is their own.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
pub enum Role {
    Node = b'n',
    Visitor = b'v',
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("the peer does not hold this family's key")]
    Stranger,
    #[error("the peer runs brood {theirs} and this host {VERSION}: install one version on all")]
    Version { theirs: String, role: Role },
    /// Not a link at all, but a request for the key.
    #[error("the peer asks for the key")]
    KeyRequest(Vec<u8>),
    #[error(transparent)]
    Malformed(#[from] Malformed),
}

impl From<snow::Error> for Error {
    fn from(_: snow::Error) -> Self {
        Self::Stranger
    }
}

pub struct Session {
    state: SessionState,
    /// Whether the peer has shown that it holds the key now. A first message could be a replay.
    proven: bool,
    plain_in: BytesMut,
    plain_out: Outgoing,
    cipher_in: Cipher,
    cipher_out: Cipher,
}

/// Whether one direction is encrypted.
#[derive(Clone, Copy, PartialEq)]
enum Cipher {
    Required,
    /// Until an empty piece.
    Ending,
    Ended,
}

enum SessionState {
    /// Costs nothing until a greeting comes.
    Listening(Key),
    Dialling(Box<HandshakeState>),
    Open(Box<TransportState>),
    Failed,
}

fn builder(key: &Key) -> Result<snow::Builder<'_>, snow::Error> {
    snow::Builder::new(PATTERN.parse()?).psk(0, &key.0)
}

fn greet(
    noise: &mut HandshakeState,
    lead: &[u8],
    role: Role,
    out: &mut Vec<u8>,
) -> Result<(), Error> {
    let mut message = [0; 128];
    let length =
        noise.write_message(&[&[role as u8], VERSION.as_bytes()].concat(), &mut message)?;
    frame::put(out, &[lead, &message[..length]].concat());
    Ok(())
}

fn seal(noise: &mut TransportState, piece: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(&((piece.len() + TAG) as u32).to_be_bytes());
    let start = out.len();
    out.resize(start + piece.len() + TAG, 0);
    // It fails only for a piece that is too long, or after 2^64 of them.
    let _ = noise.write_message(piece, &mut out[start..]);
}

/// Reads a greeting. The inner error is of a peer that holds the key.
fn hear(noise: &mut HandshakeState, message: &[u8]) -> Result<Result<(), Error>, Error> {
    let mut payload = [0; limits::GREETING];
    let length = noise.read_message(message, &mut payload)?;
    let (&role, version) = payload[..length].split_first().ok_or(Error::Stranger)?;
    let role = if role == Role::Node as u8 { Role::Node } else { Role::Visitor };
    Ok(if version == VERSION.as_bytes() {
        Ok(())
    } else {
        Err(Error::Version { theirs: shown(version), role })
    })
}

impl Session {
    fn new(state: SessionState) -> Self {
        Self {
            state,
            proven: false,
            plain_in: BytesMut::new(),
            plain_out: Outgoing::default(),
            cipher_in: Cipher::Required,
            cipher_out: Cipher::Required,
        }
    }

    pub fn accept(key: Key) -> Self {
        Self::new(SessionState::Listening(key))
    }

    /// Appends the greeting to `out`.
    pub fn dial(key: &Key, role: Role, out: &mut Vec<u8>) -> Result<Self, Error> {
        let mut noise = builder(key)?.build_initiator()?;
        greet(&mut noise, &[NOISE], role, out)?;
        Ok(Self::new(SessionState::Dialling(noise.into())))
    }

    pub fn is_listening(&self) -> bool {
        matches!(self.state, SessionState::Listening(_))
    }

    pub fn is_proven(&self) -> bool {
        self.proven
    }

    /// Queues a message for the next [`Session::flush`]. False if it is too large.
    pub fn send(&mut self, message: &Message) -> bool {
        self.plain_out.push(message)
    }

    /// Lets the peer stop encrypting, and tells it so.
    pub fn take_clear(&mut self) {
        if self.cipher_in == Cipher::Required {
            self.cipher_in = Cipher::Ending;
            self.send(&Message::TakesClear);
        }
    }

    /// Stops encrypting, after [`Message::TakesClear`].
    pub fn send_clear(&mut self) {
        if self.cipher_out == Cipher::Required {
            self.cipher_out = Cipher::Ending;
        }
    }

    pub fn has_queued(&self) -> bool {
        !self.plain_out.is_empty()
    }

    /// Encrypts the queued messages onto `out`, once the handshake is through.
    pub fn flush(&mut self, out: &mut Vec<u8>) {
        self.fill(out, usize::MAX);
    }

    /// Likewise, but only until `out` holds `window` bytes.
    pub fn fill(&mut self, out: &mut Vec<u8>, window: usize) {
        let SessionState::Open(noise) = &mut self.state else { return };
        if self.cipher_out == Cipher::Ending {
            seal(noise, &[], out);
            self.cipher_out = Cipher::Ended;
        }
        let is_clear = self.cipher_out == Cipher::Ended;
        while out.len() < window
            && let Some(piece) =
                self.plain_out.take(if is_clear { usize::MAX } else { PIECE - TAG })
        {
            if is_clear { out.extend_from_slice(&piece) } else { seal(noise, &piece, out) }
        }
    }

    /// The next whole message in `input`. The handshake's answer goes to `out`, even on an error.
    pub fn receive(
        &mut self,
        input: &mut BytesMut,
        out: &mut Vec<u8>,
    ) -> Result<Option<Message>, Error> {
        loop {
            if self.cipher_in == Cipher::Ended {
                if !self.plain_in.is_empty() {
                    self.plain_in.extend_from_slice(input);
                    *input = std::mem::take(&mut self.plain_in);
                }
                return Ok(stream::take_message(input, PIECE + 1)?);
            }
            if let Some(message) = stream::take_message(&mut self.plain_in, PIECE)? {
                return Ok(Some(message));
            }
            let open = matches!(self.state, SessionState::Open(_));
            let Some(piece) = frame::take(input, if open { PIECE } else { limits::GREETING })?
            else {
                return Ok(None);
            };
            let state = std::mem::replace(&mut self.state, SessionState::Failed);
            self.state = SessionState::Open(self.take_piece(state, &piece, out)?);
        }
    }

    fn take_piece(
        &mut self,
        state: SessionState,
        piece: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<Box<TransportState>, Error> {
        let noise = match (state, piece) {
            (SessionState::Open(mut noise), _) => {
                let start = self.plain_in.len();
                self.plain_in.resize(start + piece.len(), 0);
                let length = noise.read_message(piece, &mut self.plain_in[start..])?;
                self.plain_in.truncate(start + length);
                self.proven = true;
                match self.cipher_in {
                    _ if length > 0 => {}
                    Cipher::Required => return Err(Error::Stranger),
                    _ => self.cipher_in = Cipher::Ended,
                }
                return Ok(noise);
            }
            (SessionState::Dialling(mut noise), _) => {
                hear(&mut noise, piece)??;
                self.proven = true;
                *noise
            }
            (SessionState::Listening(key), [NOISE, greeting @ ..]) => {
                let mut noise = builder(&key)?.build_responder()?;
                let agreed = hear(&mut noise, greeting)?;
                greet(&mut noise, &[], Role::Visitor, out)?;
                agreed?;
                noise
            }
            (SessionState::Listening(_), [KEY_REQUEST, credential @ ..]) => {
                return Err(Error::KeyRequest(credential.to_vec()));
            }
            _ => return Err(Error::Stranger),
        };
        Ok(noise.into_transport_mode()?.into())
    }
}

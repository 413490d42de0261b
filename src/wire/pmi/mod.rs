//! PMI-1 and PMI-2 on a rank's socket, as MPICH, Intel MPI and Slurm's libpmi2 speak them.
//!
//! A PMI-1 message is a line that starts with `cmd=`, or a block of lines from `mcmd=spawn` to
//! `endcmd`. A PMI-2 message is six characters of length and a body. A PMI-2 client opens each
//! session with a PMI-1 line, so the format is told apart message by message.
//!
//! ```text
//! stream  = *( line / spawn / sized )
//! line    = "cmd=" word *( " " key "=" text ) LF
//! spawn   = 1*( "mcmd=spawn" LF *( key "=" text LF ) "endcmd" LF )   ; a block for each command
//! sized   = 6( DIGIT / " " ) "cmd=" word ";" *( key "=" text ";" )   ; ";;" is a ";" of the text
//! ```
//!
//! The same get in each dialect, and its answer:
//!
//! ```
//! use slurm_brood::model::{Reply, Request};
//! use slurm_brood::wire::pmi::Decoder;
//!
//! for (sent, answered) in [
//!     ("cmd=get kvsname=w key=k\n", "cmd=get_result rc=0 value=a;b\n"),
//!     (
//!         "26    cmd=kvs-get;jobid=w;key=k;",
//!         "48    cmd=kvs-get-response;rc=0;found=TRUE;value=a;;b;",
//!     ),
//! ] {
//!     let incoming = Decoder::default().next(&mut sent.into()).unwrap().unwrap();
//!     assert_eq!(incoming.request, Ok(Request::Get { world: "w".into(), key: "k".into() }));
//!     let mut out = Vec::new();
//!     incoming.form.encode(&Reply::Value("a;b".into()), &mut out);
//!     assert_eq!(out, answered.as_bytes());
//! }
//! ```

mod fields;
mod v1;
mod v2;

use super::Malformed;
use crate::model::{Reply, Request, limits, shown};
use bytes::{Buf, Bytes, BytesMut};

/// One whole message from a rank.
#[derive(Debug, PartialEq)]
pub struct Incoming {
    /// The name of the command, if it is not one that we know.
    pub request: Result<Request, String>,
    pub form: Form,
}

/// How the answer to a request must be written.
#[derive(Clone, Debug, PartialEq)]
pub enum Form {
    V1(v1::Verb),
    V2 { command: Bytes, thread: Option<Bytes> },
}

impl Form {
    /// Offers PMI-1.2, with its group barriers, if this answers a PMI-1 `init`.
    pub fn offer_groups(&mut self) {
        if let Self::V1(v1::Verb::Init { version: 1, subversion }) = self {
            *subversion = 2;
        }
    }

    /// Appends the answer, if the protocol has one.
    pub fn encode(&self, reply: &Reply, out: &mut Vec<u8>) {
        match self {
            Self::V1(verb) => v1::encode(verb, reply, out),
            Self::V2 { command, thread } => v2::encode(command, thread.as_ref(), reply, out),
        }
    }
}

/// Cuts a rank's byte stream into requests.
#[derive(Default)]
pub struct Decoder {
    /// How much of the input is known to hold no newline.
    searched: usize,
    spawn: v1::SpawnReader,
    /// An abort's text may run over several lines, and nothing after it matters.
    aborted: bool,
}

impl Decoder {
    /// Takes the next whole message off `input`. After an error the stream is beyond repair.
    pub fn next(&mut self, input: &mut BytesMut) -> Result<Option<Incoming>, Malformed> {
        if self.aborted {
            input.clear();
        }
        while let Some(&first) = input.first() {
            let incoming = if !self.spawn.in_block() && (first == b' ' || first.is_ascii_digit()) {
                let Some(body) = take_sized(input)? else { break };
                Some(v2::decode(&body)?)
            } else {
                let Some(line) = self.take_line(input)? else { break };
                if self.spawn.in_block() || line.starts_with(b"mcmd=") {
                    self.spawn.read(line)?
                } else if line.is_empty() {
                    None
                } else {
                    Some(v1::decode(&line)?)
                }
            };
            if let Some(incoming) = incoming {
                self.aborted = matches!(incoming.request, Ok(Request::Abort { .. }));
                return Ok(Some(incoming));
            }
        }
        Ok(None)
    }

    /// Whether a message has begun and not ended.
    pub fn unfinished(&self, input: &[u8]) -> bool {
        !self.aborted && (!input.is_empty() || self.spawn.has_begun())
    }

    fn take_line(&mut self, input: &mut BytesMut) -> Result<Option<Bytes>, Malformed> {
        let begins = |with: &[u8]| input.iter().zip(with).all(|(a, b)| a == b);
        if !(self.spawn.in_block() || begins(b"cmd=") || begins(b"mcmd=") || begins(b"\n")) {
            let start = shown(&input[..input.len().min(40)]);
            return Err(Malformed(format!("`{start}` is not the start of a PMI message")));
        }
        let newline = input[self.searched..].iter().position(|&byte| byte == b'\n');
        let length = newline.map_or(input.len(), |at| self.searched + at);
        if length + self.spawn.size() > limits::PMI_MESSAGE {
            let most = limits::PMI_MESSAGE >> 20;
            return Err(Malformed(format!("a message is over the limit of {most} MiB")));
        }
        self.searched = if newline.is_some() { 0 } else { length };
        Ok(newline.map(|_| input.split_to(length + 1).freeze().slice(..length)))
    }
}

/// Slurm pads the length on the right and MPICH on the left.
fn take_sized(input: &mut BytesMut) -> Result<Option<Bytes>, Malformed> {
    let Some(header) = input.get(..v2::HEADER) else {
        return Ok(None);
    };
    let length: usize = fields::number(header.trim_ascii())
        .ok_or_else(|| Malformed(format!("`{}` is not a PMI-2 length", shown(header))))?;
    Ok((input.len() - v2::HEADER >= length).then(|| {
        input.advance(v2::HEADER);
        input.split_to(length).freeze()
    }))
}

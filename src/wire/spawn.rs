//! A spawn request and its response, as the C API packs them.
//!
//! Users may store these bytes, so every release must read what an earlier one wrote: four bytes
//! that say what follows, a version, and a body in postcard's encoding. The structs are version 1,
//! and must not change. A new field needs a new version, beside a reader for the old.

use super::Malformed;
use crate::model::{self, SpawnRequest, limits};
use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::ffi::CString;

const VERSION: u8 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub sequence: u64,
    pub commands: Vec<Command>,
    pub preput: Vec<(CString, CString)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Command {
    pub program: CString,
    /// Without `argv[0]`.
    pub arguments: Vec<CString>,
    pub processes: i32,
    pub info: Vec<(CString, CString)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Response {
    pub sequence: u64,
    pub status: i32,
    pub job_id: CString,
    pub error_codes: Vec<i32>,
}

pub trait Packed: Serialize + DeserializeOwned {
    const MAGIC: &[u8; 4];
    const NAME: &str;

    fn pack(&self) -> Result<Vec<u8>, Malformed> {
        let bytes = [&Self::MAGIC[..], &[VERSION], &super::pack(self)].concat();
        check_size(Self::NAME, &bytes).map(|()| bytes)
    }

    fn unpack(bytes: &[u8]) -> Result<Self, Malformed> {
        check_size(Self::NAME, bytes)?;
        match bytes.strip_prefix(Self::MAGIC) {
            Some([VERSION, body @ ..]) => super::unpack(body),
            Some([version, ..]) => Err(Malformed(format!(
                "this {} has format {version}, and this brood reads {VERSION}: use a newer brood",
                Self::NAME
            ))),
            _ => Err(Malformed(format!("this is not a packed {}", Self::NAME))),
        }
    }
}

impl Packed for Request {
    const MAGIC: &[u8; 4] = b"brd?";
    const NAME: &str = "spawn request";
}

impl Packed for Response {
    const MAGIC: &[u8; 4] = b"brd!";
    const NAME: &str = "spawn response";
}

fn check_size(name: &str, bytes: &[u8]) -> Result<(), Malformed> {
    if bytes.len() > limits::SPAWN_BYTES {
        let most = limits::SPAWN_BYTES >> 20;
        return Err(Malformed(format!("the packed {name} is over the limit of {most} MiB")));
    }
    Ok(())
}

impl Request {
    /// The request as a rank would make it, in `environment` and in the directory of `srun`.
    pub fn to_model(&self, environment: Vec<Bytes>) -> SpawnRequest {
        let text = |text: &CString| Bytes::copy_from_slice(text.as_bytes());
        let pairs = |pairs: &[(CString, CString)]| {
            pairs.iter().map(|(key, value)| (text(key), text(value))).collect()
        };
        let commands = self.commands.iter().map(|command| model::Command {
            program: text(&command.program),
            arguments: command.arguments.iter().map(text).collect(),
            processes: command.processes.into(),
            info: pairs(&command.info),
            ..Default::default()
        });
        SpawnRequest {
            commands: commands.collect(),
            preput: pairs(&self.preput),
            environment,
            ..Default::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    // What release 0.1.0 wrote. These must never be edited.
    const REQUEST_1: &[u8] = b"brd?\x01\xac\x02\x02\x04echo\x02\x03a b\x00\x06\x01\x04wdir\x04/tmp\
                               \x04true\x00\x02\x00\x01\x04port\x02\xff\n";
    const RESPONSE_1: &[u8] = b"brd!\x01\xac\x02\x00\x0bbrood-7-0@1\x03\x00\x00\x18";

    #[test]
    fn a_stored_request_of_format_1_is_read() {
        let echo = Command {
            program: c"echo".into(),
            arguments: vec![c"a b".into(), c"".into()],
            processes: 3,
            info: vec![(c"wdir".into(), c"/tmp".into())],
        };
        let other =
            Command { program: c"true".into(), arguments: vec![], processes: 1, info: vec![] };
        let preput = vec![(c"port".into(), c"\xff\n".into())];
        let request = Request { sequence: 300, commands: vec![echo, other], preput };
        assert_eq!(Request::unpack(REQUEST_1), Ok(request));
    }

    #[test]
    fn a_stored_response_of_format_1_is_read() {
        let (job_id, error_codes) = (c"brood-7-0@1".into(), vec![0, 0, 12]);
        let response = Response { sequence: 300, status: 0, job_id, error_codes };
        assert_eq!(Response::unpack(RESPONSE_1), Ok(response));
    }

    #[test]
    fn a_later_format_asks_for_a_newer_brood() {
        assert!(Request::unpack(b"brd?\x02").unwrap_err().0.contains("use a newer brood"));
    }
}

//! What a rank may ask and what it is told. PMI-1, PMI-2 and PMIx all decode to these.

use super::{Collective, Proc, Segment, SpawnRequest, WorldId};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Protocol {
    Pmi1,
    Pmi2,
    Pmix,
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Pmi1 => "PMI-1",
            Self::Pmi2 => "PMI-2",
            Self::Pmix => "PMIx",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    Init(Protocol),
    /// The rank's place in its world.
    Identify,
    Finalize,
    /// `code` is absent where the protocol cannot carry the program's.
    Abort {
        code: Option<i32>,
        message: Bytes,
    },
    Put {
        key: Bytes,
        value: Bytes,
    },
    /// An empty `world` is the rank's own.
    Get {
        world: Bytes,
        key: Bytes,
    },
    JobAttribute(Bytes),
    PutNodeAttribute {
        key: Bytes,
        value: Bytes,
    },
    GetNodeAttribute {
        key: Bytes,
        wait: bool,
    },
    /// One rank's entry into a PMI fence.
    Barrier {
        group: Group,
        tag: u32,
    },
    Ring(Segment),
    /// The entry of all this node's members, which libpmix has gathered.
    Collect {
        what: Collective,
        data: Bytes,
        timeout: Option<Duration>,
    },
    /// A rank's committed PMIx data, by direct modex.
    Fetch {
        proc: Proc,
        timeout: Option<Duration>,
    },
    Publish {
        names: Vec<(Bytes, Value)>,
        lifetime: Lifetime,
    },
    /// Answered once `wait_for` of the keys are there; at once if that is 0.
    Lookup {
        keys: Vec<Bytes>,
        wait_for: u32,
        timeout: Option<Duration>,
    },
    /// No keys means all that the rank published.
    Unpublish(Vec<Bytes>),
    Spawn(Box<SpawnRequest>),
    /// PMI-2's one-sided connect or disconnect.
    Attach {
        world: Bytes,
        connect: bool,
    },
    /// Text for the user.
    Log {
        text: Bytes,
        stdout: bool,
    },
    Notify(Notice),
}

/// An event that a PMIx rank raises in others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Notice {
    pub code: i32,
    pub source: Proc,
    /// As PMIx numbers them.
    pub range: u8,
    /// Whether that range is the source's own world.
    pub is_for_own_world: bool,
    pub values: Vec<(Bytes, Value)>,
}

/// Who takes part in a PMI fence.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Group {
    World,
    Node,
    Ranks(Vec<u32>),
}

/// A published name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Name {
    pub key: Bytes,
    pub value: Value,
    pub publisher: Proc,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Value {
    Text(Bytes),
    /// Any other PMIx value, as libpmix packs it.
    Packed(Bytes),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lifetime {
    /// Until it is unpublished or its step ends.
    Step,
    /// No longer than that, and only until it is found once.
    FirstRead,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Identity {
        proc: Proc,
        size: u32,
        appnum: u32,
        universe: u32,
        parent: Option<WorldId>,
    },
    Value(Bytes),
    Ring(Segment),
    /// Everyone's data, and a number that no other collective of the job has.
    Collected {
        data: Bytes,
        /// How much of it is from each node that has any.
        lengths: Vec<u32>,
        context: u64,
    },
    Names(Vec<Name>),
    /// For each command, how many processes were started and how many were asked for.
    Spawned {
        world: WorldId,
        started: Vec<(u32, u32)>,
    },
    Failed(Failure),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Failure {
    #[error("not found")]
    NotFound,
    #[error("unknown namespace")]
    UnknownWorld,
    #[error("rank out of range")]
    BadRank,
    #[error("duplicate name")]
    Duplicate,
    #[error("timed out")]
    Timeout,
    #[error("node unreachable")]
    Unreachable,
    #[error("malformed message")]
    Malformed,
    #[error("shutting down")]
    Shutdown,
    #[error("spawn failed")]
    NotSpawned,
    #[error("not supported")]
    Unsupported,
    #[error("over a limit")]
    OverLimit,
}

impl Value {
    pub fn bytes(&self) -> &Bytes {
        match self {
            Self::Text(bytes) | Self::Packed(bytes) => bytes,
        }
    }
}

//! A client that brood plays itself, chiefly to stand in for another world's ranks on this host.
//!
//! Open MPI learns which of a world's ranks are its neighbours only from the answer to
//! `PMIx_Connect`. Every libpmix describes there only the worlds that have a client in that connect,
//! and each world has a server of its own. So a stand-in joins just before the connect is answered.
#![forbid(unsafe_code)]

use super::ffi::PMIX_RANK_VALID;
use super::gate;
use super::message::{self, Body, Message, NATIVE};
use crate::model::{Proc, WorldId};
use crate::os;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, Once, PoisonError};
use std::time::Duration;

/// No world has such a rank.
pub const RANK: u32 = PMIX_RANK_VALID - 2;

/// How long libpmix's thread may take to answer.
const PATIENCE: Duration = Duration::from_secs(60);

/// The tags of its requests, from the range that libpmix leaves to clients.
const REQUEST: u32 = 1000;
const ECHO: u32 = 1001;

/// The fields are those that a `Greeting` has.
pub fn greeting(namespace: &str, rank: u32, traits: &[u8]) -> Message {
    let ids = [os::uid(), rustix::process::getgid().as_raw()].map(u32::to_ne_bytes);
    let fields: [&[u8]; 7] =
        [NATIVE, ids.as_flattened(), &[0], namespace.as_bytes(), &[0], &rank.to_be_bytes(), traits];
    Message::greeting(&fields.concat())
}

/// It must last as long as its world: libpmix takes a client that leaves out of open collectives.
/// Its methods wait for libpmix's thread.
pub struct StandIn(UnixStream);

impl StandIn {
    /// Connects to the libpmix that listens at `port`.
    pub fn connect(namespace: &str, rank: u32, port: u16) -> io::Result<Self> {
        let (mut ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(PATIENCE))?;
        ours.set_write_timeout(Some(PATIENCE))?;
        ours.write_all(&greeting(namespace, rank, b"4.1.0\0v3\0\x01hash\0").0)?;
        gate::admit(theirs.into(), port)?;
        // A status and the client's index. libpmix refuses by closing.
        ours.read_exact(&mut [0; 8])?;
        Ok(Self(ours))
    }

    pub fn ask(&mut self, request: &Body) -> io::Result<()> {
        self.0.write_all(&Message::new(REQUEST, &request.0).0)
    }

    pub fn answer(&mut self) -> io::Result<Message> {
        Message::read(&self.0)
    }

    /// Returns once libpmix has read all requests so far, and says whether it has answered any.
    /// It takes them in order, and answers an unknown command at once.
    pub fn catch_up(&mut self) -> io::Result<bool> {
        self.0.write_all(&Message::new(ECHO, &Body::command(u8::MAX).0).0)?;
        let mut is_answered = false;
        while self.answer()?.tag() != ECHO {
            is_answered = true;
        }
        Ok(is_answered)
    }
}

/// Another world that has ranks on this node. It has a stand-in from its first connect on.
pub struct Neighbour {
    pub namespace: String,
    /// Whether libpmix has been told to expect that.
    pub registered: Once,
    /// libpmix turns away a world that it has been told to forget.
    pub is_forgotten: AtomicBool,
    stand_in: Mutex<Option<StandIn>>,
}

impl Neighbour {
    pub fn new(world: WorldId) -> Self {
        Self {
            namespace: world.namespace(),
            registered: Once::new(),
            is_forgotten: false.into(),
            stand_in: Mutex::default(),
        }
    }

    /// Enters the open connect of `members`, and returns once libpmix has counted it in.
    pub fn join(&self, members: &[Proc], port: u16) -> io::Result<()> {
        let mut known = self.stand_in.lock().unwrap_or_else(PoisonError::into_inner);
        let connect = || StandIn::connect(&self.namespace, RANK, port);
        let stand_in = known.take().map_or_else(connect, Ok)?;
        let stand_in = known.insert(stand_in);
        let members = Vec::from_iter(members.iter().map(|m| (m.world.namespace(), m.rank)));
        stand_in.ask(Body::command(message::CONNECT).procs(&members).size(0))?;
        stand_in.catch_up().map(drop)
    }
}

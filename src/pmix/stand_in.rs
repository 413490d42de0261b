//! A client that stands in for another world's ranks on this host.
//!
//! Open MPI learns which of a world's ranks are its neighbours only from the answer to
//! `PMIx_Connect`. libpmix describes there only the worlds that have a client in that connect, and
//! each world has a server of its own. So a stand-in joins just before the connect is answered.
#![forbid(unsafe_code)]

use super::ffi::PMIX_RANK_VALID;
use super::message::{self, Body, Message};
use crate::model::{Proc, WorldId};
use crate::os;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// No world has such a rank.
pub const RANK: u32 = PMIX_RANK_VALID - 2;

/// How long libpmix's thread may take to answer.
const PATIENCE: Duration = Duration::from_secs(60);

/// The tags of its two requests, from the range that libpmix leaves to clients.
const JOIN: u32 = 1000;
const ECHO: u32 = 1001;

/// The fields are those that [`super::Greeting`] reads.
pub fn greeting(Proc { world, rank }: Proc, traits: &[u8]) -> Message {
    let ids = [os::uid(), rustix::process::getgid().as_raw()].map(u32::to_ne_bytes);
    let namespace = world.namespace();
    let fields: [&[u8]; 7] = [
        b"native\0\0\0\0\x08",
        ids.as_flattened(),
        &[0],
        namespace.as_bytes(),
        &[0],
        &rank.to_be_bytes(),
        traits,
    ];
    Message::greeting(&fields.concat())
}

/// It must last as long as its world: libpmix takes a client that leaves out of open collectives.
pub struct StandIn(UnixStream);

impl StandIn {
    /// `admit` hands the other end of its connection to libpmix.
    pub fn connect(
        world: WorldId,
        admit: impl FnOnce(UnixStream) -> io::Result<()>,
    ) -> io::Result<Self> {
        let (mut ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(PATIENCE))?;
        ours.set_write_timeout(Some(PATIENCE))?;
        ours.write_all(&greeting(Proc { world, rank: RANK }, b"4.1.0\0v3\0\x01hash\0").0)?;
        admit(theirs)?;
        // A status and the client's index. libpmix refuses by closing.
        ours.read_exact(&mut [0; 8])?;
        Ok(Self(ours))
    }

    /// Enters the open connect of `members`, and returns once libpmix has counted it in.
    pub fn join(&mut self, members: &[Proc]) -> io::Result<()> {
        let mut body = Body::command(message::CONNECT);
        body.size(members.len()).number(members.len() as u32);
        for member in members {
            body.text(&member.world.namespace()).number(member.rank);
        }
        body.size(0);
        // libpmix takes requests in order, and answers an unknown command at once.
        let echo = Body::command(u8::MAX);
        self.0
            .write_all(&[Message::new(JOIN, &body.0).0, Message::new(ECHO, &echo.0).0].concat())?;
        while Message::read(&self.0)?.tag() != ECHO {}
        Ok(())
    }
}

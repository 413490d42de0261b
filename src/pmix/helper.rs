//! A second connection in a rank's name, as from a subprocess that has inherited its variables.
//!
//! libpmix cannot tell it from the rank's own. When it finalizes, the rank would count as through;
//! when it closes, libpmix would let fences end without the rank. So it is relayed, and libpmix
//! never hears of its end. That takes two descriptors until the node server exits.
#![forbid(unsafe_code)]

use super::message::Message;
use crate::os::signal;
use rustix::event::{PollFd, PollFlags, poll};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

/// Gives what libpmix is to talk to, for a client whose whole greeting has arrived.
pub fn shield(client: OwnedFd) -> io::Result<OwnedFd> {
    rustix::io::ioctl_fionbio(&client, false)?;
    let client = File::from(client);
    let (mut ours, theirs) = UnixStream::pair()?;
    ours.write_all(&Message::read_greeting(&client)?.0)?;
    signal::spawn_thread("brood helper", move || {
        // A client that finalizes takes the closing of its connection for the answer.
        let _ = relay(&client, &ours);
        std::mem::forget(ours);
    })?;
    Ok(theirs.into())
}

/// Passes on whole requests only, until the client finalizes or either side closes.
fn relay(mut client: &File, mut server: &UnixStream) -> io::Result<()> {
    let mut buffer = [0; 4096];
    loop {
        let mut both = [PollFd::new(&client, PollFlags::IN), PollFd::new(&server, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut both, None))?;
        let [asks, answers] = both.map(|side| !side.revents().is_empty());
        if answers {
            match server.read(&mut buffer)? {
                0 => return Ok(()),
                length => client.write_all(&buffer[..length])?,
            }
        }
        if asks {
            match Message::read(client)? {
                request if request.is_finalize() => return Ok(()),
                request => server.write_all(&request.0)?,
            }
        }
    }
}

//! How a pool knows that its job has just had a run, although the pool of that run has left.
//!
//! A file would have to be removed by someone. So a pool that leaves closes a loopback connection at
//! an address that follows from its job. The kernel remembers that for a minute, as TIME_WAIT.

use socket2::{Domain, Socket, Type};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::time::Duration;

pub struct Memory(SocketAddr);

impl Memory {
    pub fn of(cluster: &str, job: u32) -> Self {
        let mut hasher = DefaultHasher::new();
        (cluster, job).hash(&mut hasher);
        let [a, b, c, d, ..] = hasher.finish().to_ne_bytes();
        // The port is below those that are given out at random.
        Self((Ipv4Addr::new(127, a | 0x80, b, c & 0x7f | 1), 20_000 + u16::from(d)).into())
    }

    fn bind(&self, ignores_closed: bool) -> io::Result<Socket> {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.set_reuse_address(ignores_closed)?;
        socket.bind(&self.0.into())?;
        Ok(socket)
    }

    pub fn note_run(&self) -> io::Result<()> {
        let listener = self.bind(true)?;
        listener.listen(1)?;
        let other_end = TcpStream::connect_timeout(&self.0, Duration::from_secs(1))?;
        // The end that closes first is the one that is remembered.
        drop(listener.accept()?);
        drop(other_end);
        Ok(())
    }

    pub fn recalls_run(&self) -> bool {
        self.bind(false).is_err() && self.bind(true).is_ok()
    }
}

#[test]
fn only_the_job_that_has_had_a_run_is_remembered() {
    let cluster = crate::os::random_key().unwrap().to_text();
    assert!(!Memory::of(&cluster, 1).recalls_run());
    Memory::of(&cluster, 1).note_run().unwrap();
    assert!(Memory::of(&cluster, 1).recalls_run());
    assert!(!Memory::of(&cluster, 2).recalls_run());
}

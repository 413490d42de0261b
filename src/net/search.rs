//! Looking for a hub along its [sequence of ports](super::ports::sequence) on another host.
//!
//! Any user may listen at those ports, and then stay silent, or answer slowly or wrongly. So the
//! search does not wait for one port before it tries the next, and only closed ports use it up.

use super::ports;
use super::session::KEY_REQUEST;
use crate::model::{WorldId, limits};
use crate::os::{self, fd, signal};
use crate::wire::frame;
use crossbeam_channel::{Receiver, Sender};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpStream};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long a hub may take to answer.
pub const ANSWER_TIME: Duration = Duration::from_secs(3);

/// The search ends after this many closed ports. A hub that lies beyond them [takes one of
/// them too](super::ports::Reclaimer).
pub const CLOSED_PORTS: usize = 16;

/// How long a port has before the next is tried too. It halves with each port that is that slow.
const HEAD_START: RangeInclusive<Duration> = Duration::from_millis(10)..=Duration::from_millis(320);

/// Each takes a thread and a descriptor.
const MOST_AT_ONCE: usize = 256;

/// A host that ignores this many ports, chosen at random, is down or behind a firewall.
const SAMPLE: usize = 32;

/// A hub's answer to a knock when too many others wait for munged.
pub const BUSY: &[u8] = b"";

/// How long a seeker waits before it tries a busy hub again.
pub const BUSY_PAUSE: Duration = Duration::from_millis(20);

pub enum Failure {
    /// Something took a connection and did not answer. It may be a hub that is stopped.
    Silent,
    /// The host takes and refuses no connection.
    OutOfReach,
    /// This host cannot ask.
    Own(String),
}

/// Knocks at a port that has taken a connection. The outer error is this host's own.
pub type Ask<T> = Arc<dyn Fn(TcpStream) -> Result<io::Result<T>, String> + Send + Sync>;

/// What a port has done.
enum Reaction<T> {
    Hub(T),
    Closed,
    /// It has answered as something else.
    Foreign,
    Silent,
    /// It has neither taken nor refused the connection.
    Ignored,
    Failed(String),
}

/// What `ask` makes of the hub of `root`. Absent if there is none.
pub fn search<T: Send + 'static>(
    (host, range): (IpAddr, RangeInclusive<u16>),
    root: WorldId,
    ask: &Ask<T>,
) -> Result<Option<T>, Failure> {
    let mut ports = ports::sequence(root, range.clone());
    let mut probes = Probes::new(host, ask.clone());
    let (mut closed, mut silent, mut in_reach) = (0, false, false);
    let mut head_start = *HEAD_START.end();
    loop {
        let has_room = closed < CLOSED_PORTS && probes.running < MOST_AT_ONCE;
        let next = has_room.then(|| ports.next()).flatten();
        match next {
            Some(port) => probes.start(port),
            None if probes.running > 0 => {}
            None if silent => return Err(Failure::Silent),
            None => return Ok(None),
        }
        match probes.next(next.map(|_| head_start)) {
            None => head_start = (head_start / 2).max(*HEAD_START.start()),
            Some(Reaction::Hub(found)) => return Ok(Some(found)),
            Some(Reaction::Failed(why)) => return Err(Failure::Own(why)),
            Some(Reaction::Ignored) if !in_reach && !is_in_reach(host, range.clone()) => {
                return Err(Failure::OutOfReach);
            }
            Some(reaction) => {
                in_reach = true;
                closed += usize::from(matches!(reaction, Reaction::Closed));
                silent |= matches!(reaction, Reaction::Silent | Reaction::Ignored);
            }
        }
    }
}

/// A listener whose queue is full ignores connections as a firewall does, but at its own port only.
fn is_in_reach(host: IpAddr, range: RangeInclusive<u16>) -> bool {
    let [a, b, c, d, ..] = os::random_key().map_or([0; 32], |key| key.0);
    let anywhere = WorldId::of_step(0, u32::from_ne_bytes([a, b, c, d]));
    let mut probes = Probes::new(host, Arc::new(|_| Ok(Ok(()))));
    ports::sequence(anywhere, range).take(SAMPLE).for_each(|port| probes.start(port));
    let count = probes.running;
    (0..count).any(|_| !matches!(probes.next(None), None | Some(Reaction::Ignored)))
}

/// The ports that are being tried, each on a thread.
struct Probes<T> {
    host: IpAddr,
    ask: Ask<T>,
    running: usize,
    reactions: (Sender<Reaction<T>>, Receiver<Reaction<T>>),
}

impl<T: Send + 'static> Probes<T> {
    fn new(host: IpAddr, ask: Ask<T>) -> Self {
        Self { host, ask, running: 0, reactions: crossbeam_channel::unbounded() }
    }

    fn start(&mut self, port: u16) {
        let (address, ask) = (SocketAddr::new(self.host, port), self.ask.clone());
        let reactions = self.reactions.0.clone();
        let run = move || {
            let panicked = Reaction::Failed("internal error".into());
            let _ = reactions.send(os::guard(panicked, || probe(address, &ask)));
        };
        if signal::spawn_thread("brood search", run.clone()).is_err() {
            run();
        }
        self.running += 1;
    }

    fn next(&mut self, timeout: Option<Duration>) -> Option<Reaction<T>> {
        let reaction = self.reactions.1.recv_timeout(timeout.unwrap_or(Duration::MAX)).ok()?;
        self.running -= 1;
        Some(reaction)
    }
}

fn probe<T>(address: SocketAddr, ask: &Ask<T>) -> Reaction<T> {
    use ErrorKind::{ConnectionRefused, ResourceBusy, TimedOut, WouldBlock};
    let deadline = Instant::now() + limits::GREETING_TIME;
    loop {
        let stream = match TcpStream::connect_timeout(&address, ANSWER_TIME) {
            Ok(stream) => stream,
            Err(error) if error.kind() == ConnectionRefused => return Reaction::Closed,
            Err(_) => return Reaction::Ignored,
        };
        match ask(stream).map(|answer| answer.map_err(|error| error.kind())) {
            Ok(Ok(found)) => return Reaction::Hub(found),
            Ok(Err(ResourceBusy)) if Instant::now() < deadline => std::thread::sleep(BUSY_PAUSE),
            Ok(Err(ResourceBusy | TimedOut | WouldBlock)) => return Reaction::Silent,
            Ok(Err(_)) => return Reaction::Foreign,
            Err(why) => return Reaction::Failed(why),
        }
    }
}

/// Sends a request that needs no link, and reads its answer.
pub fn knock(mut stream: TcpStream, request: &[u8]) -> io::Result<Vec<u8>> {
    let mut message = Vec::new();
    frame::put(&mut message, &[&[KEY_REQUEST], request].concat());
    stream.set_write_timeout(Some(ANSWER_TIME))?;
    stream.write_all(&message)?;
    // Whatever else listens here then sees the end at once, instead of waiting for more.
    stream.shutdown(Shutdown::Write)?;
    let reader = Timed { stream, deadline: Instant::now() + ANSWER_TIME };
    let answer = fd::receive_frame(reader, limits::GREETING)?;
    if answer == BUSY { Err(ErrorKind::ResourceBusy.into()) } else { Ok(answer) }
}

/// One deadline for a whole answer, which a stranger could send a byte at a time.
struct Timed {
    stream: TcpStream,
    deadline: Instant,
}

impl Read for Timed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        if !fd::readable(&self.stream, Some(left))? {
            return Err(ErrorKind::TimedOut.into());
        }
        self.stream.read(buffer)
    }
}

//! A link for a caller that has nothing else to do: the command line, or a task that cannot start.

use super::session::{Role, Session};
use crate::model::{Key, limits};
use crate::wire::link::Message;
use bytes::BytesMut;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

pub struct BlockingLink {
    stream: TcpStream,
    session: Session,
    input: BytesMut,
    output: Vec<u8>,
}

impl BlockingLink {
    /// Connects, and returns once the hub has proved itself.
    pub fn open(address: SocketAddr, key: &Key, role: Role, timeout: Duration) -> io::Result<Self> {
        let stream = TcpStream::connect_timeout(&address, timeout)?;
        super::ports::tune(&stream);
        stream.set_write_timeout(Some(limits::GREETING_TIME))?;
        let mut output = Vec::new();
        let session = Session::dial(key, role, &mut output).map_err(io::Error::other)?;
        let mut line = Self { stream, session, input: BytesMut::new(), output };
        line.flush()?;
        while !line.session.is_proven() {
            line.read(Some(timeout))?;
            line.next()?;
        }
        Ok(line)
    }

    pub fn send(&mut self, message: &Message) -> io::Result<()> {
        self.session.send(message);
        self.flush()
    }

    /// Fails with `WouldBlock` after `timeout` of silence.
    pub fn receive(&mut self, timeout: Option<Duration>) -> io::Result<Message> {
        loop {
            if let Some(message) = self.next()? {
                return Ok(message);
            }
            self.read(timeout)?;
        }
    }

    fn next(&mut self) -> io::Result<Option<Message>> {
        self.session.receive(&mut self.input, &mut self.output).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.session.flush(&mut self.output);
        self.stream.write_all(&std::mem::take(&mut self.output))
    }

    fn read(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        self.stream.set_read_timeout(timeout.map(|time| time.max(Duration::from_millis(1))))?;
        let mut buffer = [0; 16384];
        match self.stream.read(&mut buffer) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(length) => self.input.extend_from_slice(&buffer[..length]),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

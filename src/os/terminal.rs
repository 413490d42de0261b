//! Terminals.

use crate::model::output::Terminal;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions, Winsize};
use std::io;
use std::os::fd::{AsFd, OwnedFd};

/// Absent if it is no terminal.
pub fn size(fd: impl AsFd) -> Option<Terminal> {
    let size = termios::tcgetwinsize(fd).ok()?;
    Some(Terminal { rows: size.ws_row, columns: size.ws_col })
}

/// A terminal that changes no byte and controls no process: the reader's end, and the program's.
pub fn open_raw(Terminal { rows, columns }: Terminal) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let reader = pty::openpt(flags)?;
    pty::unlockpt(&reader)?;
    let writer = pty::ioctl_tiocgptpeer(&reader, flags)?;
    let mut modes = termios::tcgetattr(&writer)?;
    modes.make_raw();
    termios::tcsetattr(&writer, OptionalActions::Now, &modes)?;
    let size = Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
    termios::tcsetwinsize(&writer, size)?;
    Ok((reader, writer))
}

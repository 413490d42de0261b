//! Opening the standard streams of a rank that is about to be forked.
#![forbid(unsafe_code)]

use super::{Driver, INPUT, LAUNCHER};
use crate::engine::keeper::Pipe;
use crate::model::output::{Destination, Label, Source, Stream, Terminal};
use crate::model::{Proc, Variables, shown};
use crate::os::{self, fd, output, path, terminal};
use crate::wire::keeper::{FromKeeper, Part};
use crate::wire::link::Message;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

/// A rank's ends of its streams.
pub struct Ends {
    stdin: OwnedFd,
    /// Where its output and its errors go, each with a pipe unless it is to write to a file itself.
    output: Vec<(Vec<Destination>, Option<OwnedFd>)>,
}

impl Driver {
    /// Adds the keeper's ends to `pipes`.
    pub(super) fn open_streams(
        &mut self,
        (part, proc): (&Part, Proc),
        variables: &Variables,
        pipes: &mut Vec<Pipe>,
    ) -> io::Result<Ends> {
        let rules = &part.output;
        let reads_input = !part.has_parent && rules.input.include(proc.rank);
        let stdin = match reads_input {
            true => self.input.open(self.poll.registry(), INPUT)?,
            false => File::open("/dev/null")?.into(),
        };
        let mut ends = Ends { stdin, output: Vec::new() };
        let source = |stream| Source { proc, stream, layout: &part.layout, node: part.node };
        for stream in [Stream::Stdout, Stream::Stderr] {
            let lookup = |name: &str| variables.get(name.as_bytes()).cloned();
            let (to, label) =
                (rules.destinations(source(stream), &lookup), rules.label(source(stream)));
            // Through one descriptor, the two streams keep their order.
            if let Some((_, first)) = ends.output.first()
                && rules.merges_stderr
                && label == rules.label(source(Stream::Stdout))
            {
                let same = first.as_ref().map(OwnedFd::try_clone).transpose()?;
                ends.output.push((to, same));
                continue;
            }
            let size = rules.terminal.filter(|_| stream == Stream::Stdout);
            let is_file = matches!(to[..], [Destination::File(_) | Destination::NewFile(_)]);
            if is_file && label.is_empty() && size.is_none() {
                ends.output.push((to, None));
                continue;
            }
            let terminal = size.and_then(|size| self.open_terminal(size, part));
            let is_terminal = terminal.is_some();
            let (reader, writer) = match terminal {
                Some(ends) => ends,
                None => io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))?,
            };
            pipes.push(Pipe {
                id: self.pipes.add(proc.world, reader)?,
                rank: proc.rank,
                stream,
                to: to.clone(),
                label,
                ends_last_line: rules.label == Label::Srun,
                buffering: rules.buffering,
                is_terminal,
                reads_input,
            });
            ends.output.push((to, Some(writer)));
        }
        Ok(ends)
    }

    /// All users of a node share its terminals, and a program runs well enough without one.
    fn open_terminal(&mut self, size: Terminal, part: &Part) -> Option<(OwnedFd, OwnedFd)> {
        let remark = |error: &io::Error| {
            let line = format!(
                "some ranks on {} write to a pipe, and may hold lines back, as /dev/ptmx gives no \
                 terminal ({}): see kernel.pty.max there",
                part.layout.name(part.node),
                os::describe(error)
            );
            self.net.send(LAUNCHER, &Message::FromKeeper(FromKeeper::Remark(line)));
        };
        terminal::open_raw(size).inspect_err(remark).ok()
    }
}

impl Ends {
    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        let pipes = self.output.iter().filter_map(|(_, pipe)| pipe.as_ref());
        pipes.chain([&self.stdin]).map(AsRawFd::as_raw_fd)
    }

    /// Makes them this process's own. The rank opens its files itself, as that may take long.
    pub fn adopt(&self) -> io::Result<()> {
        rustix::stdio::dup2_stdin(&self.stdin)?;
        for (number, (to, pipe)) in (1..).zip(&self.output) {
            let file = to.iter().find_map(open_file).transpose()?;
            if let Some(source) = pipe.as_ref().or(file.as_ref()) {
                fd::redirect(number, source)?;
            }
        }
        Ok(())
    }
}

fn open_file(to: &Destination) -> Option<io::Result<OwnedFd>> {
    let (name, file) = match to {
        Destination::Launcher(_) => return None,
        Destination::File(name) => (name, os::append_to(path(name))),
        Destination::NewFile(name) => {
            (name, output::renew(name).and_then(|()| output::create(name)))
        }
    };
    Some(file.map(OwnedFd::from).map_err(|error| {
        io::Error::other(format!("cannot open {}: {}", shown(name), os::describe(&error)))
    }))
}

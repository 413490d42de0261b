//! The launcher's end of the ranks' standard streams.

use super::input::Feeder;
use crate::model::output::{ExitList, Heading, Stream, Target};
use crate::os::output::{self, Targets};
use crate::os::{self, own, worker::Worker};
use crate::wire::keeper::{FromKeeper, ToKeeper};
use crate::wire::link::LinkId;
use bytes::Bytes;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};

/// After this much output, more is likely to follow fast.
const MUCH: usize = 1 << 20;

pub struct Relay {
    /// Sends a keeper an order, from any thread.
    send: Arc<dyn Fn(LinkId, ToKeeper) + Send + Sync>,
    /// One thread writes all output, so that no line is mixed with another.
    writer: Worker,
    targets: Arc<Mutex<Targets>>,
    feeder: Option<Feeder>,
    exits: ExitList<LinkId>,
    written: usize,
    has_remarked: bool,
}

impl Relay {
    pub fn new(send: impl Fn(LinkId, ToKeeper) + Send + Sync + 'static) -> Self {
        Self {
            send: Arc::new(send),
            writer: Worker::new("brood relay", usize::MAX),
            targets: Arc::default(),
            feeder: None,
            exits: ExitList::default(),
            written: 0,
            has_remarked: false,
        }
    }

    /// Sees an order on its way to a keeper.
    pub fn note(&mut self, link: LinkId, order: &ToKeeper) {
        if let ToKeeper::Start(part) = order
            && let Some(form) = part.output.exit_codes
        {
            self.exits.expect(form, (part.contact.world, link), &part.layout, part.node);
        }
    }

    /// Takes what is about the streams, and gives back other news.
    pub fn take(&mut self, link: LinkId, news: FromKeeper) -> Option<FromKeeper> {
        match news {
            FromKeeper::Output(heading, text) => self.write(Some(link), heading, text),
            FromKeeper::InputTaken => self.feeder.as_mut()?.taken(link, true),
            FromKeeper::InputClosed => self.stop_feeding(link),
            FromKeeper::Remark(line) if !self.has_remarked => {
                self.has_remarked = true;
                self.say(line);
            }
            FromKeeper::LostOutput(reason) if output::note_loss() => self.say(reason),
            FromKeeper::Ended(world, ref failed) => {
                self.exits.ended((world, link), failed);
                return Some(news);
            }
            news => return Some(news),
        }
        None
    }

    pub fn feed(&mut self, readers: Vec<LinkId>) -> io::Result<()> {
        let send = self.send.clone();
        let post = move |link, text| send(link, ToKeeper::Input(text));
        self.feeder = Some(Feeder::start(readers, post)?);
        Ok(())
    }

    pub fn stop_feeding(&mut self, link: LinkId) {
        if let Some(feeder) = &mut self.feeder {
            feeder.taken(link, false);
        }
    }

    /// Gives what has yet to write the output.
    pub fn finish(mut self) -> Worker {
        if let Some(text) = self.exits.text(&os::hostname()) {
            let target = Target::Standard(Stream::Stdout);
            self.write(None, Heading { target, writer: None, label: Bytes::new() }, text.into());
        }
        self.writer
    }

    fn write(&mut self, from: Option<LinkId>, heading: Heading, text: Bytes) {
        if (self.written..self.written + text.len()).contains(&MUCH) {
            own::keep_freed_memory();
        }
        self.written += text.len();
        let (send, targets) = (self.send.clone(), self.targets.clone());
        self.writer.submit(0, move || {
            let mut targets = targets.lock().unwrap_or_else(PoisonError::into_inner);
            let closed = (!targets.write(&heading, &text)).then_some(heading.target);
            if let Some(link) = from {
                send(link, ToKeeper::Written { length: text.len(), closed });
            }
        });
    }

    fn say(&mut self, line: String) {
        self.writer.submit(0, move || os::say(&line));
    }
}

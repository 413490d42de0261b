//! Carries out what the keeper's engine asks for.
#![forbid(unsafe_code)]

use super::{Driver, LAUNCHER};
use crate::engine::keeper::{Action, Event, Remains};
use crate::model::WorldId;
use crate::os::{output, procfs};
use crate::wire::link::Message;
use crate::wire::local::Call;

impl Driver {
    pub(super) fn act(&mut self) {
        while let Some(action) = self.keeper.next_action() {
            self.carry_out(action);
        }
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::Send(news) => self.net.send(LAUNCHER, &Message::FromKeeper(news)),
            Action::Fork(part) => {
                let forked = self.fork(&part);
                self.keeper.handle(Event::Forked(part.contact.world, forked));
            }
            Action::StartSpareServer => self.servers.start_spare(),
            Action::WarnServer(world) => self.processes.tell_server(world, Call::Warned),
            Action::SignalServer(world, signal) => self.processes.signal_server(world, signal),
            Action::SignalRanks(world, signal) => self.processes.signal_ranks(world, signal),
            Action::KillRanks(world) => self.processes.kill_ranks(world),
            Action::Examine(world) => {
                let remains = self.examine(world);
                self.keeper.handle(Event::Examined(world, remains));
            }
            Action::Sweep(world) => {
                let server = self.processes.take_server(world);
                self.delegate(move || {
                    server.inspect(|server| server.sweep());
                    Event::Swept(world)
                });
            }
            Action::Forget(world) => self.processes.forget(world),
            Action::Cut(pipe) => {
                self.keeper.handle(Event::Read(pipe, self.pipes.cut(pipe)));
                self.keeper.handle(Event::PipeEnded(pipe));
            }
            Action::WriteFile { world, name, text } => self.delegate(move || {
                let failure = output::append(&name, &text).err();
                Event::FileWritten { world, length: text.len(), failure }
            }),
            Action::Input(text) => self.input.give(text),
        }
    }

    /// Has the thread for files do some work, and posts what that gives.
    fn delegate(&mut self, work: impl FnOnce() -> Event + Send + 'static) {
        let mailbox = self.mailbox.clone();
        self.files.submit(0, move || mailbox.post(work()));
    }

    fn examine(&mut self, world: WorldId) -> Remains {
        let (remains, is_busy) = self.processes.remains(world);
        // Whatever a rank starts may inherit its standard input, and never read that.
        let is_filter = |stat: &procfs::Stat| {
            procfs::ended_input(stat.pid).is_some_and(|pipe| !self.input.has_inode(pipe))
        };
        match remains.iter().any(is_filter) {
            true if is_busy => Remains::BusyFilter,
            true => Remains::Holder,
            false if self.pipes.have_writers(world) => Remains::Holder,
            false if remains.iter().any(procfs::Stat::is_starting) => Remains::Starting,
            false => Remains::Nothing,
        }
    }
}

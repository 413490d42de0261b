//! A node server has no standard error, so what it logs goes to the hub, and from there to the log
//! of `srun`, where `srun -v` shows it.

use super::Server;
use crate::wire::link::Up;
use crossbeam_channel::{Receiver, Sender};
use log::{LevelFilter, Log, Metadata, Record};

/// More lines than this in one turn of the loop are dropped.
const BACKLOG: usize = 64;

struct Logger(Sender<String>);

impl Log for Logger {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        let _ = self.0.try_send(record.args().to_string());
    }

    fn flush(&self) {}
}

pub fn install() -> Receiver<String> {
    let (sender, receiver) = crossbeam_channel::bounded(BACKLOG);
    if log::set_logger(Box::leak(Box::new(Logger(sender)))).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
    receiver
}

impl Server {
    pub(super) fn forward_log(&mut self) {
        while let Ok(line) = self.log.try_recv() {
            self.tell(Up::Log(line));
        }
    }
}

//! A node server has no standard error. What it logs goes to the hub, and from there to the log of
//! `srun`, where `srun -v` shows it. A panic on any of its threads fails the step.

use crate::os::events::Mailbox;
use log::{LevelFilter, Log, Metadata, Record};

/// More lines than this in one turn of the loop are dropped.
const BACKLOG: usize = 64;

pub enum Entry {
    Line(String),
    Panic(String),
}

struct Logger(Mailbox<Entry>);

impl Log for Logger {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        if self.0.waiting() < BACKLOG {
            self.0.post(Entry::Line(record.args().to_string()));
        }
    }

    fn flush(&self) {}
}

pub fn install(mailbox: Mailbox<Entry>) {
    if log::set_logger(Box::leak(Box::new(Logger(mailbox.clone())))).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
    std::panic::set_hook(Box::new(move |panic| {
        mailbox.post(Entry::Panic(format!("it {}", panic.to_string().replace('\n', " "))));
    }));
}

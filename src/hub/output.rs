//! All that a hub writes. Threads do the writing, as a stream may be a pipe that nobody reads.

use super::trace::Tracer;
use crate::model::output;
use crate::model::{Trace, limits};
use crate::os;
use crate::os::worker::Worker;
use crate::wire::link::Note;
use bytes::Bytes;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// What a queued line takes beside its text.
const OVERHEAD: usize = 128;

/// Room that is kept for brood's own lines when other text has filled the backlog.
const RESERVE: usize = 1 << 20;

pub struct Output {
    /// Indexed by [`Stream`].
    workers: [Worker; 3],
    tracer: Arc<Mutex<Tracer>>,
    trace_stream: Stream,
    has_dropped: bool,
    /// What the launcher has yet to write of the ranks' output.
    pub relayed: Option<Worker>,
}

#[derive(Clone, Copy)]
enum Stream {
    Stdout,
    Stderr,
    TraceFile,
}

impl Output {
    pub fn new(trace: &Trace) -> io::Result<Self> {
        Ok(Self {
            workers: [(); 3]
                .map(|()| Worker::new("brood output", limits::OUTPUT_BACKLOG + RESERVE)),
            tracer: Arc::new(Mutex::new(Tracer::new(trace)?)),
            trace_stream: if *trace == Trace::Stderr { Stream::Stderr } else { Stream::TraceFile },
            has_dropped: false,
            relayed: None,
        })
    }

    pub fn say(&mut self, line: String) {
        self.workers[Stream::Stderr as usize].submit(line.len() + OVERHEAD, move || os::say(&line));
    }

    pub fn print(&mut self, text: Bytes, stdout: bool) {
        let (stream, standard) = match stdout {
            true => (Stream::Stdout, output::Stream::Stdout),
            false => (Stream::Stderr, output::Stream::Stderr),
        };
        if !self.queue(stream, text.len(), move || os::output::write(standard, &text)) {
            os::output::note_loss();
        }
    }

    /// Slurm's log is `srun`'s standard error.
    pub fn log(&mut self, line: String) {
        self.queue(Stream::Stderr, line.len(), move || log::info!("{line}"));
    }

    pub fn trace(&mut self, mut note: Note) {
        note.micros.get_or_insert_with(os::micros_since_epoch);
        let tracer = self.tracer.clone();
        self.queue(self.trace_stream, note.text.len(), move || {
            let _ = tracer.lock().map(|mut tracer| tracer.write(&note));
        });
    }

    /// Waits until all has been written. False if that takes longer than `time`.
    pub fn drain(&self, time: Option<Duration>) -> bool {
        let deadline = time.map(|time| Instant::now() + time);
        self.relayed.iter().chain(&self.workers).all(|worker| worker.drain(deadline))
    }

    /// False if it is dropped.
    fn queue(
        &mut self,
        stream: Stream,
        size: usize,
        write: impl FnOnce() + Send + 'static,
    ) -> bool {
        let worker = &mut self.workers[stream as usize];
        let taken = worker.load() < limits::OUTPUT_BACKLOG && worker.submit(size + OVERHEAD, write);
        if !taken && !std::mem::replace(&mut self.has_dropped, true) {
            self.say(format!(
                "some trace or log lines were dropped, as the limit of {} MiB was waiting to be \
                 written: read srun's output faster, or send it to a file",
                limits::OUTPUT_BACKLOG >> 20
            ));
        }
        taken
    }
}

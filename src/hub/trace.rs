//! Writes `BROOD_TRACE`: lines on standard error, or a timeline in the Trace Event format.

use crate::model::{Proc, Trace};
use crate::os;
use crate::wire::link::{Edge, Note};
use serde_json::json;
use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufWriter, Write};

const REMEMBERED_TRACKS: usize = 1 << 16;

/// Above the number of any step that a job is likely to have.
const FIRST_FORKED_TRACK: u64 = 1 << 30;

pub struct Tracer {
    start: u64,
    sink: Sink,
}

enum Sink {
    Off,
    Stderr,
    /// With the ranks whose tracks have been named. Perfetto also opens a file that was cut short.
    File(BufWriter<File>, HashSet<Proc>),
}

impl Tracer {
    pub fn new(trace: &Trace) -> io::Result<Self> {
        let sink = match trace {
            Trace::Off => Sink::Off,
            Trace::Stderr => Sink::Stderr,
            Trace::File(path) => {
                let file = File::create(path).map_err(|error| {
                    let why = os::describe(&error);
                    io::Error::other(format!("cannot write the trace to {path}: {why}"))
                })?;
                let mut file = BufWriter::new(file);
                let first = json!({
                    "name": "srun", "ph": "i", "s": "g", "ts": 0, "pid": 0, "tid": 0,
                });
                write!(file, "[{first}")?;
                Sink::File(file, HashSet::new())
            }
        };
        Ok(Self { start: os::micros_since_epoch(), sink })
    }

    pub fn write(&mut self, Note { micros, proc, edge, text }: &Note) {
        let time = micros.unwrap_or_else(os::micros_since_epoch).saturating_sub(self.start);
        let (arrow, phase) = match edge {
            Edge::Request => ("> ", "B"),
            Edge::Reply => ("< ", "E"),
            Edge::Moment => ("", "i"),
        };
        match &mut self.sink {
            Sink::Off => {}
            Sink::Stderr => {
                let (seconds, Proc { world, rank }) = (time as f64 / 1e6, proc);
                os::say(&format!("trace {seconds:.6} {world} rank {rank} {arrow}{text}"));
            }
            Sink::File(file, named) => {
                // Viewers keep the number 0 for the kernel.
                let pid = match proc.world.fork {
                    0 => u64::from(proc.world.number) + 1,
                    fork => FIRST_FORKED_TRACK + u64::from(fork),
                };
                let tid = u64::from(proc.rank) + 1;
                let mut put = |phase: &str, name: &str, args| {
                    let event = json!({
                        "ph": phase, "name": name, "ts": time, "pid": pid, "tid": tid, "args": args,
                    });
                    let _ = write!(file, ",\n{event}");
                };
                // Naming a track again does no harm.
                if named.len() > REMEMBERED_TRACKS {
                    named.clear();
                }
                if named.insert(*proc) {
                    put("M", "process_name", json!({"name": format!("step {}", proc.world)}));
                    put("M", "thread_name", json!({"name": format!("rank {}", proc.rank)}));
                }
                let name = text.split(|c: char| !c.is_alphanumeric()).next().unwrap_or_default();
                let key = if *edge == Edge::Reply { "reply" } else { "detail" };
                put(phase, name, json!({key: text}));
                let _ = file.flush();
            }
        }
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        if let Sink::File(file, _) = &mut self.sink {
            let _ = file.write_all(b"]\n");
        }
    }
}

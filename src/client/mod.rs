//! Talking to a job's hubs from outside, as the command line does.
#![forbid(unsafe_code)]

mod target;
pub mod wait;

pub use target::Target;

pub use crate::launch::job::{FamilySteps, Job, families};

use crate::model::limits;
use crate::net::BlockingLink;
use crate::net::rendezvous::{Cluster, Refusal};
use crate::net::session::Role;
use crate::os;
use crate::slurm::StepId;
use crate::wire::control::{Answer, Query};
use crate::wire::link::Message;
use std::io::ErrorKind;
use std::time::Duration;

/// A link to a hub.
pub struct Visit {
    line: BlockingLink,
    root: StepId,
}

impl Visit {
    /// Absent if the family has no hub, or no longer has.
    pub fn open(family: &FamilySteps, cluster: &Cluster) -> Result<Option<Self>, Refusal> {
        let Some((address, key)) = family.find(cluster)? else { return Ok(None) };
        match BlockingLink::open(address, &key, Role::Visitor, limits::GREETING_TIME) {
            Ok(line) => Ok(Some(Self { line, root: family.root })),
            Err(error) => gone(&error, family.root).map_err(Refusal::Unreachable),
        }
    }

    /// Absent if the family ends first.
    pub fn ask(
        &mut self,
        query: Query,
        timeout: Option<Duration>,
    ) -> Result<Option<Answer>, String> {
        match self.line.send(&Message::Query(query)).and_then(|()| self.line.receive(timeout)) {
            Ok(Message::Answer(answer)) => Ok(Some(answer)),
            Ok(_) => Err(format!("the srun of step {} gave no answer", self.root)),
            Err(error) => gone(&error, self.root),
        }
    }
}

/// A hub that has just ended is no error.
fn gone<T>(error: &std::io::Error, root: StepId) -> Result<Option<T>, String> {
    use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof, WouldBlock};
    match error.kind() {
        UnexpectedEof | ConnectionRefused | ConnectionReset | BrokenPipe => Ok(None),
        WouldBlock => Err(format!("the srun of step {root} does not answer: it may be stopped")),
        _ => Err(format!("cannot talk to the srun of step {root}: {}", os::describe(error))),
    }
}

//! The processes that a launcher or a pool has started on the nodes, and how they are ended.

use super::ForkSetup;
use super::start::{Everywhere, Running};
use crate::engine::launch::LaunchEnd;
use crate::launch::no_thread;
use crate::launch::pool::ExitListener;
use crate::model::{Exit, Time};
use crate::os::{self, signal};
use crate::wire::keeper::Invitation;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

/// The ways to end the keepers' `srun` once their links are closed, and how long each is given. One
/// that is killed between getting its step and starting it leaves a step that never ends.
pub const ENDINGS: [(i32, Duration); 3] = [
    (libc::SIGCONT, Duration::from_secs(7)),
    (libc::SIGTERM, Duration::from_secs(8)),
    (libc::SIGKILL, Duration::from_secs(2)),
];

/// A component of the job, and some of its hosts or else all.
pub type Nodes = (Option<u32>, Option<Vec<String>>);

pub struct Starts {
    setup: ForkSetup,
    listener: ExitListener,
    running: HashMap<u32, Arc<Running>>,
    /// How many of [`ENDINGS`] have been tried, and until when the last one has.
    pressure: Option<(usize, Time)>,
}

impl Starts {
    pub fn new(setup: ForkSetup, listener: ExitListener) -> Self {
        Self { setup, listener, running: HashMap::new(), pressure: None }
    }

    /// `name` is for their step, in place of the usual one.
    pub fn launch_keepers(&mut self, invitation: Invitation, name: Option<String>, nodes: Nodes) {
        let mut setup = self.setup.clone();
        if let (Some(srun), Some(_)) = (&mut setup.srun, &name) {
            srun.name = name;
        }
        self.launch_with(setup, invitation, nodes, vec!["keeper".into()]);
    }

    /// Runs `brood` with these arguments.
    pub fn launch(&mut self, invitation: Invitation, nodes: Nodes, words: Vec<String>) {
        self.launch_with(self.setup.clone(), invitation, nodes, words);
    }

    fn launch_with(
        &mut self,
        setup: ForkSetup,
        invitation: Invitation,
        nodes: Nodes,
        words: Vec<String>,
    ) {
        let (running, tell) = (Arc::new(Running::default()), self.listener.clone());
        let (start, failed) =
            (invitation.start, |complaints| LaunchEnd { exit: Exit::Unknown, complaints });
        self.running.insert(start, running.clone());
        let follow = move || {
            let how = (setup.srun.as_ref(), setup.executable.as_path());
            let end = Everywhere::new(how, nodes, setup.descriptor_limit).map(|mut everywhere| {
                everywhere.command.args(words);
                running.follow(everywhere, invitation, |hosts, end| tell(start, Some(hosts), end))
            });
            tell(start, None, end.unwrap_or_else(|error| failed(os::describe_shortage(&error))));
        };
        if let Err(error) = signal::spawn_thread("brood worker", follow) {
            (self.listener)(start, None, failed(no_thread(&error)));
        }
    }

    /// For a start that may still be waiting for its step.
    pub fn withdraw(&self, start: u32) {
        self.running.get(&start).inspect(|running| running.signal(libc::SIGTERM));
    }

    /// The listener has been told of its end.
    pub fn forget(&mut self, start: u32) {
        self.running.remove(&start);
    }

    pub fn signal(&self, signal: i32) {
        self.running.values().for_each(|running| running.signal(signal));
    }

    /// Goes on to the next of [`ENDINGS`] if that is due. After the last, none is waited for.
    pub fn press(&mut self, now: Time) {
        let (tried, until) = self.pressure.unwrap_or((0, now));
        match ENDINGS.get(tried) {
            _ if now < until => {}
            Some(&(signal, time)) => {
                self.signal(signal);
                self.pressure = Some((tried + 1, now + time));
            }
            None => self.running.clear(),
        }
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.pressure.map(|(_, until)| until)
    }

    pub fn have_ended(&self) -> bool {
        self.running.is_empty()
    }
}

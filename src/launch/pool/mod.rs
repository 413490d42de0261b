//! A family's link to its pool, on a thread of its own. The hub and the fork launcher share it.

pub mod census;
mod find;
mod link;

pub use find::{Address, Charter, site_of_pool};

use super::{Reporter, no_thread};
use crate::engine::launch::{LaunchEnd, PoolNews, Report};
use crate::model::{Exit, WorldId};
use crate::os::events::Mailbox;
use crate::wire::pool::{Assignment, Contact, Entry, SharedKeepers, ToPool};
use crossbeam_channel::{Receiver, Sender};
use link::{Door, Post};
use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

/// Is told when some or all of a start's keepers have ended.
pub type ExitListener = Arc<dyn Fn(u32, Option<Vec<String>>, LaunchEnd) + Send + Sync>;

/// What a run that has asked for keepers is answered.
type Admittance = Result<Option<SharedKeepers>, String>;

#[derive(Clone)]
pub struct Membership(Arc<(Address, Mutex<Session>)>);

#[derive(Default)]
struct Session {
    entry: Entry,
    /// While a thread attends to a pool.
    link: Option<(Mailbox<Post>, JoinHandle<()>)>,
    /// Once the pool has welcomed the family: whether it will stay after it.
    lingers: Option<bool>,
    report: Option<Reporter>,
    admittance: Option<Sender<Admittance>>,
    /// The starts whose keepers the pool has yet to report as ended.
    starts: BTreeSet<u32>,
    exits: Option<ExitListener>,
}

impl Membership {
    pub fn new(address: Address, entry: Entry) -> Self {
        Self(Arc::new((address, Mutex::new(Session { entry, ..Session::default() }))))
    }

    fn address(&self) -> &Address {
        &self.0.0
    }

    fn session(&self) -> MutexGuard<'_, Session> {
        self.0.1.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Enters the pool before there is a hub. Gives the keepers that the entry asks for, unless the
    /// run must start its own.
    pub fn enter_for_keepers(&self) -> Receiver<Admittance> {
        let (sender, receiver) = crossbeam_channel::bounded(1);
        self.session().admittance = Some(sender);
        self.enter(None);
        receiver
    }

    /// A run with keepers of its own has got the number of their step.
    pub fn rename(&self, id: WorldId) {
        let mut session = self.session();
        session.entry.id = Some(id);
        session.send(ToPool::Enter(Box::new(session.entry.clone())));
    }

    /// The hub listens now. If this host has a pool, it tells that what it holds.
    pub fn report_to(&self, report: Reporter) {
        let mut session = self.session();
        session.report = Some(report);
        if session.lingers.is_some() {
            session.tell_hub(PoolNews::Entered);
        } else if session.link.is_none()
            && let Some(socket) = self.address().glance()
        {
            self.attend(&mut session, Door::Socket(socket));
        }
    }

    /// Enters the pool that has invited the family. Without one, finds or starts this host's.
    pub fn enter(&self, invitation: Option<Contact>) {
        let mut session = self.session();
        session.entry.is_active |= invitation.is_none();
        if session.link.is_none() {
            self.attend(&mut session, invitation.map_or(Door::Unknown, Door::Contact));
        }
    }

    fn attend(&self, session: &mut Session, door: Door) {
        match link::start(self.clone(), door) {
            Ok(link) => session.link = Some(link),
            Err(error) => session.end(Some(no_thread(&error))),
        }
    }

    pub fn send(&self, message: ToPool) {
        self.session().send(message);
    }

    pub fn tell_exits_to(&self, listener: ExitListener) {
        self.session().exits = Some(listener);
    }

    /// Has keepers forked. Their end is told, whatever happens.
    pub fn fork(&self, component: Option<u32>, hosts: Vec<String>, assignment: Box<Assignment>) {
        let mut session = self.session();
        session.starts.insert(assignment.invitation.start);
        match session.lingers {
            Some(_) => session.send(ToPool::Fork { component, hosts, assignment }),
            None => session.fail_starts(),
        }
    }

    /// Whether the end of a start's keepers is yet to be told.
    pub fn is_open(&self, start: u32) -> bool {
        self.session().starts.contains(&start)
    }

    /// Waits for a pool that has served only this family to leave, so that nothing outlasts that.
    pub fn finish(&self) {
        let mut session = self.session();
        session.report = None;
        let Some((mailbox, thread)) = session.link.take() else { return };
        let waits = session.entry.is_active && session.lingers == Some(false);
        drop(session);
        mailbox.post(Post::Finish { waits });
        if waits {
            let _ = thread.join();
        }
    }
}

/// Waits for an answer in short waits, so that a suspension uses up only one of them.
pub fn await_keepers<T>(answer: &Receiver<Result<T, String>>, time: Duration) -> Result<T, String> {
    let wait = |_| answer.recv_timeout(time.min(Duration::from_secs(1))).ok();
    (0..time.as_secs().max(1)).find_map(wait).unwrap_or_else(|| {
        Err(format!(
            "the keepers did not start within {} s: see `squeue -s`, or raise BROOD_START_TIMEOUT",
            time.as_secs_f64()
        ))
    })
}

impl Session {
    /// What is meant for a pool that has gone is dropped.
    fn send(&self, message: ToPool) {
        if let (Some((mailbox, _)), Some(_)) = (&self.link, self.lingers) {
            mailbox.post(Post::Send(message));
        }
    }

    fn tell_hub(&self, news: PoolNews) {
        self.report.as_ref().inspect(|report| report(Report::Pool(news)));
    }

    fn welcome(&mut self, keepers: Option<SharedKeepers>, lingers: bool) {
        if let Some(keepers) = &keepers {
            (self.entry.id, self.entry.shared_step) = (Some(keepers.id), Some(keepers.step));
        }
        self.lingers = Some(lingers);
        self.admit(Ok(keepers));
        self.tell_hub(PoolNews::Entered);
    }

    fn admit(&mut self, admittance: Admittance) {
        self.entry.wants_keepers = None;
        self.admittance.take().inspect(|sender| _ = sender.send(admittance));
    }

    fn keepers_ended(&mut self, start: u32, hosts: Option<Vec<String>>, complaints: String) {
        if hosts.is_none() {
            self.starts.remove(&start);
        }
        let end = LaunchEnd { exit: Exit::Unknown, complaints };
        self.exits.as_ref().inspect(|tell| tell(start, hosts, end));
    }

    fn fail_starts(&mut self) {
        for start in self.starts.clone() {
            self.keepers_ended(start, None, "the job's pool has died".into());
        }
    }

    /// The link is over. With a `failure`, no other would fare better.
    fn end(&mut self, failure: Option<String>) {
        (self.link, self.lingers) = (None, None);
        self.admit(Ok(None));
        self.fail_starts();
        self.tell_hub(failure.map_or(PoolNews::Lost, PoolNews::Unreachable));
    }
}

//! The log of what has gone wrong in a family. It holds facts: [`report`] makes the user's lines and
//! the exit status of them.
//!
//! An entry stays open for a moment while more may be learnt of it, and no kill waits for that. Then
//! it has its line, is counted towards the status, and is dropped.

use super::context::{Context, Timer};
use super::job::Job;
use super::report::{self, Tally};
use super::roster::Loss;
use super::symptom::{self, Symptom};
use super::world::World;
use super::worlds::Worlds;
use crate::model::{Exit, Proc, WorldId};
use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

/// How long an incident waits for nodes that do not report.
const REPORTS_TIME: Duration = Duration::from_secs(1);

/// How long the loss of a keeper waits for the other worlds and nodes that it has hit.
const KEEPERS_TIME: Duration = Duration::from_millis(500);

pub enum Entry {
    /// A rank has ended, or the whole of a child, with no sign that anyone minds.
    Exit {
        is_of_first_world: bool,
        exit: Exit,
    },
    /// The launcher has seen the first world end, with its highest status.
    FirstWorldEnded(u8),
    Incident(Incident),
    /// A spawn has failed. It has a status only if it was for the first world.
    NotStarted {
        line: Option<String>,
        status: u8,
    },
    /// Worlds were killed on request, or along with those of another hub.
    Killed {
        line: Option<String>,
        status: u8,
        includes_first_world: bool,
    },
    /// The ranks had not ended when their grace period did.
    GraceEnded,
}

/// The symptoms that have one cause.
pub struct Incident {
    /// In the order in which they were seen. There is at least one.
    pub signs: Vec<Sign>,
    pub has_killed: bool,
    /// Whether the first world was among its victims.
    pub has_killed_first_world: bool,
    /// Whether a spawn had just returned an error to the world of its cause.
    pub follows_failed_spawn: bool,
    /// A rank among the victims that turned out to have died of a signal by itself, with its host.
    pub other_death: Option<(Proc, String, Exit)>,
}

/// A symptom, and how things stood with it.
pub struct Sign {
    pub world: WorldId,
    pub symptom: Symptom,
    /// Empty if it is not of one node.
    pub host: String,
    pub is_of_first_world: bool,
    /// Whether the server there would have said goodbye, had it ended in good order.
    pub is_orderly: bool,
    pub is_survived: bool,
    pub had_started: bool,
    /// Whether other ranks may have felt it.
    pub was_noticed: bool,
    /// That of its world, if that has ended since.
    pub launch_status: Option<u8>,
    /// Whether its world has run on for a while since.
    pub was_outlived: bool,
}

impl Incident {
    pub fn cause(&self) -> &Sign {
        let signs = self.signs.iter().map(|sign| (&sign.symptom, sign.launch_status.is_some()));
        &self.signs[symptom::first_cause(signs).unwrap_or(0)]
    }

    /// A dying process closes its sockets before anyone is told of its end, so a peer that aborts
    /// over that may be heard of first. And a rank that SIGKILL has ended may be the first of its step.
    fn may_have_earlier_cause(&self) -> bool {
        let Sign { symptom, is_survived, .. } = self.cause();
        !is_survived && (symptom.could_be_reaction() || symptom.is_sigkill())
    }

    fn is_loss_of_keeper(&self) -> bool {
        self.cause().symptom.loss() == Some(Loss::Keeper)
    }

    /// Lost keepers have one line, and a server on one of their nodes needs no other.
    fn takes_in(&self, later: &Self) -> bool {
        let Sign { symptom, host, .. } = later.cause();
        let is_on_lost_node = self.signs.iter().any(|sign| sign.host == *host);
        self.is_loss_of_keeper()
            && (later.is_loss_of_keeper()
                || symptom.loss() == Some(Loss::Server) && is_on_lost_node)
    }
}

struct Open {
    number: u64,
    entry: Entry,
    /// The killed worlds whose last reports are still to come.
    unheard: BTreeSet<WorldId>,
}

#[derive(Default)]
pub struct Log {
    open: VecDeque<Open>,
    last: u64,
    /// Of the entries that have been closed.
    tally: Tally,
    /// A line for the user, unless the first step turns out to have been killed.
    pub unless_killed: Option<String>,
}

impl Log {
    pub fn add(&mut self, entry: Entry) {
        self.last += 1;
        self.open.push_back(Open { number: self.last, entry, unheard: BTreeSet::new() });
    }

    pub fn add_incident(
        &mut self,
        cx: &mut Context,
        incident: Incident,
        victims: BTreeSet<WorldId>,
    ) {
        let (mut time, mut unheard) = (None, BTreeSet::new());
        if let Some(earlier) = self.incidents().find(|open| open.takes_in(&incident)) {
            earlier.has_killed |= incident.has_killed;
            earlier.has_killed_first_world |= incident.has_killed_first_world;
            return earlier.signs.extend(incident.signs);
        }
        if incident.is_loss_of_keeper() {
            time = Some(KEEPERS_TIME);
        } else if incident.may_have_earlier_cause() && !victims.is_empty() {
            (time, unheard) = (Some(REPORTS_TIME), victims);
        }
        self.last += 1;
        time.inspect(|&time| cx.timers.set(Timer::Reports(self.last), time));
        self.open.push_back(Open { number: self.last, entry: Entry::Incident(incident), unheard });
    }

    /// Takes a symptom of a world that has been killed since. Only the loss of a node can be no
    /// effect of that: it shows that a rank's SIGKILL was meant for more than the rank.
    pub fn add_late_sign(&mut self, sign: Sign) {
        let mut open = self.open.iter_mut().filter(|open| open.unheard.contains(&sign.world));
        if let Some(Open { entry: Entry::Incident(incident), .. }) = open.next()
            && incident.cause().symptom.is_sigkill()
            && (incident.cause().world == sign.world || sign.symptom.loss() == Some(Loss::Keeper))
            && sign.symptom.loss().is_some_and(|loss| sign.is_orderly || loss != Loss::Server)
        {
            incident.signs.push(Sign { was_outlived: false, ..sign });
        }
    }

    fn incidents(&mut self) -> impl Iterator<Item = &mut Incident> {
        self.open.iter_mut().filter_map(|open| match &mut open.entry {
            Entry::Incident(incident) => Some(incident),
            _ => None,
        })
    }

    /// Whether an entry waits for a world's last reports.
    pub fn awaits(&self, id: WorldId) -> bool {
        self.open.iter().any(|open| open.unheard.contains(&id))
    }

    /// Closes the entries that are complete. A world must be seen here after its last report, before
    /// it is forgotten.
    pub fn advance(&mut self, cx: &mut Context, worlds: &Worlds, job: &Job) {
        self.open.iter_mut().for_each(|open| open.hear(cx, worlds));
        // The job's own end, if that is what it is, is the true cause of everything.
        while let Some(first) = self.open.front()
            && !cx.timers.is_set(Timer::Reports(first.number))
            && (!job.is_awaited(cx) || matches!(first.entry, Entry::Exit { .. }))
        {
            self.close_first(cx, worlds, job);
        }
    }

    /// Closes all entries as they are, since the hub may be about to leave.
    pub fn close_all(&mut self, cx: &mut Context, worlds: &Worlds, job: &Job) {
        while !self.open.is_empty() {
            self.close_first(cx, worlds, job);
        }
    }

    fn close_first(&mut self, cx: &mut Context, worlds: &Worlds, job: &Job) {
        let Some(Open { number, entry, .. }) = self.open.pop_front() else { return };
        cx.timers.cancel(Timer::Reports(number));
        let ending = job.ending().map(|why| format!("job {} {why}", worlds.root().job));
        self.tally = self.tally.with(&entry, ending.is_some());
        if let Some(report::Line { topic, text }) = report::line(&entry, ending) {
            cx.say_about(topic, text);
        }
    }

    pub fn is_closed(&self) -> bool {
        self.open.is_empty()
    }

    pub fn tally(&self) -> Tally {
        self.tally
    }
}

impl Open {
    /// Looks at the victims that have been heard out, or are no longer waited for.
    fn hear(&mut self, cx: &mut Context, worlds: &Worlds) {
        let Entry::Incident(incident) = &mut self.entry else { return };
        if self.unheard.is_empty() {
            return;
        }
        let timer = Timer::Reports(self.number);
        let is_heard_out = |world: &World| world.outcome().is_some() || world.can_restart();
        let is_due =
            |id: &WorldId| !cx.timers.is_set(timer) || worlds.get(*id).is_none_or(is_heard_out);
        let due: BTreeSet<WorldId>;
        (due, self.unheard) = std::mem::take(&mut self.unheard).into_iter().partition(is_due);
        let cause = incident.cause();
        if let Some(rank) = cause.symptom.rank().filter(|_| cause.symptom.could_be_reaction()) {
            let first = Proc { world: cause.world, rank };
            incident.other_death = due.iter().find_map(|&id| other_death(worlds.get(id)?, first));
        }
        if incident.other_death.is_some() || self.unheard.is_empty() {
            self.unheard.clear();
            cx.timers.cancel(timer);
        }
    }
}

/// A rank other than `first` that has died of a signal.
fn other_death(world: &World, first: Proc) -> Option<(Proc, String, Exit)> {
    let deaths = world.departures().deaths_by_signal().iter();
    let mut deaths = deaths.map(|&(rank, exit)| (Proc { world: world.id(), rank }, exit));
    let (proc, exit) = deaths.find(|&(proc, _)| proc != first)?;
    Some((proc, world.host(world.info().layout.node_of(proc.rank)?), exit))
}

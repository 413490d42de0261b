//! What a job's pool decides. It keeps the ledger and the queue, and owns the step of keepers that
//! runs share. No rank's data or output passes through it.
//!
//! The members remember what they hold, and tell a new pool if this one dies.
//!
//! | Part | Job |
//! |---|---|
//! | `members` | Who has entered, and the ledger of what each holds |
//! | `queue` | Whose turn it is to take something |
//! | `servers` | The fork servers, and the keepers that they fork |
//! | `election` | Which pool leads, if several hosts have started one |

mod election;
mod members;
mod queue;
mod servers;

use super::launch::LaunchEnd;
use super::timers::{self, Timers};
use crate::model::{Key, Time, WorldId, limits};
use crate::wire::link::{LinkId, Message};
use crate::wire::pool::{
    Census, Circumstances, Contact, Entry, FromPool, RunRecord, SharedKeepers, ToPool,
};
use election::{Election, Standing};
use members::Members;
use queue::Queue;
use servers::Servers;
use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

/// How long a new pool waits for the caller that has started it.
const FIRST_CALLER_TIME: Duration = Duration::from_secs(3);

/// How long the slots of a member that was killed stay taken, while its keepers kill its ranks.
const ORPHAN_TIME: Duration = Duration::from_secs(1);

pub struct PoolSetup {
    pub job: u32,
    pub port: u16,
    pub key: Key,
    pub home: Home,
    /// Whether a run of the job has ended just before.
    pub follows_a_run: bool,
    pub origin: Circumstances,
}

/// Where the pool's process is, and so whom it outlives. A run shares only keepers whose `srun`
/// cannot be killed before it is.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Home {
    /// In the batch script, or beside `salloc`.
    Job,
    /// In this step, with which Slurm may kill it.
    Step(u32),
    /// Outside the job's environment, so that it cannot start keepers.
    Outside,
}

#[derive(Debug)]
pub enum Event {
    /// With the address that the link comes from.
    Message(LinkId, IpAddr, Message),
    Closed(LinkId),
    /// The job's other pools, and the hubs that have been asked to enter this one.
    Surveyed {
        rivals: Vec<Contact>,
        hubs: Vec<WorldId>,
    },
    /// As [`super::forks::Event::Exited`], of fork servers.
    Exited {
        start: u32,
        hosts: Option<Vec<String>>,
        end: LaunchEnd,
    },
    /// The batch script, or whatever the pool's first caller ran under, has ended.
    ScriptEnded,
}

#[derive(Debug)]
pub enum Action {
    Send(LinkId, Message),
    Dial(LinkId, Contact),
    Close(LinkId),
    /// Look for other pools and hubs, for [`Event::Surveyed`].
    Survey,
    /// Start fork servers in a step of this name. Without `hosts`, on all nodes of the component.
    Launch {
        start: u32,
        name: String,
        component: Option<u32>,
        hosts: Option<Vec<String>>,
    },
    /// A start may still be waiting for its step, and is no longer needed.
    Withdraw(u32),
    /// Take no more callers. The pool exits once its starts have ended.
    Leave,
}

/// Every deadline of a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    /// Until this, the pool stays without a member.
    Linger,
    /// The member that has the turn must have ended it.
    Turn,
    /// The hubs that were asked to enter must have.
    Recruits,
    /// A member that has gone no longer holds anything.
    Orphan(LinkId),
}

impl timers::Key for Timer {
    fn pauses(&self) -> bool {
        false
    }
}

/// What the parts share.
#[derive(Default)]
struct Context {
    timers: Timers<Timer>,
    actions: VecDeque<Action>,
}

impl Context {
    fn act(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    fn tell(&mut self, link: LinkId, news: FromPool) {
        self.act(Action::Send(link, Message::FromPool(news)));
    }
}

pub struct Pool {
    job: u32,
    home: Home,
    cx: Context,
    members: Members,
    queue: Queue,
    servers: Servers,
    election: Election,
    /// How many runs have shared its keepers, and how many the job has had as far as it knows.
    served: u32,
    runs: u32,
    has_script_ended: bool,
    /// The members that have said goodbye in this turn.
    leavers: Vec<LinkId>,
    is_leaving: bool,
}

impl Pool {
    pub fn new(PoolSetup { job, port, key, home, follows_a_run, origin }: PoolSetup) -> Self {
        let mut cx = Context::default();
        cx.timers.set(Timer::Linger, FIRST_CALLER_TIME);
        Self {
            job,
            home,
            cx,
            members: Members::default(),
            queue: Queue::default(),
            servers: Servers::new(origin),
            election: Election::new(port, key),
            served: 0,
            runs: follows_a_run.into(),
            has_script_ended: false,
            leavers: Vec::new(),
            is_leaving: false,
        }
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.cx.actions.pop_front()
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.cx.timers.next_deadline()
    }

    /// Whether any run has shared its keepers.
    pub fn has_served(&self) -> bool {
        self.served > 0
    }

    /// Takes a batch of events, which may be empty, and does all that is due at `now`.
    pub fn advance(&mut self, now: Time, events: impl IntoIterator<Item = Event>) {
        self.cx.timers.set_now(now);
        events.into_iter().for_each(|event| self.handle(event));
        while let Some(timer) = self.cx.timers.expire() {
            match timer {
                Timer::Turn => self.queue.revoke(&mut self.cx),
                Timer::Orphan(link) => self.members.remove(link),
                Timer::Linger | Timer::Recruits => {}
            }
        }
        if !self.is_leaving {
            self.review();
        }
    }

    fn handle(&mut self, event: Event) {
        let cx = &mut self.cx;
        match event {
            Event::Message(link, ..) if self.is_leaving => cx.act(Action::Close(link)),
            Event::Message(link, address, Message::ToPool(news)) => self.hear(link, address, news),
            Event::Message(link, _, Message::FromPool(answer)) => {
                self.election.answered(cx, link, answer);
            }
            Event::Message(..) => {}
            Event::Closed(link) => {
                self.servers.lose(cx, link);
                self.election.link_closed(link);
                self.part_with(link);
            }
            Event::Surveyed { rivals, hubs } => self.election.surveyed(cx, rivals, hubs),
            Event::Exited { start, hosts, end } => {
                let reason = end.reason();
                if let Some(component) = self.servers.exited(cx, start, hosts, &reason) {
                    self.refuse(component, &reason);
                }
            }
            Event::ScriptEnded => self.has_script_ended = true,
        }
    }

    fn hear(&mut self, link: LinkId, address: IpAddr, news: ToPool) {
        let cx = &mut self.cx;
        match news {
            ToPool::Enter(mut entry) => {
                let may_share = self.may_share(&entry, address);
                entry.wants_keepers.take_if(|_| !may_share);
                self.runs += u32::from(entry.wants_keepers.is_some());
                self.members.enter(link, *entry, self.cx.timers.now());
            }
            ToPool::Update(update) => {
                let ends_turn = update.ends_turn;
                self.members.update(link, *update);
                self.queue.note(cx, &self.members, link, ends_turn);
            }
            ToPool::Fork { component, hosts, mut assignment } => {
                assignment.launcher = Some(address).filter(|address| !address.is_loopback());
                self.servers.order(cx, link, (component, hosts), *assignment);
            }
            ToPool::Leave => {
                self.part_with(link);
                self.leavers.push(link);
            }
            ToPool::Census => {
                let answer = match self.election.standing() {
                    Standing::Follows(leader) => FromPool::Refer(Some(leader)),
                    _ => FromPool::Census(self.census()),
                };
                self.cx.tell(link, answer);
            }
            ToPool::Rival { port, key } => {
                self.election.meet(cx, link, ((address, port).into(), key));
            }
            ToPool::Hello(hello) => self.servers.join(cx, link, *hello),
            ToPool::KeeperEnded(order, complaint) => {
                self.servers.keeper_ended(cx, link, order, complaint);
            }
        }
    }

    fn may_share(&self, entry: &Entry, address: IpAddr) -> bool {
        match self.home {
            Home::Job => true,
            Home::Step(own) => entry.step.is_some_and(|step| {
                step == own && address.is_loopback() || self.servers.steps().any(|of| of == step)
            }),
            Home::Outside => false,
        }
    }

    /// What a member holds is free once its keepers have killed its ranks.
    fn part_with(&mut self, link: LinkId) {
        self.queue.forget(&mut self.cx, link);
        self.servers.withdraw(link);
        if self.members.mark_gone(link) {
            self.cx.timers.set_once(Timer::Orphan(link), ORPHAN_TIME);
        }
    }

    /// Turns away the runs that wait for the fork servers of a component.
    fn refuse(&mut self, component: Option<u32>, reason: &str) {
        for link in self.members.unwelcomed() {
            let wanted = self.members.entry(link).wants_keepers.as_ref();
            if wanted.is_some_and(|wanted| wanted.components.contains(&component)) {
                let line = format!("cannot start the keepers: {reason}");
                self.cx.tell(link, FromPool::Refused(line));
                self.members.mark_refused(link);
            }
        }
    }

    fn review(&mut self) {
        for link in self.members.gone() {
            if !self.servers.has_keepers_of(link) {
                self.cx.timers.cancel(Timer::Orphan(link));
                self.members.remove(link);
            }
        }
        self.review_election();
        match self.election.standing() {
            Standing::Candidate | Standing::Deserted => {}
            Standing::Leads => {
                self.members.unwelcomed().into_iter().for_each(|link| self.welcome(link));
                if self.election.knows_all(&mut self.cx, |id| self.members.has_told(id)) {
                    self.queue.advance(&mut self.cx, &self.members);
                }
            }
            Standing::Follows(leader) => {
                for link in self.members.unwelcomed() {
                    self.cx.tell(link, FromPool::Refer(Some(leader)));
                    self.members.remove(link);
                }
                self.servers.dismiss(&mut self.cx);
            }
        }
        self.review_stay();
    }

    fn review_election(&mut self) {
        if self.election.standing() != Standing::Candidate || !self.members.any_is_active() {
            return;
        }
        let first_run = self
            .members
            .unwelcomed()
            .into_iter()
            .find(|&link| self.members.entry(link).wants_keepers.is_some());
        // Other pools find this one by a step whose `srun` is on its host. That of a run in the
        // script is yet to be made, and waiting for the controller twice would slow every launch.
        if first_run.is_none() || self.home != Home::Job {
            self.election.look_early(&mut self.cx);
        }
        if self.election.is_busy() {
            return;
        }
        if let Some(link) = first_run {
            match self.gather(link, false) {
                None => return,
                // No step has come before the first, and so no pool or hub.
                Some(0) => {}
                Some(_) => self.election.look_again(&mut self.cx),
            }
        }
        self.election.conclude(&mut self.cx);
    }

    /// Starts the fork servers that a run asks for. Gives their step once they have come.
    fn gather(&mut self, link: LinkId, heeds_all: bool) -> Option<u32> {
        let entry = self.members.entry(link);
        let wanted = entry.wants_keepers.as_ref()?;
        let name = if self.lingers() { servers::STEP_NAME } else { &entry.program };
        let gather = |&component: &Option<u32>| {
            self.servers.gather(&mut self.cx, name, component, wanted.all && heeds_all)
        };
        let steps: Vec<_> = wanted.components.iter().map(gather).collect();
        steps.into_iter().collect::<Option<Vec<_>>>()?.first().copied()
    }

    fn welcome(&mut self, link: LinkId) {
        let mut keepers = None;
        if let Some(wanted) = self.members.entry(link).wants_keepers.clone() {
            let Some(step) = self.gather(link, true) else { return };
            let nodes =
                if wanted.all { self.servers.nodes(&wanted.components) } else { Vec::new() };
            keepers = Some(SharedKeepers { id: self.next_id(step), step, nodes });
        }
        self.members.mark_welcome(link, keepers.as_ref().map(|keepers| (keepers.id, keepers.step)));
        let lingers = self.lingers();
        self.cx.tell(link, FromPool::Welcome { keepers, lingers });
    }

    /// The first run has the number of the step, as if that were its own.
    fn next_id(&mut self, step: u32) -> WorldId {
        loop {
            let id = WorldId::of_run(self.job, step, self.served);
            self.served += 1;
            if !self.members.has_id(id) {
                return id;
            }
        }
    }

    fn lingers(&self) -> bool {
        self.runs > 1
    }

    fn review_stay(&mut self) {
        let is_needed = self.members.any_is_active();
        // One that follows stays so that the next caller here need not ask the controller.
        let stays = self.lingers() || matches!(self.election.standing(), Standing::Follows(_));
        match self.members.take_departure() {
            true if stays && !is_needed => self.cx.timers.set(Timer::Linger, limits::POOL_LINGER),
            has_lost_one if has_lost_one || is_needed => self.cx.timers.cancel(Timer::Linger),
            _ => {}
        }
        let is_awaited = self.cx.timers.is_set(Timer::Linger) && !self.has_script_ended;
        if self.election.standing() == Standing::Deserted || !is_needed && !is_awaited {
            self.is_leaving = true;
            self.servers.dismiss(&mut self.cx);
            self.members.links().for_each(|link| self.cx.act(Action::Close(link)));
            self.cx.act(Action::Leave);
        } else {
            self.leavers.drain(..).for_each(|link| self.cx.act(Action::Close(link)));
        }
    }

    fn census(&self) -> Census {
        let now = self.cx.timers.now();
        let mut census = Census { steps: self.servers.steps().collect(), ..Census::default() };
        for member in self.members.present() {
            let Entry { id, program, host, shared_step, .. } = &member.entry;
            if let (&Some(id), &Some(step)) = (id, shared_step) {
                let (program, host) = (program.clone(), host.clone());
                census.runs.push(RunRecord { id, program, host, age: now - member.since });
                census.steps.push(step);
            }
        }
        census.steps.sort_unstable();
        census.steps.dedup();
        census.queue = self.queue.waiters(&self.members, now);
        census
    }
}

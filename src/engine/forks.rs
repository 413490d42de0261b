//! What the fork launcher decides: when keepers must be started, and when a forked world is over.
//!
//! A **start** is one `srun` of keepers, one keeper on this host, or those that the pool forks at once.
//! The first `srun` covers every node of the job, or of one of its components. Another is made only for
//! nodes that have lost theirs.

use super::launch::{Components, LaunchEnd, Report, SpawnId, Stop};
use super::timers::{self, Timers};
use crate::model::{Exit, Time, WorldId, node_names, ranges};
use crate::wire::keeper::{FromKeeper, Hello, Part, ToKeeper};
use crate::wire::link::{LinkEnd, LinkId};
use bytes::Bytes;
use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::time::Duration;

/// How long keepers have to kill a world. After that it counts as ended.
const KILL_TIME: Duration = Duration::from_secs(5);

/// The most kinds of failure that the end of one world lists.
const LISTED_FAILURES: usize = 4;

/// A world that is to be forked.
#[derive(Debug)]
pub struct Wanted {
    pub spawn: SpawnId,
    pub components: Components,
    /// What its ranks have besides in each component, as `NAME=value`.
    pub variables: BTreeMap<Option<u32>, Vec<Bytes>>,
    /// That of its first node.
    pub part: Part,
}

#[derive(Debug)]
pub enum Event {
    Start(Box<Wanted>),
    Stop(SpawnId, Stop),
    Hasten(SpawnId),
    Cancel(WorldId),
    /// Start the keepers of some components now. [`Action::Gathered`] follows once `all` have come,
    /// or else the first of each. It has them in the order of the components.
    Gather {
        components: Vec<Option<u32>>,
        all: bool,
    },
    Message(LinkId, FromKeeper),
    Closed(LinkId, LinkEnd),
    /// Some of a start's keepers have exited, or all if there is no list. With what it has said.
    Exited {
        start: u32,
        hosts: Option<Vec<String>>,
        end: LaunchEnd,
    },
}

#[derive(Debug)]
pub enum Action {
    Send(LinkId, ToKeeper),
    /// Without `hosts`, on all the nodes of the component.
    Launch {
        start: u32,
        component: Option<u32>,
        hosts: Option<Vec<String>>,
    },
    /// No one waits for a start any more, and none of its keepers has come.
    Withdraw(u32),
    Report(Report),
    Gathered(Result<Vec<Hello>, String>),
    /// The keepers that take the standard input have all been sent their ranks.
    FeedInput(Vec<LinkId>, WorldId),
}

/// The worlds whose keepers were lost, so that their files may be left.
#[derive(Clone, Default)]
pub struct Unswept {
    pub worlds: BTreeSet<WorldId>,
    /// The hosts of those keepers, by component.
    pub hosts: BTreeMap<Option<u32>, BTreeSet<String>>,
}

#[derive(Default)]
pub struct Forks {
    /// Whether keepers are had only for the nodes that need them, as is cheap with a pool.
    is_on_demand: bool,
    by_host: HashMap<String, LinkId>,
    by_link: HashMap<LinkId, Hello>,
    starts: BTreeMap<u32, Start>,
    last_start: u32,
    waiting: Vec<Wanted>,
    gathering: Option<(Vec<u32>, bool)>,
    worlds: BTreeMap<WorldId, World>,
    /// The keepers that wait for the standard input.
    readers: Vec<LinkId>,
    unswept: Unswept,
    timers: Timers<GiveUp>,
    actions: VecDeque<Action>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct GiveUp(WorldId);

impl timers::Key for GiveUp {
    fn pauses(&self) -> bool {
        false
    }
}

struct Start {
    component: Option<u32>,
    /// The hosts whose keepers are still to come; absent until the first has told them.
    expected: Option<BTreeSet<String>>,
    has_joined: bool,
}

struct World {
    spawn: SpawnId,
    components: Components,
    /// The keepers that have a part of it still.
    keepers: BTreeSet<LinkId>,
    /// The parts of the first world whose keepers are still to come, by host.
    unsent: BTreeMap<String, Box<Part>>,
    failed: Vec<(u32, Exit)>,
    /// Whether some part never started, or never told how it ended.
    is_incomplete: bool,
}

impl Forks {
    pub fn on_demand() -> Self {
        Self { is_on_demand: true, ..Self::default() }
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.timers.next_deadline()
    }

    pub fn unswept(&self) -> &Unswept {
        &self.unswept
    }

    pub fn advance(&mut self, now: Time, events: impl IntoIterator<Item = Event>) {
        self.timers.set_now(now);
        events.into_iter().for_each(|event| self.handle(event));
        while let Some(GiveUp(world)) = self.timers.expire() {
            self.give_up(world);
        }
        for wanted in std::mem::take(&mut self.waiting) {
            self.try_to_fork(wanted);
        }
        self.check_gathering();
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Start(wanted) => self.waiting.push(*wanted),
            Event::Stop(spawn, how) => self.stop(spawn, how),
            Event::Hasten(spawn) => {
                if let Some(id) = self.world_of(spawn) {
                    self.end(id, ToKeeper::Hasten(id));
                }
            }
            Event::Cancel(world) => self.kill(world),
            Event::Gather { components, all } => {
                let starts = components.into_iter().map(|component| self.launch(component, None));
                self.gathering = Some((starts.collect(), all));
            }
            Event::Message(link, FromKeeper::Hello(hello)) => self.join(link, hello),
            Event::Message(_, FromKeeper::Refused(world, why)) => {
                self.fail(world, why);
            }
            Event::Message(link, FromKeeper::Ended(world, failed)) => {
                self.part_ended(world, link, failed);
            }
            Event::Message(_, FromKeeper::Signalled(signal)) => {
                self.actions.push_back(Action::Report(Report::Signalled(signal)));
            }
            // Streams need no decision, and are the loop's own business.
            Event::Message(..) => {}
            Event::Closed(link, end) => self.lose(link, &end),
            Event::Exited { start, hosts, end } => self.exited(start, hosts, &end),
        }
    }

    fn launch(&mut self, component: Option<u32>, hosts: Option<Vec<String>>) -> u32 {
        self.last_start += 1;
        let expected = hosts.clone().map(BTreeSet::from_iter);
        self.starts.insert(self.last_start, Start { component, expected, has_joined: false });
        self.actions.push_back(Action::Launch { start: self.last_start, component, hosts });
        self.last_start
    }

    fn join(&mut self, link: LinkId, hello: Hello) {
        let Some(start) = self.starts.get_mut(&hello.start) else { return };
        let listed =
            || hello.step.iter().flat_map(|(_, list)| node_names(list)).flatten().collect();
        start.expected.get_or_insert_with(listed).remove(&hello.host);
        start.has_joined = true;
        self.by_host.entry(hello.host.clone()).or_insert(link);
        let (host, worlds) = (hello.host.clone(), self.worlds.keys().copied().collect::<Vec<_>>());
        self.by_link.insert(link, hello);
        worlds.into_iter().for_each(|world| self.send_part(world, &host));
    }

    fn check_gathering(&mut self) {
        let is_done = |(starts, all): &mut (Vec<u32>, bool)| {
            let expected = |start| self.starts.get(start)?.expected.as_ref();
            starts.iter().all(|start| expected(start).is_some_and(|it| it.is_empty() || !*all))
        };
        if self.gathering.take_if(is_done).is_some() {
            let mut hellos: Vec<_> = self.by_link.values().cloned().collect();
            hellos.sort_by_key(|hello| hello.start);
            self.actions.push_back(Action::Gathered(Ok(hellos)));
        }
    }

    fn hosts_without_keeper(&self, wanted: &Wanted) -> Vec<String> {
        wanted.part.layout.names().filter(|host| !self.by_host.contains_key(host)).collect()
    }

    fn try_to_fork(&mut self, wanted: Wanted) {
        let mut by_component: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for host in self.hosts_without_keeper(&wanted) {
            by_component.entry(wanted.components.of(&host)).or_default().push(host);
        }
        let all_are_here = by_component.is_empty();
        for (component, mut missing) in by_component {
            let starts = || self.starts.values().filter(|start| start.component == component);
            missing.retain(|host| !starts().any(|start| start.expects(host)));
            if !missing.is_empty() {
                let is_first = !self.is_on_demand && starts().next().is_none();
                self.launch(component, (!is_first).then_some(missing));
            }
        }
        // A spawn that lacks a keeper can still be placed again. The first world need not wait.
        if all_are_here || !wanted.part.has_parent {
            self.fork(wanted);
        } else {
            self.waiting.push(wanted);
        }
    }

    fn fork(&mut self, Wanted { spawn, components, variables, part }: Wanted) {
        let (world, layout) = (part.contact.world, part.layout.clone());
        let part_on = |(node, host): (u32, String)| {
            let mut part = Box::new(Part { node, ..part.clone() });
            part.environment
                .extend(variables.get(&components.of(&host)).into_iter().flatten().cloned());
            (host, part)
        };
        let unsent = (0..).zip(layout.names()).map(part_on).collect();
        let (keepers, failed, is_incomplete) = Default::default();
        self.worlds
            .insert(world, World { spawn, components, keepers, unsent, failed, is_incomplete });
        let hosts: Vec<_> = layout.names().collect();
        self.actions.push_back(Action::Report(Report::Created { spawn, world, layout }));
        hosts.iter().for_each(|host| self.send_part(world, host));
    }

    fn send_part(&mut self, id: WorldId, host: &str) {
        if let (Some(world), Some(&link)) = (self.worlds.get_mut(&id), self.by_host.get(host))
            && let Some(part) = world.unsent.remove(host)
        {
            let mut unsent = world.unsent.values();
            self.readers.extend(part.takes_input().then_some(link));
            let is_last = part.takes_input() && !unsent.any(|other| other.takes_input());
            world.keepers.insert(link);
            self.actions.push_back(Action::Send(link, ToKeeper::Start(part)));
            let feed = || Action::FeedInput(std::mem::take(&mut self.readers), id);
            self.actions.extend(is_last.then(feed));
        }
    }

    fn stop(&mut self, spawn: SpawnId, how: Stop) {
        if let Some(place) = self.waiting.iter().position(|wanted| wanted.spawn == spawn) {
            self.waiting.remove(place);
            self.report_end(spawn, LaunchEnd::quiet(Exit::Unknown));
            // In a suspended job, `srun` sleeps for a minute or more before it tries again.
            for (number, start) in std::mem::take(&mut self.starts) {
                if start.has_joined || !self.waiting.is_empty() {
                    self.starts.insert(number, start);
                } else {
                    self.actions.push_back(Action::Withdraw(number));
                }
            }
        }
        let Some(id) = self.world_of(spawn) else { return };
        self.kill(id);
        if how == Stop::Kill {
            self.give_up(id);
        }
    }

    fn world_of(&self, spawn: SpawnId) -> Option<WorldId> {
        self.worlds.iter().find(|(_, world)| world.spawn == spawn).map(|(&id, _)| id)
    }

    fn kill(&mut self, id: WorldId) {
        if self.worlds.contains_key(&id) {
            self.timers.set_once(GiveUp(id), KILL_TIME);
        }
        self.end(id, ToKeeper::Kill(id));
    }

    /// Starts no more of a world, and gives its keepers an order.
    fn end(&mut self, id: WorldId, order: ToKeeper) {
        let Some(world) = self.worlds.get_mut(&id) else { return };
        world.is_incomplete |= !std::mem::take(&mut world.unsent).is_empty();
        self.actions.extend(world.keepers.iter().map(|&link| Action::Send(link, order.clone())));
        self.check_end(id);
    }

    /// Its keepers are stopped or out of reach.
    fn give_up(&mut self, id: WorldId) {
        let Some(world) = self.worlds.get_mut(&id) else { return };
        world.keepers.clear();
        world.is_incomplete = true;
        self.check_end(id);
    }

    /// A world cannot start in full. The hub decides who ends for that.
    fn fail(&mut self, id: WorldId, reason: String) {
        let Some(world) = self.worlds.get_mut(&id) else { return };
        world.is_incomplete = true;
        self.actions.push_back(Action::Report(Report::Failed { world: id, reason }));
    }

    fn part_ended(&mut self, id: WorldId, link: LinkId, failed: Vec<(u32, Exit)>) {
        let Some(world) = self.worlds.get_mut(&id) else { return };
        world.keepers.remove(&link);
        world.failed.extend(failed);
        self.check_end(id);
    }

    fn check_end(&mut self, id: WorldId) {
        let is_over = |world: &World| world.keepers.is_empty() && world.unsent.is_empty();
        if self.worlds.get(&id).is_some_and(is_over)
            && let Some(world) = self.worlds.remove(&id)
        {
            self.timers.cancel(GiveUp(id));
            self.report_end(world.spawn, summarise(id, world));
        }
    }

    fn lose(&mut self, link: LinkId, end: &LinkEnd) {
        let Some(Hello { host, .. }) = self.by_link.remove(&link) else { return };
        if self.by_host.get(&host) == Some(&link) {
            self.by_host.remove(&host);
        }
        let (is_silent, mut kept) = (*end == LinkEnd::Silent, Vec::new());
        for (&id, world) in self.worlds.iter_mut().filter(|(_, w)| w.keepers.contains(&link)) {
            world.is_incomplete = true;
            kept.push(id);
            if !is_silent {
                self.unswept
                    .hosts
                    .entry(world.components.of(&host))
                    .or_default()
                    .insert(host.clone());
                self.unswept.worlds.insert(id);
            }
        }
        for &world in &kept {
            let report = Report::KeeperLost { world, host: host.clone(), is_silent };
            self.actions.push_back(Action::Report(report));
        }
        kept.into_iter().for_each(|id| self.part_ended(id, link, Vec::new()));
    }

    /// Fails whatever waits for keepers that will never come.
    fn exited(&mut self, number: u32, hosts: Option<Vec<String>>, end: &LaunchEnd) {
        let Some(mut start) = self.starts.remove(&number) else { return };
        let is_gone = |components: &Components, host: &String| {
            components.of(host) == start.component
                && start.expects(host)
                && hosts.as_ref().is_none_or(|hosts| hosts.contains(host))
        };
        let reason = format!("cannot start the keepers: {}", end.reason());
        for wanted in std::mem::take(&mut self.waiting) {
            let missing = self.hosts_without_keeper(&wanted);
            if missing.iter().any(|host| is_gone(&wanted.components, host)) {
                let end = LaunchEnd { exit: Exit::Unknown, complaints: reason.clone() };
                self.report_end(wanted.spawn, end);
            } else {
                self.waiting.push(wanted);
            }
        }
        let lacks = |world: &World| world.unsent.keys().any(|it| is_gone(&world.components, it));
        let lacking = self.worlds.iter().filter(|(_, world)| lacks(world));
        for id in lacking.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.fail(id, reason.clone());
        }
        if self.gathering.take_if(|(starts, _)| starts.contains(&number)).is_some() {
            self.actions.push_back(Action::Gathered(Err(reason)));
        }
        if let Some(hosts) = hosts {
            start.expected.get_or_insert_default().retain(|host| !hosts.contains(host));
            self.starts.insert(number, start);
        }
    }

    fn report_end(&mut self, spawn: SpawnId, end: LaunchEnd) {
        self.actions.push_back(Action::Report(Report::Ended { spawn, end }));
    }
}

impl Start {
    fn expects(&self, host: &str) -> bool {
        self.expected.as_ref().is_none_or(|hosts| hosts.contains(host))
    }
}

/// As `srun` would end: with the highest status, and a line for each kind of failure.
fn summarise(id: WorldId, World { mut failed, is_incomplete, .. }: World) -> LaunchEnd {
    failed.sort_by_key(|&(rank, exit)| (std::cmp::Reverse(exit.status()), rank));
    let line = |alike: &[(u32, Exit)]| {
        let ranks: Vec<_> = alike.iter().map(|&(rank, _)| rank).collect();
        let who = if ranks.len() == 1 { "rank" } else { "each of ranks" };
        format!("step {id}: {who} {} {}\n", ranges(&ranks), alike[0].1)
    };
    let highest = failed.first().map_or(0, |(_, exit)| exit.status());
    let least = if is_incomplete { Exit::KilledByBrood.status() } else { 0 };
    LaunchEnd {
        exit: Exit::Code(highest.max(least)),
        complaints: failed.chunk_by(|a, b| a.1 == b.1).take(LISTED_FAILURES).map(line).collect(),
    }
}

//! What the command line asks: to signal, suspend, resume, inspect or wait for worlds, or for their
//! stacks.
//!
//! | From | signal | suspend | resume | terminate |
//! |---|---|---|---|---|
//! | running | running | suspended | refused | ended |
//! | suspended | refused, but for KILL | refused | running | ended |
//! | ended | refused | refused | refused | refused |
//!
//! Orders are carried out one at a time. An order waits for the children that are being launched
//! and holds back further spawns, so it reaches every rank exactly once.

use super::context::{Context, Timer};
use super::job::Job;
use super::spawns::Spawns;
use super::stacks::{self, Census, Occasion};
use super::status::Inspection;
use super::world::World;
use super::worlds::Worlds;
use crate::model::WorldId;
use crate::model::stacks::Group;
use crate::wire::control::{Answer, State};
use crate::wire::link::{Down, Findings, LinkId, Message, NodeId, Order};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

/// How long an order waits for its turn, and then for the nodes, beyond the grace period of a
/// suspension.
const ORDER_TIME: Duration = Duration::from_secs(30);

/// How long `brood ps` waits for a node to say what its ranks wait for.
const INSPECTION_TIME: Duration = Duration::from_secs(2);

pub struct Orders {
    suspend_grace: Duration,
    queue: VecDeque<Queued>,
    /// Orders that have gone to the nodes.
    rounds: BTreeMap<u64, Round>,
    waiters: Vec<Waiter>,
    last: u64,
}

struct Queued {
    number: u64,
    client: LinkId,
    top: WorldId,
    order: Order,
}

struct Round {
    unanswered: BTreeSet<LinkId>,
    purpose: Purpose,
}

enum Purpose {
    ActOn(LinkId, WorldId),
    /// These hold what the nodes have said so far.
    Inspect(LinkId, Inspection),
    Stacks(Occasion, Census),
    Locate(Inspection),
}

/// What a round has found out, and for whom.
pub enum Outcome {
    Inspected(LinkId, Inspection),
    Stacks(Occasion, Vec<Group>),
    Located(Inspection),
}

struct Waiter {
    client: LinkId,
    top: WorldId,
    except: Option<WorldId>,
}

impl Orders {
    pub fn new(suspend_grace: Duration) -> Self {
        let (queue, rounds) = (VecDeque::new(), BTreeMap::new());
        Self { suspend_grace, queue, rounds, waiters: Vec::new(), last: 0 }
    }

    pub fn enqueue(&mut self, cx: &mut Context, client: LinkId, top: WorldId, order: Order) {
        self.last += 1;
        cx.timers.set(Timer::Order(self.last), ORDER_TIME);
        self.queue.push_back(Queued { number: self.last, client, top, order });
    }

    pub fn inspect(&mut self, cx: &mut Context, worlds: &Worlds, client: LinkId) {
        self.last += 1;
        let awake = worlds.iter().filter(|world| world.state() != State::Frozen);
        let unanswered = awake.flat_map(|world| world.roster().links()).collect();
        let round = Round { unanswered, purpose: Purpose::Inspect(client, Inspection::default()) };
        self.send(cx, self.last, Order::Inspect, round);
    }

    /// Of `top` and its descendants. This waits for no other order, and holds back no spawn.
    pub fn read_stacks(
        &mut self,
        cx: &mut Context,
        worlds: &Worlds,
        occasion: Occasion,
        (top, all): (WorldId, bool),
    ) {
        self.last += 1;
        let census = Census::new(worlds, top);
        let asked = |world: &&World| census.covers(world.id()) && world.state() != State::Frozen;
        let unanswered = worlds.iter().filter(asked).flat_map(|world| world.roster().links());
        let round =
            Round { unanswered: unanswered.collect(), purpose: Purpose::Stacks(occasion, census) };
        self.send(cx, self.last, Order::Stacks { all }, round);
    }

    /// Asks the nodes of a world that has just started for its processes.
    pub fn locate(&mut self, cx: &mut Context, world: &World) {
        self.last += 1;
        let unanswered = world.roster().links().collect();
        let round = Round { unanswered, purpose: Purpose::Locate(Inspection::default()) };
        self.send(cx, self.last, Order::Inspect, round);
    }

    /// Answers once `top` and its descendants have ended, apart from `except`.
    pub fn wait(&mut self, client: LinkId, top: WorldId, except: Option<WorldId>) {
        self.waiters.push(Waiter { client, top, except });
    }

    pub fn obeyed(&mut self, (link, node): (LinkId, NodeId), sequence: u64, findings: Findings) {
        if let Some(round) = self.rounds.get_mut(&sequence) {
            round.unanswered.remove(&link);
            match &mut round.purpose {
                Purpose::ActOn(..) => {}
                Purpose::Inspect(_, inspection) | Purpose::Locate(inspection) => {
                    inspection.add(node.world, findings)
                }
                Purpose::Stacks(_, census) => census.add(node.world, findings.stacks),
            }
        }
    }

    /// A client or a node has gone.
    pub fn link_closed(&mut self, cx: &mut Context, link: LinkId) {
        self.waiters.retain(|waiter| waiter.client != link);
        for queued in self.queue.iter().filter(|queued| queued.client == link) {
            cx.timers.cancel(Timer::Order(queued.number));
        }
        self.queue.retain(|queued| queued.client != link);
        for round in self.rounds.values_mut() {
            round.unanswered.remove(&link);
        }
    }

    /// Whether an order that concerns a world is under way, so that its spawns must wait.
    pub fn concern(&self, worlds: &Worlds, id: WorldId) -> bool {
        let queued = self.queue.iter().map(|queued| queued.top);
        queued.chain(self.busy_with()).any(|top| worlds.is_within(id, top))
    }

    fn busy_with(&self) -> Option<WorldId> {
        self.rounds.values().find_map(|round| match round.purpose {
            Purpose::ActOn(_, top) => Some(top),
            _ => None,
        })
    }

    /// Does all that is due. Gives what the rounds that are complete have found out.
    pub fn advance(
        &mut self,
        cx: &mut Context,
        worlds: &mut Worlds,
        (spawns, job): (&Spawns, &Job),
    ) -> Vec<Outcome> {
        let mut outcomes = self.end_rounds(cx, worlds, job);
        while let Some(&Queued { number, client, top, order }) = self.queue.front() {
            let outcome = match targets(worlds, job, top, order) {
                Ok(_) if self.busy_with().is_some() || is_launching(worlds, spawns, top) => {
                    if cx.timers.is_set(Timer::Order(number)) {
                        break;
                    }
                    Err(format!("step {top} or a descendant is still starting: see `brood ps`"))
                }
                Err(_) if self.busy_with().is_some() => break,
                outcome => outcome,
            };
            self.queue.pop_front();
            cx.timers.cancel(Timer::Order(number));
            match outcome {
                Ok(targets) => {
                    let unanswered = apply(worlds, &targets, order);
                    let round = Round { unanswered, purpose: Purpose::ActOn(client, top) };
                    self.send(cx, number, order, round);
                    outcomes.extend(self.end_rounds(cx, worlds, job));
                }
                Err(reason) => cx.send(client, Message::Answer(Answer::Refused(reason))),
            }
        }
        let over = |Waiter { top, except, .. }: &mut Waiter| {
            worlds.subtree(*top).into_iter().all(|id| Some(id) == *except)
                && !spawns.parents().any(|id| worlds.is_within(id, *top))
                && (*top != worlds.root() || spawns.is_empty())
        };
        for waiter in self.waiters.extract_if(.., over) {
            cx.send(waiter.client, Message::Answer(Answer::Done));
        }
        outcomes
    }

    fn send(&mut self, cx: &mut Context, sequence: u64, order: Order, round: Round) {
        let time = match round.purpose {
            Purpose::Inspect(..) => INSPECTION_TIME,
            Purpose::Stacks(..) => stacks::ANSWER_TIME,
            _ => ORDER_TIME + self.suspend_grace,
        };
        cx.timers.set(Timer::Order(sequence), time);
        for &link in &round.unanswered {
            cx.tell_node(link, Down::Order { sequence, order });
        }
        self.rounds.insert(sequence, round);
    }

    fn end_rounds(&mut self, cx: &mut Context, worlds: &Worlds, job: &Job) -> Vec<Outcome> {
        let mut outcomes = Vec::new();
        for (number, round) in std::mem::take(&mut self.rounds) {
            let needs_job = matches!(round.purpose, Purpose::Inspect(..)) && job.is_awaited(cx);
            let complete = round.unanswered.is_empty() && !needs_job;
            if !complete && cx.timers.is_set(Timer::Order(number)) {
                self.rounds.insert(number, round);
                continue;
            }
            cx.timers.cancel(Timer::Order(number));
            let mut silent = round.unanswered.iter().filter_map(|&link| worlds.node_at(link));
            match round.purpose {
                Purpose::Inspect(client, mut inspection) => {
                    inspection.add_unanswered(silent);
                    outcomes.push(Outcome::Inspected(client, inspection));
                }
                Purpose::Locate(inspection) => outcomes.push(Outcome::Located(inspection)),
                Purpose::Stacks(occasion, census) => {
                    let groups = census.into_groups(worlds, &silent.collect());
                    outcomes.push(Outcome::Stacks(occasion, groups));
                }
                Purpose::ActOn(client, _) => {
                    let refusal = silent.find_map(|NodeId { world, node }| {
                        let host = worlds.get(world)?.host(node);
                        Some(format!("node {host} of step {world} did not confirm in time"))
                    });
                    let answer = refusal.map_or(Answer::Done, Answer::Refused);
                    cx.send(client, Message::Answer(answer));
                }
            }
        }
        outcomes
    }
}

fn is_launching(worlds: &Worlds, spawns: &Spawns, top: WorldId) -> bool {
    let starting = worlds.select(|world| world.state() == State::Starting);
    starting.into_iter().chain(spawns.launching().flatten()).any(|id| worlds.is_within(id, top))
}

/// The worlds that an order goes to, or why it is refused.
fn targets(worlds: &Worlds, job: &Job, top: WorldId, order: Order) -> Result<Vec<WorldId>, String> {
    let live = worlds.iter().filter(|world| world.is_live() && worlds.is_within(world.id(), top));
    let (mut suspended, mut running) = (Vec::new(), Vec::new());
    for world in live {
        let id = world.id();
        match world.state() {
            state if state == State::Frozen || job.is_suspended() => {
                return Err(format!(
                    "step {id} is suspended by Slurm: try again once it is resumed"
                ));
            }
            State::Suspended => suspended.push(id),
            _ => running.push(id),
        }
    }
    match (order, suspended.first()) {
        (_, None) if running.is_empty() => Err(format!("step {top} is not running")),
        (Order::Suspend, _) if running.is_empty() => {
            Err(format!("step {top} is already suspended"))
        }
        (Order::Resume, None) => Err(format!("step {top} is not suspended")),
        (Order::Resume, Some(_)) => Ok(suspended),
        (Order::Signal(_), Some(id)) => {
            Err(format!("step {id} is suspended and takes only KILL: resume it first"))
        }
        _ => Ok(running),
    }
}

/// Records an order in its worlds, and gives the links of their nodes.
fn apply(worlds: &mut Worlds, targets: &[WorldId], order: Order) -> BTreeSet<LinkId> {
    let mut links = BTreeSet::new();
    for &id in targets {
        let Some(world) = worlds.get_mut(id) else { continue };
        match order {
            Order::Signal(signal) => world.note_signal(signal),
            _ => world.set_suspended(order == Order::Suspend),
        }
        links.extend(world.roster().links());
    }
    links
}

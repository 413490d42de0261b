//! Signalling, suspending, resuming, terminating and waiting for a step with its descendants.
//!
//! | From | signal | suspend | resume | terminate |
//! |---|---|---|---|---|
//! | running | running | suspended | refused | ended |
//! | suspended | refused, but for KILL | refused | running | ended |
//! | ended | refused | refused | refused | refused |
//!
//! Orders are carried out one at a time. An order waits for the children that are being launched
//! and holds back further spawns, so it reaches every rank exactly once.

use super::failure::KILLED;
use super::status::Inspection;
use super::{Action, Family};
use crate::engine::pending::Pending;
use crate::model::{Time, WorldId};
use crate::wire::control::{Answer, Query, Verb};
use crate::wire::link::{Down, LinkId, Message, NodeId, Order, Wait};
use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

/// How long nodes have to carry an order out, beyond the grace period of a suspension.
const ORDER_TIME: Duration = Duration::from_secs(30);

/// How long `brood ps` waits for a node to say what its ranks wait for.
const INSPECTION_TIME: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Control {
    queue: VecDeque<(LinkId, WorldId, Order)>,
    /// Orders that have gone to the nodes.
    rounds: Pending<Round>,
    waiters: Vec<Waiter>,
}

struct Round {
    client: LinkId,
    unanswered: BTreeSet<LinkId>,
    purpose: Purpose,
}

enum Purpose {
    ActOn(WorldId),
    /// With what the nodes have said so far.
    Inspect(Inspection),
}

struct Waiter {
    client: LinkId,
    top: WorldId,
    except: Option<WorldId>,
}

impl Control {
    pub fn next_deadline(&self) -> Option<Time> {
        self.rounds.next_deadline()
    }

    pub fn link_closed(&mut self, link: LinkId) {
        self.waiters.retain(|waiter| waiter.client != link);
        self.queue.retain(|&(client, ..)| client != link);
        self.rounds.values_mut().for_each(|round| _ = round.unanswered.remove(&link));
    }

    /// The step that an order is being carried out on.
    fn busy_with(&self) -> Option<WorldId> {
        self.rounds.iter().find_map(|(_, round)| match round.purpose {
            Purpose::ActOn(top) => Some(top),
            Purpose::Inspect(_) => None,
        })
    }
}

impl Family {
    pub(super) fn query(&mut self, client: LinkId, query: Query) {
        match query {
            Query::Status => {
                let awake = self.worlds_where(|member| member.is_live() && !member.frozen);
                self.send_order(
                    client,
                    &awake,
                    Order::Inspect,
                    Purpose::Inspect(Inspection::default()),
                );
            }
            Query::Control(step, _) | Query::Wait { step: Some(step), .. }
                if !self.worlds.contains_key(&step) =>
            {
                self.answer(client, Answer::Unknown);
            }
            Query::Wait { step, except } => {
                self.control.waiters.push(Waiter {
                    client,
                    top: step.unwrap_or(self.root),
                    except,
                });
            }
            Query::Control(top, verb) => {
                let order = match verb {
                    Verb::Terminate | Verb::Signal(libc::SIGKILL) => {
                        return self.terminate(client, top);
                    }
                    Verb::Signal(signal) => Order::Signal(signal),
                    Verb::Suspend => Order::Suspend,
                    Verb::Resume => Order::Resume,
                };
                self.control.queue.push_back((client, top, order));
            }
        }
    }

    fn terminate(&mut self, client: LinkId, top: WorldId) {
        let mut doomed: BTreeSet<_> = self.subtree(top).into_iter().collect();
        let connected = doomed.iter().flat_map(|&id| self.connected_to(id));
        let bound: Vec<_> = connected.filter(|id| !doomed.contains(id)).collect();
        let reason = (!bound.is_empty()).then(|| {
            format!("step {top} was terminated on request, so the steps connected to it end too")
        });
        doomed.extend(bound.into_iter().chain([top]));
        self.end_all(doomed, reason, KILLED, None);
        self.control.waiters.push(Waiter { client, top, except: None });
    }

    /// Whether a world's spawns must not be launched now.
    pub(super) fn holds_spawns_of(&self, id: WorldId) -> bool {
        let queued = self.control.queue.iter().map(|&(_, top, _)| top);
        self.worlds.get(&id).is_some_and(|world| world.suspended)
            || queued.chain(self.control.busy_with()).any(|top| self.is_within(id, top))
    }

    pub(super) fn advance_control(&mut self) {
        loop {
            let mut rounds = self.control.rounds.remove_where(|round| round.unanswered.is_empty());
            rounds.extend(std::iter::from_fn(|| self.control.rounds.expire(self.now)));
            for (_, round) in rounds {
                self.end_round(round);
            }
            let Some(&(client, top, order)) = self.control.queue.front() else { break };
            if self.control.busy_with().is_some() || self.is_launching(top) {
                break;
            }
            self.control.queue.pop_front();
            if let Err(reason) = self.begin(client, top, order) {
                self.answer(client, Answer::Refused(reason));
            }
        }
        for waiter in std::mem::take(&mut self.control.waiters) {
            let running = self.subtree(waiter.top).into_iter().any(|id| Some(id) != waiter.except);
            if running || self.spawns.parents().any(|id| self.is_within(id, waiter.top)) {
                self.control.waiters.push(waiter);
            } else {
                self.answer(waiter.client, Answer::Done);
            }
        }
    }

    fn is_launching(&self, top: WorldId) -> bool {
        let starting =
            self.worlds_where(|member| member.is_live() && member.is_starting() && !member.frozen);
        starting.into_iter().chain(self.spawns.creating()).any(|id| self.is_within(id, top))
    }

    fn begin(&mut self, client: LinkId, top: WorldId, order: Order) -> Result<(), String> {
        let mut live = self.subtree(top);
        live.retain(|id| self.worlds[id].is_live());
        if live.is_empty() {
            return Err(format!("step {top} is not running"));
        }
        if let Some(id) = live.iter().find(|id| self.worlds[id].frozen) {
            return Err(format!("step {id} is suspended by Slurm: try again once it is resumed"));
        }
        let (suspended, running): (Vec<_>, Vec<_>) =
            live.into_iter().partition(|id| self.worlds[id].suspended);
        let targets = match (order, suspended.first()) {
            (Order::Suspend, _) if running.is_empty() => {
                return Err(format!("step {top} is already suspended"));
            }
            (Order::Resume, None) => return Err(format!("step {top} is not suspended")),
            (Order::Resume, Some(_)) => suspended,
            (Order::Signal(_), Some(id)) => {
                return Err(format!("step {id} is suspended and takes only KILL: resume it first"));
            }
            _ => running,
        };
        for id in &targets {
            self.worlds.entry(*id).and_modify(|world| match order {
                Order::Signal(signal) => world.signalled = Some(signal),
                _ => world.suspended = order == Order::Suspend,
            });
        }
        self.send_order(client, &targets, order, Purpose::ActOn(top));
        Ok(())
    }

    fn send_order(&mut self, client: LinkId, ids: &[WorldId], order: Order, purpose: Purpose) {
        let links: BTreeSet<_> = ids.iter().flat_map(|id| self.worlds[id].links()).collect();
        let time = match order {
            Order::Inspect => INSPECTION_TIME,
            _ => ORDER_TIME + self.settings.suspend_grace,
        };
        let round = Round { client, unanswered: links.clone(), purpose };
        let sequence = self.control.rounds.push(round, Some(self.now + time));
        let message = Message::Down(Down::Order { sequence, order });
        self.actions.extend(links.into_iter().map(|link| Action::Send(link, message.clone())));
    }

    pub(super) fn obeyed(
        &mut self,
        node: NodeId,
        link: LinkId,
        sequence: u64,
        waits: Vec<Wait>,
        silent: Vec<u32>,
    ) {
        if let Some(round) = self.control.rounds.get_mut(sequence) {
            round.unanswered.remove(&link);
            if let Purpose::Inspect(inspection) = &mut round.purpose {
                inspection.add(node.world, waits, silent);
            }
        }
    }

    fn end_round(&mut self, round: Round) {
        let deaf = round.unanswered.first().and_then(|link| self.nodes.get(link));
        let answer = match (round.purpose, deaf) {
            (Purpose::Inspect(inspection), _) => Answer::Status(self.status(&inspection)),
            (Purpose::ActOn(_), None) => Answer::Done,
            (Purpose::ActOn(_), Some(&NodeId { world, node })) => {
                let host = self.worlds[&world].world.layout.name(node);
                Answer::Refused(format!("node {host} of step {world} did not confirm in time"))
            }
        };
        self.answer(round.client, answer);
    }

    fn answer(&mut self, client: LinkId, answer: Answer) {
        self.send(client, Message::Answer(answer));
    }
}

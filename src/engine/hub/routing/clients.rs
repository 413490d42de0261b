//! What the command line asks.

use super::Hub;
use crate::engine::hub::failures::Killing;
use crate::engine::hub::orders::Outcome;
use crate::engine::hub::report::KILLED;
use crate::engine::hub::signals::Verdict;
use crate::engine::hub::stacks::Occasion;
use crate::engine::hub::world::World;
use crate::model::WorldId;
use crate::wire::control::{Answer, Query, Verb};
use crate::wire::link::{LinkId, Message, Order};
use std::collections::BTreeSet;
use std::net::IpAddr;

impl Hub {
    pub(super) fn query(&mut self, (client, address): (LinkId, IpAddr), query: Query) {
        let (cx, root) = (&mut self.cx, self.worlds.root());
        let is_unstarted = self.worlds.iter().len() == 0 && !self.spawns.is_empty();
        match query {
            Query::EnterPool { port, key } => {
                let enters = self.sharing.accept(cx, ((address, port).into(), key));
                cx.send(
                    client,
                    Message::Answer(if enters { Answer::Done } else { Answer::Unknown }),
                );
            }
            Query::Wait { step: Some(id), except } if id == root && is_unstarted => {
                self.orders.wait(client, root, except);
            }
            Query::Control(id, verb) if id == root && is_unstarted => match verb {
                Verb::Terminate | Verb::Signal(libc::SIGKILL | libc::SIGTERM | libc::SIGINT) => {
                    let reason = format!("step {id} was terminated on request before it started");
                    self.kill_family(Verdict(reason, KILLED));
                    self.orders.wait(client, root, None);
                }
                _ => {
                    let reason = format!("step {id} waits for slots, and has no ranks yet");
                    cx.send(client, Message::Answer(Answer::Refused(reason)));
                }
            },
            Query::Status => {
                self.job.ask(cx);
                self.orders.inspect(cx, &self.worlds, client);
            }
            Query::Control(id, _)
            | Query::Wait { step: Some(id), .. }
            | Query::Stacks { step: Some(id), .. }
                if self.worlds.get(id).is_none() =>
            {
                cx.send(client, Message::Answer(Answer::Unknown));
            }
            Query::Stacks { step, all } => {
                let top = step.unwrap_or(self.worlds.root());
                self.orders.read_stacks(cx, &self.worlds, Occasion::Client(client), (top, all));
            }
            Query::Wait { step, except } => {
                self.orders.wait(client, step.unwrap_or(self.worlds.root()), except);
            }
            Query::Control(top, Verb::Terminate | Verb::Signal(libc::SIGKILL)) => {
                self.terminate(top);
                self.orders.wait(client, top, None);
            }
            Query::Control(top, Verb::Signal(signal)) => {
                self.orders.enqueue(cx, client, top, Order::Signal(signal));
            }
            Query::Control(top, Verb::Suspend) => {
                self.orders.enqueue(cx, client, top, Order::Suspend);
            }
            Query::Control(top, Verb::Resume) => {
                self.orders.enqueue(cx, client, top, Order::Resume);
            }
        }
    }

    /// The user needs a line only if more ends than was asked for.
    fn terminate(&mut self, top: WorldId) {
        let asked: BTreeSet<_> = self.worlds.subtree(top).into_iter().chain([top]).collect();
        let is_bound = |id: &&WorldId| self.worlds.get(**id).is_none_or(World::ends_with_family);
        let bound = asked.iter().filter(is_bound).flat_map(|&id| self.worlds.connected_to(id));
        let victims: BTreeSet<_> = bound.chain(asked.iter().copied()).collect();
        let audience = asked.iter().flat_map(|&id| self.worlds.connected_to(id)).collect();
        let reason =
            format!("step {top} was terminated on request, so the steps connected to it end too");
        let spares_wrapper = top != self.worlds.root();
        let is_news = victims != asked;
        let killing =
            Killing { victims, audience, lost: None, spares_wrapper, reason, status: KILLED };
        self.order_kill(killing, is_news);
    }

    pub(super) fn review_orders(&mut self) {
        self.review_time_limit();
        let parts = (&self.spawns, &self.job);
        for outcome in self.orders.advance(&mut self.cx, &mut self.worlds, parts) {
            match outcome {
                Outcome::Inspected(client, inspection) => {
                    let family = (&self.worlds, &self.spawns);
                    let shared = (&self.slots, &self.exchange.directory);
                    let status = inspection.into_status(self.cx.now(), family, shared);
                    self.cx.send(client, Message::Answer(Answer::Status(status)));
                }
                Outcome::Stacks(occasion, groups) => self.stacks_read(occasion, groups),
                Outcome::Located(inspection) => self.show_debugger(&inspection),
            }
        }
    }
}

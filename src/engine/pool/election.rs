//! Which of a job's pools leads.
//!
//! A caller looks for a pool only on its own host, and starts one if there is none. That pool listens,
//! and then looks for others. So of two that start together, at least one finds the other, and the
//! lower key wins. A pool that follows sends its callers on to the leader.

use super::{Action, Context, Timer};
use crate::model::{Key, WorldId, limits};
use crate::wire::link::{LinkId, Message};
use crate::wire::pool::{Contact, FromPool, ToPool};
use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    Candidate,
    Leads,
    Follows(Contact),
    /// Its leader has gone.
    Deserted,
}

pub struct Election {
    port: u16,
    key: Key,
    standing: Standing,
    has_looked_early: bool,
    has_looked_again: bool,
    is_surveying: bool,
    /// The rivals that have yet to answer; or the leader, once there is one.
    asked: BTreeMap<LinkId, Contact>,
    /// The rivals with higher keys, which wait for the outcome.
    deferred: Vec<LinkId>,
    /// The hubs that have been asked to enter.
    recruits: Vec<WorldId>,
    last_link: LinkId,
}

impl Election {
    pub fn new(port: u16, key: Key) -> Self {
        Self {
            port,
            key,
            standing: Standing::Candidate,
            has_looked_early: false,
            has_looked_again: false,
            is_surveying: false,
            asked: BTreeMap::new(),
            deferred: Vec::new(),
            recruits: Vec::new(),
            last_link: LinkId(0),
        }
    }

    pub fn standing(&self) -> Standing {
        self.standing
    }

    pub fn is_busy(&self) -> bool {
        self.is_surveying || !self.asked.is_empty()
    }

    /// Looks for others, once, before any step is made.
    pub fn look_early(&mut self, cx: &mut Context) {
        if !self.is_busy() && !std::mem::replace(&mut self.has_looked_early, true) {
            self.survey(cx);
        }
    }

    /// Likewise, now that the step of its keepers shows where this pool is.
    pub fn look_again(&mut self, cx: &mut Context) {
        if !std::mem::replace(&mut self.has_looked_again, true) {
            self.survey(cx);
        }
    }

    fn survey(&mut self, cx: &mut Context) {
        self.is_surveying = true;
        cx.act(Action::Survey);
    }

    pub fn surveyed(&mut self, cx: &mut Context, rivals: Vec<Contact>, hubs: Vec<WorldId>) {
        self.is_surveying = false;
        rivals.into_iter().for_each(|rival| self.ask(cx, rival));
        self.recruits.extend(hubs);
        cx.timers.set(Timer::Recruits, limits::RECRUIT_TIME);
    }

    fn ask(&mut self, cx: &mut Context, rival @ (_, key): Contact) {
        let is_known = key == self.key || self.asked.values().any(|&(_, other)| other == key);
        if self.standing == Standing::Candidate && !is_known {
            let link = self.dial(cx, rival);
            let question = ToPool::Rival { port: self.port, key: self.key };
            cx.act(Action::Send(link, Message::ToPool(question)));
        }
    }

    fn dial(&mut self, cx: &mut Context, contact: Contact) -> LinkId {
        let link = self.last_link.advance();
        self.asked.insert(link, contact);
        cx.act(Action::Dial(link, contact));
        link
    }

    /// A rival asks.
    pub fn meet(&mut self, cx: &mut Context, link: LinkId, rival @ (_, key): Contact) {
        match self.standing {
            Standing::Leads => cx.tell(link, FromPool::Refer(None)),
            Standing::Follows(leader) => cx.tell(link, FromPool::Refer(Some(leader))),
            Standing::Candidate if self.key.0 < key.0 => self.deferred.push(link),
            Standing::Candidate | Standing::Deserted => {
                cx.tell(link, FromPool::Yield);
                self.ask(cx, rival);
            }
        }
    }

    /// A rival answers.
    pub fn answered(&mut self, cx: &mut Context, link: LinkId, answer: FromPool) {
        let is_open = self.standing == Standing::Candidate;
        let Some(&rival) = self.asked.get(&link).filter(|_| is_open) else { return };
        let FromPool::Refer(other) = answer else {
            self.asked.remove(&link);
            return cx.act(Action::Close(link));
        };
        let mut leader = other.unwrap_or(rival);
        if leader.0.ip().is_loopback() {
            leader.0.set_ip(rival.0.ip());
        }
        std::mem::take(&mut self.asked).into_keys().for_each(|link| cx.act(Action::Close(link)));
        // This link only shows whether the leader is still there. A message makes it last.
        let link = self.dial(cx, leader);
        cx.act(Action::Send(
            link,
            Message::ToPool(ToPool::Rival { port: self.port, key: self.key }),
        ));
        self.decide(cx, Standing::Follows(leader), Some(leader));
    }

    pub fn link_closed(&mut self, link: LinkId) {
        if self.asked.remove(&link).is_some() && self.standing != Standing::Candidate {
            self.standing = Standing::Deserted;
        }
    }

    /// Takes the lead, unless a rival has yet to answer.
    pub fn conclude(&mut self, cx: &mut Context) {
        if !self.is_busy() {
            self.decide(cx, Standing::Leads, None);
        }
    }

    /// Whether the hubs that were there before the pool have told what they hold, or had their time.
    pub fn knows_all(&mut self, cx: &mut Context, has_told: impl Fn(WorldId) -> bool) -> bool {
        self.recruits.retain(|&hub| !has_told(hub) && cx.timers.is_set(Timer::Recruits));
        if self.recruits.is_empty() {
            cx.timers.cancel(Timer::Recruits);
        }
        self.recruits.is_empty()
    }

    fn decide(&mut self, cx: &mut Context, standing: Standing, leader: Option<Contact>) {
        self.standing = standing;
        self.deferred.drain(..).for_each(|link| cx.tell(link, FromPool::Refer(leader)));
    }
}

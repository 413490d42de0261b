//! Whose turn it is. A member takes slots, cores and GPUs only in its turn, so no two take the same.
//!
//! One that waits for nothing gets the next turn. Those that wait for free slots are tried from the
//! oldest, so later ones that are smaller fill the gaps, up to a limit.

use super::members::Members;
use super::{Context, Timer};
use crate::model::Time;
use crate::wire::link::LinkId;
use crate::wire::pool::{Admission, FromPool, Need, Room, Turn, Waiter};
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

/// A member that takes longer is stopped or cut off.
const TURN_TIME: Duration = Duration::from_secs(2);

/// Later requests may overtake the oldest until they have filled the job this many times. Then slots
/// are left empty for it.
const OVERTAKING: u32 = 3;

#[derive(Default)]
pub struct Queue {
    /// Those that wait for no free slot.
    hurried: VecDeque<LinkId>,
    /// From the oldest.
    waiting: Vec<Waiting>,
    turn: Option<(LinkId, Admission)>,
    /// Those whose turn was revoked, and that have yet to end it.
    late: BTreeSet<LinkId>,
}

struct Waiting {
    link: LinkId,
    need: Need,
    since: Time,
    /// What [`Members::releases`] was at its last turn. Nothing has changed for it while that holds.
    tried_at: Option<u64>,
    /// The CPUs that later requests have taken while it was the oldest.
    overtaken: u32,
}

/// Remembers what is free in the last list of rooms. Most requests of an ensemble share theirs.
#[derive(Default)]
struct Free<'a> {
    rooms: Option<&'a Arc<[Room]>>,
    cpus_and_gpus: (u32, u32),
}

impl Queue {
    /// A member has sent an update.
    pub fn note(&mut self, cx: &mut Context, members: &Members, link: LinkId, ends_turn: bool) {
        let Some(stance) = members.get(link).and_then(|member| member.stance.as_ref()) else {
            return;
        };
        let ended = self.turn.take_if(|(holder, _)| ends_turn && *holder == link);
        let was_offered = ended.is_some_and(|(_, admission)| admission != Admission::None);
        if ended.is_some() {
            cx.timers.cancel(Timer::Turn);
        }
        if ends_turn {
            self.late.remove(&link);
        }
        if !stance.wants_turn {
            self.hurried.retain(|&other| other != link);
        } else if !self.hurried.contains(&link) {
            self.hurried.push_back(link);
        }

        if let Some(place) = self.waiting.iter().position(|waiting| waiting.link == link) {
            let request = self.waiting[place].need.request;
            if let Some(need) = stance.need.as_ref().filter(|need| need.request == request) {
                if *need != self.waiting[place].need {
                    self.waiting[place].need = need.clone();
                    self.waiting[place].tried_at = None;
                }
                return;
            }
            let served = self.waiting.remove(place);
            if was_offered && place > 0 {
                self.waiting[0].overtaken += served.need.cpus;
            }
        }
        if let Some(mut need) = stance.need.clone() {
            let alike = self.waiting.last().filter(|last| last.need.among == need.among);
            need.among = alike.map_or(need.among, |last| last.need.among.clone());
            let since = cx.timers.now();
            self.waiting.push(Waiting { link, need, since, tried_at: None, overtaken: 0 });
        }
    }

    pub fn forget(&mut self, cx: &mut Context, link: LinkId) {
        if self.turn.take_if(|(holder, _)| *holder == link).is_some() {
            cx.timers.cancel(Timer::Turn);
        }
        self.hurried.retain(|&other| other != link);
        self.waiting.retain(|waiting| waiting.link != link);
        self.late.remove(&link);
    }

    /// Takes [`Timer::Turn`].
    pub fn revoke(&mut self, cx: &mut Context) {
        let Some((link, _)) = self.turn.take() else { return };
        cx.tell(link, FromPool::Revoked);
        self.late.insert(link);
        let own = self.waiting.iter_mut().filter(|waiting| waiting.link == link);
        own.for_each(|waiting| waiting.tried_at = None);
    }

    /// Gives the next turn, unless one is under way.
    pub fn advance(&mut self, cx: &mut Context, members: &Members) {
        if self.turn.is_some() || self.hurried.is_empty() && self.waiting.is_empty() {
            return;
        }
        let holders = members.holders();
        let hurried = self.hurried.iter().find(|link| !self.late.contains(link));
        let next = (hurried.map(|&link| (link, Admission::None)))
            .or_else(|| Some((self.first_that_may_fit(members, &holders)?, Admission::IfFree)))
            .or_else(|| Some((self.first_in_deadlock(members, &holders)?, Admission::Forced)));
        let Some((link, admission)) = next else { return };
        let is_offered =
            |waiting: &&mut Waiting| waiting.link == link && admission != Admission::None;
        let offered = self.waiting.iter_mut().filter(is_offered);
        offered.for_each(|waiting| waiting.tried_at = Some(members.releases()));

        let callers = members.callers(link, &holders);
        let without_callers = (!callers.is_empty())
            .then(|| members.held_by_others(&[&callers[..], &[link]].concat()));
        let turn = Turn { others: members.held_by_others(&[link]), without_callers, admission };
        cx.tell(link, FromPool::Turn(turn));
        cx.timers.set(Timer::Turn, TURN_TIME);
        self.turn = Some((link, admission));
    }

    fn responsive(&self) -> impl Iterator<Item = &Waiting> {
        self.waiting.iter().filter(|waiting| !self.late.contains(&waiting.link))
    }

    /// The oldest request, if nobody may overtake it any more.
    fn starving(&self) -> Option<&Waiting> {
        self.responsive().next().filter(|oldest| {
            let all: u32 = oldest.need.among.iter().map(|room| room.cpus).sum();
            oldest.overtaken >= all.saturating_mul(OVERTAKING)
        })
    }

    fn first_that_may_fit(&self, members: &Members, holders: &[LinkId]) -> Option<LinkId> {
        let (starving, mut free) = (self.starving().map(|oldest| oldest.link), Free::default());
        let untried = self.responsive().filter(|one| one.tried_at != Some(members.releases()));
        for Waiting { link, need, .. } in untried {
            // It may have its callers' slots. And they, like any holder, cannot end without it.
            if !members.callers(*link, holders).is_empty() {
                return Some(*link);
            }
            let may_go = starving.is_none_or(|oldest| oldest == *link) || holders.contains(link);
            let (cpus, gpus) = free.among(members, &need.among);
            if may_go && need.cpus <= cpus && need.gpus <= gpus {
                return Some(*link);
            }
        }
        None
    }

    /// If every holder waits, the oldest request that one of them waits for.
    fn first_in_deadlock(&self, members: &Members, holders: &[LinkId]) -> Option<LinkId> {
        let (mut stuck, mut oldest) = (BTreeSet::new(), None);
        let patient = || self.responsive().filter(|waiting| waiting.need.may_be_forced);
        for &Waiting { link, .. } in patient() {
            let stance = members.get(link).and_then(|member| member.stance.as_ref());
            let is_holder = holders.contains(&link);
            if is_holder && !stance.is_some_and(|stance| stance.is_stuck) {
                continue;
            }
            let callers = members.callers(link, holders);
            if is_holder || !callers.is_empty() {
                oldest.get_or_insert(link);
            }
            stuck.extend(callers.into_iter().chain([link]));
        }
        let oldest = oldest.or_else(|| Some(patient().next()?.link));
        oldest.filter(|_| holders.iter().all(|holder| stuck.contains(holder)))
    }

    /// For `brood ps`.
    pub fn waiters(&self, members: &Members, now: Time) -> Vec<Waiter> {
        let id_of = |link| members.get(link)?.entry.id;
        let (starving, mut free) = (self.starving().map(|oldest| oldest.link), Free::default());
        let mut waiters = Vec::new();
        for Waiting { link, need, since, .. } in &self.waiting {
            let (Some(member), Some(id)) = (members.get(*link), id_of(*link)) else { continue };
            let (cpus, gpus) = free.among(members, &need.among);
            let ahead = starving.filter(|oldest| oldest != link).and_then(id_of);
            let reason = match ahead {
                _ if self.late.contains(link) => "it is stopped".into(),
                _ if need.cpus > cpus => format!("CPUs: {} needed, {cpus} free", need.cpus),
                _ if need.gpus > gpus => format!("GPUs: {} needed, {gpus} free", need.gpus),
                Some(oldest) => format!("{oldest} has waited longer"),
                None => "what is free is not where it needs it".into(),
            };
            waiters.push(Waiter {
                id,
                program: member.entry.program.clone(),
                processes: need.processes,
                is_running: !member.holdings.is_empty(),
                age: now - *since,
                reason,
            });
        }
        waiters
    }
}

impl<'a> Free<'a> {
    fn among(&mut self, members: &Members, rooms: &'a Arc<[Room]>) -> (u32, u32) {
        if self.rooms.replace(rooms).is_none_or(|last| !Arc::ptr_eq(last, rooms)) {
            self.cpus_and_gpus = members.free(rooms);
        }
        self.cpus_and_gpus
    }
}

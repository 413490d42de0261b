//! The families that have entered the pool, and the ledger of what they hold.

use crate::model::{Time, WorldId};
use crate::wire::link::LinkId;
use crate::wire::pool::{Entry, Holding, Holdings, Room, Stance, Update};
use std::collections::BTreeMap;

#[derive(Default)]
pub struct Members {
    by_link: BTreeMap<LinkId, Member>,
    /// What all of them hold together.
    ledger: Holdings,
    /// How often anything has been given back.
    releases: u64,
    /// Whether an active member has left since this was last asked.
    has_lost_active: bool,
}

pub struct Member {
    pub entry: Entry,
    pub since: Time,
    pub holdings: Holdings,
    /// Absent until its first update.
    pub stance: Option<Stance>,
    presence: Presence,
}

#[derive(Clone, Copy, PartialEq)]
enum Presence {
    Entered,
    Welcome,
    Refused,
    /// Its link has closed, and its ranks may still run.
    Gone,
}

impl Members {
    pub fn enter(&mut self, link: LinkId, entry: Entry, since: Time) {
        if let Some(member) = self.by_link.get_mut(&link) {
            return member.entry.id = entry.id;
        }
        let (holdings, presence) = (Holdings::new(), Presence::Entered);
        self.by_link.insert(link, Member { entry, since, holdings, stance: None, presence });
    }

    pub fn update(&mut self, link: LinkId, Update { holdings, stance, .. }: Update) {
        let Some(member) = self.by_link.get_mut(&link) else { return };
        member.entry.is_active |= stance.wants_turn || stance.need.is_some();
        member.stance = Some(stance);
        for (host, holding) in holdings {
            let before = member.holdings.remove(&host).unwrap_or_default();
            self.releases += u64::from(without(&before, &holding) != Holding::default());
            subtract(&mut self.ledger, &host, &before);
            add(&mut self.ledger, &host, &holding);
            add(&mut member.holdings, &host, &holding);
        }
    }

    /// With its id and its step, if it shares the keepers.
    pub fn mark_welcome(&mut self, link: LinkId, shared: Option<(WorldId, u32)>) {
        let Some(member) = self.by_link.get_mut(&link) else { return };
        member.presence = Presence::Welcome;
        if let Some((id, step)) = shared {
            (member.entry.id, member.entry.shared_step) = (Some(id), Some(step));
        }
    }

    pub fn mark_refused(&mut self, link: LinkId) {
        self.by_link.entry(link).and_modify(|member| member.presence = Presence::Refused);
    }

    /// False if the link is no member's.
    pub fn mark_gone(&mut self, link: LinkId) -> bool {
        let Some(member) = self.by_link.get_mut(&link) else { return false };
        (member.presence, member.stance) = (Presence::Gone, None);
        true
    }

    pub fn remove(&mut self, link: LinkId) {
        let Some(member) = self.by_link.remove(&link) else { return };
        self.releases += u64::from(!member.holdings.is_empty());
        self.has_lost_active |= member.entry.is_active;
        member.holdings.iter().for_each(|(host, held)| subtract(&mut self.ledger, host, held));
    }

    /// Whether an active member has left since the last call.
    pub fn take_departure(&mut self) -> bool {
        std::mem::take(&mut self.has_lost_active)
    }

    pub fn get(&self, link: LinkId) -> Option<&Member> {
        self.by_link.get(&link)
    }

    /// For a link that [`Members::unwelcomed`] has given.
    pub fn entry(&self, link: LinkId) -> &Entry {
        &self.by_link[&link].entry
    }

    pub fn unwelcomed(&self) -> Vec<LinkId> {
        self.select(|member| member.presence == Presence::Entered)
    }

    pub fn gone(&self) -> Vec<LinkId> {
        self.select(|member| member.presence == Presence::Gone)
    }

    /// Those that have a slot.
    pub fn holders(&self) -> Vec<LinkId> {
        self.select(|member| !member.holdings.is_empty())
    }

    fn select(&self, is_wanted: impl Fn(&Member) -> bool) -> Vec<LinkId> {
        let wanted = self.by_link.iter().filter(|(_, member)| is_wanted(member));
        wanted.map(|(&link, _)| link).collect()
    }

    pub fn links(&self) -> impl Iterator<Item = LinkId> {
        self.by_link.keys().copied()
    }

    pub fn present(&self) -> impl Iterator<Item = &Member> {
        self.by_link.values().filter(|member| member.presence != Presence::Gone)
    }

    pub fn any_is_active(&self) -> bool {
        self.by_link.values().any(|member| member.entry.is_active)
    }

    pub fn has_id(&self, id: WorldId) -> bool {
        self.by_link.values().any(|member| member.entry.id == Some(id))
    }

    /// Whether the family of this id has told what it holds.
    pub fn has_told(&self, id: WorldId) -> bool {
        self.present().any(|member| member.entry.id == Some(id) && member.stance.is_some())
    }

    pub fn releases(&self) -> u64 {
        self.releases
    }

    /// Those of the `holders` that a member is nested in, from the nearest.
    pub fn callers(&self, link: LinkId, holders: &[LinkId]) -> Vec<LinkId> {
        let caller_of = |link: &LinkId| {
            let number = self.get(*link)?.entry.caller?;
            let has_it = |other: &&LinkId| {
                let stance = self.get(**other).and_then(|member| member.stance.as_ref());
                *other != link && stance.is_some_and(|stance| stance.worlds.contains(&number))
            };
            holders.iter().find(has_it).copied()
        };
        std::iter::successors(caller_of(&link), caller_of).take(holders.len()).collect()
    }

    /// What all members but these hold.
    pub fn held_by_others(&self, links: &[LinkId]) -> Holdings {
        let mut others = self.ledger.clone();
        let own = links.iter().filter_map(|&link| self.get(link)).flat_map(|of| &of.holdings);
        own.for_each(|(host, held)| subtract(&mut others, host, held));
        others
    }

    /// How many CPUs and GPUs of these rooms nobody holds.
    pub fn free(&self, rooms: &[Room]) -> (u32, u32) {
        let (mut cpus, mut gpus, nothing) = (0, 0, Holding::default());
        for room in rooms {
            let held = self.ledger.get(&room.host).unwrap_or(&nothing);
            cpus += room.cpus.saturating_sub(held.cpus);
            gpus += room.gpus.iter().filter(|gpu| !held.gpus.contains_key(gpu)).count() as u32;
        }
        (cpus, gpus)
    }
}

fn add(to: &mut Holdings, host: &str, more: &Holding) {
    if *more == Holding::default() {
        return;
    }
    let sum = to.entry(host.into()).or_default();
    sum.cpus += more.cpus;
    for (counts, more) in [(&mut sum.threads, &more.threads), (&mut sum.gpus, &more.gpus)] {
        more.iter().for_each(|(&index, count)| *counts.entry(index).or_default() += count);
    }
}

/// A host that is left with nothing is dropped.
fn subtract(from: &mut Holdings, host: &str, less: &Holding) {
    if let Some(before) = from.remove(host) {
        add(from, host, &without(&before, less));
    }
}

fn without(whole: &Holding, part: &Holding) -> Holding {
    let rest = |whole: &BTreeMap<u32, u64>, part: &BTreeMap<u32, u64>| {
        let of = |index| part.get(index).copied().unwrap_or(0);
        let left = whole.iter().map(|(index, count)| (*index, count.saturating_sub(of(index))));
        left.filter(|&(_, count)| count > 0).collect()
    };
    Holding {
        cpus: whole.cpus.saturating_sub(part.cpus),
        threads: rest(&whole.threads, &part.threads),
        gpus: rest(&whole.gpus, &part.gpus),
    }
}

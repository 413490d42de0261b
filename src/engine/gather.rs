//! One vertex's share of a collective: wait for a part from each source, join them, and later
//! split the result among them. Nodes and hubs use the same code.
//!
//! A source's parts queue up, so repeats of a collective pair off in order without being numbered.

use crate::model::{Collective, Kind, Segment, WorldId, limits};
use crate::wire::link::Contribution;
use crate::wire::{pack, unpack};
use std::collections::{BTreeMap, VecDeque};

/// `S` names a source, and `R` is whatever is needed to answer it.
pub struct Gatherer<S, R> {
    open: BTreeMap<Collective, Open<S, R>>,
}

struct Open<S, R> {
    queues: BTreeMap<S, VecDeque<(Contribution, R)>>,
    /// How many queues are not empty.
    ready: usize,
}

/// One part from every source, in the order of the sources.
pub type Round<R> = Vec<(Contribution, R)>;

impl<S, R> Default for Gatherer<S, R> {
    fn default() -> Self {
        Self { open: BTreeMap::new() }
    }
}

impl<S: Ord, R> Gatherer<S, R> {
    /// Adds a part, and gives the round if that completes one. A part from outside `sources` comes
    /// back as the error.
    pub fn arrive(
        &mut self,
        what: &Collective,
        source: S,
        entry: (Contribution, R),
        sources: impl FnOnce() -> Vec<S>,
    ) -> Result<Option<Round<R>>, R> {
        let open = match self.open.get_mut(what) {
            Some(open) => open,
            None => {
                let queues = sources().into_iter().map(|source| (source, VecDeque::new()));
                self.open.entry(what.clone()).or_insert(Open { queues: queues.collect(), ready: 0 })
            }
        };
        let outcome = match open.queues.get_mut(&source) {
            None => Err(entry.1),
            Some(queue) => {
                open.ready += usize::from(queue.is_empty());
                queue.push_back(entry);
                Ok((open.ready == open.queues.len()).then(|| {
                    let round = open.queues.values_mut().filter_map(VecDeque::pop_front).collect();
                    open.ready = open.queues.values().filter(|queue| !queue.is_empty()).count();
                    round
                }))
            }
        };
        if open.ready == 0 {
            self.open.remove(what);
        }
        outcome
    }

    /// Every part that waits for others.
    pub fn waiting(&self) -> impl Iterator<Item = (&Collective, &(Contribution, R))> {
        self.open
            .iter()
            .flat_map(|(what, open)| open.queues.values().flatten().map(move |entry| (what, entry)))
    }

    /// Gives up each collective for which `lost` says that a missing source will never come.
    pub fn abandon(&mut self, lost: impl Fn(&Collective, &S) -> bool) -> Vec<(Collective, R)> {
        let mut abandoned = Vec::new();
        self.open.retain(|what, open| {
            let hopeless = open.queues.iter().any(|(s, queue)| queue.is_empty() && lost(what, s));
            if hopeless {
                let entries = std::mem::take(&mut open.queues).into_values().flatten();
                abandoned.extend(entries.map(|(_, reply)| (what.clone(), reply)));
            }
            !hopeless
        });
        abandoned
    }
}

pub fn ring_part(segment: &Segment) -> Contribution {
    Contribution { data: pack(segment).into(), ..Contribution::default() }
}

pub fn ring_segment(part: &Contribution) -> Segment {
    unpack(&part.data).unwrap_or_default()
}

/// The one part that stands for a round further up. Absent if that would be [`too_large`].
///
/// It takes the round's data, except that a ring is later split as it was joined.
pub fn join<R>(kind: &Kind, round: &mut Round<R>) -> Option<Contribution> {
    let parts = || round.iter().map(|(part, _)| part);
    let length: usize = parts().map(|part| part.data.len()).sum();
    if length > limits::FENCE_DATA {
        return None;
    }
    let bounded = parts().all(|part| part.bounded);
    let context = parts().map(|part| part.context).min().unwrap_or(0);
    if *kind == Kind::Ring {
        let whole = parts().map(ring_segment).reduce(|first, next| Segment {
            count: first.count.wrapping_add(next.count),
            left: first.left,
            right: next.right,
        });
        return Some(ring_part(&whole.unwrap_or_default()));
    }
    let lengths = parts().flat_map(|part| &part.lengths).copied().collect();
    // Each is freed as soon as it has been copied, so that not all are held twice.
    let mut joined = Vec::new();
    for data in round.iter_mut().map(|(part, _)| std::mem::take(&mut part.data)) {
        if data.len() == length {
            return Some(Contribution { data, lengths, context, bounded });
        }
        joined.reserve_exact(length - joined.len());
        joined.extend_from_slice(&data);
    }
    Some(Contribution { data: joined.into(), lengths, context, bounded })
}

pub fn too_large(kind: &Kind, world: WorldId) -> String {
    format!(
        "the data of a {kind} in step {world} is over the limit of {} MiB: put less, or use more \
         fences",
        limits::FENCE_DATA >> 20
    )
}

/// The result of a collective, from the part that stands for all of it. A ring's ends meet.
pub fn close(kind: &Kind, whole: Contribution) -> Contribution {
    if *kind != Kind::Ring {
        return whole;
    }
    let Segment { left, right, .. } = ring_segment(&whole);
    ring_part(&Segment { count: 0, left: right, right: left })
}

/// What each source of a round gets of the result: all of it, or its own place in a ring.
pub fn split<R>(kind: &Kind, round: Round<R>, result: &Contribution) -> Round<R> {
    if *kind != Kind::Ring {
        return round.into_iter().map(|(_, reply)| (result.clone(), reply)).collect();
    }
    let segments: Vec<_> = round.iter().map(|(part, _)| ring_segment(part)).collect();
    let Segment { mut count, mut left, right: outside } = ring_segment(result);
    let places = round.into_iter().enumerate().map(|(index, (_, reply))| {
        let right = segments.get(index + 1).map_or(&outside, |next| &next.left).clone();
        let left = std::mem::replace(&mut left, segments[index].right.clone());
        let place = ring_part(&Segment { count, left, right });
        count = count.wrapping_add(segments[index].count);
        (place, reply)
    });
    places.collect()
}

//! The direct-modex tracker and the pending queue answer each request exactly once.

use crate::seeded;
use proptest::prelude::*;
use slurm_brood::engine::dmdx::{Answer, Processed, Tracker};
use slurm_brood::engine::pending::Pending;
use slurm_brood::model::{Failure, Time};
use slurm_brood::wire::modex::{self, Target};
use std::collections::BTreeMap;

#[derive(Clone, Debug)]
enum Event {
    Get { rank: u32, timeout: Option<u64> },
    Reply(u64),
    Damaged(u64),
    SendFails(u64),
    NodeLost(u32),
    Pass(u64),
}

/// Picks waiters by their rank, deadline and fetch.
type Due = Box<dyn Fn(u32, u64, u64) -> bool>;

fn events() -> impl Strategy<Value = Vec<Event>> {
    let event = prop_oneof![
        4 => (0_u32..8, prop::option::of(1_u64..20)).prop_map(|(rank, timeout)| Event::Get { rank, timeout }),
        2 => (0_u64..20).prop_map(Event::Reply),
        1 => (0_u64..20).prop_map(Event::Damaged),
        1 => (0_u64..20).prop_map(Event::SendFails),
        1 => (0_u32..4).prop_map(Event::NodeLost),
        2 => (0_u64..8).prop_map(Event::Pass),
    ];
    prop::collection::vec(event, 0..80)
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn every_waiter_is_answered_once_and_for_the_right_reason(events in events()) {
        let mut tracker = Tracker::new(Time::from_secs(10));
        // The model: each open waiter's rank, deadline and fetch.
        let (mut open, mut now) = (BTreeMap::<usize, (u32, u64, u64)>::new(), 0);
        for (id, event) in events.into_iter().enumerate() {
            let process = |tracker: &mut Tracker<_, _>, message: &[u8], otherwise| match tracker.process(message) {
                Processed::Answered(answer) => answer,
                _ => Answer { waiters: vec![], outcome: otherwise },
            };
            let (answer, outcome, due): (_, _, Due) = match event {
                Event::Get { rank, timeout } => {
                    let shared = open.values().find(|waiter| waiter.0 == rank).map(|waiter| waiter.2);
                    let target = Target { rank, namespace: "w".into() };
                    let sent = tracker.get(target, rank / 2, id, Time::from_secs(now), timeout.map(Time::from_secs));
                    prop_assert_eq!(sent.is_none(), shared.is_some());
                    open.insert(id, (rank, now + timeout.unwrap_or(10), shared.or(sent.map(|s| s.sequence)).unwrap()));
                    continue;
                }
                Event::Reply(number) => {
                    let answer = process(&mut tracker, &modex::reply(number, Ok(b"data")), Ok("data".into()));
                    (answer, Ok("data".into()), Box::new(move |_, _, fetch| fetch == number))
                }
                Event::Damaged(number) => {
                    let answer = process(&mut tracker, &modex::reply(number, Ok(b"data"))[..12], Err(Failure::Malformed));
                    (answer, Err(Failure::Malformed), Box::new(move |_, _, fetch| fetch == number))
                }
                Event::SendFails(number) => {
                    (tracker.send_failed(number), Err(Failure::Unreachable), Box::new(move |_, _, fetch| fetch == number))
                }
                Event::NodeLost(node) => {
                    (tracker.node_lost(node), Err(Failure::Unreachable), Box::new(move |rank, _, _| rank / 2 == node))
                }
                Event::Pass(seconds) => {
                    now += seconds;
                    (tracker.expire(Time::from_secs(now)), Err(Failure::Timeout), Box::new(move |_, deadline, _| deadline <= now))
                }
            };
            let expected = open.iter().filter(|&(_, &(rank, deadline, fetch))| due(rank, deadline, fetch));
            let (expected, mut waiters) = (expected.map(|(&id, _)| id).collect::<Vec<_>>(), answer.waiters);
            open.retain(|id, _| !expected.contains(id));
            waiters.sort_unstable();
            prop_assert_eq!((waiters, answer.outcome), (expected, outcome));
            prop_assert_eq!(tracker.next_deadline(), open.values().map(|waiter| Time::from_secs(waiter.1)).min());
        }
        let last = tracker.shut_down();
        prop_assert_eq!((last.waiters.len(), last.outcome), (open.len(), Err(Failure::Shutdown)));
        prop_assert!(tracker.is_empty());
    }
}

#[test]
fn the_pending_queue_never_reuses_a_number_that_is_taken() {
    let mut pending = Pending::default();
    assert_eq!(pending.insert(1, "mine", Some(Time::from_secs(5))), Ok(()));
    assert_eq!(pending.insert(1, "again", None), Err("again"));
    assert_eq!(pending.push("next", Some(Time::from_secs(3))), 2);
    assert_eq!(pending.expire(Time::from_secs(2)), None);
    assert_eq!(pending.expire(Time::from_secs(9)), Some((2, "next")));
    assert_eq!(
        (pending.remove(1), pending.remove(1), pending.next_deadline()),
        (Some("mine"), None, None)
    );
}

//! The cost of one operation of the pending queue and of the direct-modex tracker, by their size.
//!
//! Each iteration adds an entry and takes the oldest out, so the size stays as it is.

use criterion::{Criterion, criterion_group, criterion_main};
use slurm_brood::engine::dmdx::{Processed, Tracker};
use slurm_brood::engine::pending::Pending;
use slurm_brood::model::Time;
use slurm_brood::wire::modex::{self, Target};
use std::time::Duration;

/// Times something that holds a thousand entries, and then a million. `add` is given the
/// number of the new entry, from 1, and `take` that of the oldest.
fn compare<T>(
    c: &mut Criterion,
    name: &str,
    new: fn() -> T,
    add: fn(&mut T, u64),
    take: fn(&mut T, u64) -> bool,
) {
    for size in [1_000, 1_000_000] {
        let (mut queue, mut oldest) = (new(), 0);
        (1..=size).for_each(|number| add(&mut queue, number));
        c.bench_function(&format!("{name}, {size} entries"), |bencher| {
            bencher.iter(|| {
                oldest += 1;
                add(&mut queue, oldest + size);
                assert!(take(&mut queue, oldest));
            });
        });
    }
}

fn pending(c: &mut Criterion) {
    let add =
        |queue: &mut Pending<u64>, number| _ = queue.push(number, Some(Time::from_micros(number)));
    compare(c, "pending, matched", Pending::default, add, |queue, n| queue.remove(n).is_some());
    compare(c, "pending, expired", Pending::default, add, |queue, n| {
        queue.expire(Time::from_micros(n)).is_some()
    });
}

fn tracker(c: &mut Criterion) {
    let new = || Tracker::new(Duration::ZERO);
    let add = |tracker: &mut Tracker<u64, u64>, number| {
        let target = Target { rank: number as u32, namespace: "world".into() };
        tracker.get(target, number / 128, number, Time::from_micros(number), None);
    };
    compare(c, "tracker, answered", new, add, |tracker, number| {
        matches!(tracker.process(&modex::reply(number, Ok(b"data"))), Processed::Answered(_))
    });
    compare(c, "tracker, expired", new, add, |tracker, n| {
        tracker.expire(Time::from_micros(n)).waiters.len() == 1
    });
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_secs(1)).measurement_time(Duration::from_secs(2));
    targets = pending, tracker
}
criterion_main!(benches);

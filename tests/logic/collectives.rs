//! Fences, rings, direct modex and names across simulated nodes.

use crate::seeded;
use crate::sim::*;
use bytes::Bytes;
use proptest::prelude::*;
use slurm_brood::model::*;
use slurm_brood::wire::fence;
use std::time::Duration;

/// Any layout in which every node has a rank.
fn layouts() -> impl Strategy<Value = Layout> {
    (1_u32..14).prop_flat_map(|nodes| {
        let extra = prop::collection::vec(0..nodes, 0..12);
        let all = extra.prop_map(move |extra| (0..nodes).chain(extra).collect::<Vec<_>>());
        all.prop_shuffle().prop_map(move |ranks| Layout::new(&hosts(nodes), &ranks))
    })
}

fn started(seed: u64, fanout: u32, layout: Layout) -> (Sim, WorldId) {
    let mut sim = Sim::shuffled(seed);
    sim.settings.fanout = fanout;
    let world = sim.srun(layout);
    sim.init(world);
    (sim, world)
}

fn get(key: String) -> Request {
    Request::Get { world: Bytes::new(), key: key.into() }
}

fn collect(
    kind: Kind,
    members: &[(WorldId, Ranks)],
    data: &'static str,
    seconds: Option<u64>,
) -> Request {
    let what = Collective { kind, members: members.iter().cloned().collect() };
    Request::Collect { what, data: data.into(), timeout: seconds.map(Duration::from_secs) }
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn a_fence_waits_for_the_last_rank_and_shows_every_put(seed: u64, fanout in 2_u32..5, layout in layouts(), late: u32) {
        let (mut sim, world) = started(seed, fanout, layout);
        let size = sim.size(world);
        for round in 0..2 {
            for rank in (0..size).map(|turn| (turn + late % size) % size) {
                prop_assert!(sim.replies.is_empty());
                let put = Request::Put { key: format!("k{rank}").into(), value: format!("{round}-{rank}").into() };
                sim.ask(proc(0, rank), put);
                sim.post(proc(0, rank), BARRIER);
                sim.settle();
            }
            prop_assert_eq!(sim.replies.drain(..).filter(|(_, reply)| *reply == Reply::Done).count(), size as usize);
            for (reader, rank) in (0..size).flat_map(|reader| (0..size).map(move |rank| (reader, rank))) {
                let value = sim.ask(proc(0, reader), get(format!("k{rank}")));
                prop_assert_eq!(value, Some(Reply::Value(format!("{round}-{rank}").into())));
            }
        }
        sim.finish(world, 0);
        prop_assert_eq!((&sim.said, sim.verdicts.len(), sim.next_deadline()), (&vec![], 1, None));
    }

    /// Parts are short and of few letters, so that one often stands within another.
    #[test]
    fn a_pmix_fence_gives_each_node_the_others_bytes_unchanged(
        seed: u64, fanout in 2_u32..5, data in prop::collection::vec(prop::collection::vec(0_u8..3, 0..9), 1..12)
    ) {
        let (mut sim, world) = started(seed, fanout, block(data.len() as u32, 1));
        for (rank, own) in (0..).zip(&data) {
            let what = Collective::of_world(Kind::Fence, world);
            sim.post(proc(0, rank), Request::Collect { what, data: own.clone().into(), timeout: None });
        }
        sim.settle();
        for (node, own) in data.iter().enumerate() {
            let Some(Reply::Collected { data: all, lengths, .. }) = sim.reply(proc(0, node as u32)) else { panic!("no data") };
            let mut others = data.clone();
            others.remove(data.iter().position(|other| other == own).unwrap());
            prop_assert_eq!(fence::data_to_store(&all, &lengths, own), Ok(others.concat().into()));
        }
    }

    #[test]
    fn a_ring_gives_each_rank_its_place_and_its_neighbours(seed: u64, fanout in 2_u32..5, layout in layouts()) {
        let (mut sim, _) = started(seed, fanout, layout.clone());
        let order: Vec<_> = (0..layout.nodes()).flat_map(|node| layout.ranks_on(node)).collect();
        let name = |place: usize| Bytes::from(order[place % order.len()].to_string());
        for (place, &rank) in order.iter().enumerate() {
            sim.post(proc(0, rank), Request::Ring(Segment { count: 1, left: name(place), right: name(place) }));
        }
        sim.settle();
        for (place, &rank) in order.iter().enumerate() {
            let wanted = Segment { count: place as u32, left: name(place + order.len() - 1), right: name(place + 1) };
            prop_assert_eq!(sim.reply(proc(0, rank)), Some(Reply::Ring(wanted)));
        }
    }

    #[test]
    fn a_fence_of_some_ranks_needs_no_others_even_if_they_have_ended(seed: u64, layout in layouts(), mask: u32) {
        let (mut sim, world) = started(seed, 2, layout);
        let (members, others): (Vec<_>, Vec<_>) = (0..sim.size(world)).partition(|rank| (mask | 1) >> rank & 1 == 1);
        for rank in others {
            sim.ask(proc(0, rank), Request::Finalize);
            sim.exit(proc(0, rank), Exit::Code(0));
        }
        sim.ask(proc(0, 0), Request::Put { key: "k".into(), value: "v".into() });
        for &rank in &members {
            sim.post(proc(0, rank), Request::Barrier { group: Group::Ranks(members.clone()), tag: 5 });
        }
        sim.wait(60);
        for &rank in &members {
            prop_assert_eq!(sim.reply(proc(0, rank)), Some(Reply::Done));
            prop_assert_eq!(sim.ask(proc(0, rank), get("k".into())), Some(Reply::Value("v".into())));
        }
        prop_assert!(sim.said.is_empty());
    }

    #[test]
    fn worlds_of_three_hubs_make_a_group_and_agree_on_it(seed: u64) {
        let mut sim = Sim::shuffled(seed);
        let worlds = [2, 1, 3].map(|nodes| sim.srun(block(nodes, 1)));
        worlds.iter().for_each(|&world| sim.init(world));
        let members = worlds.map(|world| (world, Ranks::All));
        let ranks = [proc(0, 0), proc(0, 1), proc(1, 0), proc(2, 0), proc(2, 1), proc(2, 2)];
        let mut contexts = Vec::new();
        for _ in 0..2 {
            for (rank, data) in ranks.into_iter().zip(["a", "b", "c", "d", "e", "f"]) {
                sim.post(rank, collect(Kind::Construct("g".into()), &members, data, None));
            }
            sim.settle();
            let replies = ranks.map(|rank| sim.reply(rank));
            prop_assert!(replies.iter().all(|reply| *reply == replies[0]));
            let Some(Reply::Collected { data, context, .. }) = &replies[0] else { panic!("{replies:?}") };
            prop_assert_eq!(data, "abcdef");
            contexts.push(*context);
        }
        prop_assert_ne!(contexts[0], contexts[1]);

        let fetch = Request::Fetch { proc: proc(2, 2), timeout: None };
        prop_assert_eq!(sim.ask(proc(0, 0), fetch), Some(Reply::Value("data of 2".into())));
        sim.exit(proc(1, 0), Exit::Signal(11));
        sim.wait(5);
        prop_assert_eq!((sim.verdicts.len(), sim.said.len()), (3, 3));
    }
}

#[test]
fn a_fence_that_times_out_does_not_pair_with_the_next() {
    let (mut sim, world) = started(1, 2, block(2, 1));
    let fence = |data, seconds| collect(Kind::Fence, &[(world, Ranks::All)], data, seconds);
    let data = |reply| {
        if let Some(Reply::Collected { data, .. }) = reply { data } else { panic!("{reply:?}") }
    };
    sim.post(proc(0, 0), fence("a", Some(3)));
    sim.wait(4);
    assert_eq!(sim.reply(proc(0, 0)), Some(Reply::Failed(Failure::Timeout)));
    assert_eq!(sim.ask(proc(0, 0), fence("A", None)), None);
    assert_eq!(data(sim.ask(proc(0, 1), fence("b", None))), "ab");
    assert_eq!(data(sim.ask(proc(0, 1), fence("B", None))), "AB");
    assert_eq!(data(sim.reply(proc(0, 0))), "AB");
}

#[test]
fn direct_modex_names_each_way_that_it_can_fail() {
    let (mut sim, _) = started(1, 2, block(3, 2));
    let fetch = |world, rank, seconds: Option<u64>| Request::Fetch {
        proc: proc(world, rank),
        timeout: seconds.map(Duration::from_secs),
    };
    let failed = |failure| Some(Reply::Failed(failure));
    assert_eq!(sim.ask(proc(0, 5), fetch(0, 1, None)), Some(Reply::Value("data of 1".into())));
    assert_eq!(sim.ask(proc(0, 5), fetch(0, 6, None)), failed(Failure::BadRank));
    assert_eq!(sim.ask(proc(0, 5), fetch(9, 0, None)), failed(Failure::UnknownWorld));
    sim.post(proc(0, 4), fetch(0, 0, Some(2)));
    sim.post(proc(0, 5), fetch(0, 0, None));
    sim.wait(3);
    assert_eq!((sim.reply(proc(0, 4)), sim.reply(proc(0, 5))), (failed(Failure::Timeout), None));
    sim.kill_server(proc(0, 0));
    sim.settle();
    assert_eq!(sim.reply(proc(0, 5)), failed(Failure::Unreachable));
}

#[test]
fn steps_started_apart_share_names_until_the_publisher_ends() {
    let (mut sim, first) = started(3, 2, block(1, 1));
    let publish = Request::Publish {
        names: vec![("sea".into(), Value::Text("port".into()))],
        lifetime: Lifetime::Step,
    };
    let lookup = |wait_for| Request::Lookup {
        keys: vec!["sea".into()],
        wait_for,
        timeout: Some(Duration::from_secs(9)),
    };
    assert_eq!(sim.ask(proc(0, 0), publish.clone()), Some(Reply::Done));
    let second = sim.srun(block(1, 1));
    sim.init(second);
    assert!(
        matches!(sim.ask(proc(1, 0), lookup(0)), Some(Reply::Names(names)) if names[0].publisher == proc(0, 0))
    );
    assert_eq!(sim.ask(proc(1, 0), publish), Some(Reply::Failed(Failure::Duplicate)));
    sim.finish(first, 0);
    assert_eq!(sim.ask(proc(1, 0), lookup(0)), Some(Reply::Failed(Failure::NotFound)));
    assert_eq!(sim.ask(proc(1, 0), lookup(1)), None);
    sim.wait(10);
    assert_eq!(
        (sim.reply(proc(1, 0)), sim.is_running(second)),
        (Some(Reply::Failed(Failure::Timeout)), true)
    );
}

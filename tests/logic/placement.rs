//! Where spawned processes go.

use crate::seeded;
use proptest::prelude::*;
use slurm_brood::engine::placement::{Demand, Placement, Slots};
use slurm_brood::model::*;

/// Hosts n1, n2, ... with these slots and loads.
fn slots(hosts: &[(u32, u32)]) -> Slots {
    let host = |(index, &(slots, _)): (usize, &(u32, u32))| Host {
        name: format!("n{}", index + 1),
        slots,
        ..Host::default()
    };
    let mut slots = Slots::new(Allocation {
        hosts: hosts.iter().enumerate().map(host).collect(),
        most_per_host: 64,
    });
    hosts.iter().enumerate().for_each(|(index, &(_, load))| slots.take(index, load));
    slots
}

fn demand(sizes: &[u32], hosts: &str) -> Demand {
    Demand {
        sizes: sizes.into(),
        hosts: parse_hosts(hosts.as_bytes(), &|_| None).unwrap_or_default(),
        ..Demand::default()
    }
}

fn placement(counts: &[u32], hosts: &[usize]) -> Result<Placement, String> {
    Ok(Placement { counts: counts.into(), hosts: hosts.into(), is_first: false })
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn no_host_is_overfilled_while_another_has_room(
        hosts in prop::collection::vec((1_u32..6, 0_u32..8), 1..6), size in 1_u32..40, oversubscribe: bool
    ) {
        let free: u32 = hosts.iter().map(|(slots, load)| slots.saturating_sub(*load)).sum();
        let placed = slots(&hosts).place(&[demand(&[size], "")], 0, oversubscribe);
        prop_assert_eq!(placed.is_ok(), oversubscribe || size <= free);
        if let Ok(Placement { hosts: placed, .. }) = placed {
            prop_assert_eq!(placed.len(), size as usize);
            let added = |index| placed.iter().filter(|&&host| host == index).count() as u32;
            let used = hosts.iter().enumerate().map(|(index, (slots, load))| added(index).min(slots.saturating_sub(*load)));
            prop_assert_eq!(used.sum::<u32>(), size.min(free));
        }
    }
}

#[test]
fn oversubscription_goes_to_the_least_loaded_host_for_its_size() {
    assert_eq!(
        slots(&[(2, 4), (8, 8)]).place(&[demand(&[4], "")], 0, true),
        placement(&[4], &[1; 4])
    );
}

#[test]
fn counts_in_a_host_list_are_followed_round_and_round() {
    let placed =
        slots(&[(4, 0), (4, 0)]).place(&[demand(&[5], "N2.example.org:2,localhost")], 0, true);
    assert_eq!(placed, placement(&[5], &[1, 1, 0, 1, 1]));
}

#[test]
fn a_command_that_names_its_host_keeps_that_room() {
    let placed = slots(&[(2, 0), (2, 0)]).place(&[demand(&[2], ""), demand(&[2], "n1")], 0, false);
    assert_eq!(placed, placement(&[2, 2], &[1, 1, 0, 0]));
}

#[test]
fn a_soft_size_shrinks_only_without_oversubscription_and_leaves_room_for_the_rest() {
    let demands = [demand(&[2, 4, 6, 8], ""), demand(&[2], "")];
    let sizes = |over| slots(&[(4, 1), (4, 0)]).place(&demands, 0, over).unwrap().counts;
    assert_eq!((sizes(true), sizes(false)), (vec![8, 2], vec![4, 2]));
}

#[test]
fn an_unknown_host_and_an_impossible_size_are_named() {
    let refusal = |demand| slots(&[(4, 0), (4, 0)]).place(&[demand], 0, true).unwrap_err();
    assert!(
        refusal(demand(&[1], "n9"))
            .contains("host n9 is not in the job's allocation: name one of n1, n2")
    );
    assert!(refusal(demand(&[129], "")).contains("only 128 fit"));
}

#[test]
fn children_that_are_to_have_gpus_keep_off_a_host_without_any() {
    let mut slots = slots(&[(4, 0), (2, 0)]);
    let gpus = GpuRule::Each { count: 1, tasks: 1 };
    slots.set_needs(|_| TaskNeeds { gpus: gpus.clone(), ..TaskNeeds::default() });
    slots.ledger(1).gpu_pool = vec![0, 1];
    assert_eq!(slots.place(&[demand(&[3], "")], 0, true), placement(&[3], &[1; 3]));
    let refusal = slots.place(&[demand(&[2], "n1,n2")], 1, true).unwrap_err();
    assert!(refusal.contains("no GPUs on host n1"), "{refusal}");
}

//! Ids, layouts, and the text that users write.

use crate::seeded;
use proptest::prelude::*;
use slurm_brood::model::*;
use std::time::Duration;

/// Reads a process mapping as MPICH does, repeating it as needed.
fn read_mapping(text: &str, size: usize) -> Vec<u32> {
    let numbers: Vec<u32> =
        text.split(|c: char| !c.is_ascii_digit()).filter_map(|n| n.parse().ok()).collect();
    let blocks = numbers
        .chunks(3)
        .flat_map(|b| (b[0]..b[0] + b[1]).flat_map(|node| vec![node; b[2] as usize]));
    blocks.cycle().take(size).collect()
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn a_namespace_names_its_step_and_suits_open_mpi(job: u32, number: u32, fork in prop_oneof![Just(0), any::<u32>()]) {
        let id = WorldId { job, number, fork };
        let name = id.namespace();
        prop_assert_eq!(WorldId::from_namespace(name.as_bytes()), Some(id));
        prop_assert!((1..32768).contains(&name.split_once('@').unwrap().1.parse::<u32>().unwrap()));
    }

    #[test]
    fn a_layout_gives_back_any_names_and_ranks(
        names in prop::collection::vec("(n|gpu-|)[0-9]{0,3}x?|n0?9|n10", 1..9), picks in prop::collection::vec(0_u32..99, 1..40)
    ) {
        let nodes: Vec<_> = picks.iter().map(|pick| pick % names.len() as u32).collect();
        let layout = Layout::new(&names, &nodes);
        prop_assert_eq!(layout.names().collect::<Vec<_>>(), names);
        prop_assert_eq!(&(0..).map_while(|rank| layout.node_of(rank)).collect::<Vec<_>>(), &nodes);
        for node in 0..layout.nodes() {
            prop_assert!(layout.ranks_on(node).eq((0..layout.size()).filter(|&rank| nodes[rank as usize] == node)));
        }
        prop_assert_eq!(read_mapping(&layout.process_mapping(673).unwrap(), nodes.len()), nodes);
    }
}

#[test]
fn a_long_mapping_is_cut_to_its_period_or_else_withheld() {
    let names = crate::sim::hosts(10);
    let mut cyclic: Vec<_> = (0..1995).map(|rank| rank % 10).collect();
    assert_eq!(Layout::new(&names, &cyclic).process_mapping(673).unwrap(), "(vector,(0,10,1))");
    cyclic[1500] = 3;
    assert_eq!(Layout::new(&names, &cyclic).process_mapping(673), None);
}

#[test]
fn soft_sizes_follow_the_standard() {
    assert_eq!(soft_sizes(b"2:10:2,7", 9), Ok(vec![2, 4, 6, 7, 8]));
    assert_eq!(soft_sizes(b"10:-5:-3, 0:2", 20), Ok(vec![1, 2, 4, 7, 10]));
    assert!(soft_sizes(b"5:9", 4).unwrap_err().contains("allows no size"));
    assert!(soft_sizes(b"1:x", 4).unwrap_err().contains("soft=1:x"));
}

#[test]
fn host_files_are_read_as_people_save_them() {
    let read = |text: &str| {
        let show = |host: HostSlots| format!("{}:{}", host.name, host.count.unwrap_or(0));
        parse_hosts(text.as_bytes(), &slurm_brood::model::expand_range)
            .map(|hosts| hosts.into_iter().map(show).collect::<Vec<_>>().join(" "))
    };
    let saved = "\u{feff}# mine\r\n\r\nn1:2 # two\r\n n2 Slots = 3 max_slots=8\r\nn[3,4]:1, n5\r\n";
    assert_eq!(read(saved).unwrap(), "n1:2 n2:3 n3:1 n4:1 n5:0");
    assert!(read("n1\nn2:many\n").unwrap_err().starts_with("line 2: `n2:many`"));
    assert_eq!(read("r_[2,1]n[09-10]x").unwrap(), "r_2n09x:0 r_2n10x:0 r_1n09x:0 r_1n10x:0");
    for bad in ["n[1-", "n[2-1]", "n1]", "n[]", "n[a]", "n]1[2]"] {
        assert!(read(bad).unwrap_err().contains("not a host range"), "{bad}");
    }
    assert!(read("n\u{0}1\u{0}").unwrap_err().contains("UTF-8"));
    assert!(read("# nothing\n").unwrap_err().contains("no host"));
}

#[test]
fn variables_override_the_file_and_a_bad_value_is_named() {
    let mut settings = Settings::default();
    let saved = "\u{feff}# site\r\nFANOUT = 4 oversubscribe=No\r\nPmixLibrary=\"/a b/#1.so\" # ours\r\nSpawnTimeout=1.5\r\n";
    settings.read_file(saved.as_bytes()).unwrap();
    settings.read_variables(|name| (name == "BROOD_FANOUT").then(|| "8".into())).unwrap();
    let (spawn_timeout, pmix_library) = (Duration::from_millis(1500), Some("/a b/#1.so".into()));
    assert_eq!(
        settings,
        Settings {
            fanout: 8,
            oversubscribe: Oversubscribe::No,
            spawn_timeout,
            pmix_library,
            ..Settings::default()
        }
    );

    assert!(settings.read_file(b"\nFanout=1").unwrap_err().starts_with("2: Fanout=1 is not valid"));
    assert!(settings.read_file(b"Fanot=3").unwrap_err().contains("unknown setting `Fanot`"));
    let bad =
        settings.read_variables(|name| (name == "BROOD_OVERSUBSCRIBE").then(|| "maybe".into()));
    assert!(bad.unwrap_err().starts_with("BROOD_OVERSUBSCRIBE=maybe"));
}

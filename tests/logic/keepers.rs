//! The fork launcher's decisions, and how output is cut and sent.

use super::seeded;
use proptest::prelude::*;
use slurm_brood::engine::forks::{Action, Event, Forks, Wanted};
use slurm_brood::engine::launch::{LaunchEnd, Report, SpawnId, Stop};
use slurm_brood::model::output::{Destination, Lines, OutputRules, Stream, Target};
use slurm_brood::model::{Exit, Key, Layout, Pmi, Proc, Settings, WorldId};
use slurm_brood::wire::keeper::{FromKeeper, Hello, Part, ToKeeper};
use slurm_brood::wire::link::{LinkEnd, LinkId};
use slurm_brood::wire::local::{HubContact, Origin};
use std::time::Duration;

fn world(spawn: SpawnId) -> WorldId {
    WorldId { job: 7, number: 0, fork: spawn as u32 }
}

/// A world with one rank on each of these nodes.
fn start(spawn: SpawnId, nodes: &[u64]) -> Event {
    let hosts: Vec<_> = nodes.iter().map(|node| format!("n{node}")).collect();
    let (key, pmi, origin) = (Key([0; 32]), Pmi::Port, Origin::Keeper);
    let part = Part {
        contact: HubContact { world: world(spawn), port: 1, key, spawned: true, pmi, origin },
        layout: Layout::of_hosts(&hosts),
        node: 0,
        has_parent: spawn > 0,
        by_shell: false,
        environment: Vec::new(),
        output: OutputRules::default(),
        grace: Settings::default().grace,
    };
    Event::Start(Box::new(Wanted { spawn, component: None, part }))
}

/// The keeper of node N has link N.
fn hello(node: u64) -> Event {
    let (host, step) = (format!("n{node}"), Some((1, "n[1-3]".into())));
    let hello = Hello { start: 1, host, step, ..Hello::default() };
    Event::Message(LinkId(node), FromKeeper::Hello(hello))
}

fn ended(spawn: SpawnId, node: u64, failed: &[(u32, Exit)]) -> Event {
    Event::Message(LinkId(node), FromKeeper::Ended(world(spawn), failed.into()))
}

fn lost(node: u64) -> Event {
    Event::Closed(LinkId(node), LinkEnd::Closed(String::new()))
}

/// What follows from some events, in short.
fn after(keepers: &mut Forks, seconds: u64, events: Vec<Event>) -> Vec<String> {
    keepers.advance(Duration::from_secs(seconds), events);
    let describe = |action| match action {
        Action::Launch { hosts, .. } => format!("launch {}", hosts.unwrap_or_default().join(",")),
        Action::Send(LinkId(node), ToKeeper::Start(_)) => format!("start on n{node}"),
        Action::Send(LinkId(node), ToKeeper::Kill(_)) => format!("kill on n{node}"),
        Action::Report(Report::Created { spawn, .. }) => format!("created {spawn}"),
        Action::Report(Report::Ended { spawn, end }) => {
            format!("ended {spawn} {}: {}", end.exit.status(), end.complaints)
        }
        Action::Report(Report::KeeperLost { host, .. }) => format!("lost {host}"),
        Action::FeedInput(..) => "input".into(),
        other => format!("{other:?}"),
    };
    std::iter::from_fn(|| keepers.next_action()).map(describe).collect()
}

/// With spawn 1 running on two nodes.
fn running() -> Forks {
    let mut keepers = Forks::default();
    assert_eq!(after(&mut keepers, 0, vec![start(1, &[1, 2])]), ["launch "]);
    assert!(after(&mut keepers, 0, vec![hello(1)]).is_empty());
    assert_eq!(after(&mut keepers, 0, vec![hello(2)]), ["created 1", "start on n1", "start on n2"]);
    keepers
}

#[test]
fn a_world_ends_with_its_last_part_and_its_highest_status() {
    let mut keepers = running();
    assert!(after(&mut keepers, 0, vec![ended(1, 2, &[(1, Exit::Signal(11))])]).is_empty());
    let lines = "step 7.0.1: rank 1 was killed by signal 11\n\
                 step 7.0.1: rank 0 exited with status 3\n";
    let last = vec![ended(1, 1, &[(0, Exit::Code(3))])];
    assert_eq!(after(&mut keepers, 0, last), [format!("ended 1 139: {lines}")]);
}

#[test]
fn a_world_that_has_lost_a_keeper_has_not_succeeded_and_only_its_node_gets_another() {
    let mut keepers = running();
    assert_eq!(after(&mut keepers, 0, vec![lost(2)]), ["lost n2"]);
    let next = vec![ended(1, 1, &[]), start(2, &[1, 2, 3])];
    assert_eq!(after(&mut keepers, 9, next), ["ended 1 137: ", "launch n2"]);
    assert_eq!(keepers.unswept().worlds, [world(1)].into());
}

#[test]
fn a_world_that_its_keepers_do_not_end_is_given_up_once() {
    let mut keepers = running();
    after(&mut keepers, 0, vec![Event::Cancel(world(1)), ended(1, 1, &[])]);
    assert!(after(&mut keepers, 5, Vec::new()) == ["ended 1 137: "]);
    assert!(after(&mut keepers, 20, vec![ended(1, 2, &[])]).is_empty());
    assert_eq!(keepers.next_deadline(), None);
}

#[test]
fn a_keeper_that_never_comes_fails_only_the_spawns_that_need_it() {
    let mut keepers = Forks::default();
    after(&mut keepers, 0, vec![start(1, &[2]), start(2, &[3])]);
    let end = LaunchEnd { exit: Exit::Unknown, complaints: "no file".into() };
    let exited = Event::Exited { start: 1, hosts: Some(vec!["n3".into()]), end };
    let refusal = "ended 2 0: cannot start the keepers: no file";
    assert_eq!(after(&mut keepers, 0, vec![hello(1), exited]), [refusal]);
    assert_eq!(after(&mut keepers, 0, vec![hello(2)]), ["created 1", "start on n2"]);
}

#[test]
fn a_start_that_no_spawn_waits_for_is_withdrawn() {
    let mut keepers = Forks::default();
    after(&mut keepers, 0, vec![start(1, &[1])]);
    let stopped = after(&mut keepers, 0, vec![Event::Stop(1, Stop::Terminate)]);
    assert_eq!(stopped, ["ended 1 0: ", "Withdraw(1)"]);
    assert_eq!(after(&mut keepers, 0, vec![start(1, &[1])]), ["launch "]);
}

#[test]
fn the_first_world_starts_on_each_node_as_its_keeper_comes() {
    let mut keepers = Forks::default();
    after(&mut keepers, 0, vec![Event::Gather { component: None, all: false }, hello(2)]);
    assert_eq!(after(&mut keepers, 0, vec![start(0, &[1, 2])]), ["created 0", "start on n2"]);
    assert_eq!(after(&mut keepers, 0, vec![ended(0, 2, &[]), hello(1)]), ["start on n1", "input"]);
    assert_eq!(after(&mut keepers, 0, vec![ended(0, 1, &[])]), ["ended 0 0: "]);
}

#[test]
fn a_file_pattern_is_read_as_slurm_does() {
    let sink = |pattern: &'static str| {
        let rules = OutputRules { stdout: Some(pattern.into()), ..OutputRules::default() };
        let variable = |name: &str| (name == "SLURMD_NODENAME").then(|| "n2".into());
        rules.destination(Stream::Stderr, Proc { world: world(4), rank: 3 }, &variable)
    };
    let here = |name: &'static str| Destination::Launcher(Target::File(name.into()));
    assert_eq!(sink("%N/%3t.%%.%q%"), Destination::File("n2/003.%.%q%".into()));
    assert_eq!([sink("%J-%s-%2j"), sink(r"a\%t")], [here("7.0.4-0.4-07"), here("a%t")]);
    assert_eq!([sink("none"), sink("2")], [(); 2].map(|()| Destination::File("/dev/null".into())));
    assert_eq!(sink("3"), Destination::Launcher(Target::Standard(Stream::Stderr)));
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn lines_come_whole_and_labelled_however_the_stream_is_cut(
        pieces in prop::collection::vec("[ab\n]{0,6}", 0..9)
    ) {
        let (mut lines, mut out) = (Lines::new("> ".into()), Vec::new());
        for piece in &pieces {
            let text = lines.push(piece.as_bytes());
            prop_assert!(text.last().is_none_or(|&last| last == b'\n'));
            out.extend(text);
        }
        out.extend(lines.finish());
        let expected: String = pieces.concat().lines().map(|line| format!("> {line}\n")).collect();
        prop_assert_eq!(String::from_utf8(out).unwrap(), expected);
    }
}

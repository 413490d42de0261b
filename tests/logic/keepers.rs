//! The fork launcher's decisions.

use slurm_brood::engine::forks::{Action, Event, Forks, Wanted};
use slurm_brood::engine::launch::{LaunchEnd, Report, SpawnId, Stop};
use slurm_brood::model::output::OutputRules;
use slurm_brood::model::{Exit, Key, Layout, Pmi, Settings, WorldId};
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
        contact: HubContact {
            world: world(spawn),
            port: 1,
            key,
            spawned: true,
            needs_topology: false,
            pmi,
            origin,
        },
        layout: Layout::of_hosts(&hosts),
        node: 0,
        has_parent: spawn > 0,
        by_shell: false,
        commands: 0,
        environment: Vec::new(),
        output: OutputRules::default(),
        grace: Settings::default().grace,
    };
    Event::Start(Box::new(Wanted {
        spawn,
        components: Default::default(),
        variables: Default::default(),
        part,
    }))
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
    after(&mut keepers, 0, vec![Event::Gather { components: vec![None], all: false }, hello(2)]);
    assert_eq!(after(&mut keepers, 0, vec![start(0, &[1, 2])]), ["created 0", "start on n2"]);
    assert_eq!(after(&mut keepers, 0, vec![ended(0, 2, &[]), hello(1)]), ["start on n1", "input"]);
    assert_eq!(after(&mut keepers, 0, vec![ended(0, 1, &[])]), ["ended 0 0: "]);
}

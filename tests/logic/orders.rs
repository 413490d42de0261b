//! The state machine of signal, suspend, resume and terminate, and what `ps` and `wait` are told.

use crate::sim::*;
use crate::spawns::status;
use slurm_brood::model::*;
use slurm_brood::wire::control::{Answer, Query, State, Verb};

fn family() -> Sim {
    let mut sim = Sim::default();
    let parent = sim.srun(block(2, 1));
    sim.init(parent);
    sim.spawn(proc(0, 0), 1);
    sim
}

fn order(sim: &mut Sim, world: u32, verb: Verb) -> Option<Answer> {
    sim.query(Query::Control(step(world), verb))
}

#[test]
fn every_verb_in_every_state_does_what_the_table_says() {
    use State::{Running, Suspended};
    let table = [
        (Running, Verb::Signal(10), Ok(Some(Running))),
        (Running, Verb::Suspend, Ok(Some(Suspended))),
        (Running, Verb::Resume, Err("not suspended")),
        (Running, Verb::Terminate, Ok(None)),
        (Running, Verb::Signal(9), Ok(None)),
        (Suspended, Verb::Signal(10), Err("only KILL")),
        (Suspended, Verb::Suspend, Err("already suspended")),
        (Suspended, Verb::Resume, Ok(Some(Running))),
        (Suspended, Verb::Terminate, Ok(None)),
        (Suspended, Verb::Signal(9), Ok(None)),
    ];
    for (from, verb, outcome) in table {
        let mut sim = family();
        if from == Suspended {
            order(&mut sim, 0, Verb::Suspend);
        }
        let answer = order(&mut sim, 0, verb);
        match outcome {
            Ok(_) => assert_eq!(answer, Some(Answer::Done), "{verb:?}"),
            Err(part) => assert!(
                matches!(answer, Some(Answer::Refused(why)) if why.contains(part)),
                "{verb:?}"
            ),
        }
        match outcome.unwrap_or(Some(from)) {
            Some(state) => assert!(status(&mut sim).steps.iter().all(|step| step.state == state)),
            None => assert_eq!(sim.verdicts.len(), 1),
        }
        assert_eq!(sim.said, Vec::<String>::new());
    }
}

#[test]
fn a_step_that_has_ended_is_unknown_to_every_verb() {
    let mut sim = family();
    sim.finish(step(1), 0);
    for verb in [Verb::Signal(10), Verb::Suspend, Verb::Resume, Verb::Terminate] {
        assert_eq!(order(&mut sim, 1, verb), Some(Answer::Unknown));
    }
}

#[test]
fn a_spawn_in_flight_gets_the_order_once_and_a_later_one_is_held() {
    let mut sim = family();
    sim.slurm.stalls = true;
    sim.ask(proc(0, 0), spawn_of("child", 1));
    assert_eq!(order(&mut sim, 0, Verb::Suspend), None);
    sim.ask(proc(0, 1), spawn_of("child", 1));
    sim.unstall();
    assert_eq!(sim.answers.pop(), Some(Answer::Done));
    let suspended = sim.signals.iter().filter(|(_, signal)| *signal == libc::SIGTSTP);
    let mut worlds: Vec<_> = suspended.map(|(node, _)| node.world.number).collect();
    worlds.sort_unstable();
    assert_eq!(worlds, [0, 0, 1, 2]);

    sim.wait(10_000);
    assert_eq!((sim.reply(proc(0, 1)), sim.slurm.launches.len()), (None, 2));
    order(&mut sim, 0, Verb::Resume);
    assert!(matches!(sim.reply(proc(0, 1)), Some(Reply::Spawned { .. })));
}

#[test]
fn suspended_time_counts_against_no_deadline() {
    let by_brood =
        |sim: &mut Sim, on| _ = order(sim, 0, if on { Verb::Suspend } else { Verb::Resume });
    let by_slurm = |sim: &mut Sim, on| sim.suspend_job(on);
    for suspend in [by_brood as fn(&mut Sim, bool), by_slurm] {
        let mut sim = family();
        sim.post(proc(0, 1), Request::Fetch { proc: proc(0, 0), timeout: None });
        sim.wait(50);
        suspend(&mut sim, true);
        sim.wait(10_000);
        suspend(&mut sim, false);
        sim.wait(9);
        assert_eq!(sim.reply(proc(0, 1)), None);
        sim.wait(2);
        assert_eq!(sim.reply(proc(0, 1)), Some(Reply::Failed(Failure::Timeout)));
    }
}

#[test]
fn the_status_says_which_ranks_a_fence_waits_for_and_how_long() {
    let mut sim = Sim::default();
    let world = sim.srun(block(3, 2));
    sim.init(world);
    [0, 1, 4].into_iter().for_each(|rank| sim.post(proc(0, rank), BARRIER));
    sim.wait(42);
    let wait = status(&mut sim).steps.remove(0).waits.remove(0);
    assert_eq!((wait.missing, wait.age.as_secs()), (vec![(world, vec![2, 3, 5])], 42));
}

#[test]
fn a_wait_misses_no_child_that_is_about_to_start_and_skips_its_own_step() {
    let mut sim = family();
    sim.slurm.stalls = true;
    sim.ask(proc(0, 0), spawn_of("child", 1));
    assert_eq!(sim.query(Query::Wait { step: None, except: Some(step(0)) }), None);
    sim.finish(step(1), 0);
    sim.unstall();
    sim.replies.clear();
    assert_eq!(sim.answers, []);
    sim.init(step(2));
    sim.finish(step(2), 0);
    assert_eq!(sim.answers, [Answer::Done]);
}

#[test]
fn stacks_are_merged_across_nodes_and_a_silent_node_is_named_in_time() {
    let mut sim = Sim::default();
    let world = sim.srun(block(4, 2));
    sim.init(world);
    sim.stop(sim.server(proc(0, 2)));
    assert_eq!(sim.query(Query::Stacks { step: None, all: false }), None);
    sim.wait(10);
    let Some(Answer::Stacks(groups)) = sim.answers.pop() else { panic!("no answer") };
    let lines = [
        format!("{world} ranks 2-3 (n2)"),
        "  [not read: its node did not answer within 10 s]".into(),
        format!("{world} ranks 0-1,4-7"),
        "  [runs]".into(),
    ];
    assert_eq!(stacks::text(&groups).lines().collect::<Vec<_>>(), lines);
}

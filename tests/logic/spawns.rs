//! Every spawn gets one answer, and leaves nothing behind.

use crate::seeded;
use crate::sim::*;
use proptest::prelude::*;
use slurm_brood::engine::hub::FinalStatus;
use slurm_brood::model::*;
use slurm_brood::wire::control::{Answer, Query, Status};

const NOT_SPAWNED: Option<Reply> = Some(Reply::Failed(Failure::NotSpawned));

fn parent(mut sim: Sim) -> Sim {
    let world = sim.srun(block(2, 2));
    sim.init(world);
    sim
}

pub fn status(sim: &mut Sim) -> Status {
    let Some(Answer::Status(status)) = sim.query(Query::Status) else { panic!("no status") };
    status
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn spawns_at_the_same_time_each_get_their_own_answer(seed: u64) {
        let mut sim = parent(Sim::shuffled(seed));
        let programs = ["child", "missing", "child", "child"];
        (0..4).for_each(|rank| sim.post(proc(0, rank), spawn_of(programs[rank as usize], 1 + i64::from(rank))));
        sim.settle();
        prop_assert_eq!(sim.reply(proc(0, 1)), NOT_SPAWNED);
        for rank in [0, 2, 3] {
            let Some(Reply::Spawned { world, .. }) = sim.reply(proc(0, rank)) else { panic!("{:?}", sim.said) };
            prop_assert_eq!(sim.size(world), 1 + rank);
            sim.init(world);
            let get = Request::Get { world: "".into(), key: "PARENT_ROOT_PORT_NAME".into() };
            prop_assert_eq!(sim.ask(Proc { world, rank: 0 }, get), Some(Reply::Value("port".into())));
            sim.finish(world, 0);
        }
        sim.finish(step(0), 0);
        sim.said_once("cannot spawn missing: no such program");
        prop_assert_eq!((sim.replies.len(), sim.verdicts[&0]), (0, FinalStatus::Own));
    }
}

#[test]
fn slots_and_records_come_back_after_each_of_many_spawns() {
    let mut sim = Sim::default();
    sim.settings.oversubscribe = Oversubscribe::No;
    let mut sim = parent(sim);
    let before = status(&mut sim);
    for _ in 0..200 {
        let child = sim.spawn(proc(0, 0), 4);
        sim.finish(child, 0);
    }
    assert_eq!((status(&mut sim), sim.next_deadline()), (before, None));
    sim.post(proc(0, 0), spawn_of("child", 5));
    sim.wait(3);
    assert_eq!(sim.reply(proc(0, 0)), NOT_SPAWNED);
    sim.said_once("BROOD_OVERSUBSCRIBE");
}

/// A family that fills its slots and outlives its dead. The second node of its parent is stopped.
fn full_family(oversubscribe: bool) -> (Sim, Actor) {
    let mut sim = Sim::default();
    (sim.settings.oversubscribe, sim.settings.on_failure) =
        (oversubscribe.into(), OnFailure::Continue);
    let mut sim = parent(sim);
    sim.spawn(proc(0, 0), 4);
    let server = sim.server(proc(0, 3));
    sim.stop(server);
    (sim, server)
}

#[test]
fn a_substitute_gets_the_slot_of_a_rank_whose_death_is_reported_late() {
    for oversubscribe in [false, true] {
        let (mut sim, server) = full_family(oversubscribe);
        sim.exit(proc(0, 3), Exit::Signal(9));
        assert_eq!(sim.ask(proc(0, 0), spawn_of("child", 1)), None);
        sim.resume(server);
        sim.settle();
        assert!(matches!(sim.reply(proc(0, 0)), Some(Reply::Spawned { .. })), "{:?}", sim.said);
        assert_eq!(sim.slurm.launches[1], ["n2"]);
    }
}

#[test]
fn a_spawn_beyond_the_slots_waits_only_briefly_for_a_node_that_does_not_answer() {
    let (mut sim, _) = full_family(true);
    sim.post(proc(0, 0), spawn_of("child", 1));
    sim.wait(3);
    assert!(matches!(sim.reply(proc(0, 0)), Some(Reply::Spawned { .. })), "{:?}", sim.said);
}

#[test]
fn a_spawn_fails_at_its_deadline_whichever_stage_it_is_in() {
    for (stalls, stage) in [(true, "did not create its step"), (false, "did not start")] {
        let mut sim = parent(Sim::default());
        let before = status(&mut sim).hosts;
        sim.slurm.stalls = stalls;
        assert_eq!(sim.ask(proc(0, 0), spawn_of("slow", 2)), None);
        sim.wait(119);
        assert_eq!(sim.reply(proc(0, 0)), None);
        sim.wait(10);
        assert_eq!(sim.reply(proc(0, 0)), NOT_SPAWNED);
        sim.said_once(stage);
        assert_eq!(status(&mut sim).hosts, before);
        sim.finish(step(0), 0);
        assert_eq!(sim.verdicts[&0], FinalStatus::Own);
    }
}

#[test]
fn a_child_whose_step_comes_after_its_parent_has_died_is_killed() {
    let mut sim = parent(Sim::default());
    sim.slurm.stalls = true;
    sim.ask(proc(0, 0), spawn_of("child", 2));
    sim.exit(proc(0, 3), Exit::Code(4));
    sim.wait(1);
    assert!(sim.verdicts.is_empty());
    sim.unstall();
    assert_eq!((sim.child_sruns(), sim.verdicts[&0]), (0, FinalStatus::Override(4)));
}

#[test]
fn a_child_that_ends_before_mpi_init_does_not_leave_its_parent_waiting() {
    let mut sim = parent(Sim::default());
    sim.ask(proc(0, 0), spawn_of("child", 1));
    sim.exit(proc(1, 0), Exit::Code(0));
    sim.said_once("before MPI_Init");
    assert_eq!(sim.verdicts[&0], FinalStatus::Override(1));
}

#[test]
fn the_family_waits_for_a_child_that_outlives_its_parent() {
    let mut sim = parent(Sim::default());
    let child = sim.spawn(proc(0, 0), 2);
    sim.finish(step(0), 0);
    sim.wait(1_000_000);
    assert!(sim.verdicts.is_empty());
    sim.finish(child, 7);
    assert_eq!((&sim.said, sim.verdicts[&0]), (&vec![], FinalStatus::Override(7)));
}

//! Whatever goes wrong, the family ends, with one line and the right status.

use crate::seeded;
use crate::sim::*;
use proptest::prelude::*;
use slurm_brood::engine::hub::FinalStatus;
use slurm_brood::model::*;

/// A parent on three nodes, its child and its grandchild.
fn three_generations(seed: u64) -> Sim {
    let mut sim = Sim::shuffled(seed);
    sim.settings.fanout = 2;
    let parent = sim.srun(block(3, 2));
    sim.init(parent);
    sim.spawn(proc(0, 0), 3);
    sim.spawn(proc(1, 2), 2);
    sim
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn a_crash_in_any_generation_ends_all_three(seed: u64, world in 0_u32..3, exit in prop::sample::select(
        vec![(Exit::Signal(11), 139), (Exit::Signal(9), 137), (Exit::Code(3), 3), (Exit::Code(0), 1), (Exit::Unknown, 1)]
    )) {
        let mut sim = three_generations(seed);
        sim.exit(proc(world, 1), exit.0);
        sim.wait(3);
        sim.said_once(&format!("rank 1 of step 7.{world}"));
        prop_assert_eq!(sim.verdicts.get(&0), Some(&FinalStatus::Override(exit.1)));
    }

    #[test]
    fn a_death_is_named_though_a_peers_reaction_is_heard_of_first(
        seed: u64, world in 0_u32..3, aborts: bool, old_kernel: bool,
        exit in prop::sample::select(vec![Exit::Signal(9), Exit::Signal(11), Exit::OutOfMemory]),
    ) {
        let mut sim = three_generations(seed);
        sim.old_kernel = old_kernel;
        let (dead, peer) = (proc(world, 1), proc(0, 5));
        let server = sim.server(dead);
        sim.stop(server);
        sim.exit(dead, exit);
        if aborts {
            sim.ask(peer, Request::Abort { code: Some(14), message: "".into() });
        } else {
            sim.exit(peer, Exit::Code(14));
        }
        sim.resume(server);
        sim.wait(3);
        sim.said_once(&format!("rank 1 of step 7.{world}"));
        sim.said_once(&exit.to_string());
        let may_be_effect = exit == Exit::Signal(11);
        prop_assert_eq!(sim.said[0].contains("14; also, "), may_be_effect);
        let status = if may_be_effect { 14 } else { 137 };
        prop_assert_eq!(sim.verdicts.get(&0), Some(&FinalStatus::Override(status)));
    }

    #[test]
    fn the_line_for_an_abort_names_no_rank_that_it_killed_and_waits_for_no_stopped_node(seed: u64, stopped: bool) {
        let mut sim = three_generations(seed);
        if stopped {
            sim.stop(sim.server(proc(1, 0)));
        }
        sim.ask(proc(0, 5), Request::Abort { code: Some(42), message: "".into() });
        sim.wait(stopped.into());
        prop_assert_eq!(sim.said, ["rank 5 of step 7.0 on n3 aborted with code 42"]);
    }

    /// Forked worlds all end when their keepers' step is cancelled, and are heard of in any order.
    #[test]
    fn worlds_that_are_cancelled_together_give_the_status_of_a_cancel(seed: u64, late in 1_u32..3) {
        let mut sim = three_generations(seed);
        sim.kill_server(proc(late, 0));
        sim.settle();
        sim.cancel(step(late - 1));
        sim.wait(3);
        prop_assert!(matches!(sim.verdicts[&0], FinalStatus::Override(137) | FinalStatus::Fallback(137)));
        sim.said_once(&format!("step 7.{} was cancelled", late - 1));
    }

    #[test]
    fn a_cancelled_step_is_reported_once(seed: u64, world in 0_u32..3) {
        let mut sim = three_generations(seed);
        sim.cancel(step(world));
        sim.wait(3);
        sim.said_once(&format!("step 7.{world} was cancelled"));
        prop_assert!(matches!(sim.verdicts[&0], FinalStatus::Override(137) | FinalStatus::Fallback(137)));
    }

    #[test]
    fn the_end_of_the_job_is_reported_once_and_left_to_slurm(seed: u64) {
        let mut sim = three_generations(seed);
        sim.slurm.ending = Some("reached its time limit".into());
        sim.exit(proc(1, 0), Exit::Signal(15));
        sim.wait(30);
        prop_assert!((0..3).all(|world| sim.is_running(step(world))));
        (0..3).for_each(|world| sim.cancel(step(world)));
        sim.wait(3);
        sim.said_once("job 7 reached its time limit");
        prop_assert_eq!(sim.verdicts.len(), 1);
    }

    #[test]
    fn a_dead_server_fails_the_family(seed: u64, world in 0_u32..3) {
        let mut sim = three_generations(seed);
        sim.kill_server(proc(world, 0));
        sim.wait(3);
        sim.said_once(&format!("node server of step 7.{world}"));
        prop_assert_eq!(sim.verdicts.get(&0), Some(&FinalStatus::Override(1)));
    }

    #[test]
    fn a_rank_that_never_joins_is_named_whether_or_not_a_fence_shows_the_wait(seed: u64, gone in 0_u32..5, offset in 1_u32..5, fenced: bool) {
        let mut sim = Sim::shuffled(seed);
        sim.settings.fanout = 2;
        sim.srun(block(5, 1));
        let waiter = proc(0, (gone + offset) % 5);
        sim.ask(waiter, Request::Init(Protocol::Pmi1));
        if fenced {
            sim.post(waiter, BARRIER);
            sim.wait(10_000);
        }
        sim.exit(proc(0, gone), Exit::Code(0));
        sim.wait(if fenced { 1 } else { 3 });
        sim.said_once(&format!("rank {gone} of"));
        prop_assert_eq!(sim.verdicts.get(&0), Some(&FinalStatus::Override(1)));
    }

    #[test]
    fn ranks_that_leave_a_last_fence_at_different_times_are_no_failure(seed: u64) {
        let mut sim = Sim::shuffled(seed);
        sim.settings.fanout = 2;
        let world = sim.srun(block(6, 1));
        sim.init(world);
        sim.all(world, &BARRIER);
        for rank in 0..6 {
            sim.ask(proc(0, rank), Request::Finalize);
            sim.exit(proc(0, rank), Exit::Code(0));
            sim.wait(10);
        }
        prop_assert_eq!((&sim.said, sim.verdicts[&0]), (&vec![], FinalStatus::Own));
    }
}

#[test]
fn an_abort_sets_the_status_even_if_a_server_is_lost_after_it() {
    let mut sim = three_generations(1);
    sim.post(proc(2, 0), Request::Abort { code: Some(42), message: "bad\nnews".into() });
    sim.kill_server(proc(2, 0));
    sim.wait(6);
    sim.said_once("aborted with code 42: bad\\nnews");
    assert_eq!(sim.verdicts[&0], FinalStatus::Override(42));
}

#[test]
fn a_world_that_has_disconnected_runs_on_and_gives_its_status() {
    let mut sim = three_generations(1);
    sim.ask(proc(1, 0), Request::Attach { world: step(0).namespace().into(), connect: false });
    sim.exit(proc(2, 0), Exit::Code(5));
    sim.wait(100);
    assert_eq!([0, 1, 2].map(|world| sim.is_running(step(world))), [true, false, false]);
    sim.finish(step(0), 9);
    assert_eq!(sim.verdicts[&0], FinalStatus::Override(5));
}

#[test]
fn a_step_that_speaks_no_protocol_is_left_alone() {
    let mut sim = Sim::default();
    let world = sim.srun(block(3, 1));
    sim.exit(proc(0, 0), Exit::Signal(11));
    sim.kill_server(proc(0, 1));
    sim.wait(10_000);
    assert!(sim.is_running(world));
    sim.cancel(world);
    sim.wait(3);
    assert_eq!((&sim.said, sim.verdicts[&0]), (&vec![], FinalStatus::Own));
}

#[test]
fn ranks_that_all_exit_without_finalizing_are_no_failure() {
    let mut sim = Sim::default();
    let world = sim.srun(block(2, 2));
    sim.init(world);
    (0..4).for_each(|rank| sim.exit(proc(0, rank), Exit::Code(0)));
    assert_eq!((&sim.said, sim.verdicts[&0]), (&vec![], FinalStatus::Own));
}

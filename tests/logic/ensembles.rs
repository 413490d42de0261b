//! Many runs in one job of two nodes with four slots each.

use crate::seeded;
use crate::sim::*;
use proptest::prelude::*;
use slurm_brood::engine::hub::FinalStatus;
use slurm_brood::model::*;

fn job(mut sim: Sim, rule: Oversubscribe) -> Sim {
    sim.settings.oversubscribe = rule;
    sim.allocate(2);
    sim
}

fn run(sim: &mut Sim, processes: u32) -> WorldId {
    let id = sim.begin_run(processes, None);
    sim.settle();
    id
}

fn end(sim: &mut Sim, world: WorldId) {
    (0..sim.size(world)).for_each(|rank| sim.exit(Proc { world, rank }, Exit::Code(0)));
}

fn loads(sim: &Sim) -> Vec<u32> {
    sim.load().into_values().collect()
}

#[test]
fn small_runs_stay_on_one_node_and_share_a_full_job_evenly() {
    let mut sim = job(Sim::default(), Oversubscribe::Yes);
    (0..6).for_each(|_| _ = run(&mut sim, 4));
    assert_eq!((loads(&sim), &sim.said), (vec![12, 12], &vec![]));
    assert!(sim.slurm.launches[..2].iter().all(|hosts| hosts.iter().all(|host| *host == hosts[0])));
}

#[test]
fn a_run_avoids_a_step_that_was_there_before_the_pool() {
    let mut sim = job(Sim::default(), Oversubscribe::Yes);
    sim.srun(block(1, 4));
    run(&mut sim, 4);
    assert_eq!(loads(&sim), [4, 4]);
}

#[test]
fn runs_that_end_together_do_not_scatter_the_next_but_a_straggler_holds_only_its_own_slot() {
    let mut sim = job(Sim::default(), Oversubscribe::Wait);
    let [a, b, _, last] = [4, 4, 4, 3].map(|processes| run(&mut sim, processes));
    for rank in 0..3 {
        [a, b].into_iter().for_each(|world| sim.exit(Proc { world, rank }, Exit::Code(0)));
    }
    sim.exit(Proc { world: a, rank: 3 }, Exit::Code(0));
    assert_eq!((loads(&sim), sim.is_step(last)), (vec![4, 1], false));
    sim.wait(1);
    assert_eq!(loads(&sim), [4, 4]);
}

#[test]
fn a_run_that_can_never_fit_is_refused_at_once() {
    let mut sim = job(Sim::default(), Oversubscribe::Wait);
    run(&mut sim, 8);
    let wide = run(&mut sim, 9);
    assert_ne!(sim.verdicts[&sim.hub_of(wide)], FinalStatus::Own);
    sim.said_once("slots");
}

#[test]
fn a_long_wait_is_said_once_and_counts_against_no_timeout() {
    let mut sim = job(Sim::default(), Oversubscribe::Wait);
    let (first, second) = (run(&mut sim, 8), run(&mut sim, 1));
    sim.wait(100_000);
    sim.said_once("waited 30 s for free slots");
    end(&mut sim, first);
    end(&mut sim, second);
    assert_eq!(Vec::from_iter(sim.verdicts.values().copied()), [FinalStatus::Own; 2]);
}

#[test]
fn small_runs_fill_gaps_but_do_not_starve_a_wide_one() {
    let mut sim = job(Sim::default(), Oversubscribe::Wait);
    let mut holder = run(&mut sim, 2);
    let wide = run(&mut sim, 8);
    let mut overtakers = 0;
    while !sim.is_step(wide) {
        let next = run(&mut sim, 2);
        overtakers += u32::from(sim.is_step(next));
        end(&mut sim, std::mem::replace(&mut holder, next));
        assert!(overtakers < 100);
    }
    assert_eq!((overtakers, loads(&sim)), (12, vec![4, 4]));
}

#[test]
fn a_nested_run_does_not_wait_for_its_caller() {
    let mut sim = job(Sim::default(), Oversubscribe::Wait);
    let caller = run(&mut sim, 8);
    let (stranger, nested) = (run(&mut sim, 1), sim.begin_run(4, Some(caller)));
    sim.settle();
    assert_eq!((sim.is_step(stranger), sim.is_step(nested), &sim.said), (false, true, &vec![]));
}

#[test]
fn the_oldest_request_oversubscribes_once_every_holder_waits() {
    let mut sim = job(Sim::default(), Oversubscribe::Wait);
    let parents = [run(&mut sim, 4), run(&mut sim, 4)].map(|world| Proc { world, rank: 0 });
    parents.iter().for_each(|parent| sim.init(parent.world));
    assert_eq!(sim.ask(parents[0], spawn_of("child", 2)), None);
    assert_eq!(sim.ask(parents[1], spawn_of("child", 2)), None);
    assert!(matches!(sim.reply(parents[0]), Some(Reply::Spawned { .. })));
    sim.said_once("child oversubscribes");
}

#[test]
fn a_stopped_caller_holds_up_the_queue_only_briefly() {
    let mut sim = job(Sim::default(), Oversubscribe::Wait);
    let [first, stopped, last] = [8, 8, 8].map(|processes| run(&mut sim, processes));
    sim.stop(Actor::Hub(sim.hub_of(stopped)));
    end(&mut sim, first);
    sim.wait(3);
    assert!(sim.is_step(last));
}

#[test]
fn the_pool_leaves_after_its_last_run() {
    let mut sim = job(Sim::default(), Oversubscribe::Yes);
    let only = run(&mut sim, 1);
    assert!(sim.pooling.engine.is_some());
    end(&mut sim, only);
    sim.wait(5);
    assert_eq!(sim.leftovers(), []);
}

#[derive(Clone, Debug)]
enum Happening {
    Begin(u32),
    /// Of the runs that have started, counted round.
    End(usize),
    KillRun(usize),
    KillPool,
}

fn happenings() -> impl Strategy<Value = Vec<(Happening, usize)>> {
    let one = prop_oneof![
        6 => (1..=8u32).prop_map(Happening::Begin),
        4 => any::<usize>().prop_map(Happening::End),
        1 => any::<usize>().prop_map(Happening::KillRun),
        1 => Just(Happening::KillPool),
    ];
    prop::collection::vec((one, 0..60usize), 1..30)
}

proptest! {
    #![proptest_config(seeded(150))]

    /// Each happening is followed by only some deliveries, so that they overlap.
    #[test]
    fn no_slot_is_taken_twice_and_every_run_ends(seed: u64, plan in happenings()) {
        let mut sim = job(Sim::shuffled(seed), Oversubscribe::Wait);
        let (mut runs, mut has_killed) = (Vec::new(), false);
        let running = |sim: &Sim| sim.running_ranks();
        for (happening, deliveries) in plan {
            match happening {
                Happening::Begin(processes) => runs.push(sim.begin_run(processes, None)),
                Happening::End(index) => {
                    let ranks = running(&sim);
                    let world = ranks.get(index % ranks.len().max(1)).map(|proc| proc.world);
                    let own = ranks.iter().filter(|proc| Some(proc.world) == world);
                    own.for_each(|&proc| sim.end_rank(proc, Exit::Code(0)));
                }
                Happening::KillRun(index) if !runs.is_empty() => {
                    sim.kill_run(runs.remove(index % runs.len()));
                    has_killed = true;
                }
                Happening::KillRun(_) => {}
                Happening::KillPool => _ = sim.kill_pool(),
            }
            for _ in 0..deliveries {
                sim.deliver_one();
                // The steps that stand in for a run's forks outlive it for a moment.
                prop_assert!(has_killed || loads(&sim).iter().all(|&load| load <= 4));
            }
        }
        for _ in 0..=runs.len() {
            sim.wait(1);
            prop_assert!(loads(&sim).iter().all(|&load| load <= 4));
            running(&sim).into_iter().for_each(|proc| sim.end_rank(proc, Exit::Code(0)));
        }
        sim.wait(60);
        for run in runs {
            prop_assert_eq!(sim.verdicts.get(&sim.hub_of(run)), Some(&FinalStatus::Own), "{:?}", sim.said);
        }
        prop_assert_eq!(sim.leftovers(), []);
    }
}

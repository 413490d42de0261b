//! SIGTERM gives ranks time to save their work, whoever has sent it, and each signal comes once.

use crate::sim::*;
use libc::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use slurm_brood::engine::hub::{Event, Signal, Source};
use slurm_brood::model::*;

const STARTS: [Start; 3] = [Start::Steps, Start::Forks, Start::Run];

/// A parent on two nodes and its child, with the child's id.
fn family(start: Start) -> (Sim, WorldId) {
    let mut sim = Sim::shuffled(3);
    let parent = sim.start(start, block(2, 2));
    sim.init(parent);
    let child = sim.spawn(proc(0, 0), 2);
    (sim, child)
}

fn signal(sim: &mut Sim, number: i32, source: Source) {
    sim.tell_hub(Event::Signalled(Signal { number, source }));
    sim.settle();
}

/// How often each node's ranks have had a signal.
fn counts(sim: &Sim, wanted: i32) -> Vec<usize> {
    let mut nodes: Vec<_> = sim.signals.iter().filter(|(_, signal)| *signal == wanted).collect();
    nodes.sort();
    nodes.chunk_by(|a, b| a == b).map(<[_]>::len).collect()
}

#[test]
fn after_slurms_sigterm_no_death_kills_anyone() {
    let deaths = [Exit::Signal(15), Exit::Signal(11), Exit::Code(0), Exit::Code(1)];
    for (start, exit) in STARTS.into_iter().flat_map(|start| deaths.map(|exit| (start, exit))) {
        let (mut sim, child) = family(start);
        sim.signal_job(SIGTERM);
        sim.settle();
        sim.exit(Proc { world: child, rank: 0 }, exit);
        // As an MPI library does when a peer's sockets close.
        sim.ask(proc(0, 1), Request::Abort { code: Some(15), message: "".into() });
        sim.wait(1000);
        assert_eq!(sim.running_ranks().len(), 5, "{start:?} {exit}");
    }
}

#[test]
fn an_abort_that_the_program_has_chosen_still_ends_the_family() {
    for start in STARTS {
        let (mut sim, _) = family(start);
        sim.signal_job(SIGTERM);
        sim.wait(5);
        sim.ask(proc(0, 1), Request::Abort { code: Some(7), message: "".into() });
        sim.wait(3);
        assert_eq!((sim.status(), sim.leftovers()), (Some(7), vec![]), "{start:?}");
    }
}

#[test]
fn ranks_outlive_a_hub_that_has_died_with_the_batch_script_whichever_comes_first() {
    for (start, hub_first) in STARTS.into_iter().flat_map(|start| [(start, false), (start, true)]) {
        let (mut sim, _) = family(start);
        sim.all(step(0), &BARRIER);
        sim.slurm.ending = Some("reached its time limit".into());
        sim.after(0, move |sim| if hub_first { sim.kill_hub() } else { sim.signal_job(SIGTERM) });
        sim.wait(0);
        if hub_first {
            sim.signal_job(SIGTERM)
        } else {
            sim.kill_hub()
        }
        sim.wait(30);
        assert_eq!(sim.running_ranks().len(), 6, "{start:?}");
        sim.all(step(0), &BARRIER);
        // Had the job not been ending after all, nothing would be left for long.
        sim.wait(20);
        assert_eq!(sim.leftovers(), [], "{start:?}");
    }
}

#[test]
fn a_signal_of_slurms_comes_once_though_the_launcher_has_it_too() {
    for (number, reaches_all, launcher_first) in
        (0..8).map(|n| ([SIGTERM, SIGUSR1][n % 2], n & 2 > 0, n & 4 > 0))
    {
        let mut sim = Sim::default();
        sim.forking.slurm_signals_ranks = reaches_all;
        sim.start(Start::Run, block(2, 2));
        for is_launchers_turn in [launcher_first, !launcher_first] {
            if is_launchers_turn {
                signal(&mut sim, number, Source::Slurm)
            } else {
                sim.signal_job(number)
            }
            sim.settle();
        }
        sim.wait(100);
        assert_eq!((counts(&sim, number), sim.running_ranks().len()), (vec![1, 1], 4));
    }
}

#[test]
fn the_launchers_sigterm_reaches_the_family_once_and_nothing_shortens_the_grace_period() {
    for number in [SIGTERM, SIGHUP] {
        let (mut sim, _) = family(Start::Run);
        signal(&mut sim, number, Source::Other);
        sim.wait(2);
        signal(&mut sim, number, Source::Other);
        sim.exit(proc(0, 2), Exit::Signal(number as u8));
        sim.wait(28);
        assert_eq!((counts(&sim, number), sim.running_ranks().len()), (vec![1, 1, 1], 5));
        sim.wait(3);
        sim.said_once("BROOD_KILL_WAIT");
        assert_eq!((sim.status(), sim.leftovers()), (Some(137), vec![]));
    }
}

#[test]
fn ranks_that_end_within_the_grace_period_give_their_own_status() {
    for code in [0, 9] {
        let (mut sim, child) = family(Start::Run);
        signal(&mut sim, SIGTERM, Source::Other);
        sim.wait(5);
        sim.finish(child, 0);
        for rank in 0..4 {
            sim.exit(proc(0, rank), Exit::Code(code));
            sim.wait(3);
        }
        assert_eq!((sim.status(), sim.said), (Some(code), vec![]));
    }
}

#[test]
fn a_second_ctrl_c_kills_in_the_grace_period() {
    let (mut sim, _) = family(Start::Run);
    signal(&mut sim, SIGTERM, Source::Other);
    sim.wait(1);
    (0..2).for_each(|_| signal(&mut sim, SIGINT, Source::Other));
    sim.wait(2);
    assert_eq!((sim.status(), sim.leftovers()), (Some(137), vec![]));
}

#[test]
fn under_brood_run_a_failed_rank_ends_the_others_though_none_speaks() {
    use OnFailure::*;
    for (rule, exit, status) in
        [(Family, 3, Some(3)), (World, 3, Some(3)), (Continue, 3, None), (Family, 0, None)]
    {
        let mut sim = Sim::default();
        sim.settings.on_failure = rule;
        sim.start(Start::Run, block(2, 2));
        sim.exit(proc(0, 3), Exit::Code(exit));
        sim.wait(5);
        assert_eq!(
            (sim.status(), sim.running_ranks().len()),
            (status, if status.is_some() { 0 } else { 3 })
        );
    }
}

#[test]
fn ranks_that_act_on_a_signal_have_the_grace_period_to_follow_the_first() {
    let mut sim = Sim::default();
    sim.start(Start::Run, block(2, 2));
    signal(&mut sim, SIGINT, Source::Other);
    sim.exit(proc(0, 3), Exit::Signal(2));
    sim.wait(29);
    assert_eq!(sim.running_ranks().len(), 3);
    sim.wait(3);
    assert_eq!(sim.status(), Some(130));
}

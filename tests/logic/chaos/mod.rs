//! Faults at every point of a job's life: its start, a fence, a spawn, a suspension and its end. The
//! job runs as steps, as forks, under `brood run` and as a singleton; with and without wrappers; and
//! under each value of `OnFailure`.
//!
//! It must end, with nothing left. A fault that only delays must not show at all. If the hub lives,
//! any other has at most one line, which names it, and the status is right.

mod faults;
mod job;

use crate::sim::*;
use faults::{Cause, Fault, host_of};
use job::{GIVING_UP, Job, Setting};
use slurm_brood::model::*;
use std::time::Duration;

/// More than any run takes.
const TURNS: usize = 100_000;

/// How many times as much is tried: `BROOD_CHAOS=100 cargo test chaos`.
fn effort() -> u64 {
    std::env::var("BROOD_CHAOS").map_or(1, |text| text.parse().expect("a number"))
}

fn settings() -> impl Iterator<Item = Setting> {
    let starts = [Start::Steps, Start::Forks, Start::Run, Start::Singleton];
    let ways = starts.into_iter().flat_map(|start| [(start, false), (start, true)]);
    let rules = [OnFailure::Family, OnFailure::World, OnFailure::Continue];
    ways.flat_map(move |(start, wrapped)| {
        rules.map(|rule| Setting { start, wrapped, rule, seed: 0 })
    })
}

/// Runs the job with each fault after so many more turns. Gives how many of them could happen, or
/// nothing if the job has ended before the first.
fn run(setting: Setting, plan: &[(usize, Fault, Proc)]) -> Option<usize> {
    let (mut job, mut causes, mut began) = (Job::new(setting), Vec::new(), None);
    for &(turns, fault, victim) in plan {
        let goes_on = (0..turns).all(|_| job.step()) && job.sim.status().is_none();
        if !goes_on && began.is_none() {
            return None;
        }
        began = Some(job.sim.now);
        causes.extend(job.inject(fault, victim));
    }
    if causes.is_empty() {
        return Some(0);
    }
    // A step that a lost node keeps from ending cannot be told from one that has only lost a server.
    if causes.iter().any(|cause| matches!(cause.fault, Fault::CutOff | Fault::KillParent)) {
        for cancel in causes.iter_mut().filter(|cause| cause.fault == Fault::Cancel) {
            cancel.texts.push(format!("the node server of step {}", cancel.victim.world));
            cancel.statuses.push(1);
        }
    }
    let mut ended = None;
    let is_still = (0..TURNS).any(|_| {
        ended = ended.or(job.sim.status().map(|_| job.sim.now));
        !job.step()
    });
    let took = ended.zip(began).map(|(ended, began)| ended.saturating_sub(began));
    let (said, status, finished) = (&job.sim.said, job.sim.status(), job.finished.len());
    let case = format!(
        "{setting:?}, {plan:?}: {said:?}, status {status:?}, {finished} ranks finished, took {took:?}"
    );
    assert!(is_still && status.is_some(), "no end: {case}");
    check_leftovers(&job, &causes, &case);
    if !job.sim.hub_is_dead {
        check_survivors(&job, &causes, &case);
        check_report(&job, &causes, took.unwrap_or_default(), &case);
    }
    Some(causes.len())
}

fn check_leftovers(job: &Job, causes: &[Cause], case: &str) {
    let struck =
        |fault| causes.iter().filter(move |cause| cause.fault == fault).map(|cause| cause.victim);
    let mut left = job.sim.leftovers();
    // With both its watchers gone, only the end of the job ends a task of Slurm's, or a singleton.
    for victim in
        struck(Fault::KillServer).filter(|&victim| job.sim.parent(victim) == job.sim.server(victim))
    {
        let is_singleton = !job.sim.is_step(victim.world);
        if struck(Fault::KillParent).any(|other| job.sim.server(other) == job.sim.server(victim))
            || is_singleton && job.sim.hub_is_dead
        {
            left.retain(|&actor| actor != job.sim.server(victim));
        }
    }
    assert_eq!((left, job.sim.child_sruns()), (vec![], 0), "something is left: {case}");
}

fn check_survivors(job: &Job, causes: &[Cause], case: &str) {
    let parents = job.finished.iter().filter(|proc| proc.world == step(0)).count() as u32;
    // A keeper, and the keepers' step, hold the first world of `brood run` too.
    let hits_parent = |cause: &Cause| {
        let takes_keeper = matches!(cause.fault, Fault::KillParent | Fault::Cancel | Fault::CutOff);
        // MPICH cannot be told that a child will never connect.
        let is_awaited = cause.is_early && matches!(cause.fault, Fault::Crash | Fault::Sigkill);
        is_awaited
            || cause.victim.world == step(0)
            || takes_keeper && job.setting.start == Start::Run
    };
    let are_crashes =
        causes.iter().all(|cause| matches!(cause.fault, Fault::Crash | Fault::Sigkill));
    match job.setting.rule {
        OnFailure::Family => {}
        _ if !causes.iter().any(hits_parent) => {
            assert_eq!(parents, job.setting.parents(), "the parent was hurt: {case}")
        }
        OnFailure::Continue
            if are_crashes
                && !causes.iter().any(|cause| cause.is_early && cause.victim.world != step(0)) =>
        {
            assert!(
                parents + causes.len() as u32 >= job.setting.parents(),
                "ranks were hurt: {case}"
            );
        }
        _ => {}
    }
}

fn check_report(job: &Job, causes: &[Cause], took: Duration, case: &str) {
    let (said, status, settings) = (&job.sim.said, job.sim.status().unwrap(), &job.sim.settings);
    let has_succeeded = job.all_have_finished() && job.has_all_output();
    if causes.iter().all(|cause| cause.texts.is_empty()) {
        return assert!(
            said.is_empty() && status == 0 && has_succeeded,
            "a delay has shown: {case}"
        );
    }
    // A node that never comes is waited for as long as the settings say.
    let waits = [("START", settings.start_timeout), ("SPAWN", settings.spawn_timeout)];
    let is_named =
        |name: &str| said.iter().any(|line| line.contains(&format!("BROOD_{name}_TIMEOUT")));
    let waited: Duration =
        waits.into_iter().filter(|(name, _)| is_named(name)).map(|(_, time)| time).sum();
    assert!(took <= waited + Duration::from_secs(120) * causes.len() as u32, "slow: {case}");

    let explains =
        |cause: &Cause, line: &String| cause.texts.iter().any(|text| line.contains(text));
    let spawn_has_failed = said.iter().any(|line| line.starts_with("cannot spawn"));
    for line in said {
        assert!(causes.iter().any(|cause| explains(cause, line)), "wrong cause: {case}");
    }
    // Beside its own line, a cause may be why a spawn fails.
    let lines: Vec<_> = said.iter().filter(|line| !line.starts_with("cannot spawn")).collect();
    let is_of_node = |cause: &&Cause| matches!(cause.fault, Fault::KillServer | Fault::KillParent);
    let mut nodes: Vec<_> =
        causes.iter().filter(is_of_node).map(|c| (c.victim.world, host_of(c.victim))).collect();
    nodes.dedup();
    let most = causes.len() - causes.iter().filter(is_of_node).count() + nodes.len();
    assert!(lines.len() <= most, "several lines: {case}");

    let is_of_cause = causes.iter().any(|cause| cause.statuses.contains(&status));
    let is_right = match status {
        // Under the other rules, a parent carries on without its child.
        0 => has_succeeded || spawn_has_failed && job.setting.rule != OnFailure::Family,
        GIVING_UP => spawn_has_failed,
        127 => said.iter().any(|line| line.starts_with("cannot start")),
        _ => is_of_cause,
    };
    assert!(is_right, "wrong status: {case}");
    if said.is_empty() {
        // No rank was hurt but the victims; or no rank had used brood, and the launcher says it all.
        let hurt = job.setting.parents() as usize + 2 - job.finished.len();
        let is_cancel = causes.iter().any(|cause| cause.fault == Fault::Cancel);
        let is_alone =
            job.setting.parents() == 1 && causes.iter().any(|cause| cause.victim.world == step(0));
        assert!(
            hurt <= causes.len() || is_cancel || is_alone || job.progress.is_empty(),
            "no line: {case}"
        );
    }
}

/// Each setting gets its own share of the turns. The plain one of steps gets the largest.
fn everywhere(fault: Fault) {
    let mut happened = 0;
    for (number, setting) in settings().enumerate() {
        let stride = if setting.start == Start::Steps && !setting.wrapped { 3 } else { 19 };
        for (round, victim) in (0..4 * effort()).zip(setting.victims().into_iter().cycle()) {
            let setting = Setting { seed: 5 * round + number as u64, ..setting };
            let turns = (setting.seed as usize % stride..).step_by(stride);
            let runs: Vec<_> = turns.map_while(|at| run(setting, &[(at, fault, victim)])).collect();
            assert!(runs.len() * stride > 30, "the job is too short to show much: {setting:?}");
            happened += runs.iter().sum::<usize>();
        }
    }
    assert!(happened > 5, "it has happened only {happened} times");
}

const LOSSES: [Fault; 11] = [
    Fault::Crash,
    Fault::Sigkill,
    Fault::Abort,
    Fault::KillServer,
    Fault::KillParent,
    Fault::KillSrun,
    Fault::KillHub,
    Fault::KillPool,
    Fault::KillForkServer,
    Fault::Cancel,
    Fault::CutOff,
];

/// The second comes at once, or a few turns later, or many.
fn then_any_other(first: Fault) {
    let mut state = first as u64;
    let mut draw = |below: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % below
    };
    for second in LOSSES {
        let mut pairs = 0;
        let pair = [first, second];
        let is_of_steps = pair.contains(&Fault::KillSrun);
        if is_of_steps && pair.contains(&Fault::KillForkServer) {
            continue;
        }
        let is_of_pool = pair.contains(&Fault::KillPool) || pair.contains(&Fault::KillForkServer);
        let rounds = if is_of_steps { 25 } else { 5 } * effort();
        let can_happen = |setting: &Setting| match (is_of_steps, is_of_pool) {
            (true, _) => setting.start == Start::Steps,
            (_, true) => setting.start == Start::Run,
            _ => true,
        };
        for setting in
            settings().filter(can_happen).flat_map(|setting| (0..rounds).map(move |_| setting))
        {
            let (setting, victims) =
                (Setting { seed: draw(1 << 30) as u64, ..setting }, setting.victims());
            let gap = [1, 8, 60][draw(3)];
            let plan =
                [(draw(130), first, victims[draw(4)]), (draw(gap), second, victims[draw(4)])];
            pairs += usize::from(run(setting, &plan) == Some(2));
        }
        let takes_all = matches!(
            pair,
            [Fault::KillHub, Fault::KillHub | Fault::KillSrun]
                | [Fault::Cancel, Fault::KillForkServer]
        );
        assert!(pairs > 0 || takes_all, "{first:?} and {second:?} never met");
    }
}

macro_rules! tests {
    ($test:ident: $($name:ident: $fault:ident,)*) => {
        $(#[test] fn $name() { $test(Fault::$fault); })*
    };
}

tests! {
    everywhere:
    a_rank_crashes: Crash,
    a_rank_is_killed: Sigkill,
    a_rank_aborts: Abort,
    a_server_is_killed: KillServer,
    a_slurmstepd_or_keeper_is_killed: KillParent,
    a_child_srun_is_killed: KillSrun,
    the_hub_is_killed: KillHub,
    the_pool_is_killed: KillPool,
    a_fork_server_is_killed: KillForkServer,
    a_step_is_cancelled: Cancel,
    a_node_is_cut_off: CutOff,
    two_nodes_are_cut_apart: CutFromPeer,
    a_server_is_stopped_for_a_while: StopServer,
    a_keeper_is_stopped_for_a_while: StopKeeper,
    a_child_srun_is_stopped_for_good: StopSrun,
    the_hub_is_stopped_for_long: StopHub,
    the_pool_is_stopped_for_a_while: StopPool,
    the_user_types_ctrl_z: CtrlZ,
    slurm_suspends_the_job_for_long: SuspendJob,
    the_user_suspends_a_step_for_long: SuspendFamily,
    the_hub_drops_a_first_connection: DropFirstConnection,
}

tests! {
    then_any_other:
    a_loss_follows_a_crash: Crash,
    a_loss_follows_a_ranks_sigkill: Sigkill,
    a_loss_follows_an_abort: Abort,
    a_loss_follows_that_of_a_server: KillServer,
    a_loss_follows_that_of_a_slurmstepd_or_keeper: KillParent,
    a_loss_follows_that_of_a_child_srun: KillSrun,
    a_loss_follows_that_of_the_hub: KillHub,
    a_loss_follows_that_of_the_pool: KillPool,
    a_loss_follows_that_of_a_fork_server: KillForkServer,
    a_loss_follows_a_cancel: Cancel,
    a_loss_follows_a_cut: CutOff,
}

/// The dead program's part of a connect reaches the hub only after its world has started afresh.
#[test]
fn a_dead_programs_collective_is_not_held_against_the_next() {
    let (start, rule) = (Start::Singleton, OnFailure::Continue);
    let setting = Setting { start, wrapped: true, rule, seed: 483707703 };
    assert_eq!(run(setting, &[(48, Fault::Crash, setting.victims()[2])]), Some(1));
}

#[test]
fn a_server_that_dies_just_before_its_keeper_has_no_line_of_its_own() {
    let (start, rule) = (Start::Run, OnFailure::Continue);
    let setting = Setting { start, wrapped: false, rule, seed: 373728878 };
    let victim = setting.victims()[3];
    let plan = [(84, Fault::KillServer, victim), (18, Fault::KillForkServer, victim)];
    assert_eq!(run(setting, &plan), Some(2));
}

#[test]
fn a_step_that_is_cancelled_while_a_node_is_cut_off_ends() {
    let (start, rule) = (Start::Steps, OnFailure::World);
    let setting = Setting { start, wrapped: true, rule, seed: 569663704 };
    let [first, last, ..] = setting.victims();
    assert_eq!(run(setting, &[(5, Fault::CutOff, first), (0, Fault::Cancel, last)]), Some(2));
}

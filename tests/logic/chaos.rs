//! One fault at every point of a job's life: its start, a fence, a spawn, a suspension and its end.
//!
//! The job must end, with nothing left. A fault that only delays must not show at all. Any other
//! gets one line that names it, and the right status. That holds for each value of `OnFailure`,
//! which also says who must live to finish.

use crate::sim::*;
use slurm_brood::model::*;
use slurm_brood::wire::control::{Query, Verb};
use slurm_brood::wire::link::LinkId;
use std::collections::BTreeMap;
use std::time::Duration;

/// Longer than every deadline.
const LONG: u64 = 1000;

/// The status that a rank aborts with when a request has failed.
const GIVING_UP: u8 = 15;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Crash,
    Abort,
    KillServer,
    KillStepd,
    KillSrun,
    Cancel,
    CutOff,
    CutFromPeer,
    StopServer,
    StopSrun,
    /// Ctrl-Z.
    StopHub,
    SuspendJob,
    SuspendFamily,
    DropFirstConnection,
}

/// What the ranks do. Rank 0 of the first world spawns the second, and the two connect.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Call {
    Init,
    Fence,
    Spawn,
    Connect,
    Disconnect,
    Finalize,
    Exit,
}

struct Job {
    sim: Sim,
    /// How many calls each rank has made, and whether the last one is open.
    progress: BTreeMap<Proc, (usize, bool)>,
    /// The world that the spawn gave, which is not step 1 if that was started again.
    child: Option<WorldId>,
    finished: usize,
    survivors: Vec<Proc>,
}

impl Job {
    const RANKS: usize = 6;

    fn new(seed: u64, rule: OnFailure) -> Self {
        let mut sim = Sim::shuffled(seed);
        (sim.old_kernel, sim.settings.fanout) = (seed % 4 == 3, 2);
        sim.settings.on_failure = rule;
        sim.begin_srun(block(2, 2));
        Self { sim, progress: BTreeMap::new(), child: None, finished: 0, survivors: Vec::new() }
    }

    fn script(proc: Proc) -> &'static [Call] {
        use Call::*;
        match (proc.world.number, proc.rank) {
            (0, 0) => &[Init, Fence, Spawn, Fence, Connect, Disconnect, Fence, Finalize, Exit],
            (0, _) => &[Init, Fence, Fence, Fence, Finalize, Exit],
            (_, 0) => &[Init, Fence, Connect, Disconnect, Fence, Finalize, Exit],
            _ => &[Init, Fence, Fence, Finalize, Exit],
        }
    }

    /// Lets one thing happen. False once nothing more will.
    fn step(&mut self, turn: usize) -> bool {
        let ranks = self.sim.running_ranks();
        let rotated = ranks.iter().cycle().skip(turn).take(ranks.len()).copied();
        let mut ready = rotated.filter(|proc| {
            self.sim.replies.iter().any(|(to, _)| to == proc)
                || self.progress.get(proc).is_none_or(|&(_, open)| !open)
        });
        match ready.next() {
            Some(_) if turn.is_multiple_of(2) && self.sim.deliver_one() => {}
            Some(proc) => self.go_on(proc),
            None => return self.sim.deliver_one() || self.sim.jump(Duration::from_secs(9 * LONG)),
        }
        true
    }

    fn go_on(&mut self, proc: Proc) {
        let made = self.progress.get(&proc).map_or(0, |&(made, _)| made);
        self.progress.insert(proc, (made + 1, true));
        match self.sim.reply(proc) {
            // Under the other rules, ranks are written to carry on.
            Some(Reply::Failed(_)) if self.sim.settings.on_failure == OnFailure::Family => {
                return self.abort(proc, GIVING_UP);
            }
            Some(Reply::Spawned { world, .. }) => self.child = Some(world),
            _ => {}
        }
        let together = |kind| {
            let child = self.child.unwrap_or(proc.world);
            let members = [step(0), child].map(|world| (world, Ranks::Listed(vec![0]))).into();
            Request::Collect { what: Collective { kind, members }, data: "".into(), timeout: None }
        };
        let request = match Self::script(proc)[made] {
            Call::Connect | Call::Disconnect if self.child.is_none() && proc.world == step(0) => {
                Request::Identify
            }
            Call::Init if !self.sim.has_server(proc) => {
                return self.sim.end_task(proc, Exit::Code(1));
            }
            Call::Init => Request::Init(Protocol::Pmi1),
            Call::Fence => BARRIER,
            Call::Spawn => {
                let Request::Spawn(mut spawn) = spawn_of("child", 2) else { unreachable!() };
                spawn.commands[0].info.push(("host".into(), "n1:1,n2:1".into()));
                Request::Spawn(spawn)
            }
            Call::Connect => together(Kind::Connect),
            Call::Disconnect => together(Kind::Disconnect),
            Call::Finalize => Request::Finalize,
            Call::Exit => {
                self.finished += 1;
                self.survivors.push(proc);
                return self.sim.end_task(proc, Exit::Code(0));
            }
        };
        self.sim.post(proc, request);
    }

    fn abort(&mut self, proc: Proc, code: u8) {
        self.sim.post(proc, Request::Abort { code: Some(code.into()), message: "".into() });
        self.sim.reply(proc);
        self.sim.end_task(proc, Exit::Code(code));
    }

    /// False if the fault cannot happen to this rank now.
    fn inject(&mut self, fault: Fault, victim: Proc) -> bool {
        let (sim, world) = (&mut self.sim, victim.world);
        if !sim.exists(world) || !sim.has_server(victim) {
            return false;
        }
        let (server, runs) = (sim.server(victim), sim.running_ranks().contains(&victim));
        match fault {
            Fault::Crash if runs => sim.end_task(victim, Exit::Signal(11)),
            Fault::Abort if runs && self.progress.contains_key(&victim) => self.abort(victim, 42),
            Fault::KillServer => sim.kill_server(victim),
            Fault::KillStepd => sim.kill_stepd(victim),
            Fault::KillSrun if world != step(0) => sim.kill_srun(world),
            Fault::Cancel => sim.cancel(world),
            Fault::CutOff => sim.cut(server, server),
            Fault::CutFromPeer if victim.rank > 0 => {
                sim.cut(server, sim.server(Proc { world, rank: 0 }));
            }
            Fault::StopServer | Fault::StopHub => {
                let actor = if let Fault::StopHub = fault { Actor::Hub(0) } else { server };
                sim.stop(actor);
                sim.after(if actor == server { 4 } else { LONG }, move |sim| sim.resume(actor));
            }
            Fault::StopSrun if world != step(0) => sim.stop_srun(world, true),
            Fault::SuspendJob => {
                sim.suspend_job(true);
                sim.after(LONG, |sim| sim.suspend_job(false));
            }
            Fault::SuspendFamily => {
                sim.begin_query(Query::Control(world, Verb::Suspend));
                sim.after(LONG, move |sim| sim.begin_query(Query::Control(world, Verb::Resume)));
            }
            // Before the handshake, so that the hub has heard nothing.
            Fault::DropFirstConnection if sim.is_unheard(server) => {
                sim.reset((server, LinkId::HUB))
            }
            _ => return false,
        }
        true
    }
}

/// The texts of which the line must hold one, and the statuses that will do.
fn expected(fault: Fault, victim: Proc) -> Option<(Vec<String>, &'static [u8])> {
    let (step, host) = (victim.world, if victim.rank == 0 { "n1" } else { "n2" });
    Some(match fault {
        Fault::Crash => (vec![format!("{victim} on {host} was killed by signal 11")], &[139]),
        Fault::Abort => (vec![format!("{victim} on {host} aborted with code 42")], &[42]),
        Fault::KillServer => (
            vec![
                format!("node server of step {step}"),
                format!("its node server on {host} was killed"),
            ],
            &[1, 137],
        ),
        Fault::KillStepd => (vec![format!("slurmstepd of step {step} on {host} died")], &[1]),
        Fault::KillSrun => {
            (vec!["srun of step 7.1 was killed".into(), "its srun was killed".into()], &[137])
        }
        Fault::Cancel => (
            vec![format!("step {step} was cancelled"), "its srun exited with status 137".into()],
            &[137],
        ),
        Fault::CutOff => (vec![format!("node {host} "), "did not start".into()], &[1]),
        Fault::CutFromPeer => (vec![format!("node n2 of step {step}")], &[1]),
        _ => return None,
    })
}

/// Runs the job with the fault at one turn. False if the job has ended before that.
fn run((fault, rule): (Fault, OnFailure), victim: Proc, seed: u64, at: usize) -> bool {
    let mut job = Job::new(seed, rule);
    if !(0..at).all(|turn| job.step(turn)) || job.sim.status().is_some() {
        return false;
    }
    let began = job.sim.now;
    if !job.inject(fault, victim) {
        return true;
    }
    let mut took = None;
    for turn in at.. {
        took = took.or(job.sim.status().map(|_| job.sim.now - began));
        if !job.step(turn) {
            break;
        }
    }
    let Job { sim, finished, .. } = &job;
    let (said, status) = (&sim.said, sim.status());
    let case = format!(
        "{fault:?} of {victim} under {rule:?}, seed {seed}, turn {at}: {said:?}, status {status:?}, {finished} \
         ranks finished, took {took:?}"
    );
    assert!(status.is_some(), "no end: {case}");
    assert_eq!((sim.leftovers(), sim.child_sruns()), (vec![], 0), "{case}");

    let Some((texts, statuses)) = expected(fault, victim) else {
        assert!(said.is_empty() && status == Some(0) && *finished == Job::RANKS, "{case}");
        return true;
    };
    // A node that never comes is waited for as long as the settings say.
    let limit = match said.first() {
        Some(line) if line.contains("BROOD_START_TIMEOUT") => {
            sim.settings.start_timeout.as_secs() + 10
        }
        Some(line) if line.contains("BROOD_SPAWN_TIMEOUT") => {
            sim.settings.spawn_timeout.as_secs() + 10
        }
        _ => 120,
    };
    assert!(took <= Some(Duration::from_secs(limit)), "slow: {case}");
    let first_world = job.survivors.iter().filter(|proc| proc.world == step(0)).count();
    match (rule, fault) {
        (OnFailure::Family, _) => {}
        _ if victim.world != step(0) => assert_eq!(first_world, 4, "the parent was hurt: {case}"),
        (OnFailure::Continue, Fault::Crash) => assert!(first_world >= 3, "ranks were hurt: {case}"),
        _ => {}
    }
    match &said[..] {
        // The parent has carried on without its child.
        [line] if rule != OnFailure::Family && line.starts_with("cannot spawn") => {}
        [line] => {
            assert!(texts.iter().any(|text| line.contains(text)), "wrong cause: {case}");
            let statuses = if line.starts_with("cannot spawn") { &[GIVING_UP] } else { statuses };
            let unharmed = *finished == Job::RANKS && status == Some(0);
            assert!(unharmed || statuses.contains(&status.unwrap()), "wrong status: {case}");
        }
        // No rank was hurt but the victim; or no rank had used brood, and Slurm says it all.
        [] => {
            let unused = job.progress.is_empty();
            let own_status = statuses.contains(&status.unwrap());
            let cancelled = matches!(fault, Fault::Cancel) && own_status;
            let spared = *finished == Job::RANKS || *finished == Job::RANKS - 1 && own_status;
            assert!(spared || cancelled || unused && own_status, "no line: {case}");
        }
        _ => panic!("several lines: {case}"),
    }
    true
}

fn everywhere(fault: Fault) {
    let rules = [(OnFailure::Family, 8), (OnFailure::World, 4), (OnFailure::Continue, 4)];
    for (rule, seeds) in rules {
        for (seed, victim) in
            (0..seeds).zip([proc(0, 0), proc(0, 3), proc(1, 0), proc(1, 1)].iter().cycle())
        {
            let run = |&at: &usize| run((fault, rule), *victim, 5 * seed + seed / 4, at);
            let turns = (0..).take_while(run).count();
            assert!(turns > 80, "the job is too short to show much: {turns} turns");
        }
    }
}

macro_rules! tests {
    ($($name:ident: $fault:ident,)*) => {
        $(#[test] fn $name() { everywhere(Fault::$fault); })*
    };
}

tests! {
    a_rank_crashes: Crash,
    a_rank_aborts: Abort,
    a_server_is_killed: KillServer,
    a_slurmstepd_is_killed: KillStepd,
    a_child_srun_is_killed: KillSrun,
    a_step_is_cancelled: Cancel,
    a_node_is_cut_off: CutOff,
    two_nodes_are_cut_apart: CutFromPeer,
    a_server_is_stopped_for_a_while: StopServer,
    a_child_srun_is_stopped_for_good: StopSrun,
    srun_is_stopped_for_long: StopHub,
    slurm_suspends_the_job_for_long: SuspendJob,
    the_user_suspends_a_step_for_long: SuspendFamily,
    the_hub_drops_a_first_connection: DropFirstConnection,
}

//! What can go wrong, and what the user must then read.

use super::job::{Job, LONG};
use crate::sim::*;
use slurm_brood::engine::hub::Event;
use slurm_brood::model::*;
use slurm_brood::wire::control::{Query, Verb};
use slurm_brood::wire::link::LinkId;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Crash,
    Sigkill,
    Abort,
    KillServer,
    /// Its slurmstepd or its keeper.
    KillParent,
    /// That of a child.
    KillSrun,
    KillHub,
    KillPool,
    KillForkServer,
    Cancel,
    CutOff,
    CutFromPeer,
    StopServer,
    StopKeeper,
    StopSrun,
    StopHub,
    StopPool,
    CtrlZ,
    SuspendJob,
    SuspendFamily,
    DropFirstConnection,
}

/// A fault that has happened.
#[derive(Clone, Debug)]
pub struct Cause {
    pub fault: Fault,
    pub victim: Proc,
    /// Its line must hold one of these. There are none if it only delays.
    pub texts: Vec<String>,
    pub statuses: Vec<u8>,
    /// Whether its victim had yet to initialise.
    pub is_early: bool,
}

impl Job {
    /// Absent if the fault cannot happen to this rank now.
    pub fn inject(&mut self, mut fault: Fault, victim: Proc) -> Option<Cause> {
        let (sim, world, start) = (&mut self.sim, victim.world, self.setting.start);
        if !sim.exists(victim) || sim.status().is_some() && !sim.hub_is_dead {
            return None;
        }
        let (server, parent) = (sim.server(victim), sim.parent(victim));
        let (runs, is_served) = (sim.running_ranks().contains(&victim), sim.has_server(victim));
        let is_child_step = world != step(0) && sim.is_step(world);
        let is_singleton = start == Start::Singleton && world == step(0);
        match fault {
            Fault::Crash if runs => sim.end_rank(victim, Exit::Signal(11)),
            Fault::Sigkill if runs => sim.end_rank(victim, Exit::Signal(9)),
            Fault::KillParent if sim.kill_parent(victim) => {}
            Fault::KillHub if !sim.hub_is_dead => sim.kill_hub(),
            Fault::KillPool if sim.kill_pool() => {}
            Fault::KillForkServer => {
                let Actor::Keeper(keeper) = parent else { return None };
                sim.kill_fork_server(sim.pooling.server_of(keeper)?);
                // To the run it is the same.
                fault = Fault::KillParent;
            }
            Fault::StopPool if sim.pooling.engine.is_some() => {
                let pool = sim.pooling.actor();
                pause(sim, pool, 20);
            }
            _ if !is_served => return None,
            Fault::Abort if runs && self.progress.contains_key(&victim) => self.abort(victim, 42),
            Fault::KillServer => sim.kill_server(victim),
            Fault::KillSrun if is_child_step => sim.kill_srun(world),
            Fault::Cancel if !is_singleton => sim.scancel(world),
            Fault::CutOff if !is_singleton => sim.cut_off(victim),
            Fault::CutFromPeer if victim.rank > 0 && sim.exists(Proc { world, rank: 0 }) => {
                sim.cut(server, sim.server(Proc { world, rank: 0 }));
            }
            Fault::StopServer => pause(sim, server, 4),
            Fault::StopKeeper if parent != server => pause(sim, parent, LONG / 10),
            Fault::StopHub => pause(sim, Actor::Hub(0), LONG),
            Fault::StopSrun if is_child_step => sim.stop_srun(world, true),
            Fault::CtrlZ if matches!(start, Start::Run | Start::Singleton) => {
                sim.tell_hub(Event::Suspend(libc::SIGTSTP));
                sim.after(LONG, |sim| {
                    sim.resume(Actor::Hub(0));
                    sim.tell_hub(Event::Resume);
                });
            }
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
            _ => return None,
        }
        let (mut texts, statuses) = expected(fault, victim, parent != server);
        let mut statuses = statuses.to_vec();
        // Nobody of brood's reaps a singleton, and an old kernel does not say how it has ended.
        if is_singleton && self.sim.old_kernel && matches!(fault, Fault::Crash | Fault::Sigkill) {
            texts.push(format!("{victim} on n1 ended"));
            statuses.push(1);
        }
        Some(Cause {
            fault,
            victim,
            texts,
            statuses,
            is_early: !self.progress.contains_key(&victim),
        })
    }
}

fn pause(sim: &mut Sim, actor: Actor, seconds: u64) {
    sim.stop(actor);
    sim.after(seconds, move |sim| sim.resume(actor));
}

pub fn host_of(victim: Proc) -> &'static str {
    if victim.rank == 0 { "n1" } else { "n2" }
}

fn expected(fault: Fault, victim: Proc, is_forked: bool) -> (Vec<String>, &'static [u8]) {
    let (step, host) = (victim.world, host_of(victim));
    // A program that dies before its first word is known only by its wrapper's status.
    let died = |signal: u8| {
        let ways = [
            format!("was killed by signal {signal}"),
            format!("exited with status {}", 128 + signal),
        ];
        ways.map(|way| format!("{victim} on {host} {way}")).to_vec()
    };
    match fault {
        Fault::Crash => (died(11), &[139]),
        Fault::Sigkill => (died(9), &[137]),
        Fault::Abort => (vec![format!("{victim} on {host} aborted with code 42")], &[42]),
        Fault::KillServer => (
            vec![
                format!("node server of step {step}"),
                format!("its node server on {host} was killed"),
            ],
            &[1, 137],
        ),
        Fault::KillParent if is_forked => (
            vec![
                format!("the keeper on {host} was killed"),
                "the keepers on n1, n2 were killed".into(),
            ],
            &[137],
        ),
        Fault::KillParent => (vec![format!("slurmstepd of step {step} on {host} died")], &[1]),
        Fault::KillSrun => {
            (vec![format!("srun of step {step} was killed"), "its srun was killed".into()], &[137])
        }
        Fault::Cancel if is_forked => (vec!["step was cancelled".into()], &[137]),
        Fault::Cancel => (
            vec![format!("step {step} was cancelled"), "its srun exited with status 137".into()],
            &[137],
        ),
        Fault::KillPool => (vec!["pool has died".into()], &[]),
        Fault::CutOff => (vec![format!("node {host} "), "did not start".into()], &[1]),
        Fault::CutFromPeer => (vec![format!("node n2 of step {step}")], &[1]),
        _ => (Vec::new(), &[]),
    }
}

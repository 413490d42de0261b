//! The job that the faults are tried on. Rank 0 of its first world spawns a second, and the two
//! connect.

use crate::sim::*;
use slurm_brood::model::*;
use std::collections::BTreeMap;
use std::time::Duration;

/// Longer than every deadline.
pub const LONG: u64 = 1000;

/// The status that a rank aborts with when a request has failed.
pub const GIVING_UP: u8 = 15;

#[derive(Clone, Copy, Debug)]
pub struct Setting {
    pub start: Start,
    pub wrapped: bool,
    pub rule: OnFailure,
    pub seed: u64,
}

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

pub struct Job {
    pub sim: Sim,
    pub setting: Setting,
    turn: usize,
    /// How many calls each rank has made, and whether the last one is open.
    pub progress: BTreeMap<Proc, (usize, bool)>,
    /// The world that the spawn gave, which is not the second if that was started again.
    child: Option<WorldId>,
    pub finished: Vec<Proc>,
}

impl Setting {
    pub fn parents(self) -> u32 {
        if self.start == Start::Singleton { 1 } else { 4 }
    }

    /// The first and the last rank of each world.
    pub fn victims(self) -> [Proc; 4] {
        let world =
            if self.start == Start::Steps { step(1) } else { WorldId { fork: 1, ..step(0) } };
        [proc(0, 0), proc(0, self.parents() - 1), Proc { world, rank: 0 }, Proc { world, rank: 1 }]
    }
}

impl Job {
    pub fn new(setting @ Setting { start, wrapped, rule, seed }: Setting) -> Self {
        let mut sim = Sim::shuffled(seed);
        (sim.old_kernel, sim.wrapped, sim.settings.fanout) = (seed % 4 == 3, wrapped, 2);
        sim.settings.on_failure = rule;
        sim.begin(start, if start == Start::Singleton { block(1, 1) } else { block(2, 2) });
        Self { sim, setting, turn: 0, progress: BTreeMap::new(), child: None, finished: Vec::new() }
    }

    pub fn all_have_finished(&self) -> bool {
        self.finished.len() as u32 == self.setting.parents() + 2
    }

    fn script(proc: Proc) -> &'static [Call] {
        use Call::*;
        match (proc.world == step(0), proc.rank) {
            (true, 0) => &[Init, Fence, Spawn, Fence, Connect, Disconnect, Fence, Finalize, Exit],
            (true, _) => &[Init, Fence, Fence, Fence, Finalize, Exit],
            (false, 0) => &[Init, Fence, Connect, Disconnect, Fence, Finalize, Exit],
            (false, _) => &[Init, Fence, Fence, Finalize, Exit],
        }
    }

    /// Lets one thing happen. False once nothing more will.
    pub fn step(&mut self) -> bool {
        let (ranks, turn) = (self.sim.running_ranks(), self.turn);
        self.turn += 1;
        let rotated =
            ranks.iter().cycle().skip(turn % ranks.len().max(1)).take(ranks.len()).copied();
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
            Some(Reply::Failed(_)) if self.setting.rule == OnFailure::Family => {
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
                return self.sim.end_rank(proc, Exit::Code(1));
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
                self.finished.push(proc);
                self.sim.print(proc, &format!("{proc}\n"));
                return self.sim.end_rank(proc, Exit::Code(0));
            }
        };
        self.sim.post(proc, request);
    }

    pub fn abort(&mut self, proc: Proc, code: u8) {
        self.sim.post(proc, Request::Abort { code: Some(code.into()), message: "".into() });
        self.sim.reply(proc);
        self.sim.end_rank(proc, Exit::Code(code));
    }

    /// Whether the last line of every forked rank that has finished has arrived.
    pub fn has_all_output(&self) -> bool {
        let mut forked =
            self.finished.iter().filter(|&&proc| matches!(self.sim.parent(proc), Actor::Keeper(_)));
        forked.all(|proc| self.sim.output().contains(&format!("{proc}\n")))
    }
}

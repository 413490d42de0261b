//! One world of the hub's own family, and its life.
//!
//! ```text
//! Starting ─▶ Running ◀─▶ Suspended
//!     └──────────┼────────────┘
//!                ├─▶ Killed ─┐
//!                └───────────┴─▶ Exited ─▶ Ended
//! ```

use super::Action;
use super::bindings::Bindings;
use super::context::{Context, Timer};
use super::departures::Departures;
use super::roster::{Loss, Roster, Usage};
use crate::engine::binding::Width;
use crate::engine::launch::{Command, LaunchEnd, SpawnId, Stop};
use crate::engine::placement::Slots;
use crate::model::{
    Binding, Cpu, Exit, OnFailure, Proc, Programs, Protocol, Settings, Time, WorldId, WorldInfo,
};
use crate::wire::control::State;
use crate::wire::link::{Deaths, Down, LinkId, NodeId, Phase, Welcome};
use crate::wire::local::Origin;
use bytes::Bytes;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

/// How long each measure has to end a world before the next is taken.
const MEASURE_TIME: Duration = Duration::from_secs(5);

/// How long after its launch has ended a world's last messages may arrive.
const LINGER: Duration = Duration::from_secs(2);

/// What a world runs.
#[derive(Default)]
pub struct Description {
    pub program: String,
    pub origin: Origin,
    /// As in [`Welcome::apps`].
    pub apps: Arc<[(u32, u32)]>,
    /// Absent unless it is spawned: by a rank, by a C program or by `brood run`.
    pub spawned: Option<Arc<Programs>>,
    /// Absent for the first world of a family.
    pub spawn: Option<SpawnId>,
    /// Whether its parent waits for every rank to connect.
    pub awaited: bool,
    /// Where it does that, if it is one of Open MPI.
    pub port: Option<Bytes>,
    pub on_failure: OnFailure,
    /// How its ranks are to be bound, and the GPUs that were chosen for each rank.
    pub width: Option<Width>,
    pub gpus: Vec<Vec<u32>>,
}

/// A node that joins.
pub struct Arrival {
    pub node: u32,
    pub link: LinkId,
    pub address: SocketAddr,
    pub orderly: bool,
    pub cpus: Vec<Cpu>,
}

/// The latest program of a family's first world, if that has one task. Other worlds keep the default.
#[derive(Clone, Copy, Default)]
pub struct Program {
    /// As in [`crate::wire::link::Up::Begins`].
    pub number: u32,
    pub wrapped: bool,
    /// Whether it has been killed, and its wrapper spared.
    pub is_killed: bool,
}

pub struct World {
    info: Arc<WorldInfo>,
    description: Description,
    parent: Option<WorldId>,
    /// The number of the parent's program that spawned it.
    pub spawned_by: u32,
    program: Program,
    born: Time,
    life: Life,
    roster: Roster,
    bindings: Bindings,
    departures: Departures,
    protocol: Option<Protocol>,
    /// Whether Slurm has suspended it, which can happen at any point of its life.
    frozen: bool,
    /// The last signal that `brood signal` sent it.
    signalled: Option<i32>,
}

enum Life {
    /// It is spawned, and this many nodes have yet to exec their programs.
    Starting(u32),
    Running,
    /// By `brood suspend`.
    Suspended,
    /// Its nodes have been told to kill it. With what is tried next.
    Killed(Measure),
    /// Its launch has ended, and its nodes are being heard out.
    Exited {
        end: LaunchEnd,
        was: Before,
    },
    /// It is remembered only as the parent of others.
    Ended,
}

/// What a world was when its launch ended.
#[derive(Clone, Copy, PartialEq)]
enum Before {
    Starting(u32),
    Running,
    Killed,
}

#[derive(Clone, Copy)]
enum Measure {
    /// The launcher kills it without the help of its nodes.
    Cancel,
    /// Its launch is no longer waited for.
    GiveUp,
}

impl World {
    pub fn new(
        info: Arc<WorldInfo>,
        mut description: Description,
        slots: &mut Slots,
        born: Time,
    ) -> Self {
        let (roster, mut bindings) =
            (Roster::new(info.id, &info.layout, slots), Bindings::default());
        for (rank, gpus) in (0..).zip(std::mem::take(&mut description.gpus)) {
            if let Some(host) = info.layout.node_of(rank).and_then(|node| roster.host(node)) {
                bindings.add(slots, (host, rank), Binding { gpus, ..Binding::default() });
            }
        }
        let spawned = description.spawned.as_deref();
        Self {
            parent: spawned.and_then(|programs| Some(programs.parent?.world)),
            life: spawned.map_or(Life::Running, |_| Life::Starting(info.layout.nodes())),
            spawned_by: 0,
            program: Program::default(),
            roster,
            bindings,
            info,
            description,
            born,
            departures: Departures::default(),
            protocol: None,
            frozen: false,
            signalled: None,
        }
    }

    /// Takes a node in and greets it. False if it is not expected.
    pub fn join(
        &mut self,
        cx: &mut Context,
        (settings, slots): (&Settings, &mut Slots),
        Arrival { node, link, address, orderly, cpus }: Arrival,
    ) -> bool {
        if self.has_exited() || !self.roster.join(node, (link, address), orderly) {
            return false;
        }
        if self.roster.all_have_joined() {
            cx.timers.cancel(Timer::Join(self.id()));
        }
        if self.is_killed() {
            cx.tell_node(link, Down::Kill { lost: None });
            return true;
        }
        let (host, ranks) =
            (self.roster.host(node), Vec::from_iter(self.info.layout.ranks_on(node)));
        let welcome = Welcome {
            bindings: self.bind(slots, node, &cpus),
            node_ranks: host
                .map_or_else(Vec::new, |host| self.bindings.number(slots, host, &ranks)),
            oversubscribed: host.is_some_and(|host| slots.is_oversubscribed(host)),
            world: self.info.clone(),
            node,
            universe: settings.universe_size.unwrap_or(slots.total().max(self.info.layout.size())),
            apps: self.description.apps.clone(),
            spawned: self.description.spawned.clone(),
            settings: Settings { on_failure: self.description.on_failure, ..settings.clone() },
        };
        cx.tell_node(link, Down::Welcome(Box::new(welcome)));
        if self.is_watched() {
            cx.tell_node(link, Down::Watch);
        }
        if !self.departures.told().is_empty() {
            let ranks = self.departures.told().iter().copied().collect();
            cx.tell_node(link, Down::Dead(self.deaths(ranks)));
        }
        if cx.timers.is_paused() {
            cx.tell_node(link, Down::Pause(true));
        }
        true
    }

    /// Chooses the cores of a node's ranks, and gives all that was chosen for each.
    fn bind(&mut self, slots: &mut Slots, node: u32, pool: &[Cpu]) -> Vec<Binding> {
        let Some(host) =
            self.roster.host(node).filter(|_| self.parent.is_some() || self.is_forked())
        else {
            return Vec::new();
        };
        let bind = |rank| {
            if let Some(width) = self.description.width {
                self.bindings.choose_cores(slots, (host, rank), pool, width);
            }
            self.bindings.of(rank)
        };
        self.info.layout.ranks_on(node).map(bind).collect()
    }

    /// A node says what Slurm has given its tasks. That counts where the hub has not chosen.
    pub fn node_is_bound(
        &mut self,
        slots: &mut Slots,
        node: u32,
        tasks: Vec<(u32, Binding)>,
        gpus: &[u32],
    ) {
        let Some(host) = self.roster.host(node) else { return };
        let local: Vec<_> = self.info.layout.ranks_on(node).collect();
        for (rank, binding) in tasks {
            let is_slurms = self.parent.is_none() && self.description.width.is_none();
            let mut binding = if is_slurms { binding } else { Binding::default() };
            if self.bindings.of(rank).gpus.is_empty() {
                let task = local.partition_point(|&other| other < rank);
                let needs = &slots.host(host).needs;
                let is_bound = needs.binds_lone_task || local.len() > 1;
                binding.gpus = if is_bound { needs.gpus.apply(task, gpus) } else { gpus.into() };
            }
            if self.departures.exit(rank).is_none() {
                self.bindings.add(slots, (host, rank), binding);
            }
        }
    }

    pub fn locate(&mut self, cx: &mut Context, seeker: LinkId, node: NodeId) -> Option<SocketAddr> {
        self.roster.locate(cx, seeker, node)
    }

    /// The links that have asked where a node listens, before it joined.
    pub fn take_seekers(&mut self, node: u32) -> Vec<LinkId> {
        self.roster.take_seekers(node)
    }

    /// A node has exec'd its programs. True if it is the last.
    pub fn node_started(&mut self) -> bool {
        match &mut self.life {
            Life::Starting(1) => self.life = Life::Running,
            Life::Exited { was: was @ Before::Starting(1), .. } => *was = Before::Running,
            Life::Starting(left) | Life::Exited { was: Before::Starting(left), .. } => {
                *left -= 1;
                return false;
            }
            _ => return false,
        }
        true
    }

    /// A rank has initialised, and so depends on every node's joining within `patience`.
    pub fn node_speaks(
        &mut self,
        cx: &mut Context,
        node: u32,
        protocol: Protocol,
        patience: Duration,
    ) {
        self.roster.set_usage(node, Usage::InUse);
        if !self.roster.all_have_joined() && self.is_live() {
            cx.timers.set_once(Timer::Join(self.id()), patience);
        }
        let watched = self.is_watched();
        self.protocol = Some(protocol);
        self.start_watch(cx, watched);
    }

    pub fn node_is_through(&mut self, node: u32, epoch: u64) {
        self.roster.set_usage(node, Usage::Through { epoch });
    }

    pub fn node_waits(&mut self, epoch: u64) {
        self.departures.note_waiting(epoch);
    }

    pub fn node_left(&mut self, cx: &mut Context, node: u32, loss: Option<Loss>) {
        self.roster.leave(node, loss);
        if loss.is_some() && matches!(self.life, Life::Killed(_)) {
            cx.timers.set_once(Timer::Kill(self.id()), MEASURE_TIME);
        }
    }

    pub fn rank_ended(
        &mut self,
        cx: &mut Context,
        slots: &mut Slots,
        (node, rank): (u32, u32),
        (exit, phase, epoch): (Exit, Phase, u64),
    ) {
        self.roster.release(slots, node, 1);
        self.bindings.release(slots, rank);
        let watched = self.is_watched();
        self.departures.add(rank, exit, phase, epoch);
        self.start_watch(cx, watched);
    }

    /// A rank's program has ended without finalizing, and its task runs on.
    pub fn rank_interrupted(&mut self, cx: &mut Context, rank: u32, exit: Exit, epoch: u64) {
        let watched = self.is_watched();
        self.departures.interrupt(rank, exit, epoch);
        self.start_watch(cx, watched);
    }

    pub fn program_begins(&mut self, number: u32, wrapped: bool) {
        self.program = Program { number, wrapped, is_killed: false };
    }

    /// Kills its one program, unless that is through.
    pub fn kill_program(&mut self, cx: &mut Context, lost: Option<Proc>) {
        self.program.is_killed |= !self.roster.all_are_through() || self.departures.is_troubled();
        if self.program.is_killed {
            self.broadcast(cx, &Down::KillProgram { number: self.program.number, lost });
        }
    }

    /// Notes that the survivors are told of these ranks. Absent if none of them is news.
    pub fn declare_dead(&mut self, ranks: Vec<u32>) -> Option<Deaths> {
        let ranks = self.departures.tell(ranks);
        (!ranks.is_empty()).then(|| self.deaths(ranks))
    }

    pub fn deaths(&self, ranks: Vec<u32>) -> Deaths {
        Deaths { world: self.id(), epoch: self.departures.epoch_of(&ranks), ranks }
    }

    /// Whether all its programs are through after a failure, and some task may run another.
    pub fn can_restart(&self) -> bool {
        let roster = &self.roster;
        self.departures.is_troubled()
            && self.is_live()
            && roster.all_are_through()
            && roster.any_is_joined()
    }

    pub fn restart(&mut self, cx: &mut Context) {
        self.departures.restart();
        (self.program.is_killed, self.signalled) = (false, None);
        let dead = self.departures.told().iter().copied().collect();
        self.broadcast(cx, &Down::Afresh { dead });
    }

    /// Whether it has run on without some nodes, and all the others have ended since.
    pub fn has_only_lost_nodes(&self) -> bool {
        let roster = &self.roster;
        self.is_live()
            && !self.departures.told().is_empty()
            && roster.all_have_joined()
            && !roster.any_is_joined()
            && roster.losses().next().is_some()
    }

    /// Once a rank has ended in a world that uses a protocol, its nodes report ranks that wait.
    pub fn is_watched(&self) -> bool {
        self.protocol.is_some() && self.departures.ranks().len() > 0
    }

    fn start_watch(&self, cx: &mut Context, watched_before: bool) {
        if self.is_watched() && !watched_before {
            self.broadcast(cx, &Down::Watch);
        }
    }

    pub fn broadcast(&self, cx: &mut Context, message: &Down) {
        for link in self.roster.links() {
            cx.tell_node(link, message.clone());
        }
    }

    pub fn set_frozen(&mut self, frozen: bool) {
        self.frozen = frozen;
    }

    pub fn set_suspended(&mut self, suspended: bool) {
        if let Life::Running | Life::Suspended = self.life {
            self.life = if suspended { Life::Suspended } else { Life::Running };
        }
    }

    pub fn note_signal(&mut self, signal: i32) {
        self.signalled = Some(signal);
    }

    /// Kills it through its nodes, and through the launcher where those cannot hear.
    pub fn kill(&mut self, cx: &mut Context, lost: Option<Proc>) {
        let id = self.id();
        match &mut self.life {
            Life::Killed(_) | Life::Exited { was: Before::Killed, .. } | Life::Ended => return,
            Life::Exited { end, was } => {
                *was = Before::Killed;
                // A launch that was killed may have left its world running.
                if let Exit::Signal(_) = end.exit {
                    cx.command(Command::Cancel(id));
                }
            }
            Life::Starting(_) | Life::Running | Life::Suspended => {
                self.life = Life::Killed(Measure::Cancel);
                cx.timers.cancel(Timer::Join(id));
                cx.timers.set(Timer::Kill(id), MEASURE_TIME);
                if let Some(spawn) = self.description.spawn {
                    cx.command(Command::Wake { spawn });
                }
                if self.frozen || self.roster.losses().next().is_some() {
                    self.cancel(cx);
                }
            }
        }
        self.broadcast(cx, &Down::Kill { lost });
    }

    fn cancel(&mut self, cx: &mut Context) {
        self.life = Life::Killed(Measure::GiveUp);
        cx.timers.set(Timer::Kill(self.id()), MEASURE_TIME);
        cx.command(Command::Cancel(self.id()));
    }

    /// The last measure has not ended it in time. `status` is the family's.
    pub fn escalate(&mut self, cx: &mut Context, status: u8) {
        match (&self.life, self.description.spawn) {
            (Life::Killed(Measure::Cancel), _) => self.cancel(cx),
            (Life::Killed(Measure::GiveUp), Some(spawn)) => {
                cx.command(Command::Stop { spawn, how: Stop::Kill });
            }
            // With all its nodes in reach it is only slow, as when it dumps core or feeds a pager.
            (Life::Killed(Measure::GiveUp), None) if !self.roster.all_are_in_reach() => {
                cx.act(Action::Abandon(status));
            }
            _ => {}
        }
    }

    pub fn launch_ended(&mut self, cx: &mut Context, end: LaunchEnd) {
        let was = match self.life {
            Life::Starting(left) => Before::Starting(left),
            Life::Running | Life::Suspended => Before::Running,
            Life::Killed(_) => Before::Killed,
            Life::Exited { .. } | Life::Ended => return,
        };
        self.life = Life::Exited { end, was };
        cx.timers.cancel(Timer::Join(self.id()));
        cx.timers.cancel(Timer::Kill(self.id()));
        cx.timers.set(Timer::Linger(self.id()), LINGER);
    }

    /// Lets go of all that it holds.
    pub fn end(&mut self, cx: &mut Context, slots: &mut Slots) {
        self.life = Life::Ended;
        self.description.spawned = None;
        self.departures = Departures::default();
        self.roster.close(cx, slots);
        self.bindings.release_all(slots);
        for timer in [Timer::Linger, Timer::Vanished, Timer::Remains, Timer::Reaction] {
            cx.timers.cancel(timer(self.id()));
        }
    }

    pub fn id(&self) -> WorldId {
        self.info.id
    }

    pub fn info(&self) -> &Arc<WorldInfo> {
        &self.info
    }

    pub fn description(&self) -> &Description {
        &self.description
    }

    pub fn parent(&self) -> Option<WorldId> {
        self.parent
    }

    /// Whether it ends with the worlds that it is connected to.
    pub fn ends_with_family(&self) -> bool {
        self.description.on_failure == OnFailure::Family
    }

    pub fn program(&self) -> Program {
        self.program
    }

    /// Whether it is a family's first world, and its only task has started the program.
    pub fn runs_lone_program(&self) -> bool {
        self.program.wrapped
    }

    /// Whether that task has not ended.
    pub fn has_wrapper(&self) -> bool {
        self.runs_lone_program() && self.is_live() && self.departures.task_runs(0)
    }

    pub fn born(&self) -> Time {
        self.born
    }

    pub fn roster(&self) -> &Roster {
        &self.roster
    }

    pub fn bindings(&self) -> &Bindings {
        &self.bindings
    }

    pub fn departures(&self) -> &Departures {
        &self.departures
    }

    pub fn protocol(&self) -> Option<Protocol> {
        self.protocol
    }

    pub fn signalled(&self) -> Option<i32> {
        self.signalled
    }

    pub fn state(&self) -> State {
        match self.life {
            Life::Exited { .. } | Life::Ended => State::Ended,
            Life::Killed(_) => State::Ending,
            _ if self.frozen => State::Frozen,
            Life::Suspended => State::Suspended,
            Life::Running if self.roster.all_have_joined() => State::Running,
            Life::Running | Life::Starting(_) => State::Starting,
        }
    }

    /// Whether its ranks may be running, and are meant to.
    pub fn is_live(&self) -> bool {
        matches!(self.life, Life::Starting(_) | Life::Running | Life::Suspended)
    }

    pub fn is_forked(&self) -> bool {
        self.description.origin == Origin::Keeper
    }

    pub fn is_paused(&self) -> bool {
        matches!(self.state(), State::Frozen | State::Suspended)
    }

    /// Whether it was spawned, and some rank has yet to exec its program.
    pub fn is_unstarted(&self) -> bool {
        matches!(self.life, Life::Starting(_) | Life::Exited { was: Before::Starting(_), .. })
    }

    pub fn is_killed(&self) -> bool {
        matches!(self.life, Life::Killed(_) | Life::Exited { was: Before::Killed, .. })
    }

    /// Whether it has been killed, or its one program has.
    pub fn is_doomed(&self) -> bool {
        self.is_killed() || self.program.is_killed
    }

    fn has_exited(&self) -> bool {
        matches!(self.life, Life::Exited { .. } | Life::Ended)
    }

    /// How its launch ended, once all its nodes have been heard out as well.
    pub fn outcome(&self) -> Option<&LaunchEnd> {
        match &self.life {
            Life::Exited { end, .. } if !self.roster.any_is_joined() => Some(end),
            _ => None,
        }
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.life, Life::Ended)
    }

    /// Whether it has ranks that may be waiting for another's.
    pub fn needs_others(&self) -> bool {
        let communicates = self.protocol.is_some() || self.description.awaited;
        communicates && !self.is_doomed() && !self.roster.all_are_through()
    }

    pub fn host(&self, node: u32) -> String {
        self.info.layout.name(node)
    }

    /// `rank 3 of step 12.0 on n2`.
    pub fn name_rank(&self, rank: u32) -> String {
        let host = self.info.layout.node_of(rank).map(|node| self.host(node)).unwrap_or_default();
        format!("{} on {host}", Proc { world: self.id(), rank })
    }
}

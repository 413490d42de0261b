//! One world of the hub's own family: its nodes and its ranks. `life` has the states that it goes
//! through.

mod life;

use super::Action;
use super::bindings::Bindings;
use super::context::{Context, Post, Timer};
use super::departures::Departures;
use super::report;
use super::roster::{Loss, Roster, Usage};
use super::spawns::Created;
use crate::engine::launch::SpawnId;
use crate::engine::placement::Slots;
use crate::model::placement::{Policy, describe};
use crate::model::{
    Binding, Cpu, Exit, OnFailure, Proc, Programs, Protocol, Settings, Time, WorldId, WorldInfo,
};
use crate::wire::control::State;
use crate::wire::link::{Deaths, Down, LinkId, NodeId, Order, Phase, Welcome};
use bytes::Bytes;
use life::Life;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

/// What a world runs.
#[derive(Default)]
pub struct Description {
    pub program: String,
    /// As in [`Welcome::apps`].
    pub apps: Arc<[(u32, u32)]>,
    /// Absent unless it is spawned: by a rank, by a C program or by `brood run`.
    pub spawned: Option<Arc<Programs>>,
    /// Whether its parent waits for every rank to connect.
    pub awaited: bool,
    /// Whether a rank's failure ends the others even if none has used a protocol.
    pub fails_as_one: bool,
    /// Where it does that, if it is one of Open MPI.
    pub port: Option<Bytes>,
    pub on_failure: OnFailure,
    /// How its ranks are to be bound, and the GPUs that were chosen for each rank.
    pub placement: Policy,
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
    /// How often its nodes have been told to start afresh.
    restarts: u32,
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
    /// Absent if this process has launched it by itself, as `srun` does its own step.
    launch: Option<SpawnId>,
    /// Whether a signal has stopped that.
    pub launch_is_stopped: bool,
    /// Whether its ranks have been sent SIGTERM, and so have time to save their work.
    is_warned: bool,
    /// The last signal that `brood signal` sent it.
    signalled: Option<i32>,
    /// Why the node that has just joined cannot be given its cores, and so is not greeted.
    pub refusal: Option<String>,
}

impl World {
    pub fn new(info: Arc<WorldInfo>, created: Created, slots: &mut Slots, born: Time) -> Self {
        let Created { launch, mut description, answer, launch_is_stopped, .. } = created;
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
            life: answer.map_or(Life::Running, Life::Starting),
            spawned_by: 0,
            program: Program::default(),
            restarts: 0,
            roster,
            bindings,
            info,
            description,
            born,
            departures: Departures::default(),
            protocol: None,
            launch,
            launch_is_stopped,
            is_warned: false,
            signalled: None,
            refusal: None,
        }
    }

    /// Takes a node in and greets it. False if it is not expected.
    pub fn join(
        &mut self,
        cx: &mut Context,
        (settings, slots): (&Settings, &mut Slots),
        Arrival { node, link, address, orderly, cpus }: Arrival,
    ) -> bool {
        if self.state() == State::Ended || !self.roster.join(node, (link, address), orderly) {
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
        let bindings = match self.bind(cx, slots, (node, &ranks), &cpus) {
            Ok(bindings) => bindings,
            Err(reason) => {
                self.refusal = Some(reason);
                return true;
            }
        };
        let welcome = Welcome {
            bindings,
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
    fn bind(
        &mut self,
        cx: &mut Context,
        slots: &mut Slots,
        (node, ranks): (u32, &[u32]),
        pool: &[Cpu],
    ) -> Result<Vec<Binding>, String> {
        let Some(host) = self.roster.host(node).filter(|_| self.launch.is_some()) else {
            return Ok(Vec::new());
        };
        let policy = &self.description.placement;
        if policy.binds() {
            self.bindings.choose_cores(slots, (host, ranks), pool, policy)?;
        }
        let bindings: Vec<_> = ranks.iter().map(|&rank| self.bindings.of(rank)).collect();
        if policy.reports {
            let lines = describe(&self.host(node), pool, ranks, &bindings);
            let text: String = lines.iter().map(|line| format!("brood: {line}\n")).collect();
            cx.act(Action::Print { text: text.into(), stdout: false });
        }
        Ok(bindings)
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
            let is_slurms = self.parent.is_none() && !self.description.placement.binds();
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

    /// Whether the hub binds the ranks of each node that joins.
    pub fn chooses_cores(&self) -> bool {
        self.launch.is_some() && self.description.placement.binds() && !self.is_doomed()
    }

    pub fn locate(&mut self, cx: &mut Context, seeker: LinkId, node: NodeId) -> Option<SocketAddr> {
        self.roster.locate(cx, seeker, node)
    }

    /// The links that have asked where a node listens, before it joined.
    pub fn take_seekers(&mut self, node: u32) -> Vec<LinkId> {
        self.roster.take_seekers(node)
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

    /// A world whose ranks have all finalized or ended is connected to no other.
    pub fn node_is_through(&mut self, cx: &mut Context, node: u32, epoch: u64) {
        self.roster.set_usage(node, Usage::Through { epoch });
        if self.roster.all_are_through() {
            cx.post(Post::Through(self.id()));
        }
    }

    pub fn node_waits(&mut self, epoch: u64) {
        self.departures.note_waiting(epoch);
    }

    /// Gives the node's link, if it still had one.
    pub fn node_left(&mut self, cx: &mut Context, node: u32, loss: Option<Loss>) -> Option<LinkId> {
        let link = self.roster.leave(node, loss);
        if loss.is_some() {
            self.press_kill(cx);
        }
        link.and(self.outcome()).inspect(|_| cx.post(Post::HeardOut(self.id())));
        link
    }

    pub fn node_vanished(&mut self, node: u32) {
        self.roster.mark_vanished(node);
    }

    /// Counts the ranks of a lost node as ended, and keeps their substitutes off its host.
    pub fn do_without(&mut self, cx: &mut Context, slots: &mut Slots, node: u32) {
        for rank in self.info.clone().layout.ranks_on(node) {
            if self.departures.task_runs(rank) {
                self.rank_ended(cx, slots, (node, rank), (Exit::Unknown, Phase::Active, 0));
            }
        }
        self.roster.host(node).inspect(|&host| slots.set_doubted(host, true));
        self.node_is_through(cx, node, 0);
    }

    /// Its launch has come to an end by itself, so a node that has lost only its server is sound.
    pub fn trust_hosts(&self, slots: &mut Slots) {
        for (node, _) in self.roster.losses().filter(|&(_, loss)| loss == Loss::Server) {
            self.roster.host(node).inspect(|&host| slots.set_doubted(host, false));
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

    pub fn rank_aborted(&mut self, rank: u32) {
        self.departures.note_abort(rank);
    }

    pub fn program_begins(&mut self, number: u32, wrapped: bool) {
        if self.parent.is_none() && self.info.layout.size() == 1 {
            self.program = Program { number, wrapped, is_killed: false };
        }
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

    /// Those of all its ranks that the survivors have not been told of.
    pub fn untold_deaths(&self) -> Deaths {
        let is_untold = |rank: &u32| !self.departures.told().contains(rank);
        self.deaths((0..self.info.layout.size()).filter(is_untold).collect())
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
        self.restarts += 1;
        self.departures.restart();
        (self.program.is_killed, self.signalled) = (false, None);
        let dead = self.departures.told().iter().copied().collect();
        self.broadcast(cx, &Down::Afresh { dead });
    }

    /// No order of the command line has the number 0, so the nodes' answers are dropped.
    pub fn order(&self, cx: &mut Context, order: Order) {
        self.broadcast(cx, &Down::Order { sequence: 0, order });
    }

    pub fn restarts(&self) -> u32 {
        self.restarts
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
        self.roster.set_frozen(frozen);
    }

    pub fn warn(&mut self) {
        self.is_warned = true;
    }

    pub fn note_signal(&mut self, signal: i32) {
        self.signalled = Some(signal);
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

    /// Whether that task has not ended, and its node server can kill the program alone.
    pub fn has_wrapper(&self) -> bool {
        self.runs_lone_program()
            && self.is_live()
            && self.departures.task_runs(0)
            && self.roster.any_is_joined()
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

    pub fn launch(&self) -> Option<SpawnId> {
        self.launch
    }

    pub fn is_warned(&self) -> bool {
        self.is_warned
    }

    pub fn has_running_ranks(&self) -> bool {
        self.departures.ranks().len() < self.info.layout.size() as usize
    }

    /// Whether it has ended or been killed, or its one program has.
    pub fn is_doomed(&self) -> bool {
        self.is_killed() || self.has_ended() || self.program.is_killed
    }

    /// Whether it has ranks that may be waiting for another's.
    pub fn needs_others(&self) -> bool {
        let communicates = self.protocol.is_some() || self.description.awaited;
        communicates && !self.is_doomed() && !self.roster.all_are_through()
    }

    pub fn host(&self, node: u32) -> String {
        self.info.layout.name(node)
    }

    pub fn describe_loss(&self, node: u32, loss: Loss) -> String {
        report::describe_loss(self.id(), &self.host(node), loss, self.roster.is_orderly(node))
    }
}

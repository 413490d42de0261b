//! What node servers report: they join and leave, and their ranks initialise and end.

use super::Hub;
use crate::engine::hub::Action;
use crate::engine::hub::context::Timer;
use crate::engine::hub::log::Entry;
use crate::engine::hub::roster::{Loss, Usage};
use crate::engine::hub::symptom::{Symptom, Waiter};
use crate::engine::hub::world::{Arrival, World};
use crate::model::{Exit, Proc, WorldId};
use crate::wire::link::{Down, LinkEnd, LinkId, NodeId, Phase, Up};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

/// A world that runs on for this long after losing a server was not cancelled.
const VANISHED_TIME: Duration = Duration::from_secs(5);

impl Hub {
    pub(super) fn node_reports(&mut self, link: LinkId, address: IpAddr, news: Up) {
        match (news, self.worlds.node_at(link)) {
            (Up::Join { proc, port, hostname, orderly, cpus }, None) => {
                let address = SocketAddr::new(address, port);
                let arrival = |node| Arrival { node, link, address, orderly, cpus };
                if self.join(proc, &hostname, arrival).is_none() {
                    self.cx.tell_node(link, Down::Kill { lost: None });
                }
            }
            (Up::Unserved { world, reason, remarks }, _) => {
                let is_first =
                    self.failures.is_empty() && self.worlds.get(world).is_some_and(World::is_live);
                if is_first && !remarks.is_empty() {
                    self.cx.act(Action::Print { text: remarks.into(), stdout: false });
                }
                Symptom::Failed(reason).post(&mut self.cx, &self.worlds, world);
                self.cx.act(Action::Close(link));
            }
            (news, Some(node)) => self.member_reports(link, node, news),
            (_, None) => {}
        }
    }

    fn join(
        &mut self,
        proc: Proc,
        hostname: &str,
        arrival: impl FnOnce(u32) -> Arrival,
    ) -> Option<()> {
        let world = self.worlds.get_mut(proc.world)?;
        let arrival = arrival(world.info().layout.node_of(proc.rank)?);
        let (link, id) = (arrival.link, NodeId { world: proc.world, node: arrival.node });
        let name = world.roster().host(id.node).map(|host| self.slots.host(host).name.clone());
        let others = self.sharing.turn().and_then(|turn| turn.others.get_key_value(&name?));
        let join = |slots: &mut _| world.join(&mut self.cx, (&self.settings, slots), arrival);
        self.slots.beside(others, join).then_some(())?;
        if let Some(host) = world.roster().host(id.node) {
            self.slots.alias(host, hostname);
            self.slots.set_doubted(host, false);
        }
        let refusal = world.refusal.take();
        for seeker in world.take_seekers(id.node) {
            self.exchange.locate(&mut self.cx, &mut self.worlds, seeker, id);
        }
        self.worlds.link(link, id);
        if let Some(reason) = refusal {
            Symptom::Failed(reason).post(&mut self.cx, &self.worlds, id.world);
        }
        Some(())
    }

    fn member_reports(&mut self, link: LinkId, from: NodeId, news: Up) {
        let (NodeId { world: id, node }, cx) = (from, &mut self.cx);
        let Some(world) = self.worlds.get_mut(id) else { return };
        match news {
            Up::Join { .. } | Up::Unserved { .. } => {}
            Up::Bound { tasks, gpus } => world.node_is_bound(&mut self.slots, node, tasks, &gpus),
            Up::Started => world.node_started(cx),
            Up::Speaks(protocol) => {
                world.node_speaks(cx, node, protocol, self.settings.start_timeout);
                self.check_waiting(id);
            }
            Up::Settled { epoch } => world.node_is_through(cx, node, epoch),
            Up::Gone { rank, exit, phase, epoch } => {
                self.rank_ended(from, rank, (exit, phase, epoch));
                self.check_waiting(id);
            }
            Up::Begins { rank, number, wrapped } => {
                world.program_begins(number, wrapped);
                // The names of the task's last program go.
                if number > 1 {
                    let proc = Proc { world: id, rank };
                    self.exchange.directory.unpublish(cx, &self.exchange.mesh, proc, &[]);
                }
            }
            Up::Interrupted { rank, exit, epoch } => {
                world.rank_interrupted(cx, rank, exit, epoch);
                self.review_exit(id, rank, exit, Phase::Active);
                self.check_waiting(id);
            }
            Up::Missed { rank, kind } => {
                Symptom::missed(world, rank, Waiter::Collective(kind)).post(cx, &self.worlds, id);
            }
            Up::Waiting { epoch } => {
                world.node_waits(epoch);
                self.check_waiting(id);
            }
            Up::Done => self.part_with(from, None),
            Up::StepdDied => self.lose(from, Loss::Stepd),
            Up::KeeperDied => self.lose(from, Loss::Keeper),
            Up::Abort { rank, code, message } => {
                world.rank_aborted(rank);
                Symptom::Aborted { rank, code, message }.post(cx, &self.worlds, id);
            }
            Up::Fail(reason) => Symptom::Failed(reason).post(cx, &self.worlds, id),
            Up::Unreachable { node, reason } => {
                Symptom::Unreachable { node, reason }.post(cx, &self.worlds, id)
            }
            Up::Describe(other) => self.exchange.describe(cx, &mut self.worlds, link, other),
            Up::Warn { topic, line } => cx.say_about(topic, line),
            Up::Log(line) => cx.act(Action::Log(format!("{}: {line}", world.host(node)))),
            Up::Frozen(frozen) => {
                world.set_frozen(frozen);
                self.spawns.note_suspension();
                if !frozen {
                    self.job.may_have_resumed(cx);
                }
            }
            Up::Warned => {
                world.warn();
                self.signals.slurm_has_sent(cx, libc::SIGTERM);
                // So that the answer is there when the first rank's end is.
                if !self.worlds.is_plain(id) {
                    self.job.ask(cx);
                }
            }
            Up::Obeyed { sequence, findings } => {
                self.orders.obeyed((link, from), sequence, findings)
            }
            Up::DeathsChecked(number) => self.death_checks.answered(cx, link, number),
            Up::Trace(note) => cx.act(Action::Trace(note)),
        }
    }

    fn rank_ended(&mut self, from: NodeId, rank: u32, ending: (Exit, Phase, u64)) {
        let (id, (exit, phase, _)) = (from.world, ending);
        if let Some(world) = self.worlds.get_mut(id) {
            world.rank_ended(&mut self.cx, &mut self.slots, (from.node, rank), ending);
        }
        self.review_exit(id, rank, exit, phase);
    }

    fn review_exit(&mut self, id: WorldId, rank: u32, exit: Exit, phase: Phase) {
        let Some(world) = self.worlds.get(id).filter(|world| !world.is_killed()) else { return };
        // A world that fails to start has no status: its spawn returns the error.
        let counts = !world.is_unstarted() && self.failures.is_empty() && exit != Exit::Code(0);
        let is_spared = |symptom: &Symptom| {
            matches!(symptom, Symptom::Exited { .. })
                && self.settings.dialect.is_some_and(|dialect| !dialect.ends_others(exit))
        };
        match Symptom::of_exit(&self.worlds, world, rank, exit, phase).filter(|it| !is_spared(it)) {
            Some(symptom) => symptom.post(&mut self.cx, &self.worlds, id),
            None if counts || exit == Exit::Unknown => {
                self.log.add(Entry::Exit { is_of_first_world: id == self.worlds.root(), exit });
            }
            None => {}
        }
    }

    /// Looks for ranks that wait for one of this world that has ended.
    fn check_waiting(&mut self, id: WorldId) {
        let Some(world) = self.worlds.get(id).filter(|world| world.is_watched()) else { return };
        if let Some(symptom) = Symptom::of_waiting(world) {
            symptom.post(&mut self.cx, &self.worlds, id);
        }
        self.exchange.check_collectives(&mut self.cx, &mut self.worlds, id);
    }

    /// A node has left: in good order, unless there is a `loss`. Nothing more of it counts.
    fn part_with(&mut self, NodeId { world: id, node }: NodeId, loss: Option<Loss>) {
        let Some(world) = self.worlds.get_mut(id) else { return };
        if let Some(link) = world.node_left(&mut self.cx, node, loss) {
            self.worlds.unlink(link);
            self.orders.link_closed(&mut self.cx, link);
        }
        self.watch_launch(id);
    }

    fn watch_launch(&mut self, id: WorldId) {
        if self.worlds.get(id).is_some_and(|world| world.roster().last_vanished().is_some()) {
            self.cx.timers.set_once(Timer::Vanished(id), VANISHED_TIME);
        }
    }

    fn lose(&mut self, from: NodeId, loss: Loss) {
        self.part_with(from, Some(loss));
        Symptom::NodeLost { node: from.node, loss }.post(&mut self.cx, &self.worlds, from.world);
    }

    /// The node's server may be gone already, or may never have come.
    pub(super) fn keeper_left(&mut self, id: WorldId, host: &str, loss: Loss) {
        let Some(world) = self.worlds.get(id) else { return };
        let node =
            world.info().layout.names().position(|name| name == host).map(|node| node as u32);
        if let Some(node) = node.filter(|&node| world.roster().loss(node) != Some(loss)) {
            self.lose(NodeId { world: id, node }, loss);
        }
    }

    /// A link has closed, which may be that of a server that has not said goodbye.
    pub(super) fn server_left(&mut self, link: LinkId, end: &LinkEnd) {
        let Some(from @ NodeId { world: id, node }) = self.worlds.node_at(link) else { return };
        let Some(world) = self.worlds.get(id) else { return };
        let loss = if *end == LinkEnd::Silent { Loss::CutOff } else { Loss::Server };
        let mut ranks: Vec<_> = world.info().layout.ranks_on(node).collect();
        ranks.retain(|&rank| world.departures().exit(rank).is_none());
        // It may have been killed between telling of its last rank and saying goodbye.
        if ranks.is_empty() && loss == Loss::Server {
            self.part_with(from, None);
            if let Some(world) = self.worlds.get_mut(id) {
                world.node_vanished(node)
            }
            return self.watch_launch(id);
        }
        let fatal = world.is_unstarted() || loss == Loss::CutOff && !self.worlds.is_plain(id);
        let (phase, epoch) = match world.roster().usage(node) {
            Usage::Unused if !fatal => (Phase::Silent, 0),
            Usage::Through { epoch } if !fatal => (Phase::Finalized, epoch),
            _ => return self.lose(from, loss),
        };
        // No rank was using the server, so nothing is hurt until one of them is waited for.
        if world.roster().is_orderly(node) {
            self.cx.timers.set_once(Timer::Vanished(id), VANISHED_TIME);
        }
        self.part_with(from, Some(loss));
        ranks
            .into_iter()
            .for_each(|rank| self.rank_ended(from, rank, (Exit::Unknown, phase, epoch)));
        self.check_waiting(id);
        if let Some(world) = self.worlds.get_mut(id) {
            world.node_is_through(&mut self.cx, node, epoch)
        }
    }

    /// Takes [`Timer::Vanished`]. A plain world does without its server.
    pub(super) fn outlived_its_server(&mut self, id: WorldId) {
        let Some(world) = self.worlds.get(id).filter(|world| world.is_live()) else { return };
        let vanished = world.roster().last_vanished().map(|node| (node, Loss::Server));
        let Some((node, loss)) = world.roster().losses().next().or(vanished) else { return };
        if !self.worlds.is_plain(id) {
            Symptom::NodeLost { node, loss }.post(&mut self.cx, &self.worlds, id);
        } else if !world.departures().any_failed() {
            self.cx.say(world.describe_loss(node, loss));
        }
    }

    /// Takes [`Timer::Join`].
    pub(super) fn nodes_are_late(&mut self, id: WorldId) {
        let Some(world) = self.worlds.get(id) else { return };
        let Some(node) = world.roster().first_expected() else { return };
        let (host, seconds) = (world.host(node), self.settings.start_timeout.as_secs_f64());
        let reason = format!(
            "node {host} of step {id} did not report within {seconds} s: see whether its tasks \
             have started, or raise BROOD_START_TIMEOUT"
        );
        Symptom::Failed(reason).post(&mut self.cx, &self.worlds, id);
    }

    /// Takes [`Timer::Linger`].
    pub(super) fn stop_listening(&mut self, id: WorldId) {
        let links = self.worlds.get(id).into_iter().flat_map(|world| world.roster().links());
        for link in links.collect::<Vec<_>>() {
            self.cx.act(Action::Close(link));
            self.link_closed(link, &LinkEnd::Closed("its step has ended".into()));
        }
    }
}

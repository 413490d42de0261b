//! What node servers report: they join and leave, and their ranks initialise and end.

use super::Hub;
use crate::engine::hub::Action;
use crate::engine::hub::addresses::Answer;
use crate::engine::hub::context::Timer;
use crate::engine::hub::diagnosis;
use crate::engine::hub::mesh::Deferred;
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
                self.note(world, Symptom::Failed(reason));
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
        world.join(&mut self.cx, (&self.settings, &mut self.slots), arrival).then_some(())?;
        if let Some(host) = world.roster().host(id.node) {
            self.slots.alias(host, hostname);
            self.slots.set_doubted(host, false);
        }
        for seeker in world.take_seekers(id.node) {
            self.locate(seeker, id);
        }
        self.worlds.link(link, id);
        Some(())
    }

    /// Tells `seeker` where a node of any hub listens, once that is known.
    pub(super) fn locate(&mut self, seeker: LinkId, node: NodeId) {
        let Some(world) = self.worlds.get_mut(node.world) else {
            return self.mesh.locate(&mut self.cx, &self.worlds, seeker, node);
        };
        if let Some(seen) = world.locate(&mut self.cx, seeker, node) {
            self.addresses.tell(&mut self.cx, world.host(node.node), Answer { seeker, node, seen });
        }
    }

    fn member_reports(&mut self, link: LinkId, from: NodeId, news: Up) {
        let (NodeId { world: id, node }, cx) = (from, &mut self.cx);
        let Some(world) = self.worlds.get_mut(id) else { return };
        match news {
            Up::Join { .. } | Up::Unserved { .. } => {}
            Up::Bound { tasks, gpus } => world.node_is_bound(&mut self.slots, node, tasks, &gpus),
            Up::Started if !world.node_started() => {}
            Up::Started => self.world_started(id),
            Up::Speaks(protocol) => {
                world.node_speaks(cx, node, protocol, self.settings.start_timeout);
                self.check_waiting(id);
            }
            Up::Settled { epoch } => self.node_is_through(from, epoch),
            Up::Gone { rank, exit, phase, epoch } => {
                self.rank_ended(from, rank, (exit, phase, epoch));
                self.check_waiting(id);
            }
            Up::Begins { rank, number, wrapped } => {
                self.program_begins(Proc { world: id, rank }, number, wrapped);
            }
            Up::Interrupted { rank, exit, epoch } => {
                world.rank_interrupted(cx, rank, exit, epoch);
                self.review_exit(id, rank, exit, Phase::Active);
                self.check_waiting(id);
            }
            Up::Missed { rank, kind } => {
                let symptom = Symptom::missed(world, rank, Waiter::Collective(kind));
                self.note(id, symptom);
            }
            Up::Waiting { epoch } => {
                world.node_waits(epoch);
                self.check_waiting(id);
            }
            Up::Done => {
                world.node_left(cx, node, None);
                self.worlds.unlink(link);
                self.orders.link_closed(cx, link);
            }
            Up::StepdDied => {
                world.node_left(cx, node, Some(Loss::Stepd));
                self.worlds.unlink(link);
                self.orders.link_closed(cx, link);
                self.note(id, Symptom::NodeLost { node, loss: Loss::Stepd });
            }
            Up::Abort { rank, code, message } => {
                self.note(id, Symptom::Aborted { rank, code, message });
            }
            Up::Fail(reason) => self.note(id, Symptom::Failed(reason)),
            Up::Describe(other) => self.describe(link, other),
            Up::Warn { topic, line } => self.account.say_about(cx, topic, line),
            Up::Log(line) => cx.act(Action::Log(format!("{}: {line}", world.host(node)))),
            Up::Frozen(frozen) => {
                world.set_frozen(frozen);
                self.spawns.note_suspension();
                if !frozen {
                    self.job.may_have_resumed(cx);
                }
            }
            // So that the answer is there when the first rank's end is.
            Up::Warned if self.worlds.is_plain(id) => {}
            Up::Warned => self.job.ask(cx),
            Up::Obeyed { sequence, findings } => {
                self.orders.obeyed((link, from), sequence, findings);
            }
            Up::Present(number) => self.roll_calls.answered(cx, link, number),
            Up::Trace(note) => cx.act(Action::Trace(note)),
        }
    }

    /// A world that this hub does not know may belong to another of the job.
    fn describe(&mut self, link: LinkId, id: WorldId) {
        if id.job == self.worlds.root().job && self.worlds.describe(id).is_none() {
            self.mesh.defer(Deferred::Describe(link, id));
        } else {
            self.worlds.introduce(&mut self.cx, link, id);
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
        if let Some(symptom) = Symptom::of_exit(&self.worlds, world, rank, exit, phase) {
            return self.note(id, symptom);
        }
        let is_root = id == self.worlds.root();
        if is_root && exit == Exit::Unknown {
            self.account.note_unknown_status();
        }
        // A world that fails to start has no status: its spawn returns the error.
        if !world.is_unstarted() && self.failures.is_empty() {
            self.account.note_status(exit.status(), !is_root);
        }
    }

    /// Looks for ranks that wait for one of this world that has ended.
    fn check_waiting(&mut self, id: WorldId) {
        let Some(world) = self.worlds.get(id).filter(|world| world.is_watched()) else { return };
        if let Some(symptom) = Symptom::of_waiting(world) {
            self.note(id, symptom);
        }
        for (what, obstacle) in self.collectives.stuck_on(&self.worlds, id) {
            self.collective_is_stuck(&what, obstacle);
        }
    }

    /// A world whose ranks have all finalized or ended is connected to no other.
    pub(super) fn node_is_through(&mut self, NodeId { world: id, node }: NodeId, epoch: u64) {
        let Some(world) = self.worlds.get_mut(id) else { return };
        world.node_is_through(node, epoch);
        if world.roster().all_are_through() {
            self.disconnect(id);
        }
    }

    pub(super) fn node_closed(&mut self, link: LinkId, end: &LinkEnd) {
        let Some(from @ NodeId { world: id, node }) = self.worlds.unlink(link) else { return };
        let plain = self.worlds.is_plain(id);
        let Some(world) = self.worlds.get_mut(id) else { return };
        let loss = if *end == LinkEnd::Silent { Loss::CutOff } else { Loss::Server };
        let (usage, layout) = (world.roster().usage(node), &world.info().layout);
        let unreported = |&rank: &u32| world.departures().exit(rank).is_none();
        let ranks: Vec<_> = layout.ranks_on(node).filter(unreported).collect();
        // It may have been killed between telling of its last rank and saying goodbye.
        if ranks.is_empty() && loss == Loss::Server {
            return world.node_left(&mut self.cx, node, None);
        }
        world.node_left(&mut self.cx, node, Some(loss));
        let fatal = world.is_unstarted() || loss == Loss::CutOff && !plain;
        let (phase, epoch) = match usage {
            Usage::Unused if !fatal => (Phase::Silent, 0),
            Usage::Through { epoch } if !fatal => (Phase::Finalized, epoch),
            _ => return self.note(id, Symptom::NodeLost { node, loss }),
        };
        // No rank was using the server, so nothing is hurt until one of them is waited for.
        if world.roster().is_orderly(node) {
            self.cx.timers.set_once(Timer::Vanished(id), VANISHED_TIME);
        }
        for rank in ranks {
            self.rank_ended(from, rank, (Exit::Unknown, phase, epoch));
        }
        self.check_waiting(id);
        self.node_is_through(from, epoch);
    }

    /// Takes [`Timer::Vanished`]. A plain world does without its server.
    pub(super) fn outlived_its_server(&mut self, id: WorldId) {
        let Some(world) = self.worlds.get(id).filter(|world| world.is_live()) else { return };
        let Some((node, loss)) = world.roster().losses().next() else { return };
        if !self.worlds.is_plain(id) {
            self.note(id, Symptom::NodeLost { node, loss });
        } else if !world.departures().any_failed() {
            self.account.say(&mut self.cx, diagnosis::describe_loss(world, node, loss));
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
        self.note(id, Symptom::Failed(reason));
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

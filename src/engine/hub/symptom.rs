//! The signs that something has gone wrong in a world.
//!
//! One cause has many symptoms: a cancelled step loses its ranks and its servers in any order, and
//! their peers crash in turn.

use super::context::{Context, Post, Timer};
use super::policy;
use super::roster::Loss;
use super::world::{Description, World};
use super::worlds::Worlds;
use crate::engine::launch::LaunchEnd;
use crate::model::{Exit, Kind, OnFailure, Proc, Time, WorldId};
use crate::wire::link::Phase;
use bytes::Bytes;
use libc::{SIGHUP, SIGINT, SIGKILL, SIGTERM};
use std::collections::BTreeSet;

/// The signals that Slurm and users end a step with.
const ENDING_SIGNALS: [i32; 4] = [SIGHUP, SIGINT, SIGKILL, SIGTERM];

#[derive(Clone, Debug, PartialEq)]
pub enum Symptom {
    /// A rank called abort.
    Aborted {
        rank: u32,
        code: Option<i32>,
        message: Bytes,
    },
    /// The world cannot go on, for a reason that is known.
    Failed(String),
    /// Another of its nodes cannot reach this one, and says so.
    Unreachable {
        node: u32,
        reason: String,
    },
    /// Its launch was killed, or ended before the ranks ran.
    LaunchEnded(LaunchEnd),
    NodeLost {
        node: u32,
        loss: Loss,
    },
    /// A rank died of a signal that may have been meant for its whole world.
    Killed {
        rank: u32,
        exit: Exit,
    },
    /// A rank failed between its init and its finalize.
    Crashed {
        rank: u32,
        exit: Exit,
    },
    /// A rank has ended, and others are known to wait for it.
    Missed {
        rank: u32,
        exit: Exit,
        by: Waiter,
    },
    /// A rank ended early, which matters unless the others are about to end as well.
    Left {
        rank: u32,
        exit: Exit,
        when: Leaving,
    },
    /// A rank has failed in a world that uses no protocol, and is to fail as one all the same.
    Exited {
        rank: u32,
        exit: Exit,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Waiter {
    Parent,
    Collective(Kind),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Leaving {
    BeforeInit,
    BeforeFinalize,
    /// After `brood signal` sent this.
    OnSignal(i32),
}

impl Symptom {
    /// What the end of a rank shows, if anything.
    pub fn of_exit(
        worlds: &Worlds,
        world: &World,
        rank: u32,
        exit: Exit,
        phase: Phase,
    ) -> Option<Self> {
        let killed = exit.signal().is_some_and(|signal| ENDING_SIGNALS.contains(&signal));
        let ordered = world.signalled().filter(|signal| {
            exit.signal() == Some(*signal) || ENDING_SIGNALS.contains(signal) && !killed
        });
        let in_family = || world.parent().is_some() || worlds.subtree(world.id()).len() > 1;
        let Description { fails_as_one, on_failure, .. } = *world.description();
        let fails_as_one =
            fails_as_one && on_failure != OnFailure::Continue && world.protocol().is_none();
        Some(match (phase, ordered) {
            (Phase::Active, Some(signal)) => {
                Self::Left { rank, exit, when: Leaving::OnSignal(signal) }
            }
            (_, None) if killed && (phase == Phase::Active || in_family()) => {
                Self::Killed { rank, exit }
            }
            (Phase::Active, _) if exit.status() != 0 => Self::Crashed { rank, exit },
            (Phase::Active, _) => Self::Left { rank, exit, when: Leaving::BeforeFinalize },
            (Phase::Silent, _) if world.description().awaited => {
                Self::missed(world, rank, Waiter::Parent)
            }
            (Phase::Silent, None) if exit.status() != 0 && fails_as_one => {
                Self::Exited { rank, exit }
            }
            _ => return None,
        })
    }

    /// What only a world's end shows: that it never started, or that it was cancelled while no rank
    /// was using its server.
    pub fn of_outcome(world: &World) -> Option<Self> {
        let end = world.outcome().filter(|_| !world.is_killed())?;
        let lost = world.roster().losses().find(|&(_, loss)| loss == Loss::Server);
        if world.is_unstarted() {
            let unexplained = Self::LaunchEnded(end.clone());
            return Some(lost.map_or(unexplained, |(node, loss)| Self::NodeLost { node, loss }));
        }
        let (node, loss) = lost?;
        let is_suspicious = match world.launch() {
            Some(_) if world.roster().is_orderly(node) => end.exit.status() != 0,
            Some(_) => end.exit.status() > 128,
            None => world.roster().is_orderly(node),
        };
        is_suspicious.then_some(Self::NodeLost { node, loss })
    }

    /// Posts it as a case of a world, with how things stand now.
    pub fn post(self, cx: &mut Context, worlds: &Worlds, id: WorldId) {
        let Some(world) = worlds.get(id) else { return };
        let (connected, rule) = (worlds.connected_to(id), policy::rule(&self, world));
        cx.post(Post::Symptom(Box::new(Case {
            number: 0,
            world: id,
            rule,
            reach: policy::reach(rule, id, worlds),
            is_survived: policy::is_survived(&self, world),
            seen: cx.now(),
            is_of_lone_program: world.runs_lone_program() && self.rank().is_some(),
            is_witnessed: connected.len() > 1 || world.has_running_ranks(),
            follows_failed_spawn: cx.timers.is_set(Timer::Reaction(id)),
            symptom: self,
            connected,
        })));
    }

    /// Whether ranks of a world wait for one of its ranks that has ended.
    pub fn of_waiting(world: &World) -> Option<Self> {
        if !world.is_watched() || world.roster().all_are_through() {
            return None;
        }
        let is_news = |rank: &u32| !world.departures().told().contains(rank);
        if let Some(rank) = world.departures().missed_in_fence().filter(is_news) {
            return Some(Self::missed(world, rank, Waiter::Collective(Kind::Fence)));
        }
        // libpmix hides a fence until all local ranks are in it, and MPICH may wait in shared
        // memory. So it must do as a sign that others have initialised, and go on.
        let rank = *world.departures().silent().first().filter(|_| world.needs_others())?;
        let exit = world.departures().exit(rank)?;
        let left = Self::Left { rank, exit, when: Leaving::BeforeInit };
        Some(Self::of_lost_rank(world, rank).unwrap_or(left))
    }

    pub fn missed(world: &World, rank: u32, by: Waiter) -> Self {
        let exit = world.departures().exit(rank).unwrap_or(Exit::Unknown);
        Self::of_lost_rank(world, rank).unwrap_or(Self::Missed { rank, exit, by })
    }

    /// A rank that counts as ended only because its node was lost is not the one to blame.
    fn of_lost_rank(world: &World, rank: u32) -> Option<Self> {
        let node = world.info().layout.node_of(rank)?;
        let loss = world.roster().loss(node)?;
        (world.departures().exit(rank) == Some(Exit::Unknown))
            .then_some(Self::NodeLost { node, loss })
    }

    pub fn rank(&self) -> Option<u32> {
        match *self {
            Self::Aborted { rank, .. }
            | Self::Killed { rank, .. }
            | Self::Crashed { rank, .. }
            | Self::Missed { rank, .. }
            | Self::Left { rank, .. }
            | Self::Exited { rank, .. } => Some(rank),
            Self::Failed(_)
            | Self::Unreachable { .. }
            | Self::LaunchEnded(_)
            | Self::NodeLost { .. } => None,
        }
    }

    /// How its rank has ended, if it is the end of one.
    pub fn exit(&self) -> Option<Exit> {
        match *self {
            Self::Killed { exit, .. }
            | Self::Crashed { exit, .. }
            | Self::Missed { exit, .. }
            | Self::Left { exit, .. }
            | Self::Exited { exit, .. } => Some(exit),
            _ => None,
        }
    }

    /// Whether it keeps its world from ever starting. In the first world of `brood run`, nobody waits
    /// for that, and a rank that has run its program fails as it would later.
    pub fn stops_start(&self, world: &World) -> bool {
        world.is_unstarted() && !(world.description().fails_as_one && self.rank().is_some())
    }

    pub fn loss(&self) -> Option<Loss> {
        if let Self::NodeLost { loss, .. } = *self { Some(loss) } else { None }
    }

    pub fn is_sigkill(&self) -> bool {
        matches!(self, Self::Killed { exit, .. } if exit.signal() == Some(SIGKILL))
    }

    /// False for a rank that is known to have exited with status 0, or to have been asked to.
    pub fn is_death(&self) -> bool {
        !matches!(self, Self::Left { exit, .. } if *exit != Exit::Unknown)
    }

    /// Whether a program might do this by itself when a spawn has returned an error, or a peer has died.
    pub fn could_be_reaction(&self) -> bool {
        match self {
            Self::Aborted { .. } => true,
            Self::Crashed { exit, .. } | Self::Missed { exit, .. } => {
                matches!(exit, Exit::Code(1..) | Exit::Wrapped(1..))
            }
            _ => false,
        }
    }

    /// The ranks that it shows to be dead.
    pub fn dead_ranks(&self, world: &World) -> Vec<u32> {
        match *self {
            Self::NodeLost { node, .. } => world.info().layout.ranks_on(node).collect(),
            Self::Left { when: Leaving::BeforeInit, .. } => world.departures().silent().into(),
            _ => self.rank().into_iter().collect(),
        }
    }

    /// The node that it is seen on, if it is of one.
    pub fn node(&self, world: &World) -> Option<u32> {
        match *self {
            Self::NodeLost { node, .. } | Self::Unreachable { node, .. } => Some(node),
            _ => world.info().layout.node_of(self.rank()?),
        }
    }

    /// Whether one would add nothing to the other, in one world.
    pub fn is_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::NodeLost { loss, .. }, Self::NodeLost { loss: other, .. }) => loss == other,
            _ => std::mem::discriminant(self) == std::mem::discriminant(other),
        }
    }
}

/// Whether a rank may end so because it has been sent SIGTERM or SIGHUP.
pub fn may_follow_term(exit: Exit) -> bool {
    exit.signal().is_none_or(|signal| matches!(signal, SIGTERM | SIGHUP))
}

/// The index of the symptom that explains the others. They come in the order seen, each with whether
/// its world is over.
///
/// The first explains those after it, with two exceptions. A rank that merely left explains least.
/// And whatever takes a whole node or launch with it may show in a rank first.
pub fn first_cause<'a>(
    symptoms: impl Iterator<Item = (&'a Symptom, bool)> + Clone,
) -> Option<usize> {
    let breadth = |(symptom, is_over): (&Symptom, bool)| match symptom {
        Symptom::NodeLost { loss: Loss::Server, .. } if !is_over => 2,
        // One cancel takes all forked worlds. The first of them to be over tells its status.
        Symptom::NodeLost { loss: Loss::Server, .. } => 3,
        Symptom::NodeLost { .. } | Symptom::LaunchEnded(_) => 4,
        Symptom::Killed { .. } => 1,
        _ => 0,
    };
    let all = symptoms.enumerate();
    let mut telling =
        all.clone().filter(|(_, (symptom, _))| !matches!(symptom, Symptom::Left { .. }));
    let (index, first) = telling.next().or_else(|| all.clone().next())?;
    if breadth(first) == 0 {
        return Some(index);
    }
    all.min_by_key(|&(_, symptom)| std::cmp::Reverse(breadth(symptom))).map(|(index, _)| index)
}

/// A symptom of a world, with how things stood when it was seen.
pub struct Case {
    pub number: u64,
    pub world: WorldId,
    pub symptom: Symptom,
    /// The worlds that were connected to it, itself included.
    pub connected: BTreeSet<WorldId>,
    /// Who else may end for it, and the worlds that this meant then.
    pub rule: OnFailure,
    pub reach: BTreeSet<WorldId>,
    /// Whether the other ranks have been told, and run on.
    pub is_survived: bool,
    pub seen: Time,
    /// Whether it is of a program whose wrapper is the only task of the family's first step.
    pub is_of_lone_program: bool,
    /// Whether other ranks were running, which may have crashed of it since.
    pub is_witnessed: bool,
    /// Whether a spawn had just returned an error to its world.
    pub follows_failed_spawn: bool,
}

impl Case {
    /// The rank whose loss PMIx clients are told of before they are killed.
    pub fn lost_rank(&self) -> Option<Proc> {
        match self.symptom {
            Symptom::Killed { rank, .. }
            | Symptom::Crashed { rank, .. }
            | Symptom::Left { rank, .. } => Some(Proc { world: self.world, rank }),
            _ => None,
        }
    }

    /// Whether its world has ended since.
    pub fn is_over(&self, worlds: &Worlds) -> bool {
        worlds.get(self.world).is_none_or(|world| world.outcome().is_some())
    }
}

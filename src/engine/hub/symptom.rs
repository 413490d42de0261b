//! The signs that something has gone wrong in a world.
//!
//! One cause has many symptoms: a cancelled step loses its ranks and its servers in any order, and
//! their peers crash in turn.

use super::roster::Loss;
use super::world::World;
use super::worlds::Worlds;
use crate::engine::launch::LaunchEnd;
use crate::model::{Exit, Kind, OnFailure, Time, WorldId};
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
            _ => return None,
        })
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
            | Self::Left { rank, .. } => Some(rank),
            Self::Failed(_) | Self::LaunchEnded(_) | Self::NodeLost { .. } => None,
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
            Self::NodeLost { node, .. } => Some(node),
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
    pub survived: bool,
    pub seen: Time,
    /// Whether it is of a program whose wrapper is the only task of the family's first step.
    pub is_of_lone_program: bool,
    /// Whether other ranks were running, which may have crashed of it since.
    pub witnessed: bool,
}

impl Case {
    /// Whether its world has ended since.
    pub fn is_over(&self, worlds: &Worlds) -> bool {
        worlds.get(self.world).is_none_or(|world| world.outcome().is_some())
    }
}

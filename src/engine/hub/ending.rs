//! Ending worlds, and which of them end together.

use super::member::Measure;
use super::{Action, Family};
use crate::model::{Proc, WorldId};
use crate::wire::link::{Down, Mesh};
use std::collections::BTreeSet;
use std::time::Duration;

/// How long each measure has to end a step before the next is taken.
const ESCALATION_TIME: Duration = Duration::from_secs(5);

impl Family {
    /// Ends worlds of any hub for one reason.
    pub(super) fn end_all(
        &mut self,
        ids: BTreeSet<WorldId>,
        reason: Option<String>,
        status: u8,
        lost: Option<Proc>,
    ) {
        self.failures.note_status(status, true);
        self.failures.unsure &= !ids.contains(&self.root) || self.worlds[&self.root].is_over();
        self.actions.extend(reason.clone().map(Action::Say));
        for id in ids {
            self.end_world(id, lost);
            let reason = || reason.clone().unwrap_or_else(|| "it was terminated on request".into());
            self.tell_owner(id, || Mesh::Fail { world: id, reason: reason(), status });
        }
    }

    pub(super) fn end_family(&mut self, reason: String, status: u8) {
        let live = self.worlds_where(|member| !member.ending && !member.is_over());
        let mut ids: BTreeSet<_> = live.into_iter().flat_map(|id| self.connected_to(id)).collect();
        ids.extend(self.spawns.parents());
        if !ids.is_empty() {
            self.end_all(ids, Some(reason), status, None);
        }
    }

    /// Kills a world of this hub through its node servers, or through Slurm where they cannot.
    pub(super) fn end_world(&mut self, id: WorldId, lost: Option<Proc>) {
        let Some(member) = self.worlds.get_mut(&id) else { return };
        if !std::mem::replace(&mut member.ending, true) && member.is_running() {
            let deaf = member.frozen || member.has_lost_node();
            let next = if deaf { Measure::DropSrun } else { Measure::Cancel };
            member.escalation = Some((self.now + ESCALATION_TIME, next));
            member.join_by = None;
            self.actions.extend(deaf.then_some(Action::Cancel(id)));
            self.broadcast(id, &Down::Kill { lost });
        }
        self.cancel_spawns(id);
    }

    pub(super) fn escalate(&mut self) {
        for (&id, member) in &mut self.worlds {
            let Some((_, measure)) = member.escalation.take_if(|(time, _)| *time <= self.now)
            else {
                continue;
            };
            if let Measure::Cancel = measure {
                member.escalation = Some((self.now + ESCALATION_TIME, Measure::DropSrun));
                self.actions.push_back(Action::Cancel(id));
            } else if let Some(spawn) = self.spawns.srun_of(id) {
                self.actions.push_back(Action::KillSrun { spawn });
            } else if member.has_lost_node() {
                self.actions.push_back(Action::Abandon(self.failures.status.unwrap_or(1)));
            }
        }
    }

    /// A world and all that fail with it.
    pub(super) fn connected_to(&self, id: WorldId) -> BTreeSet<WorldId> {
        let (mut found, mut fresh) = (BTreeSet::from([id]), vec![id]);
        while let Some(id) = fresh.pop() {
            let others = self.worlds.get(&id).into_iter().flat_map(|member| &member.connected);
            fresh.extend(others.filter(|&&other| found.insert(other)));
        }
        found
    }

    /// Makes two worlds, of any hubs, fail together or apart.
    pub(super) fn connect(&mut self, one: WorldId, other: WorldId, on: bool) {
        self.record_connection([one, other], on);
        for id in [one, other] {
            self.tell_owner(id, || Mesh::Connect { worlds: [one, other], on });
        }
    }

    pub(super) fn record_connection(&mut self, [one, other]: [WorldId; 2], on: bool) {
        let on = on && one != other && [one, other].iter().all(|&id| self.describe(id).is_some());
        for (id, other) in [(one, other), (other, one)] {
            match self.worlds.get_mut(&id) {
                Some(member) if on => member.connected.insert(other),
                Some(member) => member.connected.remove(&other),
                None => false,
            };
        }
    }
}

//! Publish and lookup. Every hub that has met the others holds all the job's names.

use super::{Asker, Family};
use crate::model::{Failure, Lifetime, Name, Proc, Reply, Request, Value, WorldId};
use crate::wire::link::Mesh;
use bytes::Bytes;
use std::time::Duration;

/// A lookup that waits.
pub struct Lookup {
    pub asker: Asker,
    keys: Vec<Bytes>,
    wait_for: usize,
}

impl Family {
    /// Whether the answer depends on what the job's other hubs know.
    pub(super) fn needs_other_hubs(&self, asker: Asker, request: &Request) -> bool {
        match request {
            Request::Publish { lifetime, .. } => *lifetime == Lifetime::Step && self.mesh.matters(),
            Request::Lookup { wait_for: 0, .. } => self.mesh.matters(),
            Request::Attach { world, connect: true } => WorldId::from_namespace(world)
                .is_some_and(|id| id.job == asker.proc.world.job && self.describe(id).is_none()),
            _ => false,
        }
    }

    pub(super) fn publish(
        &mut self,
        publisher: Proc,
        names: Vec<(Bytes, Value)>,
        lifetime: Lifetime,
    ) -> Reply {
        if names.iter().any(|(key, _)| !self.names.is_free(key, lifetime)) {
            return Reply::Failed(Failure::Duplicate);
        }
        for (key, value) in names {
            let name = Name { key, value, publisher };
            self.tell_peers(&Mesh::Publish(name.clone(), lifetime));
            self.names.insert(name, lifetime);
        }
        self.retry_lookups();
        Reply::Done
    }

    pub(super) fn unpublish(&mut self, proc: Proc, keys: &[Bytes]) -> Reply {
        let removed = self.names.remove_where(|name| match keys {
            [] => name.publisher == proc,
            keys => name.publisher.world == proc.world && keys.contains(&name.key),
        });
        if removed.is_empty() && !keys.is_empty() {
            return Reply::Failed(Failure::NotFound);
        }
        removed.into_iter().for_each(|name| self.tell_peers(&Mesh::Withdraw(name)));
        Reply::Done
    }

    pub(super) fn lookup(
        &mut self,
        asker: Asker,
        keys: Vec<Bytes>,
        wait_for: u32,
        timeout: Option<Duration>,
    ) {
        let lookup = Lookup { asker, wait_for: keys.len().min(wait_for as usize), keys };
        if self.is_answerable(&lookup) {
            return self.answer_lookup(&lookup);
        }
        self.lookups.push(lookup, timeout.map(|timeout| self.active_time() + timeout));
        // Open MPI's parents and children meet by such lookups, and need no other hub for it.
        self.search_soon(self.worlds.len() > 1);
    }

    pub(super) fn retry_lookups(&mut self) {
        for number in self.lookups.iter().map(|(number, _)| number).collect::<Vec<_>>() {
            if self.lookups.get(number).is_some_and(|lookup| self.is_answerable(lookup))
                && let Some(lookup) = self.lookups.remove(number)
            {
                self.answer_lookup(&lookup);
            }
        }
    }

    pub(super) fn expire_lookups(&mut self) {
        while let Some((_, lookup)) = self.lookups.expire(self.active_time()) {
            self.reply(lookup.asker, Reply::Failed(Failure::Timeout));
        }
    }

    fn is_answerable(&self, lookup: &Lookup) -> bool {
        self.names.find(&lookup.keys).len() >= lookup.wait_for
    }

    fn answer_lookup(&mut self, Lookup { asker, keys, .. }: &Lookup) {
        let world = asker.proc.world;
        // Under PMI a lookup is the only sign that two worlds are about to connect.
        let connects = self.worlds.get(&world).is_some_and(|member| !member.is_pmix());
        let mut found = Vec::new();
        for (name, lifetime) in self.names.find(keys) {
            if lifetime == Lifetime::FirstRead {
                self.names.remove(&name);
                self.tell_peers(&Mesh::Withdraw(name.clone()));
            }
            if connects {
                self.connect(world, name.publisher.world, true);
            }
            found.push(name);
        }
        let reply =
            if found.is_empty() { Reply::Failed(Failure::NotFound) } else { Reply::Names(found) };
        self.reply(*asker, reply);
    }
}

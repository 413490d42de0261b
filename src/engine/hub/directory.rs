//! Publish and lookup. Every hub that has met the others holds all the job's names.

use super::context::{Context, Requester, Timer};
use super::mesh::Mesh;
use super::worlds::Worlds;
use crate::engine::names::Names;
use crate::model::mpi::{Opener, Ports};
use crate::model::{Failure, Lifetime, Name, Proc, Protocol, Reply, Value, WorldId, shown};
use crate::wire::link;
use bytes::Bytes;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// How long a lookup within a family waits before other hubs are sought. Open MPI's parents and
/// children meet by such lookups, and need no other hub for it.
const SEARCH_DELAY: Duration = Duration::from_secs(2);

/// How soon a search for the server of a port is made again, if it could not be finished.
const RETRY_TIME: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Directory {
    names: Names,
    /// Those that wait for names.
    lookups: BTreeMap<u64, Lookup>,
    last: u64,
    ports: Ports,
}

pub struct Lookup {
    pub requester: Requester,
    pub keys: Vec<Bytes>,
    /// How many of the keys must be there.
    pub wait_for: usize,
}

impl Lookup {
    /// The port whose server it waits for, if no world that this hub knows has opened that.
    fn unknown_port(&self, worlds: &Worlds) -> Option<(&[u8], Opener)> {
        let (port, opener) = self.keys.iter().find_map(|key| Opener::awaited_by(key))?;
        let own = worlds.get(self.requester.proc.world)?;
        let is_parents = own.description().port.as_ref().is_some_and(|given| given == port);
        (!is_parents && !worlds.ids().any(|id| opener.may_be(id))).then_some((port, opener))
    }
}

impl Directory {
    pub fn names(&self) -> impl Iterator<Item = &(Name, Lifetime)> {
        self.names.iter()
    }

    pub fn publish(
        &mut self,
        cx: &mut Context,
        (worlds, mesh): (&mut Worlds, &Mesh),
        publisher: Proc,
        (names, lifetime): (Vec<(Bytes, Value)>, Lifetime),
    ) -> Result<(), Failure> {
        let names: Vec<_> =
            names.into_iter().map(|(key, value)| Name { key, value, publisher }).collect();
        if names.iter().any(|name| !self.names.is_free(&name.key, lifetime)) {
            return Err(Failure::Duplicate);
        }
        if !self.names.has_room_for(&names) {
            return Err(Failure::OverLimit);
        }
        for name in names {
            mesh.tell_all(cx, &link::Mesh::Publish(name.clone(), lifetime));
            self.names.insert(name, lifetime);
        }
        self.retry_lookups(cx, worlds, mesh);
        Ok(())
    }

    /// Another hub's world has published a name.
    pub fn learn(
        &mut self,
        cx: &mut Context,
        (worlds, mesh): (&mut Worlds, &Mesh),
        name: Name,
        lifetime: Lifetime,
    ) {
        self.names.insert(name, lifetime);
        self.retry_lookups(cx, worlds, mesh);
    }

    /// Another hub has withdrawn a name.
    pub fn unlearn(&mut self, name: &Name) {
        self.names.remove(name);
    }

    /// No keys means all that the rank has published.
    pub fn unpublish(
        &mut self,
        cx: &mut Context,
        mesh: &Mesh,
        proc: Proc,
        keys: &[Bytes],
    ) -> Reply {
        let removed = match keys {
            [] => self.names.remove_where(|name| name.publisher == proc),
            keys => self.names.remove_keys(keys, proc.world),
        };
        if removed.is_empty() && !keys.is_empty() {
            return Reply::Failed(Failure::NotFound);
        }
        for name in removed {
            mesh.tell_all(cx, &link::Mesh::Withdraw(name));
        }
        Reply::Done
    }

    pub fn lookup(
        &mut self,
        cx: &mut Context,
        (worlds, mesh): (&mut Worlds, &Mesh),
        lookup: Lookup,
        timeout: Option<Duration>,
    ) {
        if self.can_answer(&lookup) {
            self.answer(cx, worlds, mesh, &lookup);
            return self.retry_lookups(cx, worlds, mesh);
        }
        if self.is_hopeless(&lookup) {
            return cx.reply(lookup.requester, Reply::Failed(Failure::Unreachable));
        }
        if lookup.unknown_port(worlds).is_some() {
            cx.timers.set(Timer::Search, Duration::ZERO);
        }
        self.last += 1;
        self.lookups.insert(self.last, lookup);
        if let Some(timeout) = timeout {
            cx.timers.set(Timer::Lookup(self.last), timeout);
        }
        if !mesh.has_searched() {
            let delay = if worlds.are_several() { SEARCH_DELAY } else { Duration::ZERO };
            cx.timers.set_once(Timer::Search, delay);
        }
    }

    pub fn unknown_openers(&self, worlds: &Worlds) -> Vec<Opener> {
        let ports = self.lookups.values().filter_map(|lookup| lookup.unknown_port(worlds));
        BTreeSet::from_iter(ports.map(|(_, opener)| opener)).into_iter().collect()
    }

    /// A world has ended, and clients may be waiting at its ports.
    pub fn seek_openers(&self, cx: &mut Context, worlds: &Worlds) {
        if !self.unknown_openers(worlds).is_empty() {
            cx.timers.set(Timer::Search, Duration::ZERO);
        }
    }

    /// Fails the clients of those `openers` that a search has not found.
    pub fn searched(
        &mut self,
        cx: &mut Context,
        (worlds, mesh): (&Worlds, &Mesh),
        openers: &[Opener],
    ) {
        let is_lost = |(&number, lookup): (&u64, &Lookup)| {
            let (port, opener) = lookup.unknown_port(worlds)?;
            openers.contains(&opener).then(|| (number, lookup.requester.proc, shown(port)))
        };
        for (number, client, port) in Vec::from_iter(self.lookups.iter().filter_map(is_lost)) {
            if mesh.has_missed_some() {
                cx.timers.set_once(Timer::Search, RETRY_TIME);
                cx.say(format!(
                    "{client} waits to connect to port {port}, as the controller or the launcher \
                     of another step does not answer: see `brood ps`"
                ));
            } else if let Some(lookup) = self.take_lookup(cx, number) {
                cx.say(format!(
                    "{client} cannot connect to port {port}, which no running job of yours has \
                     opened: start the server as the same user, under brood, and keep it running"
                ));
                cx.reply(lookup.requester, Reply::Failed(Failure::Unreachable));
            }
        }
    }

    /// Takes [`Timer::Lookup`].
    pub fn expire(&mut self, cx: &mut Context, number: u64) {
        if let Some(lookup) = self.take_lookup(cx, number) {
            cx.reply(lookup.requester, Reply::Failed(Failure::Timeout));
        }
    }

    /// Drops the names and the lookups of a world that has ended.
    pub fn forget(&mut self, cx: &mut Context, id: WorldId) {
        self.names.remove_where(|name| name.publisher.world == id);
        let own = self.lookups.iter().filter(|(_, lookup)| lookup.requester.proc.world == id);
        for number in own.map(|(&number, _)| number).collect::<Vec<_>>() {
            self.take_lookup(cx, number);
        }
    }

    /// Drops the names of ranks that have died, and fails the lookups that they would have answered
    /// or have made. `ports` are those of spawns that they took part in.
    pub fn note_deaths(
        &mut self,
        cx: &mut Context,
        is_dead: impl Fn(Proc) -> bool,
        ports: Vec<Bytes>,
    ) {
        let own = self.names.iter().filter(|(name, _)| is_dead(name.publisher));
        self.ports.note_deaths(&is_dead, own, ports.clone());
        let is_stale = |name: &Name| ports.iter().any(|port| Ports::is_at(port, &name.key));
        self.names.remove_where(|name| is_dead(name.publisher) || is_stale(name));
        let fails = |lookup: &Lookup| is_dead(lookup.requester.proc) || self.is_hopeless(lookup);
        let failed = self.lookups.iter().filter(|(_, lookup)| fails(lookup));
        for number in failed.map(|(&number, _)| number).collect::<Vec<_>>() {
            if let Some(lookup) = self.take_lookup(cx, number) {
                cx.reply(lookup.requester, Reply::Failed(Failure::Unreachable));
            }
        }
    }

    fn is_hopeless(&self, lookup: &Lookup) -> bool {
        lookup.keys.iter().any(|key| self.ports.is_hopeless(key, lookup.requester.proc))
    }

    fn take_lookup(&mut self, cx: &mut Context, number: u64) -> Option<Lookup> {
        let lookup = self.lookups.remove(&number)?;
        cx.timers.cancel(Timer::Lookup(number));
        if self.lookups.is_empty() {
            cx.timers.cancel(Timer::Search);
        }
        Some(lookup)
    }

    /// An answer to a port's server lets its client have one, though that may have asked first.
    fn retry_lookups(&mut self, cx: &mut Context, worlds: &mut Worlds, mesh: &Mesh) {
        while let Some((&number, _)) = self.lookups.iter().find(|(_, open)| self.can_answer(open))
            && let Some(lookup) = self.take_lookup(cx, number)
        {
            self.answer(cx, worlds, mesh, &lookup);
        }
    }

    fn find(&self, key: &[u8], reader: Proc) -> Option<&(Name, Lifetime)> {
        Ports::find(&|key| self.names.under(key), key, reader)
    }

    fn can_answer(&self, lookup: &Lookup) -> bool {
        let is_there = |key: &&Bytes| self.find(key, lookup.requester.proc).is_some();
        lookup.keys.iter().filter(is_there).count() >= lookup.wait_for
    }

    /// Removes a name that is read once.
    fn take(&mut self, cx: &mut Context, mesh: &Mesh, name: &Name, reader: Proc) {
        // Other hubs hear of the new name first, so that the client never finds neither.
        let pair = Ports::pair(&|key| self.names.under(key), name, reader);
        let replaced = pair.map(|[servers, for_client]| {
            mesh.tell_all(cx, &link::Mesh::Publish(for_client.clone(), Lifetime::FirstRead));
            self.names.insert(for_client, Lifetime::FirstRead);
            servers
        });
        for name in replaced.iter().chain([name]) {
            self.names.remove(name);
            mesh.tell_all(cx, &link::Mesh::Withdraw(name.clone()));
        }
    }

    fn answer(&mut self, cx: &mut Context, worlds: &mut Worlds, mesh: &Mesh, lookup: &Lookup) {
        let reader = lookup.requester.proc;
        let id = reader.world;
        // Under PMI a lookup is the only sign that two worlds are about to connect.
        let connects = worlds.get(id).is_some_and(|world| world.protocol() != Some(Protocol::Pmix));
        let mut found = Vec::new();
        for key in &lookup.keys {
            let Some((name, lifetime)) = self.find(key, reader).cloned() else {
                continue;
            };
            if lifetime == Lifetime::FirstRead {
                self.take(cx, mesh, &name, reader);
                self.ports.note_read(key, reader, name.publisher);
            }
            if connects {
                mesh.connect(cx, worlds, [id, name.publisher.world], true);
            }
            found.push(Name { key: key.clone(), ..name });
        }
        let reply =
            if found.is_empty() { Reply::Failed(Failure::NotFound) } else { Reply::Names(found) };
        cx.reply(lookup.requester, reply);
    }
}

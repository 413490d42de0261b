//! The requests of ranks that their nodes cannot answer, and the parts of collectives.

use super::Hub;
use crate::engine::gather;
use crate::engine::hub::Action;
use crate::engine::hub::collectives::Obstacle;
use crate::engine::hub::context::Requester;
use crate::engine::hub::directory::Lookup;
use crate::engine::hub::mesh::Deferred;
use crate::engine::hub::symptom::{Symptom, Waiter};
use crate::model::{Collective, Failure, Lifetime, Reply, Request, WorldId, limits};
use crate::wire::link::{LinkId, Mesh, Part};

impl Hub {
    pub(super) fn asked(&mut self, requester: Requester, request: Request) {
        let needs_other_hubs = match &request {
            Request::Publish { lifetime: Lifetime::Step, .. }
            | Request::Lookup { wait_for: 0, .. } => self.mesh.may_have_others(),
            Request::Attach { world, connect: true } => {
                WorldId::from_namespace(world).is_some_and(|id| {
                    id.job == requester.proc.world.job && self.worlds.describe(id).is_none()
                })
            }
            _ => false,
        };
        if needs_other_hubs {
            self.mesh.defer(Deferred::Ask(requester, request));
        } else {
            self.serve(requester, request);
        }
    }

    pub(super) fn serve_deferred(&mut self) {
        for deferred in self.mesh.take_refreshed(&mut self.cx) {
            match deferred {
                Deferred::Ask(requester, request) => self.serve(requester, request),
                Deferred::Describe(link, id) => self.worlds.introduce(&mut self.cx, link, id),
                Deferred::Lookups => {}
            }
        }
    }

    /// Answers from what this hub knows now.
    fn serve(&mut self, requester: Requester, request: Request) {
        let (cx, proc) = (&mut self.cx, requester.proc);
        let Some(world) = self.worlds.get(proc.world).filter(|world| !world.has_ended()) else {
            return cx.reply(requester, Reply::Failed(Failure::Shutdown));
        };
        let reply = match request {
            Request::Spawn(_) if world.is_doomed() => Reply::Failed(Failure::Shutdown),
            Request::Spawn(request) => {
                if request.processes() > self.slots.free() {
                    self.roll_calls.begin(cx, &self.worlds, proc);
                }
                let width = world.bindings().width(&self.slots, proc.rank);
                self.spawns.submit(cx, (requester, Some(proc)), request, None, width);
                return;
            }
            Request::Lookup { keys, wait_for, timeout } => {
                let lookup =
                    Lookup { requester, wait_for: keys.len().min(wait_for as usize), keys };
                return self.directory.lookup(cx, (&mut self.worlds, &self.mesh), lookup, timeout);
            }
            Request::Publish { names, lifetime } => {
                let parts = (&mut self.worlds, &self.mesh);
                let outcome = self.directory.publish(cx, parts, proc, (names, lifetime));
                if outcome == Err(Failure::OverLimit) {
                    let most = limits::NAMES >> 20;
                    let line = format!(
                        "cannot publish a name, as the job's names would pass the limit of {most} \
                         MiB: unpublish some"
                    );
                    self.account.say(cx, line);
                }
                outcome.map_or_else(Reply::Failed, |()| Reply::Done)
            }
            Request::Unpublish(keys) => self.directory.unpublish(cx, &self.mesh, proc, &keys),
            Request::Attach { world, connect } => {
                let named = WorldId::from_namespace(&world);
                match named.filter(|&id| self.worlds.describe(id).is_some()) {
                    Some(other) => {
                        self.mesh.connect(cx, &mut self.worlds, [proc.world, other], connect);
                        Reply::Done
                    }
                    None if connect => Reply::Failed(Failure::UnknownWorld),
                    None => Reply::Done,
                }
            }
            Request::Log { text, stdout } => {
                // Ranks that are being killed only echo the reason.
                if !world.is_doomed() {
                    cx.act(Action::Print { text, stdout });
                }
                Reply::Done
            }
            Request::Notify(notice) => {
                if !notice.is_for_own_world {
                    self.mesh.tell_all(cx, &Mesh::Notice(notice.clone()));
                }
                self.relay(&notice, Some(requester.link));
                return self.cx.reply(requester, Reply::Done);
            }
            _ => Reply::Failed(Failure::Unsupported),
        };
        cx.reply(requester, reply);
    }

    pub(super) fn node_gathered(&mut self, link: LinkId, what: &Collective, part: Part) {
        let parts = (&mut self.worlds, &self.mesh);
        if let Err(obstacle) =
            self.collectives.node_arrived(&mut self.cx, parts, what, (link, part))
        {
            self.collective_is_stuck(what, obstacle);
        }
    }

    /// The worlds in a collective that cannot finish count as connected.
    pub(super) fn collective_is_stuck(&mut self, what: &Collective, obstacle: Obstacle) {
        let dead = if let Obstacle::Ended(proc) = obstacle { Some(proc.rank) } else { None };
        let mut own = what.members.keys().filter_map(|&id| self.worlds.get(id));
        let blamed = match obstacle {
            Obstacle::Ended(proc) => own.find(|world| world.id() == proc.world).map(|world| {
                (
                    proc.world,
                    Symptom::missed(world, proc.rank, Waiter::Collective(what.kind.clone())),
                )
            }),
            Obstacle::TooLarge => own.next().map(|world| {
                (world.id(), Symptom::Failed(gather::too_large(&what.kind, world.id())))
            }),
        };
        let Some((id, symptom)) = blamed else { return };
        for &other in what.members.keys() {
            self.mesh.connect(&mut self.cx, &mut self.worlds, [id, other], true);
        }
        // These worlds may not have been connected when its death was first told.
        if let (Some(world), Some(rank)) = (self.worlds.get(id), dead)
            && world.departures().told().contains(&rank)
        {
            let audience = what.members.keys().copied().collect();
            return self.announce(&world.deaths(vec![rank]), &audience);
        }
        self.note(id, symptom);
    }
}

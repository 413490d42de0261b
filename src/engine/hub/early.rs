//! The launcher and a world's nodes report on different roads, so a node may come before its world.
//! One whose cores are to be chosen also waits for the family's turn in its pool.

use super::Event;
use super::context::{Context, Post};
use super::sharing::Sharing;
use super::spawns::Spawns;
use super::world::World;
use super::worlds::Worlds;
use crate::model::{Proc, WorldId};
use crate::wire::link::{LinkId, Message, Up};
use std::collections::BTreeMap;

/// The events of each such node, with the world that it has named.
#[derive(Default)]
pub struct Early(BTreeMap<LinkId, (WorldId, Vec<Event>)>);

impl Early {
    /// Gives an event back, unless it must wait.
    pub fn admit(
        &mut self,
        event: Event,
        (worlds, spawns): (&Worlds, &Spawns),
        sharing: &Sharing,
    ) -> Option<Event> {
        let (Event::Message(link, ..) | Event::Closed(link, _)) = event else { return Some(event) };
        if let Event::Message(_, _, Message::Up(news)) = &event
            && let Up::Join { proc: Proc { world, .. }, .. } | Up::Unserved { world, .. } = *news
            && (may_be_announced(world, worlds, spawns)
                || chooses_cores(world, worlds) && sharing.turn().is_none())
        {
            self.0.entry(link).or_insert((world, Vec::new()));
        }
        match self.0.get_mut(&link) {
            Some((_, events)) => events.push(event),
            None => return Some(event),
        }
        None
    }

    /// Posts the events that need wait no longer.
    pub fn advance(
        &mut self,
        cx: &mut Context,
        (worlds, spawns): (&Worlds, &Spawns),
        sharing: &mut Sharing,
    ) {
        for (link, (world, events)) in std::mem::take(&mut self.0) {
            if may_be_announced(world, worlds, spawns)
                || chooses_cores(world, worlds) && sharing.ask_for_turn().is_none()
            {
                self.0.insert(link, (world, events));
            } else {
                events.into_iter().for_each(|event| cx.post(Post::Event(event)));
            }
        }
    }
}

fn chooses_cores(id: WorldId, worlds: &Worlds) -> bool {
    worlds.get(id).is_some_and(World::chooses_cores)
}

fn may_be_announced(id: WorldId, worlds: &Worlds, spawns: &Spawns) -> bool {
    worlds.get(id).is_none() && spawns.launching().next().is_some()
}

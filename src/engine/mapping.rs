//! What a [`Policy`] asks of the hosts, and the info keys that spell one.

use crate::model::placement::{
    BindTo, Level, MapBy, Parts, Policy, RankBy, Shape, Spelling, Words,
};
use crate::model::{Command, SpawnRequest, shown};
use serde::{Deserialize, Serialize};

/// The info keys that brood always honours.
const PLAIN_KEYS: [&str; 8] =
    ["on_failure", "host", "hosts", "hostfile", "wdir", "path", "env", "soft"];

const KEYS: [&str; 3] = ["map_by", "rank_by", "bind_to"];

/// How the processes of a command are spread over its hosts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Mapping {
    pub spread: Spread,
    /// Absent to number them as they are spread.
    pub order: Option<Spread>,
    /// What each needs to itself.
    pub each: Option<Parts>,
    /// What a host is taken to be made of, if nothing has said.
    pub usual: Option<Shape>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Spread {
    /// Each host is filled before the next.
    #[default]
    Fill,
    /// Each host in turn takes one for each part of this level.
    Round(Level),
    /// Each host takes this many for each part of this level.
    Per(u32, Level),
}

impl Mapping {
    pub fn of(policy: &Policy) -> Self {
        let spread = match policy.map {
            Some(MapBy::Node) => Spread::Round(Level::Node),
            Some(MapBy::Parts(Parts { level, .. })) if policy.spans => Spread::Round(level),
            Some(MapBy::Per(count, level)) => Spread::Per(count, level),
            _ => Spread::Fill,
        };
        let order = policy.rank.and_then(|rank| match rank {
            RankBy::Node { .. } => Some(Spread::Round(Level::Node)),
            RankBy::Part { level, spans: true } => Some(Spread::Round(level)),
            // The list of hosts gives the order, unless the mapping has gone round them.
            _ => matches!(spread, Spread::Round(_)).then_some(Spread::Fill),
        });
        Self { spread, order, each: policy.each, usual: None }
    }
}

/// What some of a command's keys ask for. Absent if that cannot be honoured.
fn read(command: &Command, keys: &[&str]) -> Option<Policy> {
    let [map_by, rank_by, bind_to] = KEYS.map(|key| {
        let value = command.info(key).filter(|_| keys.contains(&key))?;
        Some(String::from_utf8_lossy(value).into_owned())
    });
    let words = Words { map_by, rank_by, bind_to, ..Words::default() };
    let policy = words.read(Spelling::Brood, &|_| Err(String::new())).ok()?;
    (policy.map != Some(MapBy::Sequence)).then_some(policy)
}

/// The keys of a command that can be honoured together.
fn honoured(command: &Command) -> Vec<&'static str> {
    let mut keys = Vec::new();
    for key in KEYS.into_iter().filter(|key| command.info(key).is_some()) {
        keys.push(key);
        if read(command, &keys).is_none() {
            keys.pop();
        }
    }
    keys
}

/// What a command's info keys ask for.
pub fn policy(command: &Command) -> Policy {
    read(command, &honoured(command)).unwrap_or_default()
}

/// A world is bound in one way, which the first command to name one decides. Otherwise it is bound
/// as `inherited` says, within the parts that it is mapped to.
pub fn of_world(request: &SpawnRequest, inherited: Policy) -> Policy {
    let asked = request.commands.iter().map(policy).filter(|policy| *policy != Policy::default());
    let asked = asked.min_by_key(|policy| policy.bind.is_none() || policy.is_implied);
    match asked {
        None => inherited,
        Some(asked) if asked.bind.is_some() && !asked.is_implied => asked,
        Some(asked) => match (&asked.bind, asked.map) {
            (Some(BindTo::Mapped), _) if inherited.bind.is_none() => asked,
            // These say only that each host is filled in turn.
            (Some(BindTo::Task(_)), Some(MapBy::Parts(_))) | (None, _) => inherited,
            _ => Policy { bind: inherited.bind, is_implied: false, ..asked },
        },
    }
}

/// A command's info keys that have no effect, for the trace.
pub fn ignored(command: &Command) -> impl Iterator<Item = String> {
    let honoured = honoured(command);
    command.info.iter().filter_map(move |(key, value)| {
        let is_among = |keys: &[&str]| keys.iter().any(|known| key == known);
        match is_among(&KEYS) {
            true => (!is_among(&honoured)).then(|| format!("{}={}", shown(key), shown(value))),
            // The value of an unknown key may be a secret.
            false => (!is_among(&PLAIN_KEYS)).then(|| shown(key)),
        }
    })
}

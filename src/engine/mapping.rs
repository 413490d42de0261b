//! The info keys `map_by` and `bind_to`, with the values that Open MPI's manual gives them.

use super::binding::Width;
use crate::model::{Command, shown};

/// The info keys that brood always honours.
const PLAIN_KEYS: [&str; 8] =
    ["on_failure", "host", "hosts", "hostfile", "wdir", "path", "env", "soft"];

/// How the processes of a command are spread over its hosts.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Mapping {
    /// Each host is filled before the next.
    #[default]
    Slot,
    /// One on each host in turn.
    Node,
    /// This many on each host.
    PerNode(u32),
}

impl Mapping {
    /// Absent if the command gives none that can be honoured.
    pub fn of(command: &Command) -> Option<Self> {
        match &words(command, "map_by")?.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            ["slot" | "core" | "hwthread", ..] => Some(Self::Slot),
            ["node", ..] => Some(Self::Node),
            // Open MPI 4 writes `n` for `npernode` and `pernode`.
            ["ppr", count, "node" | "n", ..] => {
                count.parse().ok().filter(|&count| count > 0).map(Self::PerNode)
            }
            _ => None,
        }
    }
}

/// What `bind_to` asks for, which may be no binding. Absent if it cannot be honoured.
pub fn width(command: &Command) -> Option<Option<Width>> {
    match words(command, "bind_to")?[0].as_str() {
        "none" => Some(None),
        "hwthread" => Some(Some(Width::Threads)),
        "core" => Some(Some(Width::Cores)),
        "socket" | "package" => Some(Some(Width::Socket)),
        _ => None,
    }
}

/// A command's info keys that have no effect, for the trace.
pub fn ignored(command: &Command) -> impl Iterator<Item = String> {
    command.info.iter().filter_map(|(key, value)| {
        let is_honoured = match &key[..] {
            b"map_by" => Mapping::of(command).is_some(),
            b"bind_to" => width(command).is_some(),
            // The value of an unknown key may be a secret.
            _ => return PLAIN_KEYS.iter().all(|known| key != known).then(|| shown(key)),
        };
        (!is_honoured).then(|| format!("{}={}", shown(key), shown(value)))
    })
}

/// The words of a value, which has one at least. Those after the ones that count are modifiers.
fn words(command: &Command, key: &str) -> Option<Vec<String>> {
    let value = String::from_utf8_lossy(command.info(key)?).to_ascii_lowercase();
    Some(value.split(':').map(|word| word.trim().into()).collect())
}

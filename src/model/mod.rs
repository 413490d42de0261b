//! The values that every other layer speaks of: ids, layouts, requests, settings and limits.
#![forbid(unsafe_code)]

mod collective;
mod hosts;
mod ids;
mod layout;
pub mod limits;
mod request;
mod settings;
mod spawn;
mod world;

pub use collective::{Collective, Kind, Ranks, Segment};
pub use hosts::{Expand, HostSlots, parse_hosts};
pub use ids::{Proc, StepId};
pub use layout::{Layout, ranges};
pub use request::{Failure, Group, Lifetime, Name, Protocol, Reply, Request, Value};
pub use settings::{Settings, Trace};
pub use spawn::{Command, Program, SpawnRequest, soft_sizes};
pub use world::{Allocation, Exit, Host, Key, Recipe, World};

/// A point on a monotonic clock, as the time since that clock began.
pub type Time = std::time::Duration;

/// Users' bytes for a message: lossy, on one line, and cut to a length that can be read.
pub fn shown(bytes: &[u8]) -> String {
    const MOST: usize = 400;
    let mut text = String::new();
    for character in String::from_utf8_lossy(&bytes[..bytes.len().min(MOST)]).chars() {
        if character.is_control() {
            text.extend(character.escape_default());
        } else {
            text.push(character);
        }
    }
    if bytes.len() > MOST {
        text.push_str("...");
    }
    text
}

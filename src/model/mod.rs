//! The values that every other layer speaks of: ids, layouts, requests, settings and limits.
#![forbid(unsafe_code)]

mod binding;
mod collective;
pub mod gpu_variables;
pub mod gres;
mod hosts;
mod ids;
mod layout;
pub mod limits;
pub mod mpi;
pub mod output;
pub mod placement;
mod request;
mod settings;
mod spawn;
pub mod stacks;
mod text;
pub mod variables;
mod world;

pub use binding::{Binding, GpuPool, GpuRule, Share, TaskNeeds};
pub use collective::{Collective, Kind, Ranks, Segment};
pub use hosts::{
    Expand, HostEntry, HostSlots, expand_range, node_names, parse_host_entries, parse_hosts,
};
pub use ids::{LOCAL_JOB, Proc, WorldId};
pub use layout::{Layout, parse_ranges, ranges};
pub use placement::Cpu;
pub use request::{Failure, Group, Lifetime, Name, Notice, Protocol, Reply, Request, Value};
pub use settings::{
    Grace, LauncherKind, OnFailure, Oversubscribe, Pmi, Proctrack, Settings, Trace,
};
pub use spawn::{Command, Program, SpawnRequest, soft_sizes};
pub use text::{Variables, join_pair, lines, shown, split_pair, variable};
pub use world::{Allocation, Exit, Host, Key, Programs, WorldInfo};

/// A point on a monotonic clock, as the time since that clock began.
pub type Time = std::time::Duration;

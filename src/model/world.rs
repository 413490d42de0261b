//! Worlds, the allocation that they run in, and how their ranks end.

use super::split_pair;
use super::{Layout, Proc, Program, SpawnRequest, TaskNeeds, WorldId};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

/// What any node of the job may need to know of a world.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorldInfo {
    pub id: WorldId,
    pub layout: Layout,
    /// Opens links to the world's nodes.
    pub key: Key,
}

/// What a spawned world is made of.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Programs {
    /// Absent when a C program, not a rank, asked for it.
    pub parent: Option<Proc>,
    /// Each program, with how many consecutive ranks run it.
    pub programs: Vec<(u32, Program)>,
    pub preput: Vec<(Bytes, Bytes)>,
}

impl Programs {
    /// For a request whose commands get `counts` processes.
    pub fn new(request: &SpawnRequest, counts: &[u32], parent: Option<Proc>) -> Self {
        let programs = request.commands.iter().map(|command| command.to_program(request));
        Self {
            parent,
            programs: counts.iter().copied().zip(programs).collect(),
            preput: request.preput.clone(),
        }
    }

    /// The same for two worlds whose commands lead to the same files, however many ranks they have.
    pub fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        for (_, Program { argv, environment, base, wdir, path, wrapper, .. }) in &self.programs {
            let is_search_path =
                |entry: &&Bytes| split_pair(entry).is_some_and(|(name, _)| name.ends_with(b"PATH"));
            let searched: Vec<_> = environment.iter().filter(is_search_path).collect();
            (argv, searched, base, wdir, path, wrapper).hash(&mut hasher);
        }
        hasher.finish()
    }

    /// Whether a shell must start them, since they run in a container.
    pub fn need_shell(&self) -> bool {
        self.programs.iter().any(|(_, program)| program.contained || !program.wrapper.is_empty())
    }

    /// The first rank and the index of each program.
    pub fn apps(&self) -> Vec<(u32, u32)> {
        let firsts = self
            .programs
            .iter()
            .scan(0, |next, (count, _)| Some(std::mem::replace(next, *next + count)));
        firsts.zip(0..).collect()
    }
}

/// The secret that all links of one family are keyed by.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Key(pub [u8; 32]);

impl Key {
    pub fn to_text(self) -> String {
        self.0.map(|byte| format!("{byte:02x}")).concat()
    }

    pub fn from_text(digits: &str) -> Option<Self> {
        let mut key = Self([0; 32]);
        for (index, byte) in key.0.iter_mut().enumerate() {
            *byte = u8::from_str_radix(digits.get(2 * index..2 * index + 2)?, 16).ok()?;
        }
        Some(key)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("(secret)")
    }
}

/// The nodes of a job.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Allocation {
    pub hosts: Vec<Host>,
    /// Slurm's `MaxTasksPerNode`: the most tasks of one step on a node.
    pub most_per_host: u32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Host {
    pub name: String,
    /// How many tasks the job was given room for.
    pub slots: u32,
    /// The component of a heterogeneous job that it belongs to.
    pub component: Option<u32>,
    /// The job's CPUs there, which Slurm may count in cores or in threads.
    pub cpus: u32,
    /// What the first step asks for each task that runs there.
    pub needs: TaskNeeds,
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(u8),
    Signal(u8),
    /// By the kernel's SIGKILL, when its step had used up its memory.
    OutOfMemory,
    /// By its node server's SIGKILL.
    KilledByBrood,
    /// Before Linux 6.15, only a process's parent can be sure to learn it.
    Unknown,
    /// Likewise unknown, but its wrapper then exited with this status.
    Wrapped(u8),
}

impl Exit {
    pub fn from_wait_status(status: i32) -> Self {
        match status & 0x7f {
            0 => Self::Code((status >> 8) as u8),
            signal => Self::Signal(signal as u8),
        }
    }

    /// As a shell reports it; 0 if it is unknown.
    pub fn status(self) -> u8 {
        match self {
            Self::Code(code) | Self::Wrapped(code) => code,
            Self::Signal(signal) => 128 | signal,
            Self::OutOfMemory | Self::KilledByBrood => 128 | libc::SIGKILL as u8,
            Self::Unknown => 0,
        }
    }

    /// The signal that ended it.
    pub fn signal(self) -> Option<i32> {
        match self {
            Self::Signal(signal) => Some(signal.into()),
            Self::OutOfMemory | Self::KilledByBrood => Some(libc::SIGKILL),
            Self::Code(_) | Self::Unknown | Self::Wrapped(_) => None,
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Code(code) => write!(f, "exited with status {code}"),
            Self::Signal(signal) => write!(f, "was killed by signal {signal}"),
            Self::OutOfMemory => f.write_str("ran out of memory, and the kernel killed it"),
            Self::KilledByBrood => f.write_str("was killed by brood"),
            Self::Unknown | Self::Wrapped(_) => f.write_str("ended"),
        }
    }
}

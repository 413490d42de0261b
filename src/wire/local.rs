//! Messages between processes of one host, on descriptors that only they hold.

use crate::model::{Key, Layout, Pmi, Programs, WorldId};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use std::net::IpAddr;
use std::path::PathBuf;

/// The variable that carries a [`HubContact`] from `srun` to the task hook, which removes it.
pub const CONTACT_VARIABLE: &str = "SLURM_BROOD_TICKET";

/// Its value when `srun` has said why the step cannot run.
pub const NO_CONTACT: &str = "none";

/// Tells a node server among which ports to look for a hub whose own is [unknown](HubContact::UNKNOWN_PORT), as
/// `60001-63000`. Without it, the step has no hub.
pub const PORTS_VARIABLE: &str = "SLURM_BROOD_PORTS";

/// What a node server needs to reach its hub.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct HubContact {
    pub world: WorldId,
    pub port: u16,
    pub key: Key,
    /// Whether its tasks ask the server for their programs.
    pub spawned: bool,
    /// Whether the hub must be told how each node's CPUs are arranged, which takes a while to read.
    pub needs_topology: bool,
    pub pmi: Pmi,
    pub origin: Origin,
}

/// Who has started a world's tasks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Origin {
    #[default]
    Stepd,
    Keeper,
    /// The user. It is one process, which runs its program already.
    Singleton,
}

/// All that a node server does differently for each.
impl Origin {
    /// What the user knows the server's parent as.
    pub fn parent(self) -> &'static str {
        if self.is_a_step() { "slurmstepd" } else { "the keeper" }
    }

    /// What the user knows the hub's process as.
    pub fn hub(self) -> &'static str {
        if self.is_a_step() { "srun" } else { "hub" }
    }

    /// Whether the world has its slurmstepd and its cgroup to itself.
    pub fn is_a_step(self) -> bool {
        self == Self::Stepd
    }

    /// Whether the server's parent reads [`Memo`]s, and its ranks die with it.
    pub fn has_keeper(self) -> bool {
        self == Self::Keeper
    }

    /// Whether the rank ran before its server, in a process group of the user's.
    pub fn runs_already(self) -> bool {
        self == Self::Singleton
    }
}

impl HubContact {
    /// The port of an unattended step's hub, until the node server has found that.
    pub const UNKNOWN_PORT: u16 = 0;

    /// For the tasks of a step.
    pub fn to_text(self) -> String {
        let (world, port, spawned) = (self.world, self.port, u8::from(self.spawned));
        let by_port = u8::from(self.pmi != Pmi::Descriptor);
        let needs_topology = u8::from(self.needs_topology);
        format!("{world}:{port}:{spawned}:{needs_topology}:{by_port}:{}", self.key.to_text())
    }

    pub fn from_text(text: &str) -> Option<Self> {
        let mut fields = text.split(':');
        let (job, number) = fields.next()?.split_once('.')?;
        let world = WorldId::of_step(job.parse().ok()?, number.parse().ok()?);
        let port = fields.next()?.parse().ok()?;
        let spawned = fields.next()? == "1";
        let needs_topology = fields.next()? == "1";
        let pmi = if fields.next()? == "1" { Pmi::Port } else { Pmi::Descriptor };
        let key = Key::from_text(fields.next()?)?;
        Some(Self { world, port, key, spawned, needs_topology, pmi, origin: Origin::Stepd })
    }
}

/// Where a node server finds the socket that [`Call`]s come on, and the two ends of the one that
/// holds the list of what must be removed should it be killed.
pub const SERVER_FDS: [i32; 3] = [3, 4, 5];

/// A datagram to a node server from the rest of its step.
#[derive(Debug, Serialize, Deserialize)]
pub enum Call {
    /// From the task hook, with the task's PMI socket, its standard error, and the listener of its
    /// `PMI_PORT` if it has one. The server answers on the PMI socket with a frame: its PMIx port,
    /// or why it cannot serve. A singleton gets no answer.
    Task(TaskCall),
    /// From slurmstepd after a task has ended, with a socket that it waits on. The server closes
    /// that if tasks remain. Otherwise it sends a byte there, and exits. A keeper sends no socket.
    Reaped { pid: i32, wait_status: i32 },
    /// From a keeper: Slurm has sent its step SIGTERM.
    Warned,
    /// From a [spare task](RANKS_VARIABLE), whose end means nothing.
    Spare { pid: i32 },
    /// From a keeper, before any task, with the file of [`Memo::StartedPmix`] if that had one.
    StartPmix(PmixChoice),
}

/// A datagram from a node server to its keeper.
#[derive(Debug, Serialize, Deserialize)]
pub enum Memo {
    /// With a socket on which a reader of stacks asks for the keeper's help.
    ServeReader,
    /// With a file that has a snapshot of the hardware, if the server has one.
    StartedPmix(PmixChoice),
}

/// Room for either, with two paths of the greatest length.
pub const DATAGRAM: usize = 9 << 10;

/// All that the start of libpmix depends on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PmixChoice {
    /// Where to look for it, in order.
    pub libraries: Vec<PathBuf>,
    /// The node's name and its place in its world.
    pub hostname: String,
    pub node: u32,
    /// Whether the ranks have PMIx 3, which can read no later format.
    pub is_for_version_3: bool,
    /// Their libhwloc, if they can be given what that finds.
    pub hwloc: Option<PathBuf>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TaskCall {
    pub version: String,
    pub contact: HubContact,
    pub hub: IpAddr,
    pub rank: u32,
    pub local_size: u32,
    pub pid: i32,
    /// Its process group.
    pub group: i32,
    /// Whether [`Call::Reaped`] will follow.
    pub orderly: bool,
}

/// The first byte that the trampoline sends on the PMI socket, which no PMI message starts with.
/// It comes with a socket, on which the server sends a frame with the `Program`. The trampoline
/// closes that by `exec`, or first writes why it could not. Before either, it may write a remark for
/// the user, which ends with a NUL.
///
/// A task that starts a shell instead also sends a pipe. On that the shell writes one line: an empty
/// one just before its `exec`, or why it cannot go on.
pub const TRAMPOLINE: u8 = 1;

/// The variable with the script that such a shell runs. The launcher sets it, and the task
/// hook then replaces it with the rank's own.
pub const SCRIPT_VARIABLE: &str = "SLURM_BROOD_SCRIPT";

/// The size of a child's world, if its step has more tasks. Before 25.11, Slurm does not confine the
/// only task of a node to its GPUs. Such a node gets a spare task, which exits at once.
pub const RANKS_VARIABLE: &str = "SLURM_BROOD_RANKS";

/// The variable that names a child `srun`'s control socket, its true standard error, and the file
/// of its [`Orders`].
pub const CHILD_VARIABLE: &str = "BROOD_CHILD_FDS";

/// From a child `srun` to whoever launched it.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum ChildReport {
    /// The step exists.
    Created { version: String, id: WorldId, layout: Layout },
    /// Only under [`Role::Lead`]: every rank runs its program, or why not.
    Started(Result<(), String>),
}

/// To a child `srun`, which ends its step when its control socket closes.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Orders {
    /// The tasks' environment, as `NAME=value`.
    pub environment: Vec<Bytes>,
    pub role: Role,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Role {
    /// The step joins the family whose hub listens here.
    Join { job: u32, port: u16, key: Key, pmi: Pmi, needs_topology: bool },
    /// No hub launched it, so it begins a family of its own.
    Lead(Programs),
}

//! What a node's engine is told, and what it asks for.

use crate::model::gpu_variables::StepGpus;
use crate::model::stacks::Merged;
use crate::model::{
    Binding, Cpu, Exit, Failure, Key, Notice, Proc, Program, Reply, Request, WorldId, WorldInfo,
};
use crate::wire::link::{LinkEnd, LinkId, Message, Note, Task};
use crate::wire::local::HubContact;
use bytes::Bytes;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

/// What the server knows once its first task has come.
pub struct NodeSetup {
    pub contact: HubContact,
    pub hub: IpAddr,
    pub hostname: String,
    /// Where other nodes reach this one.
    pub port: u16,
    /// One of the local ranks, and how many there will be.
    pub rank: u32,
    pub tasks: u32,
    /// Whether slurmstepd tells of each task that it reaps, as it does with the SPANK hooks.
    pub orderly: bool,
    /// PMI job attributes that only this host knows.
    pub attributes: Vec<(Bytes, Bytes)>,
    /// The CPUs that a spawned world's tasks start with, which are the job's.
    pub cpus: Vec<Cpu>,
    pub gpus: StepGpus,
}

/// Whom the answer to a request is for.
pub trait Asker {
    fn rank(&self) -> u32;
}

#[derive(Debug)]
pub enum Event<T> {
    Message(LinkId, Message),
    Closed(LinkId, LinkEnd),
    /// A rank's task has come, bound to these CPUs, and waits for [`Action::Release`].
    Task(u32, Binding),
    /// Another process speaks for a rank from now on, once it has had [`Action::Admit`].
    Begins {
        rank: u32,
        /// Whether it is not the task itself, and whether its end will then be told unasked.
        wrapped: bool,
        is_watched: bool,
    },
    /// A wrapped program has ended, after its last request.
    ProgramEnded(u32, Option<Exit>),
    Request(T, Request),
    UnknownCommand(T, String),
    /// A rank has sent more, and stopped inside a message or between two.
    Progress {
        rank: u32,
        mid_message: bool,
    },
    /// What a rank did that breaks its protocol.
    Offence(u32, String),
    /// A rank's connection has closed, while its task may live on.
    HungUp(u32),
    /// The answer to [`Action::Probe`], unless that is [`Event::Died`].
    Alive(u32),
    /// A task has ended, after its last request. Some kernels do not say how.
    Died(u32, Option<Exit>),
    /// slurmstepd has reaped a task, and waits for [`Action::ReleaseStepd`] or the server's end.
    /// There is no rank if that task never came.
    Reaped(Option<u32>, Exit),
    StepdDied,
    /// A spawned task asks for its program.
    Trampoline(u32),
    /// It now runs that, or says why it cannot.
    Execed(u32, Result<(), String>),
    /// A PMIx client has connected, and waits for [`Action::ServePmix`].
    PmixClient,
    Provided(u32, Result<Bytes, Failure>),
    /// Slurm sends SIGTSTP some time before it stops a step, and SIGCONT when it resumes it.
    Frozen(bool),
    /// It sends SIGTERM when it ends a job.
    Warned,
    Surveyed(Survey),
    Examined(u64, Examination),
    StacksRead(u64, Merged),
    /// Answers [`Action::FindDying`]: the ranks whose tasks are exiting, or have exited unnoticed.
    Dying(u64, Vec<u32>),
    /// The server cannot go on, for this reason.
    Failed(String),
    Log(String),
}

/// Whether any process of the ranks is running, and whether one of those handles SIGTSTP.
#[derive(Debug)]
pub struct Survey {
    pub running: bool,
    pub catching: bool,
}

#[derive(Debug, Default)]
pub struct Examination {
    pub stepd_is_stopped: bool,
    pub tasks: Vec<Task>,
    /// The links whose other host has acknowledged nothing for some time.
    pub stalled: Vec<(LinkId, IpAddr, Duration)>,
}

#[derive(Debug)]
pub enum Action<T> {
    Reply(T, Reply),
    /// Answers a finalize, which must wait until every link has sent all that it holds: the server
    /// may be killed soon after its last rank ends.
    Farewell(T),
    Send(LinkId, Message),
    Dial {
        link: LinkId,
        address: SocketAddr,
        key: Key,
    },
    /// Send this to the hub, with the time of day.
    Trace(Note),
    /// Tell the user through a rank's standard error, as the hub cannot be told.
    Complain(String),

    /// Let a task go on to its program.
    Release(u32),
    GiveProgram(u32, Program),
    /// Read no more from a rank, but keep its socket open: closing it would crash some clients.
    Ignore(u32),
    /// See whether a task is still there.
    Probe(u32),
    /// Likewise its wrapped program, for [`Event::ProgramEnded`].
    ProbeProgram(u32),
    /// Let a rank's new program reach libpmix.
    Admit(u32),
    /// Forget all that the ranks' earlier programs have said.
    Reset,

    /// Load libpmix if need be, and pass it the clients that wait.
    ServePmix,
    /// Get a local rank's PMIx data, for [`Event::Provided`].
    Provide(u32),
    /// Tell libpmix of another world, before any reply that follows.
    Introduce(Arc<WorldInfo>),
    Forget(WorldId),
    /// Tell PMIx clients that a peer has failed.
    ReportLost(Proc),
    /// Have libpmix wait no more for a local rank, which is dead.
    Exclude(u32),
    /// Raise another node's event in the local ranks.
    Raise(Notice),

    /// Signal the tasks alone.
    Signal(i32),
    /// Signal the tasks and all their subprocesses.
    SignalAll(i32),
    /// Stop those of them that still run.
    Halt,
    Kill,
    /// Kill a wrapped program and its subprocesses.
    KillProgram(u32),
    Survey,
    Examine(u64),
    /// For [`Event::StacksRead`], which may take seconds to come.
    ReadStacks {
        sequence: u64,
        all: bool,
    },
    /// For the check of this number.
    FindDying(u64),

    ReleaseStepd,
    /// Exit, once the links have sent what they hold.
    Leave,
}

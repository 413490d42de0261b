//! What a keeper's engine is told, and what it asks of its loop.

use crate::model::output::{Buffering, Destination, Pattern, Stream};
use crate::model::{Exit, Proc, WorldId};
use crate::wire::keeper::{FromKeeper, Part, ToKeeper};
use bytes::Bytes;

pub struct KeeperSetup {
    pub host: String,
    /// False outside a job.
    pub in_step: bool,
    /// Whether Slurm signals all processes of a step, and not only its tasks.
    pub slurm_signals_ranks: bool,
}

/// The pipe or terminal of one stream of one rank. No number is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PipeId(pub usize);

#[derive(Debug)]
pub struct Pipe {
    pub id: PipeId,
    pub rank: u32,
    pub stream: Stream,
    pub to: Vec<Destination>,
    /// What each line starts with.
    pub label: Pattern,
    /// Whether a last line that has no newline gets one.
    pub ends_last_line: bool,
    pub buffering: Buffering,
    pub is_terminal: bool,
    /// Whether its rank gets the launcher's standard input.
    pub reads_input: bool,
}

/// What has been started of a part.
#[derive(Debug, Default)]
pub struct Forked {
    pub ranks: Vec<u32>,
    pub has_server: bool,
    pub pipes: Vec<Pipe>,
    /// Why that is not all of it.
    pub refusal: Option<String>,
}

/// What a part's ranks have left running, as far as their output depends on it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Remains {
    Nothing,
    /// A process that has hardly run yet, and may turn out to be a filter.
    Starting,
    /// It holds one of their streams, or has read from a pipe that has ended.
    Holder,
    /// It has come to the end of such a pipe and is at work, as `sort` or `gzip` is then.
    BusyFilter,
}

#[derive(Debug)]
pub enum Event {
    Order(ToKeeper),
    LauncherLost,
    /// Slurm has sent the keepers' step this signal.
    Signalled(i32),
    Forked(WorldId, Forked),
    RankEnded(Proc, Exit),
    ServerEnded(WorldId, Exit),
    /// A process has ended that a rank had left behind.
    OrphanEnded,
    Examined(WorldId, Remains),
    Swept(WorldId),
    Readable(PipeId),
    Read(PipeId, Bytes),
    /// All that was written to it has been read, and it is closed.
    PipeEnded(PipeId),
    /// With the reason, if the text could not be written.
    FileWritten {
        world: WorldId,
        length: usize,
        failure: Option<String>,
    },
}

#[derive(Debug)]
pub enum Action {
    Send(FromKeeper),
    /// Start a node server and the ranks, for [`Event::Forked`].
    Fork(Box<Part>),
    /// Start the server of the next world ahead of need.
    StartSpareServer,
    /// Tell a node server that Slurm has sent SIGTERM.
    WarnServer(WorldId),
    SignalServer(WorldId, i32),
    /// Only the processes that the keeper has forked, as Slurm signals only its tasks.
    SignalRanks(WorldId, i32),
    /// Kill the ranks and all that they have started.
    KillRanks(WorldId),
    /// See what the ranks have left, for [`Event::Examined`].
    Examine(WorldId),
    /// Remove the files of a node server that was killed, for [`Event::Swept`].
    Sweep(WorldId),
    /// Nothing is left of a part.
    Forget(WorldId),
    /// Read what a pipe holds now and close it, for [`Event::Read`] and [`Event::PipeEnded`].
    Cut(PipeId),
    /// Append to a file on this node, for [`Event::FileWritten`].
    WriteFile {
        world: WorldId,
        name: Bytes,
        text: Bytes,
    },
    /// For the ranks that read the standard input. Empty at its end.
    Input(Bytes),
}

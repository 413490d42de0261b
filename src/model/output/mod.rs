//! The standard streams of forked ranks: where they go, and what is put before each line.

mod exit_list;
mod lines;
mod pattern;
mod srun;

pub use exit_list::ExitList;
pub use lines::{Date, Heading, Lines, Moment, Writer};
pub use pattern::{Field, Pattern};
pub use srun::Lookup;

use super::{Layout, Proc};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// What the user has asked of a family's streams.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OutputRules {
    pub label: Label,
    pub buffering: Buffering,
    /// With this, each rank's standard output is a raw terminal, so that its library holds no line
    /// back.
    pub terminal: Option<Terminal>,
    /// Without these, a stream goes to the launcher's own.
    pub stdout: Option<Files>,
    pub stderr: Option<Files>,
    /// Whether standard error goes wherever standard output does.
    pub merges_stderr: bool,
    pub input: Readers,
    /// Whether the launcher ends by printing how each rank has ended.
    pub exit_codes: Option<ExitCodes>,
}

/// What each line starts with.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Label {
    #[default]
    None,
    /// `0: text`, and a last line always gets its newline.
    Srun,
    Pattern(Pattern),
}

/// What becomes of a line that has no end yet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Buffering {
    /// It waits for its end, as under `srun`.
    Held,
    /// It is passed on after a moment, as it may be a prompt or a progress bar. If another rank
    /// then writes, a newline is put between them.
    #[default]
    Briefly,
    /// It is passed on at once, and nothing is added.
    None,
}

/// The size of a terminal, which is 0 where it is not known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Terminal {
    pub rows: u16,
    pub columns: u16,
}

/// The files that one stream of all ranks goes to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Files {
    /// The value of `srun --output` or `--error`. `srun` has emptied its own files.
    Srun(Bytes),
    /// On the launcher's host, where ranks may share one. Each is emptied at the start, and made
    /// when it is first written to.
    AtLauncher(Pattern),
    /// On the rank's node. Each is made afresh at the start, so its name must be the rank's own.
    /// With `copy`, the text goes to the launcher's stream as well.
    OnNode { name: Pattern, copy: bool },
}

/// The ranks of the first world that get the launcher's standard input, each all of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Readers {
    All,
    /// If there are none, the launcher leaves its input unread.
    Ranks(Vec<u32>),
}

impl Default for Readers {
    fn default() -> Self {
        Self::Ranks(vec![0])
    }
}

/// The launcher whose list of exit codes is imitated.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ExitCodes {
    Hydra,
    Intel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// Where one stream of one rank goes.
#[derive(Clone, Debug, PartialEq)]
pub enum Destination {
    Launcher(Target),
    /// A file on the rank's own node, which is added to.
    File(Bytes),
    /// One that the rank makes afresh before it starts, with its directory.
    NewFile(Bytes),
}

/// A place on the launcher's host.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Target {
    Standard(Stream),
    File(Bytes),
    /// A file that keeps nothing of earlier runs.
    NewFile(Bytes),
}

impl Target {
    /// Opened by their names, the standard streams would be emptied, and they may be a job's log.
    fn named(name: Bytes) -> Self {
        match &name[..] {
            b"/dev/stdout" | b"/dev/fd/1" | b"/proc/self/fd/1" => Self::Standard(Stream::Stdout),
            b"/dev/stderr" | b"/dev/fd/2" | b"/proc/self/fd/2" => Self::Standard(Stream::Stderr),
            _ => Self::NewFile(name),
        }
    }
}

/// One stream of one rank.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub proc: Proc,
    pub stream: Stream,
    pub layout: &'a Layout,
    pub node: u32,
}

impl OutputRules {
    /// What each line of a stream starts with.
    pub fn label(&self, source: Source) -> Pattern {
        match &self.label {
            Label::None => Pattern::default(),
            Label::Srun => {
                let Proc { world, rank } = source.proc;
                let family = if world.fork > 0 { format!("[{world}] ") } else { String::new() };
                let width = source.layout.size().saturating_sub(1).to_string().len();
                Pattern::literal(format!("{family}{rank:width$}: "))
            }
            Label::Pattern(pattern) => pattern.of(source),
        }
    }

    pub fn destinations(&self, source: Source, variable: Lookup) -> Vec<Destination> {
        let stream = if self.merges_stderr { Stream::Stdout } else { source.stream };
        let name = |pattern: &Pattern| pattern.of(Source { stream, ..source }).file_name();
        let standard = Destination::Launcher(Target::Standard(stream));
        match if stream == Stream::Stdout { &self.stdout } else { &self.stderr } {
            None => vec![standard],
            Some(Files::Srun(text)) => vec![srun::destination(text, stream, source.proc, variable)],
            Some(Files::AtLauncher(pattern)) => {
                vec![Destination::Launcher(Target::named(name(pattern)))]
            }
            Some(Files::OnNode { name: pattern, copy }) => {
                let file = Destination::NewFile(name(pattern));
                [file].into_iter().chain(copy.then_some(standard)).collect()
            }
        }
    }
}

impl Readers {
    pub fn include(&self, rank: u32) -> bool {
        match self {
            Self::All => true,
            Self::Ranks(ranks) => ranks.contains(&rank),
        }
    }

    pub fn are_on(&self, layout: &Layout, node: u32) -> bool {
        match self {
            Self::All => true,
            Self::Ranks(ranks) => ranks.iter().any(|&rank| layout.node_of(rank) == Some(node)),
        }
    }

    /// Refuses a rank that a world of this size lacks.
    pub fn check(&self, size: u32) -> Result<(), String> {
        let Self::Ranks(ranks) = self else { return Ok(()) };
        match ranks.iter().find(|&&rank| rank >= size) {
            Some(rank) => Err(format!(
                "the standard input cannot go to rank {rank}: name one below {size}, or start more"
            )),
            None => Ok(()),
        }
    }
}

impl std::str::FromStr for Readers {
    type Err = String;

    /// `all`, `none`, or ranks as in `0,2-3`.
    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "all" => Ok(Self::All),
            "none" => Ok(Self::Ranks(Vec::new())),
            _ => super::parse_ranges(text)
                .filter(|ranks| !ranks.is_empty())
                .map(Self::Ranks)
                .ok_or_else(|| format!("`{text}` is not `all`, `none` or ranks such as 0,2-3")),
        }
    }
}

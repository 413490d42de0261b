//! Where the output of forked ranks goes, and how it is cut into lines.

use super::{Proc, limits};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// What the user has asked of a family's output.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OutputRules {
    pub label: Label,
    pub buffering: Buffering,
    /// The values of `srun --output` and `--error`.
    pub stdout: Option<Bytes>,
    pub stderr: Option<Bytes>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Label {
    #[default]
    None,
    /// `0: text`
    Srun,
    /// `[0] text`
    Mpiexec,
}

/// What becomes of a line that has no end yet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Buffering {
    #[default]
    Held,
    /// It is passed on after a moment, as it may be a prompt.
    Briefly,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// Where one stream of one rank goes.
#[derive(Clone, Debug, PartialEq)]
pub enum Destination {
    Launcher(Target),
    /// A file on the rank's own node.
    File(Bytes),
}

/// A place on the launcher's host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Target {
    Standard(Stream),
    File(Bytes),
}

/// Gives the value of one of a rank's variables.
pub type Lookup<'a> = &'a dyn Fn(&str) -> Option<Bytes>;

impl OutputRules {
    /// What each line of a rank starts with, in a world of `size` ranks.
    pub fn prefix(&self, Proc { world, rank }: Proc, size: u32) -> String {
        let family = if world.fork > 0 { format!("[{world}] ") } else { String::new() };
        let width = size.saturating_sub(1).to_string().len();
        match self.label {
            Label::None => String::new(),
            Label::Srun => format!("{family}{rank:width$}: "),
            Label::Mpiexec => format!("{family}[{rank}] "),
        }
    }

    /// Reads the options as Slurm does.
    pub fn destination(&self, stream: Stream, proc: Proc, variable: Lookup) -> Destination {
        let own = self.stderr.as_ref().filter(|_| stream == Stream::Stderr);
        let standard = Destination::Launcher(Target::Standard(stream));
        let Some(pattern) = own.or(self.stdout.as_ref()) else { return standard };
        let only_rank = str::from_utf8(pattern).ok().and_then(|text| text.parse::<u32>().ok());
        if pattern.eq_ignore_ascii_case(b"all") || only_rank == Some(proc.rank) {
            standard
        } else if pattern.eq_ignore_ascii_case(b"none") || only_rank.is_some() {
            Destination::File("/dev/null".into())
        } else {
            fill_in(pattern, proc, variable)
        }
    }
}

/// A name that differs between ranks or nodes is that of a file on the node.
fn fill_in(pattern: &[u8], Proc { world, rank }: Proc, variable: Lookup) -> Destination {
    // A backslash anywhere turns Slurm's patterns off.
    if pattern.contains(&b'\\') {
        let name = pattern.iter().copied().filter(|&byte| byte != b'\\');
        return Destination::Launcher(Target::File(name.collect()));
    }
    let (mut name, mut rest, mut on_node) = (Vec::new(), pattern, false);
    while let Some(at) = rest.iter().position(|&byte| byte == b'%') {
        name.extend(&rest[..at]);
        let digits = rest[at + 1..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        let end = rest.len().min(at + digits + 2);
        let width = String::from_utf8_lossy(&rest[at + 1..][..digits]).parse().unwrap_or(0);
        let width: usize = width.min(10);
        let number = |number: u32| Bytes::from(format!("{number:0width$}"));
        let numbered = |name| str::from_utf8(&variable(name)?).ok()?.parse().ok();
        let (letter, task) = (rest.get(at + digits + 1), numbered("SLURM_ARRAY_TASK_ID"));
        let step = || format!("{:0width$}.{}", world.number, world.fork);
        on_node |= matches!(letter, Some(b't' | b'n' | b'N'));
        name.extend(match letter {
            Some(b'%') => "%".into(),
            Some(b'A') => number(numbered("SLURM_ARRAY_JOB_ID").unwrap_or(world.job)),
            Some(b'a') => number(task.unwrap_or(u32::MAX - 1)),
            Some(b'b') => number(task.unwrap_or(u32::MAX - 1) % 10),
            Some(b'j') => number(world.job),
            Some(b'J') => format!("{:0width$}.{}.{}", world.job, world.number, world.fork).into(),
            Some(b's') => step().into(),
            Some(b't') => number(rank),
            Some(b'n') => number(numbered("SLURM_NODEID").unwrap_or(0)),
            Some(b'N') => variable("SLURMD_NODENAME").unwrap_or_default(),
            Some(b'u') => variable("SLURM_JOB_USER").unwrap_or_default(),
            Some(b'x') => variable("SLURM_JOB_NAME").unwrap_or_default(),
            _ => Bytes::copy_from_slice(&rest[at..end]),
        });
        rest = &rest[end..];
    }
    name.extend(rest);
    if on_node {
        Destination::File(name.into())
    } else {
        Destination::Launcher(Target::File(name.into()))
    }
}

/// Cuts one stream into whole lines, and labels them.
pub struct Lines {
    prefix: String,
    held: Vec<u8>,
    /// Whether the start of the current line has been passed on.
    inside: bool,
}

impl Lines {
    pub fn new(prefix: String) -> Self {
        Self { prefix, held: Vec::new(), inside: false }
    }

    /// Takes more of the stream, and gives the lines that are now whole.
    pub fn push(&mut self, more: &[u8]) -> Vec<u8> {
        let whole = more.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        self.held.extend_from_slice(&more[..whole]);
        let mut text = if whole > 0 { self.flush() } else { Vec::new() };
        self.held.extend_from_slice(&more[whole..]);
        if self.held.len() > limits::OUTPUT_LINE {
            text.extend(self.flush());
        }
        text
    }

    pub fn holds_text(&self) -> bool {
        !self.held.is_empty()
    }

    /// Gives what is held, whole or not.
    pub fn flush(&mut self) -> Vec<u8> {
        let held = std::mem::take(&mut self.held);
        if self.prefix.is_empty() {
            return held;
        }
        let mut text = Vec::new();
        for line in held.split_inclusive(|&byte| byte == b'\n') {
            if !self.inside {
                text.extend(self.prefix.as_bytes());
            }
            text.extend(line);
            self.inside = !line.ends_with(b"\n");
        }
        text
    }

    /// The stream has ended. A labelled one always ends with a newline, as under `srun`.
    pub fn finish(&mut self) -> Vec<u8> {
        let mut text = self.flush();
        text.extend(std::mem::take(&mut self.inside).then_some(b'\n'));
        text
    }
}

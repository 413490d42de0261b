//! Where ranks are in their code, as `brood stacks` shows it.

use super::WorldId;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

/// Longer names of functions push their place to the right, and leave the other lines alone.
const NAME_COLUMN: usize = 48;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Frame {
    /// `??` if it has no symbol.
    pub function: String,
    pub place: Place,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Place {
    /// The frame stands for a whole call into a library, or its code is in no file.
    Omitted,
    Source {
        file: String,
        line: u32,
    },
    /// A file without debug information, and the address that `addr2line` would take. The
    /// innermost frame has none, as ranks that spin there would all differ.
    Object {
        file: String,
        address: Option<u64>,
    },
}

/// One thread, or several of a rank that are alike.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Thread {
    /// As `3 threads worker` or `process sleep`. The rank's main thread has none.
    pub title: Option<String>,
    /// What is unusual about it, or why it has no frames.
    pub note: Option<String>,
    /// The innermost first.
    pub frames: Vec<Frame>,
}

/// What one rank is doing: its main thread, and then any others that are shown.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Stack(pub Vec<Thread>);

/// Ranks as ascending runs, which do not touch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RankSet(Vec<Range<u32>>);

/// The ranks of one world that have each stack.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Merged(pub BTreeMap<Stack, RankSet>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub step: WorldId,
    pub ranks: RankSet,
    /// Present if all the ranks are on one node.
    pub node: Option<String>,
    pub stack: Stack,
}

impl Stack {
    /// Of a rank that was not read.
    pub fn of_note(note: impl Into<String>) -> Self {
        Self(vec![Thread { note: Some(note.into()), ..Thread::default() }])
    }

    fn is_in_mpi(&self) -> bool {
        let mut frames = self.0.iter().flat_map(|thread| &thread.frames);
        frames.any(|frame| frame.function.starts_with("MPI"))
    }
}

impl RankSet {
    pub fn of(rank: u32) -> Self {
        Self(std::iter::once(rank..rank + 1).collect())
    }

    pub fn add(&mut self, other: &Self) {
        for run in &other.0 {
            let first = self.0.partition_point(|own| own.end < run.start);
            let after = self.0.partition_point(|own| own.start <= run.end);
            let touched = self.0[first..after].iter();
            let whole = touched
                .fold(run.clone(), |all, own| all.start.min(own.start)..all.end.max(own.end));
            self.0.splice(first..after, [whole]);
        }
    }

    pub fn contains(&self, rank: u32) -> bool {
        let run = self.0.get(self.0.partition_point(|run| run.end <= rank));
        run.is_some_and(|run| run.contains(&rank))
    }

    pub fn count(&self) -> usize {
        self.0.iter().map(ExactSizeIterator::len).sum()
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.0.iter().cloned().flatten()
    }
}

impl Merged {
    pub fn add(&mut self, stack: Stack, ranks: &RankSet) {
        self.0.entry(stack).or_default().add(ranks);
    }
}

/// Puts the likely culprits first: the smallest groups, and among equals those outside MPI.
pub fn sort(groups: &mut [Group]) {
    groups.sort_by_cached_key(|Group { step, ranks, stack, .. }| {
        (ranks.count(), stack.is_in_mpi(), *step, ranks.iter().next())
    });
}

/// `rank 2`, or `ranks 0-1,3`.
impl fmt::Display for RankSet {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let runs = self.0.iter().map(|run| match run.len() {
            1 => run.start.to_string(),
            _ => format!("{}-{}", run.start, run.end - 1),
        });
        let noun = if self.count() == 1 { "rank" } else { "ranks" };
        write!(f, "{noun} {}", runs.collect::<Vec<_>>().join(","))
    }
}

/// Without the file's directory.
impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let name = |file: &str| file.rsplit('/').next().unwrap_or_default().to_owned();
        match self {
            Self::Omitted => Ok(()),
            Self::Source { file, line } => write!(f, "{}:{line}", name(file)),
            Self::Object { file, address: None } => f.write_str(&name(file)),
            Self::Object { file, address: Some(at) } => write!(f, "{}+{at:#x}", name(file)),
        }
    }
}

/// The report as users read it.
pub fn text(groups: &[Group]) -> String {
    let frames = groups.iter().flat_map(|group| &group.stack.0).flat_map(|thread| &thread.frames);
    let widths = frames.map(|frame| frame.function.chars().count());
    let width = widths.filter(|&width| width <= NAME_COLUMN).max().unwrap_or(0);
    let mut lines = Vec::new();
    for Group { step, ranks, node, stack } in groups {
        let node = node.as_ref().map(|node| format!(" ({node})")).unwrap_or_default();
        lines.push(format!("{step} {ranks}{node}"));
        for Thread { title, note, frames } in &stack.0 {
            lines.extend(title.iter().map(|title| format!("  {title}:")));
            let indent = if title.is_some() { "    " } else { "  " };
            lines.extend(note.iter().map(|note| format!("{indent}[{note}]")));
            let line =
                |Frame { function, place }: &_| format!("{indent}{function:width$}   {place}");
            lines.extend(frames.iter().map(line));
        }
    }
    lines.iter().flat_map(|line| [line.trim_end(), "\n"]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_that_come_in_any_order_become_the_fewest_runs() {
        let mut ranks = RankSet::default();
        for rank in [7, 0, 5, 3, 1, 4, 9, 4] {
            ranks.add(&RankSet::of(rank));
        }
        assert_eq!((ranks.to_string().as_str(), ranks.count()), ("ranks 0-1,3-5,7,9", 7));
        let held: Vec<_> = (0..12).filter(|&rank| ranks.contains(rank)).collect();
        assert_eq!(held, ranks.iter().collect::<Vec<_>>());
        ranks.add(&RankSet(vec![2..3, 5..9]));
        assert_eq!(ranks.to_string(), "ranks 0-9");
    }
}

//! The file of `srun --multi-prog`: the line that a rank runs, whose index is its `MPI_APPNUM`.
#![forbid(unsafe_code)]

use crate::os::{self, procfs};
use bytes::Bytes;
use std::fs::Metadata;

/// Slurm refuses a longer file.
const MOST_BYTES: u64 = 60_000;

/// What each line starts with: `0-3,7`, or `*` for the ranks that no line before it has.
pub type RankLists = Vec<String>;

/// Slurm does not tell a plugin the file's name. These are the arguments that read as such a file.
pub fn candidates() -> Vec<RankLists> {
    let arguments = procfs::entries("self", "cmdline").unwrap_or_default();
    let paths = arguments.iter().skip(1).map(|word| os::path(word));
    let is_short = |file: Metadata| file.is_file() && file.len() <= MOST_BYTES;
    let paths = paths.filter(|path| path.metadata().is_ok_and(is_short));
    let texts = paths.filter_map(|path| os::read_text_file(path).ok());
    let lists = texts.map(|text| rank_lists(&String::from_utf8_lossy(&text)));
    lists.filter(|lists| parse(lists, 0).is_some()).collect()
}

/// Takes the first candidate that has a line for each of `size` ranks.
pub fn apps(candidates: &[RankLists], size: u32) -> Vec<(u32, u32)> {
    candidates.iter().find_map(|lists| parse(lists, size)).unwrap_or_default()
}

fn rank_lists(text: &str) -> RankLists {
    let joined = text.replace("\\\r\n", " ").replace("\\\n", " ");
    let firsts = joined.lines().filter_map(|line| line.split_whitespace().next());
    firsts.filter(|word| !word.starts_with('#')).map(String::from).collect()
}

fn parse(lists: &RankLists, size: u32) -> Option<Vec<(u32, u32)>> {
    let mut appnums = vec![None; size as usize];
    for (appnum, ranks) in (0..).zip(lists) {
        for range in ranks.split(',') {
            let (first, last) = match range.split_once('-').unwrap_or((range, range)) {
                ("*", _) => (0, usize::MAX - 1),
                (first, last) => (first.parse().ok()?, last.parse().ok()?),
            };
            for slot in appnums.iter_mut().take(last.saturating_add(1)).skip(first) {
                slot.get_or_insert(appnum);
            }
        }
    }
    let mut runs: Vec<_> = (0..).zip(appnums.into_iter().collect::<Option<Vec<u32>>>()?).collect();
    runs.dedup_by_key(|&mut (_, appnum)| appnum);
    Some(runs)
}

/// The words of a rank's line, as slurmstepd reads them: with `'...'` and backslashes for quoting,
/// `%t` for the rank, and `%o` for its place among the line's ranks.
pub fn command(text: &[u8], rank: u32) -> Option<Vec<Bytes>> {
    let mut lines = text.split(|&byte| byte == b'\n').filter(|line| !line.is_empty());
    loop {
        let mut line = lines.next()?.to_vec();
        while line.ends_with(b"\\")
            && let Some(next) = lines.next()
        {
            line.push(b'\n');
            line.extend(next);
        }
        let line = line.trim_ascii_start();
        let (ranks, rest) =
            line.split_at(line.iter().position(u8::is_ascii_whitespace).unwrap_or(0));
        if let Some(offset) = offset_in(&String::from_utf8_lossy(ranks), rank) {
            return Some(words(rest, rank, offset));
        }
    }
}

fn offset_in(ranks: &str, rank: u32) -> Option<u32> {
    if ranks == "*" {
        return Some(rank);
    }
    let mut before = 0_u32;
    for range in ranks.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last): (u32, u32) = (first.parse().ok()?, last.parse().ok()?);
        if (first..=last).contains(&rank) {
            return before.checked_add(rank - first);
        }
        before = before.saturating_add(last.saturating_sub(first)).saturating_add(1);
    }
    None
}

fn words(line: &[u8], rank: u32, offset: u32) -> Vec<Bytes> {
    let (mut words, mut word) = (Vec::new(), None::<Vec<u8>>);
    let mut bytes = line.iter().copied();
    while let Some(byte) = bytes.next() {
        if byte.is_ascii_whitespace() {
            words.extend(word.take().map(Bytes::from));
            continue;
        }
        let word = word.get_or_insert_default();
        match byte {
            b'%' => match bytes.next() {
                Some(b't') => word.extend(rank.to_string().bytes()),
                Some(b'o') => word.extend(offset.to_string().bytes()),
                _ => {}
            },
            b'\\' => word.extend(bytes.next().filter(|&next| next != b'\n')),
            b'\'' => word.extend(bytes.by_ref().take_while(|&next| next != b'\'')),
            _ => word.push(byte),
        }
    }
    words.extend(word.map(Bytes::from));
    words
}

#[test]
fn each_rank_gets_the_index_of_its_line() {
    let text = "# ranks program\n0,3 a \\\n 1 2\n\n1 b\n* c\n";
    assert_eq!(parse(&rank_lists(text), 5), Some(vec![(0, 0), (1, 1), (2, 2), (3, 0), (4, 2)]));
    assert_eq!(parse(&rank_lists("0 a\n"), 2), None);
}

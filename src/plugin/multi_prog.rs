//! The file of `srun --multi-prog`: the line that a rank runs, whose index is its `MPI_APPNUM`.
#![forbid(unsafe_code)]

use crate::os::{self, procfs};
use bytes::Bytes;

/// Slurm does not tell a plugin the file's name. It is the first argument that reads as such a
/// file for `size` ranks.
pub fn apps(size: u32) -> Vec<(u32, u32)> {
    let arguments = procfs::entries("self", "cmdline").unwrap_or_default();
    let paths = arguments.iter().skip(1).map(|word| os::path(word));
    let mut texts =
        paths.filter(|path| path.is_file()).filter_map(|path| os::read_text_file(path).ok());
    texts.find_map(|text| parse(&String::from_utf8_lossy(&text), size)).unwrap_or_default()
}

/// Each line starts with its ranks: `0-3,7`, or `*` for those that no line before it has.
fn parse(text: &str, size: u32) -> Option<Vec<(u32, u32)>> {
    let joined = text.replace("\\\r\n", " ").replace("\\\n", " ");
    let firsts = joined.lines().filter_map(|line| line.split_whitespace().next());
    let mut appnums = vec![None; size as usize];
    for (appnum, ranks) in (0..).zip(firsts.filter(|word| !word.starts_with('#'))) {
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
    assert_eq!(parse(text, 5), Some(vec![(0, 0), (1, 1), (2, 2), (3, 0), (4, 2)]));
    assert_eq!(parse("0 a\n", 2), None);
}

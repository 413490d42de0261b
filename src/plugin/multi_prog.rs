//! `MPI_APPNUM` under `srun --multi-prog`: the index of the line that a rank runs.
#![forbid(unsafe_code)]

use crate::os::{self, procfs};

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

#[test]
fn each_rank_gets_the_index_of_its_line() {
    let text = "# ranks program\n0,3 a \\\n 1 2\n\n1 b\n* c\n";
    assert_eq!(parse(text, 5), Some(vec![(0, 0), (1, 1), (2, 2), (3, 0), (4, 2)]));
    assert_eq!(parse("0 a\n", 2), None);
}

//! Which rank runs on which node, kept as runs so that a regular layout of any size is a few bytes.

use serde::{Deserialize, Serialize};
use std::fmt::Write;

/// The nodes of a world and the ranks on each.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    names: Vec<NameRun>,
    blocks: Vec<Block>,
}

/// `count` names that end in consecutive numbers, or one name without a number.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct NameRun {
    first_node: u32,
    count: u32,
    prefix: String,
    /// The first number and its least width.
    number: Option<(u32, u8)>,
}

/// `each` consecutive ranks on each of `nodes` consecutive nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Block {
    first_rank: u32,
    first_node: u32,
    nodes: u32,
    each: u32,
}

impl NameRun {
    fn name(&self, offset: u32) -> String {
        match self.number {
            Some((first, width)) => {
                let (number, width) = (first + offset, usize::from(width));
                format!("{}{number:0width$}", self.prefix)
            }
            None => self.prefix.clone(),
        }
    }
}

impl Layout {
    /// From the node names, and the index into them of each rank in turn.
    pub fn new(names: &[String], node_of_rank: &[u32]) -> Self {
        let mut runs: Vec<NameRun> = Vec::new();
        for (node, name) in (0..).zip(names) {
            match runs.last_mut() {
                Some(run) if run.number.is_some() && run.name(run.count) == *name => run.count += 1,
                _ => {
                    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
                    let digits = &name[stem.len()..];
                    let number = digits.parse().ok().filter(|_| digits.len() <= 9);
                    runs.push(NameRun {
                        first_node: node,
                        count: 1,
                        prefix: if number.is_some() { stem } else { name }.to_owned(),
                        number: number.map(|first| (first, digits.len() as u8)),
                    });
                }
            }
        }
        let mut blocks: Vec<Block> = Vec::new();
        let mut first_rank = 0;
        for together in node_of_rank.chunk_by(|a, b| a == b) {
            let (node, each) = (together[0], together.len() as u32);
            match blocks.last_mut() {
                Some(last) if last.each == each && last.first_node + last.nodes == node => {
                    last.nodes += 1;
                }
                _ => blocks.push(Block { first_rank, first_node: node, nodes: 1, each }),
            }
            first_rank += each;
        }
        Self { names: runs, blocks }
    }

    /// The number of ranks.
    pub fn size(&self) -> u32 {
        let last = self.blocks.last();
        last.map_or(0, |block| block.first_rank + block.nodes * block.each)
    }

    /// The number of nodes.
    pub fn nodes(&self) -> u32 {
        self.names.last().map_or(0, |run| run.first_node + run.count)
    }

    /// The name of a node, which must be below [`Layout::nodes`].
    pub fn name(&self, node: u32) -> String {
        let run = &self.names[self.names.partition_point(|run| run.first_node <= node) - 1];
        run.name(node - run.first_node)
    }

    /// The names of all nodes, in order.
    pub fn names(&self) -> impl Iterator<Item = String> {
        (0..self.nodes()).map(|node| self.name(node))
    }

    /// The nodes as Slurm lists them: `n[1-4],gpu7`.
    pub fn node_list(&self) -> String {
        let item = |run: &NameRun| match run.number {
            Some((first, width)) if run.count > 1 => {
                let (last, width) = (first + run.count - 1, usize::from(width));
                format!("{}[{first:0width$}-{last:0width$}]", run.prefix)
            }
            _ => run.name(0),
        };
        self.names.iter().map(item).collect::<Vec<_>>().join(",")
    }

    /// For the host of each rank in turn. The nodes come in the order of their first ranks.
    pub fn of_hosts(hosts: &[String]) -> Self {
        let (mut names, mut indices) = (Vec::new(), std::collections::HashMap::new());
        let mut node_of = |host: &String| {
            *indices.entry(host.clone()).or_insert_with(|| {
                names.push(host.clone());
                names.len() as u32 - 1
            })
        };
        let nodes: Vec<_> = hosts.iter().map(&mut node_of).collect();
        Self::new(&names, &nodes)
    }

    /// The node of a rank, if there is such a rank.
    pub fn node_of(&self, rank: u32) -> Option<u32> {
        (rank < self.size()).then(|| {
            let block = self.blocks[self.blocks.partition_point(|b| b.first_rank <= rank) - 1];
            block.first_node + (rank - block.first_rank) / block.each
        })
    }

    /// How many ranks each node has.
    pub fn ranks_per_node(&self) -> Vec<u32> {
        let mut counts = vec![0; self.nodes() as usize];
        for block in &self.blocks {
            for node in block.first_node..block.first_node + block.nodes {
                counts[node as usize] += block.each;
            }
        }
        counts
    }

    /// [`Layout::ranks_on`] for every node, in one pass.
    pub fn ranks_by_node(&self) -> Vec<Vec<u32>> {
        let mut ranks = vec![Vec::new(); self.nodes() as usize];
        for block in &self.blocks {
            for offset in 0..block.nodes * block.each {
                ranks[(block.first_node + offset / block.each) as usize]
                    .push(block.first_rank + offset);
            }
        }
        ranks
    }

    /// The ranks of a node, ascending.
    pub fn ranks_on(&self, node: u32) -> impl Iterator<Item = u32> {
        self.blocks
            .iter()
            .filter(move |block| (block.first_node..block.first_node + block.nodes).contains(&node))
            .flat_map(move |block| {
                let first = block.first_rank + (node - block.first_node) * block.each;
                first..first + block.each
            })
    }

    /// The value of `PMI_process_mapping`, if it fits in `most` bytes. MPICH repeats a list that is
    /// too short, so one period of a long cyclic layout stands for all of it. Intel MPI does not.
    pub fn process_mapping(&self, most: usize) -> Option<String> {
        let write = |blocks: &[Block]| {
            let mut text = String::from("(vector");
            for Block { first_node, nodes, each, .. } in blocks.iter().take(most) {
                let _ = write!(text, ",({first_node},{nodes},{each})");
            }
            (text.len() < most).then(|| text + ")")
        };
        write(&self.blocks).or_else(|| {
            // MPICH repeats from the first block that starts at node 0.
            let starts = self.blocks.iter().enumerate().take(most).skip(1);
            let mut starts =
                starts.filter(|(_, b)| b.first_node == 0 && self.node_of(0) == Some(0));
            let (period, _) = starts.find(|(_, Block { first_rank: period, .. })| {
                (*period..self.size()).all(|rank| self.node_of(rank) == self.node_of(rank % period))
            })?;
            write(&self.blocks[..period])
        })
    }
}

/// Ascending numbers as Slurm writes them: `0-3,7`.
pub fn ranges(numbers: &[u32]) -> String {
    let runs = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

/// Reads what [`ranges`] writes, for numbers as small as those of a node's CPUs.
pub fn parse_ranges(text: &str) -> Option<Vec<u32>> {
    let mut numbers = Vec::new();
    for range in text.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        numbers.extend((first.parse::<u16>().ok()?..=last.parse().ok()?).map(u32::from));
    }
    Some(numbers)
}

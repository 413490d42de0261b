//! The tree that carries a world's collectives.
//!
//! Node 0 is the root. It cuts the other nodes into at most `fanout` consecutive stretches; the
//! first node of each heads it, and cuts the rest likewise. So a subtree is a stretch, which keeps a
//! ring in order.

use std::ops::Range;

#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    /// Absent for the root.
    pub parent: Option<u32>,
    pub children: Vec<u32>,
}

fn cut(nodes: Range<u32>, fanout: u32) -> impl Iterator<Item = Range<u32>> {
    let length = nodes.len() as u64;
    let pieces = length.min(fanout.into());
    let edge = move |piece: u64| nodes.start + (piece * length / pieces) as u32;
    (0..pieces).map(move |piece| edge(piece)..edge(piece + 1))
}

pub fn place(node: u32, nodes: u32, fanout: u32) -> Place {
    let (mut parent, mut subtree) = (None, 0..nodes);
    loop {
        let below = || cut(subtree.start + 1..subtree.end, fanout);
        let Some(stretch) = below().find(|stretch| stretch.contains(&node)) else {
            return Place { parent, children: below().map(|stretch| stretch.start).collect() };
        };
        (parent, subtree) = (Some(subtree.start), stretch);
    }
}

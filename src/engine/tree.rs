//! The tree that carries a world's collectives.
//!
//! The hub cuts the nodes into at most `fanout` consecutive stretches. The first node of each
//! heads it, and cuts the rest likewise. So a subtree is a stretch, which keeps a ring in order.

use std::ops::Range;

#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    /// Absent for the hub's own children.
    pub parent: Option<u32>,
    pub children: Vec<u32>,
}

fn cut(nodes: Range<u32>, fanout: u32) -> impl Iterator<Item = Range<u32>> {
    let length = nodes.len() as u64;
    let pieces = length.min(fanout.into());
    let edge = move |piece: u64| nodes.start + (piece * length / pieces) as u32;
    (0..pieces).map(move |piece| edge(piece)..edge(piece + 1))
}

/// The hub's children.
pub fn top(nodes: u32, fanout: u32) -> impl Iterator<Item = u32> {
    cut(0..nodes, fanout).map(|stretch| stretch.start)
}

pub fn place(node: u32, nodes: u32, fanout: u32) -> Place {
    let (mut parent, mut below) = (None, 0..nodes);
    while let Some(stretch) = cut(below.clone(), fanout).find(|stretch| stretch.contains(&node)) {
        below = stretch.start + 1..stretch.end;
        if stretch.start == node {
            break;
        }
        parent = Some(stretch.start);
    }
    Place { parent, children: cut(below, fanout).map(|stretch| stretch.start).collect() }
}

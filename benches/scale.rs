//! A simulation: the real engines and codecs in virtual time, with 128 ranks on each of up to
//! 10,000 nodes. Every rank puts one 64-byte value and fences.
//!
//! It counts hops, messages and bytes, not time. A fence's result is one buffer that all simulated
//! nodes share, and is counted as if each had got its own.

#[path = "../tests/logic/sim/mod.rs"]
mod sim;

use bytes::BytesMut;
use sim::{Actor, Sim, Traffic, block, proc};
use slurm_brood::model::{Reply, Request};
use slurm_brood::wire::pmi::Decoder;

const RANKS_PER_NODE: u32 = 128;

fn decode(line: &str) -> Request {
    let incoming = Decoder::default().next(&mut BytesMut::from(line));
    incoming.unwrap().unwrap().request.unwrap()
}

/// Prints and resets the counts.
fn report(sim: &mut Sim, nodes: u32, phase: &str) {
    let traffic = std::mem::take(&mut sim.traffic);
    let hub = traffic.get(&Actor::Hub(0)).copied().unwrap_or_default();
    let most = |field: fn(&Traffic) -> u64| {
        let nodes = traffic.iter().filter(|(actor, _)| matches!(actor, Actor::Node(_)));
        nodes.map(|(_, traffic)| field(traffic)).max().unwrap_or(0)
    };
    println!(
        "| {nodes} | {phase} | {} | {} | {} / {} | {:.3} / {:.3} | {} / {} |",
        std::mem::take(&mut sim.rounds),
        traffic.values().map(|traffic| traffic.messages).sum::<u64>() / 2,
        most(|traffic| traffic.messages),
        hub.messages,
        most(|traffic| traffic.bytes) as f64 / 1e6,
        hub.bytes as f64 / 1e6,
        most(|traffic| traffic.links),
        hub.links,
    );
}

fn main() {
    println!("A simulation. Pairs are the most at any one node / at the hub, sent and received.");
    println!(
        "| Nodes | Phase | Rounds | Messages | Messages at one | MB at one | New links at one |"
    );
    // `cargo test` runs this too, unoptimised and without the flag.
    let sizes = if std::env::args().any(|word| word == "--bench") { 4 } else { 1 };
    for nodes in [10, 100, 1_000, 10_000].into_iter().take(sizes) {
        let (mut sim, size) = (Sim::default(), nodes * RANKS_PER_NODE);
        let world = sim.srun(block(nodes, RANKS_PER_NODE));
        sim.all(world, &decode("cmd=init pmi_version=1 pmi_subversion=1\n"));
        report(&mut sim, nodes, "start");

        for rank in 0..size {
            sim.post(
                proc(0, rank),
                decode(&format!("cmd=put kvsname=w key=k{rank} value={rank:064}\n")),
            );
        }
        sim.replies.clear();
        sim.all(world, &decode("cmd=barrier_in\n"));
        report(&mut sim, nodes, "fence");

        let value = sim.ask(proc(0, size - 1), decode("cmd=get key=k1\n"));
        assert_eq!(value, Some(Reply::Value(format!("{:064}", 1).into())));
    }
}

//! The codecs and the engines, without sockets or a clock. Property tests have a fixed seed.

mod binding;
mod chaos;
mod codecs;
mod collectives;
mod election;
mod ensembles;
mod failures;
mod keepers;
mod layering;
mod links;
mod model;
mod orders;
mod output;
mod placement;
mod signals;
mod sim;
mod spawns;
mod tracker;

use proptest::test_runner::{Config, RngSeed};

fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(0xb00d),
        failure_persistence: None,
        ..Config::default()
    }
}

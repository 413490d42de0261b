//! One real part of brood at the size of a large machine, on loopback. `make bench-machine` runs it.
//!
//! - The real hub and links, against **stand-ins** for 10,000 node servers.
//! - A real node server with real libpmix, in a world of 100,000 ranks whose other nodes never come.
//!
//! Each case runs in a process of its own, so that its peak memory is its own.

mod node;
mod stand_ins;

use slurm_brood::engine::hub::{self as engine, Description};
use slurm_brood::engine::placement::Slots;
use slurm_brood::launch::by_commands::ByCommands;
use slurm_brood::launch::fork::{ForkLauncher, Inherited, Keepers};
use slurm_brood::launch::pool::{self, Membership};
use slurm_brood::launch::{Backend, Family};
use slurm_brood::model::*;
use slurm_brood::net::rendezvous::KeyServer;
use slurm_brood::slurm::Site;
use slurm_brood::wire::local::{HubContact, Origin};
use slurm_brood::{hub, os};
use std::error::Error;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::Instant;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

const NODES: u32 = 10_000;

fn main() -> Outcome {
    os::own::allow_all_descriptors();
    let arguments: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["hub", shape, ending] => measure_hub(shape, ending),
        ["stand-ins", shape, ending] => stand_ins::run(&layout(shape), ending),
        ["node", shape, program] => node::measure(shape, program),
        [program] => {
            let hubs = [
                ["hub", "even", "end"],
                ["hub", "even", "abort"],
                ["hub", "uneven", "end"],
                ["hub", "uneven", "abort"],
            ];
            for case in
                hubs.into_iter().chain([["node", "even", program], ["node", "uneven", program]])
            {
                assert!(again(case)?.status()?.success(), "{case:?} has failed");
            }
            Ok(())
        }
        _ => Err("give the path of a PMIx program, or run `make bench-machine`".into()),
    }
}

fn again(arguments: [&str; 3]) -> Outcome<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(arguments);
    Ok(command)
}

/// 100,000 ranks: ten on each node, or from 5 to 15 with no two neighbours alike.
fn layout(shape: &str) -> Layout {
    let count = |node: u32| match (shape, node % 2) {
        ("even", _) => 10,
        (_, 0) => 11 + node / 2 % 5,
        _ => 9 - node / 2 % 5,
    };
    let names: Vec<_> = (0..NODES).map(|node| format!("n{node}")).collect();
    let nodes: Vec<_> = (0..NODES).flat_map(|node| vec![node; count(node) as usize]).collect();
    Layout::new(&names, &nodes)
}

fn start_hub(layout: Layout) -> Outcome<(hub::Handle, HubContact)> {
    let (root, key) = (WorldId::of_step(LOCAL_JOB, std::process::id()), os::random_key()?);
    let (cluster, listener) = (Site::local().cluster, os::peer::listen_locally()?);
    let (port, pmi) = (listener.local_addr()?.port(), Pmi::Descriptor);
    let host = |(name, slots)| Host { name, slots, cpus: slots, ..Host::default() };
    let hosts: Vec<_> = layout.names().zip(layout.ranks_per_node()).map(host).collect();
    let description = Description { apps: [(0, 0)].into(), ..Description::default() };
    let engine = engine::HubSetup {
        id: root,
        first: engine::First::Launched(layout, Box::new(description)),
        slots: Slots::new(Allocation { hosts: hosts.clone(), most_per_host: 512 }),
        descriptors: engine::spawns::Descriptors::UNLIMITED,
        settings: Settings::default(),
        key,
    };
    let key_server = KeyServer { cluster: cluster.clone(), root, key, port };
    let grace = Settings::default().grace;
    let family = Family {
        root,
        port,
        key,
        cluster,
        policy: None,
        wrapper: Vec::new(),
        pmi,
        trace: false,
        grace,
    };
    let setup = hub::LoopSetup { engine, listener, key_server, caller: None };
    let hub = hub::start(setup, |report| {
        let allocation =
            ByCommands { family: family.clone(), hosts: hosts.into(), report: report.clone() };
        let keepers = Keepers::Later(Err("the benchmark spawns nothing".into()));
        let launcher = ForkLauncher::new(None, (family, keepers), |_| Inherited::default(), report);
        let executable = Err("the benchmark needs no pool".into());
        let address = pool::Address { job: LOCAL_JOB, site: Site::local(), executable };
        let pool = Membership::new(address, Default::default());
        Backend { launcher: Box::new(launcher), allocation: Box::new(allocation), pool }
    })?;
    Ok((
        hub,
        HubContact {
            world: root,
            port,
            key,
            spawned: false,
            needs_topology: false,
            pmi,
            origin: Origin::Stepd,
        },
    ))
}

fn measure_hub(shape: &str, ending: &str) -> Outcome {
    let (hub, contact) = start_hub(layout(shape))?;
    let mut nodes = again(["stand-ins", shape, ending])?
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let (mut orders, mut news) =
        (nodes.stdin.take().unwrap(), BufReader::new(nodes.stdout.take().unwrap()).lines());
    let mut step = |order: &str| -> Outcome<f64> {
        let began = Instant::now();
        writeln!(orders, "{order}")?;
        news.next().ok_or("the stand-ins have failed")??;
        Ok(began.elapsed().as_secs_f64())
    };
    let start = step(&contact.to_text())?;
    let descriptors = os::procfs::descriptors()?.len();
    let began = Instant::now();
    step("go on")?;
    hub.finish(None);
    let (end, memory) = (began.elapsed().as_secs_f64(), peak_mib("self")?);
    drop(orders);
    assert!(nodes.wait()?.success());
    println!(
        "hub, {NODES} stand-in nodes, {shape}: start {start:.2} s, {ending} {end:.2} s, {memory:.0} MiB, {descriptors} descriptors"
    );
    Ok(())
}

fn peak_mib(pid: impl std::fmt::Display) -> Outcome<f64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).ok_or("no VmHWM")?;
    Ok(peak.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
}

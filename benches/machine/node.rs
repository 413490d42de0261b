//! The first node of a large world: a real server, whose real ranks initialise with PMIx.

use super::{Outcome, layout, peak_mib, start_hub};
use slurm_brood::node::{start::ServerProcess, task};
use slurm_brood::os;
use slurm_brood::wire::{link::VERSION, local::TaskCall};
use std::io::{BufRead, BufReader, Write};
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

/// A task waits for its variables, runs the program, and stays until the server has been looked at.
const TASK: &str = r#"read -r variables; env $variables "$0" >/dev/null && echo done && read -r _"#;

pub fn measure(shape: &str, program: &str) -> Outcome {
    let (layout, executable) = (layout(shape), Path::new(env!("CARGO_BIN_EXE_brood")));
    let (ranks, size) = (Vec::from_iter(layout.ranks_on(0)), layout.size());
    let (_hub, contact) = start_hub(layout)?;
    let began = Instant::now();
    let server = ServerProcess::start(executable, &os::own::environment())?;
    let mut tasks = Vec::new();
    for &rank in &ranks {
        let mut shell = Command::new("sh")
            .args(["-c", TASK, program])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let (pid, local_size, hub) =
            (shell.id() as i32, ranks.len() as u32, Ipv4Addr::LOCALHOST.into());
        let call = TaskCall {
            version: VERSION.into(),
            contact,
            hub,
            rank,
            local_size,
            pid,
            group: pid,
            orderly: false,
        };
        let connection = task::connect(server.door.as_fd(), call, executable)?;
        let own =
            task::RankFacts { size, hostname: "n0", has_parent: false, has_trampoline: false };
        let variables = connection.variables(&own, |_| None).into_iter();
        let variables: Vec<_> =
            variables.filter_map(|(name, value)| Some(format!("{name}={}", value?))).collect();
        writeln!(shell.stdin.as_mut().unwrap(), "{}", variables.join(" "))?;
        tasks.push((shell, connection));
    }
    for (shell, _) in &mut tasks {
        BufReader::new(shell.stdout.take().unwrap())
            .lines()
            .next()
            .ok_or("a rank has failed")??;
    }
    let (ms, memory) = (began.elapsed().as_millis(), peak_mib(server.pid)?);
    println!(
        "node server, {} of {size} ranks, {shape}: all initialised after {ms} ms, {memory:.0} MiB",
        ranks.len()
    );
    tasks.iter_mut().try_for_each(|(shell, _)| shell.wait().map(drop))?;
    server.wait();
    Ok(())
}

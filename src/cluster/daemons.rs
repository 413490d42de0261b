//! Starts munged, slurmctld and slurmd, and waits until the nodes take jobs.

use super::{HEAD, HOME, Options, OrCannot, Result, Software, config, hosts, mounts, namespaces};
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

/// How long the controller, and then the nodes, may take. Far more than a busy machine needs.
const PATIENCE: Duration = Duration::from_secs(120);

/// Slurm's daemons tell nobody when they are ready, so we ask this often.
const INTERVAL: Duration = Duration::from_millis(20);

pub fn start(options: &Options, software: &Software) -> Result<()> {
    let key = crate::os::random_key().or_cannot("make a munge key")?;
    mounts::write(format!("{HOME}/munge.key"), 0o400, &key.0)?;

    let head = [HEAD.to_owned()];
    let mut daemons = hosts::on_each(&head, |host| {
        munged(software, host)?;
        Daemon::start(&software.slurmctld, host, &["-D"])
    })?;
    // Each host has its own munged: a shared one takes a second node's credential for a replay.
    hosts::on_each(&options.other_hosts(), |host| munged(software, host))?;
    // A slurmd that finds no controller sleeps before it tries again.
    wait_until("slurmctld did not start", &mut daemons, controller_listens)?;

    let nodes: Vec<_> = options.node_names().collect();
    daemons.extend(hosts::on_each(&nodes, |node| {
        mounts::directory(&format!("{HOME}/spool/{node}"))?;
        Daemon::start(&software.slurmd, node, &["-D", "-N", node])
    })?);
    wait_until("the nodes did not come up", &mut daemons, || all_idle(software, &nodes))
}

/// Returns once munged serves this host.
fn munged(software: &Software, host: &str) -> Result<()> {
    let arguments = [
        "--force", // The files' owners look wrong from inside a user namespace.
        &format!("--key-file={HOME}/munge.key"),
        &format!("--log-file={HOME}/log/munged-{host}.log"),
        "--pid-file=/run/munge/pid",
        "--seed-file=/run/munge/seed",
    ];
    let mut daemon = Daemon::start(&software.munged, host, &arguments)?;
    let status = daemon.child.wait().or_cannot("wait for munged")?;
    if status.success() { Ok(()) } else { Err(daemon.report("failed")) }
}

/// Whether any TCP socket of the head listens: the controller's is the first.
fn controller_listens() -> Result<bool> {
    const LISTEN: Option<&str> = Some("0A");
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string);
    let mut sockets = tables.iter().flatten().flat_map(|table| table.lines());
    Ok(sockets.any(|socket| socket.split_whitespace().nth(3) == LISTEN))
}

fn all_idle(software: &Software, nodes: &[String]) -> Result<bool> {
    let mut sinfo = command(&software.sinfo);
    let output = sinfo.args(["-haN", "-O", "NodeList:16,StateCompact:16,Reason:200"]).output();
    let output = output.or_cannot("run sinfo")?.stdout;
    let text = String::from_utf8_lossy(&output);
    let mut idle = std::collections::HashSet::new();
    for line in text.lines() {
        match line.split_whitespace().collect::<Vec<_>>().as_slice() {
            [node, "idle", ..] => drop(idle.insert(*node)),
            [node, "inval" | "drain", reason @ ..] => {
                return Err(format!("the controller refuses {node}: {}", reason.join(" ")));
            }
            _ => {}
        }
    }
    Ok(nodes.iter().all(|node| idle.contains(node.as_str())))
}

fn wait_until(
    complaint: &str,
    daemons: &mut [Daemon],
    ready: impl Fn() -> Result<bool>,
) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        for daemon in &mut *daemons {
            if let Some(status) = daemon.child.try_wait().or_cannot("watch the daemons")? {
                return Err(daemon.report(&format!("ended ({status})")));
            }
        }
        if ready()? {
            return Ok(());
        } else if Instant::now() > deadline {
            let seconds = PATIENCE.as_secs();
            return Err(format!("{complaint} within {seconds} s: see why with --keep-logs DIR"));
        }
        thread::sleep(INTERVAL);
    }
}

/// A Slurm or munge program, shielded from the user's variables and from the terminal's signals.
fn command(program: &Path) -> Command {
    let kept = ["PATH", "LD_LIBRARY_PATH"].map(|name| Some((name, env::var_os(name)?)));
    let mut command = Command::new(program);
    command.env_clear().envs(kept.into_iter().flatten()).env("SLURM_CONF", config::path());
    command.stdin(Stdio::null()).process_group(0);
    command
}

struct Daemon {
    name: String,
    child: Child,
    output: PathBuf,
}

impl Daemon {
    /// Starts a daemon on the calling thread's host.
    fn start(program: &Path, host: &str, arguments: &[&str]) -> Result<Self> {
        namespaces::keep_privileges_from_programs()?;
        let name = program.file_name().unwrap_or_default().display();
        let output = PathBuf::from(format!("{HOME}/log/{name}-{host}.out"));
        let child = File::create(&output).and_then(|file| {
            let mut command = command(program);
            command.args(arguments).current_dir("/").stdout(file.try_clone()?).stderr(file).spawn()
        });
        let name = format!("{name} on {host}");
        Ok(Self { child: child.or_cannot(format!("start {name}"))?, name, output })
    }

    /// What happened to the daemon, and its last words.
    fn report(&self, event: &str) -> String {
        let output = fs::read(&self.output).unwrap_or_default();
        let text = String::from_utf8_lossy(&output);
        let lines: Vec<_> = text.lines().collect();
        let last = lines[lines.len().saturating_sub(8)..].join("\n  ");
        format!("{} {event}:\n  {last}", self.name)
    }
}

//! What the doctor runs as the tasks of a step: a PMI-1 client that needs no MPI.

use super::survey::Node;
use crate::os::procfs::{self, Mapped};
use crate::os::{self, fd};
use crate::wire::link::VERSION;
use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;

pub(super) const PARENT_DONE: &str = "the parent has spawned";
pub(super) const CHILD_DONE: &str = "the child has passed its fence";
pub(super) const SERVED_WITH: &str = "PMIx is served with ";

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Probe {
    Version,
    Spawn,
    Pmix,
}

pub fn run(probe: Probe) -> Result<(), String> {
    let outcome = match probe {
        Probe::Version => describe_node(),
        Probe::Spawn => fence_and_spawn(),
        Probe::Pmix => knock_for_pmix(),
    };
    outcome.map_err(|error| format!("the probe on {}: {}", os::hostname(), os::describe(&error)))
}

pub(super) fn identity() -> String {
    #[cfg(feature = "plugin")]
    return format!("brood {VERSION} for Slurm {}", crate::slurm::RELEASE);
    #[cfg(not(feature = "plugin"))]
    format!("brood {VERSION} without the plugin")
}

/// The first line keeps its form in every version, so that any doctor can name any node's brood.
fn describe_node() -> io::Result<()> {
    say(&format!("{} has {}", os::hostname(), identity()))?;
    say(&serde_json::to_string(&Node::this())?)
}

fn say(text: &str) -> io::Result<()> {
    fd::write_all(io::stdout(), format!("{text}\n").as_bytes())
}

fn variable<T: std::str::FromStr>(name: &str) -> io::Result<T> {
    let value = std::env::var(name).ok().and_then(|text| text.parse().ok());
    value.ok_or_else(|| io::Error::other(format!("{name} is not set: use srun --mpi=brood")))
}

struct Pmi(BufReader<UnixStream>);

impl Pmi {
    /// Sends a request that must succeed, and gives one field of its reply.
    fn call(&mut self, request: &str, field: &str) -> io::Result<String> {
        self.0.get_mut().write_all(format!("{request}\n").as_bytes())?;
        let mut reply = String::new();
        self.0.read_line(&mut reply)?;
        let get = |key: &str| {
            reply.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
        };
        get(field).filter(|_| get("rc") == Some("0")).map(str::to_owned).ok_or_else(|| {
            let request = request.lines().next().unwrap_or_default();
            io::Error::other(format!("`{request}` was answered with `{}`", reply.trim()))
        })
    }
}

fn fence_and_spawn() -> io::Result<()> {
    let (rank, size): (u32, u32) = (variable("PMI_RANK")?, variable("PMI_SIZE")?);
    let mut pmi = Pmi(BufReader::new(fd::duplicate(variable("PMI_FD")?)?.into()));
    pmi.call("cmd=init pmi_version=1 pmi_subversion=1", "cmd")?;
    let store = pmi.call("cmd=get_my_kvsname", "kvsname")?;
    pmi.call(&format!("cmd=put kvsname={store} key=rank{rank} value={rank}"), "cmd")?;
    pmi.call("cmd=barrier_in", "cmd")?;
    let next = (rank + 1) % size;
    let value = pmi.call(&format!("cmd=get kvsname={store} key=rank{next}"), "value")?;
    if value != next.to_string() {
        return Err(io::Error::other(format!("rank {next} put {next}, and {value} arrived")));
    }
    if rank == 0 && std::env::var_os("PMI_SPAWNED").is_some() {
        say(CHILD_DONE)?;
    } else if rank == 0 {
        let request = format!(
            "mcmd=spawn\nnprocs=2\nexecname={}\ntotspawns=1\nspawnssofar=1\nargcnt=2\narg1=probe\n\
             arg2=spawn\npreput_num=0\ninfo_num=0\nendcmd",
            std::env::current_exe()?.display()
        );
        pmi.call(&request, "cmd")?;
        say(PARENT_DONE)?;
    }
    pmi.call("cmd=finalize", "cmd").map(drop)
}

/// The node server loads libpmix at the first greeting, and fails the step if it cannot. If it
/// can, libpmix closes this connection, whose greeting it does not take.
fn knock_for_pmix() -> io::Result<()> {
    let uri: String = variable("PMIX_SERVER_URI4")?;
    let mut stream = TcpStream::connect(uri.rsplit("//").next().unwrap_or_default())?;
    // A header and one byte: whole enough to pass the gate.
    stream.write_all(&[&[0xff; 8][..], &1u32.to_ne_bytes(), &[0; 4], b"x"].concat())?;
    match io::copy(&mut stream, &mut io::sink()) {
        Err(error) if error.kind() != io::ErrorKind::ConnectionReset => return Err(error),
        _ => {}
    }
    // The server is another child of the keeper, or of slurmstepd, which may have a libpmix for Slurm's
    // own plugin.
    let stepd = std::os::unix::process::parent_id() as i32;
    let step = procfs::tree(&[stepd], &[]).into_iter().filter(|stat| stat.pid != stepd);
    let mut loaded = step.filter_map(|stat| Mapped::find(stat.pid, "libpmix"));
    loaded.try_for_each(|library| say(&format!("{SERVED_WITH}{}", library.path.display())))
}

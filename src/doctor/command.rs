//! Runs Slurm's commands, each within a deadline.

use crate::os::process::{self, Change};
use crate::os::{self, fd};
use std::ffi::OsString;
use std::io::{self, Read, Seek};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

/// For `srun` to give up its step and its allocation, once it is told to.
const GRACE: Duration = Duration::from_secs(5);

pub struct Srun {
    pub patience: Duration,
    /// The user's, for each step.
    pub options: Vec<OsString>,
}

impl Srun {
    /// What a command printed on either stream, or why it failed.
    pub(super) fn ask(&self, program: &str, arguments: &[&str]) -> Result<String, String> {
        run(Command::new(program).args(arguments), self.patience)
    }

    /// Two, so that the fence crosses the network, if the default partition has them.
    fn nodes_to_ask_for(&self) -> &str {
        let text = self.ask("sinfo", &["-h", "--states=idle,mixed,allocated", "--format=%P %D"]);
        let count = |line: &str| line.split_once("* ")?.1.parse::<u32>().ok();
        if text.unwrap_or_default().lines().filter_map(count).sum::<u32>() > 1 { "2" } else { "1" }
    }

    /// `srun` or `salloc` for one task on each node, without the user's options.
    pub(super) fn request(&self, program: &str) -> Command {
        let mut request = Command::new(program);
        request.args(["--quiet", "--job-name=brood-doctor", "--ntasks-per-node=1"]);
        request.arg(format!("--immediate={}", self.patience.as_secs()));
        match std::env::var("SLURM_JOB_NUM_NODES") {
            Ok(nodes) => request.args(["--overlap", "--nodes", &nodes, "--ntasks", &nodes]),
            Err(_) => request.args(["--nodes", self.nodes_to_ask_for(), "--time=2"]),
        };
        request
    }

    pub(super) fn step(&self, mpi: &str) -> Command {
        let mut srun = self.request("srun");
        srun.arg(format!("--mpi={mpi}")).args(&self.options);
        srun
    }

    /// Has a launcher run `brood probe`.
    pub(super) fn probe(
        &self,
        launcher: &mut Command,
        brood: &Path,
        what: &str,
    ) -> Result<String, String> {
        // The child must start even where the site's default would want a free slot for it.
        launcher.env("BROOD_OVERSUBSCRIBE", "1").arg(brood).args(["probe", what]);
        run(launcher, 2 * self.patience + GRACE)
    }
}

fn run(command: &mut Command, patience: Duration) -> Result<String, String> {
    let name = command.get_program().to_string_lossy().into_owned();
    let mut attempt = || {
        let mut output = fd::private_file("brood doctor", b"")?;
        // Several processes write to it.
        rustix::fs::fcntl_setfl(&output, rustix::fs::OFlags::APPEND)?;
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?);
        let mut child = command.spawn()?;
        let (pid, (running, ended)) = (child.id() as i32, crossbeam_channel::bounded::<()>(0));
        std::thread::Builder::new().spawn(move || {
            while process::next_change(pid) != Change::Ended {}
            drop(running);
        })?;
        let ends_within = |time| ended.recv_timeout(time).is_err_and(|why| why.is_disconnected());
        let in_time = ends_within(patience);
        if !in_time {
            process::signal(pid, libc::SIGTERM);
            ends_within(GRACE);
            process::signal(pid, libc::SIGKILL);
        }
        let (status, mut bytes) = (child.wait()?, Vec::new());
        output.rewind()?;
        output.read_to_end(&mut bytes)?;
        let text = String::from_utf8_lossy(&bytes).trim().to_owned();
        io::Result::Ok(match (in_time, status.success()) {
            (true, true) => Ok(text),
            (true, false) => Err(format!("{name} failed ({status})\n{text}")),
            (false, _) => Err(format!("{name} did not end in {} s\n{text}", patience.as_secs())),
        })
    };
    let outcome = attempt().map_err(|e| format!("cannot run {name}: {}", os::describe(&e)))?;
    outcome.map_err(|text| text.trim_end().to_owned())
}

//! The process that starts keepers: an `srun`, or outside a job the keeper itself.

use crate::engine::launch::LaunchEnd;
use crate::launch::SrunOptions;
use crate::launch::environment::suits_keepers;
use crate::model::{Exit, Proctrack, node_names};
use crate::os::process::{self, Change};
use crate::os::{self, fd, start};
use crate::wire::keeper::{INVITATION_VARIABLE, Invitation};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ChildStderr, Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

/// How much of what `srun` says is kept.
const COMPLAINTS: usize = 16384;

/// `srun` may tell of a task's exit before it has passed on why.
const LAST_WORDS: Duration = Duration::from_millis(300);

/// What it means if `srun` does not know these options.
const TOO_OLD: &str = "brood needs Slurm 20.11 or later: use the MPI library's own launcher\n";

/// A task that has all the job's CPUs and memory on each node, starts however full the job is, and
/// outlasts the others. Given no size, srun starts one on each node that the job has now.
const OPTIONS: [&str; 10] = [
    "--mpi=none",
    "--overlap",
    "--whole",
    "--mem=0",
    "--cpu-bind=none",
    "--export=ALL",
    "--input=none",
    "--no-kill",
    "--kill-on-bad-exit=0",
    "--wait=0",
];

#[derive(Clone)]
pub struct Srun {
    pub path: PathBuf,
    pub job: u32,
    pub proctrack: Proctrack,
    /// Of the step, unless the options give one.
    pub name: Option<String>,
    pub environment: Vec<(OsString, OsString)>,
    /// For a component of the job. They are asked for only when keepers are started.
    pub options: Arc<dyn Fn(Option<u32>) -> Result<SrunOptions, String> + Send + Sync>,
}

/// `brood`, to be run once on each of some nodes.
pub struct Everywhere {
    pub command: Command,
    _hosts: Option<File>,
}

impl Everywhere {
    /// Without `hosts`, on all the nodes of the component. Without `srun`, on this host.
    pub fn new(
        (srun, executable): (Option<&Srun>, &Path),
        (component, hosts): (Option<u32>, Option<Vec<String>>),
        descriptor_limit: Option<u64>,
    ) -> io::Result<Self> {
        let mut command = Command::new(srun.map_or(executable, |srun| &srun.path));
        let mut list = None;
        if let Some(srun) = srun {
            let SrunOptions { arguments, environment } =
                (srun.options)(component).map_err(io::Error::other)?;
            let own =
                srun.environment.iter().filter(|(name, _)| suits_keepers(name.as_encoded_bytes()));
            // One run's lack of memory must not end the others'.
            command
                .env_clear()
                .envs(own.cloned())
                .envs(environment)
                .env("SLURM_OOM_KILL_STEP", "0");
            command.args(srun.name.iter().map(|name| format!("--job-name={name}")));
            command.args(arguments).args(OPTIONS).arg(format!("--jobid={}", srun.job));
            command.args(component.map(|index| format!("--het-group={index}")));
            if let Some(hosts) = hosts {
                let file = fd::private_file("brood-hosts", (hosts.join("\n") + "\n").as_bytes())?;
                command.arg(format!("--nodelist=/proc/self/fd/{}", file.as_raw_fd()));
                command.args(["nodes", "ntasks"].map(|what| format!("--{what}={}", hosts.len())));
                list = Some(file);
            }
            command.arg(executable);
        }
        start::isolate(&mut command, list.iter().map(AsRawFd::as_raw_fd).collect());
        start::limit_descriptors(&mut command, descriptor_limit).stdout(Stdio::null());
        Ok(Self { command, _hosts: list })
    }
}

/// Shared by the launcher and the thread that follows the process.
#[derive(Default)]
pub struct Running(Mutex<State>);

#[derive(Default)]
struct State {
    /// It is sure, as the process is not reaped while it is here.
    pid: Option<i32>,
    /// The last signal that was meant for it before it ran.
    early: Option<i32>,
}

impl Running {
    /// Sends a signal, and continues the process so that it can act on that.
    pub fn signal(&self, signal: i32) {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        state.early = Some(signal);
        if let Some(pid) = state.pid {
            process::signal(pid, signal);
            process::signal(pid, libc::SIGCONT);
        }
    }

    fn set(&self, pid: Option<i32>) -> Option<i32> {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        state.pid = pid;
        state.early
    }

    /// Runs the process to its end. Keepers get the invitation, and `tell` the hosts of those that
    /// have failed.
    pub fn follow(
        &self,
        mut everywhere: Everywhere,
        invitation: Invitation,
        tell: impl Fn(Vec<String>, LaunchEnd),
    ) -> LaunchEnd {
        let command = everywhere.command.stdin(Stdio::null()).stderr(Stdio::piped());
        command.env(INVITATION_VARIABLE, invitation.to_text());
        let mut child = match command.spawn() {
            Ok(child) => child,
            Err(error) => {
                let (program, why) =
                    (command.get_program().display(), os::describe_shortage(&error));
                let complaints = format!("cannot run {program}: {why}");
                return LaunchEnd { exit: Exit::Unknown, complaints };
            }
        };
        let pid = child.id() as i32;
        self.set(Some(pid)).inspect(|&signal| self.signal(signal));

        let mut end = LaunchEnd::quiet(Exit::Unknown);
        if let Some(pipe) = child.stderr.take() {
            end.complaints = read_complaints(pipe, |hosts, complaints| {
                tell(hosts, LaunchEnd { exit: Exit::Unknown, complaints: complaints.into() });
            });
        }
        while process::next_change(pid) != Change::Ended {}
        self.set(None);
        let status = child.wait().map(|status| Exit::from_wait_status(status.into_raw()));
        LaunchEnd { exit: status.unwrap_or(Exit::Unknown), ..end }
    }
}

/// Reads to the end. Tells of keepers that have exited, each time with all that has been said.
fn read_complaints(pipe: ChildStderr, tell: impl Fn(Vec<String>, &str)) -> String {
    let (mut pipe, mut line) = (BufReader::new(pipe), Vec::new());
    let (mut complaints, mut failed) = (String::new(), Vec::new());
    while let Ok(1..) = pipe.read_until(b'\n', &mut line) {
        let text = String::from_utf8_lossy(&line);
        // Without the affinity plugin, srun remarks on the option that unbinds.
        if complaints.len() < COMPLAINTS && !text.contains("cpu binding") {
            complaints += text.trim_start_matches("brood: ");
        }
        if text.contains("option '--overlap'") {
            complaints.insert_str(0, TOO_OLD);
        }
        failed.extend(hosts_of_failed_tasks(&text).into_iter().flatten());
        let is_quiet = || {
            pipe.buffer().is_empty()
                && !fd::readable(pipe.get_ref(), Some(LAST_WORDS)).unwrap_or(false)
        };
        if !failed.is_empty() && is_quiet() {
            tell(std::mem::take(&mut failed), &complaints);
        }
        line.clear();
    }
    complaints
}

/// Reads `srun: error: n[2-3]: tasks 1-2: Exited with exit code 2`. There is no other word of a
/// keeper that has ended before it could connect.
fn hosts_of_failed_tasks(line: &str) -> Option<Vec<String>> {
    let (hosts, rest) = line.split_once("srun: error: ")?.1.split_once(": ")?;
    (rest.starts_with("task ") || rest.starts_with("tasks ")).then(|| node_names(hosts))?
}

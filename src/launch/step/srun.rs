//! A child `srun`, from its launcher's side.
//!
//! It starts with a private file of orders, and a control socket on which the plugin inside it
//! reports its step. Its standard error is another private file. The plugin moves the tasks' errors
//! back to the launcher's, so the file holds only what `srun` itself says, to be shown if that is
//! news.

use super::plan::{Plan, Template};
use crate::engine::launch::{Launch, LaunchEnd, Report, SpawnId, Stop};
use crate::launch::Reporter;
use crate::model::{Exit, Proc, limits, shown};
use crate::os::process::{self, Change, Process};
use crate::os::{self, fd, signal, start};
use crate::wire;
use crate::wire::link::{Edge, Note, VERSION};
use crate::wire::local::{CHILD_VARIABLE, ChildReport, Orders, Role};
use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// One start at a time, so that the descriptors which a start needs for a moment do not add up.
static STARTING: Mutex<()> = Mutex::new(());

/// What a child's thread is to do.
pub struct Errand {
    pub spawn: SpawnId,
    pub launch: Launch,
    pub role: Role,
    pub template: Arc<Template>,
    /// The rank in whose trace the command line is noted.
    pub traced: Option<Proc>,
    pub report: Reporter,
}

/// Shared by the launcher and the child's thread. The lock is never held across a wait.
#[derive(Default)]
pub struct Child(Mutex<SrunState>);

#[derive(Default)]
enum SrunState {
    #[default]
    Starting,
    /// It was stopped before it had a process.
    Unwanted,
    /// The pid is sure, as the process is not reaped in this state.
    Running(i32, Arc<UnixStream>),
    Ended,
}

struct Started {
    srun: std::process::Child,
    control: Arc<UnixStream>,
    complaints: File,
}

impl Child {
    pub fn stop(&self, how: Stop) {
        let mut state = self.state();
        match &*state {
            SrunState::Starting => *state = SrunState::Unwanted,
            SrunState::Running(pid, control) => {
                let _ = control.shutdown(Shutdown::Both);
                match how {
                    Stop::Ask => {}
                    Stop::Terminate => process::signal(*pid, libc::SIGTERM),
                    Stop::Kill => process::signal(*pid, libc::SIGKILL),
                }
                process::signal(*pid, libc::SIGCONT);
            }
            SrunState::Unwanted | SrunState::Ended => {}
        }
    }

    pub fn wake(&self) {
        if let SrunState::Running(pid, _) = *self.state() {
            process::signal(pid, libc::SIGCONT);
        }
    }

    /// Starts `srun`, passes on its reports, and gives its end. The error is why it never ran.
    pub fn run(&self, errand: Errand) -> Result<LaunchEnd, String> {
        let Started { mut srun, control, complaints } = self.start(&errand)?;
        let (pid, leads) = (srun.id() as i32, matches!(errand.role, Role::Lead(_)));
        // A C program that ignores SIGCHLD leaves nothing to reap.
        let record = leads.then(|| Process::open(pid));
        let Errand { spawn, report, .. } = errand;
        let running = SrunState::Running(pid, control.clone());
        let before = std::mem::replace(&mut *self.state(), running);
        if let SrunState::Unwanted = before {
            self.stop(Stop::Ask);
        }

        let (socket, reporter) = (control.clone(), report.clone());
        let listen = move || relay_reports(&socket, spawn, leads, &reporter);
        let listener = signal::spawn_thread("brood worker", listen);
        if listener.is_err() {
            self.stop(Stop::Ask);
        }
        while let change @ (Change::Stopped | Change::Continued) = process::next_change(pid) {
            report(Report::Stopped { spawn, stopped: change == Change::Stopped });
        }
        *self.state() = SrunState::Ended;
        let status = srun.wait().map(|status| Exit::from_wait_status(status.into_raw()));
        let exit = status.ok().or_else(|| record?.recorded_exit()).unwrap_or(Exit::Unknown);

        // A process that `srun` has forked may hold the socket still.
        let _ = control.shutdown(Shutdown::Read);
        let listener = listener.map_err(|error| format!("cannot start a thread: {error}"))?;
        listener.join().unwrap_or(Ok(()))?;
        let mut text = vec![0; 16384];
        let length = complaints.read_at(&mut text, 0).unwrap_or(0);
        Ok(LaunchEnd { exit, complaints: String::from_utf8_lossy(&text[..length]).into_owned() })
    }

    fn start(&self, errand: &Errand) -> Result<Started, String> {
        let _turn = STARTING.lock().unwrap_or_else(PoisonError::into_inner);
        if let SrunState::Unwanted = *self.state() {
            return Err("it was given up before its srun started".into());
        }
        let plan = Plan::new(&errand.template, &errand.launch).map_err(|e| os::describe(&e))?;
        if let Some(proc) = errand.traced {
            let words: Vec<_> = plan.argv.iter().map(|word| shown(word.as_bytes())).collect();
            let text = format!("runs {}", words.join(" "));
            (errand.report)(Report::Note(Note { micros: None, proc, edge: Edge::Moment, text }));
        }
        let orders = Orders { environment: plan.variables.clone(), role: errand.role.clone() };
        fork(&plan, &orders).map_err(|error| {
            format!("cannot run {}: {}", plan.argv[0].display(), os::describe(&error))
        })
    }

    fn state(&self) -> MutexGuard<'_, SrunState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn fork(plan: &Plan, orders: &Orders) -> io::Result<Started> {
    let (control, theirs) = UnixStream::pair()?;
    let complaints = fd::private_file("brood-srun-errors", b"")?;
    let orders = fd::private_file("brood-orders", &wire::pack(orders))?;
    let errors = fd::duplicate(2).or_else(|_| File::create("/dev/null").map(Into::into))?;
    let passed = [theirs.as_raw_fd(), errors.as_raw_fd(), orders.as_raw_fd()];
    let kept = plan.files.iter().map(AsRawFd::as_raw_fd).chain(passed).collect();
    let mut command = Command::new(&plan.argv[0]);
    command.args(&plan.argv[1..]).env_clear().envs(plan.environment.iter().cloned());
    command.env(CHILD_VARIABLE, passed.map(|fd| fd.to_string()).join(","));
    command.stdin(Stdio::null()).stderr(complaints.try_clone()?);
    let srun = start::isolate(&mut command, kept).spawn()?;
    Ok(Started { srun, control: control.into(), complaints })
}

/// Returns once there is nothing more to hear. Only a child that `leads` a family says that it runs.
fn relay_reports(
    control: &UnixStream,
    spawn: SpawnId,
    leads: bool,
    report: &Reporter,
) -> Result<(), String> {
    let next = || fd::receive_value(control, limits::LINK_MESSAGE).ok();
    match next() {
        Some(ChildReport::Created { version, id, layout }) if version == VERSION => {
            report(Report::Created { spawn, world: id, layout });
        }
        Some(_) => {
            let _ = control.shutdown(Shutdown::Both);
            return Err("brood was upgraded while this step ran: start the step again".into());
        }
        None => return Ok(()),
    }
    if leads && let Some(ChildReport::Started(outcome)) = next() {
        report(Report::Started { spawn, outcome });
    }
    Ok(())
}

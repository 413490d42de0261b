//! A child `srun`, from its launcher's side.
//!
//! It starts with a control socket, on which the plugin inside it reports its step and gets its
//! orders, and with a private file as standard error. The plugin moves the tasks' errors back to
//! the launcher's, so the file holds only what `srun` itself says, to be shown if that is news.

use super::plan::Plan;
use crate::model::WorldId;
use crate::model::{Exit, Layout, limits};
use crate::os::process::Process;
use crate::os::{self, fd, start};
use crate::wire::link::VERSION;
use crate::wire::local::{CHILD_VARIABLE, Orders, Report};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::sync::Arc;

/// Dropping it closes the control socket, upon which the step is killed.
pub struct Child {
    srun: std::process::Child,
    pub process: Arc<Process>,
    /// Readable when there is a [`Report`], or `srun` has ended.
    pub control: UnixStream,
    complaints: File,
}

impl Child {
    pub fn start(plan: &Plan) -> Result<Self, String> {
        Self::try_start(plan).map_err(|error| {
            format!("cannot run {}: {}", plan.argv[0].display(), os::describe(&error))
        })
    }

    fn try_start(plan: &Plan) -> io::Result<Self> {
        let (control, theirs) = UnixStream::pair()?;
        let complaints = fd::private_file("brood-srun-errors", b"")?;
        let errors = fd::duplicate(2).or_else(|_| File::create("/dev/null").map(Into::into))?;
        let passed = [theirs.as_raw_fd(), errors.as_raw_fd()];
        let kept = plan.files.iter().map(AsRawFd::as_raw_fd).chain(passed).collect();
        let mut command = Command::new(&plan.argv[0]);
        command.args(&plan.argv[1..]).env_clear().envs(plan.environment.iter().cloned());
        command.env(CHILD_VARIABLE, format!("{},{}", passed[0], passed[1]));
        command.stdin(Stdio::null()).stderr(complaints.try_clone()?);
        let mut srun = start::isolate(&mut command, kept).spawn()?;
        let process = Process::open(srun.id() as i32).inspect_err(|_| {
            let _ = srun.kill().and_then(|()| srun.wait());
        })?;
        Ok(Self { srun, process: process.into(), control, complaints })
    }

    /// Waits for the step to exist. Absent if `srun` ends first.
    pub fn created(&self) -> Result<Option<(WorldId, Layout)>, String> {
        match self.report() {
            Some(Report::Created { version, id, layout }) if version == VERSION => {
                Ok(Some((id, layout)))
            }
            Some(_) => Err("brood was upgraded while this step ran: start the step again".into()),
            None => Ok(None),
        }
    }

    /// Lets the tasks start. If `srun` has ended, [`Child::wait`] says why.
    pub fn give(&self, orders: &Orders) {
        let _ = fd::send_value(&self.control, orders);
    }

    /// Waits for the next report. Absent once `srun` has ended.
    pub fn report(&self) -> Option<Report> {
        fd::receive_value(&self.control, limits::LINK_MESSAGE).ok()
    }

    /// Has `srun` kill its step and end.
    pub fn dismiss(&self) {
        let _ = self.control.shutdown(std::net::Shutdown::Both);
    }

    /// Waits for `srun` to end. Gives how, and the start of what it said.
    pub fn wait(mut self) -> (Exit, String) {
        // A host program that ignores SIGCHLD leaves nothing to reap.
        let status = self.srun.wait().map(|status| Exit::from_wait_status(status.into_raw()));
        let mut text = vec![0; 16384];
        let length = self.complaints.read_at(&mut text, 0).unwrap_or(0);
        let text = String::from_utf8_lossy(&text[..length]).into_owned();
        (status.unwrap_or_else(|_| self.process.exit()), text)
    }
}

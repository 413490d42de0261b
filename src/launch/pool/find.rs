//! Finding the pool on this host, or starting it.

use crate::engine::pool::Home;
use crate::launch::caller;
use crate::model::{LOCAL_JOB, WorldId, limits, variable};
use crate::net::names::{self, Claim, Local};
use crate::os::{self, fd, procfs, start};
use crate::slurm::Site;
use crate::wire::control::KeyReply;
use crate::wire::{self, pool::Contact};
use serde::{Deserialize, Serialize};
use socket2::Socket;
use std::ffi::{CStr, CString};
use std::io::{self, Seek};
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

/// What a pool is started with, beside its socket.
#[derive(Serialize, Deserialize)]
pub struct Charter {
    pub job: u32,
    pub site: Site,
    pub home: Home,
    /// The process whose end is that of the job, or of the pool's step on this node.
    pub script: Option<i32>,
}

/// Where a family's pool is, or would be.
#[derive(Clone)]
pub struct Address {
    pub job: u32,
    pub site: Site,
    /// The `brood` executable, or why there is none.
    pub executable: Result<PathBuf, String>,
}

/// The site as a pool on this host knows it, so that the controller need not be asked.
pub fn site_of_pool(cluster: &str, job: u32) -> Option<Site> {
    let socket = names::connect_plainly(cluster, WorldId::of_pool(job))?;
    read_contact(&socket).ok()?;
    fd::receive_value(&socket, limits::TEXT_FILE as usize).ok()
}

pub fn read_contact(socket: &Socket) -> io::Result<Contact> {
    socket.set_read_timeout(Some(limits::SILENCE))?;
    let reply: KeyReply = fd::receive_value(socket, limits::GREETING)?;
    let (key, port) = reply.entry.ok_or(io::ErrorKind::PermissionDenied)?;
    Ok(((Ipv4Addr::LOCALHOST, port).into(), key))
}

impl Address {
    /// Costs a launch three system calls where there is no pool.
    pub fn glance(&self) -> Option<Socket> {
        names::connect_plainly(&self.site.cluster.cluster, WorldId::of_pool(self.job))
    }

    /// Absent if the pool that it has started is too crowded to be asked.
    pub fn find_or_start(&self) -> Result<Option<Socket>, String> {
        let (cluster, id) = (&self.site.cluster.cluster, WorldId::of_pool(self.job));
        let failed = |error| format!("cannot start the pool: {}", os::describe_shortage(&error));
        if let Some(socket) = self.glance() {
            return Ok(Some(socket));
        }
        let listener = match names::claim(cluster, id).map_err(failed)? {
            Claim::Won(listener) => listener,
            Claim::Lost(socket) => return Ok(Some(socket)),
        };
        // It waits in the socket's queue until the pool is ready.
        let own = names::connect(cluster, id, os::uid());
        self.start(listener, self.executable.as_ref()?).map_err(failed)?;
        Ok(if let Local::Hub(socket) = own { Some(socket) } else { None })
    }

    /// The pool must not end with its first caller, so it is not that one's child.
    fn start(&self, listener: UnixListener, executable: &Path) -> io::Result<()> {
        // srun overwrites the job's variables with its step's.
        let environment = procfs::entries("self", "environ").unwrap_or_default();
        let text =
            |name: &str| Some(String::from_utf8_lossy(variable(&environment, name)?).into_owned());
        let home = match caller::step_in(text) {
            _ if text("SLURM_JOB_ID") != Some(self.job.to_string()) => Home::Outside,
            Some(step) => Home::Step(step),
            None => Home::Job,
        };
        let script = (self.job != LOCAL_JOB).then(script).flatten();
        let charter = Charter { job: self.job, site: self.site.clone(), home, script };
        let mut charter = fd::private_file("brood-charter", &wire::pack(&charter))?;
        charter.rewind()?;

        let program = CString::new(executable.as_os_str().as_bytes())?;
        let entries: Vec<_> =
            environment.iter().flat_map(|entry| CString::new(&entry[..])).collect();
        let entries: Vec<&CStr> = entries.iter().map(CString::as_c_str).collect();
        start::orphan(&[&program, c"pool"], &entries, &[listener.as_fd(), charter.as_fd()])
    }
}

/// The ancestor that slurmstepd or `salloc` has started.
fn script() -> Option<i32> {
    let mut pid = std::process::id() as i32;
    loop {
        let parent = procfs::stat(procfs::stat(pid)?.parent)?;
        let name = procfs::entries(parent.pid, "comm")?.concat();
        if parent.is_slurmstepd || name.trim_ascii() == b"salloc" {
            return Some(pid);
        }
        pid = parent.pid;
    }
}

//! The node's hardware, as hwloc finds it, for ranks to map in place of looking for themselves.
//!
//! Every rank of Open MPI, and every client of libpmix 5 or later, would otherwise read all of the
//! node's CPUs and devices as it starts. Open MPI's own launcher spares them that in the same way.

use super::ffi::*;
use super::info::Infos;
use crate::os::{fd, process, procfs, start};
use libloading::Library;
use rustix::process::{Pid, Signal, WaitOptions};
use std::ffi::{c_char, c_int, c_ulong, c_void};
use std::fs::File;
use std::io::{self, PipeReader};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::time::Duration;

/// hwloc's data holds pointers, so all must map it at one address. This one is far from both the
/// heap and the libraries. A rank that has it taken looks at the hardware itself.
const ADDRESS: usize = 0x3000_0000_0000;
/// After this long the ranks are left to look for themselves.
const DISCOVERY_TIME: Duration = Duration::from_secs(5);

// From hwloc.h.
const KEEP_IMPORTANT: c_int = 3;
const BLACKLIST: c_ulong = 1;

/// What one libhwloc has found, which only the same library is sure to read.
pub struct Snapshot {
    pub library: PathBuf,
    /// It has no name, so it can be made before there is a world that would remove it.
    pub file: File,
}

/// The process that makes a snapshot. hwloc's plugins load the vendors' drivers, which may hang,
/// crash or stay, so that is not the node server.
pub struct Discovery {
    snapshot: Snapshot,
    pid: i32,
    /// Closes as it exits.
    lifeline: PipeReader,
}

impl Discovery {
    /// Must come before libpmix has started its threads.
    pub fn start(library: PathBuf) -> io::Result<Self> {
        let (file, (lifeline, held)) = (fd::private_file("brood-topology", &[])?, io::pipe()?);
        let work = || {
            let _ = rustix::process::set_parent_process_death_signal(Some(Signal::KILL));
            // SAFETY: a process that was just forked has one thread.
            u8::from(unsafe { discover(&library, &file) }.is_none())
        };
        // SAFETY: it uses only these two. No other thread of a node server takes the loader's lock.
        let pid = unsafe { start::fork(&[file.as_raw_fd(), held.as_raw_fd()], work) }?;
        Ok(Self { snapshot: Snapshot { library, file }, pid, lifeline })
    }

    /// Absent if it has failed, which costs the ranks only time.
    pub fn finish(self) -> Option<Snapshot> {
        if !fd::readable(&self.lifeline, Some(DISCOVERY_TIME)).unwrap_or(false) {
            // It is not waited for, as it may be stuck in a driver.
            process::signal(self.pid, libc::SIGKILL);
            return None;
        }
        let (_, status) =
            rustix::process::waitpid(Pid::from_raw(self.pid), WaitOptions::empty()).ok()??;
        (status.exit_status() == Some(0)).then_some(self.snapshot)
    }
}

/// Looks at the hardware as Open MPI would, and writes what it finds to `file`.
///
/// # Safety
/// No other thread may be using the environment.
unsafe fn discover(library: &Path, file: &File) -> Option<()> {
    type Topology = *mut c_void;
    type Init = unsafe extern "C" fn(*mut Topology) -> c_int;
    type Filter = unsafe extern "C" fn(Topology, c_int) -> c_int;
    type Components = unsafe extern "C" fn(Topology, c_ulong, *const c_char) -> c_int;
    type Load = unsafe extern "C" fn(Topology) -> c_int;
    type Measure = unsafe extern "C" fn(Topology, *mut usize, c_ulong) -> c_int;
    type Write = unsafe extern "C" fn(Topology, c_int, u64, usize, usize, c_ulong) -> c_int;
    let check = |status: c_int| (status == 0).then_some(());
    let (mut topology, mut size) = (null_mut(), 0);

    // SAFETY: the caller's promise. The library is the ranks' own, and the types are those of
    // hwloc 2 and later. Version 1 has no such filter, and so gets no further.
    unsafe {
        // The node server's own keep its libpmix from looking.
        for (name, _) in std::env::vars_os() {
            if name.as_bytes().starts_with(b"HWLOC_") {
                std::env::remove_var(name);
            }
        }
        let hwloc = std::mem::ManuallyDrop::new(Library::new(library).ok()?);
        let keep_devices = hwloc.get::<Filter>("hwloc_topology_set_io_types_filter").ok()?;
        check(hwloc.get::<Init>("hwloc_topology_init").ok()?(&raw mut topology))?;
        check(keep_devices(topology, KEEP_IMPORTANT))?;
        // That plugin would connect to X servers. It can be left out from version 2.1.
        if let Ok(choose) = hwloc.get::<Components>("hwloc_topology_set_components") {
            choose(topology, BLACKLIST, c"gl".as_ptr());
        }
        check(hwloc.get::<Load>("hwloc_topology_load").ok()?(topology))?;
        let measure = hwloc.get::<Measure>("hwloc_shmem_topology_get_length").ok()?;
        check(measure(topology, &raw mut size, 0))?;
        let write = hwloc.get::<Write>("hwloc_shmem_topology_write").ok()?;
        check(write(topology, file.as_raw_fd(), 0, ADDRESS, size, 0))
    }
}

impl Snapshot {
    /// Puts a copy into the world's `directory`, and adds the keys that lead there. It adds none
    /// unless the rank `pid` sees that file, as Open MPI fails if it cannot open it.
    pub(super) fn offer(&self, directory: &Path, pid: i32, infos: &mut Infos) -> Option<()> {
        let path = directory.join("hwloc.sm");
        // The ranks' last programs may have one mapped.
        let _ = std::fs::remove_file(&path);
        let size = std::fs::copy(format!("/proc/self/fd/{}", self.file.as_raw_fd()), &path).ok()?;
        procfs::sees_same_file(pid, &path)?.then_some(())?;
        infos.text(HWLOC_FILE, path.as_os_str().as_bytes());
        infos.size(HWLOC_ADDRESS, ADDRESS as u64).size(HWLOC_SIZE, size);
        Some(())
    }
}

//! Removing the files of a step, however it ends.
//!
//! Open MPI leaves it to the launcher to remove its session directory, and both it and MPICH 5
//! leave shared memory behind when they are killed. But Slurm may kill the node server with the
//! ranks. So before any such file can exist, the server lists it on a socket that slurmstepd keeps.
//! At its end the server takes the list back and removes the files; failing that, slurmstepd runs
//! `brood sweep` as the user.
//!
//! Under `job_container/tmpfs` slurmstepd sees another /tmp and /dev/shm than the step. So an entry
//! is no path: it comes with a descriptor of the directory that holds its files.

use crate::model::WorldId;
use crate::os::{self, fd};
use crate::wire;
use rustix::fs::{Mode, OFlags};
use rustix::net::{RecvFlags, SendFlags};
use serde::{Deserialize, Serialize};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

/// The names of Open MPI's files in /dev/shm start with one of these, and hold its job id in hex.
const SEGMENTS: [&str; 5] = ["vader_segment.", "sm_segment.", "osc_sm.", "osc_rdma.", "open_mpi."];

/// Those of MPICH 5 go on with a hash of its world's name in hex, and an underscore.
const MPICH_SEGMENTS: [&str; 2] = ["mpich_shm_", "mpich_vci_"];

#[derive(Serialize, Deserialize)]
enum Entry {
    /// The shared memory of a step.
    Segments(WorldId),
    /// That of an MPICH singleton, which goes by its pid.
    OfProcess(i32),
    Directory(String),
}

pub struct CleanupList {
    writer: OwnedFd,
    reader: OwnedFd,
}

impl CleanupList {
    pub fn new(writer: OwnedFd, reader: OwnedFd) -> Self {
        Self { writer, reader }
    }

    /// Provides for the step's shared memory.
    pub fn cover(&self, step: WorldId) {
        let _ = self.write(Path::new("/dev/shm"), &Entry::Segments(step));
    }

    pub fn cover_singleton(&self, pid: i32) {
        let _ = self.write(Path::new("/dev/shm"), &Entry::OfProcess(pid));
    }

    fn write(&self, place: &Path, entry: &Entry) -> std::io::Result<()> {
        let place = rustix::fs::open(place, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        fd::send_with(&self.writer, &wire::pack(entry), &[place.as_fd()], SendFlags::DONTWAIT)
    }

    /// Makes the step's private directory, in the first of the usual places that takes it.
    pub fn make_directory(&self, step: WorldId) -> Result<PathBuf, String> {
        let random = os::random_key().map_err(|error| error.to_string())?;
        let suffix: String = random.0[..6].iter().map(|byte| format!("{byte:02x}")).collect();
        let (name, mut failure) = (format!("brood-{step}-{suffix}"), String::new());
        self.cover(step);
        for place in places() {
            let path = place.join(&name);
            let made = self
                .write(&place, &Entry::Directory(name.clone()))
                .and_then(|()| std::fs::DirBuilder::new().mode(0o700).create(&path));
            match made {
                Ok(()) => return Ok(path),
                Err(error) => failure = format!("{}: {}", path.display(), os::describe(&error)),
            }
        }
        Err(format!(
            "cannot make a directory for PMIx on {} ({failure}): set TMPDIR",
            os::hostname()
        ))
    }

    pub fn execute(&self) {
        execute(&self.reader);
    }
}

fn places() -> [PathBuf; 3] {
    [std::env::temp_dir(), "/tmp".into(), "/dev/shm".into()]
}

/// Removes the files of a world whose list was lost, together with its keeper.
pub fn without_list(world: WorldId) {
    remove_segments(Path::new("/dev/shm"), world);
    let prefix = format!("brood-{world}-");
    for entry in places().iter().flat_map(std::fs::read_dir).flatten().flatten() {
        let is_own = entry.metadata().is_ok_and(|file| file.is_dir() && file.uid() == os::uid());
        if is_own && entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()) {
            let _ = std::fs::remove_dir_all(entry.path());
        }
    }
}

/// Removes what is listed on a socket. An entry is taken off only once it is done.
pub fn execute(socket: impl AsFd) {
    let mut buffer = [0; 256];
    let mut next = |flags| {
        let mut received = fd::receive_with(&socket, &mut buffer, flags).ok()?;
        Some((wire::unpack(&buffer[..received.length]).ok()?, received.fds.pop()?))
    };
    while let Some((entry, held)) = next(RecvFlags::PEEK) {
        let place = PathBuf::from(format!("/proc/self/fd/{}", held.as_raw_fd()));
        match entry {
            Entry::Segments(step) => remove_segments(&place, step),
            Entry::OfProcess(pid) => remove_own(&place, |name| is_mpichs(name, pid as u32)),
            Entry::Directory(name) => drop(std::fs::remove_dir_all(place.join(name))),
        }
        next(RecvFlags::empty());
    }
}

fn remove_segments(place: &Path, step: WorldId) {
    let ids = open_mpi_job_ids(step).map(|id| format!("{id:x}"));
    let hash = fnv_1a(&step.namespace());
    remove_own(place, |name| {
        let open_mpi = SEGMENTS.iter().any(|prefix| name.starts_with(prefix))
            && name.split('.').any(|part| ids.iter().any(|id| id == part));
        open_mpi || is_mpichs(name, hash)
    });
}

fn is_mpichs(name: &str, id: u32) -> bool {
    MPICH_SEGMENTS.iter().any(|prefix| name.starts_with(&format!("{prefix}{id:x}_")))
}

/// Removes those of this user's files in a directory whose names are `wanted`.
fn remove_own(place: &Path, wanted: impl Fn(&str) -> bool) {
    for entry in std::fs::read_dir(place).into_iter().flatten().flatten() {
        let is_own = || entry.metadata().is_ok_and(|file| file.uid() == os::uid());
        if wanted(&entry.file_name().to_string_lossy()) && is_own() {
            let _ = std::fs::remove_file(entry.path());
        }
    }
}

/// What Open MPI 4 and Open MPI 5 make of the step's namespace.
fn open_mpi_job_ids(step: WorldId) -> [u32; 2] {
    let namespace = step.namespace();
    let (base, number) = namespace.split_once('@').unwrap_or_default();
    let family = one_at_a_time(base);
    [
        one_at_a_time(&namespace) & !0x8000,
        (family ^ family >> 16) << 16 | number.parse().unwrap_or(0),
    ]
}

fn fnv_1a(text: &str) -> u32 {
    text.bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

/// Bob Jenkins's hash.
fn one_at_a_time(text: &str) -> u32 {
    let mixed = text.bytes().fold(0_u32, |hash, byte| {
        let hash = hash.wrapping_add(byte.into()).wrapping_mul(1 + (1 << 10));
        hash ^ hash >> 6
    });
    let hash = mixed.wrapping_mul(1 + (1 << 3));
    (hash ^ hash >> 11).wrapping_mul(1 + (1 << 15))
}

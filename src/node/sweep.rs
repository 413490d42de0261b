//! Removing the files of a step, however it ends.
//!
//! Open MPI leaves it to the launcher to remove its session directory, and both it and MPICH 5
//! leave shared memory behind when they are killed. But Slurm may kill the node server with the
//! ranks. So before any such file can exist, the server lists it on a socket that slurmstepd keeps.
//! At its end the server takes the list back and removes the files; failing that, slurmstepd runs
//! `brood sweep` as the user.

use crate::model::WorldId;
use crate::os::{self, fd};
use crate::wire;
use rustix::net::{RecvFlags, SendFlags};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;

/// The names of Open MPI's files in /dev/shm start with one of these, and hold its job id in hex.
const SEGMENTS: [&str; 5] = ["vader_segment.", "sm_segment.", "osc_sm.", "osc_rdma.", "open_mpi."];

/// Those of MPICH 5 go on with a hash of its world's name in hex, and an underscore.
const MPICH_SEGMENTS: [&str; 2] = ["mpich_shm_", "mpich_vci_"];

/// The step, and its directory if it has one.
type Contents = (WorldId, Option<Vec<u8>>);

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
        let _ = self.write(&(step, None));
    }

    fn write(&self, contents: &Contents) -> std::io::Result<()> {
        fd::send_with(&self.writer, &wire::pack(contents), &[], SendFlags::DONTWAIT)
    }

    /// Makes the step's private directory, in the first of the usual places that takes it.
    pub fn make_directory(&self, step: WorldId) -> Result<PathBuf, String> {
        let random = os::random_key().map_err(|error| error.to_string())?;
        let suffix: String = random.0[..6].iter().map(|byte| format!("{byte:02x}")).collect();
        let mut failure = String::new();
        for place in [std::env::temp_dir(), "/tmp".into(), "/dev/shm".into()] {
            let path = place.join(format!("brood-{step}-{suffix}"));
            let made = self
                .write(&(step, Some(path.as_os_str().as_bytes().into())))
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

/// Removes what is listed on a socket. An entry is taken off only once it is done.
pub fn execute(socket: impl AsFd) {
    let mut buffer = [0; 8192];
    let mut next = |flags| {
        let length = fd::receive_with(&socket, &mut buffer, flags).ok()?.length;
        wire::unpack::<Contents>(&buffer[..length]).ok()
    };
    while let Some((step, directory)) = next(RecvFlags::PEEK) {
        directory.map(|path| std::fs::remove_dir_all(os::path(&path)));
        remove_segments(step);
        next(RecvFlags::empty());
    }
}

fn remove_segments(step: WorldId) {
    let ids = open_mpi_job_ids(step).map(|id| format!("{id:x}"));
    let mpich = MPICH_SEGMENTS.map(|prefix| format!("{prefix}{:x}_", fnv_1a(&step.namespace())));
    for entry in std::fs::read_dir("/dev/shm").into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let open_mpi = SEGMENTS.iter().any(|prefix| name.starts_with(prefix))
            && name.split('.').any(|part| ids.iter().any(|id| id == part));
        let ours = open_mpi || mpich.iter().any(|prefix| name.starts_with(prefix));
        if ours && entry.metadata().is_ok_and(|file| file.uid() == os::uid()) {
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

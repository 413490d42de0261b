//! Removing the files of a step, however it ends.
//!
//! MPI libraries leave it to the launcher to remove their session directory, and their shared
//! memory if they are killed. But Slurm may kill the node server with the ranks.
//! So before any such file can exist, the server lists it on a socket that slurmstepd keeps.
//! At its end the server takes the list back and removes the files; failing that, slurmstepd runs
//! `brood sweep` as the user.
//!
//! Under `job_container/tmpfs` slurmstepd sees another /tmp and /dev/shm than the step. So an entry
//! is no path: it comes with a descriptor of the directory that holds its files.

use super::memory::{self, Claims, Id};
use crate::model::WorldId;
use crate::os::{self, fd};
use crate::wire;
use rustix::fs::{Mode, OFlags};
use rustix::net::{RecvFlags, SendFlags};
use serde::{Deserialize, Serialize};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

/// What the name of a world's private directory starts with.
const DIRECTORY: &str = "brood-";

#[derive(Serialize, Deserialize)]
enum Entry {
    /// Its descriptor holds the claims to these ids, so they last until the files are gone.
    Memory(Vec<Id>),
    Directory(String),
}

pub struct CleanupList {
    writer: OwnedFd,
    reader: OwnedFd,
    world: WorldId,
    /// Until they are listed.
    claims: Option<Claims>,
    /// Where the ranks must keep their shared memory, if its usual names are another world's.
    pub refuge: Option<String>,
}

impl CleanupList {
    pub fn new(writer: OwnedFd, reader: OwnedFd, world: WorldId) -> io::Result<Self> {
        let mut list = Self { writer, reader, world, claims: Claims::take(world), refuge: None };
        if list.claims.as_mut().is_some_and(Claims::must_move) {
            let mut places = places();
            places.reverse();
            let refuge = list.make_directory_in(places).map_err(io::Error::other)?;
            list.refuge = Some(refuge.to_string_lossy().into());
        }
        Ok(list)
    }

    /// Provides for the world's shared memory, when its first program, `pid`, initialises.
    pub fn cover(&mut self, pid: Option<i32>) -> Result<(), String> {
        let Some(mut claims) = self.claims.take() else { return Ok(()) };
        if let Some(file) = claims.find_shared(pid) {
            return Err(format!(
                "step {} would share {} on {} with another program: run it again, which gives it \
                 another name",
                self.world,
                file.path().display(),
                os::hostname()
            ));
        }
        let _ = self.write(&claims.directory, &Entry::Memory(claims.own));
        Ok(())
    }

    pub fn cover_singleton(&self, pid: i32) {
        let ids = Id::all(|library| library.singletons_memory_ids(pid as u32));
        let _ =
            open(memory::PLACE.as_ref()).and_then(|place| self.write(place, &Entry::Memory(ids)));
    }

    fn write(&self, place: impl AsFd, entry: &Entry) -> io::Result<()> {
        fd::send_with(&self.writer, &wire::pack(entry), &[place.as_fd()], SendFlags::DONTWAIT)
    }

    /// Makes a private directory for the ranks' files.
    pub fn make_directory(&self) -> Result<PathBuf, String> {
        self.make_directory_in(places())
    }

    /// In the first of these places that takes it.
    fn make_directory_in(&self, places: [PathBuf; 3]) -> Result<PathBuf, String> {
        let random = os::random_key().map_err(|error| error.to_string())?;
        let suffix: String = random.0[..6].iter().map(|byte| format!("{byte:02x}")).collect();
        let (name, mut failure) = (format!("{DIRECTORY}{}-{suffix}", self.world), String::new());
        for place in places {
            let path = place.join(&name);
            let made = open(&place)
                .and_then(|place| self.write(place, &Entry::Directory(name.clone())))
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

fn open(place: &Path) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(place, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
}

fn places() -> [PathBuf; 3] {
    [std::env::temp_dir(), "/tmp".into(), memory::PLACE.into()]
}

/// Whether this is the private directory of some world.
pub fn is_private(path: &str) -> bool {
    path.rsplit_once('/').is_some_and(|(_, name)| name.starts_with(DIRECTORY))
}

/// Removes the files of a world whose list was lost, together with its keeper.
pub fn without_list(world: WorldId) {
    Claims::take(world).inspect(|claims| memory::remove(memory::PLACE.as_ref(), &claims.own));
    let prefix = format!("{DIRECTORY}{world}-");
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
            Entry::Memory(ids) => memory::remove(&place, &ids),
            Entry::Directory(name) => drop(std::fs::remove_dir_all(place.join(name))),
        }
        next(RecvFlags::empty());
    }
}

//! Which of the names in /dev/shm are a world's own.
//!
//! MPI libraries name their shared memory by a short hash of the world's name. So a node server
//! claims each such id before its ranks start, and only the holder of a claim removes files by it.

use crate::model::mpi::{LIBRARIES, Library};
use crate::model::{LOCAL_JOB, WorldId};
use crate::os::{self, claim, procfs};
use serde::{Deserialize, Serialize};
use std::fs::{DirEntry, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

pub const PLACE: &str = "/dev/shm";

/// Set in the claim of a world's whole name, and in no id's.
const WHOLE_NAME: u64 = 1 << 60;

/// One library's number for a world.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Id {
    /// Its index in [`LIBRARIES`].
    library: usize,
    number: u32,
}

impl Id {
    pub fn all(numbers: impl Fn(&dyn Library) -> Vec<u32>) -> Vec<Self> {
        let of = |library| {
            numbers(LIBRARIES[library]).into_iter().map(move |number| Self { library, number })
        };
        (0..LIBRARIES.len()).flat_map(of).collect()
    }

    fn byte(self) -> u64 {
        (self.library as u64) << 32 | u64::from(self.number)
    }

    fn names(self, file: &DirEntry) -> bool {
        LIBRARIES[self.library].names_memory(&file.file_name().to_string_lossy(), self.number)
    }
}

fn files(place: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    std::fs::read_dir(place).into_iter().flatten().flatten()
}

/// Removes those of this user's files that any of these ids names.
pub fn remove(place: &Path, ids: &[Id]) {
    for file in files(place).filter(|file| ids.iter().any(|id| id.names(file))) {
        if file.metadata().is_ok_and(|file| file.uid() == os::uid()) {
            let _ = std::fs::remove_file(file.path());
        }
    }
}

pub struct Claims {
    /// [`PLACE`], with the locks.
    pub directory: File,
    /// The ids that no other world has.
    pub own: Vec<Id>,
    contested: Vec<Id>,
    /// Whether another node of the same world has this directory, as with several slurmd on a host.
    has_twin: bool,
}

impl Claims {
    /// Absent on a host without that directory.
    pub fn take(world: WorldId) -> Option<Self> {
        let directory = File::open(PLACE).ok()?;
        let name = BuildHasherDefault::<DefaultHasher>::new().hash_one(world) % WHOLE_NAME;
        let has_twin = world.job != LOCAL_JOB && !claim::take(&directory, WHOLE_NAME | name);
        let ids = Id::all(|library| library.memory_ids(world)).into_iter();
        let (own, contested): (_, Vec<_>) = ids.partition(|id| claim::take(&directory, id.byte()));
        contested.iter().for_each(|id| claim::give_up(&directory, id.byte()));
        Some(Self { directory, own, contested, has_twin })
    }

    /// Whether the libraries that can must move their memory, which then takes no name here. A file
    /// that is there already is that of another launcher's world, or was left by an earlier one.
    pub fn must_move(&mut self) -> bool {
        let can_move = |id: &Id| LIBRARIES[id.library].mark_of_fixed_memory().is_none();
        let is_taken = |file: DirEntry| self.own.iter().any(|id| can_move(id) && id.names(&file));
        let must = self.contested.iter().any(can_move) || files(PLACE.as_ref()).any(is_taken);
        self.contested.retain(|id| !can_move(id));
        for id in self.own.extract_if(.., |id| must && can_move(id)) {
            claim::give_up(&self.directory, id.byte());
        }
        must
    }

    /// Before the world's first program makes any: looks for files by the names that a library
    /// cannot move. Those of an earlier world are removed. Gives one that `pid` would share.
    pub fn find_shared(&mut self, pid: Option<i32>) -> Option<DirEntry> {
        let mark = |id: &Id| LIBRARIES[id.library].mark_of_fixed_memory();
        let mut fixed: Vec<_> = self.own.extract_if(.., |id| mark(id).is_some()).collect();
        let find = |id: &Id| files(PLACE.as_ref()).find(|file| !self.has_twin && id.names(file));
        if fixed.iter().any(|id| find(id).is_some()) {
            remove(PLACE.as_ref(), &fixed);
        }
        // Anyone can hold a claim, so without a file it stops no job.
        fixed.append(&mut self.contested);
        for id in fixed {
            match find(&id) {
                None => self.own.push(id),
                Some(file) if pid.zip(mark(&id)).is_some_and(has_library) => return Some(file),
                Some(_) => {}
            }
        }
        None
    }
}

fn has_library((pid, mark): (i32, &str)) -> bool {
    let Some(mapped) = procfs::Mapped::find(pid, "libmpi.") else { return false };
    let text = std::fs::read(format!("/proc/{pid}/root{}", mapped.path.display()));
    text.is_ok_and(|text| os::c::contains(&text, mark.as_bytes()))
}

//! What a process has mapped where, and how to find those files from outside its container.

use super::names::{self, Role};
use super::object::{Cache, Object};
use super::tracee::Memory;
use crate::os::path;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

/// The start of an ELF file, which holds its headers and its build id.
const FINGERPRINT: usize = 1024;

const VDSO: &str = "[vdso]";

pub struct Maps<'a> {
    pid: i32,
    executable: PathBuf,
    /// In ascending order.
    mappings: Vec<Mapping>,
    objects: &'a Cache,
}

pub struct Mapping {
    pub range: Range<u64>,
    is_code: bool,
    offset: u64,
    inode: u64,
    /// Empty for anonymous memory.
    pub path: PathBuf,
}

/// What is at an address.
pub struct Code<'a> {
    pub path: &'a Path,
    pub role: Role,
    /// The file and the address in its own terms, unless it cannot be read.
    pub object: Option<(&'static Object, u64)>,
    /// Whether a signal's handler returns to here. The unwinder finds that out.
    pub returns_from_signal: bool,
}

impl Code<'_> {
    /// The linker's name for the function.
    pub fn symbol(&self) -> Option<String> {
        self.object.and_then(|(object, address)| object.symbol(address))
    }
}

pub fn has_mpi(pid: i32) -> bool {
    let mappings = read_mappings(pid).unwrap_or_default();
    mappings.iter().any(|mapping| names::role(&mapping.path) == Role::Mpi)
}

fn read_mappings(pid: i32) -> io::Result<Vec<Mapping>> {
    let text = std::fs::read(format!("/proc/{pid}/maps"))?;
    Ok(text.split(|&byte| byte == b'\n').filter_map(read_mapping).collect())
}

/// `7f00-7f80 r-xp 00028000 08:01 1234    /lib/libc.so.6`.
fn read_mapping(line: &[u8]) -> Option<Mapping> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut field = || std::str::from_utf8(fields.next()?).ok();
    let (range, rights, offset, _device, inode) =
        (field()?, field()?, field()?, field()?, field()?);
    let (hex, (start, end)) = (|text| u64::from_str_radix(text, 16).ok(), range.split_once('-')?);
    Some(Mapping {
        range: hex(start)?..hex(end)?,
        is_code: rights.contains('x'),
        offset: hex(offset)?,
        inode: inode.parse().ok()?,
        path: undeleted(fields.next().unwrap_or_default().trim_ascii_start()),
    })
}

fn undeleted(name: &[u8]) -> PathBuf {
    path(name.strip_suffix(b" (deleted)").unwrap_or(name)).into()
}

impl<'a> Maps<'a> {
    pub fn read(pid: i32, objects: &'a Cache) -> io::Result<Self> {
        let executable = std::fs::read_link(format!("/proc/{pid}/exe"))?;
        let executable = undeleted(executable.as_os_str().as_encoded_bytes());
        Ok(Self { pid, executable, mappings: read_mappings(pid)?, objects })
    }

    fn at(&self, address: u64) -> Option<&Mapping> {
        let next = self.mappings.partition_point(|mapping| mapping.range.end <= address);
        self.mappings.get(next).filter(|mapping| mapping.range.contains(&address))
    }

    pub fn range_at(&self, address: u64) -> Option<Range<u64>> {
        self.at(address).map(|mapping| mapping.range.clone())
    }

    pub fn is_main_stack(&self, address: u64) -> bool {
        self.at(address).is_some_and(|mapping| mapping.path == Path::new("[stack]"))
    }

    /// The first mapping of each file that holds a Python interpreter, if its name does not lie.
    pub fn pythons(&self) -> impl Iterator<Item = &Mapping> {
        let is_start = |mapping: &&Mapping| mapping.offset == 0;
        let starts = self.mappings.iter().filter(is_start);
        starts.filter(|mapping| names::role(&mapping.path) == Role::Python)
    }

    /// Absent unless there is code.
    pub fn code_at(&self, address: u64, memory: &Memory) -> Option<Code<'_>> {
        let mapping = self.at(address).filter(|mapping| mapping.is_code)?;
        let offset = address - mapping.range.start + mapping.offset;
        let object = self.object(mapping, memory);
        let role = match names::role(&mapping.path) {
            Role::Python => Role::Python,
            _ if mapping.path == self.executable => Role::Program,
            role => role,
        };
        let object = object.and_then(|object| Some((object, object.address_of(offset)?)));
        Some(Code { path: &mapping.path, role, object, returns_from_signal: false })
    }

    pub fn object(&self, mapping: &Mapping, memory: &Memory) -> Option<&'static Object> {
        self.objects.get((mapping.path.clone(), mapping.inode), || {
            if mapping.path == Path::new(VDSO) {
                let length = mapping.range.end - mapping.range.start;
                return Object::of_bytes(memory.bytes(mapping.range.start, length as usize));
            }
            mapping.path.is_absolute().then_some(())?;
            // The kernel writes the path from this process's root if it can, and else from the
            // container's. An executable can be opened even if it has been rebuilt since.
            let root = PathBuf::from(format!("/proc/{}/root", self.pid));
            let mut inside = OsString::from(&root);
            inside.push(&mapping.path);
            let mut places = vec![mapping.path.clone(), inside.into()];
            if mapping.path == self.executable {
                places.push(format!("/proc/{}/exe", self.pid).into());
            }
            places.into_iter().find_map(|place| {
                let file = File::open(&place).ok()?;
                self.is_mapped(&file, mapping, memory)
                    .then(|| Object::of_file(&file, place, &root))?
            })
        })
    }

    /// Another file of the same name would give wrong frames. Some file systems, as overlays, show
    /// another inode than the kernel has mapped.
    fn is_mapped(&self, file: &File, mapping: &Mapping, memory: &Memory) -> bool {
        if file.metadata().is_ok_and(|file| file.ino() == mapping.inode) {
            return true;
        }
        let is_start = |other: &&Mapping| other.path == mapping.path && other.offset == 0;
        let start = self.mappings.iter().find(is_start);
        let loaded = start.and_then(|start| memory.array::<FINGERPRINT>(start.range.start));
        let mut stored = [0; FINGERPRINT];
        file.read_exact_at(&mut stored, 0).is_ok() && loaded == Some(stored)
    }
}

//! An executable or a library: its symbols, and the functions and lines of its debug information.
//!
//! All ranks of a node share one of each, and its parts are parsed only when they are first needed.
//! Nothing is ever freed, as the reader lives for a moment.

use super::names;
use crate::model::shown;
use crate::model::stacks::Place;
use addr2line::Loader;
use object::read::elf::ElfFile64;
use object::{Object as _, ObjectSection, ObjectSegment, ObjectSymbol, SymbolKind};
use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

/// Where distributions install the debug information of their packages.
const DEBUG_FILES: &str = "usr/lib/debug/.build-id";

/// `_start` has made its one call within this many bytes.
const ENTRY_LENGTH: u64 = 64;

type Slot = Arc<OnceLock<Option<&'static Object>>>;

/// By path and inode.
#[derive(Default)]
pub struct Cache(Mutex<HashMap<(PathBuf, u64), Slot>>);

pub struct Object {
    elf: ElfFile64<'static>,
    /// Where this process finds the file, and the root of the process that has mapped it.
    origin: Option<(PathBuf, PathBuf)>,
    /// In ascending order. One function may have several names.
    functions: OnceLock<Vec<(Range<u64>, &'static [u8])>>,
    debug: OnceLock<Option<Mutex<Loader>>>,
}

impl Cache {
    pub fn get(
        &self,
        key: (PathBuf, u64),
        load: impl FnOnce() -> Option<Object>,
    ) -> Option<&'static Object> {
        let slot = self.0.lock().ok()?.entry(key).or_default().clone();
        *slot.get_or_init(|| load().map(|object| &*Box::leak(Box::new(object))))
    }
}

#[allow(unsafe_code)]
fn map(file: &File) -> Option<&'static [u8]> {
    // SAFETY: the file is one that a rank runs, or its debug information. If it is changed in place
    // even so, only the reader can fail, and its node server says that.
    let map = unsafe { memmap2::Mmap::map(file) }.ok()?;
    Some(Box::leak(Box::new(map)))
}

impl Object {
    pub fn of_file(file: &File, path: PathBuf, root: &Path) -> Option<Self> {
        Self::parse(map(file)?, Some((path, root.into())))
    }

    pub fn of_bytes(bytes: Vec<u8>) -> Option<Self> {
        Self::parse(bytes.leak(), None)
    }

    fn parse(bytes: &'static [u8], origin: Option<(PathBuf, PathBuf)>) -> Option<Self> {
        let elf = ElfFile64::parse(bytes).ok()?;
        Some(Self { elf, origin, functions: OnceLock::new(), debug: OnceLock::new() })
    }

    /// The address that the linker gave to a byte of the file.
    pub fn address_of(&self, offset: u64) -> Option<u64> {
        self.elf.segments().find_map(|segment| {
            let (start, size) = segment.file_range();
            offset.checked_sub(start).filter(|&at| at < size).map(|at| segment.address() + at)
        })
    }

    /// Whether an address is in `_start`, which older C libraries do not mark as the outermost frame.
    pub fn is_entry(&self, address: u64) -> bool {
        self.elf.entry() != 0 && address.wrapping_sub(self.elf.entry()) < ENTRY_LENGTH
    }

    /// A section's address and contents.
    pub fn section(&self, name: &str) -> Option<(u64, &'static [u8])> {
        let section = self.elf.section_by_name(name)?;
        Some((section.address(), section.data().ok()?))
    }

    /// The address of something that the file exports.
    pub fn exported(&self, name: &str) -> Option<u64> {
        let mut symbols = self.elf.dynamic_symbols().filter(ObjectSymbol::is_definition);
        symbols.find(|symbol| symbol.name_bytes() == Ok(name.as_bytes())).map(|it| it.address())
    }

    /// The linker's name for the function at an address.
    pub fn symbol(&self, address: u64) -> Option<String> {
        let functions = self.functions.get_or_init(|| {
            let all = self.elf.symbols().chain(self.elf.dynamic_symbols());
            let code = all.filter(|it| it.kind() == SymbolKind::Text && it.size() > 0);
            let named = code.filter_map(|it| {
                Some((it.address()..it.address().checked_add(it.size())?, it.name_bytes().ok()?))
            });
            let mut functions: Vec<_> = named.collect();
            functions.sort_unstable_by_key(|(range, _)| range.start);
            functions
        });
        let before = &functions[..functions.partition_point(|(range, _)| range.start <= address)];
        let aliases = before.iter().rev().take_while(|(range, _)| range.contains(&address));
        let best = aliases.map(|&(_, name)| name).min_by_key(|name| names::obscurity(name))?;
        Some(String::from_utf8_lossy(best).into_owned())
    }

    /// The functions at an address, those that are inlined first, each with its line if that is
    /// known. It is empty without debug information.
    pub fn lines(&self, address: u64) -> Vec<(Option<String>, Option<Place>)> {
        let load = || Loader::new(self.debug_file()?).ok().map(Mutex::new);
        let loader = self.debug.get_or_init(load).as_ref().and_then(|loader| loader.lock().ok());
        let Some(loader) = loader else { return Vec::new() };
        let Ok(mut frames) = loader.find_frames(address) else { return Vec::new() };
        let mut lines = Vec::new();
        while let Ok(Some(addr2line::Frame { function, location, .. })) = frames.next() {
            let name = function.and_then(|function| Some(function.raw_name().ok()?.into_owned()));
            let place = location.and_then(|location| {
                Some(Place::Source { file: shown(location.file?.as_bytes()), line: location.line? })
            });
            lines.push((name, place));
        }
        lines
    }

    /// The file itself, or one that its debug information was moved to, where gdb would look.
    fn debug_file(&self) -> Option<PathBuf> {
        let (path, root) = self.origin.as_ref()?;
        if self.elf.has_debug_symbols() {
            return Some(path.clone());
        }
        let id = self.elf.build_id().ok()??;
        let digits: String = id.iter().map(|byte| format!("{byte:02x}")).collect();
        let (first, rest) = digits.split_at_checked(2)?;
        let mut places = vec![root.join(format!("{DEBUG_FILES}/{first}/{rest}.debug"))];
        if let Ok(Some((name, _))) = self.elf.gnu_debuglink() {
            let (beside, name) = (path.parent()?, crate::os::path(name));
            places.extend([beside.join(name), beside.join(".debug").join(name)]);
        }
        // One of an earlier build would give wrong lines.
        places.into_iter().find(|place| {
            let other = File::open(place).ok().and_then(|file| Self::parse(map(&file)?, None));
            other.is_some_and(|other| other.elf.build_id() == Ok(Some(id)))
        })
    }
}

//! The frames of a CPython interpreter, from its memory.
//!
//! py-spy's crate does this too, but reads by a system call that Yama may allow only to the keeper,
//! and would bring its regular expressions and a second ELF parser into every node server.

mod layout;
mod lines;

use super::maps::Maps;
use super::tracee::Memory;
use crate::model::shown;
use crate::model::stacks::{Frame, Place};
use layout::{Layout, VERSIONS};

/// The most that is followed of a list, which may be changing. It bounds how long a thread is held.
const LIST_LENGTH: usize = 2048;

/// The most that is read of a name, in characters, and of a table of lines, in bytes.
const TEXT_LENGTH: u64 = 4096;
const TABLE_LENGTH: u64 = 16 << 20;

/// Frames with this owner or a higher one are the interpreter's own.
const OWNED_BY_INTERPRETER: u8 = 3;

pub struct Interpreter {
    /// The address of `_PyRuntime`.
    runtime: u64,
    minor: u8,
    layout: Layout,
}

/// What changes of a frame as its thread runs.
pub struct Call {
    code: u64,
    instruction: u64,
}

/// The items of a list in which each has a pointer to the next.
fn list(memory: &Memory, first: Option<u64>, next: u64) -> impl Iterator<Item = u64> {
    let items = std::iter::successors(first, move |item| memory.word(item.checked_add(next)?));
    items.take_while(|&item| item != 0 && item < 1 << 63).take(LIST_LENGTH)
}

impl Interpreter {
    /// Absent if the process has none. The error is a note for the user.
    pub fn find(maps: &Maps, memory: &Memory) -> Option<Result<Self, String>> {
        maps.pythons().next()?;
        let found = maps.pythons().find_map(|mapping| {
            let object = maps.object(mapping, memory)?;
            let shift = mapping.range.start.wrapping_sub(object.address_of(0)?);
            let address = |name| Some(object.exported(name)?.wrapping_add(shift));
            let runtime = address("_PyRuntime")?;
            let minor = match address("Py_Version") {
                Some(version) => (memory.word(version)? >> 16) as u8,
                // Before 3.11, as in `libpython3.7m.so.1.0` or `python3.9`.
                None => {
                    let (_, rest) = mapping.path.file_name()?.to_str()?.split_once("python3.")?;
                    rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()?
                }
            };
            let layout = Layout::of(minor, |offset| memory.word(runtime + offset))?;
            Some(Self { runtime, minor, layout })
        });
        Some(found.ok_or_else(|| {
            let (first, last) = VERSIONS.into_inner();
            format!("no Python frames: brood reads those of CPython 3.{first} to 3.{last}")
        }))
    }

    /// The calls of the thread that has this stack pointer, the innermost first.
    pub fn calls(&self, memory: &Memory, maps: &Maps, sp: u64) -> Vec<Call> {
        let layout = &self.layout;
        let top = self.thread(memory, maps, sp).and_then(|state| memory.word(state + layout.frame));
        let top = match layout.in_c_frame {
            Some(offset) => top.and_then(|c_frame| memory.word(c_frame.checked_add(offset)?)),
            None => top,
        };
        let is_users = |frame: &u64| {
            let owner = layout.owner.and_then(|offset| memory.array(frame + offset));
            owner.is_none_or(|[owner]| owner < OWNED_BY_INTERPRETER)
        };
        let call = |frame: u64| {
            // From 3.14, the lowest bits say how the reference is counted.
            let code = memory.word(frame + layout.code)? & !7;
            Some(Call { code, instruction: memory.word(frame + layout.instruction)? })
        };
        list(memory, top, layout.caller).filter(is_users).map_while(call).collect()
    }

    /// A thread's state names its `pthread_t`, which the C library keeps at the top of the thread's
    /// stack. The main thread is the exception, but its state is the oldest.
    fn thread(&self, memory: &Memory, maps: &Maps, sp: u64) -> Option<u64> {
        let layout = &self.layout;
        let first = memory.word(self.runtime + layout.interpreters);
        let main = list(memory, first, layout.next_interpreter).last()?;
        let mut states = list(memory, memory.word(main + layout.threads), layout.next_thread);
        if maps.is_main_stack(sp) {
            return states.last();
        }
        let above = sp..maps.range_at(sp)?.end;
        states
            .find(|state| memory.word(state + layout.pthread).is_some_and(|at| above.contains(&at)))
    }

    pub fn frames(&self, memory: &Memory, calls: &[Call]) -> Vec<Frame> {
        calls.iter().filter_map(|call| self.frame(memory, call)).collect()
    }

    fn frame(&self, memory: &Memory, call: &Call) -> Option<Frame> {
        let layout = &self.layout;
        let field = |offset| memory.word(call.code.checked_add(offset)?);
        let function = self.text(memory, field(layout.name)?)?;
        let file = self.text(memory, field(layout.file)?)?;
        // The code that the interpreter puts around `__init__` has no line.
        let first = Some(field(layout.first_line)? as i32).filter(|&line| line > 0)?;
        let table = field(layout.lines)?;
        let length = memory.word(table.checked_add(layout.bytes_length)?)?.min(TABLE_LENGTH);
        let table = memory.bytes(table + layout.bytes, length as usize);
        let index = (call.instruction as i32).max(0) as u64;
        let at = match layout.instructions {
            Some(offset) => {
                let starts = self.copies(memory, call.code).into_iter().chain([call.code + offset]);
                starts.filter_map(|start| call.instruction.checked_sub(start)).min()
            }
            None => Some(if self.minor == 10 { 2 * index } else { index }),
        };
        let line = at.and_then(|at| lines::find(self.minor, &table, first.into(), at));
        let place = match line.and_then(|line| line.try_into().ok()) {
            Some(line) => Place::Source { file, line },
            None => Place::Object { file, address: None },
        };
        Some(Frame { function, place })
    }

    /// Where the threads' own copies of some code's instructions start, if they have any.
    fn copies(&self, memory: &Memory, code: u64) -> Vec<u64> {
        let read = || {
            let array = memory.word(code + self.layout.copies?)?;
            let length = memory.word(array)?.min(LIST_LENGTH as u64);
            (1..=length).map(|index| memory.word(array + 8 * index)).collect::<Option<_>>()
        };
        read().unwrap_or_default()
    }

    /// A `str` has one, two or four bytes to a character.
    fn text(&self, memory: &Memory, object: u64) -> Option<String> {
        let layout = &self.layout;
        let state = u32::from_ne_bytes(memory.array(object.checked_add(layout.text_state)?)?);
        let state = state >> layout.kind_bit;
        let (width, is_compact, is_ascii) = (state as usize & 7, state & 8 != 0, state & 16 != 0);
        (is_compact && matches!(width, 1 | 2 | 4)).then_some(())?;
        let length = memory.word(object + layout.text_length)?.min(TEXT_LENGTH) as usize;
        let start = object + layout.text + if is_ascii { 0 } else { layout.wide_text };
        let character = |bytes: &[u8]| {
            let number = bytes.iter().rev().fold(0, |number, &byte| number << 8 | u32::from(byte));
            char::from_u32(number).unwrap_or(char::REPLACEMENT_CHARACTER)
        };
        let text: String =
            memory.bytes(start, length * width).chunks(width).map(character).collect();
        Some(shown(text.as_bytes()))
    }
}

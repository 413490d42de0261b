//! Where each version of CPython keeps its threads, frames and code, on 64-bit processors.
//!
//! The figures are `offsetof` on its headers. From 3.13 the interpreter has a table of such offsets for
//! debuggers, `_Py_DebugOffsets`, and the figures are then places in that table.

/// The minor versions of Python 3 that are known.
pub const VERSIONS: std::ops::RangeInclusive<u8> = 7..=15;

#[derive(Clone, Copy)]
pub struct Layout {
    /// In `_PyRuntime`.
    pub interpreters: u64,
    /// In `PyInterpreterState`.
    pub next_interpreter: u64,
    pub threads: u64,
    /// In `PyThreadState`. Under 3.11 and 3.12, `frame` leads to a `_PyCFrame`.
    pub next_thread: u64,
    pub pthread: u64,
    pub frame: u64,
    pub in_c_frame: Option<u64>,
    /// In a frame. `instruction` is an index up to 3.10, and then a pointer.
    pub caller: u64,
    pub code: u64,
    pub instruction: u64,
    pub owner: Option<u64>,
    /// In `PyCodeObject`.
    pub file: u64,
    pub name: u64,
    pub lines: u64,
    pub first_line: u64,
    pub instructions: Option<u64>,
    /// Without the global lock, from 3.14: an array of each thread's copy of the instructions.
    pub copies: Option<u64>,
    /// In `PyBytesObject`.
    pub bytes_length: u64,
    pub bytes: u64,
    /// In `PyASCIIObject`, which `text` follows. `kind_bit` is where the kind starts in `state`.
    pub text_state: u64,
    pub kind_bit: u32,
    pub text_length: u64,
    pub text: u64,
    /// How much later text starts that is not ASCII.
    pub wide_text: u64,
}

const V7: Layout = Layout {
    interpreters: 24,
    next_interpreter: 0,
    threads: 8,
    next_thread: 8,
    pthread: 176,
    frame: 24,
    in_c_frame: None,
    caller: 24,
    code: 32,
    instruction: 104,
    owner: None,
    file: 96,
    name: 104,
    lines: 112,
    first_line: 36,
    instructions: None,
    copies: None,
    bytes_length: 16,
    bytes: 32,
    text_state: 32,
    kind_bit: 2,
    text_length: 16,
    text: 48,
    wide_text: 24,
};

const V8: Layout =
    Layout { interpreters: 32, file: 104, name: 112, lines: 120, first_line: 40, ..V7 };

const V10: Layout = Layout { instruction: 96, ..V8 };

const V11: Layout = Layout {
    interpreters: 40,
    threads: 16,
    pthread: 152,
    frame: 56,
    in_c_frame: Some(8),
    caller: 48,
    instruction: 56,
    file: 112,
    name: 128,
    lines: 136,
    first_line: 72,
    instructions: Some(184),
    ..V10
};

const V12: Layout = Layout {
    threads: 72,
    pthread: 136,
    in_c_frame: Some(0),
    caller: 8,
    code: 0,
    owner: Some(70),
    first_line: 68,
    instructions: Some(192),
    text: 40,
    wide_text: 16,
    ..V11
};

impl Layout {
    /// `table` reads a word of `_Py_DebugOffsets`.
    pub fn of(minor: u8, table: impl Fn(u64) -> Option<u64>) -> Option<Self> {
        // A thread's `next`, `current_frame` and `thread_id`; then the first offset that is needed
        // of a frame, of code, of bytes and of text.
        let ([next_thread, current_frame, pthread], [frame, code, bytes, text]) = match minor {
            7 => return Some(V7),
            8 | 9 => return Some(V8),
            10 => return Some(V10),
            11 => return Some(V11),
            12 => return Some(V12),
            13 => ([168, 184, 192], [232, 280, 520, 544]),
            14 => ([192, 208, 216], [256, 320, 600, 624]),
            15 => ([192, 208, 240], [320, 384, 696, 720]),
            _ => return None,
        };
        (table(0)? == u64::from_ne_bytes(*b"xdebugpy")).then_some(())?;
        let is_free_threaded = table(16)? != 0;
        Some(Self {
            interpreters: table(40)?,
            next_interpreter: table(64)?,
            threads: table(72)?,
            next_thread: table(next_thread)?,
            pthread: table(pthread)?,
            frame: table(current_frame)?,
            in_c_frame: None,
            caller: table(frame)?,
            code: table(frame + 8)?,
            instruction: table(frame + 16)?,
            owner: Some(table(frame + 32)?),
            file: table(code)?,
            name: table(code + 16)?,
            lines: table(code + 24)?,
            first_line: table(code + 32)?,
            instructions: Some(table(code + 64)?),
            copies: table(code + 72).filter(|_| is_free_threaded && minor >= 14),
            bytes_length: table(bytes)?,
            bytes: table(bytes + 8)?,
            text_state: table(text)?,
            kind_bit: if is_free_threaded && minor >= 14 { 8 } else { 2 },
            text_length: table(text + 8)?,
            text: table(text + 16)?,
            wide_text: V12.wide_text,
        })
    }
}

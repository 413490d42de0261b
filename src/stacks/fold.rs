//! Which of a thread's frames are shown. Ranks that wait at the same place must come out the same.

use super::maps::Code;
use super::names::{self, Role};
use super::unwind::Trail;
use crate::model::shown;
use crate::model::stacks::{Frame, Place};

/// Of a deeper stack, this many frames are shown at each end.
const ENDS: usize = 100;

/// No MPI library goes deeper than this.
const MPI_DEPTH: usize = 64;

const UNNAMED: &str = "??";

pub struct Folded {
    pub frames: Vec<Frame>,
    pub is_in_mpi: bool,
}

/// `python` has the frames of the interpreter, the innermost first. `all` folds nothing.
pub fn fold(trail: &Trail, mut python: Vec<Frame>, all: bool) -> Folded {
    let mut calls = if all { &trail.calls } else { without_start_up(&trail.calls, trail.is_whole) };
    let mut frames = Vec::new();
    while let Some(call) = calls.first() {
        let is_innermost = std::ptr::eq(call, &trail.calls[0]);
        let (own, length) = if call.returns_from_signal {
            (vec![gap("signal")], 1)
        } else if call.role == Role::Python && !python.is_empty() {
            // Python's frames stand for the interpreter's, and for all that lies between those.
            let last = calls.iter().rposition(|call| call.role == Role::Python).unwrap_or(0);
            (std::mem::take(&mut python), if all { 0 } else { last + 1 })
        } else if all {
            (name(call, is_innermost), 1)
        } else if let Some((index, function)) = mpi_call(calls) {
            (vec![Frame { function, place: Place::Omitted }], index + 1)
        } else if let Some(caller) = caller_of_runtime(calls) {
            // A line says more than the name of the library's function, and changes less.
            let has_line = calls[caller].role == Role::Python && !python.is_empty()
                || name(&calls[caller], false).iter().any(is_source);
            let entry = || Frame { function: function(&calls[caller - 1]), place: Place::Omitted };
            ((!has_line).then(entry).into_iter().collect(), caller)
        } else if call.role == Role::Binding && !is_innermost {
            (Vec::new(), 1)
        } else {
            (name(call, is_innermost), 1)
        };
        frames.extend(own);
        calls = &calls[length..];
    }
    if !trail.is_whole {
        frames.append(&mut python);
        frames.push(gap("outer frames cannot be found"));
    }
    if frames.len() > 2 * ENDS + 1 {
        let between = ENDS..frames.len() - ENDS;
        frames.splice(between, [gap("more frames")]);
    }
    Folded { frames, is_in_mpi: mpi_call(&trail.calls).is_some() }
}

/// If the first calls are within the C library or its likes: the one that has called that.
fn caller_of_runtime(calls: &[Code]) -> Option<usize> {
    let is_outside = |call: &Code| call.role != Role::Runtime || call.returns_from_signal;
    calls.iter().position(is_outside).filter(|&caller| caller > 0)
}

/// The call that the user's code has made into MPI, with its name. If MPI has called the program
/// back, as for a reduction of its own, only a call from there counts.
fn mpi_call(calls: &[Code]) -> Option<(usize, String)> {
    let calls = &calls[..calls.len().min(MPI_DEPTH)];
    let is_shared = calls.iter().any(|call| call.role == Role::Mpi);
    let is_users = |call: &Code| is_shared && matches!(call.role, Role::Program | Role::Python);
    let inner = &calls[..calls.iter().position(is_users).unwrap_or(calls.len())];
    let named = inner.iter().enumerate().rev().find_map(|(index, call)| {
        matches!(call.role, Role::Mpi | Role::Program).then_some(())?;
        Some((index, names::mpi_call(&call.symbol()?, call.role)?))
    });
    // The public function may have jumped to an inner one, and left no frame. MPI's own threads
    // have no such caller.
    let entry = inner.iter().rposition(|call| call.role == Role::Mpi);
    let entry =
        entry.filter(|&index| calls.get(index + 1).is_some_and(|by| by.role != Role::Runtime));
    match (named, entry) {
        (Some((index, name)), entry) => Some((entry.unwrap_or(0).max(index), name)),
        (None, entry) => entry.map(|index| (index, format!("MPI ({})", function(&calls[index])))),
    }
}

/// Without `_start`, and what the C library does before `main` or before a thread's function.
fn without_start_up<'a, 'b>(calls: &'a [Code<'b>], is_whole: bool) -> &'a [Code<'b>] {
    let outer = calls.len().saturating_sub(usize::from(is_whole));
    let last = calls[..outer].iter().rposition(|call| call.role != Role::Runtime);
    last.map_or(calls, |last| &calls[..=last])
}

fn function(call: &Code) -> String {
    call.symbol().map_or(UNNAMED.into(), |symbol| names::demangle(&symbol))
}

/// A frame for the function, after one for each that is inlined in it.
fn name(call: &Code, is_innermost: bool) -> Vec<Frame> {
    let in_object = match shown(call.path.as_os_str().as_encoded_bytes()) {
        file if file.is_empty() => Place::Omitted,
        file => {
            Place::Object { file, address: call.object.filter(|_| !is_innermost).map(|it| it.1) }
        }
    };
    let mut lines = call.object.map(|(object, address)| object.lines(address)).unwrap_or_default();
    if lines.is_empty() {
        lines.push((None, None));
    }
    let frame = |(name, place): (Option<String>, Option<Place>)| Frame {
        function: name.map_or_else(|| function(call), |name| names::demangle(&name)),
        place: place.unwrap_or_else(|| in_object.clone()),
    };
    lines.into_iter().map(frame).collect()
}

fn is_source(frame: &Frame) -> bool {
    matches!(frame.place, Place::Source { .. })
}

fn gap(what: &str) -> Frame {
    Frame { function: format!("({what})"), place: Place::Omitted }
}

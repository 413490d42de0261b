//! One process that is being read: its memory and its threads, or why they are out of reach.

use super::ancestor::Keeper;
use super::maps::Maps;
use super::python::Interpreter;
use super::{Reader, fold, unwind};
use crate::model::shown;
use crate::model::stacks::Thread;
use crate::os::procfs;
use crate::os::ptrace::{self, Obstacle, Registers, SP};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

/// How much of a stack is copied while its thread is held. Frames beyond that are read once it runs
/// again: a Fortran program's arrays may take gigabytes, and the outer frames change least.
const COPIED_STACK: u64 = 256 << 10;

/// Below the stack pointer, where a function that calls no other may have saved registers.
const RED_ZONE: u64 = 128;

const ENDED: &str = "has ended";

pub struct Memory(File);

pub struct Tracee<'a> {
    pid: i32,
    all: bool,
    memory: Memory,
    maps: Maps<'a>,
    python: Option<Result<Interpreter, String>>,
    /// Present if only the keeper may trace it.
    keeper: Option<&'a Keeper>,
}

/// The kernel checks the right to trace now, and not at each read.
pub fn open_memory(pid: i32) -> io::Result<File> {
    File::open(format!("/proc/{pid}/mem"))
}

/// The name of a process or a thread.
pub fn name(tid: i32) -> String {
    shown(std::fs::read(format!("/proc/{tid}/comm")).unwrap_or_default().trim_ascii_end())
}

/// The function of the kernel in which a thread sleeps.
pub fn wait_channel(tid: i32) -> Option<String> {
    let channel = std::fs::read_to_string(format!("/proc/{tid}/wchan")).ok()?;
    (channel.len() > 1).then_some(channel)
}

impl Memory {
    /// As much as is mapped there, up to `length`.
    pub fn bytes(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        let read = self.0.read_at(&mut bytes, address).unwrap_or(0);
        bytes.truncate(read);
        bytes
    }

    pub fn array<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.0.read_exact_at(&mut bytes, address).ok().map(|()| bytes)
    }

    pub fn word(&self, address: u64) -> Option<u64> {
        self.array(address).map(u64::from_ne_bytes)
    }
}

impl<'a> Tracee<'a> {
    /// `pid` may be any live thread. The error is a note for the user.
    pub fn open(reader: &'a Reader, pid: i32, is_task: bool) -> Result<Self, String> {
        if let Some(tracer) = tracer_of(pid) {
            return Err(format!("not read: it is under a debugger, {}", name(tracer)));
        }
        let (memory, keeper) = match open_memory(pid) {
            Ok(memory) => (Some(memory), None),
            Err(_) => {
                let keeper = reader.keeper.as_ref();
                (keeper.and_then(|keeper| keeper.open_memory(pid)), keeper)
            }
        };
        let memory = Memory(memory.ok_or_else(|| explain_refusal(pid, is_task))?);
        let maps = Maps::read(pid, &reader.objects).or(Err(ENDED))?;
        let python = Interpreter::find(&maps, &memory);
        Ok(Self { pid, all: reader.all, memory, maps, python, keeper })
    }

    /// With whether the thread is in a call of MPI.
    pub fn read_thread(&self, tid: i32) -> (Thread, bool) {
        let was_stopped = procfs::stat(tid).is_some_and(|stat| stat.state == 'T');
        let interpreter = self.python.as_ref().and_then(|python| python.as_ref().ok());
        let copy = |registers: Registers| {
            let sp = registers.get(SP).unwrap_or(0);
            let stack = self.maps.range_at(sp).unwrap_or(sp..sp);
            let start = sp.saturating_sub(RED_ZONE).max(stack.start);
            let top = self.memory.bytes(start, (stack.end - start).min(COPIED_STACK) as usize);
            let calls = interpreter.map(|python| python.calls(&self.memory, &self.maps, sp));
            (registers, start, top, calls.unwrap_or_default())
        };
        let copied = match self.keeper {
            Some(keeper) => keeper.hold(tid, copy),
            None => ptrace::hold(tid, copy),
        };
        let (registers, start, top, calls) = match copied {
            Ok(copied) => copied,
            Err(obstacle) => {
                let note = Some(self.explain(tid, obstacle));
                return (Thread { note, ..Thread::default() }, false);
            }
        };
        // A thread that was stopped to be read has all its registers.
        let state = match registers.get(0) {
            _ if was_stopped => Some("suspended".into()),
            None => uninterruptible_sleep(tid),
            Some(_) => None,
        };

        let word = |address: u64| {
            let copied = address.checked_sub(start).and_then(|at| top.get(at as usize..));
            let copied = copied.and_then(<[u8]>::first_chunk).copied().map(u64::from_ne_bytes);
            copied.or_else(|| self.memory.word(address))
        };
        let native = unwind::walk(registers, |pc| self.maps.code_at(pc, &self.memory), &word);
        let python = interpreter.map(|python| python.frames(&self.memory, &calls));
        let folded = fold::fold(&native, python.unwrap_or_default(), self.all);
        let unknown_python = self.python.as_ref().and_then(|python| python.as_ref().err());
        let note = state.or(unknown_python.cloned());
        (Thread { title: None, note, frames: folded.frames }, folded.is_in_mpi)
    }

    fn explain(&self, tid: i32, obstacle: Obstacle) -> String {
        let why = match obstacle {
            Obstacle::Ended => return ENDED.into(),
            Obstacle::Refused if tracer_of(tid).is_some() => "it is under a debugger".into(),
            Obstacle::Refused => return explain_refusal(self.pid, true),
            Obstacle::DidNotStop => {
                uninterruptible_sleep(tid).unwrap_or_else(|| "it got no CPU to stop on".into())
            }
            Obstacle::UnknownRegisters => "only 64-bit x86 and Arm programs can be".into(),
            Obstacle::NoThread => "brood cannot start a thread there; see `ulimit -u`".into(),
        };
        format!("not read: {why}")
    }
}

fn uninterruptible_sleep(tid: i32) -> Option<String> {
    procfs::stat(tid).filter(|stat| stat.state == 'D')?;
    let channel = wait_channel(tid).map(|channel| format!(", in the kernel's {channel}"));
    Some(format!("in uninterruptible sleep{}", channel.unwrap_or_default()))
}

fn tracer_of(tid: i32) -> Option<i32> {
    related(tid, "TracerPid:")
}

/// The process that a line of a thread's status names, if it names one.
pub fn related(tid: i32, key: &str) -> Option<i32> {
    let status = std::fs::read(format!("/proc/{tid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let pid = status.lines().find_map(|line| line.strip_prefix(key))?;
    pid.trim().parse().ok().filter(|&pid| pid != 0)
}

fn explain_refusal(pid: i32, is_task: bool) -> String {
    if procfs::stat(pid).is_none_or(|stat| stat.is_exiting()) {
        return ENDED.into();
    }
    // Yama does not guard this, so it tells the process's own refusal from the site's.
    let is_private = std::fs::read_link(format!("/proc/{pid}/exe")).is_err();
    let why = match ptrace::yama_scope() {
        scope @ 2.. => format!("this site forbids tracing (kernel.yama.ptrace_scope={scope})"),
        _ if is_private => "the program is setuid, or has forbidden tracing itself".into(),
        1 if !is_task => {
            "kernel.yama.ptrace_scope=1 puts a wrapper's child out of reach; have the \
                          wrapper `exec` its program, or use `brood run`"
                .into()
        }
        1 => "kernel.yama.ptrace_scope=1 puts it out of reach, as it has named another tracer, or \
              brood has not started it; use `brood run`"
            .into(),
        _ => "this site forbids tracing, as by SELinux, AppArmor or seccomp".into(),
    };
    format!("not read: {why}")
}

//! Holding one thread of another process for a moment, so that it does not notice.
//!
//! `PTRACE_SEIZE` sends no signal, so nothing is left behind if the tracer is killed: the kernel lets
//! the thread go on, or go back to its stop if it was suspended. Nothing here calls `wait`. So a
//! signal that the thread was about to get stays with it, and a keeper's own reaping is no obstacle.

use super::procfs;
use libc::{c_long, c_void};
use serde::{Deserialize, Serialize};
use std::io;
use std::time::{Duration, Instant};

/// Most uninterruptible sleeps are for a disk, and over in less than this.
const DISK_TIME: Duration = Duration::from_millis(200);

/// How long a thread may take to stop. On a crowded node it must first get a CPU.
const STOP_TIME: Duration = Duration::from_secs(4);

/// The pauses between two looks at a thread grow from the one to the other.
const PAUSES: (Duration, Duration) = (Duration::from_micros(50), Duration::from_millis(2));

/// Calls that return after a part of their work when they are interrupted, which a careless program
/// takes for all of it. A thread that waits in one is read as it sleeps.
const TRANSFERS: [c_long; 5] =
    [libc::SYS_write, libc::SYS_writev, libc::SYS_sendto, libc::SYS_sendmsg, libc::SYS_splice];

/// DWARF's numbers for the stack pointer and the frame pointer.
pub const SP: u16 = if cfg!(target_arch = "x86_64") { 7 } else { 31 };
pub const FP: u16 = if cfg!(target_arch = "x86_64") { 6 } else { 29 };

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Registers {
    pub pc: u64,
    /// By DWARF's numbers. Of a thread that was not stopped, only the stack pointer is known.
    pub general: [Option<u64>; 32],
}

impl Registers {
    pub fn get(&self, number: u16) -> Option<u64> {
        *self.general.get(usize::from(number))?
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Obstacle {
    Ended,
    /// The kernel does not allow it, or another tracer has the thread.
    Refused,
    DidNotStop,
    /// Another processor than x86-64 and AArch64, or a 32-bit program.
    UnknownRegisters,
    NoThread,
}

/// Lets a process and its descendants trace this one, where Yama allows only ancestors. It lasts
/// across `exec`, and children do not inherit it. Without Yama it does nothing.
pub fn allow_tracer(pid: i32) {
    if let Some(pid) = rustix::process::Pid::from_raw(pid.max(0)) {
        let _ = rustix::process::set_ptracer(rustix::process::PTracer::ProcessID(pid));
    }
}

/// Yama's `ptrace_scope`, which is 0 in a kernel without it.
pub fn yama_scope() -> u8 {
    let text = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
    text.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0)
}

/// Calls `read` while the thread stands still. That must be brief.
pub fn hold<T: Send>(tid: i32, read: impl FnOnce(Registers) -> T + Send) -> Result<T, Obstacle> {
    let is_awake = || procfs::stat(tid).is_none_or(|stat| stat.state != 'D').then_some(());
    let is_stuck = look_until(DISK_TIME, is_awake).is_none();
    match sleeping_call(tid) {
        Some((is_transfer, registers)) if is_stuck || is_transfer => return Ok(read(registers)),
        _ => {}
    }
    // A thread that has not stopped cannot be detached from, but by the end of its tracer.
    std::thread::scope(|scope| {
        let tracer = std::thread::Builder::new().spawn_scoped(scope, || stop_and_read(tid, read));
        tracer.ok().and_then(|tracer| tracer.join().ok()).unwrap_or(Err(Obstacle::NoThread))
    })
}

fn look_until<T>(time: Duration, look: impl Fn() -> Option<T>) -> Option<T> {
    let (start, mut pause) = (Instant::now(), PAUSES.0);
    loop {
        match look() {
            None if start.elapsed() < time => std::thread::sleep(pause),
            seen => return seen,
        }
        pause = (2 * pause).min(PAUSES.1);
    }
}

/// Of a thread that sleeps in the kernel: whether that is in a transfer, and where it came from.
fn sleeping_call(tid: i32) -> Option<(bool, Registers)> {
    let text = std::fs::read_to_string(format!("/proc/{tid}/syscall")).ok()?;
    let mut words = text.split_whitespace();
    let call: c_long = words.next()?.parse().ok()?;
    let values = words.map(|word| u64::from_str_radix(word.trim_start_matches("0x"), 16).ok());
    let values = values.collect::<Option<Vec<_>>>()?;
    let [arguments @ .., sp, pc] = &values[..] else { return None };
    let waits_for_all =
        |flags: usize| arguments.get(flags).is_some_and(|set| set & libc::MSG_WAITALL as u64 != 0);
    let is_transfer = match call {
        libc::SYS_recvfrom => waits_for_all(3),
        libc::SYS_recvmsg => waits_for_all(2),
        _ => TRANSFERS.contains(&call),
    };
    let mut registers = Registers { pc: *pc, ..Registers::default() };
    registers.general[usize::from(SP)] = Some(*sp);
    Some((is_transfer, registers))
}

fn stop_and_read<T>(tid: i32, read: impl FnOnce(Registers) -> T) -> Result<T, Obstacle> {
    super::own::prefer_short_turns();
    let has_ended = || procfs::stat(tid).is_none_or(|stat| matches!(stat.state, 'Z' | 'X'));
    if order(libc::PTRACE_SEIZE as c_long, tid, 0, 0).is_err() {
        return Err(if has_ended() { Obstacle::Ended } else { Obstacle::Refused });
    }
    order(libc::PTRACE_INTERRUPT as c_long, tid, 0, 0).or(Err(Obstacle::Ended))?;
    let stop = || match stop_reason(tid) {
        Some(reason) => Some(Ok(reason)),
        None => has_ended().then_some(Err(Obstacle::Ended)),
    };
    let reason = look_until(STOP_TIME, stop).unwrap_or(Err(Obstacle::DidNotStop))?;
    let is_event = reason.si_code >> 8 == libc::PTRACE_EVENT_STOP;
    let words = register_set(tid).unwrap_or_default();
    if is_event && reason.si_signo == libc::SIGTRAP {
        restart_interrupted_call(tid, &words);
    }
    let outcome = registers(&words).map(read).ok_or(Obstacle::UnknownRegisters);
    // It may have stopped for a signal instead, which it must still get.
    let signal = if is_event { 0 } else { reason.si_signo };
    let _ = order(libc::PTRACE_DETACH as c_long, tid, 0, signal as usize);
    outcome
}

/// A request that takes numbers, and no memory of this process.
fn order(request: c_long, tid: i32, address: usize, data: usize) -> io::Result<()> {
    // SAFETY: none of the requests that come here takes a pointer.
    match unsafe { libc::syscall(libc::SYS_ptrace, request, c_long::from(tid), address, data) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Absent until the thread has stopped.
fn stop_reason(tid: i32) -> Option<libc::siginfo_t> {
    // SAFETY: all zeros is a valid siginfo_t, and the call writes one.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        (libc::ptrace(libc::PTRACE_GETSIGINFO, tid, 0_usize, &raw mut info) == 0).then_some(info)
    }
}

/// The kernel's `user_regs_struct`.
fn register_set(tid: i32) -> Option<Vec<u64>> {
    let mut words = [0_u64; 64];
    let (iov_base, iov_len) = (words.as_mut_ptr().cast::<c_void>(), size_of_val(&words));
    let (mut buffer, set) = (libc::iovec { iov_base, iov_len }, libc::NT_PRSTATUS as usize);
    // SAFETY: the call writes at most `iov_len` bytes to the buffer, and lowers that to fit.
    let is_read = unsafe { libc::ptrace(libc::PTRACE_GETREGSET, tid, set, &raw mut buffer) } == 0;
    is_read.then(|| words[..buffer.iov_len / 8].to_vec())
}

fn registers(words: &[u64]) -> Option<Registers> {
    let (pc, places) = match (std::env::consts::ARCH, words.len()) {
        // rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, and r8 to r15.
        ("x86_64", 27) => (16, vec![10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0]),
        ("aarch64", 34) => (32, (0..32).collect()),
        _ => return None,
    };
    let general = std::array::from_fn(|number| places.get(number).map(|&place| words[place]));
    Some(Registers { pc: words[pc], general })
}

/// Linux restarts most calls after a stop, but fails a few with `EINTR`, such as `epoll_wait` and
/// `semop`. This has it treat those like `select`, which fails only if a signal's handler runs.
/// On AArch64 the kernel has decided before the stop.
fn restart_interrupted_call(tid: i32, words: &[u64]) {
    const RAX: usize = 10;
    const ORIG_RAX: usize = 15;
    const ERESTARTNOHAND: isize = 514;
    if !cfg!(target_arch = "x86_64") || words.len() != 27 {
        return;
    }
    let (call, result) = (words[ORIG_RAX] as c_long, words[RAX] as i64);
    // The descriptor is gone even so, and its number may be another's by now.
    if call >= 0 && call != libc::SYS_close && result == -i64::from(libc::EINTR) {
        let _ = order(libc::PTRACE_POKEUSER as c_long, tid, 8 * RAX, -ERESTARTNOHAND as usize);
    }
}

//! This process: how it is scheduled, how it exits, and what it takes over from its host program.

use crate::model::join_pair;
use rustix::process::{Resource, Rlimit};
use std::os::fd::{IntoRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU8, Ordering};

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(i32, *mut libc::c_void), data: *mut libc::c_void) -> i32;
}

/// Sheds the limits that were meant for one task: its CPU binding and its few descriptors.
pub fn spread_out() {
    let mut every = rustix::thread::CpuSet::new();
    (0..rustix::thread::CpuSet::MAX_CPU).for_each(|cpu| every.set(cpu));
    // The kernel keeps the mask within the step's cgroup.
    let _ = rustix::thread::sched_setaffinity(None, &every);
    allow_all_descriptors();
}

/// Raises the limit on open files as far as it goes, and gives it.
pub fn allow_all_descriptors() -> u64 {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// The soft limit on open files; absent if there is none.
pub fn descriptor_limit() -> Option<u64> {
    rustix::process::getrlimit(Resource::Nofile).current
}

/// Sets that limit, as far as the hard one allows. Safe between fork and exec.
pub fn limit_descriptors(soft: Option<u64>) {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let current = soft.into_iter().chain(maximum).min();
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current, maximum });
}

/// This process's environment, as `NAME=value`.
pub fn environment() -> Vec<bytes::Bytes> {
    let pairs = std::env::vars_os();
    pairs
        .map(|(name, value)| join_pair(name.as_encoded_bytes(), value.as_encoded_bytes()))
        .collect()
}

/// Asks that this thread be run soon after it wakes, and briefly, with no greater share of the
/// CPU. Ranks that spin then delay it less. Linux heeds that from 6.12.
pub fn prefer_short_turns() {
    let size = size_of::<libc::sched_attr>() as u32;
    // SAFETY: all zeros is a valid sched_attr, and both calls touch only its `size` bytes.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let known = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0;
        if known && attributes.sched_policy == libc::SCHED_OTHER as u32 {
            attributes.sched_runtime = 100_000;
            attributes.sched_flags |= libc::SCHED_FLAG_RESET_ON_FORK as u64;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

/// Ends the process now, without running exit handlers under other threads' feet.
pub fn exit_now(status: u8) -> ! {
    // SAFETY: _exit takes any number and does not return.
    unsafe { libc::_exit(status.into()) }
}

/// Makes the process exit with `status` if it would otherwise exit with 0.
pub fn exit_at_least_with(status: u8) {
    extern "C" fn handler(own: i32, status: *mut libc::c_void) {
        if own == 0 {
            // SAFETY: NULL asks for every stream to be flushed.
            unsafe { libc::fflush(std::ptr::null_mut()) };
            exit_now(status.addr() as u8);
        }
    }
    // SAFETY: the handler reads its argument as a number only, and the library is never unmapped.
    unsafe { on_exit(handler, std::ptr::without_provenance_mut(status.into())) };
}

/// Says a line when the process exits, unless that is with `status`.
pub fn say_at_exit_unless(status: u8, line: String) {
    extern "C" fn handler(own: i32, last_words: *mut libc::c_void) {
        // SAFETY: this is the box made below, and the handler runs once.
        let (status, line) = *unsafe { Box::<(u8, String)>::from_raw(last_words.cast()) };
        if own != i32::from(status) {
            super::say(&line);
        }
    }
    // SAFETY: the library is never unmapped.
    unsafe { on_exit(handler, Box::into_raw(Box::new((status, line))).cast()) };
}

/// Runs `body`, and makes the status `status` should a library call `exit` in it.
pub fn exiting_with<T>(status: u8, body: impl FnOnce() -> T) -> T {
    static STATUS: AtomicU8 = AtomicU8::new(0);
    extern "C" fn handler() {
        if let status @ 1.. = STATUS.load(Ordering::Relaxed) {
            exit_now(status);
        }
    }
    STATUS.store(status, Ordering::Relaxed);
    // SAFETY: the handler is a plain function, and the library is never unmapped.
    unsafe { libc::atexit(handler) };
    let value = body();
    STATUS.store(0, Ordering::Relaxed);
    value
}

/// Removes a variable from the environment.
///
/// # Safety
/// No other thread may be using the environment.
pub unsafe fn forget_variable(name: &str) {
    // SAFETY: the caller's promise, above.
    unsafe { std::env::remove_var(name) };
}

/// Sets a variable in the environment.
///
/// # Safety
/// No other thread may be using the environment.
pub unsafe fn set_variable(name: &str, value: &std::ffi::OsStr) {
    // SAFETY: the caller's promise, above.
    unsafe { std::env::set_var(name, value) };
}

/// Makes these variables the whole environment. None may hold a NUL byte.
///
/// # Safety
/// No other thread may be using the environment.
pub unsafe fn replace_environment(variables: &crate::model::Variables) {
    // SAFETY: the caller's promise, above.
    unsafe { libc::clearenv() };
    for (name, value) in variables.iter().filter(|(name, _)| !name.is_empty()) {
        // SAFETY: likewise.
        unsafe { std::env::set_var(super::path(name), super::path(value)) };
    }
}

/// The file of the shared library, or the executable, that this code was loaded from.
pub fn file() -> Option<PathBuf> {
    let here = (file as fn() -> _ as *const ()).cast();
    // SAFETY: all zeros is a valid Dl_info, and dladdr puts only the loader's own strings in it.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(here, &raw mut info);
        super::c::text(info.dli_fname)?
    };
    Some(super::path(name.to_bytes()).into())
}

/// Points C's `stderr` stream, on which Slurm logs, at another descriptor than 2.
pub fn move_c_stderr(to: OwnedFd) {
    unsafe extern "C" {
        static mut stderr: *mut libc::FILE;
    }
    // SAFETY: glibc documents `stderr` as a variable that may be assigned. The old stream stays
    // open for any thread that has read it, and the new one is never closed.
    unsafe {
        let stream = libc::fdopen(to.into_raw_fd(), c"w".as_ptr());
        if !stream.is_null() {
            libc::setvbuf(stream, std::ptr::null_mut(), libc::_IONBF, 0);
            stderr = stream;
        }
    }
}

/// Keeps the C library from giving the buffers of a fast stream back to the kernel, only to fault
/// them in again.
pub fn keep_freed_memory() {
    // SAFETY: these only set two of the allocator's numbers.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 2 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
    }
}

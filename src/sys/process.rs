//! Starting processes with a clean slate, and following them by pidfd.

use super::procfs;
use crate::model::Exit;
use rustix::process::{Pid, PidfdFlags, Resource, Rlimit};
use std::ffi::{CStr, c_char};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};

/// A handle on a process that no later process can be mistaken for.
pub struct Process {
    pub pid: i32,
    pub fd: OwnedFd,
}

impl Process {
    pub fn open(pid: i32) -> io::Result<Self> {
        let id = Pid::from_raw(pid.max(0)).ok_or(io::ErrorKind::NotFound)?;
        Ok(Self { pid, fd: rustix::process::pidfd_open(id, PidfdFlags::empty())? })
    }

    /// Does nothing to a process that has ended.
    pub fn signal(&self, signal: i32) {
        // SAFETY: the call takes a descriptor, a number, no siginfo and no flags.
        unsafe { libc::syscall(libc::SYS_pidfd_send_signal, self.fd.as_raw_fd(), signal, 0, 0) };
    }

    /// How it ended, which the kernel tells others than its parent from Linux 6.15, and before that
    /// only until it is reaped.
    pub fn exit(&self) -> Exit {
        let zombie = procfs::stat(self.pid).filter(|stat| stat.state == 'Z');
        let status = self.reaped_status().or(zombie.map(|stat| stat.exit_status));
        status.map_or(Exit::Unknown, Exit::from_wait_status)
    }

    fn reaped_status(&self) -> Option<i32> {
        /// The first version of the kernel's `struct pidfd_info`.
        #[repr(C)]
        #[derive(Default)]
        struct Info {
            mask: u64,
            cgroup: u64,
            ids: [u32; 11],
            exit_code: i32,
        }
        const PIDFD_GET_INFO: libc::Ioctl = libc::_IOWR::<Info>(0xff, 11);
        const PIDFD_INFO_EXIT: u64 = 1 << 3;
        let mut info = Info { mask: PIDFD_INFO_EXIT, ..Info::default() };
        // SAFETY: the request number states the size of `info`, which is all that is written.
        let known = unsafe { libc::ioctl(self.fd.as_raw_fd(), PIDFD_GET_INFO, &raw mut info) } == 0;
        (known && info.mask & PIDFD_INFO_EXIT != 0).then_some(info.exit_code)
    }
}

/// Sends a signal to a process that was just seen in `/proc`.
pub fn signal(pid: i32, signal: i32) {
    if pid > 1 {
        // SAFETY: kill has no memory effects, and a positive pid names one process.
        unsafe { libc::kill(pid, signal) };
    }
}

/// Marks every descriptor from `first` up close-on-exec. Safe between fork and exec.
fn disinherit(first: RawFd) {
    // SAFETY: these calls only set a flag on descriptors, open or not.
    unsafe {
        if libc::syscall(libc::SYS_close_range, first, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) != 0 {
            // Before Linux 5.11.
            let most = rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(1 << 20);
            for fd in first..most.min(1 << 20) as RawFd {
                libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
            }
        }
    }
}

/// Gives a command a session of its own, no blocked signal, and no descriptor but its standard
/// three and `kept`.
pub fn isolate(command: &mut Command, kept: Vec<RawFd>) -> &mut Command {
    let prepare = move || {
        rustix::process::setsid()?;
        super::signal::set_all_blocked(false);
        disinherit(3);
        for &fd in &kept {
            // SAFETY: this only clears a flag on a descriptor.
            unsafe { libc::fcntl(fd, libc::F_SETFD, 0) };
        }
        Ok(())
    };
    // SAFETY: `prepare` makes only system calls: it neither allocates nor locks.
    unsafe { command.pre_exec(prepare) }
}

/// Starts a program as a child of this process's parent, so that this process can go on to exec
/// a task that has no child it does not know of. The program gets a session of its own, blocked
/// signals, /dev/null as its standard descriptors, and `fds` as descriptors 3 and up.
///
/// The caller must have one thread.
pub fn start_sibling(argv: &[&CStr], environment: &[&CStr], fds: &[BorrowedFd]) -> io::Result<()> {
    let pointers = |texts: &[&CStr]| -> Vec<*const c_char> {
        texts.iter().map(|text| text.as_ptr()).chain([std::ptr::null()]).collect()
    };
    let (argv, environment) = (pointers(argv), pointers(environment));
    let null = std::fs::File::options().read(true).write(true).open("/dev/null")?;
    let end = 3 + fds.len() as RawFd;
    // Copies above the targets, so that no dup2 overwrites a later source.
    let above = |fd: BorrowedFd| rustix::io::fcntl_dupfd_cloexec(fd, end);
    let sources = [null.as_fd(); 3].into_iter().chain(fds.iter().copied()).map(above);
    let sources: Vec<_> = sources.collect::<Result<_, _>>()?;
    let (errors, writer) = io::pipe()?;
    let reporter = above(writer.as_fd())?;
    drop(writer);

    // SAFETY: without CLONE_VM this is a fork, of a process with one thread.
    match unsafe { libc::syscall(libc::SYS_clone, libc::CLONE_PARENT | libc::SIGCHLD, 0, 0, 0, 0) }
    {
        ..0 => return Err(io::Error::last_os_error()),
        // SAFETY: the child makes only system calls, on arrays that end in NULL, and never returns.
        0 => unsafe {
            libc::setsid();
            super::signal::set_all_blocked(true);
            for (target, source) in (0..).zip(&sources) {
                libc::dup2(source.as_raw_fd(), target);
            }
            disinherit(end);
            libc::execve(argv[0], argv.as_ptr(), environment.as_ptr());
            let errno = io::Error::last_os_error().raw_os_error().unwrap_or(0);
            let _ = rustix::io::write(&reporter, &errno.to_ne_bytes());
            libc::_exit(127)
        },
        _ => drop(reporter),
    }
    let mut errno = [0; 4];
    match rustix::io::retry_on_intr(|| rustix::io::read(&errors, &mut errno))? {
        0 => Ok(()),
        _ => Err(io::Error::from_raw_os_error(i32::from_ne_bytes(errno))),
    }
}

/// Sheds the limits that were meant for one task: its CPU binding and its few descriptors.
pub fn spread_out() {
    let mut every = rustix::thread::CpuSet::new();
    (0..rustix::thread::CpuSet::MAX_CPU).for_each(|cpu| every.set(cpu));
    // The kernel keeps the mask within the step's cgroup.
    let _ = rustix::thread::sched_setaffinity(None, &every);
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// Asks that this thread be run soon after they wake and briefly, with no
/// greater share of the CPU. Ranks that spin then delay it less. Linux heeds that from 6.12.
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
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(i32, *mut libc::c_void), data: *mut libc::c_void) -> i32;
    }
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

/// Removes a variable from the environment. No other thread may be using that.
pub fn forget_variable(name: &str) {
    // SAFETY: the caller's promise, above.
    unsafe { std::env::remove_var(name) };
}

/// The file of the shared library, or the executable, that this code was loaded from.
pub fn own_file() -> Option<PathBuf> {
    let here = (own_file as fn() -> _ as *const ()).cast();
    // SAFETY: all zeros is a valid Dl_info, and dladdr fills it with the loader's own strings.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let found = libc::dladdr(here, &raw mut info) != 0 && !info.dli_fname.is_null();
        found.then(|| CStr::from_ptr(info.dli_fname))?
    };
    std::fs::canonicalize(std::ffi::OsStr::from_bytes(name.to_bytes())).ok()
}

/// Points C's `stderr` stream, on which Slurm logs, at another descriptor than 2.
pub fn move_c_stderr(to: OwnedFd) {
    use std::os::fd::IntoRawFd;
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

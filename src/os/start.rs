//! Starting processes with a clean slate.

use rustix::process::{Resource, Signal};
use std::ffi::{CStr, c_char};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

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
/// three and `kept`. If it is stopped when the thread that started it ends, it is continued.
pub fn isolate(command: &mut Command, kept: Vec<RawFd>) -> &mut Command {
    let prepare = move || {
        rustix::process::setsid()?;
        rustix::process::set_parent_process_death_signal(Some(Signal::CONT))?;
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
/// # Safety
/// The process must have one thread.
pub unsafe fn sibling(argv: &[&CStr], environment: &[&CStr], fds: &[BorrowedFd]) -> io::Result<()> {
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

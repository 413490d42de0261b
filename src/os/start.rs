//! Starting processes with a clean slate.

use crate::model::Variables;
use bytes::Bytes;
use rustix::process::{Resource, Signal};
use std::ffi::{CStr, c_char};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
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

/// Has a command start with this soft limit on open files, where this process has raised its own.
pub fn limit_descriptors(command: &mut Command, soft: Option<u64>) -> &mut Command {
    // SAFETY: the closure makes only system calls: it neither allocates nor locks.
    unsafe {
        command.pre_exec(move || {
            super::own::limit_descriptors(soft);
            Ok(())
        })
    }
}

/// Becomes the program in `file`, or says why not. Every forked rank does this, so it touches little
/// memory, where [`Command`] would copy the environment three times. No text may hold a NUL byte.
pub fn exec(file: &Path, argv: &[Bytes], variables: &Variables) -> io::Error {
    let size = |(name, value): (&Bytes, &Bytes)| name.len() + value.len() + 2;
    let mut text = Vec::with_capacity(variables.iter().map(size).sum::<usize>() + 4096);
    let mut add = |parts: &[&[u8]]| {
        let start = text.len();
        parts.iter().for_each(|part| text.extend_from_slice(part));
        text.push(0);
        start
    };
    add(&[file.as_os_str().as_encoded_bytes()]);
    let words: Vec<_> = argv.iter().map(|word| add(&[word])).collect();
    let entries: Vec<_> = variables.iter().map(|(name, value)| add(&[name, b"=", value])).collect();
    let [words, entries] = [words, entries].map(|starts| -> Vec<*const c_char> {
        starts.into_iter().map(|at| text[at..].as_ptr().cast()).chain([std::ptr::null()]).collect()
    });
    // SAFETY: every string ends in NUL and both arrays in NULL. Rust's runtime ignores SIGPIPE, which
    // the program would inherit.
    unsafe {
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        libc::execvpe(text.as_ptr().cast(), words.as_ptr(), entries.as_ptr());
    }
    io::Error::last_os_error()
}

/// Runs `body` in a new process, which exits with what that gives. It has no descriptor but the
/// standard three and `kept`.
///
/// # Safety
/// `body` must use no other descriptor that is open now, and take no lock that another thread may
/// hold. The allocator's is safe, as the C library's `fork` provides for it.
pub unsafe fn fork(kept: &[RawFd], body: impl FnOnce() -> u8) -> io::Result<i32> {
    // SAFETY: by the caller's promise, no lock is held by a thread that the child lacks.
    match unsafe { libc::fork() } {
        ..0 => Err(io::Error::last_os_error()),
        0 => super::own::exit_now(super::guard(1, || {
            // SAFETY: the caller's promise. This never returns, so no owner closes one again.
            unsafe { close_all_but(kept) };
            body()
        })),
        pid => Ok(pid),
    }
}

/// # Safety
/// Nothing may use the other descriptors from 3 up afterwards.
unsafe fn close_all_but(kept: &[RawFd]) {
    let mut kept = kept.to_vec();
    kept.sort_unstable();
    let firsts = [3].into_iter().chain(kept.iter().map(|fd| fd + 1));
    let gaps = firsts.zip(kept.iter().map(|fd| fd - 1).chain([RawFd::MAX]));
    // SAFETY: the caller's promise.
    let close = |(first, last): (RawFd, RawFd)| unsafe {
        libc::syscall(libc::SYS_close_range, first, last, 0) == 0
    };
    if !gaps.filter(|(first, last)| first <= last).all(close) {
        // Before Linux 5.9.
        let open = super::procfs::descriptors().unwrap_or_default();
        for fd in open.into_iter().filter(|fd| *fd > 2 && !kept.contains(fd)) {
            // SAFETY: the caller's promise.
            unsafe { libc::close(fd) };
        }
    }
}

/// Starts a program with a session of its own, blocked signals, /dev/null as its standard
/// descriptors, and `fds` as descriptors 3 and up. Gives its pid.
pub fn child(argv: &[&CStr], environment: &[&CStr], fds: &[BorrowedFd]) -> io::Result<i32> {
    start_detached(Kin::Child, argv, environment, fds)
}

/// As [`child`], but of this process's parent, so that this process can go on to exec a task that
/// has no child it does not know of.
pub fn sibling(argv: &[&CStr], environment: &[&CStr], fds: &[BorrowedFd]) -> io::Result<()> {
    start_detached(Kin::Sibling, argv, environment, fds).map(drop)
}

/// As [`child`], but no descendant of this process, so that killing those spares it.
pub fn orphan(argv: &[&CStr], environment: &[&CStr], fds: &[BorrowedFd]) -> io::Result<()> {
    let parent =
        rustix::process::Pid::from_raw(start_detached(Kin::Orphan, argv, environment, fds)?);
    let options = rustix::process::WaitOptions::empty();
    let _ = rustix::io::retry_on_intr(|| rustix::process::waitpid(parent, options));
    Ok(())
}

/// What a new process is to this one.
#[derive(PartialEq)]
enum Kin {
    Child,
    Sibling,
    /// The child of a child that exits at once.
    Orphan,
}

fn start_detached(
    kin: Kin,
    argv: &[&CStr],
    environment: &[&CStr],
    fds: &[BorrowedFd],
) -> io::Result<i32> {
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

    let flags = if kin == Kin::Sibling { libc::CLONE_PARENT } else { 0 };
    // SAFETY: without CLONE_VM this is a fork, whose child takes no lock.
    let pid = unsafe { libc::syscall(libc::SYS_clone, flags | libc::SIGCHLD, 0, 0, 0, 0) };
    match pid {
        ..0 => return Err(io::Error::last_os_error()),
        // SAFETY: the child makes only system calls, on arrays that end in NULL, and never returns.
        0 => unsafe {
            libc::setsid();
            super::signal::set_all_blocked(true);
            for (target, source) in (0..).zip(&sources) {
                libc::dup2(source.as_raw_fd(), target);
            }
            disinherit(end);
            let fork = || libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0);
            match if kin == Kin::Orphan { fork() } else { 0 } {
                0 => _ = libc::execve(argv[0], argv.as_ptr(), environment.as_ptr()),
                1.. => libc::_exit(0),
                _ => {}
            }
            let errno = io::Error::last_os_error().raw_os_error().unwrap_or(0);
            let _ = rustix::io::write(&reporter, &errno.to_ne_bytes());
            libc::_exit(127)
        },
        _ => drop(reporter),
    }
    let mut errno = [0; 4];
    match rustix::io::retry_on_intr(|| rustix::io::read(&errors, &mut errno))? {
        0 => Ok(pid as i32),
        _ => Err(io::Error::from_raw_os_error(i32::from_ne_bytes(errno))),
    }
}

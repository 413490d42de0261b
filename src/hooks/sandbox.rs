//! Runs code that may never return, and stops waiting for it at a time limit.
//!
//! The code runs in a child process, which is killed, or on a thread, which is abandoned. Either
//! way it reports over a socket, so the limit also holds while it is blocked in a system call.
#![allow(unsafe_code)]

use crate::model::limits;
use crate::os::own::exit_now;
use crate::os::process::signal;
use crate::os::{fd, procfs};
use rustix::process::{self, Pid, Signal, WaitOptions};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::io::{self, ErrorKind, Read};
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fs, ptr, thread};

/// How long a killed child may take to die. One that sleeps in the kernel is left unreaped.
const GRACE: Duration = Duration::from_secs(1);

/// The most of the limit that one suspension of the job can use up.
const SLICE: Duration = Duration::from_millis(250);

/// How long a detached process outlives its limit if the caller has died.
const ORPHAN_SECONDS: u32 = 30;

unsafe extern "C" {
    static stdout: *mut libc::FILE;
    fn __fpurge(stream: *mut libc::FILE);
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    /// A child process that shares the caller's standard streams and directory.
    Child,
    /// A process in `/`, with umask 022 and /dev/null for its standard streams. It is no descendant
    /// of the caller: `proctrack/linuxproc` would signal it as part of the step when the job ends.
    Detached,
    /// A thread, for a process that is about to exec, which ends a thread that was abandoned.
    Thread,
}

#[derive(Debug, thiserror::Error)]
pub enum Stop {
    #[error("ran out of time")]
    Late,
    #[error("ended without a result")]
    Lost,
    #[error("could not be run: {0}")]
    System(#[from] io::Error),
}

#[derive(Serialize, Deserialize)]
enum Frame<N, R> {
    Note(N),
    /// With whether the code has returned, rather than stopping where it stood.
    End(R, bool),
}

/// How confined code sends notes of type `N`, and at last a result of type `R`.
pub struct Outbox<N, R> {
    socket: UnixStream,
    place: Place,
    abandoned: Arc<AtomicBool>,
    frames: PhantomData<fn(N, R)>,
}

impl<N: Serialize, R: Serialize> Outbox<N, R> {
    pub fn note(&self, note: N) {
        self.send(&Frame::Note(note));
    }

    /// Gives the result without returning from the code.
    pub fn quit(&self, result: R) -> ! {
        // SAFETY: a null stream asks libc to flush all of them.
        unsafe { libc::fflush(ptr::null_mut()) };
        self.send(&Frame::End(result, false));
        self.halt()
    }

    /// Never returns once nobody waits for the result. Code on a thread should call it often.
    pub fn checkpoint(&self) {
        if self.abandoned.load(Ordering::Relaxed) {
            self.halt();
        }
    }

    fn halt(&self) -> ! {
        if self.place != Place::Thread {
            exit_now(0);
        }
        loop {
            thread::park();
        }
    }

    fn send(&self, frame: &Frame<N, R>) {
        let _ = fd::send_value(&self.socket, frame);
    }
}

/// Runs `code` for at most `limit`, and hands its notes to `on_note` as they come. At the limit,
/// the processes that it started are killed.
///
/// # Safety
/// Unless its place is a thread, `code` runs in a forked child. It must then take no lock that
/// another thread may hold, such as Rust's for the environment or the standard streams.
pub unsafe fn confine<N, R>(
    place: Place,
    limit: Duration,
    code: impl FnOnce(Arc<Outbox<N, R>>) -> R + Send + 'static,
    on_note: impl FnMut(N),
) -> Result<R, Stop>
where
    N: Serialize + DeserializeOwned + 'static,
    R: Serialize + DeserializeOwned + 'static,
{
    let (ours, socket) = UnixStream::pair()?;
    let descriptor = socket.as_raw_fd();
    let abandoned = Arc::new(AtomicBool::new(false));
    let outbox = Outbox { socket, place, abandoned: abandoned.clone(), frames: PhantomData };
    let run = move || {
        let outbox = Arc::new(outbox);
        let result = code(outbox.clone());
        // SAFETY: libc's `stdout` is a valid stream for the life of the process.
        unsafe { libc::fflush(stdout) };
        outbox.send(&Frame::End(result, true));
    };
    let mut inbox = Inbox { socket: ours, left: limit };

    if place == Place::Thread {
        let worker = thread::Builder::new().stack_size(8 << 20).spawn(|| {
            run();
            rustix::thread::gettid()
        })?;
        let result = inbox.receive(on_note);
        match result {
            Ok((_, true)) => worker.join().into_iter().for_each(await_release),
            Ok((_, false)) => {}
            Err(_) => {
                abandoned.store(true, Ordering::Relaxed);
                kill_descendants(process::getpid(), &[]);
            }
        }
        return result.map(|(result, _)| result);
    }

    let child = fork(place, limit, descriptor, run)?;
    let result = inbox.receive(on_note);
    if result.is_err() {
        let _ = process::kill_process_group(child, Signal::STOP);
        kill_descendants(child, &[child.as_raw_pid()]);
        let _ = process::kill_process_group(child, Signal::KILL);
        let _ = process::kill_process(child, Signal::KILL);
    }
    inbox.left = GRACE;
    if result.is_ok() || matches!(inbox.read_to_end(&mut Vec::new()), Ok(0..)) {
        let _ = rustix::io::retry_on_intr(|| process::waitpid(Some(child), WaitOptions::empty()));
    }
    result.map(|(result, _)| result)
}

/// A socket whose reads share one allowance of time, of which a suspension takes little.
struct Inbox {
    socket: UnixStream,
    left: Duration,
}

impl Read for Inbox {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !self.left.is_zero() {
            let (slice, start) = (self.left.min(SLICE), Instant::now());
            self.socket.set_read_timeout(Some(slice))?;
            let result = self.socket.read(buffer);
            self.left -= start.elapsed().min(slice);
            match result {
                Err(e) if matches!(e.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                result => return result,
            }
        }
        Err(ErrorKind::TimedOut.into())
    }
}

impl Inbox {
    fn receive<N: DeserializeOwned, R: DeserializeOwned>(
        &mut self,
        mut on_note: impl FnMut(N),
    ) -> Result<(R, bool), Stop> {
        loop {
            let frame = fd::receive_value(&mut *self, limits::LINK_MESSAGE);
            match frame.map_err(|error| match error.kind() {
                ErrorKind::TimedOut => Stop::Late,
                _ => Stop::Lost,
            })? {
                Frame::Note(note) => on_note(note),
                Frame::End(result, returned) => return Ok((result, returned)),
            }
        }
    }
}

/// Runs `code` in a new session that keeps only the descriptor `keep`. Gives the session's leader,
/// whose id stays ours until it is reaped.
fn fork(place: Place, limit: Duration, keep: RawFd, code: impl FnOnce()) -> io::Result<Pid> {
    let parent = process::getpid();
    // SAFETY: glibc keeps malloc and stdio usable in the child, `confine` forbids `code` all other
    // locks, and the child never returns to the caller.
    match unsafe { libc::fork() } {
        -1 => return Err(io::Error::last_os_error()),
        0 => {}
        child => return Pid::from_raw(child).ok_or_else(io::Error::last_os_error),
    }
    let _ = catch_unwind(AssertUnwindSafe(|| {
        let _ = process::set_parent_process_death_signal(Some(Signal::KILL));
        if process::getppid() != Some(parent) || disown(place, keep).is_err() {
            return;
        }
        if place == Place::Detached {
            // SAFETY: this process has one thread. The alarm ends the new one if nobody else does.
            unsafe {
                if libc::fork() != 0 {
                    return;
                }
                libc::alarm(limit.as_secs() as u32 + ORPHAN_SECONDS);
            }
        }
        code();
    }));
    exit_now(0)
}

/// Drops what a child inherited from Slurm's process and should not use or pass on.
fn disown(place: Place, keep: RawFd) -> io::Result<()> {
    // A session, not just a group: a background group would be stopped at its first terminal I/O.
    process::setsid()?;
    let open = procfs::descriptors()?;
    // SAFETY: this process has one thread and never returns to the owners of these descriptors,
    // handlers and buffered bytes. An all-zero `sigset_t` is the empty set.
    unsafe {
        for descriptor in open.into_iter().filter(|&fd| fd > 2 && fd != keep) {
            libc::close(descriptor);
        }
        for signal in 1..libc::SIGRTMIN() {
            libc::signal(signal, libc::SIG_DFL);
        }
        libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), ptr::null_mut());
        __fpurge(stdout);
    }
    if place == Place::Detached {
        // slurmstepd takes on the umask of the job's user.
        process::umask(0o022.into());
        process::chdir("/")?;
        let null = fs::File::options().read(true).write(true).open("/dev/null")?;
        rustix::stdio::dup2_stdin(&null)?;
        rustix::stdio::dup2_stdout(&null)?;
        rustix::stdio::dup2_stderr(&null)?;
    }
    Ok(())
}

/// Waits out the moment for which a joined thread still counts as part of the process. Container
/// plugins that run next call `setns`, which refuses a process with two threads.
fn await_release(thread: Pid) {
    let (pid, tid) = (process::getpid().as_raw_pid(), thread.as_raw_pid());
    let start = Instant::now();
    // SAFETY: signal 0 only asks whether the thread exists.
    while unsafe { libc::syscall(libc::SYS_tgkill, pid, tid, 0) } == 0 && start.elapsed() < GRACE {
        thread::yield_now();
    }
}

/// Kills the descendants of `root`, and the process groups of `leaders` with theirs.
fn kill_descendants(root: Pid, leaders: &[i32]) {
    let root = root.as_raw_pid();
    for found in procfs::tree(&[root], leaders).iter().filter(|found| found.pid != root) {
        signal(found.pid, libc::SIGKILL);
    }
}

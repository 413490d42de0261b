//! Signals as events.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicI32, Ordering};

fn set_of(signals: &[i32]) -> libc::sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: sigemptyset initialises the set, and sigaddset rejects numbers out of range.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        signals.iter().for_each(|&signal| _ = libc::sigaddset(set.as_mut_ptr(), signal));
        set.assume_init()
    }
}

fn change_mask(how: i32, set: &libc::sigset_t) -> libc::sigset_t {
    let mut old = set_of(&[]);
    // SAFETY: both sets are initialised.
    unsafe { libc::pthread_sigmask(how, set, &raw mut old) };
    old
}

/// Blocks or unblocks every signal in this thread. Safe between fork and exec.
pub fn set_all_blocked(blocked: bool) -> libc::sigset_t {
    let mut set = set_of(&[]);
    if blocked {
        // SAFETY: the set is ours to write.
        unsafe { libc::sigfillset(&raw mut set) };
    }
    change_mask(libc::SIG_SETMASK, &set)
}

/// Gives every signal its default action, whatever this process was started with.
pub fn reset_actions() {
    (1..=libc::SIGRTMAX()).for_each(reset_action);
}

/// Gives a signal its default action.
pub fn reset_action(signal: i32) {
    // SAFETY: the default action runs no code of ours, and a number that has none is refused.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
}

/// Blocks these signals in this thread.
pub fn block(signals: &[i32]) {
    change_mask(libc::SIG_BLOCK, &set_of(signals));
}

/// Stops this process with SIGTSTP or SIGSTOP, and returns when it is continued. It must have
/// SIGCONT blocked: if one has come since it was asked to stop, it stays as it is.
pub fn stop_self(signal: i32) {
    let mut pending = set_of(&[]);
    // SAFETY: the set is initialised, and raising a signal has no memory effects.
    unsafe {
        libc::sigpending(&raw mut pending);
        if libc::sigismember(&raw const pending, libc::SIGCONT) == 1 {
            return;
        }
        libc::raise(signal);
    }
    let mask = change_mask(libc::SIG_UNBLOCK, &set_of(&[signal]));
    change_mask(libc::SIG_SETMASK, &mask);
}

/// Whether a signal is ignored, as SIGHUP is under `nohup`.
pub fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid sigaction, and without a new action this only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// Starts a thread that takes none of its host's signals.
pub fn spawn_thread<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> io::Result<std::thread::JoinHandle<T>> {
    let old = set_all_blocked(true);
    let thread = std::thread::Builder::new().name(name.into()).spawn(body);
    change_mask(libc::SIG_SETMASK, &old);
    thread
}

/// A descriptor to read blocked signals from.
pub struct SignalFd(OwnedFd);

impl SignalFd {
    pub fn new(signals: &[i32]) -> io::Result<Self> {
        let flags = libc::SFD_CLOEXEC | libc::SFD_NONBLOCK;
        // SAFETY: the set is initialised, and -1 asks for a new descriptor.
        match unsafe { libc::signalfd(-1, &set_of(signals), flags) } {
            ..0 => Err(io::Error::last_os_error()),
            // SAFETY: the kernel has just made this descriptor for us.
            fd => Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) })),
        }
    }

    pub fn take(&self) -> Option<Received> {
        let mut bytes = [0; size_of::<libc::signalfd_siginfo>()];
        rustix::io::read(&self.0, &mut bytes).ok()?;
        // SAFETY: the kernel has written one, and it holds only numbers.
        let info: libc::signalfd_siginfo = unsafe { std::mem::transmute(bytes) };
        let sender = (info.ssi_code == libc::SI_USER).then_some(info.ssi_pid as i32);
        Some(Received { number: info.ssi_signo as i32, sender, uid: info.ssi_uid })
    }
}

#[derive(Clone, Copy)]
pub struct Received {
    pub number: i32,
    /// Absent if it comes from the kernel, as for a key at a terminal. It is 0 for a process outside
    /// this one's PID namespace.
    pub sender: Option<i32>,
    pub uid: u32,
}

impl Received {
    pub fn is_from_parent(self) -> bool {
        self.sender == Some(std::os::unix::process::parent_id() as i32)
    }
}

impl AsFd for SignalFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Where the handler writes, or -1.
static DIVERSION: AtomicI32 = AtomicI32::new(-1);

/// Takes signals away from the host program and writes their numbers to a descriptor, until it is
/// dropped. Only one may exist at a time.
pub struct Diversion<'a> {
    actions: Vec<(i32, libc::sigaction)>,
    mask: libc::sigset_t,
    _target: BorrowedFd<'a>,
}

impl<'a> Diversion<'a> {
    pub fn new(signals: &[i32], target: BorrowedFd<'a>) -> Self {
        extern "C" fn handler(signal: i32) {
            // SAFETY: write is safe in a handler, reads one byte of ours, and errno is put back.
            unsafe {
                let errno = *libc::__errno_location();
                libc::write(DIVERSION.load(Ordering::Relaxed), [signal as u8].as_ptr().cast(), 1);
                *libc::__errno_location() = errno;
            }
        }
        DIVERSION.store(target.as_raw_fd(), Ordering::Relaxed);
        let install = |&signal: &i32| {
            // SAFETY: all zeros is a valid sigaction, and the handler is safe to run at any time.
            unsafe {
                let (mut new, mut old): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
                new.sa_sigaction = handler as extern "C" fn(i32) as usize;
                new.sa_flags = libc::SA_RESTART;
                libc::sigaction(signal, &raw const new, &raw mut old);
                (signal, old)
            }
        };
        let actions = signals.iter().map(install).collect();
        Self { actions, mask: change_mask(libc::SIG_UNBLOCK, &set_of(signals)), _target: target }
    }
}

impl Drop for Diversion<'_> {
    fn drop(&mut self) {
        change_mask(libc::SIG_SETMASK, &self.mask);
        for (signal, action) in &self.actions {
            // SAFETY: this is the action that the kernel gave back.
            unsafe { libc::sigaction(*signal, action, std::ptr::null_mut()) };
        }
        DIVERSION.store(-1, Ordering::Relaxed);
    }
}

/// The number of a signal from its number or its name, with or without `SIG`, in any case.
pub fn parse(text: &str) -> Result<i32, String> {
    macro_rules! named {
        ($($name:ident)*) => { [$((stringify!($name), libc::$name)),*] };
    }
    let names = named!(SIGHUP SIGINT SIGQUIT SIGILL SIGTRAP SIGABRT SIGBUS SIGFPE SIGKILL SIGUSR1
        SIGSEGV SIGUSR2 SIGPIPE SIGALRM SIGTERM SIGCHLD SIGCONT SIGSTOP SIGTSTP SIGTTIN SIGTTOU
        SIGURG SIGXCPU SIGXFSZ SIGVTALRM SIGPROF SIGWINCH SIGIO SIGPWR SIGSYS);
    let upper = text.to_ascii_uppercase();
    let by_name = names.iter().find(|(name, _)| *name == upper || name[3..] == upper);
    let by_number = text.parse().ok().filter(|number| (1..=libc::SIGRTMAX()).contains(number));
    by_name.map(|&(_, number)| number).or(by_number).ok_or_else(|| {
        format!("`{text}` is not a signal: give a name such as USR1, or 1 to {}", libc::SIGRTMAX())
    })
}

//! What `/proc` says of processes.

use bytes::Bytes;
use std::collections::HashSet;
use std::io;
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub struct Stat {
    pub pid: i32,
    /// Whether it goes by slurmstepd's name, as a task does until it has started its program.
    pub is_slurmstepd: bool,
    pub state: char,
    pub parent: i32,
    pub group: i32,
    flags: u32,
    /// The CPU time that it has used.
    pub ticks: u64,
    threads: u32,
    /// In clock ticks since the boot.
    pub started: u64,
    /// The first 31 signals that have handlers, signal 1 in bit 0.
    caught: u64,
    /// Of a zombie or a process that is exiting, as `wait` would give it.
    pub exit_status: i32,
}

impl Stat {
    /// Whether it will run no further by itself.
    pub fn is_halted(&self) -> bool {
        matches!(self.state, 'T' | 't' | 'Z' | 'X')
    }

    /// Whether only its status is left. A zombie with other threads is a process that runs on.
    pub fn is_dead(&self) -> bool {
        matches!(self.state, 'Z' | 'X') && self.threads <= 1
    }

    /// Whether it has been forked and has hardly run, so that it may have yet to set up its streams.
    pub fn is_starting(&self) -> bool {
        let has_own_program = self.flags & libc::PF_FORKNOEXEC as u32 == 0;
        !has_own_program && matches!(self.state, 'R' | 'D') && self.ticks < 5
    }

    pub fn is_exiting(&self) -> bool {
        self.flags & libc::PF_EXITING as u32 != 0
    }

    pub fn catches(&self, signal: i32) -> bool {
        self.caught >> (signal - 1) & 1 == 1
    }
}

pub fn stat(pid: i32) -> Option<Stat> {
    let text = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The second field is the program's name, which may hold anything.
    let (up_to_name, after_name) = text.split_at(text.iter().rposition(|&byte| byte == b')')? + 1);
    let fields: Vec<_> = std::str::from_utf8(after_name).ok()?.split_whitespace().collect();
    let field = |number: usize| fields.get(number - 3);
    Some(Stat {
        pid,
        is_slurmstepd: up_to_name.ends_with(b" (slurmstepd)"),
        state: field(3)?.chars().next()?,
        parent: field(4)?.parse().ok()?,
        group: field(5)?.parse().ok()?,
        flags: field(9)?.parse().ok()?,
        ticks: field(14)?.parse::<u64>().ok()? + field(15)?.parse::<u64>().ok()?,
        threads: field(20)?.parse().ok()?,
        started: field(22)?.parse().ok()?,
        caught: field(34)?.parse().ok()?,
        exit_status: field(52)?.parse().ok()?,
    })
}

/// The entries of a directory that are named by a number.
fn numbered(directory: &str) -> io::Result<impl Iterator<Item = i32>> {
    let entries = std::fs::read_dir(directory)?.flatten();
    Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()))
}

/// The processes of this one's user.
pub fn own_users() -> impl Iterator<Item = i32> {
    let is_own = |pid: &i32| {
        std::fs::metadata(format!("/proc/{pid}")).is_ok_and(|entry| entry.uid() == super::uid())
    };
    numbered("/proc").into_iter().flatten().filter(is_own)
}

/// This process's descriptors, and one that is closed again.
pub fn descriptors() -> io::Result<Vec<RawFd>> {
    Ok(numbered("/proc/self/fd")?.collect())
}

/// `roots`, the members of the process groups that `leaders` lead, and all their descendants.
/// The groups catch subprocesses whose parents have ended.
pub fn tree(roots: &[i32], leaders: &[i32]) -> Vec<Stat> {
    // Asking for a process's group costs far less than reading its state.
    let is_led = |&pid: &i32| {
        // SAFETY: it has no memory effects. rustix's cannot give the group 0 of a kernel thread.
        leaders.contains(&unsafe { libc::getpgid(pid) })
    };
    let everyone = (!leaders.is_empty()).then(|| numbered("/proc").ok()).flatten();
    let members = everyone.into_iter().flatten().filter(is_led);
    with_descendants(roots.iter().copied().chain(members)).into_iter().filter_map(stat).collect()
}

/// These processes, and then their descendants, the nearest first.
pub fn with_descendants(roots: impl IntoIterator<Item = i32>) -> Vec<i32> {
    // Not every kernel lists a thread's children.
    let everyone: Option<Vec<_>> = (!Path::new("/proc/thread-self/children").exists())
        .then(|| numbered("/proc").into_iter().flatten().filter_map(stat).collect());
    let children = |parent: i32| match &everyone {
        Some(all) => all.iter().filter(|stat| stat.parent == parent).map(|stat| stat.pid).collect(),
        None => listed_children(parent),
    };
    let mut seen = HashSet::new();
    let mut found: Vec<_> = roots.into_iter().filter(|&pid| seen.insert(pid)).collect();
    let mut visited = 0;
    while let Some(&parent) = found.get(visited) {
        found.extend(children(parent).into_iter().filter(|&pid| seen.insert(pid)));
        visited += 1;
    }
    found
}

fn listed_children(parent: i32) -> Vec<i32> {
    let mut children = Vec::new();
    for thread in numbered(&format!("/proc/{parent}/task")).into_iter().flatten() {
        let list = std::fs::read_to_string(format!("/proc/{parent}/task/{thread}/children"));
        children.extend(list.unwrap_or_default().split_whitespace().flat_map(str::parse::<i32>));
    }
    children
}

/// The NUL-separated entries of a file such as `environ` or `cmdline`.
pub fn entries(pid: impl std::fmt::Display, file: &str) -> Option<Vec<Bytes>> {
    let all = Bytes::from(std::fs::read(format!("/proc/{pid}/{file}")).ok()?);
    let entries = all.split(|&byte| byte == 0).filter(|entry| !entry.is_empty());
    Some(entries.map(|entry| all.slice_ref(entry)).collect())
}

/// A process's working directory, as it sees that from its own root.
pub fn directory(pid: impl std::fmt::Display) -> Option<Bytes> {
    let link = |name| std::fs::read_link(format!("/proc/{pid}/{name}")).ok();
    let (directory, root) = (link("cwd")?, link("root")?);
    let inside = directory.strip_prefix(root).map(|rest| Path::new("/").join(rest));
    Some(inside.unwrap_or(directory.clone()).into_os_string().into_vec().into())
}

pub fn has_socket(pid: i32, inode: u64) -> bool {
    let name = PathBuf::from(format!("socket:[{inode}]"));
    let mut open = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    open.any(|entry| std::fs::read_link(entry.path()).is_ok_and(|target| target == name))
}

/// The inode of a process's standard input, if that is a pipe which has no writer left.
pub fn ended_input(pid: i32) -> Option<u64> {
    let path = PathBuf::from(format!("/proc/{pid}/fd/0"));
    let target = std::fs::read_link(&path).ok()?;
    let inode = target.to_str()?.strip_prefix("pipe:[")?.strip_suffix(']')?.parse().ok()?;
    super::fd::has_hung_up(super::open_at_once(&path).ok()?).then_some(inode)
}

pub fn has_other_root(pid: i32) -> bool {
    sees_same_file(pid, "/".as_ref()) == Some(false)
}

/// Whether an absolute path means the same file to a process as to this one. Absent if it means
/// none there, or the process may not be looked into.
pub fn sees_same_file(pid: i32, path: &Path) -> Option<bool> {
    let identity = |file: std::fs::Metadata| (file.dev(), file.ino());
    let theirs = std::fs::metadata(format!("/proc/{pid}/root{}", path.display())).ok()?;
    Some(path.metadata().ok().map(identity) == Some(identity(theirs)))
}

/// A file that a process has mapped, whose name starts with `name`.
pub struct Mapped {
    pub path: PathBuf,
    inode: u64,
}

impl Mapped {
    pub fn find(pid: i32, name: &str) -> Option<Self> {
        let maps = std::fs::read(format!("/proc/{pid}/maps")).ok()?;
        String::from_utf8_lossy(&maps).lines().find_map(|line| {
            let path = PathBuf::from(&line[line.find('/')?..]);
            path.file_name()?.to_str()?.starts_with(name).then_some(())?;
            Some(Self { path, inode: line.split_whitespace().nth(4)?.parse().ok()? })
        })
    }

    /// False if the path means another file here, as when the process is in a container.
    pub fn is_reachable(&self) -> bool {
        std::fs::metadata(&self.path).is_ok_and(|file| file.ino() == self.inode)
    }
}

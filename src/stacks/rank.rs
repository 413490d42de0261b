//! Which processes and threads stand for a rank.

use super::tracee::{Tracee, name, related, wait_channel};
use super::{Reader, Target, maps};
use crate::model::stacks::{Stack, Thread};
use crate::os::procfs;
use std::collections::BTreeMap;

/// The most processes that are shown for a rank that speaks no PMI.
const PROCESSES: usize = 8;

/// Parts of the names of the kernel's functions in which a parent waits for its child.
const WAITS: [&str; 4] = ["do_wait", "wait4", "sigsuspend", "sigtimedwait"];

/// Programs that wait for their child in some other way too, as on a pipe.
const WRAPPERS: [&str; 14] = [
    "sh",
    "bash",
    "dash",
    "ksh",
    "zsh",
    "csh",
    "tcsh",
    "starter",
    "starter-suid",
    "apptainer",
    "singularity",
    "crun",
    "runc",
    "bwrap",
];

pub fn read(reader: &Reader, Target { task, program, .. }: Target) -> Stack {
    if let Some(pid) = program {
        return Stack(read_process(reader, pid, pid == task));
    }
    let mut threads = Vec::new();
    for pid in likely_programs(task) {
        let mut own = read_process(reader, pid, pid == task);
        if pid != task {
            own[0].title = Some(format!("process {}", name(pid)));
        }
        threads.extend(own);
    }
    Stack(threads)
}

/// For a task in which nothing has spoken PMI: the processes that have loaded MPI, or else those
/// that the task's wrappers wait for.
fn likely_programs(task: i32) -> Vec<i32> {
    let (mut waiting, mut found) = (vec![task], Vec::new());
    while let Some(pid) = waiting.pop() {
        let children = if is_wrapper(pid) { children(pid) } else { Vec::new() };
        let runs = |&child: &i32| procfs::stat(child).is_some_and(|stat| !stat.is_dead());
        let children: Vec<_> = children.into_iter().filter(runs).rev().collect();
        found.extend(children.is_empty().then_some(pid));
        waiting.extend(children);
    }
    if found.len() > 1 && found.iter().copied().any(maps::has_mpi) {
        found.retain(|&pid| maps::has_mpi(pid));
    }
    found.truncate(PROCESSES);
    found
}

fn children(parent: i32) -> Vec<i32> {
    let is_child = |&pid: &i32| related(pid, "PPid:") == Some(parent);
    procfs::with_descendants([parent]).into_iter().filter(is_child).collect()
}

/// The oldest first.
fn threads(pid: i32) -> Vec<i32> {
    let entries = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

fn is_wrapper(pid: i32) -> bool {
    let waits = |channel: String| WAITS.iter().any(|wait| channel.contains(wait));
    // A script goes by its own name, but its executable is the shell.
    let file = std::fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
    wait_channel(pid).is_some_and(waits)
        || WRAPPERS.iter().any(|wrapper| file.ends_with(wrapper) || name(pid) == *wrapper)
}

/// The main thread, and then the others that are shown. Unless all are wanted, those are the ones
/// that are in MPI while the main thread is not.
fn read_process(reader: &Reader, pid: i32, is_task: bool) -> Vec<Thread> {
    let mut tids = threads(pid);
    // The main thread may have left before the others, and /proc then knows no memory of it.
    tids.retain(|&tid| procfs::stat(tid).is_some_and(|stat| !matches!(stat.state, 'Z' | 'X')));
    let (&first, others) = tids.split_first().unwrap_or((&pid, &[]));
    let tracee = match Tracee::open(reader, first, is_task) {
        Ok(tracee) => tracee,
        Err(note) => return Stack::of_note(note).0,
    };
    let (main, is_in_mpi) = tracee.read_thread(first);
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    if reader.all || !is_in_mpi && !others.is_empty() && maps::has_mpi(first) {
        for &tid in others {
            let (thread, is_in_mpi) = tracee.read_thread(tid);
            if reader.all || is_in_mpi {
                alike.entry(thread).or_default().push(name(tid));
            }
        }
    }
    let titled = alike.into_iter().map(|(thread, names)| {
        let title = match &names[..] {
            [name] => format!("thread {name}"),
            [name, rest @ ..] if rest.iter().all(|other| other == name) => {
                format!("{} threads {name}", names.len())
            }
            _ => format!("{} threads", names.len()),
        };
        Thread { title: Some(title), ..thread }
    });
    [main].into_iter().chain(titled).collect()
}

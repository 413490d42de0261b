//! The hosts of a cluster. Each is a set of namespaces, kept alive by a thread of process 1 and
//! named by a link in `hosts/` to that thread's entry in /proc.

use super::{HEAD, HOME, Options, OrCannot, Result, mounts, namespaces};
use rustix::thread::UnshareFlags;
use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::{env, thread};

/// Names the calling thread's namespaces as the head, and creates the other hosts.
pub fn create(options: &Options, needed: &[PathBuf]) -> Result<()> {
    name(HEAD)?;
    let plan = Arc::new((options.clone(), needed.to_vec()));
    let (sender, results) = mpsc::channel();
    for host in options.other_hosts() {
        let (sender, plan) = (sender.clone(), plan.clone());
        let life = move || {
            let (options, needed) = &*plan;
            let _ = sender.send(become_host(&host, options, needed));
            drop(sender);
            loop {
                thread::park();
            }
        };
        thread::Builder::new().spawn(life).or_cannot("start a thread")?;
    }
    drop(sender);
    results.into_iter().collect()
}

fn become_host(host: &str, options: &Options, needed: &[PathBuf]) -> Result<()> {
    let mut flags = namespaces::of_a_host();
    flags.set(UnshareFlags::NEWNET, options.separate_hosts);
    namespaces::unshare(flags).or_cannot(format!("create the namespaces of {host}"))?;
    mounts::host(options, needed)?;
    name(host)
}

fn name(host: &str) -> Result<()> {
    let action = format!("name the host {host}");
    rustix::system::sethostname(host.as_bytes()).or_cannot(&action)?;
    // A relative link also works from outside, through /proc/PID/root.
    let target = format!("../../../proc/1/task/{}/ns", rustix::thread::gettid());
    std::os::unix::fs::symlink(target, directory().join(host)).or_cannot(action)
}

fn directory() -> PathBuf {
    Path::new(HOME).join("hosts")
}

/// Moves the calling thread to a host, in the same working directory.
pub fn enter(host: &str) -> Result<()> {
    let link = directory().join(host);
    if !directory().is_dir() {
        return Err("--on works only inside a `brood cluster --separate-hosts`".into());
    } else if !link.is_symlink() {
        return Err(format!("the cluster has no host {host}: it has head, login, n1, n2, ..."));
    }
    let here = env::current_dir().or_cannot("find the working directory")?;
    let move_there = || {
        namespaces::unshare(UnshareFlags::FS)?;
        for kind in ["net", "uts", "ipc", "mnt"] {
            rustix::thread::move_into_link_name_space(File::open(link.join(kind))?.as_fd(), None)?;
        }
        std::io::Result::Ok(())
    };
    move_there().map_err(|error| {
        format!(
            "cannot enter {host}: {error}. Only root and the command of a cluster with \
             --separate-hosts may change hosts"
        )
    })?;
    env::set_current_dir(&here).or_cannot(format!("change to {} on {host}", here.display()))
}

/// Does `work` on all of `hosts` at once.
pub fn on_each<T: Send>(
    hosts: &[String],
    work: impl Fn(&str) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    thread::scope(|scope| {
        let start = |host| {
            let work = &work;
            thread::Builder::new()
                .spawn_scoped(scope, move || enter(host).and_then(|()| work(host)))
        };
        let threads: Vec<_> = hosts.iter().map(String::as_str).map(start).collect();
        let results = threads.into_iter().map(|thread| {
            let ended = thread.or_cannot("start a thread")?.join();
            ended.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        results.collect()
    })
}

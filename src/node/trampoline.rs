//! `brood exec`, which every spawned task starts as: it gets its command from the node server and
//! becomes it. So the user's text never meets the quoting or the limits of `srun`.

use crate::model::{Program, limits, shown, split_pair};
use crate::os::{self, fd, path};
use crate::wire::local::TRAMPOLINE;
use rustix::fs::Access;
use rustix::net::SendFlags;
use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Returns only if the program cannot be run. The hub reports why, if it can be told.
pub fn run() -> io::Result<()> {
    let number = std::env::var("PMI_FD").ok().and_then(|number| number.parse().ok());
    let number = number
        .ok_or_else(|| io::Error::other("`brood exec` is started by a spawn, not by hand"))?;
    let (program, mut socket) = match fd::duplicate(number).and_then(|pmi| ask(pmi.as_fd(), None)) {
        Ok(answer) => answer,
        Err(error) if matches!(error.raw_os_error(), Some(libc::EBADF | libc::ENOTSOCK)) => {
            return Err(io::Error::other(
                "cannot reach the node server on PMI_FD, which a wrapper must keep open",
            ));
        }
        // The server has died, which the hub sees and says.
        Err(_) => return Ok(()),
    };
    socket.write_all(exec(&program).as_bytes())
}

/// Gets this task's program, and binds to its CPUs. `report` is the pipe of a shell that will
/// start it.
pub fn ask(pmi: BorrowedFd, report: Option<OwnedFd>) -> io::Result<(Program, UnixStream)> {
    let (socket, theirs) = UnixStream::pair()?;
    let fds: Vec<_> =
        [theirs.as_fd()].into_iter().chain(report.as_ref().map(AsFd::as_fd)).collect();
    fd::send_with(pmi, &[TRAMPOLINE], &fds, SendFlags::empty())?;
    drop(theirs);
    let program: Program = fd::receive_value(&socket, limits::SPAWN_BYTES)?;
    // They are among those that the task has, unless an admin has just taken some away.
    let _ = os::cpus::bind(&program.cpus);
    Ok((program, socket))
}

/// Returns why it could not.
fn exec(program: &Program) -> String {
    let host = os::hostname();
    let base = path(&program.base);
    match &program.wdir {
        Some(wdir) => {
            if let Err(error) = std::env::set_current_dir(base.join(path(wdir))) {
                return format!(
                    "cannot enter wdir {} on {host}: {}",
                    shown(wdir),
                    os::describe(&error)
                );
            }
        }
        // Where the parent's directory is missing, Slurm's choice stands.
        None => _ = std::env::set_current_dir(base),
    }
    let variables: Vec<_> = program.environment.iter().filter_map(split_pair).collect();
    let search = variables.iter().rfind(|(name, _)| name == "PATH");
    let search = search.map(|(_, value)| path(value).into());
    let search =
        search.or_else(|| std::env::var_os("PATH")).unwrap_or_else(|| "/usr/bin:/bin".into());
    let Some(file) = find(program, &search) else {
        return format!(
            "no such program on {host}: check its name, or set the `path` or `wdir` key"
        );
    };
    let mut command = Command::new(file);
    command.arg0(path(&program.argv[0])).args(program.argv[1..].iter().map(|word| path(word)));
    command.envs(std::env::current_dir().map(|here| ("PWD", here)));
    command.envs(variables.iter().map(|(name, value)| (path(name), path(value))));
    format!("cannot run it on {host}: {}", os::describe(&command.exec()))
}

/// Looks in the directories of the `path` key; in `PATH`, for a name without a slash; in the
/// working directory; and in the parent's. A file that cannot be run is better than none, as
/// trying it explains why.
fn find(program: &Program, search: &OsStr) -> Option<PathBuf> {
    let (name, base) = (&program.argv[0], path(&program.base));
    let keyed = program.path.iter().flat_map(|list| std::env::split_paths(path(list)));
    let usual = std::env::split_paths(search).filter(|_| !name.contains(&b'/'));
    let places = keyed.map(|place| base.join(place)).chain(usual).chain([".".into(), base.into()]);
    let files: Vec<_> = places.map(|place| Path::new(".").join(place).join(path(name))).collect();
    let runs =
        |file: &&PathBuf| file.is_file() && rustix::fs::access(*file, Access::EXEC_OK).is_ok();
    files.iter().find(runs).or_else(|| files.iter().find(|file| file.exists())).cloned()
}

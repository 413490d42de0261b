//! `brood exec`, which every spawned task starts as: it gets its command from the node server and
//! becomes it. So the user's text never meets the quoting or the limits of `srun`.

use crate::model::{Pmi, Program, Variables, limits, shown, split_pair};
use crate::os::{self, fd, own, path, start};
use crate::wire::local::TRAMPOLINE;
use bytes::Bytes;

use rustix::fs::Access;
use rustix::net::SendFlags;

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;

use std::path::{Path, PathBuf};

/// Larger programs are not read to see how they speak PMI.
const SMALL_PROGRAM: u64 = 1 << 20;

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
    let variables = own::environment().iter().filter_map(split_pair).collect();
    exec(&program, variables, Pmi::Port, &mut socket)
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

/// Returns once it has told the server why it could not. `pmi` chooses, if `variables` offer both
/// the descriptor and the port.
pub fn exec(
    program: &Program,
    variables: Variables,
    pmi: Pmi,
    server: &mut UnixStream,
) -> io::Result<()> {
    let reason = try_exec(program, variables, pmi, server);
    server.write_all(reason.as_bytes())
}

fn try_exec(
    program: &Program,
    mut variables: Variables,
    pmi: Pmi,
    server: &mut UnixStream,
) -> String {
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
        // A C program need not name any.
        None if program.base.is_empty() => {}
        // As under `srun`, a program still runs where its caller's directory is missing.
        None => {
            if let Err(error) = std::env::set_current_dir(base) {
                let (base, why) = (shown(&program.base), os::describe(&error));
                let here = std::env::current_dir().unwrap_or_default();
                let here = here.display();
                let _ = write!(
                    server,
                    "cannot enter {base} on {host} ({why}), so ranks there run in {here}\0"
                );
            }
        }
    }
    if let Ok(here) = std::env::current_dir() {
        variables.insert("PWD".into(), here.into_os_string().into_vec().into());
    }
    variables.extend(program.environment.iter().filter_map(split_pair));
    let search = variables.get(&b"PATH"[..]).map_or(&b"/usr/bin:/bin"[..], |list| list);
    let Some(file) = find(program, search) else {
        return format!(
            "no such program on {host}: check its name, or set the `path` or `wdir` key"
        );
    };
    if variables.contains_key(&b"PMI_PORT"[..]) {
        if pmi == Pmi::ByCommand && knows_only_the_descriptor(&file, &program.argv) {
            variables.retain(|name, _| name != "PMI_PORT" && name != "PMI_ID");
        } else {
            variables.remove(&b"PMI_FD"[..]);
        }
    }
    let error = start::exec(&file, &program.argv, &variables);
    format!("cannot run it on {host}: {}", os::describe(&error))
}

/// The MPI libraries and Slurm's client all take the port. A small program that speaks PMI by
/// itself may not, and then names the one variable and not the other.
fn knows_only_the_descriptor(file: &Path, argv: &[Bytes]) -> bool {
    let is_small = file.metadata().is_ok_and(|file| file.len() <= SMALL_PROGRAM);
    let text = is_small.then(|| std::fs::read(file).ok()).flatten().unwrap_or_default();
    let texts = || argv.iter().map(|word| &word[..]).chain([&text[..]]);
    let names = |name: &str| texts().any(|text| os::c::contains(text, name.as_bytes()));
    names("PMI_FD") && !names("PMI_PORT")
}

/// Looks in the directories of the `path` key; in `PATH`, for a name without a slash; in the
/// working directory; and in the parent's. A file that cannot be run is better than none, as
/// trying it explains why.
fn find(program: &Program, search: &[u8]) -> Option<PathBuf> {
    let (name, base) = (&program.argv[0], path(&program.base));
    let keyed = program.path.iter().flat_map(|list| list.split(|&byte| byte == b':')).map(path);
    let usual = search.split(|&byte| byte == b':').filter(|_| !name.contains(&b'/'));
    let usual = usual.map(|place| path(place).to_owned());
    let places = keyed.map(|place| base.join(place)).chain(usual).chain([".".into(), base.into()]);
    let mut files = places.map(|place| Path::new(".").join(place).join(path(name)));
    let runs = |file: &PathBuf| file.is_file() && rustix::fs::access(file, Access::EXEC_OK).is_ok();
    files.clone().find(runs).or_else(|| files.find(|file| file.exists()))
}

#[test]
fn a_request_without_a_directory_gets_no_remark_on_that() {
    let (mut server, other_end) = UnixStream::pair().unwrap();
    let program = Program { argv: vec!["/no/such/program".into()], ..Program::default() };
    exec(&program, Variables::new(), Pmi::Port, &mut server).unwrap();
    drop(server);
    assert!(io::read_to_string(other_end).unwrap().starts_with("no such program"));
}

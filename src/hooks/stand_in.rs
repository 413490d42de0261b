//! `hooked-task`, which Slurm starts in place of a task whose command a hook has changed, and which
//! becomes that command. SPANK cannot take words out of an argv, so this ignores its own.

use crate::model::shown;
use crate::os::{self, fd, path};
use crate::wire;
use bytes::Bytes;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::IntoRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

/// Its name in `libexec/brood`.
pub const NAME: &str = "hooked-task";

/// Names the descriptor of a file with the command, which could be too long for a variable.
pub const VARIABLE: &str = "SLURM_BROOD_COMMAND_FD";

/// Leaves a command for this process's next program. Gives the value for [`VARIABLE`].
pub fn leave(argv: &[Bytes]) -> io::Result<String> {
    let file = fd::private_file("brood-command", &wire::pack(&argv))?;
    fd::bequeath(&file)?;
    Ok(file.into_raw_fd().to_string())
}

#[allow(unsafe_code)]
fn take() -> io::Result<Vec<Bytes>> {
    let number = std::env::var(VARIABLE).ok().and_then(|number| number.parse().ok());
    // SAFETY: the process has opened nothing, so this can only be one that it was started with.
    let mut file = File::from(unsafe { fd::inherited(number.ok_or(io::ErrorKind::NotFound)?) }?);
    let mut packed = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut packed)?;
    Ok(wire::unpack(&packed)?)
}

/// Returns only if the command cannot be run.
pub fn run() -> ExitCode {
    let Some(argv) = take().ok().filter(|argv| !argv.is_empty()) else {
        os::say(&format!("{NAME} was given no command: it is started by a Lua hook, not by hand"));
        return ExitCode::FAILURE;
    };
    let (status, why) = exec(&argv, |command| command.env_remove(VARIABLE));
    os::say(&why);
    status.into()
}

/// Becomes a command, or gives the status that Slurm would and the reason. As under Slurm, a bare
/// name that is not on `PATH` may be in the working directory.
pub fn exec(argv: &[Bytes], prepare: impl Fn(&mut Command) -> &mut Command) -> (u8, String) {
    let attempt = |program: &[u8]| {
        prepare(Command::new(path(program)).args(argv[1..].iter().map(|word| path(word)))).exec()
    };
    let mut error = attempt(&argv[0]);
    if error.kind() == io::ErrorKind::NotFound && !argv[0].contains(&b'/') {
        error = attempt(&[b"./", &argv[0][..]].concat());
    }
    let (program, host, why) = (shown(&argv[0]), os::hostname(), os::describe(&error));
    let status = error.raw_os_error().unwrap_or(1) as u8;
    (status, format!("cannot run {program} on {host}, as the site's Lua hooks ask: {why}"))
}

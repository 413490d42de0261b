//! `brood run` by the names `mpiexec` and `mpirun`, in the dialect of the launcher that those hide.
//!
//! `words` cuts the command line up by the table in `options`. `line` then applies that table's
//! actions, after those of `parameters` and `variables`.

mod detect;
mod help;
mod hosts;
mod line;
mod options;
mod parameters;
mod row;
mod streams;
#[cfg(test)]
mod tests;
mod values;
mod variables;
mod words;

use super::run::{bytes, exit_code};
use crate::model::{shown, variable};
use crate::os::{self, fd, own};
use crate::run::{self, singleton};
use bytes::Bytes;
use line::Line;
use row::Effect;
use std::ffi::OsString;
use std::io;
use std::process::ExitCode;
use words::Words;

pub const NAMES: [&str; 2] = ["mpiexec", "mpirun"];

/// The status for a command line that cannot be read, as for brood's other commands.
const USAGE: u8 = 2;

/// What a command line asks for.
enum Request {
    Run(Box<Line>),
    Print(String),
    Adopt { port: u16 },
}

/// `name` is one of [`NAMES`].
pub fn run(name: &str, words: impl Iterator<Item = OsString>) -> ExitCode {
    match read(name, words.map(bytes), own::environment()) {
        Ok(Request::Run(line)) => exit_code(prepare(&line).and_then(|()| run::run(&line.options))),
        Ok(Request::Adopt { port }) => exit_code(singleton::detach(port).map(|()| 0)),
        Ok(Request::Print(text)) => {
            let _ = fd::write_all(io::stdout(), text.as_bytes());
            ExitCode::SUCCESS
        }
        Err(why) => {
            os::say(&why);
            USAGE.into()
        }
    }
}

fn read(
    name: &str,
    words: impl IntoIterator<Item = Bytes>,
    environment: Vec<Bytes>,
) -> Result<Request, String> {
    let get = |name| variable(&environment, name).unwrap_or_default();
    let original =
        detect::original(name, get(detect::VARIABLE), os::path(get("PATH")).as_os_str())?;
    let words = Words::read(words, original.dialect)?;
    let other = words.options.last().filter(|given| matches!(given.row.effect, Effect::Reading));
    Ok(match other.map(|given| (given.row.name(), given)) {
        Some(("help", _)) => Request::Print(help::text(name, original.dialect)),
        Some(("version", _)) => Request::Print(detect::version(name, original.dialect)),
        // After the port come an interface, a key and a pid, none of which MPICH fills in truly.
        Some((_, given)) => {
            let bad = |_| format!("{}: `{}` is not a port", given.name, shown(&given.value()));
            Request::Adopt { port: given.text().parse().map_err(bad)? }
        }
        None => Request::Run(Box::new(Line::read(words, &original, environment)?)),
    })
}

/// Does what the options ask of this process itself.
#[allow(unsafe_code)]
fn prepare(line: &Line) -> Result<(), String> {
    for name in line.unset.iter().filter(|name| !name.is_empty()) {
        // SAFETY: the process has no other thread yet.
        unsafe { std::env::remove_var(os::path(name)) };
    }
    let Some(file) = &line.pid_file else { return Ok(()) };
    let text = format!("{}\n", std::process::id());
    let written = match &file[..] {
        b"-" => fd::write_all(io::stdout(), text.as_bytes()),
        b"+" => fd::write_all(io::stderr(), text.as_bytes()),
        name => std::fs::write(os::path(name), text),
    };
    written.map_err(|error| format!("cannot write {}: {}", shown(file), os::describe(&error)))
}
